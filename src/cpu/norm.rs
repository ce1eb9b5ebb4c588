//! RMS norm.

use super::matrices::{Matrices, Values};
use super::threads;
use half::{bf16, f16};

#[derive(Clone, Copy)]
pub(crate) struct Norm<'a> {
    pub weight: &'a [f32],
    pub eps: f32,
}

impl Norm<'_> {
    pub(crate) fn run(&self, x: &Matrices) -> Vec<f32> {
        let mut out = vec![0.; x.total_rows() * x.cols];
        let cycles = out.len();
        threads::for_each(out.chunks_mut(x.cols).enumerate(), cycles, |(row, out)| {
            x.read_row(row, out);
            self.normalize(out);
        });
        out
    }

    /// The norms of the rows of `residual + x_scale * x`, and after them those rows.
    pub(crate) fn run_on_sum(&self, x: &Matrices, x_scale: f32, residual: &Matrices) -> Vec<f32> {
        let len = x.total_rows() * x.cols;
        let mut out = vec![0.; 2 * len];
        let (normed, sums) = out.split_at_mut(len);
        let rows = normed.chunks_mut(x.cols).zip(sums.chunks_mut(x.cols)).enumerate();
        threads::for_each(rows, 2 * len, |(row, (normed, sums))| {
            x.read_row(row, normed);
            residual.read_row(row, sums);
            for (value, sum) in normed.iter_mut().zip(sums) {
                let exact = *sum + x_scale * *value;
                *sum = match x.values {
                    Values::F16(_) => f16::from_f32(exact).into(),
                    Values::Bf16(_) => bf16::from_f32(exact).into(),
                    Values::F32(_) | Values::Scaled(_) => exact,
                };
                *value = *sum;
            }
            self.normalize(normed);
        });
        out
    }

    pub(super) fn normalize(&self, row: &mut [f32]) {
        let factor = (super::float::dot(row, row) / row.len() as f32 + self.eps).sqrt().recip();
        for (value, weight) in row.iter_mut().zip(self.weight) {
            *value *= factor * weight;
        }
    }
}
