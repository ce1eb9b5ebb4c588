//! Converts one token's activations to the F32 or I16 numbers that the kernels multiply.

use super::layout::TILE_K;
use crate::cpu::float::{ROUNDING_MAGIC, amax, power_of_two};

/// The words that [`TILE_K`] activations take, with so many to a word. Integers are followed by their
/// F32 scale, and I8 ones then by the I32 that undoes the offset of the weights.
pub(super) const fn k_tile_words(per_word: usize) -> usize {
    TILE_K / per_word + per_word / 2
}

pub(super) const LARGEST_I8: f32 = 127.;
/// The largest I16 activation. The sum of [`TILE_K`] products with 14-bit weights just fits in I32.
const LARGEST_I16: f32 = 2047.;
/// Under this, the multiplier that makes 14-bit integers would overflow.
pub(super) const SMALLEST_AMAX: f32 = 2.5e-35;

/// The multiplier that turns values of at most `amax` into integers of at most `largest`, and the
/// scale that turns them back. NaN stays NaN.
#[inline(always)]
pub(super) fn integer_scale(largest: f32, amax: f32) -> (f32, f32) {
    let clamped = amax.clamp(SMALLEST_AMAX, f32::INFINITY);
    (largest / clamped, if amax == 0. { 0. } else { clamped * largest.recip() })
}

#[inline(always)]
fn exponent(magnitude: f32) -> i32 {
    (magnitude.to_bits() >> 23).cast_signed() - 127
}

/// Divides a very large or very small token by a power of two, which it returns. Kernels apply row
/// scales last, so their sums could otherwise leave the range of F32 where the result does not.
#[inline(always)]
pub(super) fn limit_range(values: &mut [f32]) -> f32 {
    let exponent = exponent(amax(values));
    let excess = exponent - exponent.clamp(-32, 32);
    if excess != 0 {
        for value in values {
            *value *= power_of_two(-excess);
        }
    }
    power_of_two(excess)
}

/// F32 values, and a last word that the sums are to be multiplied by.
///
/// A GEMV decodes weights `rebias` times too small. The values make up for that, by the power of
/// two that takes the largest near `rebias`, so that no product leaves the range of F32.
#[inline(always)]
pub(super) fn prescaled_f32(values: &[f32], rebias: f32, words: &mut [u32]) {
    let prescale =
        power_of_two((exponent(rebias) - exponent(amax(values)).max(-64)).clamp(-126, 127));
    for (word, value) in words.iter_mut().zip(values) {
        *word = (value * prescale).to_bits();
    }
    words[values.len()] = (rebias / prescale).to_bits();
}

#[inline(always)]
pub(super) fn quantize_i16(values: &[f32; TILE_K], words: &mut [u32; k_tile_words(2)]) {
    let (multiplier, scale) = integer_scale(LARGEST_I16, amax(values));
    let integer = |value: f32| (value * multiplier + ROUNDING_MAGIC).to_bits() & 0xffff;
    for (word, &[low, high]) in words.iter_mut().zip(values.as_chunks().0) {
        *word = integer(low) | integer(high) << 16;
    }
    words[TILE_K / 2] = scale.to_bits();
}
