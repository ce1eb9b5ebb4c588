//! Decodes a cache line of packed weights or scales into F32 vectors.

use super::layout::{Layout, Panel, Scales};
use crate::cpu::float::power_of_two;
use crate::cpu::kernel::Kernel;
use crate::cpu::simd::{LANES, Lanes, Line, Simd, prefetch, prefetch_l2};

/// A number type, of which each 32-bit lane holds `COLS` consecutive columns of one row.
pub(super) trait Code {
    const COLS: usize;
    /// The power of two that a decoded column is to be multiplied by, as decoders move bits
    /// without correcting the exponent's bias.
    const REBIAS: f32;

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
        use $crate::cpu::matmul::{decode, layout::Encoding};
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

impl Code for F32 {
    const COLS: usize = 1;
    const REBIAS: f32 = 1.;

    #[inline(always)]
    fn column<S: Simd>(_: S, words: S::Vector, _: usize) -> S::Vector {
        words
    }
}

impl Code for F16 {
    const COLS: usize = 2;
    const REBIAS: f32 = 1.;

    #[inline(always)]
    fn column<S: Simd>(simd: S, words: S::Vector, col: usize) -> S::Vector {
        simd.f16_to_f32(words)[col]
    }
}

impl Code for Bf16 {
    const COLS: usize = 2;
    const REBIAS: f32 = 1.;

    #[inline(always)]
    fn column<S: Simd>(simd: S, words: S::Vector, col: usize) -> S::Vector {
        if col == 0 { simd.shift_left(words, 16) } else { simd.mask(words, 0xffff_0000) }
    }
}

/// Exponent and mantissa go under the sign of a BF16 or an F16. `REBIAS` corrects the exponent's bias.
impl<const SUBNORMALS: bool> Code for E4M3<SUBNORMALS> {
    const COLS: usize = 4;
    const REBIAS: f32 = power_of_two(if SUBNORMALS { 127 - 7 } else { 15 - 7 });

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

/// [`E4M3`] in fewer steps. Half of the columns keep a neighbour's bits far down in their mantissa,
/// which makes them up to 0.42% too large. Without `SUBNORMALS`, every code gets a leading one.
pub(super) struct ApproximateE4M3<const SUBNORMALS: bool>;

impl<const SUBNORMALS: bool> Code for ApproximateE4M3<SUBNORMALS> {
    const COLS: usize = 4;
    const REBIAS: f32 = E4M3::<SUBNORMALS>::REBIAS;

    #[inline(always)]
    fn column<S: Simd>(simd: S, words: S::Vector, col: usize) -> S::Vector {
        let halves = simd.mask(simd.i8_to_i16(words, 4)[col % 2], 0x87f0_87f0);
        // These bits give a BF16 the exponent's bias of an F16.
        let halves = if SUBNORMALS { halves } else { simd.or(halves, simd.splat(0x3800_3800)) };
        simd.shift_left(simd.opaque(halves), 16 - col / 2 * 16)
    }
}

impl E2M1 {
    /// What makes every doubled value unsigned.
    pub(super) const OFFSET: i8 = 12;
    const DOUBLED: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];
    /// F32: the column that each code decodes to.
    const COLUMNS: Line = {
        let (mut columns, mut code) = ([0; LANES], 0);
        while code < LANES {
            columns[code] = (Self::DOUBLED[code] as f32 / 2. / Self::REBIAS).to_bits();
            code += 1;
        }
        columns
    };

    /// The even or the odd columns as bytes: twice their value, plus `OFFSET`.
    #[inline(always)]
    pub(super) fn doubled<S: Simd, const OFFSET: i8>(
        simd: S,
        words: S::Vector,
        parity: usize,
    ) -> S::Vector {
        let mut table = Self::DOUBLED;
        for entry in &mut table {
            *entry += OFFSET;
        }
        simd.look_up(table, simd.mask(simd.shift_right(words, 4 * parity), 0x0f0f_0f0f))
    }
}

impl Code for E2M1 {
    const COLS: usize = 8;
    const REBIAS: f32 = power_of_two(-25);

    #[inline(always)]
    fn column<S: Simd>(simd: S, words: S::Vector, col: usize) -> S::Vector {
        if let Some(column) = simd.look_up_lanes(&Self::COLUMNS, simd.shift_right(words, 4 * col)) {
            return column;
        }
        let on_top = simd.shift_left(Self::doubled::<S, 0>(simd, words, col % 2), 24 - col / 2 * 8);
        simd.i32_to_f32(simd.mask(on_top, 0xff00_0000))
    }
}

/// The scales of the panel's rows for one block of columns.
#[inline(always)]
pub(super) fn block_scales<S: Simd>(
    simd: S,
    kind: Scales,
    panel: &Panel,
    block: usize,
) -> S::Vector {
    match kind {
        Scales::None => simd.splat_f32(1.),
        Scales::Shared => simd.splat(panel.scales.as_flattened()[block]),
        Scales::F32 => simd.load(&panel.scales[block]),
        Scales::E8M0 | Scales::E5M3 => {
            let words = simd.load(&panel.scales[block / 4]);
            prefetch(&panel.scales[block / 4], 4);
            byte_scales(simd, kind, simd.shift_right(words, block % 4 * 8))
        }
    }
}

/// The scales in the low byte of each lane.
#[inline(always)]
pub(super) fn byte_scales<S: Simd>(simd: S, kind: Scales, words: S::Vector) -> S::Vector {
    if kind == Scales::E5M3 {
        return simd.or(simd.mask(simd.shift_left(words, 20), 0xff << 20), simd.splat_f32(2.));
    }
    // Code 0 is not zero but the largest subnormal power of two.
    simd.max(simd.mask(simd.shift_left(words, 23), 0xff << 23), simd.splat(1 << 22))
}

/// Fills `out` with columns `first..` of a panel, each times its block's scales and its multiplier.
/// A multiplier of `C::REBIAS` gives the exact weights. Returns the largest magnitude of each row.
///
/// For each line that it reads, it prefetches the one that lies `ahead` lines further on.
pub(super) fn decode_panel(
    kernel: Kernel,
    layout: &Layout,
    panel: &Panel,
    (first, ahead): (usize, usize),
    multipliers: &[f32],
    out: &mut [Line],
) -> Lanes {
    with_code!(kernel, layout.encoding, |C| with_simd!(kernel, |simd| {
        simd.to_lanes(decode_columns::<_, C>(simd, layout, panel, (first, ahead), multipliers, out))
    }))
}

#[inline(always)]
fn decode_columns<S: Simd, C: Code>(
    simd: S,
    layout: &Layout,
    panel: &Panel,
    (first, ahead): (usize, usize),
    mut multipliers: &[f32],
    mut out: &mut [Line],
) -> S::Vector {
    // Two, so that no step waits for the one before it.
    let mut amax = [simd.splat(0); 2];
    let mut line = first / C::COLS;
    let mut block = line / layout.block_lines;
    while !out.is_empty() {
        let scales = block_scales(simd, layout.scales, panel, block);
        block += 1;
        let lines = (block * layout.block_lines - line).min(out.len() / C::COLS);
        let (columns, rest) = out.split_at_mut(lines * C::COLS);
        let columns = columns.chunks_exact_mut(C::COLS).zip(multipliers.chunks_exact(C::COLS));
        for (codes, (columns, multipliers)) in panel.codes[line..].iter().zip(columns) {
            prefetch_l2(codes, ahead);
            let words = simd.load(codes);
            unrolled!(for col in [0, 1, 2, 3, 4, 5, 6, 7] {
                if col < C::COLS {
                    let multiplier = simd.splat_f32(multipliers[col]);
                    let column = simd.mul(C::column(simd, words, col), multiplier);
                    let column = simd.mul(column, scales);
                    columns[col] = simd.to_line(column);
                    amax[col % 2] = simd.max(amax[col % 2], simd.abs(column));
                }
            });
        }
        (line, out, multipliers) = (line + lines, rest, &multipliers[lines * C::COLS..]);
    }
    simd.max(amax[0], amax[1])
}
