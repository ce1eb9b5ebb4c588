//! The loop that draws tokens and shows their text.

use super::common::note;
use super::steps::Steps;
use super::stop::StopFilter;
use super::stream::TextStream;
use super::{Args, ModelFiles, draft};
use anyhow::Result;
use candle_core::Device;
use candle_fp8::Sampling;
use candle_fp8::models::Decoder;
use std::io::Write;
use std::time::Instant;

pub struct Generator<'a> {
    args: &'a Args,
    files: &'a ModelFiles,
    draft_tokens: usize,
    pub steps: Steps,
    /// The guesses for the last text.
    pub drafts: Drafts,
}

#[derive(Default)]
pub struct Drafts {
    pub tokens: usize,
    pub right: usize,
}

impl<'a> Generator<'a> {
    pub fn new(
        model: &Decoder,
        device: &Device,
        files: &'a ModelFiles,
        args: &'a Args,
    ) -> Result<Self> {
        let draft_tokens = args.draft_tokens.unwrap_or(draft::usual_length(device));
        Ok(Self { args, files, draft_tokens, steps: Steps::new(model)?, drafts: Drafts::default() })
    }

    /// Streams the text that follows `prompt`, after the prompt itself unless this is a chat, and
    /// returns the new text.
    pub fn complete(&mut self, prompt: &[u32], stdout: &mut impl Write) -> Result<String> {
        self.complete_turn(prompt, 0, stdout)
    }

    /// [`Self::complete`] where the next prompt will begin with the first `lasting` tokens of this one.
    pub fn complete_turn(
        &mut self,
        prompt: &[u32],
        lasting: usize,
        stdout: &mut impl Write,
    ) -> Result<String> {
        let Args { chat, max_tokens, show_token_ids, .. } = *self.args;
        let ModelFiles { config, tokenizer, sampler, end_tokens, .. } = self.files;
        if show_token_ids {
            note!("Token ids: {prompt:?}");
        }
        // The last token runs in any case, since its logits are needed.
        let (start, reused) = (Instant::now(), self.steps.rewind(&prompt[..prompt.len() - 1])?);
        let lasting = lasting.min(prompt.len() - 1);
        if lasting > reused {
            self.steps.keep(&prompt[..lasting])?;
        }
        let sampling = sampler.after(prompt.len());
        let mut tokens = [prompt, &self.steps.draw(prompt, 1, &sampling)?].concat();
        let prompt_rate = (prompt.len() - reused) as f64 / start.elapsed().as_secs_f64();

        let mut stream = TextStream::new(tokenizer);
        if !chat {
            // The stream is given the prompt too, since a token's text can depend on those before it.
            stream.extend(prompt.iter().copied().filter(|&token| self.special(token).is_none()));
            show(stdout, &stream.flush()?)?;
        }

        let (start, mut text) = (Instant::now(), StopFilter::new(&sampler.stops));
        let (max_tokens, mut generated) = (max_tokens.unwrap_or(if chat { 1024 } else { 100 }), 0);
        // The last new token is never fed, so it may lie past the context.
        let most = max_tokens.min(config.context() + 1 - prompt.len());
        self.drafts = Drafts::default();
        let remark = loop {
            if generated == max_tokens {
                break chat.then_some("The answer was cut at --max-tokens.");
            } else if generated == most {
                break Some("The model's context is full.");
            } else if prompt.len() + generated == tokens.len() {
                self.extend(&mut tokens, most - generated, &sampling)?;
            }
            let token = tokens[prompt.len() + generated];
            if end_tokens.contains(&token) {
                break (generated == 0 && !chat)
                    .then_some("The model ended at once. An instruct model may need --chat.");
            }
            generated += 1;
            // An answer keeps its special tokens, which mark reasoning and tool calls.
            match self.special(token).filter(|_| !chat) {
                None => show(stdout, &text.push(&stream.push(token)?))?,
                Some(marker) => {
                    show(stdout, &text.push(&stream.flush()?))?;
                    show(stdout, &text.push_hidden(marker))?;
                }
            }
            if text.has_stopped() {
                break None;
            }
        };
        // The first new token comes from the prompt's pass.
        let rate = (tokens.len() - prompt.len() - 1) as f64 / start.elapsed().as_secs_f64();
        show(stdout, &text.push(&stream.flush()?))?;
        writeln!(stdout, "{}", text.held_back())?;
        let from_cache = if chat { format!(" ({reused} cached)") } else { String::new() };
        note!(
            "\nPrompt: {} tokens{from_cache}, {prompt_rate:.1} tokens/s. Generated: {generated} tokens, {rate:.1} tokens/s.",
            prompt.len()
        );
        if let Drafts { tokens: tokens @ 1.., right } = self.drafts {
            note!("Drafts: {right} of {tokens} tokens were right.");
        }
        remark.inspect(|remark| note!("{remark}"));
        Ok(text.into_text())
    }

    /// Adds from one to `most` tokens in one step. A draw depends only on the seed and on the tokens
    /// before it, so each draw that follows right guesses is the one that a step of its own makes.
    fn extend(&mut self, tokens: &mut Vec<u32>, most: usize, sampling: &Sampling) -> Result<()> {
        let draft = draft::look_up(tokens, self.draft_tokens.min(most - 1));
        let drawn = self.steps.draw(&[tokens, draft].concat(), 1 + draft.len(), sampling)?;
        let right = draft.iter().zip(&drawn).take_while(|(guess, drawn)| guess == drawn).count();
        self.drafts.tokens += draft.len();
        self.drafts.right += right;
        tokens.extend(&drawn[..=right]);
        Ok(())
    }

    /// The text of a special token.
    fn special(&self, token: u32) -> Option<&'a str> {
        let added = self.files.tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        added.get(&token).filter(|added| added.special).map(|added| &*added.content)
    }
}

fn show(stdout: &mut impl Write, text: &str) -> Result<()> {
    stdout.write_all(text.as_bytes())?;
    Ok(stdout.flush()?)
}
