//! The small kernels of a decoder's step.

use super::abi;
use super::call::Call;
use super::graph::Prologue;
use candle_core::{CudaDevice, CudaStorage, DType, Result, Tensor};

/// With a residual and the scale of `x`, the result is the norms and then the sums.
pub(crate) fn rms_norm(
    device: &CudaDevice,
    x: &Tensor,
    residual: Option<(&Tensor, f32)>,
    weight: &Tensor,
    eps: f32,
) -> Result<CudaStorage> {
    let (dtype, len, cols) = (x.dtype(), x.elem_count(), weight.elem_count());
    // Only a matrix can be strided.
    let matrix = if x.rank() == 2 { x.clone() } else { x.reshape(((), cols))? };
    Call::produce(device, (dtype, if residual.is_some() { 2 * len } else { len }), |call, out| {
        let (x, [row_stride]) = call.read_rows(&matrix)?;
        let args = abi::Norm {
            x,
            residual: call.read_optional(residual.map(|(residual, _)| residual))?,
            weight: call.read(weight)?,
            sum: out + (len * dtype.size_in_bytes()) as abi::Pointer,
            out,
            row_stride,
            dtype: dtype.into(),
            rows: (len / cols) as i32,
            cols: cols as i32,
            x_scale: residual.map_or(1., |(_, scale)| scale),
            eps,
        };
        // SAFETY: the op checked the shapes, and there are sums only with a residual.
        unsafe { call.launch(abi::fp8_rms_norm, &args) }?;
        let inputs = [&matrix, weight].into_iter().chain(residual.map(|(residual, _)| residual));
        call.offer(|| (Prologue::Norm(args), inputs.cloned().collect()));
        Ok(())
    })
}

impl Call {
    /// The offered norm, if it makes all of the BF16 matrix at `tokens` and another kernel can run it.
    pub(super) fn offered_norm(
        &self,
        tokens: abi::Pointer,
        (rows, cols): (i32, i32),
    ) -> Option<abi::Norm> {
        let Some(Prologue::Norm(norm)) = self.offered() else { return None };
        let suits = (norm.out, norm.rows, norm.cols) == (tokens, rows, cols)
            && norm.dtype == abi::Type::Bf16
            && norm.cols as usize <= abi::FUSED_NORM_COLS
            && (norm.x | norm.residual | norm.weight | norm.sum).is_multiple_of(16)
            && norm.row_stride % 8 == 0;
        suits.then_some(norm)
    }
}

/// Every id is a row of `table`.
pub(crate) fn gather_rows(
    device: &CudaDevice,
    table: &Tensor,
    ids: &Tensor,
    scale: f32,
) -> Result<CudaStorage> {
    let (dtype, rows, cols) = (table.dtype(), ids.elem_count(), table.dim(1)?);
    Call::produce(device, (dtype, rows * cols), |call, out| {
        let (table, ids) = (call.read(table)?, call.read(ids)?);
        let (rows, cols) = (rows as i32, cols as i32);
        let args = abi::GatherRows { table, ids, out, dtype: dtype.into(), rows, cols, scale };
        // SAFETY: the ids were checked on the host, and `out` has a row for each.
        unsafe { call.launch(abi::fp8_gather_rows, &args) }
    })
}

pub(crate) fn argmax(device: &CudaDevice, logits: &Tensor) -> Result<CudaStorage> {
    let (rows, cols) = logits.dims2()?;
    Call::produce(device, (DType::U32, rows), |call, ids| {
        let (logits, candidates) =
            (call.read(logits)?, call.scratch(8 * rows * abi::ARGMAX_CANDIDATES));
        let args = abi::Argmax { logits, candidates, ids, rows: rows as i32, cols: cols as i32 };
        // SAFETY: each array has its entries for every row.
        unsafe { call.launch(abi::fp8_argmax, &args) }
    })
}

pub(crate) fn head_matmul(device: &CudaDevice, x: &Tensor, weight: &Tensor) -> Result<CudaStorage> {
    let (tokens, (heads, rows, cols)) = (x.dim(0)?, weight.dims3()?);
    Call::produce(device, (x.dtype(), tokens * heads * rows), |call, out| {
        let (start, [token_stride, head_stride]) = call.read_rows(x)?;
        let args = abi::HeadMatmul {
            x: start,
            weight: call.read(weight)?,
            out,
            token_stride,
            head_stride,
            dtype: x.dtype().into(),
            tokens: tokens as i32,
            heads: heads as i32,
            rows: rows as i32,
            cols: cols as i32,
        };
        // SAFETY: the op checked the shapes.
        unsafe { call.launch(abi::fp8_head_matmul, &args) }
    })
}
