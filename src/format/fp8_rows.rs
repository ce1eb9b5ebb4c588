//! The rows of an FP8 KV cache. A value is its E4M3 code, times its row's power of two, times its
//! pool's scale. One head of a page is the codes of its 64 rows, and then each row's power in E8M0.

use super::PAGE_TOKENS;
use super::element::{E8M0_NAN, encode_e4m3};
use super::magnitude_bits;
use std::ops::Range;

/// A pool's keys or values.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fp8Rows {
    pub width: usize,
    /// From 1 to under 2: the rows' powers of two take the rest of a checkpoint's scale.
    pub scale: f32,
}

impl Fp8Rows {
    pub(crate) fn new(width: usize, scale: f32) -> Self {
        Self { width, scale: f32::from_bits(scale.to_bits() & 0x7f_ffff | 1f32.to_bits()) }
    }

    /// Of one head of a page.
    pub(crate) fn page_bytes(self) -> usize {
        PAGE_TOKENS * (self.width + 1)
    }

    /// Where a row's codes and its power lie in the pool.
    #[inline(always)]
    pub(crate) fn place(self, row: usize) -> (Range<usize>, usize) {
        let (page, within) = (row / PAGE_TOKENS * self.page_bytes(), row % PAGE_TOKENS);
        let codes = page + within * self.width;
        (codes..codes + self.width, page + PAGE_TOKENS * self.width + within)
    }

    /// Takes the least power under which nothing is clipped. That of a row which is not finite is
    /// NaN, so no code ever is.
    #[inline(always)]
    pub(crate) fn encode(self, values: &[f32], row: usize, pool: &mut [u8]) {
        let ((codes, power), inverse) = (self.place(row), self.scale.recip());
        let largest =
            values.iter().fold(0, |most, value| magnitude_bits(value * inverse).max(most));
        if largest >= f32::INFINITY.to_bits() {
            pool[power] = E8M0_NAN;
            return pool[codes].fill(0);
        }
        // 448 is 1.75 * 2^8, so the sum carries for any larger mantissa.
        let biased = ((largest + 0x1f_ffff) >> 23).max(9) - 8;
        let factor = f32::from_bits((254 - biased) << 23);
        pool[power] = biased as u8;
        for (code, value) in pool[codes].iter_mut().zip(values) {
            *code = encode_e4m3(value * inverse * factor);
        }
    }
}
