//! RMS norm.

use super::float::dot;
use super::kernel::Kernel;
use super::matrices::{Float, Matrices, Values};
use super::simd::Simd;
use super::threads;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

#[derive(Clone, Copy)]
pub(crate) struct Norm<'a> {
    pub weight: &'a [f32],
    pub eps: f32,
}

impl Norm<'_> {
    pub(crate) fn run(&self, x: &Matrices) -> Vec<f32> {
        let mut out = vec![0.; x.total_rows() * x.cols];
        let (kernel, cycles) = (Kernel::current(), out.len());
        threads::for_each(out.chunks_mut(x.cols).enumerate(), cycles, |(row, out)| {
            with_simd!(kernel, |simd| {
                x.read_floats(simd, row, out);
                self.normalize(simd, out);
            })
        });
        out
    }

    /// The norms of the rows of `residual + x_scale * x`, and after them those rows.
    pub(crate) fn run_on_sum(&self, x: &Matrices, x_scale: f32, residual: &Matrices) -> Vec<f32> {
        let (kernel, len) = (Kernel::current(), x.total_rows() * x.cols);
        let mut out = vec![0.; 2 * len];
        let (normed, sums) = out.split_at_mut(len);
        let rows = normed.chunks_mut(x.cols).zip(sums.chunks_mut(x.cols)).enumerate();
        threads::for_each(rows, 2 * len, |(row, (normed, sums))| {
            with_simd!(kernel, |simd| {
                x.read_floats(simd, row, normed);
                residual.read_floats(simd, row, sums);
                for (sum, value) in sums.iter_mut().zip(&*normed) {
                    *sum += x_scale * value;
                }
                round_like(x.values, sums);
                normed.copy_from_slice(sums);
                self.normalize(simd, normed);
            })
        });
        out
    }

    #[inline(always)]
    pub(super) fn normalize(&self, simd: impl Simd, row: &mut [f32]) {
        let factor = (dot(simd, row, row) / row.len() as f32 + self.eps).sqrt().recip();
        for (value, weight) in row.iter_mut().zip(self.weight) {
            *value *= factor * weight;
        }
    }
}

/// Rounds `values` to numbers that the type of `like` holds.
#[inline(always)]
fn round_like(like: Values, values: &mut [f32]) {
    const CHUNK: usize = 256;
    match like {
        Values::F16(_) => {
            for values in values.chunks_mut(CHUNK) {
                let halves = &mut [f16::ZERO; CHUNK][..values.len()];
                f16::round_all(values, halves);
                halves.convert_to_f32_slice(values);
            }
        }
        Values::Bf16(_) => {
            for value in values {
                *value = bf16::from_f32(*value).to_f32();
            }
        }
        Values::F32(_) | Values::Scaled(_) => {}
    }
}
