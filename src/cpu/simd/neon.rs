//! NEON, with or without its dot products of bytes: four registers a vector.

use super::{Line, Simd};
use bytemuck::cast;
use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

#[derive(Clone, Copy, Debug)]
pub(in crate::cpu) struct Neon<const DOTPROD: bool>(());

impl<const DOTPROD: bool> Neon<DOTPROD> {
    pub(in crate::cpu) fn detect() -> Option<Self> {
        let found = is_aarch64_feature_detected!("neon")
            && (!DOTPROD || is_aarch64_feature_detected!("dotprod"));
        found.then_some(Self(()))
    }
}

/// Evaluates `$body` for each register of the named vectors, read as whichever type it takes.
macro_rules! each {
    ($($vector:ident),* => $body:expr) => {
        // SAFETY: only `Neon`'s methods use this, and its value proves the instructions.
        unsafe {
            [
                { $(let $vector = cast($vector[0]);)* cast($body) },
                { $(let $vector = cast($vector[1]);)* cast($body) },
                { $(let $vector = cast($vector[2]);)* cast($body) },
                { $(let $vector = cast($vector[3]);)* cast($body) },
            ]
        }
    };
}

/// The intrinsic asks for half-precision arithmetic, which this instruction does not need.
#[inline(always)]
fn widen_f16(halves: uint16x4_t) -> float32x4_t {
    let singles;
    // SAFETY: every NEON CPU has the instruction, and it touches only these two registers.
    unsafe {
        asm!(
            "fcvtl {0:v}.4s, {1:v}.4h",
            lateout(vreg) singles,
            in(vreg) halves,
            options(pure, nomem, nostack),
        );
    }
    singles
}

/// The intrinsic is not stable yet.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut sums: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
    // SAFETY: the instruction touches only these three registers.
    unsafe {
        asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
            inout(vreg) sums,
            in(vreg) a,
            in(vreg) b,
            options(pure, nomem, nostack),
        );
    }
    sums
}

impl<const DOTPROD: bool> Simd for Neon<DOTPROD> {
    type Vector = [uint32x4_t; 4];

    const TILE_VECTORS: usize = 1;

    #[inline(always)]
    fn enable<T>(self, body: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "neon,dotprod")]
        #[inline(never)]
        fn run_with_dotprod<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
        #[target_feature(enable = "neon")]
        #[inline(never)]
        fn run<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
        // SAFETY: `detect` found these features.
        unsafe { if DOTPROD { run_with_dotprod(body) } else { run(body) } }
    }

    #[inline(always)]
    fn splat(self, bits: u32) -> Self::Vector {
        each!(=> vdupq_n_u32(bits))
    }

    #[inline(always)]
    fn and(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        each!(a, b => vandq_u32(a, b))
    }

    #[inline(always)]
    fn or(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        each!(a, b => vorrq_u32(a, b))
    }

    #[inline(always)]
    fn shift_left(self, a: Self::Vector, bits: usize) -> Self::Vector {
        each!(a => vshlq_u32(a, vdupq_n_s32(bits as i32)))
    }

    #[inline(always)]
    fn shift_right(self, a: Self::Vector, bits: usize) -> Self::Vector {
        each!(a => vshlq_u32(a, vdupq_n_s32(-(bits as i32))))
    }

    #[inline(always)]
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        each!(a, b => vmaxq_u32(a, b))
    }

    #[inline(always)]
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        each!(a, b => vaddq_f32(a, b))
    }

    #[inline(always)]
    fn add_pairs(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        let (low, high) = ([a[0], a[2], b[0], b[2]], [a[1], a[3], b[1], b[3]]);
        each!(low, high => vpaddq_f32(low, high))
    }

    #[inline(always)]
    fn max_f32(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        each!(a, b => vmaxq_f32(a, b))
    }

    #[inline(always)]
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        each!(a, b => vmulq_f32(a, b))
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector {
        each!(a, b, sum => vfmaq_f32(sum, a, b))
    }

    #[inline(always)]
    fn dot_add(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector {
        each!(a, b, sum => {
            let low = vmull_s16(vget_low_s16(a), vget_low_s16(b));
            vaddq_s32(vpaddq_s32(low, vmull_high_s16(a, b)), sum)
        })
    }

    #[inline(always)]
    fn dot_bytes(self, a: Self::Vector, b: Self::Vector, partial: Self::Vector) -> Self::Vector {
        if DOTPROD {
            return each!(a, b, partial => sdot(partial, a, b));
        }
        each!(a, b, partial => {
            let low = vmull_s8(vget_low_s8(a), vget_low_s8(b));
            vpadalq_s16(partial, vpaddq_s16(low, vmull_high_s8(a, b)))
        })
    }

    #[inline(always)]
    fn finish_bytes(self, partial: Self::Vector, addend: Self::Vector) -> Self::Vector {
        each!(partial, addend => vaddq_s32(partial, addend))
    }

    #[inline(always)]
    fn i32_to_f32(self, a: Self::Vector) -> Self::Vector {
        each!(a => vcvtq_f32_s32(a))
    }

    #[inline(always)]
    fn f16_to_f32(self, a: Self::Vector) -> [Self::Vector; 2] {
        [each!(a => widen_f16(vmovn_u32(a))), each!(a => widen_f16(vshrn_n_u32::<16>(a)))]
    }

    #[inline(always)]
    fn i8_to_i16(self, a: Self::Vector, shift: usize) -> [Self::Vector; 2] {
        [
            each!(a => vshlq_s16(vshlq_n_s16::<8>(a), vdupq_n_s16(shift as i16 - 8))),
            each!(a => vshlq_s16(a, vdupq_n_s16(shift as i16 - 8))),
        ]
    }

    #[inline(always)]
    fn look_up(self, table: [i8; 16], a: Self::Vector) -> Self::Vector {
        each!(a => vqtbl1q_s8(cast(table), a))
    }

    #[inline(always)]
    fn load(self, line: &Line) -> Self::Vector {
        cast(*line)
    }

    #[inline(always)]
    fn to_line(self, a: Self::Vector) -> Line {
        cast(a)
    }
}
