//! The L2 norm of each column of a weight, which says how much an input channel counts in the output.
//!
//! Rounding to integers loses the small values of a group. Trained models have channels whose
//! activations are tiny and whose weights are huge, or the reverse, so size alone cannot tell which
//! values may be lost. With the norms, the I16 GEMM evens the channels out, as SmoothQuant does, and
//! the I8 GEMV estimates its error and adds terms until that is small.

use super::decode::{Code, block_scales, decode_columns, with_code};
use super::layout::{Encoding, Layout, Panel, TILE_K};
use crate::cpu::kernel::Kernel;
use crate::cpu::simd::{LANES, Simd};
use crate::cpu::threads;

/// A nonzero norm counts as at least this share of the largest, which keeps products within F32.
const SMALLEST_SHARE: f64 = 1. / (1u64 << 60) as f64;

/// The approximate E4M3 decoder is off by up to 6.5e-5 for the code of zero. That is negligible in
/// a column whose codes have at least this RMS.
const SMALLEST_RMS_CODE: f64 = 0.25;

#[derive(Debug)]
pub(super) struct ColumnNorms {
    /// For each packed column, its norm over the smallest nonzero one. Padded to whole K tiles.
    pub relative: Vec<f32>,
    /// Whether the weight is E4M3, and none of its columns is too small for the approximate decoder.
    pub allow_approximate: bool,
}

impl ColumnNorms {
    /// The norms of each of `count` matrices, whose panels come from `panel(matrix, index)`.
    pub(super) fn measure<'a>(
        layout: &Layout,
        count: usize,
        panel: impl Fn(usize, usize) -> Panel<'a> + Sync,
    ) -> Vec<Self> {
        let (kernel, k_tiles) = (Kernel::current(), layout.packed_cols().div_ceil(TILE_K));
        let mut squares = vec![[0.; TILE_K]; count * k_tiles];
        let mut allowed = vec![layout.encoding == Encoding::E4M3; count * k_tiles];
        let tasks = squares.iter_mut().zip(&mut allowed).enumerate();
        threads::for_each(
            tasks,
            count * layout.rows * layout.cols,
            |(task, (squares, allowed))| {
                let panels: Vec<_> =
                    (0..layout.panels()).map(|p| panel(task / k_tiles, p)).collect();
                let first = task % k_tiles * TILE_K;
                let squares = &mut squares[..TILE_K.min(layout.packed_cols() - first)];
                sum_squares(kernel, layout, &panels, first, squares);
                *allowed = *allowed && has_no_tiny_column(kernel, layout, &panels, first, squares);
            },
        );
        let of_matrix = |(squares, allowed): (&[[f64; TILE_K]], &[bool])| Self {
            relative: relative_norms(squares.as_flattened()),
            allow_approximate: !allowed.contains(&false),
        };
        squares.chunks(k_tiles).zip(allowed.chunks(k_tiles)).map(of_matrix).collect()
    }
}

/// Fills `out` with the squared norms of columns `first..`.
fn sum_squares(kernel: Kernel, layout: &Layout, panels: &[Panel], first: usize, out: &mut [f64]) {
    let (mut columns, mut sums) = ([[0; LANES]; TILE_K], [[0.; LANES]; TILE_K]);
    for panel in panels {
        with_code!(kernel, layout.encoding, |C| with_simd!(kernel, |simd| {
            let (multipliers, columns) = (&[C::REBIAS; TILE_K], &mut columns[..out.len()]);
            decode_columns::<_, C>(simd, layout, panel, first, multipliers, columns);
        }));
        with_simd!(kernel, |simd| for (column, sums) in columns.iter().zip(&mut sums) {
            add_squares(simd, simd.load(column), panel, sums);
        });
    }
    out.iter_mut().zip(sums).for_each(|(out, sums)| *out = sums.iter().sum());
}

/// Whether all columns from `first`, with these squared norms, reach [`SMALLEST_RMS_CODE`].
fn has_no_tiny_column(
    kernel: Kernel,
    layout: &Layout,
    panels: &[Panel],
    first: usize,
    squares: &[f64],
) -> bool {
    let (cols, width) = (first..first + squares.len(), layout.packed_block_cols());
    (first / width..cols.end.div_ceil(width)).all(|block| {
        let mut sums = [0.; LANES];
        with_simd!(kernel, |simd| for panel in panels {
            let scales = block_scales(simd, layout.scales, panel, block);
            add_squares(simd, scales, panel, &mut sums);
        });
        let least = sums.iter().sum::<f64>() * SMALLEST_RMS_CODE.powi(2);
        // Past this are columns of padding, whose activations are zero.
        let used = layout.block_cols.min(layout.cols - block * layout.block_cols);
        let mut members = cols.start.max(block * width)..cols.end.min(block * width + used);
        members.all(|col| squares[col - first] >= least)
    })
}

/// In F64, as squares of F32 weights can leave its range. A row with a NaN must not spoil the others.
#[inline(always)]
fn add_squares<S: Simd>(simd: S, column: S::Vector, panel: &Panel, sums: &mut [f64; LANES]) {
    let weights = simd.to_lanes(simd.mul(column, simd.load(panel.row_scales)));
    for lane in 0..LANES {
        let weight = f64::from(if weights[lane].is_finite() { weights[lane] } else { 0. });
        sums[lane] += weight * weight;
    }
}

fn relative_norms(squares: &[f64]) -> Vec<f32> {
    let nonzero = squares.iter().copied().filter(|&square| square > 0.);
    let floor = nonzero.clone().fold(0., f64::max) * SMALLEST_SHARE.powi(2);
    let smallest = nonzero.fold(f64::INFINITY, f64::min).max(floor);
    let relative = |square: f64| (square / smallest).max(1.).sqrt() as f32;
    squares.iter().map(|&square| if square > 0. { relative(square) } else { 0. }).collect()
}
