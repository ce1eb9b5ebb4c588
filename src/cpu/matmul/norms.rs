//! The L2 norm of each column of a weight, which says how much an input channel counts in the output.
//!
//! Rounding to integers loses the small values of a group. Trained models have channels whose
//! activations are tiny and whose weights are huge, or the reverse, so size alone cannot tell which
//! values may be lost. With the norms, the integer GEMMs even the channels out, as SmoothQuant does,
//! and the I8 algorithms estimate each token's error and refine the token until that is small.

use super::decode::{Code, decode_panel, with_code};
use super::fit::{IntegerFit, TileFit, add_squares, relative_norms};
use super::layout::{Layout, Panel, TILE_K};
use super::sign_drift;
use super::small_codes::SmallCodes;
use crate::cpu::kernel::Kernel;
use crate::cpu::simd::{LANES, Simd};
use crate::cpu::threads;

#[derive(Debug)]
pub(super) struct ColumnNorms {
    /// For each packed column, its norm over the smallest nonzero one. Padded to whole K tiles.
    pub relative: Vec<f32>,
    /// That smallest norm.
    pub unit: f64,
    pub small_codes: SmallCodes,
    pub has_sign_drift: bool,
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
        let blank = TileFacts {
            squares: [0.; TILE_K],
            small_codes: SmallCodes::ANY,
            sign_drift: 0,
            fit: TileFit::default(),
        };
        let mut tiles = vec![blank; count * k_tiles];
        let cycles = count * layout.rows * layout.cols;
        threads::for_each(tiles.iter_mut().enumerate(), cycles, |(task, tile)| {
            let panels: Vec<_> = (0..layout.panels()).map(|p| panel(task / k_tiles, p)).collect();
            let first = task % k_tiles * TILE_K;
            let squares = &mut tile.squares[..TILE_K.min(layout.packed_cols() - first)];
            sum_squares(kernel, layout, &panels, first, squares);
            tile.small_codes = SmallCodes::measure(kernel, layout, &panels, first, squares);
            tile.sign_drift = sign_drift::measure(layout, &panels, first, squares.len());
            tile.fit = TileFit::measure(kernel, layout, &panels, first, squares);
        });
        let of_matrix = |tiles: &[TileFacts]| {
            let squares = Vec::from_iter(tiles.iter().flat_map(|tile| tile.squares));
            let drift = tiles.iter().map(|tile| tile.sign_drift).sum();
            let (relative, unit_square) = relative_norms(&squares);
            Self {
                relative,
                unit: unit_square.sqrt(),
                small_codes: SmallCodes::worst(tiles.iter().map(|tile| tile.small_codes)),
                has_sign_drift: !sign_drift::is_negligible(layout, drift),
                fit: IntegerFit::new(tiles.iter().map(|tile| tile.fit)),
            }
        };
        tiles.chunks(k_tiles).map(of_matrix).collect()
    }

    /// The norm of a token's output, over `unit`, if the columns are uncorrelated.
    #[inline(always)]
    pub(super) fn of_output(&self, values: &[f32]) -> f32 {
        let mut sums = [0.; LANES];
        let vectors = values.as_chunks::<LANES>().0.iter();
        for (values, norms) in vectors.zip(self.relative.as_chunks::<LANES>().0) {
            for lane in 0..LANES {
                sums[lane] += f64::from(values[lane] * norms[lane]).powi(2);
            }
        }
        sums.iter().sum::<f64>().sqrt() as f32
    }

    pub(super) fn bytes(&self) -> usize {
        size_of_val(&*self.relative) + size_of_val(&*self.fit.i8_variances)
    }
}

/// What is measured of [`TILE_K`] columns.
#[derive(Clone)]
struct TileFacts {
    squares: [f64; TILE_K],
    small_codes: SmallCodes,
    sign_drift: i64,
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
