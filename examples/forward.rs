//! Runs one forward pass, and prints the likeliest next tokens. It needs no tokenizer.

mod common;

use anyhow::{Context, Result};
use candle_core::Device;
use clap::Parser;
use std::io::Write;
use std::path::PathBuf;

/// Runs one forward pass. The default model is a small FP8 DeepSeek-V3 with random weights, and by
/// default nothing is quantized on load
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    model: common::ModelArgs,
    /// The prompt
    #[arg(long, value_delimiter = ',', default_value = "1,17,42,99")]
    token_ids: Vec<u32>,
    /// Writes a safetensors file whose `logits` is F32 [tokens, vocabulary]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

fn main() -> Result<()> {
    common::main(|args, stdout| run(&args, stdout))
}

fn run(args: &Args, stdout: &mut impl Write) -> Result<()> {
    let dir = args.model.folder(&common::shipped("deepseek_v3-fp8-block"))?;
    let model = args.model.load(&dir, &args.model.config(&dir)?, None, &args.model.device())?;
    let logits = model.sequence()?.forward(&args.token_ids)?.to_device(&Device::Cpu)?;
    if let Some(out) = &args.out {
        let saved = logits.save_safetensors("logits", out);
        saved.with_context(|| format!("cannot write {}", out.display()))?;
    }
    common::ensure_finite(&logits)?;

    let last = logits.get(args.token_ids.len() - 1)?;
    let probabilities = candle_nn::ops::softmax_last_dim(&last)?.to_vec1::<f32>()?;
    let mut ranked: Vec<(usize, f32)> = last.to_vec1()?.into_iter().enumerate().collect();
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    writeln!(stdout, "The top tokens of {} after {:?}:", dir.display(), args.token_ids)?;
    writeln!(stdout, "{:>8} {:>8} {:>12}", "token", "logit", "probability")?;
    for (token, logit) in ranked.into_iter().take(5) {
        writeln!(stdout, "{token:>8} {logit:>8.3} {:>12.4}", probabilities[token])?;
    }
    Ok(())
}
