//! F32 functions. The scalar ones are written so that the compiler can vectorize loops over them.

use super::simd::Simd;
use crate::format::magnitude_bits;

/// Adding this to a number under 2^22 rounds it to an integer, and leaves that in the low bits.
pub(super) const ROUNDING_MAGIC: f32 = (3 << 22) as f32;

pub(super) const fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((exponent + 127) as u32) << 23)
}

/// The largest magnitude, or NaN if there is one.
#[inline(always)]
pub(super) fn amax(values: &[f32]) -> f32 {
    let mut max = 0;
    for &value in values {
        max = magnitude_bits(value).max(max);
    }
    f32::from_bits(max)
}

/// Of slices of one length.
#[inline(always)]
pub(super) fn dot(simd: impl Simd, a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks(), b.as_chunks());
    let mut sums = simd.splat(0);
    for (a, b) in a.iter().zip(b) {
        sums = simd.mul_add(simd.load_lanes(a), simd.load_lanes(b), sums);
    }
    simd.sum(sums) + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f32>()
}

/// `2^n * e^r` with `|r| <= ln 2 / 2`. Infinite from 88.4 up, and never under 1e-38.
#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    // `n` times the high part is exact.
    const LN_2: [f32; 2] = [355. / 512., -2.121_944_4e-4];
    const TAYLOR: [f32; 8] = [1., 1., 1. / 2., 1. / 6., 1. / 24., 1. / 120., 1. / 720., 1. / 5040.];
    let x = x.clamp(-87., 89.);
    let rounded = x * std::f32::consts::LOG2_E + ROUNDING_MAGIC;
    let n = rounded - ROUNDING_MAGIC;
    let r = x - n * LN_2[0] - n * LN_2[1];
    let mut series = 0.;
    for coefficient in TAYLOR.into_iter().rev() {
        series = series * r + coefficient;
    }
    series * f32::from_bits(rounded.to_bits().wrapping_add(127) << 23)
}

#[inline(always)]
pub(super) fn sigmoid(x: f32) -> f32 {
    1. / (1. + exp(-x))
}

#[cfg(test)]
mod tests {
    use super::exp;

    #[test]
    fn exp_is_within_two_last_places() {
        for x in (-87_000..88_000).map(|step| step as f32 / 1000.) {
            let error = (f64::from(exp(x)) / f64::from(x).exp() - 1.).abs();
            assert!(error < f64::from(f32::EPSILON) * 2., "{x}: {error:e}");
        }
        assert!(exp(f32::NAN).is_nan() && exp(1e30) == f32::INFINITY);
    }
}
