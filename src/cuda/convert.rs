//! Dequantizing, and swizzling scales.

use super::abi;
use super::call::{Buffer, Call};
use crate::tensor::ScaledTensor;
use candle_core::{CudaDevice, CudaStorage, DType, Result, Tensor};

pub(crate) fn dequantize(
    device: &CudaDevice,
    x: &ScaledTensor,
    dtype: DType,
) -> Result<CudaStorage> {
    let len = x.dims().iter().product();
    let out = Buffer::new(device, dtype, len)?;
    Call::run(device, |call| {
        let source = call.source(&x.into())?;
        let rows = len as i64 / i64::from(source.cols);
        let args = abi::Dequantize { source, out: out.pointer(), rows, dtype: dtype.into() };
        // SAFETY: `out` has an element for each of `x`'s.
        unsafe { call.launch(abi::fp8_dequantize, &args) }
    })?;
    out.finish()
}

/// Between plain matrices of `rows` by `cols` bytes and their padded form. `len` is the result's.
pub(crate) fn swizzle(
    device: &CudaDevice,
    scales: &Tensor,
    (rows, cols): (usize, usize),
    to_plain_rows: bool,
    len: usize,
) -> Result<CudaStorage> {
    let out = Buffer::new(device, scales.dtype(), len)?;
    Call::run(device, |call| {
        let args = abi::Swizzle {
            from: call.read(scales)?,
            out: out.pointer(),
            matrices: (len.min(scales.elem_count()) / (rows * cols)) as i64,
            rows: rows as i64,
            cols: cols as i64,
            inverse: to_plain_rows.into(),
        };
        // SAFETY: the smaller side holds the plain matrices, and the other as many padded ones.
        unsafe { call.launch(abi::fp8_swizzle, &args) }
    })?;
    out.finish()
}
