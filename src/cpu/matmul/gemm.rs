//! Many tokens times a weight tile. Each [`TILE_K`] columns are decoded once into the L1 cache, and
//! a microkernel then multiplies them by six tokens at a time, with its sums in registers.

use super::algorithm::{Algorithm, TILE_TOKENS};
use super::decode::{Code, decode_columns, with_code};
use super::encode::{TILE_K_WORDS, integer_scale};
use super::input::PackedInput;
use super::layout::TILE_K;
use super::tile::{Sums, TILE_PANELS, WeightTile};
use crate::cpu::float::ROUNDING_MAGIC;
use crate::cpu::scratch::Scratch;
use crate::cpu::simd::{LANES, Line, Simd, prefetch_l2};
use bytemuck::{Pod, Zeroable, cast, cast_slice_mut, from_bytes_mut};
use std::ops::Range;

/// The largest integer weight.
const LARGEST_WEIGHT: f32 = 8191.;

/// [`TILE_K`] columns of one panel: a line of F32 for each column, or of I16 for each pair of columns.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Decoded {
    lines: [Line; TILE_K],
    /// The F32 scale of each row of integers.
    scales: Line,
}

/// Adds the products of `tiles`, which are consecutive, to `sums`, which has an entry a token.
pub(super) fn multiply(
    weights: &WeightTile,
    input: &PackedInput,
    tiles: &[Range<usize>],
    algorithm: Algorithm,
    sums: &mut [Sums],
) {
    let (kernel, layout) = (weights.kernel, weights.layout);
    let is_integer = algorithm == Algorithm::GemmI16;
    let (run, words, steps_of): (_, _, fn(usize) -> usize) = match is_integer {
        true => (Microkernel::<true>::BY_TOKENS, TILE_K_WORDS, |cols| cols.div_ceil(2)),
        false => (Microkernel::<false>::BY_TOKENS, TILE_K, |cols| cols),
    };
    let mut scratch = Scratch::new(size_of::<[Decoded; TILE_PANELS]>() / size_of::<f32>());
    let decoded: &mut [Decoded; TILE_PANELS] = from_bytes_mut(cast_slice_mut(&mut scratch));
    let rebias = with_code!(kernel, layout.encoding, |C| C::REBIAS);
    let mut multipliers = [rebias; TILE_K];
    let k_tile_lines = TILE_K / layout.encoding.per_word();
    let lines_a_tile = k_tile_lines.div_ceil(tiles.len());
    for (k_tile, first) in (0..layout.packed_cols()).step_by(TILE_K).enumerate() {
        let cols = TILE_K.min(layout.packed_cols() - first);
        if let Some(norms) = weights.norms.filter(|_| is_integer) {
            let norms = &norms.relative.as_chunks().0[k_tile];
            with_simd!(kernel, |_| divide_by_norms(rebias, norms, &mut multipliers));
        }
        for (panel, decoded) in weights.panels.iter().zip(&mut *decoded).take(weights.len) {
            with_code!(kernel, layout.encoding, |C| with_simd!(kernel, |simd| {
                let columns = &mut decoded.lines[..cols];
                decode_columns::<_, C>(simd, layout, panel, first, &multipliers, columns);
            }));
            if is_integer {
                with_simd!(kernel, |simd| to_integers(simd, decoded, cols));
            }
        }
        // After its last columns, a thread most likely goes on to the next weight tile.
        let is_last = first + cols == layout.packed_cols();
        let next = if is_last { TILE_PANELS * layout.lines } else { (k_tile + 1) * k_tile_lines };
        let mut wanted = next..next + k_tile_lines;
        let tokens_of =
            |tile: &Range<usize>, k_tile: usize| &input.tile(tile)[k_tile * words * tile.len()..];
        for (index, tile) in tiles.iter().enumerate() {
            // A few lines before each tile arrive while it multiplies. All at once would stall.
            for line in wanted.by_ref().take(lines_a_tile) {
                weights.panels.iter().for_each(|panel| prefetch_l2(&panel.codes[0], line));
            }
            let upcoming = match tiles.get(index + 1) {
                Some(next_tile) => tokens_of(next_tile, k_tile),
                None => tokens_of(&tiles[0], if is_last { 0 } else { k_tile + 1 }),
            };
            let tokens = Tokens { words: tokens_of(tile, k_tile), upcoming: &upcoming[0] };
            let sums = &mut sums[tile.start - tiles[0].start..][..tile.len()];
            run[tile.len() - 1](weights, decoded, steps_of(cols), tokens, sums);
        }
    }
}

/// The activations were multiplied by the norms. All columns then count alike in the output, so an
/// integer grid that is fine for the largest values is fine for all.
#[inline(always)]
fn divide_by_norms(rebias: f32, norms: &[f32; TILE_K], multipliers: &mut [f32; TILE_K]) {
    for (multiplier, &norm) in multipliers.iter_mut().zip(norms) {
        *multiplier = if norm > 0. { rebias / norm } else { 0. };
    }
}

/// Rounds each decoded row to integers, paired as the activations are.
#[inline(always)]
fn to_integers<S: Simd>(simd: S, decoded: &mut Decoded, cols: usize) {
    let lines = &mut decoded.lines[..cols.next_multiple_of(2)];
    lines[cols..].fill([0; LANES]);
    let mut amax = simd.splat(0);
    for line in &*lines {
        amax = simd.max(amax, simd.mask(simd.load(line), 0x7fff_ffff));
    }
    let amax: [f32; LANES] = cast(simd.to_line(amax));
    let [mut multipliers, mut scales] = [[0.; LANES]; 2];
    for lane in 0..LANES {
        (multipliers[lane], scales[lane]) = integer_scale(LARGEST_WEIGHT, amax[lane]);
    }
    decoded.scales = cast(scales);

    let (multipliers, rounder) = (simd.load(&cast(multipliers)), simd.splat_f32(ROUNDING_MAGIC));
    for pair in 0..lines.len() / 2 {
        let low = simd.mul_add(simd.load(&lines[2 * pair]), multipliers, rounder);
        let high = simd.mul_add(simd.load(&lines[2 * pair + 1]), multipliers, rounder);
        lines[pair] = simd.to_line(simd.or(simd.mask(low, 0xffff), simd.shift_left(high, 16)));
    }
}

/// [`TILE_K`] columns of a tile's tokens.
#[derive(Clone, Copy)]
struct Tokens<'a> {
    words: &'a [u32],
    /// Where those of the next call begin. They lie too far off for the hardware to guess.
    upcoming: &'a u32,
}

struct Microkernel<const INTEGER: bool>;

type MicrokernelFn = fn(&WeightTile, &[Decoded; TILE_PANELS], usize, Tokens, &mut [Sums]);

impl<const INTEGER: bool> Microkernel<INTEGER> {
    const BY_TOKENS: [MicrokernelFn; TILE_TOKENS] = [
        Self::run::<1>,
        Self::run::<2>,
        Self::run::<3>,
        Self::run::<4>,
        Self::run::<5>,
        Self::run::<6>,
    ];

    fn run<const TOKENS: usize>(
        weights: &WeightTile,
        decoded: &[Decoded; TILE_PANELS],
        steps: usize,
        tokens: Tokens,
        sums: &mut [Sums],
    ) {
        with_simd!(weights.kernel, |simd| Self::across::<_, TOKENS>(
            simd,
            weights.len,
            decoded,
            steps,
            tokens,
            sums
        ));
    }

    /// One register tile after another, across the first `panels` of a weight tile.
    #[inline(always)]
    fn across<S: Simd, const TOKENS: usize>(
        simd: S,
        panels: usize,
        decoded: &[Decoded; TILE_PANELS],
        steps: usize,
        tokens: Tokens,
        sums: &mut [Sums],
    ) {
        let (words, most_steps) =
            if INTEGER { (TILE_K_WORDS, TILE_K / 2) } else { (TILE_K, TILE_K) };
        let (upcoming, lines_a_panel) =
            (tokens.upcoming, (TOKENS * words).div_ceil(LANES * TILE_PANELS));
        let (tokens, sums) = (&tokens.words[..TOKENS * words], &mut sums[..TOKENS]);
        for first in (0..panels).step_by(S::TILE_VECTORS) {
            for line in 0..S::TILE_VECTORS * lines_a_panel {
                prefetch_l2(upcoming, first * lines_a_panel + line);
            }
            let decoded = &decoded[first..first + S::TILE_VECTORS];
            let mut tile = [[simd.splat(0); TILE_PANELS]; TOKENS];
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
                    let (part, scale) = match INTEGER {
                        true => {
                            let scale = simd.splat(tokens[token * words + most_steps]);
                            let part = simd.mul(simd.i32_to_f32(tile[token][p]), scale);
                            (part, simd.load(&decoded[p].scales))
                        }
                        false => (tile[token][p], simd.splat_f32(1.)),
                    };
                    let sum = &mut sums[token][first + p];
                    *sum = simd.to_line(simd.mul_add(part, scale, simd.load(sum)));
                }
            }
        }
    }
}
