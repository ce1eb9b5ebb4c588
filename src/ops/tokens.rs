//! The two ends of a step. On a GPU they are this crate's kernels, which start while the kernel
//! before them ends.

use candle_core::{Result, Tensor};
#[cfg(feature = "cuda")]
use {crate::cuda, candle_core::Device};

/// What [`argmax`] gives for a row that holds a NaN.
pub(crate) const NAN_ROW: u32 = u32::MAX;

/// Copies `words` to the start of a contiguous U32 vector.
pub(crate) fn overwrite(to: &Tensor, words: &[u32]) -> Result<()> {
    #[cfg(feature = "cuda")]
    if to.device().is_cuda() {
        return cuda::upload(words, to);
    }
    to.slice_set(&Tensor::new(words, to.device())?, 0, 0)
}

/// The tokens that a queued step will draw. Only a GPU has such a step.
#[cfg(feature = "cuda")]
pub(crate) use cuda::Drawn;

/// The rows `ids` of a contiguous matrix, times `scale`. The caller has checked the U32 ids.
pub(crate) fn gather_rows(table: &Tensor, ids: &Tensor, scale: f64) -> Result<Tensor> {
    #[cfg(feature = "cuda")]
    if let Device::Cuda(device) = table.device() {
        let rows = cuda::gather_rows(device, table, ids, scale as f32)?;
        return Ok(super::from_cuda(rows, (ids.elem_count(), table.dim(1)?)));
    }
    let rows = table.index_select(ids, 0)?;
    if scale == 1. { Ok(rows) } else { rows * scale }
}

/// The first index of the largest value in each row of a contiguous F32 matrix, as U32.
pub(crate) fn argmax(logits: &Tensor) -> Result<Tensor> {
    let (rows, cols) = logits.dims2()?;
    #[cfg(feature = "cuda")]
    if let Device::Cuda(device) = logits.device() {
        return Ok(super::from_cuda(cuda::argmax(device, logits)?, rows));
    }
    let best = |row: &[f32]| {
        if row.iter().any(|logit| logit.is_nan()) {
            return NAN_ROW;
        }
        let largest = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        row.iter().position(|&logit| logit == largest).unwrap_or(0) as u32
    };
    let ids = super::host::Locked::new(logits).slice()?.chunks(cols).map(best).collect();
    Tensor::from_vec(ids, rows, logits.device())
}
