//! The values of a tensor, for code that knows nothing of scales.

use super::names::has_scale;
use super::shape::WeightShape;
use super::{Slice, StoredLayer};
use crate::checkpoint::config::QuantConfig;
use crate::checkpoint::tensors::{Reader, Role};
use crate::ops;
use crate::tensor::Operand;
use candle_core::{DType, Result, Shape, Tensor, bail};
use candle_nn::VarBuilder;

impl QuantConfig {
    /// `vb.get(shape, name)` for norms, embeddings and whatever else is not one of these layers.
    ///
    /// Where `vb.get` would hand over raw FP8 codes as if they were values, this applies their
    /// scales or, if there are none, fails.
    pub fn get_plain(
        &self,
        shape: impl Into<Shape>,
        name: &str,
        vb: &VarBuilder,
    ) -> Result<Tensor> {
        let reader = Reader::new(self, vb);
        let (name, shape) = (reader.path(name), shape.into());
        self.merged(&name, vb.dtype(), |dtype| read_dense(&reader, &name, shape.dims(), dtype))?
            .to_device(vb.device())
    }
}

/// The layer whose weight would have this name.
pub(crate) fn layer_of(tensor: &str) -> &str {
    if tensor == "weight" { "" } else { tensor.strip_suffix(".weight").unwrap_or(tensor) }
}

/// The tensor `name` on the CPU, with its scales applied if it has any, and with no adapter.
pub(crate) fn read_dense(
    reader: &Reader<'_>,
    name: &str,
    dims: &[usize],
    dtype: DType,
) -> Result<Tensor> {
    let layer = layer_of(name);
    let shape = match *dims {
        _ if !has_scale(reader, layer) => {
            let packed = format!("{name}_packed");
            let name = if reader.stores(&packed) { &packed } else { name };
            let stored = reader.open(name, Role::Values)?;
            if !stored.is_float() {
                bail!(
                    "{name}: the dtype is {:?} and there is no scale; expected BF16, F16 or F32",
                    stored.dtype
                )
            }
            stored.require_dims(dims)?;
            return stored.whole()?.to_dtype(dtype);
        }
        [rows, cols] => WeightShape::matrix(rows, cols),
        [matrices, rows, cols] if matrices > 0 => {
            WeightShape { matrices: Some(matrices), ..WeightShape::matrix(rows, cols) }
        }
        _ => bail!("{name}: a tensor of shape {dims:?} has a scale; expected one only on a matrix"),
    };
    let mut reader = reader.exact();
    reader.quant.own_adapter = Default::default();
    let stored = StoredLayer::open(&reader, layer, shape)?;
    // The halves of a stacked gate and up may each have a scale of their own.
    let part_rows =
        if dims.len() == 3 && shape.rows.is_multiple_of(2) { shape.rows / 2 } else { shape.rows };
    let mut parts = Vec::new();
    for matrix in 0..shape.matrices.unwrap_or(1) {
        for start in (0..shape.rows).step_by(part_rows) {
            let slice = Slice {
                matrix,
                part: start..start + part_rows,
                rows: 0..part_rows,
                cols: 0..shape.cols,
            };
            parts.push(match stored.read(&slice)?.values {
                Operand::Scaled(part) => ops::dequantize(&part, dtype)?,
                Operand::Plain(part) => part.to_dtype(dtype)?,
            });
        }
    }
    Tensor::cat(&parts, 0)?.reshape(dims)
}
