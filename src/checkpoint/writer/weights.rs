//! Quantizes the tensors and writes their files, one file in memory at a time.

use super::output::Output;
use super::source::Item;
use super::{CheckpointWriter, WriteEvent, WriteReport, plan};
use crate::checkpoint::files::listing::INDEX;
use crate::error::about;
use crate::format::{Format, Recipe, merged_layers};
use crate::ops;
use crate::tensor::ScaledTensor;
use candle_core::{DType, Result, Tensor, bail};
use serde_json::{Map, json};
use std::collections::HashMap;

/// The tensors that a dialect has for the quantized layer of a name.
type Dialect = fn(&str, &ScaledTensor) -> Result<Vec<(String, Tensor)>>;

pub fn write(
    items: &[Item],
    &CheckpointWriter { recipe, measures_error, .. }: &CheckpointWriter,
    dialect: Dialect,
    output: &Output,
    mut notify: impl FnMut(WriteEvent),
) -> Result<WriteReport> {
    let layers: HashMap<_, _> =
        items.iter().filter_map(|item| Some((item.quantized_layer()?, item))).collect();
    let (files, total) = (plan::files(items), items.iter().map(Item::bytes).sum());
    let mut squares = measures_error.then(SumsOfSquares::default);
    let (mut weight_map, mut done, mut written_bytes) = (Map::new(), 0, 0);
    for (index, (file, run)) in files.iter().enumerate() {
        let mut tensors = Vec::new();
        for item in &items[run.clone()] {
            let weight = item.load()?;
            match item.quantized_layer() {
                Some(layer) => {
                    let quantized = quantize(layer, &weight, &layers, recipe)?;
                    squares.iter_mut().try_for_each(|squares| squares.add(&weight, &quantized))?;
                    tensors.extend(dialect(layer, &quantized)?);
                }
                None => {
                    require_numbers(&item.name, &weight)?;
                    tensors.push((item.name.clone(), weight));
                }
            }
            done += item.bytes();
            notify(WriteEvent::Progress { done, total });
        }
        for (name, tensor) in &tensors {
            weight_map.insert(name.clone(), json!(file));
            written_bytes += tensor.elem_count() * tensor.dtype().size_in_bytes();
        }
        output.write_tensors(file, tensors)?;
        notify(WriteEvent::File { number: index + 1, count: files.len() });
    }
    if files.len() > 1 {
        let index = json!({"metadata": {"total_size": written_bytes}, "weight_map": weight_map});
        output.write_json(INDEX, &index)?;
    }
    let relative_error = squares.map(|squares| (squares.errors / squares.weights).sqrt());
    Ok(WriteReport { layers: layers.len(), source_bytes: total, written_bytes, relative_error })
}

/// Quantizes one of `layers`. In NVFP4, those that servers merge get one global scale.
fn quantize(
    layer: &str,
    weight: &Tensor,
    layers: &HashMap<&str, &Item>,
    recipe: Recipe,
) -> Result<ScaledTensor> {
    // This refuses a NaN, which would go into the file unseen.
    let mut amax = ops::largest_magnitude(weight).map_err(|error| about(layer, error))?;
    if recipe.format != Format::Nvfp4 {
        return ops::quantize(weight, recipe).map_err(|error| about(layer, error));
    }
    for other in merged_layers(layer) {
        if let Some(item) = layers.get(&*other) {
            let largest = ops::largest_magnitude(&item.load()?);
            amax = amax.max(largest.map_err(|error| about(other, error))?);
        }
    }
    ops::quantize_for_magnitude(weight, recipe, amax).map_err(|error| about(layer, error))
}

/// Refuses NaN in a tensor that is copied, and infinity in a layer's parameters. Elsewhere infinity
/// is in use, as a bound that clips nothing or a bias that rules an expert out.
fn require_numbers(name: &str, tensor: &Tensor) -> Result<()> {
    const CHUNK: usize = 1 << 20;
    if !matches!(tensor.dtype(), DType::BF16 | DType::F16 | DType::F32 | DType::F64) {
        return Ok(());
    }
    let is_parameter = tensor.rank() > 1 || name.ends_with(".weight") || name.ends_with(".bias");
    let is_bad = |value: &f32| value.is_nan() || is_parameter && value.is_infinite();
    let (flat, count) = (tensor.flatten_all()?, tensor.elem_count());
    for start in (0..count).step_by(CHUNK) {
        let chunk = flat.narrow(0, start, CHUNK.min(count - start))?.to_dtype(DType::F32)?;
        if let Some(value) = chunk.to_vec1()?.into_iter().find(is_bad) {
            bail!("{name}: the tensor holds {value}; expected finite numbers")
        }
    }
    Ok(())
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
