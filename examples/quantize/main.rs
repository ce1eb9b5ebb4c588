//! Writes a quantized copy of a Hugging Face checkpoint, or of a single file.

#[path = "../common/mod.rs"]
mod common;
#[cfg(test)]
mod tests;

use anyhow::{Result, ensure};
use candle_fp8::{CheckpointWriter, Format, QuantConfig, WriteEvent};
use clap::Parser;
use common::note;
use std::io::Write;
use std::path::{Path, PathBuf};

/// Writes a quantized copy of a BF16, F16 or F32 model. Routers, norms, embeddings, vision towers
/// and the output layer stay as they are
#[derive(Parser)]
struct Args {
    /// A checkpoint folder, a safetensors file, or a model id on the Hugging Face Hub
    #[arg(long)]
    model: String,
    /// fp8-block, in DeepSeek's dialect, or fp8-tensor, fp8-channel, mxfp8, nvfp4 or mxfp4, in compressed-tensors'.
    /// For a file: fp8-tensor, mxfp8 or nvfp4, in ComfyUI's
    #[arg(long)]
    format: Format,
    /// A new or empty folder. For a file, also a new name that ends in .safetensors
    #[arg(long, value_name = "PATH")]
    out: PathBuf,
    /// Keeps the layers whose names contain a match, such as 'layers\.0\.|self_attn'. Can be repeated
    #[arg(long, value_name = "REGEX")]
    skip: Vec<String>,
    /// Takes each FP4 scale from its block's largest magnitude, which is faster and less accurate
    #[arg(long)]
    no_scale_search: bool,
    /// Also prints the relative L2 error of all quantized weights, which takes longer
    #[arg(long)]
    report_error: bool,
}

fn main() -> Result<()> {
    common::main(|args, stdout| run(&args, stdout, |warning| note!("Warning: {warning}")))
}

fn run(args: &Args, stdout: &mut impl Write, mut warn: impl FnMut(String)) -> Result<()> {
    let recipe = common::recipe(args.format, args.no_scale_search);
    let writer = CheckpointWriter::new(&args.out, recipe)?.with_error_measured(args.report_error);
    let writer = args.skip.iter().try_fold(writer, |writer, regex| writer.with_skipped(regex))?;
    // The writer would refuse it too, but only after its weights are downloaded.
    let refuse_quantized = |dir: &Path| {
        ensure!(!QuantConfig::from_dir(dir)?.is_quantized(), "{} is already quantized", args.model);
        Ok(())
    };
    let source = match Path::new(&args.model) {
        file if file.is_file() => file.into(),
        _ => common::hub::folder_with(&args.model, refuse_quantized)?.0,
    };

    let bar = common::progress_bar(0, "Quantizing {wide_bar} {bytes}/{total_bytes}")?;
    let report = writer.write(source, |event| match event {
        WriteEvent::Warning(warning) => bar.suspend(|| warn(warning.into())),
        WriteEvent::Progress { done, total } => {
            bar.set_length(total as u64);
            bar.set_position(done as u64);
        }
        WriteEvent::File { number, count: count @ 2.. } => {
            bar.suspend(|| note!("Wrote file {number} of {count}"))
        }
        _ => {}
    })?;
    drop(bar);

    let [read, written] = [report.source_bytes, report.written_bytes].map(common::mebibytes);
    let (out, layers, format) = (std::path::absolute(&args.out)?, report.layers, args.format);
    let out = out.display();
    writeln!(stdout, "{out}: {layers} layers in {format}, {read:.1} MiB to {written:.1} MiB")?;
    if let Some(error) = report.relative_error {
        writeln!(stdout, "Relative error of the weights: {error:.4}")?;
    }
    Ok(())
}
