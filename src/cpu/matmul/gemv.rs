//! A few tokens times a weight tile. Weights are decoded in registers as they come from memory.
//!
//! A token's arithmetic is the same alone as with others, so its result is too.

use super::algorithm::{Algorithm, GEMV_TOKENS};
use super::decode::{ApproximateE4M3, Code, E2M1, block_scales, byte_scales, with_code};
use super::input::{PackedInput, Token};
use super::layout::Scales;
use super::terms::{Residual, TERM_COLS, Term};
use super::tile::{Sums, TILE_PANELS, WeightTile};
use crate::cpu::simd::{Line, Simd, prefetch};
use bytemuck::cast_slice;
use std::array::{from_fn, from_ref};
use std::ops::Range;

/// The prefetch distance in cache lines. The hardware prefetcher stops at each page boundary.
const PREFETCH_LINES: usize = 32;

const _: () = assert!(TILE_PANELS == 4, "the unrolled loops list the panels");

/// Fetches the lines that no earlier line's prefetch has covered.
pub(super) fn start_streams(weights: &WeightTile) {
    for line in 0..PREFETCH_LINES {
        weights.panels.iter().for_each(|panel| prefetch(panel.codes.as_ptr(), line));
    }
}

/// Fills `sums` for up to [`GEMV_TOKENS`] tokens from `first`.
pub(super) fn multiply(
    weights: &WeightTile,
    input: &PackedInput,
    first: usize,
    algorithm: Algorithm,
    sums: &mut [Sums],
) {
    let len = sums.len();
    let token = |index: usize| input.token(first + index.min(len - 1));
    match len {
        1 => sums.copy_from_slice(&run::<1>(weights, from_fn(token), algorithm)),
        2 => sums.copy_from_slice(&run::<2>(weights, from_fn(token), algorithm)),
        _ => sums.copy_from_slice(&run::<GEMV_TOKENS>(weights, from_fn(token), algorithm)[..len]),
    }
}

fn run<const T: usize>(
    weights: &WeightTile,
    tokens: [Token; T],
    algorithm: Algorithm,
) -> [Sums; T] {
    let (kernel, layout) = (weights.kernel, weights.layout);
    match algorithm {
        Algorithm::GemvI8 { terms: 1 } => {
            with_simd!(kernel, |simd| gemv_i8::<_, 1, T>(simd, weights, tokens))
        }
        Algorithm::GemvI8 { .. } => {
            with_simd!(kernel, |simd| gemv_i8::<_, 2, T>(simd, weights, tokens))
        }
        Algorithm::GemvApproximate if kernel.uses_subnormals => {
            with_simd!(kernel, |simd| gemv_f32::<_, ApproximateE4M3<true>, T>(
                simd, weights, tokens
            ))
        }
        Algorithm::GemvApproximate => {
            with_simd!(kernel, |simd| gemv_f32::<_, ApproximateE4M3<false>, T>(
                simd, weights, tokens
            ))
        }
        Algorithm::GemvF32 => with_code!(kernel, layout.encoding, |C| {
            with_simd!(kernel, |simd| gemv_f32::<_, C, T>(simd, weights, tokens))
        }),
        Algorithm::GemmF32 | Algorithm::GemmI16 | Algorithm::GemmI8 => {
            unreachable!("`gemm` runs {algorithm:?}")
        }
    }
}

#[inline(always)]
fn gemv_f32<S: Simd, C: Code, const T: usize>(
    simd: S,
    weights: &WeightTile,
    tokens: [Token; T],
) -> [Sums; T] {
    let layout = weights.layout;
    // As many panels go together as the registers have sums for.
    let together = if T == 1 { TILE_PANELS } else { S::TILE_VECTORS };
    let mut totals = [Sums::default(); T];
    for (block, start) in (0..layout.lines).step_by(layout.block_lines).enumerate() {
        let lines = layout.block_lines.min(layout.lines - start);
        let mut values: [&[u32]; T] = [&[]; T];
        for t in 0..T {
            values[t] = &tokens[t].words[start * C::COLS..][..lines * C::COLS];
        }
        for first in (0..TILE_PANELS).step_by(together) {
            let mut codes: [&[Line]; TILE_PANELS] = [&[]; TILE_PANELS];
            for (codes, panel) in codes.iter_mut().zip(&weights.panels[first..first + together]) {
                *codes = &panel.codes[start..][..lines];
            }
            let mut sums = [[simd.splat(0); T]; TILE_PANELS];
            for line in 0..lines {
                let mut factors: [&[u32]; T] = [&[]; T];
                for t in 0..T {
                    factors[t] = &values[t][line * C::COLS..][..C::COLS];
                }
                unrolled!(for p in [0, 1, 2, 3] {
                    if p < together {
                        add_line::<S, C, T>(simd, &codes[p][line], factors, &mut sums[p]);
                    }
                });
            }
            let panels = first..first + together;
            match layout.scales {
                // MX blocks are short, so a constant spares them a branch for each panel.
                Scales::E8M0 => {
                    add_block(simd, weights, Scales::E8M0, block, panels, sums, &mut totals)
                }
                kind @ (Scales::None | Scales::Shared | Scales::F32 | Scales::E5M3) => {
                    add_block(simd, weights, kind, block, panels, sums, &mut totals)
                }
            }
        }
    }
    for (totals, token) in totals.iter_mut().zip(tokens) {
        let scale = simd.splat(token.words[layout.packed_cols()]);
        for total in totals {
            *total = simd.to_line(simd.mul(simd.load(total), scale));
        }
    }
    totals
}

/// Adds the products of one line of a panel with each token's `factors`.
#[inline(always)]
fn add_line<S: Simd, C: Code, const T: usize>(
    simd: S,
    codes: &Line,
    factors: [&[u32]; T],
    sums: &mut [S::Vector; T],
) {
    prefetch(codes, PREFETCH_LINES);
    let words = simd.load(codes);
    for col in 0..C::COLS {
        let column = C::column(simd, words, col);
        for (sum, factors) in sums.iter_mut().zip(factors) {
            *sum = simd.mul_add(column, simd.splat(factors[col]), *sum);
        }
    }
    for sum in sums {
        *sum = simd.scheduling_barrier(*sum);
    }
}

#[inline(always)]
fn add_block<S: Simd, const T: usize>(
    simd: S,
    weights: &WeightTile,
    kind: Scales,
    block: usize,
    panels: Range<usize>,
    sums: [[S::Vector; T]; TILE_PANELS],
    totals: &mut [Sums; T],
) {
    for (index, p) in panels.enumerate() {
        let scales = block_scales(simd, kind, &weights.panels[p], block);
        for t in 0..T {
            totals[t][p] =
                simd.to_line(simd.mul_add(sums[index][t], scales, simd.load(&totals[t][p])));
        }
    }
}

#[inline(always)]
fn gemv_i8<S: Simd, const TERMS: usize, const T: usize>(
    simd: S,
    weights: &WeightTile,
    tokens: [Token; T],
) -> [Sums; T] {
    let groups = tokens.map(|token| cast_slice::<u32, Term>(token.words).as_chunks::<TERMS>().0);
    let mut totals = match weights.layout.scales {
        Scales::E5M3 => gemv_i8_blocks::<S, TERMS, 1, T>(simd, weights, Scales::E5M3, groups),
        Scales::E8M0 => gemv_i8_blocks::<S, TERMS, 2, T>(simd, weights, Scales::E8M0, groups),
        Scales::None | Scales::Shared | Scales::F32 => unreachable!("FP4 has one-byte scales"),
    };
    for (totals, token) in totals.iter_mut().zip(tokens) {
        add_residuals(simd, weights, token.residuals, totals);
    }
    totals
}

/// The main loop has just read these weights, so they come from the cache.
#[inline(always)]
fn add_residuals<S: Simd>(
    simd: S,
    weights: &WeightTile,
    residuals: &[Residual],
    totals: &mut Sums,
) {
    let layout = weights.layout;
    for Residual { group, term } in residuals {
        let block = if layout.block_cols == TERM_COLS { *group } else { group / 2 };
        for (panel, total) in weights.panels.iter().zip(&mut *totals) {
            let scale = block_scales(simd, layout.scales, panel, block);
            let (lines, mut sum) = (&panel.codes.as_chunks().0[*group], [simd.load(total)]);
            add_group(simd, lines, [from_ref(term)], scale, &mut sum);
            *total = simd.to_line(sum[0]);
        }
    }
}

/// Groups of 16 columns that the main loop takes from each panel in one step.
const STEP_GROUPS: usize = 4;

/// A scale block has `GROUPS` groups of 16 columns.
#[inline(always)]
fn gemv_i8_blocks<S: Simd, const TERMS: usize, const GROUPS: usize, const T: usize>(
    simd: S,
    weights: &WeightTile,
    kind: Scales,
    groups: [&[[Term; TERMS]]; T],
) -> [Sums; T] {
    let (mut totals, count) = ([Sums::default(); T], groups[0].len());
    for first in (0..count).step_by(STEP_GROUPS) {
        let (len, mut blocks) = (STEP_GROUPS.min(count - first), [&[][..]; T]);
        for t in 0..T {
            blocks[t] = groups[t][first..][..len].as_chunks::<GROUPS>().0;
        }
        // The hardware prefetcher tracks one stream for each load instruction.
        unrolled!(for p in [0, 1, 2, 3] {
            add_step(simd, weights, p, kind, first, blocks, &mut totals);
        });
    }
    totals
}

/// Adds the products of panel `p` with each token's `blocks`, which begin at group `first`.
#[inline(always)]
fn add_step<S: Simd, const TERMS: usize, const GROUPS: usize, const T: usize>(
    simd: S,
    weights: &WeightTile,
    p: usize,
    kind: Scales,
    first: usize,
    blocks: [&[[[Term; TERMS]; GROUPS]]; T],
    totals: &mut [Sums; T],
) {
    let (panel, first_block) = (&weights.panels[p], first / GROUPS);
    let codes = &panel.codes[first * 2..].as_chunks().0.as_chunks::<GROUPS>().0[..blocks[0].len()];
    let line = &panel.scales[first_block / 4];
    prefetch(line, PREFETCH_LINES / 4);
    let mut scales = simd.shift_right(simd.load(line), first_block % 4 * 8);
    let mut sums = [simd.splat(0); T];
    for t in 0..T {
        sums[t] = simd.load(&totals[t][p]);
    }
    for (block, codes) in codes.iter().enumerate() {
        let scale = byte_scales(simd, kind, scales);
        scales = simd.shift_right(scales, 8);
        for (group, lines) in codes.iter().enumerate() {
            let mut terms = [&blocks[0][block][group]; T];
            for t in 1..T {
                terms[t] = &blocks[t][block][group];
            }
            add_group(simd, lines, terms, scale, &mut sums);
        }
    }
    for t in 0..T {
        totals[t][p] = simd.to_line(sums[t]);
    }
}

/// Adds the products of 16 columns to each token's sum.
#[inline(always)]
fn add_group<S: Simd, const TERMS: usize, const T: usize>(
    simd: S,
    lines: &[Line; 2],
    terms: [&[Term; TERMS]; T],
    scale: S::Vector,
    sums: &mut [S::Vector; T],
) {
    prefetch(lines, PREFETCH_LINES);
    prefetch(lines, PREFETCH_LINES + 1);
    let mut doubled = [simd.splat(0); 4];
    for (word, doubled) in doubled.iter_mut().enumerate() {
        *doubled =
            E2M1::doubled::<S, { E2M1::OFFSET }>(simd, simd.load(&lines[word / 2]), word % 2);
    }
    for (sum, terms) in sums.iter_mut().zip(terms) {
        for term in terms {
            let mut partial = simd.splat(0);
            for (&doubled, bytes) in doubled.iter().zip(term.bytes) {
                partial = simd.dot_bytes(doubled, simd.splat(bytes), partial);
            }
            let dot = simd.finish_bytes(partial, simd.splat(term.correction.cast_unsigned()));
            let scale = simd.mul(scale, simd.splat_f32(term.scale));
            *sum = simd.mul_add(simd.i32_to_f32(dot), scale, *sum);
        }
    }
}
