//! One token's activations for the I8 GEMM. As in LLM.int8(), the few that count most in the output
//! are taken out and multiplied in F32, by exact weights. The others then fit 8 bits well.

use super::encode::{LARGEST_I8, integer_scale, k_tile_words};
use super::layout::TILE_K;
use super::norms::ColumnNorms;
use super::tile::Sums;
use crate::cpu::float::{ROUNDING_MAGIC, amax};
use crate::cpu::simd::{LANES, Lanes, Line, Simd};
use crate::format::{ErrorAllowance, InputRounding};
use bytemuck::cast_slice_mut;

/// Any share of the output over this many times the token's RMS is an outlier. That is at most one
/// in 49, and rounding the others then seldom exceeds [`ERRORS`]. If it does, the limit is lowered.
const OUTLIER_RATIO: f32 = 7.;

/// The relative errors that rounding both operands may add, of two kinds that add in squares: as a
/// share of the whole output, and as a share of what comes from values that are not the largest of
/// their FP8 group. FP8 rounds only the latter, by about 2.6e-2.
const ERRORS: [f32; 2] = [3e-3, 1.5e-2];

/// Rounding four values adds at most 2 to this, and 128 times a weight of 255 fits in I16.
const LARGEST_QUAD_SUM: f32 = 126.;

const VECTORS: usize = TILE_K / LANES;

type KTile = [u32; k_tile_words(4)];

#[derive(Clone, Copy, Default)]
pub(super) struct Outlier {
    col: u32,
    /// The activation times the norm of its column.
    value: f32,
}

/// Writes each K tile of `values` to every `stride`th of `slots`, and returns what it has left out,
/// and the error that rounding adds to the output, over `norms.unit`. `values` is overwritten.
#[inline(always)]
pub(super) fn quantize<S: Simd>(
    simd: S,
    values: &mut [f32],
    norms: &ColumnNorms,
    rounding: &InputRounding,
    (slots, stride): (&mut [KTile], usize),
) -> (Vec<Outlier>, f32) {
    // Each value's share of the output, as if the weight's columns were uncorrelated. The largest
    // is 1, so that squares stay within F32.
    for (value, norm) in values.iter_mut().zip(&norms.relative) {
        *value *= norm;
    }
    let unit = amax(values).clamp(f32::MIN_POSITIVE, f32::INFINITY);
    let shares: &mut [Lanes] = values.as_chunks_mut().0;
    let [output, of_largest] = match rounding {
        InputRounding::Within(ErrorAllowance::Fp8 { group: ..TILE_K, .. }) => {
            normalize::<S, 2>(simd, shares, unit)
        }
        _ => normalize::<S, VECTORS>(simd, shares, unit),
    };
    let budget = ERRORS[0].powi(2) * output + ERRORS[1].powi(2) * (output - of_largest).max(0.);

    let mut limit = OUTLIER_RATIO * (output / (shares.len() * LANES) as f32).sqrt();
    let mut outliers = Vec::with_capacity(16);
    loop {
        take_outliers(simd, shares, unit, limit, &mut outliers);
        let mut errors = simd.splat(0);
        for (index, shares) in shares.as_chunks().0.iter().enumerate() {
            let (slot, variance) = (&mut slots[index * stride], norms.fit.i8_variances[index]);
            errors = simd.add(errors, round(simd, shares, unit, variance, slot));
        }
        // A token that is not finite makes both NaN, and needs nothing further.
        let errors = simd.sum(errors);
        if errors > budget { limit *= 0.7 } else { return (outliers, errors.sqrt() * unit) }
    }
}

/// Divides `shares` by `unit`. Returns the sum of their squares, and the same for only the largest
/// of every `GROUP` vectors.
#[inline(always)]
fn normalize<S: Simd, const GROUP: usize>(simd: S, shares: &mut [Lanes], unit: f32) -> [f32; 2] {
    let (factor, mut all, mut of_largest) = (simd.splat_f32(unit.recip()), simd.splat(0), 0.);
    for group in shares.as_chunks_mut::<GROUP>().0 {
        let [mut sum, mut largest] = [simd.splat(0); 2];
        for shares in group {
            let normalized = simd.mul(simd.load_lanes(shares), factor);
            let squares = simd.mul(normalized, normalized);
            *shares = simd.to_lanes(normalized);
            (sum, largest) = (simd.add(sum, squares), simd.max(largest, squares));
        }
        all = simd.add(all, sum);
        of_largest += amax(&simd.to_lanes(largest));
    }
    [simd.sum(all), of_largest]
}

/// Lists the values whose shares are over `limit`, and makes those shares zero.
#[inline(always)]
fn take_outliers(
    simd: impl Simd,
    shares: &mut [Lanes],
    unit: f32,
    limit: f32,
    outliers: &mut Vec<Outlier>,
) {
    for (index, shares) in shares.as_chunks_mut::<4>().0.iter_mut().enumerate() {
        let mut over = 0;
        for (vector, shares) in shares.iter().enumerate() {
            let lanes = simd.lanes_over(simd.load_lanes(shares), simd.splat_f32(limit));
            over |= u64::from(lanes) << (vector * LANES);
        }
        while over != 0 {
            let place = over.trailing_zeros() as usize;
            let share = std::mem::take(&mut shares.as_flattened_mut()[place]);
            outliers.push(Outlier { col: (index * 4 * LANES + place) as u32, value: share * unit });
            over &= over - 1;
        }
    }
}

/// Rounds a K tile into `slot`. Returns parts of the squared error that this adds to the output,
/// together with that of weights whose rounding has this variance.
#[inline(always)]
fn round<S: Simd>(
    simd: S,
    shares: &[Lanes; VECTORS],
    unit: f32,
    weight_variance: f32,
    slot: &mut KTile,
) -> S::Vector {
    let (multiplier, scale) = if S::SUMS_BYTES_IN_I16 {
        integer_scale(LARGEST_QUAD_SUM, largest_quad_sum(simd, shares))
    } else {
        integer_scale(LARGEST_I8, amax(shares.as_flattened()))
    };
    let (words, tail) = slot.split_at_mut(TILE_K / 4);
    let [mut sum, mut squares, mut errors] = [simd.splat(0); 3];
    for (bytes, shares) in cast_slice_mut::<u32, [u8; LANES]>(words).iter_mut().zip(shares) {
        let exact = simd.load_lanes(shares);
        let rounded =
            simd.mul_add(exact, simd.splat_f32(multiplier), simd.splat_f32(ROUNDING_MAGIC));
        let integers = simd.add(rounded, simd.splat_f32(-ROUNDING_MAGIC));
        let error = simd.mul_add(integers, simd.splat_f32(-scale), exact);
        *bytes = simd.low_bytes(rounded);
        sum = simd.add(sum, integers);
        (squares, errors) =
            (simd.mul_add(exact, exact, squares), simd.mul_add(error, error, errors));
    }
    let correction = -S::BYTE_OFFSET * simd.sum(sum) as i32;
    tail.copy_from_slice(&[(scale * unit).to_bits(), correction.cast_unsigned()]);
    simd.mul_add(squares, simd.splat_f32(weight_variance), errors)
}

/// Without VNNI, x86 sums the products of a *quad* in I16: two neighbouring columns, and the two that
/// lie half a K tile further on. Returns the largest sum of the magnitudes of one sign in a quad.
#[inline(always)]
fn largest_quad_sum(simd: impl Simd, shares: &[Lanes; VECTORS]) -> f32 {
    let (mut largest, (near, far)) = (simd.splat(0), shares.split_at(VECTORS / 2));
    for (near, far) in near.chunks_exact(2).zip(far.chunks_exact(2)) {
        let [mut sums, mut magnitudes] = [[simd.splat(0); 2]; 2];
        for v in 0..2 {
            let (near, far) = (simd.load_lanes(&near[v]), simd.load_lanes(&far[v]));
            sums[v] = simd.add(near, far);
            magnitudes[v] = simd.add(simd.abs(near), simd.abs(far));
        }
        let sums = simd.abs(simd.add_pairs(sums[0], sums[1]));
        let doubled = simd.add(sums, simd.add_pairs(magnitudes[0], magnitudes[1]));
        largest = simd.max(largest, simd.abs(doubled));
    }
    amax(&simd.to_lanes(largest)) / 2.
}

/// The outliers of some tokens by K tile, each with the index of its token among those.
pub(super) struct ByKTile {
    outliers: Vec<(u32, Outlier)>,
    /// Where those of each K tile begin, and where the last ones end.
    starts: Vec<usize>,
}

impl ByKTile {
    /// A counting sort, which keeps each token's order.
    pub(super) fn new<'a>(
        tokens: impl Iterator<Item = &'a [Outlier]> + Clone,
        k_tiles: usize,
    ) -> Self {
        let mut starts = vec![0; k_tiles + 2];
        tokens.clone().flatten().for_each(|outlier| starts[outlier.col as usize / TILE_K + 2] += 1);
        (1..starts.len()).for_each(|index| starts[index] += starts[index - 1]);
        let mut outliers = vec![Default::default(); starts[k_tiles + 1]];
        for (token, of_token) in (0..).zip(tokens) {
            for &outlier in of_token {
                let next = &mut starts[outlier.col as usize / TILE_K + 1];
                outliers[*next] = (token, outlier);
                *next += 1;
            }
        }
        Self { outliers, starts }
    }

    /// Adds the products with a K tile of one panel, whose evened-out weights are `columns`.
    #[inline(always)]
    pub(super) fn add(
        &self,
        simd: impl Simd,
        (k_tile, panel): (usize, usize),
        columns: &[Line; TILE_K],
        sums: &mut [Sums],
    ) {
        for &(token, Outlier { col, value }) in
            &self.outliers[self.starts[k_tile]..self.starts[k_tile + 1]]
        {
            let (column, sum) = (&columns[col as usize % TILE_K], &mut sums[token as usize][panel]);
            *sum = simd.to_line(simd.mul_add(
                simd.load(column),
                simd.splat_f32(value),
                simd.load(sum),
            ));
        }
    }
}
