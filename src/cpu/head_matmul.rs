//! A product for each attention head, over plain weights.

use super::kernel::Kernel;
use super::matrices::Matrices;
use super::rows::{FETCH_STEPS, Rows};
use super::scratch::Buffers;
use super::simd::{LANES, Simd};
use super::threads;

/// `x [tokens, heads, K]` times `weight [heads, N, K]`: `[tokens, heads, N]`.
pub(crate) fn head_matmul(x: &Matrices, weight: &Matrices) -> Vec<f32> {
    let (kernel, heads, width) = (Kernel::current(), weight.count, weight.rows);
    let mut out = vec![0.; x.total_rows() * width];
    let cycles = out.len() * x.cols / 4;
    let mut by_head: Vec<_> = out.chunks_mut(width).enumerate().collect();
    by_head.sort_unstable_by_key(|(row, _)| (row % heads, *row));
    threads::for_each(by_head.chunks_mut(x.count).enumerate(), cycles, |(head, outs)| {
        with_simd!(kernel, |simd| multiply(simd, x, &weight.get(head), outs))
    });
    out
}

/// Fills each output with the product of `weight` and the row of `x` that is named beside it.
#[inline(always)]
fn multiply(simd: impl Simd, x: &Matrices, weight: &Matrices, outs: &mut [(usize, &mut [f32])]) {
    let vectors = x.cols.div_ceil(LANES);
    let mut scratch = Buffers::new([outs.len() * vectors, LANES * vectors]);
    let [tokens, buffer] = scratch.split();
    for ((row, _), token) in outs.iter().zip(tokens.chunks_exact_mut(vectors)) {
        token[vectors - 1] = [0.; LANES];
        x.read_floats(simd, *row, &mut token.as_flattened_mut()[..x.cols]);
    }
    for first in (0..weight.rows).step_by(LANES) {
        let rows = first..weight.rows.min(first + LANES);
        let block = Rows::read(simd, weight, rows.clone(), x.cols, buffer);
        let next = rows.end..weight.rows.min(rows.end + LANES);
        let mut upcoming = weight.upcoming(next, outs.len() * FETCH_STEPS);
        for ((_, out), token) in outs.iter_mut().zip(tokens.chunks_exact(vectors)) {
            let products = simd.to_lanes(block.dots(simd, token, &mut upcoming));
            out[rows.clone()].copy_from_slice(&products[..rows.len()]);
        }
    }
}
