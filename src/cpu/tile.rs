//! Many tokens times a strip of panels: each chunk of it is decoded once into the cache, and then
//! meets all tokens in register tiles.

use super::decode::{Code, block_scales, with_code};
use super::float::ROUNDER;
use super::input::Input;
use super::method::{Method, TILE_TOKENS};
use super::product::{STRIP, Strip, Sums};
use super::scratch::Scratch;
use super::simd::{LANES, Line, Simd, prefetch_far};
use super::token::{CHUNK, CHUNK_WORDS, integer_multiplier};
use super::weights::Panel;
use bytemuck::{Pod, Zeroable, cast, cast_slice_mut, from_bytes_mut};
use std::ops::Range;

/// The largest integer weight.
const LARGEST_WEIGHT: f32 = 8191.;

/// A chunk of one panel: a line of F32 for each column, or of I16 for each pair of columns.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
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
    let (run, words, steps_of): (_, _, fn(usize) -> usize) = match is_integer {
        true => (Tiles::<true>::BY_HEIGHT, CHUNK_WORDS, |cols| cols.div_ceil(2)),
        false => (Tiles::<false>::BY_HEIGHT, CHUNK, |cols| cols),
    };
    let mut scratch = Scratch::new(size_of::<[Decoded; STRIP]>() / size_of::<f32>());
    let decoded: &mut [Decoded; STRIP] = from_bytes_mut(cast_slice_mut(&mut scratch));
    let chunk_lines = CHUNK / layout.encoding.per_word();
    let lines_a_tile = chunk_lines.div_ceil(tiles.len());
    for (chunk, first) in (0..layout.packed_cols()).step_by(CHUNK).enumerate() {
        let cols = CHUNK.min(layout.packed_cols() - first);
        for (panel, decoded) in strip.panels.iter().zip(&mut *decoded).take(strip.len) {
            with_code!(kernel, layout.encoding, |C| with_simd!(kernel, |simd| {
                decode::<_, C>(simd, strip, panel, first, &mut decoded.lines[..cols]);
            }));
            if is_integer {
                with_simd!(kernel, |simd| to_integers(simd, decoded, cols));
            }
        }
        // After its last chunk, a thread most likely goes on to the next strip.
        let is_last = first + cols == layout.packed_cols();
        let next = if is_last { STRIP * layout.lines } else { (chunk + 1) * chunk_lines };
        let mut wanted = next..next + chunk_lines;
        let tokens_of =
            |tile: &Range<usize>, chunk: usize| &input.tile(tile)[chunk * words * tile.len()..];
        for (index, tile) in tiles.iter().enumerate() {
            // A few lines before each tile arrive while it multiplies. All at once would stall.
            for line in wanted.by_ref().take(lines_a_tile) {
                strip.panels.iter().for_each(|panel| prefetch_far(&panel.codes[0], line));
            }
            let upcoming = match tiles.get(index + 1) {
                Some(next_tile) => tokens_of(next_tile, chunk),
                None => tokens_of(&tiles[0], if is_last { 0 } else { chunk + 1 }),
            };
            let tokens = Tokens { words: tokens_of(tile, chunk), upcoming: &upcoming[0] };
            let sums = &mut sums[tile.start - tiles[0].start..][..tile.len()];
            run[tile.len() - 1](strip, decoded, steps_of(cols), tokens, sums);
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

/// One chunk of a tile's tokens.
#[derive(Clone, Copy)]
struct Tokens<'a> {
    words: &'a [u32],
    /// Where those of the next call begin. They lie too far off for the hardware to guess.
    upcoming: &'a u32,
}

struct Tiles<const INTEGER: bool>;

type TileFn = fn(&Strip, &[Decoded; STRIP], usize, Tokens, &mut [Sums]);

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
        steps: usize,
        tokens: Tokens,
        sums: &mut [Sums],
    ) {
        with_simd!(strip.kernel, |simd| Self::across::<_, TOKENS>(
            simd, strip.len, decoded, steps, tokens, sums
        ));
    }

    /// One register tile after another, across the first `panels` of a strip.
    #[inline(always)]
    fn across<S: Simd, const TOKENS: usize>(
        simd: S,
        panels: usize,
        decoded: &[Decoded; STRIP],
        steps: usize,
        tokens: Tokens,
        sums: &mut [Sums],
    ) {
        let (words, most_steps) = if INTEGER { (CHUNK_WORDS, CHUNK / 2) } else { (CHUNK, CHUNK) };
        let (upcoming, lines_a_panel) = (tokens.upcoming, (TOKENS * words).div_ceil(LANES * STRIP));
        let (tokens, sums) = (&tokens.words[..TOKENS * words], &mut sums[..TOKENS]);
        for first in (0..panels).step_by(S::TILE_VECTORS) {
            for line in 0..S::TILE_VECTORS * lines_a_panel {
                prefetch_far(upcoming, first * lines_a_panel + line);
            }
            let decoded = &decoded[first..first + S::TILE_VECTORS];
            let mut tile = [[simd.splat(0); STRIP]; TOKENS];
            for step in 0..steps.min(most_steps) {
                for token in 0..TOKENS {
                    let value = simd.splat(tokens[token * words + step]);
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
                            let unit = simd.splat(tokens[token * words + most_steps]);
                            let part = simd.mul(simd.i32_to_f32(tile[token][p]), unit);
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
