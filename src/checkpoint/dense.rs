//! The values of a tensor, for code that knows nothing of scales.

use super::extent::Extent;
use super::layer::{Cut, StoredLayer};
use super::names::has_scale;
use super::reader::{Reader, Role};
use crate::ops;
use crate::tensor::Operand;
use candle_core::{DType, Result, Tensor, bail};

/// The layer whose weight would have this name.
pub(super) fn layer_of(tensor: &str) -> &str {
    if tensor == "weight" { "" } else { tensor.strip_suffix(".weight").unwrap_or(tensor) }
}

/// The tensor `name` on the CPU, with its scales applied if it has any.
pub(super) fn read_dense(
    reader: &Reader<'_>,
    name: &str,
    dims: &[usize],
    dtype: DType,
) -> Result<Tensor> {
    let layer = layer_of(name);
    let extent = match *dims {
        _ if !has_scale(reader, layer) => {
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
        [rows, cols] => Extent::matrix(rows, cols),
        [matrices, rows, cols] if matrices > 0 => {
            Extent { matrices: Some(matrices), ..Extent::matrix(rows, cols) }
        }
        _ => bail!("{name}: a tensor of shape {dims:?} has a scale; expected one only on a matrix"),
    };
    let stored = StoredLayer::open(&reader.exact(), layer, extent)?;
    // The halves of a stacked gate and up may each have a scale of their own.
    let part_rows = if dims.len() == 3 && extent.rows.is_multiple_of(2) {
        extent.rows / 2
    } else {
        extent.rows
    };
    let mut parts = Vec::new();
    for matrix in 0..extent.matrices.unwrap_or(1) {
        for start in (0..extent.rows).step_by(part_rows) {
            let cut = Cut {
                matrix,
                part: start..start + part_rows,
                rows: 0..part_rows,
                cols: 0..extent.cols,
            };
            parts.push(match stored.read(&cut)?.values {
                Operand::Scaled(part) => ops::dequantize(&part, dtype)?,
                Operand::Plain(part) => part.to_dtype(dtype)?,
            });
        }
    }
    Tensor::cat(&parts, 0)?.reshape(dims)
}
