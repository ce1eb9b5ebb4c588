//! The pieces of an online softmax. Scores are logarithms to base 2.

use crate::cpu::float::{ROUNDING_MAGIC, power_of_two};
use crate::cpu::simd::Simd;
use std::f32::consts::LN_2;

/// The peak of a row that has seen no key. It is finite, so that a masked score less it is not NaN.
pub(super) const NO_PEAK: f32 = f32::MIN;

/// A weight of 2 to this power or less adds nothing in F32, and would lead to slow subnormals.
const NEGLIGIBLE: i32 = -64;

/// `2^(score - peak)` for scores up to `peak`, and exactly 0 if that is negligible. NaN stays NaN.
#[inline(always)]
pub(super) fn weights<S: Simd>(simd: S, scores: S::Vector, peaks: S::Vector) -> S::Vector {
    /// Taylor's series of `2^x`, times the power of two that the exponent below lacks.
    const SERIES: [f32; 7] = {
        let (mut series, mut n) = ([power_of_two(127 + NEGLIGIBLE); 7], 1);
        while n < series.len() {
            series[n] = series[n - 1] * LN_2 / n as f32;
            n += 1;
        }
        series
    };
    // This leaves the rounded `x` in the low bits, biased so that the least gives the number 0.
    const ROUNDER: f32 = ROUNDING_MAGIC - NEGLIGIBLE as f32;
    let x = simd.max_f32(simd.splat_f32(NEGLIGIBLE as f32), simd.sub(scores, peaks));
    let rounded = simd.add(x, simd.splat_f32(ROUNDER));
    let fraction = simd.sub(x, simd.add(rounded, simd.splat_f32(-ROUNDER)));
    let mut power = simd.splat_f32(SERIES[6]);
    for n in [5, 4, 3, 2, 1, 0] {
        power = simd.mul_add(power, fraction, simd.splat_f32(SERIES[n]));
    }
    simd.mul(power, simd.shift_left(rounded, 23))
}

/// Adds up one query's partial results into `out`, which holds zeros, and normalizes it.
#[inline(always)]
pub(super) fn merge<'a>(
    partials: impl Iterator<Item = &'a [f32]> + Clone,
    sink: Option<f32>,
    out: &mut [f32],
) {
    let width = out.len();
    let peak = partials.clone().map(|partial| partial[width]).chain(sink).fold(NO_PEAK, f32::max);
    let weight = |score: f32| if score == peak { 1. } else { (score - peak).exp2() };
    let mut total = sink.map_or(0., weight);
    for partial in partials {
        let weight = weight(partial[width]);
        total += weight * partial[width + 1];
        for (out, value) in out.iter_mut().zip(partial) {
            *out += weight * value;
        }
    }
    let factor = total.recip();
    for out in out {
        *out *= factor;
    }
}

#[cfg(test)]
mod tests {
    use super::weights;
    use crate::cpu::simd::{Portable, Simd};

    #[test]
    fn weights_are_within_three_last_places_or_zero() {
        let weight = |score: f32| {
            Portable.to_lanes(weights(Portable, Portable.splat_f32(score), Portable.splat(0)))[0]
        };
        for score in (-63_000..=0).map(|step| step as f32 / 1000.) {
            let error = (f64::from(weight(score)) / f64::from(score).exp2() - 1.).abs();
            assert!(error < f64::from(f32::EPSILON) * 3., "{score}: {error:e}");
        }
        assert_eq!([0., -64., -1e30, f32::NEG_INFINITY].map(weight), [1., 0., 0., 0.]);
        assert!(weight(f32::NAN).is_nan());
    }
}
