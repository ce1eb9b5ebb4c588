//! Continues a prompt with the decoder in `model.rs`. `docs/converting.md` walks through it.

#[path = "../common/mod.rs"]
mod common;
mod model;

use anyhow::{Context, Result};
use candle_core::{DType, Device};
use candle_fp8::ops::RmsNorm as ResidualNorm;
use candle_fp8::{Checkpoint, Format, Input, KvCache, QuantConfig};
use clap::Parser;
use model::{Config, Transformer};
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

/// Continues a prompt with a Llama, Qwen3 or Qwen3-MoE model, always with the likeliest token
#[derive(Parser)]
struct Args {
    /// A checkpoint folder, or a model id on the Hugging Face Hub
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// What a checkpoint that is not yet quantized becomes on load
    #[arg(long, value_name = "none|FORMAT", default_value = "fp8-block")]
    quantize: common::Quantize,
    /// The text to continue
    #[arg(long, default_value = "The sky is blue because")]
    prompt: String,
    /// The most tokens to generate
    #[arg(long, short = 'n', default_value_t = 40)]
    max_tokens: u16,
    /// Runs on the CPU even if there is a GPU
    #[arg(long)]
    cpu: bool,
}

fn main() -> Result<()> {
    common::main(|args, stdout| run(&args, stdout))
}

fn run(args: &Args, stdout: &mut impl Write) -> Result<()> {
    let (dir, tokenizer) = common::hub::folder_with(&args.model, common::tokenizer)?;
    let device = if args.cpu { Device::Cpu } else { Device::cuda_if_available(0)? };
    let quant = QuantConfig::from_dir(&dir)?;
    let on_load: Option<Format> = args.quantize.0.filter(|_| !quant.is_quantized());
    let model =
        load(&dir, &quant.with_quantize_on_load(on_load), device.bf16_default_to_f32(), &device)?;

    let end_tokens = common::end_tokens(&dir)?;
    let mut tokens = common::encode(&tokenizer, &args.prompt)?;
    let room = tokens.len() + usize::from(args.max_tokens);
    let mut cache = KvCache::for_model(model, room, &device)?;
    let sequence = cache.add();
    for _ in 0..args.max_tokens {
        let new = &tokens[cache.tokens(sequence)?..];
        match cache.sample(&[Input::new(sequence, new)])?[0].token {
            token if end_tokens.contains(&token) => break,
            token => tokens.push(token),
        }
    }
    Ok(writeln!(stdout, "{}", tokenizer.decode(&tokens, true).map_err(anyhow::Error::msg)?)?)
}

fn load(
    dir: &Path,
    quant: &QuantConfig,
    dtype: DType,
    device: &Device,
) -> Result<Arc<Transformer>> {
    let file = dir.join("config.json");
    let config: Config = serde_json::from_value(common::files::read_json(&file)?)
        .with_context(|| file.display().to_string())?;
    // SAFETY: the files are only read, and nothing else should write to a checkpoint in use.
    let vb = unsafe { Checkpoint::open(dir)? }.var_builder(dtype, device);
    Ok(Arc::new(Transformer::new(dir, &config, quant, vb)?))
}

#[cfg(test)]
mod tests {
    use super::*;
    use anyhow::ensure;
    use candle_core::Tensor;
    use candle_fp8::ActivationPolicy;

    const NVFP4_MOE: &str = "tests/data/qwen3_moe-ct-nvfp4";

    /// A prompt of 20 tokens, and then one token at a time.
    fn logits_match_transformers(device: &Device) -> Result<()> {
        let dir = Path::new(NVFP4_MOE);
        let expected =
            candle_core::safetensors::load(dir.join("expected/logits.safetensors"), device)?;
        let tokens = expected["input_ids"].to_dtype(DType::U32)?.to_vec1::<u32>()?;
        let quant = QuantConfig::from_dir(dir)?.with_policy(ActivationPolicy::Unquantized);
        let model = load(dir, &quant, DType::F32, device)?;

        let mut cache = KvCache::for_model(model, tokens.len(), device)?;
        let sequence = cache.add();
        let steps = [&tokens[..20]].into_iter().chain(tokens[20..].chunks(1));
        let logits =
            steps.map(|step| cache.logits(&[Input::new(sequence, step).with_results(step.len())]));
        let found = Tensor::cat(&logits.collect::<Result<Vec<_>, _>>()?, 0)?;
        let expected = &expected["logits"];
        let error = ((found - expected)?.norm()? / expected.norm()?)?.to_scalar::<f32>()?;
        ensure!(error < 1e-4, "the relative error is {error:e}");
        Ok(())
    }

    #[test]
    fn logits_match_transformers_on_the_cpu() -> Result<()> {
        logits_match_transformers(&Device::Cpu)
    }

    #[cfg(feature = "cuda")]
    #[test]
    fn logits_match_transformers_on_cuda() -> Result<()> {
        logits_match_transformers(&Device::new_cuda(0)?)
    }

    #[test]
    fn a_prompt_is_continued() -> Result<()> {
        let dir = common::fixture::with_ascii_tokenizer(NVFP4_MOE, serde_json::json!({}))?;
        let dir = dir.path().to_string_lossy();
        let words = ["converted", "--cpu", "--prompt", "Hi", "-n", "5", "--model", &dir];
        let mut text = Vec::new();
        run(&Args::try_parse_from(words)?, &mut text)?;
        ensure!(text.starts_with(b"Hi") && text.len() == 2 + 5 + 1, "{text:?}");
        Ok(())
    }

    #[test]
    fn what_the_model_lacks_is_refused() -> Result<()> {
        for (name, word) in [
            ("llama-fp8-mistral", "llama3"),
            ("qwen3_moe-fp8-stacked", "sliding window"),
            ("mixtral-fp8-static", "mixtral"),
        ] {
            let dir = Path::new("tests/data").join(name);
            let error = load(&dir, &QuantConfig::from_dir(&dir)?, DType::F32, &Device::Cpu).err();
            ensure!(format!("{error:?}").contains(word), "{name}: {error:?}");
        }
        Ok(())
    }
}
