//! Many tokens times a strip of panels: each chunk of it is decoded once into the cache, and then
//! meets all tokens in register tiles.

use super::decode::{Code, block_scales, with_code};
use super::gate::ROUNDER;
use super::input::Input;
use super::method::{Method, TILE_TOKENS};
use super::product::{STRIP, Strip, Sums};
use super::simd::{LANES, Line, Simd, prefetch};
use super::token::{CHUNK, CHUNK_WORDS, integer_multiplier};
use super::weights::Panel;
use bytemuck::cast;
use std::ops::Range;

/// The largest integer weight.
const LARGEST_WEIGHT: f32 = 8191.;

/// A chunk of one panel: a line of F32 for each column, or of I16 for each pair of columns.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Decoded {
    lines: [Line; CHUNK],
    /// F32: what the integers of each row are multiplied by.
    units: Line,
}

/// Adds the products of `tiles`, which are consecutive, to `sums`, which has an entry a token.
pub(super) fn multiply(
    strip: &Strip,
    input: &Input,
    tiles: &[Range<usize>],
    method: Method,
    sums: &mut [Sums],
) {
    let (kernel, layout) = (strip.kernel, strip.layout);
    let is_integer = method == Method::TiledIntegers;
    let mut decoded = [Decoded { lines: [[0; LANES]; CHUNK], units: [0; LANES] }; STRIP];
    for (chunk, first) in (0..layout.packed_cols()).step_by(CHUNK).enumerate() {
        let cols = CHUNK.min(layout.packed_cols() - first);
        for (panel, decoded) in strip.panels.iter().zip(&mut decoded).take(strip.len) {
            with_code!(kernel, layout.encoding, |C| with_simd!(kernel, |simd| {
                decode::<_, C>(simd, strip, panel, first, &mut decoded.lines[..cols]);
            }));
            if is_integer {
                with_simd!(kernel, |simd| to_integers(simd, decoded, cols));
            }
        }
        let words = match is_integer {
            true => chunk * CHUNK_WORDS..chunk * CHUNK_WORDS + 1 + cols.div_ceil(2),
            false => first..first + cols,
        };
        for tile in tiles {
            let tokens = &input.tile(tile)[words.start * tile.len()..words.end * tile.len()];
            let sums = &mut sums[tile.start - tiles[0].start..][..tile.len()];
            let run = match is_integer {
                true => Tiles::<true>::BY_HEIGHT,
                false => Tiles::<false>::BY_HEIGHT,
            };
            run[tile.len() - 1](strip, &decoded, tokens, sums);
        }
    }
}

/// Columns `first..` of a panel, with their block scales applied.
#[inline(always)]
fn decode<S: Simd, C: Code>(
    simd: S,
    strip: &Strip,
    panel: &Panel,
    first: usize,
    mut out: &mut [Line],
) {
    let layout = strip.layout;
    let mut line = first / C::COLS;
    let mut block = line / layout.block_lines;
    while !out.is_empty() {
        let scales = block_scales(simd, layout.scales, panel, block);
        block += 1;
        let lines = (block * layout.block_lines - line).min(out.len() / C::COLS);
        let (columns, rest) = out.split_at_mut(lines * C::COLS);
        for (codes, columns) in panel.codes[line..].iter().zip(columns.chunks_exact_mut(C::COLS)) {
            prefetch(codes, CHUNK / C::COLS);
            let words = simd.load(codes);
            for (col, column) in columns.iter_mut().enumerate() {
                *column =
                    simd.to_line(simd.mul(
                        simd.mul(C::column(simd, words, col), simd.splat_f32(C::UNIT)),
                        scales,
                    ));
            }
        }
        (line, out) = (line + lines, rest);
    }
}

/// Rounds each row of a chunk to integers, paired as the activations are.
#[inline(always)]
fn to_integers<S: Simd>(simd: S, decoded: &mut Decoded, cols: usize) {
    let lines = &mut decoded.lines[..cols.next_multiple_of(2)];
    lines[cols..].fill([0; LANES]);
    let mut amax = simd.splat(0);
    for line in &*lines {
        amax = simd.max(amax, simd.mask(simd.load(line), 0x7fff_ffff));
    }
    let mut multipliers: [f32; LANES] = cast(simd.to_line(amax));
    for multiplier in &mut multipliers {
        *multiplier = integer_multiplier(LARGEST_WEIGHT, *multiplier);
    }
    decoded.units = simd.to_line(simd.mul(amax, simd.splat_f32(1. / LARGEST_WEIGHT)));

    let (multipliers, rounder) = (simd.load(&cast(multipliers)), simd.splat_f32(ROUNDER));
    for pair in 0..lines.len() / 2 {
        let low = simd.mul_add(simd.load(&lines[2 * pair]), multipliers, rounder);
        let high = simd.mul_add(simd.load(&lines[2 * pair + 1]), multipliers, rounder);
        lines[pair] = simd.to_line(simd.or(simd.mask(low, 0xffff), simd.shift_left(high, 16)));
    }
}

struct Tiles<const INTEGER: bool>;

type TileFn = fn(&Strip, &[Decoded; STRIP], &[u32], &mut [Sums]);

impl<const INTEGER: bool> Tiles<INTEGER> {
    const BY_HEIGHT: [TileFn; TILE_TOKENS] = [
        Self::run::<1>,
        Self::run::<2>,
        Self::run::<3>,
        Self::run::<4>,
        Self::run::<5>,
        Self::run::<6>,
    ];

    fn run<const TOKENS: usize>(
        strip: &Strip,
        decoded: &[Decoded; STRIP],
        tokens: &[u32],
        sums: &mut [Sums],
    ) {
        with_simd!(strip.kernel, |simd| Self::across::<_, TOKENS>(
            simd, strip.len, decoded, tokens, sums
        ));
    }

    /// One register tile after another, across the first `panels` of a strip.
    #[inline(always)]
    fn across<S: Simd, const TOKENS: usize>(
        simd: S,
        panels: usize,
        decoded: &[Decoded; STRIP],
        tokens: &[u32],
        sums: &mut [Sums],
    ) {
        let (units, steps) = tokens.as_chunks::<TOKENS>().0.split_at(usize::from(INTEGER));
        let (steps, sums) = (&steps[..steps.len().min(CHUNK)], &mut sums[..TOKENS]);
        for first in (0..panels).step_by(S::TILE_VECTORS) {
            let decoded = &decoded[first..first + S::TILE_VECTORS];
            let mut tile = [[simd.splat(0); STRIP]; TOKENS];
            for (step, values) in steps.iter().enumerate() {
                for token in 0..TOKENS {
                    let value = simd.splat(values[token]);
                    for p in 0..S::TILE_VECTORS {
                        let (weights, sum) = (simd.load(&decoded[p].lines[step]), tile[token][p]);
                        tile[token][p] = match INTEGER {
                            true => simd.dot_add(weights, value, sum),
                            false => simd.mul_add(weights, value, sum),
                        };
                    }
                }
            }
            for token in 0..TOKENS {
                for p in 0..S::TILE_VECTORS {
                    let (part, unit) = match INTEGER {
                        true => {
                            let part = simd
                                .mul(simd.i32_to_f32(tile[token][p]), simd.splat(units[0][token]));
                            (part, simd.load(&decoded[p].units))
                        }
                        false => (tile[token][p], simd.splat_f32(1.)),
                    };
                    let sum = &mut sums[token][first + p];
                    *sum = simd.to_line(simd.mul_add(part, unit, simd.load(sum)));
                }
            }
        }
    }
}
