//! One token's activations as sums of scaled I8 terms, for the GEMV with FP4 weights.
//!
//! Every group of 16 columns gets one or two terms. A group whose rounding error would still show in
//! the output, such as one with an outlier, gets further terms for what the earlier ones left.

use super::decode::E2M1;
use super::encode::{LARGEST_I8, SMALLEST_AMAX, integer_scale};
use crate::cpu::float::{ROUNDING_MAGIC, amax};
use crate::cpu::simd::{LANES, Lanes, Simd};
use bytemuck::{Pod, Zeroable, cast, cast_slice_mut};

/// Columns that share a scale once they are I8: two cache lines of E2M1.
pub(super) const TERM_COLS: usize = LANES;

/// The relative errors that one term may leave, of two kinds that add in squares: as a share of the
/// whole output, and as a share of what comes from values that are not the largest of their group.
/// FP8 rounds only the latter, by about 2.6e-2, as it can choose a scale that fits the largest.
const ONE_TERM_ERRORS: [f32; 2] = [3e-3, 8e-3];
/// The same for two terms, which stand in for unrounded activations.
const TWO_TERM_ERRORS: [f32; 2] = [4e-5, 0.];

/// 16 activations as I8, or what earlier terms left of them.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Term {
    /// Of each eight columns, the even ones and then the odd ones, as E2M1 is decoded.
    pub bytes: [u32; 4],
    /// Undoes the offset of the weights.
    pub correction: i32,
    /// What the sum is multiplied by.
    pub scale: f32,
}

/// A further term for one group of columns.
pub(super) struct Residual {
    pub group: usize,
    pub term: Term,
}

impl Term {
    /// Rounds `values`, whose largest magnitude is `amax`, and leaves the rounding errors in them.
    #[inline(always)]
    fn take(simd: impl Simd, values: &mut Lanes, amax: f32) -> Self {
        const ORDER: [usize; TERM_COLS] = [0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15];
        let ((multiplier, scale), exact) =
            (integer_scale(LARGEST_I8, amax), simd.load_lanes(values));
        let rounded =
            simd.mul_add(exact, simd.splat_f32(multiplier), simd.splat_f32(ROUNDING_MAGIC));
        let integers = simd.add(rounded, simd.splat_f32(-ROUNDING_MAGIC));
        *values = simd.to_lanes(simd.mul_add(integers, simd.splat_f32(-scale), exact));
        let (in_order, mut bytes) = (simd.low_bytes(rounded), [0; TERM_COLS]);
        for (byte, col) in bytes.iter_mut().zip(ORDER) {
            *byte = in_order[col];
        }
        let correction = (simd.sum(integers) * -f32::from(E2M1::OFFSET)) as i32;
        // The weights are doubled.
        Self { bytes: cast(bytes), correction, scale: scale / 2. }
    }
}

/// Fills `words` with `terms` terms for each group, and returns the further ones that are needed,
/// and the error that is left in the output, in the units of `norms`. Those are the norms of the
/// weight's columns. `values` is overwritten.
#[inline(always)]
pub(super) fn quantize_i8(
    simd: impl Simd,
    values: &mut [f32],
    norms: &[f32],
    terms: usize,
    words: &mut [u32],
) -> (Vec<Residual>, f32) {
    let groups = values.as_chunks_mut().0;
    let estimator = Estimator::new(simd, groups, norms.as_chunks().0);
    let [mut output, mut of_largest, mut error] = [simd.splat(0); 3];
    let slots = cast_slice_mut::<u32, Term>(words).chunks_exact_mut(terms);
    for (group, (slots, values)) in slots.zip(&mut *groups).enumerate() {
        let largest = amax(values);
        let mut only_largest = *values;
        for value in &mut only_largest {
            *value = if value.abs() < largest { 0. } else { *value };
        }
        output = simd.add(output, estimator.squares(group, values));
        of_largest = simd.add(of_largest, estimator.squares(group, &only_largest));
        slots[0] = Term::take(simd, values, largest);
        for slot in &mut slots[1..] {
            *slot = Term::take(simd, values, amax(values));
        }
        error = simd.add(error, estimator.squares(group, values));
    }

    let [of_all, of_others] = if terms == 1 { ONE_TERM_ERRORS } else { TWO_TERM_ERRORS };
    let (output, others) = (simd.sum(output), simd.sum(output) - simd.sum(of_largest));
    let budget = of_all.powi(2) * output + of_others.powi(2) * others;
    // A token that is not finite makes both NaN, and needs nothing further.
    let error = simd.sum(error);
    let residuals = if error > budget { refine(&estimator, groups, budget) } else { Vec::new() };
    (residuals, error.min(budget).sqrt() / estimator.normalizer)
}

/// Gives further terms to the worst groups, until the squared error of all is within `budget`.
#[inline(always)]
fn refine(estimator: &Estimator<impl Simd>, groups: &mut [Lanes], budget: f32) -> Vec<Residual> {
    let simd = estimator.simd;
    let (mut errors, mut residuals) = (vec![0.; groups.len()], Vec::new());
    for (group, (error, values)) in errors.iter_mut().zip(&*groups).enumerate() {
        *error = simd.sum(estimator.squares(group, values));
    }
    let mut excess = errors.iter().sum::<f32>() - budget;
    while excess > 0. {
        let threshold = amax(&errors) / 2.;
        for (group, (error, values)) in errors.iter_mut().zip(&mut *groups).enumerate() {
            if *error >= threshold && excess > 0. {
                let largest = amax(values);
                residuals.push(Residual { group, term: Term::take(simd, values, largest) });
                excess -= *error;
                // Each term shrinks the values a hundredfold, until no scale is small enough.
                let left = simd.sum(estimator.squares(group, values));
                *error = if largest > SMALLEST_AMAX { left } else { 0. };
            }
        }
        excess = errors.iter().sum::<f32>() - budget;
    }
    residuals
}

/// Estimates what values add to the output, as if the weight's columns were uncorrelated.
struct Estimator<'a, S: Simd> {
    simd: S,
    norms: &'a [Lanes],
    /// Takes the largest product of a value and its norm to 1, so that squares stay within F32.
    normalizer: f32,
}

impl<'a, S: Simd> Estimator<'a, S> {
    #[inline(always)]
    fn new(simd: S, groups: &[Lanes], norms: &'a [Lanes]) -> Self {
        let mut largest = simd.splat_f32(f32::MIN_POSITIVE);
        for (values, norms) in groups.iter().zip(norms) {
            let products = simd.mul(simd.load_lanes(values), simd.load_lanes(norms));
            largest = simd.max(largest, simd.abs(products));
        }
        Self { simd, norms, normalizer: amax(&simd.to_lanes(largest)).recip() }
    }

    /// Each value's share of the output's squared norm.
    #[inline(always)]
    fn squares(&self, group: usize, values: &Lanes) -> S::Vector {
        let simd = self.simd;
        let products = simd.mul(simd.load_lanes(values), simd.load_lanes(&self.norms[group]));
        let shares = simd.mul(products, simd.splat_f32(self.normalizer));
        simd.mul(shares, shares)
    }
}
