//! One token times a weight tile. Weights are decoded in registers as they come from memory.

use super::algorithm::Algorithm;
use super::decode::{ApproximateE4M3, Code, E2M1, block_scales, byte_scales, with_code};
use super::input::Token;
use super::layout::{Panel, Scales};
use super::terms::{Residual, TERM_COLS, Term};
use super::tile::{Sums, TILE_PANELS, WeightTile};
use crate::cpu::simd::{Line, Simd, prefetch};
use bytemuck::cast_slice;

/// The prefetch distance in cache lines. The hardware prefetcher stops at each page boundary.
const PREFETCH_LINES: usize = 24;

pub(super) fn multiply(weights: &WeightTile, token: Token, algorithm: Algorithm) -> Sums {
    let (kernel, layout) = (weights.kernel, weights.layout);
    match algorithm {
        Algorithm::GemvI8 { terms: 1 } => {
            with_simd!(kernel, |simd| gemv_i8::<_, 1>(simd, weights, token))
        }
        Algorithm::GemvI8 { .. } => {
            with_simd!(kernel, |simd| gemv_i8::<_, 2>(simd, weights, token))
        }
        Algorithm::GemvApproximate if weights.norms.is_some_and(|n| n.allow_approximate) => {
            with_simd!(kernel, |simd| gemv_f32::<_, ApproximateE4M3>(simd, weights, token))
        }
        Algorithm::GemmF32 | Algorithm::GemmI16 => unreachable!("`gemm` runs {algorithm:?}"),
        Algorithm::GemvF32 | Algorithm::GemvApproximate => {
            with_code!(kernel, layout.encoding, |C| with_simd!(kernel, |simd| gemv_f32::<_, C>(
                simd, weights, token
            )))
        }
    }
}

#[inline(always)]
fn gemv_f32<S: Simd, C: Code>(simd: S, weights: &WeightTile, token: Token) -> Sums {
    let layout = weights.layout;
    let (values, scale) = token.words.split_at(layout.packed_cols());
    let mut codes: [&[Line]; TILE_PANELS] = [&[]; TILE_PANELS];
    for (codes, panel) in codes.iter_mut().zip(&weights.panels) {
        *codes = &panel.codes[..layout.lines];
    }
    let mut totals = Sums::default();
    for (block, values) in values.chunks(layout.block_lines * C::COLS).enumerate() {
        let mut sums = [simd.splat(0); TILE_PANELS];
        for (line, values) in (block * layout.block_lines..).zip(values.chunks_exact(C::COLS)) {
            for (sum, codes) in sums.iter_mut().zip(codes) {
                prefetch(&codes[line], PREFETCH_LINES);
                let words = simd.load(&codes[line]);
                for (col, &value) in values.iter().enumerate() {
                    *sum = simd.mul_add(C::column(simd, words, col), simd.splat(value), *sum);
                }
                *sum = simd.scheduling_barrier(*sum);
            }
        }
        match layout.scales {
            // MX blocks are short, so a constant spares them a branch for each panel.
            Scales::E8M0 => add_block(simd, weights, Scales::E8M0, block, sums, &mut totals),
            kind @ (Scales::None | Scales::Shared | Scales::F32 | Scales::E5M3) => {
                add_block(simd, weights, kind, block, sums, &mut totals)
            }
        }
    }
    for total in &mut totals {
        *total = simd.to_line(simd.mul(simd.load(total), simd.splat(scale[0])));
    }
    totals
}

#[inline(always)]
fn add_block<S: Simd>(
    simd: S,
    weights: &WeightTile,
    kind: Scales,
    block: usize,
    sums: [S::Vector; TILE_PANELS],
    totals: &mut Sums,
) {
    for p in 0..TILE_PANELS {
        let scales = block_scales(simd, kind, &weights.panels[p], block);
        totals[p] = simd.to_line(simd.mul_add(sums[p], scales, simd.load(&totals[p])));
    }
}

#[inline(always)]
fn gemv_i8<S: Simd, const TERMS: usize>(simd: S, weights: &WeightTile, token: Token) -> Sums {
    let groups = cast_slice::<u32, Term>(token.words).as_chunks::<TERMS>().0;
    let mut totals = match weights.layout.scales {
        Scales::E5M3 => gemv_i8_blocks::<S, TERMS, 1>(simd, weights, Scales::E5M3, groups),
        Scales::E8M0 => gemv_i8_blocks::<S, TERMS, 2>(simd, weights, Scales::E8M0, groups),
        Scales::None | Scales::Shared | Scales::F32 => unreachable!("FP4 has one-byte scales"),
    };
    add_residuals(simd, weights, token.residuals, &mut totals);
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
            let (lines, terms) = (&panel.codes.as_chunks().0[*group], std::array::from_ref(term));
            *total = simd.to_line(add_group(simd, lines, terms, scale, simd.load(total)));
        }
    }
}

/// Groups of 16 columns that the main loop takes from each panel in one step.
const STEP_GROUPS: usize = 4;

/// A scale block has `GROUPS` groups of 16 columns.
#[inline(always)]
fn gemv_i8_blocks<S: Simd, const TERMS: usize, const GROUPS: usize>(
    simd: S,
    weights: &WeightTile,
    kind: Scales,
    groups: &[[Term; TERMS]],
) -> Sums {
    let (mut totals, [a, b, c, d]) = (Sums::default(), &weights.panels);
    for (step, blocks) in groups.as_chunks::<GROUPS>().0.chunks(STEP_GROUPS / GROUPS).enumerate() {
        // Unrolled, since the hardware prefetcher tracks one stream for each load instruction.
        add_step(simd, a, kind, step, blocks, &mut totals[0]);
        add_step(simd, b, kind, step, blocks, &mut totals[1]);
        add_step(simd, c, kind, step, blocks, &mut totals[2]);
        add_step(simd, d, kind, step, blocks, &mut totals[3]);
    }
    totals
}

#[inline(always)]
fn add_step<S: Simd, const TERMS: usize, const GROUPS: usize>(
    simd: S,
    panel: &Panel,
    kind: Scales,
    step: usize,
    blocks: &[[[Term; TERMS]; GROUPS]],
    total: &mut Line,
) {
    let codes = panel.codes[step * STEP_GROUPS * 2..].as_chunks().0.as_chunks::<GROUPS>().0;
    let first_block = step * (STEP_GROUPS / GROUPS);
    let line = &panel.scales[first_block / 4];
    prefetch(line, PREFETCH_LINES / 4);
    let mut scales = simd.shift_right(simd.load(line), first_block % 4 * 8);
    let mut sum = simd.load(total);
    for (codes, groups) in codes.iter().zip(blocks) {
        let scale = byte_scales(simd, kind, scales);
        scales = simd.shift_right(scales, 8);
        for (lines, terms) in codes.iter().zip(groups) {
            sum = add_group(simd, lines, terms, scale, sum);
        }
    }
    *total = simd.to_line(sum);
}

/// Adds the products of 16 columns to `sum`.
#[inline(always)]
fn add_group<S: Simd, const TERMS: usize>(
    simd: S,
    lines: &[Line; 2],
    terms: &[Term; TERMS],
    scale: S::Vector,
    mut sum: S::Vector,
) -> S::Vector {
    prefetch(lines, PREFETCH_LINES);
    prefetch(lines, PREFETCH_LINES + 1);
    let mut partials = [simd.splat(0); TERMS];
    for word in 0..4 {
        let doubled =
            E2M1::doubled::<S, { E2M1::OFFSET }>(simd, simd.load(&lines[word / 2]), word % 2);
        for (partial, term) in partials.iter_mut().zip(terms) {
            *partial = simd.dot_bytes(doubled, simd.splat(term.bytes[word]), *partial);
        }
    }
    for (&partial, term) in partials.iter().zip(terms) {
        let dot = simd.finish_bytes(partial, simd.splat(term.correction.cast_unsigned()));
        sum = simd.mul_add(simd.i32_to_f32(dot), simd.mul(scale, simd.splat_f32(term.scale)), sum);
    }
    sum
}
