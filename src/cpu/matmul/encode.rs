//! Converts one token's F32 activations to the numbers that each algorithm multiplies.

use super::decode::E2M1;
use crate::cpu::float::{ROUNDING_MAGIC, amax, power_of_two};
use bytemuck::{Pod, Zeroable, cast_slice_mut};

/// The columns that a GEMM takes at a time, and that share a scale once they are I16.
pub(super) const TILE_K: usize = 128;
/// [`TILE_K`] activations as integers: a pair of I16 to a word, and then their F32 scale.
pub(super) const TILE_K_WORDS: usize = TILE_K / 2 + 1;
/// The largest I16 activation. The sum of [`TILE_K`] products with 14-bit weights just fits in I32.
const LARGEST_I16: f32 = 2047.;
const LARGEST_I8: f32 = 127.;

/// What turns values of at most `amax` into integers of at most `largest`.
#[inline(always)]
pub(super) fn integer_multiplier(largest: f32, amax: f32) -> f32 {
    largest / amax.max(1e-34)
}

/// F32 values, and a last word that the sums are to be multiplied by.
///
/// A GEMV decodes weights `rebias` times too small. The values make up for that, by the power of
/// two that takes the largest near `rebias`, so that no product leaves the range of F32.
#[inline(always)]
pub(super) fn prescaled_f32(values: &[f32], rebias: f32, words: &mut [u32]) {
    let exponent = |value: f32| (value.to_bits() >> 23).cast_signed() - 127;
    let prescale =
        power_of_two((exponent(rebias) - exponent(amax(values)).max(-64)).clamp(-126, 127));
    for (word, value) in words.iter_mut().zip(values) {
        *word = (value * prescale).to_bits();
    }
    words[values.len()] = (rebias / prescale).to_bits();
}

#[inline(always)]
pub(super) fn quantize_i16(values: &[f32; TILE_K], words: &mut [u32; TILE_K_WORDS]) {
    let amax = amax(values);
    let multiplier = integer_multiplier(LARGEST_I16, amax);
    let integer = |value: f32| (value * multiplier + ROUNDING_MAGIC).to_bits() & 0xffff;
    for (word, &[low, high]) in words.iter_mut().zip(values.as_chunks().0) {
        *word = integer(low) | integer(high) << 16;
    }
    words[TILE_K_WORDS - 1] = (amax / LARGEST_I16).to_bits();
}

/// Columns that share a scale once they are I8: two lines of E2M1.
pub(super) const TERM_COLS: usize = 16;

/// 16 activations as I8, or what an earlier term left of them.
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

/// `terms` terms for each 16 columns. `values` ends as what they leave out.
#[inline(always)]
pub(super) fn quantize_i8(values: &mut [f32], terms: usize, words: &mut [u32]) {
    const ORDER: [usize; TERM_COLS] = [0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15];
    let groups = cast_slice_mut::<u32, Term>(words).chunks_exact_mut(terms);
    for (terms, values) in groups.zip(values.as_chunks_mut::<TERM_COLS>().0) {
        for term in terms {
            let amax = amax(values);
            let (multiplier, scale) = (integer_multiplier(LARGEST_I8, amax), amax / LARGEST_I8);
            let (mut integers, mut sum) = ([0; TERM_COLS], 0);
            for (integer, value) in integers.iter_mut().zip(&mut *values) {
                let rounded = *value * multiplier + ROUNDING_MAGIC;
                *integer = rounded.to_bits() as i8;
                *value -= (rounded - ROUNDING_MAGIC) * scale;
                sum += i32::from(*integer);
            }
            for (slot, col) in cast_slice_mut(&mut term.bytes).iter_mut().zip(ORDER) {
                *slot = integers[col];
            }
            term.correction = -sum * i32::from(E2M1::OFFSET);
            // The weights are doubled.
            term.scale = scale / 2.;
        }
    }
}
