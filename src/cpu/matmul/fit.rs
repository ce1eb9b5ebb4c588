//! How well integers hold a weight once each column is divided by its norm.

use super::decode::{Code, decode_panel, with_code};
use super::encode::LARGEST_I8;
use super::layout::{Layout, Panel, TILE_K};
use crate::cpu::float::amax;
use crate::cpu::kernel::Kernel;
use crate::cpu::simd::{LANES, Lanes, Line, Simd};

/// A nonzero norm counts as at least this share of the largest, which keeps products within F32.
const SMALLEST_SHARE: f64 = 1. / (1u64 << 60) as f64;

/// The most relative error that a matrix may take on in I8. Normal values take on 6.5e-3. Past this,
/// a token's allowance would leave so little for its own rounding that much of it became outliers.
const LARGEST_I8_ERROR: f32 = 1.15e-2;
/// The same where sums in I16 make the activations coarser.
const LARGEST_I8_ERROR_IN_QUADS: f32 = 0.95e-2;

/// The most [`inflation`] that I8 and I16 have room for.
const LARGEST_INFLATIONS: [f32; 2] = [3., 24.];

#[derive(Debug)]
pub(super) struct IntegerFit {
    /// For each K tile, the square of the relative error that rounding to I8 adds to a column.
    pub i8_variances: Vec<f32>,
    i8_error: f32,
    inflation: f32,
}

impl IntegerFit {
    pub(super) fn new(tiles: impl Iterator<Item = TileFit> + Clone) -> Self {
        let i8_variances: Vec<_> = tiles.clone().map(|tile| tile.i8_variance).collect();
        let i8_error = (i8_variances.iter().sum::<f32>() / i8_variances.len() as f32).sqrt();
        let inflation = tiles.map(|tile| tile.inflation).fold(0., f32::max);
        Self { i8_variances, i8_error, inflation }
    }

    pub(super) fn allows_i8(&self, kernel: Kernel) -> bool {
        let largest =
            if kernel.sums_bytes_in_i16() { LARGEST_I8_ERROR_IN_QUADS } else { LARGEST_I8_ERROR };
        self.inflation <= LARGEST_INFLATIONS[0] && self.i8_error <= largest
    }

    pub(super) fn allows_i16(&self) -> bool {
        self.inflation <= LARGEST_INFLATIONS[1]
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct TileFit {
    i8_variance: f32,
    /// That of the worst panel.
    inflation: f32,
}

impl TileFit {
    /// For columns `first..`, which have these squared norms.
    pub(super) fn measure(
        kernel: Kernel,
        layout: &Layout,
        panels: &[Panel],
        first: usize,
        squares: &[f64],
    ) -> Self {
        let (norms, unit_square) = relative_norms(squares);
        let (mut columns, mut multipliers) = ([[0; LANES]; TILE_K], [0.; TILE_K]);
        divide_by_norms(
            with_code!(kernel, layout.encoding, |C| C::REBIAS),
            &norms,
            &mut multipliers,
        );
        let largest = amax(&norms);
        let norms: Vec<_> = norms.iter().map(|norm| (norm / largest).powi(2)).collect();
        let mean =
            norms.iter().sum::<f32>() / norms.iter().filter(|&&norm| norm > 0.).count() as f32;
        let (mut sums, mut worst) = ([0.; LANES], 0f32);
        for panel in panels {
            let columns = &mut columns[..squares.len()];
            let amax =
                decode_panel(kernel, layout, panel, (first, layout.lines), &multipliers, columns);
            with_simd!(kernel, |simd| {
                add_squares(simd, simd.load_lanes(&amax), panel, &mut sums);
                worst = worst.max(inflation(simd, columns, amax, &norms, mean));
            });
        }
        // Rounding to steps of `amax / 127` adds a twelfth of a step's square to each weight.
        let variance = (sums.iter().sum::<f64>() / unit_square) as f32 / (12. * LARGEST_I8.powi(2));
        Self { i8_variance: variance, inflation: worst }
    }
}

/// How many times larger dividing by the norms makes a row's rounding errors, for inputs of even
/// size. It is 1 for a row whose weights follow the norms. But the norms follow the largest rows, and
/// may suit the others badly. Single rows stray by chance, so this is what most of a panel reaches.
///
/// `norms` are squared, and `mean` is their mean.
#[inline(always)]
fn inflation(simd: impl Simd, columns: &[Line], amax: Lanes, norms: &[f32], mean: f32) -> f32 {
    let factors = simd.load_lanes(&amax.map(f32::recip));
    let [mut evened, mut original] = [simd.splat(0); 2];
    for (column, &norm) in columns.iter().zip(norms) {
        let weights = simd.mul(simd.load(column), factors);
        let squares = simd.mul(weights, weights);
        evened = simd.add(evened, squares);
        original = simd.mul_add(squares, simd.splat_f32(norm), original);
    }
    let (mut rows, original) = (simd.to_lanes(evened), simd.to_lanes(original));
    for (row, original) in rows.iter_mut().zip(original) {
        // A row of zeros gives NaN, and counts as 1.
        *row = (*row * mean / original).max(1.);
    }
    rows.select_nth_unstable_by(LANES / 4 - 1, f32::total_cmp).1.sqrt()
}

/// What the columns of a K tile are multiplied by as they are decoded, to even them out.
#[inline(always)]
pub(super) fn divide_by_norms(rebias: f32, norms: &[f32], multipliers: &mut [f32; TILE_K]) {
    for (multiplier, &norm) in multipliers.iter_mut().zip(norms) {
        *multiplier = if norm > 0. { rebias / norm } else { 0. };
    }
}

/// In F64, as squares of F32 weights can leave its range. A row with a NaN must not spoil the others.
#[inline(always)]
pub(super) fn add_squares<S: Simd>(
    simd: S,
    column: S::Vector,
    panel: &Panel,
    sums: &mut [f64; LANES],
) {
    let weights = simd.to_lanes(simd.mul(column, simd.load(panel.row_scales)));
    for lane in 0..LANES {
        let weight = f64::from(if weights[lane].is_finite() { weights[lane] } else { 0. });
        sums[lane] += weight * weight;
    }
}

/// Each norm over the smallest nonzero one, and the square of that one.
pub(super) fn relative_norms(squares: &[f64]) -> (Vec<f32>, f64) {
    let nonzero = squares.iter().copied().filter(|&square| square > 0.);
    let floor = nonzero.clone().fold(0., f64::max) * SMALLEST_SHARE.powi(2);
    let smallest = nonzero.fold(f64::INFINITY, f64::min).max(floor);
    let relative = |square: f64| (square / smallest).max(1.).sqrt() as f32;
    let norms = squares.iter().map(|&square| if square > 0. { relative(square) } else { 0. });
    (norms.collect(), smallest)
}
