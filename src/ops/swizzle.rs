//! 8-bit scales between plain rows and the padded 128 x 4 layout.

use super::check;
use super::host::{self, Locked};
use crate::format::{swizzled_index, swizzled_shape};
use crate::tensor::contiguous;
use candle_core::{CpuStorage, CustomOp1, DType, Layout, Result, Shape, Tensor, bail};
#[cfg(feature = "cuda")]
use {crate::cuda, candle_core::CudaStorage};

/// Plain rows of 8-bit scales `[.., R, C]` to the padded 128 x 4 layout. The result has `R`
/// rounded up to a multiple of 128, and `C` to a multiple of 4.
pub fn swizzle_scales(scales: &Tensor) -> Result<Tensor> {
    Swizzle::new(scales, scales.dims(), false)?.apply()
}

/// Swizzled scales, in any shape of the right size, to plain rows of shape `dims`.
pub fn unswizzle_scales(scales: &Tensor, dims: &[usize]) -> Result<Tensor> {
    Swizzle::new(scales, dims, true)?.apply()
}

struct Swizzle {
    /// Contiguous U8 or F8E4M3.
    scales: Tensor,
    /// Of one matrix, without padding.
    rows: usize,
    cols: usize,
    /// The bytes of one swizzled matrix.
    padded_len: usize,
    to_plain_rows: bool,
    out_shape: Shape,
}

impl Swizzle {
    fn new(scales: &Tensor, dims: &[usize], to_plain_rows: bool) -> Result<Self> {
        check::supported(scales.device())?;
        if !matches!(scales.dtype(), DType::U8 | DType::F8E4M3) {
            bail!("the scales have dtype {:?}; expected U8 or F8E4M3", scales.dtype())
        }
        let &[ref leading @ .., rows, cols] = dims else {
            bail!("the plain scales have shape {dims:?}; expected two or more axes")
        };
        check::rows("the plain scales", dims)?;
        check::rows("the plain scales", &[rows, cols])?;
        let (padded_rows, padded_cols) = swizzled_shape(rows, cols)?;
        let padded = [leading, &[padded_rows, padded_cols]].concat();
        let len = padded.iter().fold(1, |len: usize, &size| len.saturating_mul(size));
        if to_plain_rows && scales.elem_count() != len {
            bail!(
                "the swizzled scales have shape {:?}; expected the size of {padded:?} for {dims:?}",
                scales.dims()
            )
        }
        Ok(Self {
            scales: contiguous(scales.clone())?,
            rows,
            cols,
            padded_len: padded_rows * padded_cols,
            to_plain_rows,
            out_shape: if to_plain_rows { dims.into() } else { padded.into() },
        })
    }

    fn apply(self) -> Result<Tensor> {
        if self.scales.elem_count() == 0 {
            return Tensor::zeros(self.out_shape, self.scales.dtype(), self.scales.device());
        }
        self.scales.clone().apply_op1(self)
    }
}

impl CustomOp1 for Swizzle {
    fn name(&self) -> &'static str {
        "candle-fp8 swizzle"
    }

    fn cpu_fwd(&self, scales: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let scales = Locked::input(scales, layout);
        let scales = scales.slice::<u8>()?;
        let mut out = vec![0; self.out_shape.elem_count()];
        for plain in 0..scales.len().min(out.len()) {
            let (row, col) = (plain / self.cols, plain % self.cols);
            let swizzled =
                row / self.rows * self.padded_len + swizzled_index(row % self.rows, col, self.cols);
            let (from, to) = if self.to_plain_rows { (swizzled, plain) } else { (plain, swizzled) };
            out[to] = scales[from];
        }
        Ok((host::byte_storage(out, self.scales.dtype()), self.out_shape.clone()))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(&self, scales: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        let (matrix, len) = ((self.rows, self.cols), self.out_shape.elem_count());
        let out = cuda::swizzle(&scales.device, &self.scales, matrix, self.to_plain_rows, len)?;
        Ok((out, self.out_shape.clone()))
    }
}
