//! Plain arrays, which the compiler vectorizes as well as the baseline of its target allows.

use super::{LANES, Line, Simd};

#[derive(Clone, Copy, Debug)]
pub(in crate::cpu) struct Portable;

/// Evaluates `$body` for each lane of the named vectors.
macro_rules! each {
    ($($vector:ident),* => $body:expr) => {{
        let mut result = [0; LANES];
        for (lane, result) in result.iter_mut().enumerate() {
            $(let $vector = $vector[lane];)*
            *result = $body;
        }
        result
    }};
}

#[inline(always)]
fn float(bits: u32) -> f32 {
    f32::from_bits(bits)
}

/// The signed integer in bits `first..first + width` of `lane`.
#[inline(always)]
fn field(lane: u32, first: u32, width: u32) -> i32 {
    (lane << (32 - first - width)).cast_signed() >> (32 - width)
}

/// `half`'s own conversion calls a function for each number, which no compiler vectorizes.
#[inline(always)]
fn widen_f16(half: u32) -> u32 {
    let magnitude = match half & 0x7fff {
        subnormal @ ..0x400 => (subnormal.cast_signed() as f32 / (1 << 24) as f32).to_bits(),
        normal @ ..0x7c00 => (normal << 13) + (112 << 23),
        not_finite => not_finite << 13 | 0xff << 23,
    };
    magnitude | (half & 0x8000) << 16
}

impl Simd for Portable {
    type Vector = Line;

    const TILE_VECTORS: usize = 1;

    #[inline(never)]
    fn enable<T>(self, body: impl FnOnce() -> T) -> T {
        body()
    }

    #[inline(always)]
    fn splat(self, bits: u32) -> Line {
        [bits; LANES]
    }

    #[inline(always)]
    fn and(self, a: Line, b: Line) -> Line {
        each!(a, b => a & b)
    }

    #[inline(always)]
    fn or(self, a: Line, b: Line) -> Line {
        each!(a, b => a | b)
    }

    #[inline(always)]
    fn shift_left(self, a: Line, bits: usize) -> Line {
        each!(a => a << bits)
    }

    #[inline(always)]
    fn shift_right(self, a: Line, bits: usize) -> Line {
        each!(a => a >> bits)
    }

    #[inline(always)]
    fn max(self, a: Line, b: Line) -> Line {
        each!(a, b => a.max(b))
    }

    #[inline(always)]
    fn add(self, a: Line, b: Line) -> Line {
        each!(a, b => (float(a) + float(b)).to_bits())
    }

    #[inline(always)]
    fn add_pairs(self, a: Line, b: Line) -> Line {
        let pairs: [[f32; 2]; LANES] = bytemuck::cast([a, b]);
        each!(pairs => (pairs[0] + pairs[1]).to_bits())
    }

    #[inline(always)]
    fn max_f32(self, a: Line, b: Line) -> Line {
        each!(a, b => if float(a) > float(b) { a } else { b })
    }

    #[inline(always)]
    fn mul(self, a: Line, b: Line) -> Line {
        each!(a, b => (float(a) * float(b)).to_bits())
    }

    #[inline(always)]
    fn mul_add(self, a: Line, b: Line, sum: Line) -> Line {
        each!(a, b, sum => (float(a) * float(b) + float(sum)).to_bits())
    }

    #[inline(always)]
    fn dot_add(self, a: Line, b: Line, sum: Line) -> Line {
        each!(a, b, sum => sum
            .wrapping_add_signed(field(a, 0, 16) * field(b, 0, 16))
            .wrapping_add_signed(field(a, 16, 16) * field(b, 16, 16)))
    }

    #[inline(always)]
    fn dot_bytes(self, a: Line, b: Line, partial: Line) -> Line {
        let product = |a, b, first| field(a, first, 8) * field(b, first, 8);
        each!(a, b, partial => partial.wrapping_add_signed(
            product(a, b, 0) + product(a, b, 8) + product(a, b, 16) + product(a, b, 24)
        ))
    }

    #[inline(always)]
    fn finish_bytes(self, partial: Line, addend: Line) -> Line {
        each!(partial, addend => partial.wrapping_add(addend))
    }

    #[inline(always)]
    fn i32_to_f32(self, a: Line) -> Line {
        each!(a => (a.cast_signed() as f32).to_bits())
    }

    #[inline(always)]
    fn f16_to_f32(self, a: Line) -> [Line; 2] {
        [each!(a => widen_f16(a)), each!(a => widen_f16(a >> 16))]
    }

    #[inline(always)]
    fn i8_to_i16(self, a: Line, shift: usize) -> [Line; 2] {
        let half = |lane, first| (field(lane, first, 8) << shift).cast_unsigned() & 0xffff;
        [each!(a => half(a, 0) | half(a, 16) << 16), each!(a => half(a, 8) | half(a, 24) << 16)]
    }

    #[inline(always)]
    fn look_up(self, table: [i8; 16], a: Line) -> Line {
        let entry = |byte: u8| table[usize::from(byte & 0xf)].cast_unsigned();
        each!(a => u32::from_ne_bytes(a.to_ne_bytes().map(entry)))
    }

    #[inline(always)]
    fn load(self, line: &Line) -> Line {
        *line
    }

    #[inline(always)]
    fn to_line(self, a: Line) -> Line {
        a
    }
}
