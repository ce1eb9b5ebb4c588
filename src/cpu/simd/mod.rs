//! The few vector operations that the kernels are written in, on each instruction set.
//!
//! Code that uses them must be inlined into [`Simd::enable`], or each becomes a function call. That
//! is why kernels are `#[inline(always)]` and use plain loops where an iterator adapter would do.

#[cfg(target_arch = "x86_64")]
mod amx;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
mod prefetch;

#[cfg(target_arch = "aarch64")]
pub(super) use neon::Neon;
pub(super) use portable::Portable;
pub(super) use prefetch::{Upcoming, prefetch, prefetch_l2};
#[cfg(target_arch = "x86_64")]
pub(super) use {
    amx::{Amx, TILE_ROWS, Tiles},
    avx2::Avx2,
    avx512::Avx512,
};

pub(super) const LANES: usize = 16;

/// A vector in memory: one cache line.
pub(super) type Line = [u32; LANES];

/// A vector of F32 in memory.
pub(super) type Lanes = [f32; LANES];

/// A value of this type proves that the CPU has the instructions.
pub(super) trait Simd: Copy {
    /// 16 lanes of 32 bits, in as many registers as that takes. Each operation says how it reads them.
    type Vector: Copy;

    /// Vectors across a register tile, given that it is six tokens high.
    const TILE_VECTORS: usize;

    /// What is added to an I8 to make it a byte of `a` in [`Self::dot_bytes`]. x86 reads those as U8.
    const BYTE_OFFSET: i32 = 0;

    /// Whether [`Self::dot_bytes`] keeps two I16 sums in a lane, one for each half, and not one I32.
    const SUMS_BYTES_IN_I16: bool = false;

    /// Runs `body` compiled for these instructions. Mark it `#[inline(always)]`.
    fn enable<T>(self, body: impl FnOnce() -> T) -> T;

    fn splat(self, bits: u32) -> Self::Vector;

    fn and(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    fn or(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    fn shift_left(self, a: Self::Vector, bits: usize) -> Self::Vector;

    /// Shifts zeros in.
    fn shift_right(self, a: Self::Vector, bits: usize) -> Self::Vector;

    /// Of U32 lanes.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    /// Of F32 lanes.
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    /// The sums of neighbouring F32 lanes: the eight of `a`, and then the eight of `b`.
    fn add_pairs(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    /// Of F32 lanes. A NaN in `b` gives NaN, and one in `a` may.
    fn max_f32(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    /// Of F32 lanes.
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    /// `a * b + sum`, of F32 lanes.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector;

    /// Adds the two products of a lane's I16 halves to its I32 sum.
    fn dot_add(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector;

    /// Adds the four products of a lane's bytes in `a` and its I8 bytes in `b`. `partial` starts as
    /// zero, and [`Self::finish_bytes`] reads it. The caller keeps sums in I16 from overflowing.
    fn dot_bytes(self, a: Self::Vector, b: Self::Vector, partial: Self::Vector) -> Self::Vector;

    /// `partial + addend` as I32.
    fn finish_bytes(self, partial: Self::Vector, addend: Self::Vector) -> Self::Vector;

    fn i32_to_f32(self, a: Self::Vector) -> Self::Vector;

    /// The low and the high half of each lane, from F16 to F32.
    fn f16_to_f32(self, a: Self::Vector) -> [Self::Vector; 2];

    /// From F16 in memory to F32.
    #[inline(always)]
    fn load_f16(self, halves: &[u16; LANES]) -> Self::Vector {
        let mut words = [0; LANES];
        for lane in 0..LANES {
            words[lane] = u32::from(halves[lane]);
        }
        self.f16_to_f32(self.load(&words))[0]
    }

    /// The low and the high byte of each half, sign-extended to I16 and shifted left by up to 7
    /// bits. The bits shifted in are arbitrary.
    fn i8_to_i16(self, a: Self::Vector, shift: usize) -> [Self::Vector; 2];

    /// Replaces each byte, which must be under 16, by its entry in `table`.
    fn look_up(self, table: [i8; 16], a: Self::Vector) -> Self::Vector;

    /// The entry of `table` for the low four bits of each lane, if one instruction gives that.
    #[inline(always)]
    fn look_up_lanes(self, _table: &Line, _a: Self::Vector) -> Option<Self::Vector> {
        None
    }

    /// The low byte of each lane.
    #[inline(always)]
    fn low_bytes(self, a: Self::Vector) -> [u8; LANES] {
        self.to_line(a).map(|lane| lane as u8)
    }

    /// A bit for each lane whose magnitude, as F32, is over that lane of `limit`.
    #[inline(always)]
    fn lanes_over(self, a: Self::Vector, limit: Self::Vector) -> u16 {
        let (a, limit) = (self.to_lanes(a), self.to_lanes(limit));
        (0..LANES).map(|lane| u16::from(a[lane].abs() > limit[lane]) << lane).sum()
    }

    fn load(self, line: &Line) -> Self::Vector;

    fn to_line(self, a: Self::Vector) -> Line;

    /// Makes the compiler finish `a` before it starts on what follows. Left alone, it interleaves
    /// independent work until that no longer fits in 16 registers.
    #[inline(always)]
    fn scheduling_barrier(self, a: Self::Vector) -> Self::Vector {
        a
    }

    /// Hides how `a` was made. The compiler would otherwise repeat those steps for each use of it.
    #[inline(always)]
    fn opaque(self, a: Self::Vector) -> Self::Vector {
        a
    }

    #[inline(always)]
    fn load_lanes(self, lanes: &Lanes) -> Self::Vector {
        self.load(bytemuck::cast_ref(lanes))
    }

    #[inline(always)]
    fn to_lanes(self, a: Self::Vector) -> Lanes {
        bytemuck::cast(self.to_line(a))
    }

    /// The sum of the F32 lanes.
    #[inline(always)]
    fn sum(self, mut a: Self::Vector) -> f32 {
        for _ in 0..LANES.ilog2() {
            a = self.add_pairs(a, a);
        }
        self.to_lanes(a)[0]
    }

    /// The largest F32 lane. A NaN may or may not come through.
    #[inline(always)]
    fn largest(self, a: Self::Vector) -> f32 {
        // The compiler vectorizes a maximum of integers. This maps F32 to I32 in order, and back.
        let flip = |bits: i32| bits ^ (bits >> 31 & i32::MAX);
        let mut largest = i32::MIN;
        for bits in self.to_line(a) {
            largest = largest.max(flip(bits.cast_signed()));
        }
        f32::from_bits(flip(largest).cast_unsigned())
    }

    /// `a - b`, of F32 lanes.
    #[inline(always)]
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        self.mul_add(b, self.splat_f32(-1.), a)
    }

    #[inline(always)]
    fn splat_f32(self, value: f32) -> Self::Vector {
        self.splat(value.to_bits())
    }

    /// Of F32 lanes.
    #[inline(always)]
    fn abs(self, a: Self::Vector) -> Self::Vector {
        self.mask(a, 0x7fff_ffff)
    }

    /// The `bits` of each lane from `a`, and the others from `b`.
    #[inline(always)]
    fn select(self, bits: u32, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        self.or(self.mask(a, bits), self.mask(b, !bits))
    }

    #[inline(always)]
    fn mask(self, a: Self::Vector, bits: u32) -> Self::Vector {
        self.and(a, self.splat(bits))
    }
}
