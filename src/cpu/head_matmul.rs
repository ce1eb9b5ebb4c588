//! A product for each attention head, over plain weights.

use super::float::dot;
use super::matrices::Matrices;
use super::threads;

/// `x [tokens, heads, K]` times `weight [heads, N, K]`: `[tokens, heads, N]`.
pub(crate) fn head_matmul(x: &Matrices, weight: &Matrices) -> Vec<f32> {
    let mut out = vec![0.; x.total_rows() * weight.rows];
    let cycles = out.len() * x.cols / 4;
    threads::for_each(out.chunks_mut(weight.rows).enumerate(), cycles, |(index, out)| {
        let (mut values, mut weights) = (vec![0.; x.cols], vec![0.; x.cols]);
        x.read_row(index, &mut values);
        for (row, out) in (index % weight.count * weight.rows..).zip(out) {
            weight.read_row(row, &mut weights);
            *out = dot(&values, &weights);
        }
    });
    out
}
