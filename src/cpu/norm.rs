//! RMS norm.

use super::float::{dot, power_of_two};
use super::kernel::Kernel;
use super::matrices::Matrices;
use super::simd::Simd;
use super::threads;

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
                normed.copy_from_slice(sums);
                self.normalize(simd, normed);
            })
        });
        out
    }

    #[inline(always)]
    pub(super) fn normalize(&self, simd: impl Simd, row: &mut [f32]) {
        let mut mean = dot(simd, row, row) / row.len() as f32 + self.eps;
        // Squares leave the range of F32 long before the values do.
        if mean.is_infinite() || mean < power_of_two(-100) {
            let prescale = power_of_two(if mean.is_infinite() { -80 } else { 88 });
            row.iter_mut().for_each(|value| *value *= prescale);
            mean = dot(simd, row, row) / row.len() as f32 + self.eps * prescale * prescale;
        }
        let factor = mean.sqrt().recip();
        for (value, weight) in row.iter_mut().zip(self.weight) {
            *value *= factor * weight;
        }
    }
}
