//! Shows new tokens as text, and tells when there are enough.

use super::ModelFiles;
use super::stop::StopFilter;
use super::stream::TextStream;
use anyhow::Result;
use std::io::Write;

pub struct Answer<'a> {
    files: &'a ModelFiles,
    is_chat: bool,
    most_tokens: usize,
    stream: TextStream<'a>,
    text: StopFilter<'a>,
    stdout: &'a mut dyn Write,
    /// Of showing the tokens. It is kept for the end, since they may arrive in the middle of a step.
    outcome: Result<()>,
    /// Those that it took, without an end token.
    pub tokens: usize,
    /// By an end token or a stop string.
    pub has_ended: bool,
}

impl<'a> Answer<'a> {
    pub fn new(
        files: &'a ModelFiles,
        is_chat: bool,
        most_tokens: usize,
        stream: TextStream<'a>,
        stdout: &'a mut dyn Write,
    ) -> Self {
        let text = StopFilter::new(&files.sampler.stops);
        Self {
            files,
            is_chat,
            most_tokens,
            stream,
            text,
            stdout,
            outcome: Ok(()),
            tokens: 0,
            has_ended: false,
        }
    }

    /// The tokens that it would still take.
    pub fn room(&self) -> usize {
        if self.has_ended || self.outcome.is_err() { 0 } else { self.most_tokens - self.tokens }
    }

    /// Drops the token if there is no room.
    pub fn take(&mut self, token: u32) {
        if self.room() == 0 {
            return;
        }
        let is_end = self.files.end_tokens.contains(&token);
        if !is_end {
            self.tokens += 1;
            self.outcome = self.show(token);
        }
        self.has_ended = is_end || self.text.has_stopped();
    }

    fn show(&mut self, token: u32) -> Result<()> {
        // A chat's answer keeps its special tokens, which mark reasoning and tool calls.
        let Some(marker) = special(self.files, token).filter(|_| !self.is_chat) else {
            return show(self.stdout, &self.text.push(&self.stream.push(token)?));
        };
        show(self.stdout, &self.text.push(&self.stream.flush()?))?;
        show(self.stdout, &self.text.push_hidden(marker))
    }

    /// Shows what was held back, and gives the whole text.
    pub fn finish(mut self) -> Result<String> {
        self.outcome?;
        show(self.stdout, &self.text.push(&self.stream.flush()?))?;
        writeln!(self.stdout, "{}", self.text.held_back())?;
        Ok(self.text.into_text())
    }
}

/// The text of a special token.
pub fn special(files: &ModelFiles, token: u32) -> Option<&str> {
    let added = files.tokenizer.get_added_vocabulary().get_added_tokens_decoder();
    added.get(&token).filter(|added| added.special).map(|added| &*added.content)
}

pub fn show(stdout: &mut dyn Write, text: &str) -> Result<()> {
    stdout.write_all(text.as_bytes())?;
    Ok(stdout.flush()?)
}
