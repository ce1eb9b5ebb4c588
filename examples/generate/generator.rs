//! The sampling loop, and the KV cache that it keeps from one prompt to the next.

use super::Args;
use super::common::{self, note};
use super::stop::StopFilter;
use super::stream::TextStream;
use anyhow::{Result, ensure};
use candle_core::{Device, Tensor};
use candle_fp8::models::{Decoder, Sequence};
use candle_transformers::generation::{LogitsProcessor, Sampling};
use candle_transformers::utils::apply_repeat_penalty;
use clap::builder::NonEmptyStringValueParser;
use std::io::Write;
use std::time::Instant;
use tokenizers::Tokenizer;

#[derive(clap::Args)]
pub struct SamplingArgs {
    /// 0 always takes the likeliest token
    #[arg(long, default_value_t = 0.)]
    temperature: f64,
    /// Samples among this many of the likeliest tokens
    #[arg(long)]
    top_k: Option<usize>,
    /// Samples among the likeliest tokens whose probabilities add up to this
    #[arg(long)]
    top_p: Option<f64>,
    /// Weighs down the last 64 tokens; 1 leaves them alone
    #[arg(long, default_value_t = 1.)]
    repeat_penalty: f32,
    /// Seeds the sampling
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Ends the text before this string. Can be repeated
    #[arg(long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
    stop: Vec<String>,
}

impl SamplingArgs {
    pub fn sampler(&self) -> Result<LogitsProcessor> {
        let Self { temperature, top_k, top_p, .. } = *self;
        ensure!(temperature >= 0., "--temperature must be 0 or more");
        ensure!(top_k != Some(0), "--top-k must be 1 or more");
        ensure!(top_p.is_none_or(|p| p > 0. && p <= 1.), "--top-p must be above 0 and at most 1");
        ensure!(self.repeat_penalty > 0., "--repeat-penalty must be above 0");
        let sampling = match (top_k, top_p) {
            (None, None) if temperature == 0. => Sampling::ArgMax,
            _ if temperature == 0. => anyhow::bail!("--top-k and --top-p need a --temperature"),
            (None, None) => Sampling::All { temperature },
            (Some(k), None) => Sampling::TopK { k, temperature },
            (None, Some(p)) => Sampling::TopP { p, temperature },
            (Some(k), Some(p)) => Sampling::TopKThenTopP { k, p, temperature },
        };
        Ok(LogitsProcessor::from_sampling(self.seed, sampling))
    }
}

pub struct Generator<'a> {
    model: &'a Decoder,
    tokenizer: &'a Tokenizer,
    args: &'a Args,
    sampler: LogitsProcessor,
    end_tokens: Vec<u32>,
    sequence: Sequence<'a>,
    /// The tokens that `sequence` holds.
    cached: Vec<u32>,
}

impl<'a> Generator<'a> {
    pub fn new(
        model: &'a Decoder,
        tokenizer: &'a Tokenizer,
        args: &'a Args,
        sampler: LogitsProcessor,
        end_tokens: Vec<u32>,
    ) -> Result<Self> {
        let sequence = model.sequence()?;
        Ok(Self { model, tokenizer, args, sampler, end_tokens, sequence, cached: Vec::new() })
    }

    /// Streams the text that follows `prompt`, after the prompt itself unless this is a chat, and
    /// returns the new text.
    pub fn complete(&mut self, prompt: &[u32], stdout: &mut impl Write) -> Result<String> {
        let Args { chat, max_tokens, show_token_ids, ref sampling, .. } = *self.args;
        if show_token_ids {
            note!("Token ids: {prompt:?}");
        }
        let (start, reused) = (Instant::now(), self.rewind(prompt)?);
        let mut logits = self.forward(&prompt[reused..])?;
        let prompt_rate = (prompt.len() - reused) as f64 / start.elapsed().as_secs_f64();

        let mut stream = TextStream::new(self.tokenizer);
        if !chat {
            // The stream is given the prompt too, since a token's text can depend on those before it.
            stream.extend(prompt.iter().copied().filter(|&token| self.special(token).is_none()));
            show(stdout, &stream.flush()?)?;
        }

        let (start, mut text) = (Instant::now(), StopFilter::new(&sampling.stop));
        let (max_tokens, mut generated) = (max_tokens.unwrap_or(if chat { 1024 } else { 100 }), 0);
        let remark = loop {
            if generated == max_tokens {
                break None;
            }
            let token = self.sample(&logits)?;
            if self.end_tokens.contains(&token) {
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
            } else if generated == max_tokens {
                break chat.then_some("The answer was cut at --max-tokens.");
            } else if self.cached.len() == self.model.config().context() {
                break Some("The model's context is full.");
            }
            logits = self.forward(&[token])?;
        };
        // The first new token comes from the prompt's pass.
        let rate = (self.cached.len() - prompt.len()) as f64 / start.elapsed().as_secs_f64();
        show(stdout, &text.push(&stream.flush()?))?;
        writeln!(stdout, "{}", text.held_back())?;
        let from_cache = if chat { format!(" ({reused} cached)") } else { String::new() };
        note!(
            "\nPrompt: {} tokens{from_cache}, {prompt_rate:.1} tokens/s. Generated: {generated} tokens, {rate:.1} tokens/s.",
            prompt.len()
        );
        remark.inspect(|remark| note!("{remark}"));
        Ok(text.into_text())
    }

    /// Leaves in the cache only what `prompt` begins with, and returns its length. A template may
    /// rewrite earlier turns, and an answer's text may have other tokens than were sampled.
    pub fn rewind(&mut self, prompt: &[u32]) -> Result<usize> {
        let common = self.cached.iter().zip(prompt).take_while(|(old, new)| old == new).count();
        // The last token runs in any case, since its logits are needed.
        self.cached.truncate(common.min(prompt.len().saturating_sub(1)));
        self.sequence.truncate(self.cached.len())?;
        Ok(self.cached.len())
    }

    /// The text of a special token.
    fn special(&self, token: u32) -> Option<&'a str> {
        let added = self.tokenizer.get_added_vocabulary().get_added_tokens_decoder().get(&token)?;
        added.special.then_some(&added.content)
    }

    fn forward(&mut self, tokens: &[u32]) -> Result<Tensor> {
        let logits = self.sequence.forward_last(tokens)?.to_device(&Device::Cpu)?;
        self.cached.extend(tokens);
        common::ensure_finite(&logits)?;
        Ok(logits)
    }

    fn sample(&mut self, logits: &Tensor) -> Result<u32> {
        let penalty = self.args.sampling.repeat_penalty;
        if penalty == 1. {
            return Ok(self.sampler.sample(logits)?);
        }
        let recent = &self.cached[self.cached.len().saturating_sub(64)..];
        Ok(self.sampler.sample(&apply_repeat_penalty(logits, penalty, recent)?)?)
    }
}

fn show(stdout: &mut impl Write, text: &str) -> Result<()> {
    stdout.write_all(text.as_bytes())?;
    Ok(stdout.flush()?)
}
