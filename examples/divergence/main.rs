//! Measures what quantizing on load costs: the KL divergence from the unquantized model.

#[path = "../common/mod.rs"]
mod common;

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use candle_fp8::{ActivationPolicy, Format};
use clap::Parser;
use common::{ModelArgs, Precision, Quantize};
use std::num::NonZeroUsize;
use std::path::PathBuf;

const FORMATS: [Format; 6] = [
    Format::Fp8Tensor,
    Format::Fp8Channel,
    Format::FP8_BLOCK,
    Format::Mxfp8,
    Format::Nvfp4,
    Format::Mxfp4,
];

/// Prints the size of a model and its mean KL divergence from F32, for `--quantize` or else for
/// every format. The default model is Granite 3.1 1B-A400M
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// The text to predict [default: a page of ordinary prose]
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
    /// Tokens in a pass. 1 measures the kernels that decoding uses [default: all]
    #[arg(long, value_name = "TOKENS")]
    step: Option<NonZeroUsize>,
}

fn main() -> Result<()> {
    let args = Args::parse();
    common::show_log();
    let text = match &args.text {
        Some(path) => std::fs::read_to_string(path).with_context(|| path.display().to_string())?,
        None => include_str!("prose.txt").into(),
    };
    let (dir, device) = (args.model.folder(common::GRANITE)?, args.model.device());
    let is_quantized = common::open(&dir)?.quant_config().is_quantized();
    ensure!(!is_quantized, "{} is already quantized, so it is no reference", dir.display());
    let tokens = common::encode(&common::tokenizer(&dir)?, &text)?;
    ensure!(!tokens.is_empty(), "the text has no tokens");

    // The size of a model, and its log-probabilities `[tokens, vocabulary]`.
    let run = |options: ModelArgs| -> Result<(f64, Tensor)> {
        let model = options.load(&dir, &options.config(&dir)?, None, &device)?;
        let mut sequence = model.sequence()?;
        let passes = tokens.chunks(args.step.map_or(usize::MAX, NonZeroUsize::get));
        let logits = passes.map(|pass| sequence.forward(pass)).collect::<Result<Vec<_>, _>>()?;
        let logits = Tensor::cat(&logits, 0)?.to_device(&Device::Cpu)?;
        Ok((common::mebibytes(model.weight_bytes()), candle_nn::ops::log_softmax(&logits, 1)?))
    };
    let (size, reference) = run(ModelArgs {
        quantize: None,
        quantize_head: false,
        dtype: Some(Precision::F32),
        activations: ActivationPolicy::Unquantized,
        ..args.model.clone()
    })?;
    println!("{} tokens, with activations `{}`\n", tokens.len(), args.model.activations);
    println!("| Format | Weights, MiB | Mean KL divergence | Same top token |\n|---|---|---|---|");
    println!("| reference | {size:.0} | 0 | 100% |");

    let chosen = args.model.quantize.map(|Quantize(format)| vec![format]);
    for format in chosen.unwrap_or_else(|| FORMATS.map(Some).into()) {
        let (size, found) =
            run(ModelArgs { quantize: Some(Quantize(format)), ..args.model.clone() })?;
        let by_token = (reference.exp()? * (&reference - &found)?)?.sum(1)?;
        let divergence = by_token.mean_all()?.to_scalar::<f32>()?;
        let same = reference.argmax(1)?.eq(&found.argmax(1)?)?.to_vec1::<u8>()?;
        let same =
            100. * same.iter().map(|&same| f64::from(same)).sum::<f64>() / tokens.len() as f64;
        let name = format.map_or("none".into(), |format| format.to_string());
        println!("| `{name}` | {size:.0} | {divergence:.4} | {same:.0}% |");
    }
    Ok(())
}
