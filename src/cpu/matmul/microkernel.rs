//! The innermost loop of a GEMM: up to six tokens times [`TILE_K`] decoded columns of a weight tile.

use super::algorithm::TILE_TOKENS;
use super::encode::k_tile_words;
use super::layout::TILE_K;
use super::tile::{Sums, TILE_PANELS, WeightTile};
use crate::cpu::simd::{LANES, Line, Simd, prefetch_l2};

/// [`add_quads`] holds two steps of weights, which leaves registers for the sums of so many tokens.
const QUAD_TOKENS: usize = 3;

/// [`TILE_K`] columns of a weight tile, in the type that they are multiplied in.
#[derive(Clone, Copy)]
pub(super) struct Decoded<'a> {
    /// One panel after another, with a line for each word of a row.
    pub lines: &'a [Line],
    /// The F32 scale of each row of integers.
    pub scales: &'a [Line; TILE_PANELS],
}

/// [`TILE_K`] columns of a tile's tokens.
#[derive(Clone, Copy)]
pub(super) struct Tokens<'a> {
    pub words: &'a [u32],
    /// Where those of the next call begin. They lie too far off for the hardware to guess.
    pub upcoming: *const u32,
}

/// For operands with `PER_WORD` columns in 32 bits.
pub(super) struct Microkernel<const PER_WORD: usize>;

type MicrokernelFn = fn(&WeightTile, &Decoded, usize, Tokens, &mut [Sums]);

impl<const PER_WORD: usize> Microkernel<PER_WORD> {
    /// Adds the products of `steps` words to the sums of each token.
    #[inline(always)]
    pub(super) fn add_products(
        weights: &WeightTile,
        decoded: &Decoded,
        steps: usize,
        tokens: Tokens,
        sums: &mut [Sums],
    ) {
        let takes_quads = PER_WORD == 4 && weights.kernel.sums_bytes_in_i16();
        let most = if takes_quads { QUAD_TOKENS } else { TILE_TOKENS };
        for (index, sums) in sums.chunks_mut(most).enumerate() {
            let first = index * most * k_tile_words(PER_WORD);
            let upcoming = tokens.upcoming.wrapping_add(first);
            let tokens = Tokens { words: &tokens.words[first..], upcoming };
            Self::BY_TOKENS[sums.len() - 1](weights, decoded, steps, tokens, sums);
        }
    }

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
        decoded: &Decoded,
        steps: usize,
        tokens: Tokens,
        sums: &mut [Sums],
    ) {
        with_simd!(weights.kernel, |simd| {
            Self::across::<_, TOKENS>(simd, weights.len, decoded, steps, tokens, sums)
        });
    }

    /// One register tile after another, across the first `panels` of a weight tile.
    #[inline(always)]
    fn across<S: Simd, const TOKENS: usize>(
        simd: S,
        panels: usize,
        decoded: &Decoded,
        steps: usize,
        tokens: Tokens,
        sums: &mut [Sums],
    ) {
        let (words, most_steps) = (k_tile_words(PER_WORD), TILE_K / PER_WORD);
        let (upcoming, lines_a_panel) =
            (tokens.upcoming, (TOKENS * words).div_ceil(LANES * TILE_PANELS));
        let (tokens, sums) = (&tokens.words[..TOKENS * words], &mut sums[..TOKENS]);
        for first in (0..panels).step_by(S::TILE_VECTORS) {
            for line in 0..S::TILE_VECTORS * lines_a_panel {
                prefetch_l2(upcoming, first * lines_a_panel + line);
            }
            let lines = &decoded.lines[first * most_steps..][..S::TILE_VECTORS * most_steps];
            let scales = &decoded.scales[first..first + S::TILE_VECTORS];
            let mut tile = [[simd.splat(0); TILE_PANELS]; TOKENS];
            if PER_WORD == 4 {
                for token in 0..TOKENS {
                    tile[token] = [simd.splat(tokens[token * words + most_steps + 1]); TILE_PANELS];
                }
            }
            if PER_WORD == 4 && S::SUMS_BYTES_IN_I16 {
                assert!(TOKENS <= QUAD_TOKENS);
                add_quads(simd, lines, tokens, steps, &mut tile);
            } else {
                Self::add_steps(simd, lines, tokens, steps, &mut tile);
            }
            for token in 0..TOKENS {
                for p in 0..S::TILE_VECTORS {
                    let sum = &mut sums[token][first + p];
                    *sum = simd.to_line(if PER_WORD == 1 {
                        simd.add(tile[token][p], simd.load(sum))
                    } else {
                        let scale = simd.splat(tokens[token * words + most_steps]);
                        let part = simd.mul(simd.i32_to_f32(tile[token][p]), scale);
                        simd.mul_add(part, simd.load(&scales[p]), simd.load(sum))
                    });
                }
            }
        }
    }

    #[inline(always)]
    fn add_steps<S: Simd, const TOKENS: usize>(
        simd: S,
        lines: &[Line],
        tokens: &[u32],
        steps: usize,
        tile: &mut [[S::Vector; TILE_PANELS]; TOKENS],
    ) {
        let (words, most_steps) = (k_tile_words(PER_WORD), TILE_K / PER_WORD);
        for step in 0..steps.min(most_steps) {
            for token in 0..TOKENS {
                let value = simd.splat(tokens[token * words + step]);
                for p in 0..S::TILE_VECTORS {
                    let (weights, sum) = (simd.load(&lines[p * most_steps + step]), tile[token][p]);
                    tile[token][p] = match PER_WORD {
                        1 => simd.mul_add(weights, value, sum),
                        2 => simd.dot_add(weights, value, sum),
                        _ => simd.dot_bytes(weights, value, sum),
                    };
                }
            }
        }
    }
}

/// Products of bytes in I16, of a step and the one half a K tile on, which are widened together.
/// The activations were scaled for these quads to fit, and are zero past `steps`.
#[inline(always)]
fn add_quads<S: Simd, const TOKENS: usize>(
    simd: S,
    lines: &[Line],
    tokens: &[u32],
    steps: usize,
    tile: &mut [[S::Vector; TILE_PANELS]; TOKENS],
) {
    const HALF: usize = TILE_K / 4 / 2;
    for step in 0..steps.min(HALF) {
        for (token, sums) in tile.iter_mut().enumerate() {
            let values = &tokens[token * k_tile_words(4)..];
            for p in 0..S::TILE_VECTORS {
                let mut partial = simd.splat(0);
                for step in [step, step + HALF] {
                    let weights = simd.load(&lines[p * 2 * HALF + step]);
                    partial = simd.dot_bytes(weights, simd.splat(values[step]), partial);
                }
                sums[p] = simd.finish_bytes(partial, sums[p]);
            }
        }
    }
}
