//! One token's activations as sums of scaled I8 terms, for the GEMV with FP4 weights.
//!
//! Every group of 16 columns gets one or two terms. A group whose rounding error would still show in
//! the output, such as one with an outlier, gets further terms for what the earlier ones left.

use super::decode::E2M1;
use super::encode::{SMALLEST_AMAX, integer_scale};
use crate::cpu::float::{ROUNDING_MAGIC, amax};
use crate::format::magnitude_bits;
use bytemuck::{Pod, Zeroable, cast_slice_mut};

/// Columns that share a scale once they are I8: two cache lines of E2M1.
pub(super) const TERM_COLS: usize = 16;
const LARGEST_I8: f32 = 127.;

/// The relative errors that one term may leave, of two kinds that add in squares: as a share of the
/// whole output, and as a share of what comes from values that are not the largest of their group.
/// FP8 rounds only the latter, by about 2.6e-2, as it can choose a scale that fits the largest.
const ONE_TERM_ERRORS: [f32; 2] = [3e-3, 8e-3];
/// The same for two terms, which stand in for unrounded activations.
const TWO_TERM_ERRORS: [f32; 2] = [4e-5, 0.];

type Lanes = [f32; TERM_COLS];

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
    fn take(values: &mut Lanes, amax: f32) -> Self {
        const ORDER: [usize; TERM_COLS] = [0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15];
        let (multiplier, scale) = integer_scale(LARGEST_I8, amax);
        let (mut integers, mut sum) = ([0; TERM_COLS], 0);
        for (integer, value) in integers.iter_mut().zip(values) {
            let rounded = *value * multiplier + ROUNDING_MAGIC;
            *integer = rounded.to_bits() as i8;
            *value -= (rounded - ROUNDING_MAGIC) * scale;
            sum += i32::from(*integer);
        }
        let mut bytes = [0; 4];
        for (slot, col) in cast_slice_mut(&mut bytes).iter_mut().zip(ORDER) {
            *slot = integers[col];
        }
        // The weights are doubled.
        Self { bytes, correction: -sum * i32::from(E2M1::OFFSET), scale: scale / 2. }
    }
}

/// Fills `words` with `terms` terms for each group, and returns the further ones that are needed.
/// `norms` are those of the weight's columns. `values` is overwritten.
#[inline(always)]
pub(super) fn quantize_i8(
    values: &mut [f32],
    norms: &[f32],
    terms: usize,
    words: &mut [u32],
) -> Vec<Residual> {
    let mut largest = f32::MIN_POSITIVE.to_bits();
    for (value, norm) in values.iter().zip(norms) {
        largest = magnitude_bits(value * norm).max(largest);
    }
    let normalizer = f32::from_bits(largest).recip();
    let (groups, norms) = (values.as_chunks_mut().0, norms.as_chunks().0);

    let [mut output, mut rounded_by_fp8, mut error] = [[0.; TERM_COLS]; 3];
    let slots = cast_slice_mut::<u32, Term>(words).chunks_exact_mut(terms);
    for ((slots, values), norms) in slots.zip(&mut *groups).zip(norms) {
        let (shares, largest) = (squared_shares(values, norms, normalizer), amax(values));
        for col in 0..TERM_COLS {
            output[col] += shares[col];
            rounded_by_fp8[col] += if values[col].abs() < largest { shares[col] } else { 0. };
        }
        slots[0] = Term::take(values, largest);
        for slot in &mut slots[1..] {
            *slot = Term::take(values, amax(values));
        }
        let shares = squared_shares(values, norms, normalizer);
        for col in 0..TERM_COLS {
            error[col] += shares[col];
        }
    }

    let [of_output, of_rounded] = if terms == 1 { ONE_TERM_ERRORS } else { TWO_TERM_ERRORS };
    let budget = of_output.powi(2) * sum(output) + of_rounded.powi(2) * sum(rounded_by_fp8);
    // A token that is not finite makes both NaN, and needs nothing further.
    if sum(error) > budget { refine(groups, norms, normalizer, budget) } else { Vec::new() }
}

/// Gives further terms to the worst groups, until the squared error of all is within `budget`.
#[inline(always)]
fn refine(groups: &mut [Lanes], norms: &[Lanes], normalizer: f32, budget: f32) -> Vec<Residual> {
    let (mut errors, mut residuals) = (vec![0.; groups.len()], Vec::new());
    for ((error, values), norms) in errors.iter_mut().zip(&*groups).zip(norms) {
        *error = sum(squared_shares(values, norms, normalizer));
    }
    let mut excess = errors.iter().sum::<f32>() - budget;
    while excess > 0. {
        let threshold = amax(&errors) / 2.;
        for (group, (error, values)) in errors.iter_mut().zip(&mut *groups).enumerate() {
            if *error >= threshold && excess > 0. {
                let largest = amax(values);
                residuals.push(Residual { group, term: Term::take(values, largest) });
                excess -= *error;
                // Each term shrinks the values a hundredfold, until no scale is small enough.
                let left = sum(squared_shares(values, &norms[group], normalizer));
                *error = if largest > SMALLEST_AMAX { left } else { 0. };
            }
        }
        excess = errors.iter().sum::<f32>() - budget;
    }
    residuals
}

/// What each value adds to the squared norm of the output, if the weight's columns are uncorrelated.
#[inline(always)]
fn squared_shares(values: &Lanes, norms: &Lanes, normalizer: f32) -> Lanes {
    let mut shares = [0.; TERM_COLS];
    for col in 0..TERM_COLS {
        let share = values[col] * norms[col] * normalizer;
        shares[col] = share * share;
    }
    shares
}

/// By halves, which the compiler can vectorize.
#[inline(always)]
fn sum(mut lanes: Lanes) -> f32 {
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] += lanes[lane + half];
        }
    }
    lanes[0]
}
