//! AVX2 with FMA and F16C: two registers a vector.

use super::{Line, Simd};
use bytemuck::cast;
use std::arch::asm;
use std::arch::x86_64::*;

#[derive(Clone, Copy, Debug)]
pub(in crate::cpu) struct Avx2(());

impl Avx2 {
    pub(in crate::cpu) fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        found.then_some(Self(()))
    }
}

/// Evaluates `$body` for each register of the named vectors.
macro_rules! each {
    ($($vector:ident),* => $body:expr) => {
        // SAFETY: only `Avx2`'s methods use this, and its value proves the instructions.
        unsafe { [{ $(let $vector = $vector[0];)* $body }, { $(let $vector = $vector[1];)* $body }] }
    };
}

impl Simd for Avx2 {
    type Vector = [__m256i; 2];

    const TILE_VECTORS: usize = 1;
    const BYTE_OFFSET: i32 = 128;
    const SUMS_BYTES_IN_I16: bool = true;

    #[inline(always)]
    fn enable<T>(self, body: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn run<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
        // SAFETY: `detect` found these features.
        unsafe { run(body) }
    }

    #[inline(always)]
    fn splat(self, bits: u32) -> Self::Vector {
        each!(=> _mm256_set1_epi32(bits.cast_signed()))
    }

    #[inline(always)]
    fn and(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        each!(a, b => _mm256_and_si256(a, b))
    }

    #[inline(always)]
    fn or(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        each!(a, b => _mm256_or_si256(a, b))
    }

    #[inline(always)]
    fn shift_left(self, a: Self::Vector, bits: usize) -> Self::Vector {
        each!(a => _mm256_sllv_epi32(a, _mm256_set1_epi32(bits as i32)))
    }

    #[inline(always)]
    fn shift_right(self, a: Self::Vector, bits: usize) -> Self::Vector {
        each!(a => _mm256_srlv_epi32(a, _mm256_set1_epi32(bits as i32)))
    }

    #[inline(always)]
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        each!(a, b => _mm256_max_epu32(a, b))
    }

    #[inline(always)]
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        each!(a, b => cast(_mm256_add_ps(cast(a), cast(b))))
    }

    #[inline(always)]
    fn add_pairs(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        let (low, high) = ([a[0], b[0]], [a[1], b[1]]);
        let sums: Self::Vector = each!(low, high => cast(_mm256_hadd_ps(cast(low), cast(high))));
        each!(sums => _mm256_permute4x64_epi64::<0b11_01_10_00>(sums))
    }

    #[inline(always)]
    fn max_f32(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        each!(a, b => cast(_mm256_max_ps(cast(a), cast(b))))
    }

    #[inline(always)]
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        each!(a, b => cast(_mm256_mul_ps(cast(a), cast(b))))
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector {
        each!(a, b, sum => cast(_mm256_fmadd_ps(cast(a), cast(b), cast(sum))))
    }

    #[inline(always)]
    fn dot_add(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector {
        each!(a, b, sum => _mm256_add_epi32(_mm256_madd_epi16(a, b), sum))
    }

    #[inline(always)]
    fn dot_bytes(self, a: Self::Vector, b: Self::Vector, partial: Self::Vector) -> Self::Vector {
        each!(a, b, partial => _mm256_add_epi16(partial, _mm256_maddubs_epi16(a, b)))
    }

    #[inline(always)]
    fn finish_bytes(self, partial: Self::Vector, addend: Self::Vector) -> Self::Vector {
        self.dot_add(partial, self.splat(0x0001_0001), addend)
    }

    #[inline(always)]
    fn i32_to_f32(self, a: Self::Vector) -> Self::Vector {
        each!(a => cast(_mm256_cvtepi32_ps(a)))
    }

    #[inline(always)]
    fn f16_to_f32(self, a: Self::Vector) -> [Self::Vector; 2] {
        const LOW_HALVES_FIRST: [[u8; 16]; 2] =
            [[0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15]; 2];
        let a = each!(a => _mm256_shuffle_epi8(a, cast(LOW_HALVES_FIRST)));
        let a = each!(a => _mm256_permute4x64_epi64::<0b11_01_10_00>(a));
        [
            each!(a => cast(_mm256_cvtph_ps(_mm256_castsi256_si128(a)))),
            each!(a => cast(_mm256_cvtph_ps(_mm256_extracti128_si256::<1>(a)))),
        ]
    }

    #[inline(always)]
    fn load_f16(self, halves: &[u16; 16]) -> Self::Vector {
        let halves: [__m128i; 2] = cast(*halves);
        each!(halves => cast(_mm256_cvtph_ps(halves)))
    }

    #[inline(always)]
    fn i8_to_i16(self, a: Self::Vector, shift: usize) -> [Self::Vector; 2] {
        [
            each!(a => _mm256_maddubs_epi16(_mm256_set1_epi16(1 << shift), a)),
            each!(a => _mm256_sra_epi16(a, _mm_cvtsi32_si128(8 - shift as i32))),
        ]
    }

    #[inline(always)]
    fn look_up(self, table: [i8; 16], a: Self::Vector) -> Self::Vector {
        each!(a => _mm256_shuffle_epi8(cast([table; 2]), a))
    }

    #[inline(always)]
    fn low_bytes(self, a: Self::Vector) -> [u8; 16] {
        let [low, high] = self.mask(a, 0xff);
        let halves =
            each!(=> _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packus_epi32(low, high)));
        let [low, high]: [__m128i; 2] = cast(halves[0]);
        cast(each!(=> _mm_packus_epi16(low, high))[0])
    }

    #[inline(always)]
    fn lanes_over(self, a: Self::Vector, limit: Self::Vector) -> u16 {
        let a = self.abs(a);
        let [low, high] = each!(a, limit => _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_GT_OQ>(cast(a), cast(limit))));
        (low | high << 8) as u16
    }

    #[inline(always)]
    fn sum(self, a: Self::Vector) -> f32 {
        let lanes = self.to_lanes(self.add(a, [a[1], a[0]]));
        let pair = |lane: usize| lanes[lane] + lanes[lane + 4];
        (pair(0) + pair(2)) + (pair(1) + pair(3))
    }

    #[inline(always)]
    fn opaque(self, a: Self::Vector) -> Self::Vector {
        #[inline]
        #[target_feature(enable = "avx")]
        fn opaque(mut register: __m256i) -> __m256i {
            // SAFETY: there is no instruction.
            unsafe {
                asm!("/* {0} */", inout(ymm_reg) register, options(pure, nomem, nostack, preserves_flags))
            };
            register
        }
        each!(a => opaque(a))
    }

    #[inline(always)]
    fn scheduling_barrier(self, a: Self::Vector) -> Self::Vector {
        #[inline]
        #[target_feature(enable = "avx")]
        fn scheduling_barrier(mut register: __m256i) -> __m256i {
            // SAFETY: there is no instruction.
            unsafe {
                asm!("/* {0} */", inout(ymm_reg) register, options(nostack, preserves_flags))
            };
            register
        }
        each!(a => scheduling_barrier(a))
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
