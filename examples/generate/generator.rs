//! The loop that draws tokens and shows their text.

use super::answer::{Answer, show, special};
use super::common::note;
use super::steps::Steps;
use super::stream::TextStream;
use super::{Args, ModelFiles, draft};
use anyhow::Result;
use candle_core::Device;
use candle_fp8::Sampling;
use candle_fp8::models::Decoder;
use std::io::Write;
use std::ops::ControlFlow;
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
        let ModelFiles { config, tokenizer, sampler, .. } = self.files;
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
            stream.extend(
                prompt.iter().copied().filter(|&token| special(self.files, token).is_none()),
            );
            show(stdout, &stream.flush()?)?;
        }

        let max_tokens = max_tokens.unwrap_or(if chat { 1024 } else { 100 });
        // The last new token is never fed, so it may lie past the context.
        let most = max_tokens.min(config.context() + 1 - prompt.len());
        let (start, mut answer) =
            (Instant::now(), Answer::new(self.files, chat, most, stream, stdout));
        self.drafts = Drafts::default();
        answer.take(tokens[prompt.len()]);
        while answer.room() > 0 {
            self.extend(&mut tokens, &sampling, &mut answer)?;
        }
        // The first new token comes from the prompt's pass.
        let rate = (tokens.len() - prompt.len() - 1) as f64 / start.elapsed().as_secs_f64();
        let (generated, has_ended) = (answer.tokens, answer.has_ended);
        let text = answer.finish()?;
        let remark = match has_ended {
            true => (generated == 0 && !chat)
                .then_some("The model ended at once. An instruct model may need --chat."),
            false if generated == max_tokens => {
                chat.then_some("The answer was cut at --max-tokens.")
            }
            false => Some("The model's context is full."),
        };
        let from_cache = if chat { format!(" ({reused} cached)") } else { String::new() };
        note!(
            "\nPrompt: {} tokens{from_cache}, {prompt_rate:.1} tokens/s. Generated: {generated} tokens, {rate:.1} tokens/s.",
            prompt.len()
        );
        if let Drafts { tokens: tokens @ 1.., right } = self.drafts {
            note!("Drafts: {right} of {tokens} tokens were right.");
        }
        remark.inspect(|remark| note!("{remark}"));
        Ok(text)
    }

    /// Adds tokens in one step with a draft, or else in steps of one until there is a draft. A draw
    /// depends only on the seed and on the tokens before it, so each draw that follows right guesses
    /// is the one that a step of its own makes.
    fn extend(
        &mut self,
        tokens: &mut Vec<u32>,
        sampling: &Sampling,
        answer: &mut Answer,
    ) -> Result<()> {
        let longest = |answer: &Answer| self.draft_tokens.min(answer.room() - 1);
        let draft = draft::look_up(tokens, longest(answer));
        if draft.is_empty() {
            return self.steps.draw_on(&tokens.clone(), sampling, |token| {
                tokens.push(token);
                answer.take(token);
                match answer.room() > 0 && draft::look_up(tokens, longest(answer)).is_empty() {
                    true => ControlFlow::Continue(()),
                    false => ControlFlow::Break(()),
                }
            });
        }
        let drawn = self.steps.draw(&[tokens, draft].concat(), 1 + draft.len(), sampling)?;
        let right = draft.iter().zip(&drawn).take_while(|(guess, drawn)| guess == drawn).count();
        self.drafts.tokens += draft.len();
        self.drafts.right += right;
        tokens.extend(&drawn[..=right]);
        drawn[..=right].iter().for_each(|&token| answer.take(token));
        Ok(())
    }
}
