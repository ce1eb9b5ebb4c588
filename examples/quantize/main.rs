//! Writes a quantized copy of a Hugging Face checkpoint.

#[path = "../common/mod.rs"]
mod common;
mod dialect;
mod plan;
#[cfg(test)]
mod tests;

use anyhow::{Context, Result, ensure};
use candle_core::safetensors::MmapedSafetensors;
use candle_fp8::{Checkpoint, Format, QuantConfig};
use clap::Parser;
use fancy_regex::Regex;
use plan::Item;
use serde_json::{Map, Value, json};
use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

const COPIED: [&str; 10] = [
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
];

/// Writes a quantized copy of a BF16, F16 or F32 model. Routers, norms, embeddings and the output
/// layer stay as they are
#[derive(Parser)]
struct Args {
    /// A checkpoint folder, or a model id on the Hugging Face Hub
    #[arg(long)]
    model: String,
    /// fp8-block, in DeepSeek's dialect, or fp8-channel, mxfp8, nvfp4 or mxfp4, in compressed-tensors'
    #[arg(long)]
    format: Format,
    /// The folder to make. One that holds anything is refused
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Keeps the layers whose names contain a match, such as 'layers\.0\.|self_attn'. Can be repeated
    #[arg(long, value_name = "REGEX", value_parser = Regex::new)]
    skip: Vec<Regex>,
}

fn main() -> Result<()> {
    run(&Args::parse())
}

fn run(args: &Args) -> Result<()> {
    let out = std::path::absolute(&args.out)?;
    let is_empty = out.read_dir().is_ok_and(|mut entries| entries.next().is_none());
    let is_free = is_empty || out.symlink_metadata().is_err();
    ensure!(is_free, "{} exists, and will not be overwritten", out.display());
    dialect::config(args.format, &[])?;

    let dir = common::hub::folder(&args.model)?;
    ensure!(!QuantConfig::from_dir(&dir)?.is_quantized(), "{} is already quantized", args.model);
    let text = fs::read_to_string(dir.join("config.json")).context("config.json")?;
    let mut config: Map<String, Value> = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
    let hidden_size = config.get("hidden_size").and_then(Value::as_u64).map(|size| size as usize);
    // SAFETY: the source is only read, and nothing else should write to it meanwhile.
    let source = unsafe { MmapedSafetensors::multi(&Checkpoint::files(&dir)?)? };
    let items = plan::items(&source, hidden_size, args.format, &args.skip)?;

    let plain = items.iter().filter(|item| !item.quantize).filter_map(Item::layer);
    // A tied head has no tensor, and is a layer all the same.
    let plain = plain.filter(|&layer| layer != "lm_head").chain(["lm_head"]).map(String::from);
    let scheme = dialect::config(args.format, &plain.collect::<Vec<_>>())?;
    config.insert("quantization_config".into(), scheme);

    // All goes to a folder beside the output, and the config last. Only a whole one is renamed.
    let parent = out.parent().context("the output has no parent folder")?;
    fs::create_dir_all(parent).with_context(|| parent.display().to_string())?;
    let staging = tempfile::Builder::new().prefix("quantize-incomplete-").tempdir_in(parent)?;
    let written = write_weights(&items, args.format, staging.path())?;
    for name in COPIED.into_iter().filter(|name| dir.join(name).exists()) {
        fs::write(staging.path().join(name), fs::read(dir.join(name)).context(name)?)?;
    }
    write_json(&staging.path().join("config.json"), &config.into())?;
    fs::rename(&staging, &out).with_context(|| format!("cannot make {}", out.display()))?;

    let layers = items.iter().filter(|item| item.quantize).count();
    let read = items.iter().map(|item| item.bytes.len()).sum();
    let [read, written] = [read, written].map(common::mebibytes);
    println!(
        "{}: {layers} layers in {}, {read:.1} MiB to {written:.1} MiB",
        out.display(),
        args.format
    );
    Ok(())
}

/// Returns the bytes of the tensors written.
fn write_weights(items: &[Item], format: Format, dir: &Path) -> Result<usize> {
    let total = items.iter().map(|item| item.bytes.len() as u64).sum();
    let bar = common::progress_bar(total, "Quantizing {wide_bar} {bytes}/{total_bytes}")?;
    let (files, mut weight_map, mut total_size) = (plan::files(items), Map::new(), 0);
    for (number, (file, run)) in files.iter().enumerate() {
        let mut tensors = Vec::new();
        for item in &items[run.clone()] {
            match item.layer().filter(|_| item.quantize) {
                Some(layer) => tensors.extend(dialect::encode(layer, &item.load()?, format)?),
                None => tensors.push((item.name.clone(), item.load()?)),
            }
            bar.inc(item.bytes.len() as u64);
        }
        for (name, tensor) in &tensors {
            weight_map.insert(name.clone(), json!(file));
            total_size += tensor.elem_count() * tensor.dtype().size_in_bytes();
        }
        let (path, metadata) = (dir.join(file), HashMap::from([("format".into(), "pt".into())]));
        // safetensors would leave the file readable by its owner alone.
        let usual_permissions = File::create(&path)?.metadata()?.permissions();
        safetensors::serialize_to_file(tensors, Some(metadata), &path).context(file.clone())?;
        fs::set_permissions(&path, usual_permissions)?;
        File::options().write(true).open(&path)?.sync_all()?;
        bar.suspend(|| eprintln!("Wrote file {} of {}", number + 1, files.len()));
    }
    if files.len() > 1 {
        let index = json!({ "metadata": { "total_size": total_size }, "weight_map": weight_map });
        write_json(&dir.join("model.safetensors.index.json"), &index)?;
    }
    Ok(total_size)
}

fn write_json(path: &Path, value: &Value) -> Result<()> {
    fs::write(path, format!("{value:#}\n")).with_context(|| path.display().to_string())
}
