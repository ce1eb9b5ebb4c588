//! Measures what quantizing costs: the KL divergence from the original model.

#[path = "../common/mod.rs"]
mod common;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::{ActivationPolicy, Format};
use clap::Parser;
use common::{ModelArgs, Precision, Quantize};
use std::io::Write;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

const FORMATS: [Format; 6] = [
    Format::Fp8Tensor,
    Format::Fp8Channel,
    Format::FP8_BLOCK,
    Format::Mxfp8,
    Format::Nvfp4,
    Format::Mxfp4,
];

/// Prints the size of a model and its mean KL divergence from `--model` in F32: for each
/// `--candidate` and for `--quantize`, or else for every format. The default model is Granite 3.1 1B-A400M
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// A quantized copy of the model, as a folder or a Hub id. Can be repeated
    #[arg(long, value_name = "MODEL")]
    candidate: Vec<String>,
    /// The text to predict [default: a page of ordinary prose]
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
    /// Tokens in a pass. 1 measures the kernels that decoding uses [default: all]
    #[arg(long, value_name = "TOKENS")]
    step: Option<NonZeroUsize>,
}

fn main() -> Result<()> {
    common::main(|args, stdout| run(&args, stdout))
}

fn run(args: &Args, stdout: &mut impl Write) -> Result<()> {
    let text = match &args.text {
        Some(path) => candle_fp8::read_text(path)?,
        None => include_str!("prose.txt").into(),
    };
    let text = common::with_unix_lines(&text);
    let (dir, device) = (args.model.folder(common::GRANITE)?, args.model.device());
    let tokens = common::encode(&common::tokenizer(&dir)?, &text)?;
    ensure!(!tokens.is_empty(), "the text has no tokens");
    let candidates = candidates(args, &dir)?;
    for Candidate { name, dir, .. } in &candidates {
        let is_same = !dir.join("tokenizer.json").exists()
            || common::encode(&common::tokenizer(dir)?, &text)? == tokens;
        ensure!(
            is_same,
            "{name} has another tokenizer than the original, so it cannot be compared"
        );
    }

    // The size of a model, and its log-probabilities `[tokens, vocabulary]`.
    let predict = |dir: &Path, options: &ModelArgs| -> Result<(f64, Tensor)> {
        let model = options.load(dir, &options.config(dir)?, None, &device)?;
        let mut sequence = model.sequence()?;
        let passes = tokens.chunks(args.step.map_or(usize::MAX, NonZeroUsize::get));
        let logits = passes.map(|pass| sequence.forward(pass)).collect::<Result<Vec<_>, _>>()?;
        let logits = Tensor::cat(&logits, 0)?.to_device(&Device::Cpu)?;
        common::ensure_finite(&logits)?;
        Ok((common::mebibytes(model.weight_bytes()), candle_nn::ops::log_softmax(&logits, 1)?))
    };
    let exact = ModelArgs {
        quantize: None,
        quantize_head: false,
        dtype: Some(Precision::F32),
        activations: ActivationPolicy::Unquantized,
        ..args.model.clone()
    };
    let (size, reference) = predict(&dir, &exact)?;
    writeln!(stdout, "{} tokens, with activations `{}`\n", tokens.len(), args.model.activations)?;
    writeln!(
        stdout,
        "| Format | Weights, MiB | Mean KL divergence | Same top token |\n|---|---|---|---|"
    )?;
    writeln!(stdout, "| reference | {size:.0} | 0 | 100% |")?;

    for Candidate { name, dir, options } in candidates {
        let (size, found) = predict(&dir, &options).with_context(|| name.clone())?;
        let (words, expected) = (found.dim(1)?, reference.dim(1)?);
        ensure!(
            words == expected,
            "{name} has a vocabulary of {words}; expected the original's {expected}"
        );
        let by_token = (reference.exp()? * (&reference - &found)?)?.sum(1)?;
        let divergence = by_token.mean_all()?.to_scalar::<f32>()?;
        let same = reference.argmax(1)?.eq(&found.argmax(1)?)?.to_dtype(DType::F32)?;
        let same = 100. * same.mean_all()?.to_scalar::<f32>()?;
        writeln!(stdout, "| `{name}` | {size:.0} | {divergence:.4} | {same:.0}% |")?;
    }
    Ok(())
}

/// One row of the table.
struct Candidate {
    name: String,
    dir: PathBuf,
    options: ModelArgs,
}

/// The folders of `--candidate`, and the formats that the `original` is quantized to on load.
fn candidates(args: &Args, original: &Path) -> Result<Vec<Candidate>> {
    let formats = match args.model.quantize {
        Some(Quantize(format)) => vec![format],
        None if args.candidate.is_empty() => FORMATS.map(Some).into(),
        None => Vec::new(),
    };
    ensure!(
        formats.is_empty() || !common::open(original)?.quant_config().is_quantized(),
        "{} is already quantized; to score it, give it as --candidate and its original as --model",
        original.display()
    );
    let options = |format| ModelArgs { quantize: Some(Quantize(format)), ..args.model.clone() };
    let on_load = formats.into_iter().map(|format| {
        let name = format.map_or("none".into(), |format| format.to_string());
        Ok(Candidate { name, dir: original.into(), options: options(format) })
    });
    let stored = args.candidate.iter().map(|name| {
        Ok(Candidate {
            name: name.clone(),
            dir: common::hub::folder(name)?,
            options: options(None),
        })
    });
    on_load.chain(stored).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    const ORIGINAL: &str = "tests/data/deepseek_v3-fp8-block";

    /// The last two columns of each row that follows the reference.
    fn scores(options: &[&str]) -> Result<Vec<(f32, String)>> {
        let original = common::fixture::with_ascii_tokenizer(ORIGINAL, json!({}))?;
        let text = original.path().join("text");
        std::fs::write(&text, "Quantized or not?")?;
        let [original, text] = [original.path(), &text].map(Path::to_string_lossy);
        let fixed = [
            "divergence",
            "--cpu",
            "--activations=unquantized",
            "--model",
            &original,
            "--text",
            &text,
        ];
        let mut table = Vec::new();
        run(&Args::try_parse_from([&fixed, options].concat())?, &mut table)?;
        let score = |row: &str| {
            let cells: Vec<_> = row.split('|').map(str::trim).collect();
            Ok((cells[3].parse()?, cells[4].into()))
        };
        String::from_utf8(table)?.lines().filter(|row| row.starts_with("| `")).map(score).collect()
    }

    #[test]
    fn any_folder_is_scored_against_the_original() -> Result<()> {
        let scores =
            scores(&["--candidate", ORIGINAL, "--candidate", "tests/data/qwen3_moe-ct-nvfp4"])?;
        ensure!(
            scores.len() == 2 && scores[0] == (0., "100%".into()) && scores[1].0 > 0.1,
            "{scores:?}"
        );
        Ok(())
    }

    #[test]
    fn what_cannot_be_compared_is_refused() -> Result<()> {
        let lowercase = json!({ "normalizer": { "type": "Lowercase" } });
        let other = common::fixture::with_ascii_tokenizer(ORIGINAL, lowercase)?;
        let other = ["--candidate", &other.path().to_string_lossy()];
        for (options, word) in [(&[][..], "--candidate"), (&other, "tokenizer")] {
            ensure!(
                scores(options).is_err_and(|error| error.to_string().contains(word)),
                "no {word}"
            );
        }
        Ok(())
    }
}
