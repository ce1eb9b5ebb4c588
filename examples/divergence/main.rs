//! Measures what quantizing costs: the KL divergence from the original model.

#[path = "../common/mod.rs"]
mod common;
mod scores;

use anyhow::{Context, Result, ensure};
use candle_core::Device;
use candle_fp8::{ActivationPolicy, Format};
use clap::Parser;
use common::{ModelArgs, Precision, Quantize, files, tokens};
use scores::Reference;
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
    /// Tokens in a pass. 1 measures the kernels that decoding uses
    #[arg(long, value_name = "TOKENS", default_value = "512")]
    step: NonZeroUsize,
}

fn main() -> Result<()> {
    common::main(|args, stdout| run(&args, stdout))
}

fn run(args: &Args, stdout: &mut impl Write) -> Result<()> {
    let text = match &args.text {
        Some(path) => files::read_text(path)?,
        None => include_str!("prose.txt").into(),
    };
    let text = common::with_unix_lines(&text);
    let (dir, (words, tokens)) = args.model.folder_with(common::GRANITE, |dir| {
        let config = args.model.config(dir)?;
        let tokens = tokens::encode_for(&config, &common::tokenizer(dir)?, &text, true)?;
        Ok((config.vocab_size(), tokens))
    })?;
    let candidates = candidates(args, &dir, |name, dir| {
        let found = args.model.config(dir)?.vocab_size();
        ensure!(
            found == words,
            "{name} has a vocabulary of {found}; expected the original's {words}"
        );
        let is_same = !dir.join("tokenizer.json").exists()
            || common::encode(&common::tokenizer(dir)?, &text)? == tokens;
        ensure!(
            is_same,
            "{name} has another tokenizer than the original, so it cannot be compared"
        );
        Ok(())
    })?;

    // Hands each token's logits to `take`, and returns the size of the model.
    let device = args.model.device();
    let predict = |dir: &Path, options: &ModelArgs, take: &mut dyn FnMut(&[f32]) -> Result<()>| {
        let model = options.load(dir, &options.config(dir)?, None, &device)?;
        let mut sequence = model.sequence()?;
        for pass in tokens.chunks(args.step.get()) {
            let logits = sequence.forward(pass)?.to_device(&Device::Cpu)?;
            for token in 0..pass.len() {
                let row = logits.get(token)?;
                common::ensure_finite(&row)?;
                take(&row.to_vec1()?)?;
            }
        }
        anyhow::Ok(common::mebibytes(model.weight_bytes()))
    };
    let exact = ModelArgs {
        quantize: None,
        quantize_head: false,
        fp8_cache: false,
        dtype: Some(Precision::F32),
        activations: ActivationPolicy::Unquantized,
        ..args.model.clone()
    };
    let mut reference = Reference::new()?;
    let size = predict(&dir, &exact, &mut |logits| reference.push(logits))?;
    writeln!(stdout, "{} tokens, with activations `{}`\n", tokens.len(), args.model.activations)?;
    writeln!(
        stdout,
        "| Format | Weights, MiB | Mean KL divergence | Same top token |\n|---|---|---|---|"
    )?;
    writeln!(stdout, "| reference | {size:.0} | 0 | 100% |")?;

    for Candidate { name, dir, options } in candidates {
        let mut score = reference.score()?;
        let size = predict(&dir, &options, &mut |logits| score.push(logits))
            .with_context(|| name.clone())?;
        let (divergence, same) = (score.mean_divergence(), 100. * score.same_top_token());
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

/// The formats that the `original` is quantized to on load, and the folders of `--candidate`, each
/// of which must pass `check`.
fn candidates(
    args: &Args,
    original: &Path,
    check: impl Fn(&str, &Path) -> Result<()>,
) -> Result<Vec<Candidate>> {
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
            dir: common::hub::folder_with(name, |dir| check(name, dir))?.0,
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
    fn the_score_does_not_depend_on_the_step() -> Result<()> {
        let score =
            |step| scores(&["--candidate", "tests/data/qwen3_moe-ct-nvfp4", "--step", step]);
        let whole = score("512")?;
        ensure!(score("1")? == whole && score("5")? == whole);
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
