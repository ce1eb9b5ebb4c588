//! Streams the text that follows a prompt.

#[path = "../common/mod.rs"]
mod common;

use anyhow::{Result, ensure};
use candle_fp8::Format;
use candle_transformers::generation::{LogitsProcessor, Sampling};
use candle_transformers::utils::apply_repeat_penalty;
use clap::Parser;
use serde_json::Value;
use std::io::Write;
use std::path::Path;
use std::time::Instant;

/// Continues a prompt. The default model is Granite 3.1 1B-A400M, and a checkpoint that is not yet
/// quantized becomes fp8-block on load
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    model: common::ModelArgs,
    /// The text to continue. No chat template is applied
    #[arg(long, default_value = "The sky is blue because")]
    prompt: String,
    /// The most tokens to generate
    #[arg(long, short = 'n', visible_alias = "sample-len", default_value_t = 100)]
    max_tokens: usize,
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
}

impl Args {
    fn sampler(&self) -> Result<LogitsProcessor> {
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

/// `eos_token_id` is one id or a list, in either of two files.
fn end_tokens(dir: &Path) -> Vec<u64> {
    let read = |file| {
        let text = std::fs::read_to_string(dir.join(file)).ok()?;
        let config: Value = serde_json::from_str(text.trim_start_matches('\u{feff}')).ok()?;
        let ids = config.get("eos_token_id")?;
        Some(ids.as_array().cloned().unwrap_or_else(|| vec![ids.clone()]))
    };
    let ids = ["generation_config.json", "config.json"].into_iter().filter_map(read).flatten();
    ids.filter_map(|id| id.as_u64()).collect()
}

fn main() -> Result<()> {
    let args = Args::parse();
    common::show_log();
    let mut sampler = args.sampler()?;
    let dir = args.model.folder(common::GRANITE)?;
    let (config, tokenizer) = (args.model.config(&dir)?, common::tokenizer(&dir)?);
    let (mut tokens, end_tokens) = (common::encode(&tokenizer, &args.prompt)?, end_tokens(&dir));

    let (start, device) = (Instant::now(), args.model.device());
    let model = args.model.load(&dir, &config, Some(Format::FP8_BLOCK), &device)?;
    let (size, seconds) = (common::mebibytes(model.weight_bytes()), start.elapsed().as_secs_f64());
    eprintln!("Loaded {size:.0} MiB of weights on {:?} in {seconds:.1} s", device.location());

    let (start, prompt_length) = (Instant::now(), tokens.len());
    let mut sequence = model.sequence()?;
    let mut logits = sequence.forward_last(&tokens)?;
    device.synchronize()?;
    let prompt_rate = prompt_length as f64 / start.elapsed().as_secs_f64();

    // The stream is given the prompt too, since a token's text can depend on those before it.
    let (mut text, mut stdout) = (tokenizer.decode_stream(true), std::io::stdout());
    let mut show = |token| -> Result<()> {
        write!(stdout, "{}", text.step(token).map_err(anyhow::Error::msg)?.unwrap_or_default())?;
        Ok(stdout.flush()?)
    };
    tokens.iter().copied().try_for_each(&mut show)?;

    let start = Instant::now();
    for left in (0..args.max_tokens).rev() {
        if args.repeat_penalty != 1. {
            let recent = &tokens[tokens.len().saturating_sub(64)..];
            logits = apply_repeat_penalty(&logits, args.repeat_penalty, recent)?;
        }
        let token = sampler.sample(&logits)?;
        if end_tokens.contains(&token.into()) {
            break;
        }
        tokens.push(token);
        show(token)?;
        if left == 0 || sequence.position() == config.context() {
            break;
        }
        logits = sequence.forward_last(&[token])?;
    }
    // The first new token comes from the prompt's pass.
    let rate = (sequence.position() - prompt_length) as f64 / start.elapsed().as_secs_f64();
    writeln!(std::io::stdout())?;
    eprintln!(
        "\nPrompt: {prompt_length} tokens, {prompt_rate:.1} tokens/s. Generated: {} tokens, {rate:.1} tokens/s.",
        tokens.len() - prompt_length
    );
    Ok(())
}
