//! The L2 norm of each column of a weight, which says how much an input channel counts in the output.
//!
//! Rounding to integers loses the small values of a group. Trained models have channels whose
//! activations are tiny and whose weights are huge, or the reverse, so size alone cannot tell which
//! values may be lost. With the norms, the integer GEMMs even the channels out, as SmoothQuant does,
//! and the I8 algorithms estimate each token's error and refine the token until that is small.

use super::decode::{Code, block_scales, decode_panel, with_code};
use super::fit::{IntegerFit, TileFit, add_squares, relative_norms};
use super::layout::{Encoding, Layout, Panel, TILE_K};
use crate::cpu::kernel::Kernel;
use crate::cpu::simd::{LANES, Simd};
use crate::cpu::threads;

/// The approximate E4M3 decoder is off by up to 6.5e-5 for the code of zero. That is negligible in
/// a column whose codes have at least this RMS.
const SMALLEST_RMS_CODE: f64 = 0.25;

#[derive(Debug)]
pub(super) struct ColumnNorms {
    /// For each packed column, its norm over the smallest nonzero one. Padded to whole K tiles.
    pub relative: Vec<f32>,
    /// Whether the weight is E4M3, and none of its columns is too small for the approximate decoder.
    pub allow_approximate: bool,
    pub fit: IntegerFit,
}

impl ColumnNorms {
    /// The norms of each of `count` matrices, whose panels come from `panel(matrix, index)`.
    pub(super) fn measure<'a>(
        layout: &Layout,
        count: usize,
        panel: impl Fn(usize, usize) -> Panel<'a> + Sync,
    ) -> Vec<Self> {
        let (kernel, k_tiles) = (Kernel::current(), layout.packed_cols().div_ceil(TILE_K));
        let blank =
            TileFacts { squares: [0.; TILE_K], allows_approximate: false, fit: TileFit::default() };
        let mut tiles = vec![blank; count * k_tiles];
        let cycles = count * layout.rows * layout.cols;
        threads::for_each(tiles.iter_mut().enumerate(), cycles, |(task, tile)| {
            let panels: Vec<_> = (0..layout.panels()).map(|p| panel(task / k_tiles, p)).collect();
            let first = task % k_tiles * TILE_K;
            let squares = &mut tile.squares[..TILE_K.min(layout.packed_cols() - first)];
            sum_squares(kernel, layout, &panels, first, squares);
            tile.allows_approximate = layout.encoding == Encoding::E4M3
                && has_no_tiny_column(kernel, layout, &panels, first, squares);
            tile.fit = TileFit::measure(kernel, layout, &panels, first, squares);
        });
        let of_matrix = |tiles: &[TileFacts]| Self {
            relative: relative_norms(&Vec::from_iter(tiles.iter().flat_map(|t| t.squares))).0,
            allow_approximate: tiles.iter().all(|tile| tile.allows_approximate),
            fit: IntegerFit::new(tiles.iter().map(|tile| tile.fit)),
        };
        tiles.chunks(k_tiles).map(of_matrix).collect()
    }

    pub(super) fn bytes(&self) -> usize {
        size_of_val(&*self.relative) + size_of_val(&*self.fit.i8_variances)
    }
}

/// What is measured of [`TILE_K`] columns.
#[derive(Clone)]
struct TileFacts {
    squares: [f64; TILE_K],
    allows_approximate: bool,
    fit: TileFit,
}

/// Fills `out` with the squared norms of columns `first..`.
fn sum_squares(kernel: Kernel, layout: &Layout, panels: &[Panel], first: usize, out: &mut [f64]) {
    let (mut columns, mut sums) = ([[0; LANES]; TILE_K], [[0.; LANES]; TILE_K]);
    let multipliers = [with_code!(kernel, layout.encoding, |C| C::REBIAS); TILE_K];
    for panel in panels {
        decode_panel(
            kernel,
            layout,
            panel,
            (first, layout.lines),
            &multipliers,
            &mut columns[..out.len()],
        );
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
