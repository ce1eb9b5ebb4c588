//! Writes a quantized copy of a Hugging Face checkpoint.

#[path = "../common/mod.rs"]
mod common;
mod dialect;
mod output;
mod plan;
mod readers;
mod source;
#[cfg(test)]
mod tests;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Tensor};
use candle_fp8::{Format, QuantConfig, Recipe, ScaledTensor, merged_layers, ops, read_json};
use clap::Parser;
use common::note;
use fancy_regex::Regex;
use output::Output;
use serde_json::{Map, json};
use source::{Item, Source};
use std::collections::HashMap;
use std::io::Write;
use std::path::PathBuf;

/// Writes a quantized copy of a BF16, F16 or F32 model. Routers, norms, embeddings, vision towers
/// and the output layer stay as they are
#[derive(Parser)]
struct Args {
    /// A checkpoint folder, or a model id on the Hugging Face Hub
    #[arg(long)]
    model: String,
    /// fp8-block, in DeepSeek's dialect, or fp8-tensor, fp8-channel, mxfp8, nvfp4 or mxfp4, in compressed-tensors'
    #[arg(long)]
    format: Format,
    /// A new or empty folder
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Keeps the layers whose names contain a match, such as 'layers\.0\.|self_attn'. Can be repeated
    #[arg(long, value_name = "REGEX", value_parser = Regex::new)]
    skip: Vec<Regex>,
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
    Output::check(&args.out)?;
    let dir = common::hub::folder(&args.model)?;
    ensure!(!QuantConfig::from_dir(&dir)?.is_quantized(), "{} is already quantized", args.model);
    let mut config = read_json(&dir.join("config.json"))?;
    let source = Source::open(&dir)?;
    let mut items = source.items(&config, args.format)?;
    plan::choose(&mut items, &args.skip)?;
    items.iter().try_for_each(|item| plan::check_columns(item, args.format))?;
    config["quantization_config"] = dialect::config(args.format, &plan::plain_layers(&items))?;
    let others = source.other_files()?;
    readers::warnings(&items, args.format).into_iter().for_each(&mut warn);
    if !others.unused_weights.is_empty() {
        warn(format!(
            "these weights are no part of the model, and are left out: {}",
            others.unused_weights.join(", ")
        ));
    }

    let output = Output::create(&args.out)?;
    others.to_copy.iter().try_for_each(|file| output.copy(&dir, file))?;
    let recipe = common::recipe(args.format, args.no_scale_search);
    let mut squares = args.report_error.then(SumsOfSquares::default);
    let written = write_weights(&items, recipe, &output, squares.as_mut())?;
    output.finish(&config)?;

    let layers = items.iter().filter(|item| item.quantize).count();
    let [read, written] = [items.iter().map(Item::bytes).sum(), written].map(common::mebibytes);
    let (out, format) = (std::path::absolute(&args.out)?, args.format);
    let out = out.display();
    writeln!(stdout, "{out}: {layers} layers in {format}, {read:.1} MiB to {written:.1} MiB")?;
    if let Some(SumsOfSquares { errors, weights }) = squares {
        writeln!(stdout, "Relative error of the weights: {:.4}", (errors / weights).sqrt())?;
    }
    Ok(())
}

/// Returns the bytes of the tensors written.
fn write_weights(
    items: &[Item],
    recipe: Recipe,
    output: &Output,
    mut squares: Option<&mut SumsOfSquares>,
) -> Result<usize> {
    let total = items.iter().map(|item| item.bytes() as u64).sum();
    let bar = common::progress_bar(total, "Quantizing {wide_bar} {bytes}/{total_bytes}")?;
    let (files, mut weight_map, mut total_size) = (plan::files(items), Map::new(), 0);
    let layers = items.iter().filter_map(|item| Some((item.quantized_layer()?, item))).collect();
    for (number, (file, run)) in files.iter().enumerate() {
        let mut tensors = Vec::new();
        for item in &items[run.clone()] {
            let weight = item.load()?;
            match item.quantized_layer() {
                Some(layer) => {
                    let quantized = quantize(layer, &weight, &layers, recipe)?;
                    squares.iter_mut().try_for_each(|squares| squares.add(&weight, &quantized))?;
                    tensors.extend(dialect::tensors(layer, &quantized)?);
                }
                None => tensors.push((item.name.clone(), weight)),
            }
            bar.inc(item.bytes() as u64);
        }
        for (name, tensor) in &tensors {
            weight_map.insert(name.clone(), json!(file));
            total_size += tensor.elem_count() * tensor.dtype().size_in_bytes();
        }
        output.write_tensors(file, tensors)?;
        if files.len() > 1 {
            bar.suspend(|| note!("Wrote file {} of {}", number + 1, files.len()));
        }
    }
    if files.len() > 1 {
        let index = json!({ "metadata": { "total_size": total_size }, "weight_map": weight_map });
        output.write_json("model.safetensors.index.json", &index)?;
    }
    Ok(total_size)
}

/// Quantizes one of `layers`. In NVFP4, those that servers merge get one global scale.
fn quantize(
    layer: &str,
    weight: &Tensor,
    layers: &HashMap<&str, &Item>,
    recipe: Recipe,
) -> Result<ScaledTensor> {
    // This refuses a NaN, which would go into the file unseen.
    let mut amax = ops::largest_magnitude(weight).with_context(|| layer.to_owned())?;
    if recipe.format != Format::Nvfp4 {
        return ops::quantize(weight, recipe).with_context(|| layer.to_owned());
    }
    for other in merged_layers(layer) {
        if let Some(item) = layers.get(&*other) {
            amax = amax.max(ops::largest_magnitude(&item.load()?).context(other)?);
        }
    }
    ops::quantize_for_magnitude(weight, recipe, amax).with_context(|| layer.to_owned())
}

#[derive(Default)]
struct SumsOfSquares {
    errors: f64,
    weights: f64,
}

impl SumsOfSquares {
    fn add(&mut self, weight: &Tensor, quantized: &ScaledTensor) -> Result<()> {
        let values = |x: Tensor| x.to_dtype(DType::F32)?.flatten_all()?.to_vec1::<f32>();
        let rounded = values(ops::dequantize(quantized, DType::F32)?)?;
        for (exact, rounded) in values(weight.clone())?.into_iter().zip(rounded) {
            self.errors += f64::from(rounded - exact).powi(2);
            self.weights += f64::from(exact).powi(2);
        }
        Ok(())
    }
}
