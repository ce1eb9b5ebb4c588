//! AVX-512, with or without VNNI: one register a vector.

use super::{Line, Simd};
use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

#[derive(Clone, Copy, Debug)]
pub(in crate::cpu) struct Avx512<const VNNI: bool>(());

impl<const VNNI: bool> Avx512<VNNI> {
    pub(in crate::cpu) fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && (!VNNI || is_x86_feature_detected!("avx512vnni"));
        found.then_some(Self(()))
    }
}

macro_rules! proven {
    ($body:expr) => {
        // SAFETY: only `Avx512`'s methods use this, and its value proves the instructions.
        unsafe { $body }
    };
}

impl<const VNNI: bool> Simd for Avx512<VNNI> {
    type Vector = __m512i;

    const TILE_VECTORS: usize = 4;
    const BYTE_OFFSET: i32 = 128;
    const SUMS_BYTES_IN_I16: bool = !VNNI;

    #[inline(always)]
    fn enable<T>(self, body: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
        fn run_with_vnni<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512vl")]
        fn run<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
        proven!(if VNNI { run_with_vnni(body) } else { run(body) })
    }

    #[inline(always)]
    fn splat(self, bits: u32) -> __m512i {
        proven!(_mm512_set1_epi32(bits.cast_signed()))
    }

    #[inline(always)]
    fn and(self, a: __m512i, b: __m512i) -> __m512i {
        proven!(_mm512_and_si512(a, b))
    }

    #[inline(always)]
    fn or(self, a: __m512i, b: __m512i) -> __m512i {
        proven!(_mm512_or_si512(a, b))
    }

    #[inline(always)]
    fn shift_left(self, a: __m512i, bits: usize) -> __m512i {
        proven!(_mm512_sllv_epi32(a, self.splat(bits as u32)))
    }

    #[inline(always)]
    fn shift_right(self, a: __m512i, bits: usize) -> __m512i {
        proven!(_mm512_srlv_epi32(a, self.splat(bits as u32)))
    }

    #[inline(always)]
    fn max(self, a: __m512i, b: __m512i) -> __m512i {
        proven!(_mm512_max_epu32(a, b))
    }

    #[inline(always)]
    fn add(self, a: __m512i, b: __m512i) -> __m512i {
        proven!(_mm512_castps_si512(_mm512_add_ps(_mm512_castsi512_ps(a), _mm512_castsi512_ps(b))))
    }

    #[inline(always)]
    fn add_pairs(self, a: __m512i, b: __m512i) -> __m512i {
        let even = self.load(&[0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30]);
        let odd = self.or(even, self.splat(1));
        proven!(
            self.add(_mm512_permutex2var_epi32(a, even, b), _mm512_permutex2var_epi32(a, odd, b))
        )
    }

    #[inline(always)]
    fn max_f32(self, a: __m512i, b: __m512i) -> __m512i {
        proven!(_mm512_castps_si512(_mm512_max_ps(_mm512_castsi512_ps(a), _mm512_castsi512_ps(b))))
    }

    #[inline(always)]
    fn mul(self, a: __m512i, b: __m512i) -> __m512i {
        proven!(_mm512_castps_si512(_mm512_mul_ps(_mm512_castsi512_ps(a), _mm512_castsi512_ps(b))))
    }

    #[inline(always)]
    fn mul_add(self, a: __m512i, b: __m512i, sum: __m512i) -> __m512i {
        proven!({
            let (a, b) = (_mm512_castsi512_ps(a), _mm512_castsi512_ps(b));
            _mm512_castps_si512(_mm512_fmadd_ps(a, b, _mm512_castsi512_ps(sum)))
        })
    }

    #[inline(always)]
    fn dot_add(self, a: __m512i, b: __m512i, sum: __m512i) -> __m512i {
        proven!(if VNNI {
            _mm512_dpwssd_epi32(sum, a, b)
        } else {
            _mm512_add_epi32(_mm512_madd_epi16(a, b), sum)
        })
    }

    #[inline(always)]
    fn dot_bytes(self, a: __m512i, b: __m512i, partial: __m512i) -> __m512i {
        proven!(if VNNI {
            _mm512_dpbusd_epi32(partial, a, b)
        } else {
            _mm512_add_epi16(partial, _mm512_maddubs_epi16(a, b))
        })
    }

    #[inline(always)]
    fn finish_bytes(self, partial: __m512i, addend: __m512i) -> __m512i {
        if VNNI {
            proven!(_mm512_add_epi32(partial, addend))
        } else {
            self.dot_add(partial, self.splat(0x0001_0001), addend)
        }
    }

    #[inline(always)]
    fn i32_to_f32(self, a: __m512i) -> __m512i {
        proven!(_mm512_castps_si512(_mm512_cvtepi32_ps(a)))
    }

    #[inline(always)]
    fn f16_to_f32(self, a: __m512i) -> [__m512i; 2] {
        const LOW_HALVES_FIRST: [[u16; 16]; 2] = [
            [0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30],
            [1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31],
        ];
        proven!({
            let a = _mm512_permutexvar_epi16(self.load(&bytemuck::cast(LOW_HALVES_FIRST)), a);
            let low = _mm512_cvtph_ps(_mm512_castsi512_si256(a));
            let high = _mm512_cvtph_ps(_mm512_extracti64x4_epi64::<1>(a));
            [_mm512_castps_si512(low), _mm512_castps_si512(high)]
        })
    }

    #[inline(always)]
    fn load_f16(self, halves: &[u16; 16]) -> __m512i {
        proven!(_mm512_castps_si512(_mm512_cvtph_ps(bytemuck::cast(*halves))))
    }

    #[inline(always)]
    fn i8_to_i16(self, a: __m512i, shift: usize) -> [__m512i; 2] {
        proven!([
            _mm512_maddubs_epi16(_mm512_set1_epi16(1 << shift), a),
            _mm512_sra_epi16(a, _mm_cvtsi32_si128(8 - shift as i32)),
        ])
    }

    #[inline(always)]
    fn look_up(self, table: [i8; 16], a: __m512i) -> __m512i {
        proven!(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(bytemuck::cast(table)), a))
    }

    #[inline(always)]
    fn look_up_lanes(self, table: &Line, a: __m512i) -> Option<__m512i> {
        Some(proven!(_mm512_permutexvar_epi32(a, self.load(table))))
    }

    #[inline(always)]
    fn low_bytes(self, a: __m512i) -> [u8; 16] {
        bytemuck::cast(proven!(_mm512_cvtepi32_epi8(a)))
    }

    #[inline(always)]
    fn sum(self, a: __m512i) -> f32 {
        proven!(_mm512_reduce_add_ps(_mm512_castsi512_ps(a)))
    }

    #[inline(always)]
    fn lanes_over(self, a: __m512i, limit: __m512i) -> u16 {
        proven!({
            let (a, limit) = (_mm512_castsi512_ps(self.abs(a)), _mm512_castsi512_ps(limit));
            _mm512_cmp_ps_mask::<_CMP_GT_OQ>(a, limit)
        })
    }

    #[inline(always)]
    fn opaque(self, a: __m512i) -> __m512i {
        #[inline]
        #[target_feature(enable = "avx512f")]
        fn opaque(mut register: __m512i) -> __m512i {
            // SAFETY: there is no instruction.
            unsafe {
                asm!("/* {0} */", inout(zmm_reg) register, options(pure, nomem, nostack, preserves_flags))
            };
            register
        }
        proven!(opaque(a))
    }

    #[inline(always)]
    fn load(self, line: &Line) -> __m512i {
        // SAFETY: both are 64 bytes, and any bits are valid in either.
        unsafe { transmute(*line) }
    }

    #[inline(always)]
    fn to_line(self, a: __m512i) -> Line {
        // SAFETY: both are 64 bytes, and any bits are valid in either.
        unsafe { transmute(a) }
    }
}
