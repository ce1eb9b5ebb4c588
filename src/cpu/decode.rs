//! A line of packed weights or scales to vectors of numbers, exactly.

use super::simd::Simd;
use super::weights::{Panel, Scales};

/// A number type, of which each 32-bit lane holds `COLS` consecutive columns of one row.
pub(super) trait Code {
    const COLS: usize;
    /// The power of two that a decoded column is to be multiplied by.
    const UNIT: f32;

    /// Once a loop over `col` is unrolled, the columns share their common steps.
    fn column<S: Simd>(simd: S, words: S::Vector, col: usize) -> S::Vector;
}

pub(super) struct F32;
pub(super) struct F16;
pub(super) struct Bf16;
/// The two NaN codes decode as ±480. Packing has noted them.
pub(super) struct E4M3<const SUBNORMALS: bool>;
pub(super) struct E2M1;

/// Evaluates `$body` with `$code` as the [`Code`] of the encoding.
macro_rules! with_code {
    ($kernel:expr, $encoding:expr, |$code:ident| $body:expr) => {{
        use $crate::cpu::{decode, weights::Encoding};
        match ($encoding, $kernel.uses_subnormals) {
            (Encoding::F32, _) => with_code!(@as $code, decode::F32, $body),
            (Encoding::F16, _) => with_code!(@as $code, decode::F16, $body),
            (Encoding::Bf16, _) => with_code!(@as $code, decode::Bf16, $body),
            (Encoding::E4M3, true) => with_code!(@as $code, decode::E4M3<true>, $body),
            (Encoding::E4M3, false) => with_code!(@as $code, decode::E4M3<false>, $body),
            (Encoding::E2M1, _) => with_code!(@as $code, decode::E2M1, $body),
        }
    }};
    (@as $code:ident, $type:ty, $body:expr) => {{
        type $code = $type;
        $body
    }};
}
pub(super) use with_code;

pub(super) const fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((exponent + 127) as u32) << 23)
}

impl Code for F32 {
    const COLS: usize = 1;
    const UNIT: f32 = 1.;

    #[inline(always)]
    fn column<S: Simd>(_: S, words: S::Vector, _: usize) -> S::Vector {
        words
    }
}

impl Code for F16 {
    const COLS: usize = 2;
    const UNIT: f32 = 1.;

    #[inline(always)]
    fn column<S: Simd>(simd: S, words: S::Vector, col: usize) -> S::Vector {
        simd.f16_to_f32(words)[col]
    }
}

impl Code for Bf16 {
    const COLS: usize = 2;
    const UNIT: f32 = 1.;

    #[inline(always)]
    fn column<S: Simd>(simd: S, words: S::Vector, col: usize) -> S::Vector {
        if col == 0 { simd.shift_left(words, 16) } else { simd.mask(words, 0xffff_0000) }
    }
}

/// Exponent and mantissa go under the sign of a BF16 or an F16. `UNIT` mends the exponent's bias.
impl<const SUBNORMALS: bool> Code for E4M3<SUBNORMALS> {
    const COLS: usize = 4;
    const UNIT: f32 = power_of_two(if SUBNORMALS { 127 - 7 } else { 15 - 7 });

    #[inline(always)]
    fn column<S: Simd>(simd: S, words: S::Vector, col: usize) -> S::Vector {
        if SUBNORMALS {
            let halves = simd.i8_to_i16(words, 4)[col % 2];
            simd.mask(simd.shift_left(halves, 16 - col / 2 * 16), 0x87f0_0000)
        } else {
            let halves = simd.i8_to_i16(words, 7)[col % 2];
            simd.f16_to_f32(simd.mask(halves, 0xbf80_bf80))[col / 2]
        }
    }
}

impl E2M1 {
    /// What an integer of [`Self::pair`] is to be multiplied by.
    pub(super) const INTEGER_UNIT: f32 = 0.5;

    /// Twice the even or the odd columns, as I8.
    #[inline(always)]
    fn doubled<S: Simd>(simd: S, words: S::Vector, parity: usize) -> S::Vector {
        const DOUBLED: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];
        simd.look_up(DOUBLED, simd.mask(simd.shift_right(words, 4 * parity), 0x0f0f_0f0f))
    }

    /// Columns `col` and `col + 4` as I16.
    #[inline(always)]
    pub(super) fn pair<S: Simd>(simd: S, words: S::Vector, col: usize) -> S::Vector {
        simd.i8_to_i16(Self::doubled(simd, words, col % 2), 0)[col / 2]
    }
}

impl Code for E2M1 {
    const COLS: usize = 8;
    const UNIT: f32 = Self::INTEGER_UNIT * power_of_two(-24);

    #[inline(always)]
    fn column<S: Simd>(simd: S, words: S::Vector, col: usize) -> S::Vector {
        let on_top = simd.shift_left(Self::doubled(simd, words, col % 2), 24 - col / 2 * 8);
        simd.i32_to_f32(simd.mask(on_top, 0xff00_0000))
    }
}

/// The scales of the panel's rows for one block of columns.
#[inline(always)]
pub(super) fn block_scales<S: Simd>(
    simd: S,
    uses_subnormals: bool,
    kind: Scales,
    panel: &Panel,
    block: usize,
) -> S::Vector {
    match kind {
        Scales::None => simd.splat_f32(1.),
        Scales::Shared => simd.splat(panel.scales.as_flattened()[block]),
        Scales::F32 => simd.load(&panel.scales[block]),
        Scales::E8M0 => {
            let code = simd.shift_right(simd.load(&panel.scales[block / 4]), block % 4 * 8);
            // Code 0 is not zero but the largest subnormal power of two.
            simd.max(simd.mask(simd.shift_left(code, 23), 0xff << 23), simd.splat(1 << 22))
        }
        Scales::E4M3 => {
            let code = simd.shift_left(simd.load(&panel.scales[block / 4]), 24 - block % 4 * 8);
            match uses_subnormals {
                true => value::<S, E4M3<true>>(simd, code, 3),
                false => value::<S, E4M3<false>>(simd, code, 3),
            }
        }
    }
}

/// A column at its true size.
#[inline(always)]
pub(super) fn value<S: Simd, C: Code>(simd: S, words: S::Vector, col: usize) -> S::Vector {
    simd.mul(C::column(simd, words, col), simd.splat_f32(C::UNIT))
}
