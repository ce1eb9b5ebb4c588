//! One token times a strip of panels, decoded in registers as they come from memory.

use super::decode::{Code, E2M1, RoughE4M3, block_scales, byte_scales, with_code};
use super::method::Method;
use super::product::{STRIP, Strip, Sums};
use super::simd::{Line, Simd, prefetch};
use super::token::Term;
use super::weights::{Panel, Scales};
use bytemuck::cast_slice;

/// How many lines ahead to ask for. Hardware stops at each page.
const AHEAD: usize = 24;

pub(super) fn multiply(strip: &Strip, token: &[u32], method: Method) -> Sums {
    let (kernel, layout) = (strip.kernel, strip.layout);
    match method {
        Method::StreamedBytes { terms: 1 } => {
            with_simd!(kernel, |simd| bytes::<_, 1>(simd, strip, token))
        }
        Method::StreamedBytes { .. } => {
            with_simd!(kernel, |simd| bytes::<_, 2>(simd, strip, token))
        }
        Method::StreamedRough => {
            with_simd!(kernel, |simd| floats::<_, RoughE4M3>(simd, strip, token))
        }
        _ => with_code!(kernel, layout.encoding, |C| with_simd!(kernel, |simd| floats::<_, C>(
            simd, strip, token
        ))),
    }
}

#[inline(always)]
fn floats<S: Simd, C: Code>(simd: S, strip: &Strip, token: &[u32]) -> Sums {
    let layout = strip.layout;
    let (values, unit) = token.split_at(layout.packed_cols());
    let mut codes: [&[Line]; STRIP] = [&[]; STRIP];
    for (codes, panel) in codes.iter_mut().zip(&strip.panels) {
        *codes = &panel.codes[..layout.lines];
    }
    let mut totals = Sums::default();
    for (block, values) in values.chunks(layout.block_lines * C::COLS).enumerate() {
        let mut sums = [simd.splat(0); STRIP];
        for (line, values) in (block * layout.block_lines..).zip(values.chunks_exact(C::COLS)) {
            for (sum, codes) in sums.iter_mut().zip(codes) {
                prefetch(&codes[line], AHEAD);
                let words = simd.load(&codes[line]);
                for (col, &value) in values.iter().enumerate() {
                    *sum = simd.mul_add(C::column(simd, words, col), simd.splat(value), *sum);
                }
                *sum = simd.settle(*sum);
            }
        }
        match layout.scales {
            // The shortest blocks by far, so they get code without a branch for each panel.
            Scales::E8M0 => add_block(simd, strip, Scales::E8M0, block, sums, &mut totals),
            kind => add_block(simd, strip, kind, block, sums, &mut totals),
        }
    }
    for total in &mut totals {
        *total = simd.to_line(simd.mul(simd.load(total), simd.splat(unit[0])));
    }
    totals
}

#[inline(always)]
fn add_block<S: Simd>(
    simd: S,
    strip: &Strip,
    kind: Scales,
    block: usize,
    sums: [S::Vector; STRIP],
    totals: &mut Sums,
) {
    for p in 0..STRIP {
        let scales = block_scales(simd, kind, &strip.panels[p], block);
        totals[p] = simd.to_line(simd.mul_add(sums[p], scales, simd.load(&totals[p])));
    }
}

#[inline(always)]
fn bytes<S: Simd, const TERMS: usize>(simd: S, strip: &Strip, token: &[u32]) -> Sums {
    let runs = cast_slice::<u32, Term>(token).as_chunks::<TERMS>().0;
    match strip.layout.scales {
        Scales::E5M3 => bytes_in_blocks::<S, TERMS, 1>(simd, strip, Scales::E5M3, runs),
        _ => bytes_in_blocks::<S, TERMS, 2>(simd, strip, Scales::E8M0, runs),
    }
}

/// Runs of 16 columns that a panel takes before the next one has its turn.
const TURN: usize = 4;

/// A block has `RUNS` runs of 16 columns.
#[inline(always)]
fn bytes_in_blocks<S: Simd, const TERMS: usize, const RUNS: usize>(
    simd: S,
    strip: &Strip,
    kind: Scales,
    runs: &[[Term; TERMS]],
) -> Sums {
    let (mut totals, [a, b, c, d]) = (Sums::default(), &strip.panels);
    for (turn, blocks) in runs.as_chunks::<RUNS>().0.chunks(TURN / RUNS).enumerate() {
        // Not a loop: hardware follows a stream by the instruction that loads it.
        add_turn(simd, a, kind, turn, blocks, &mut totals[0]);
        add_turn(simd, b, kind, turn, blocks, &mut totals[1]);
        add_turn(simd, c, kind, turn, blocks, &mut totals[2]);
        add_turn(simd, d, kind, turn, blocks, &mut totals[3]);
    }
    totals
}

#[inline(always)]
fn add_turn<S: Simd, const TERMS: usize, const RUNS: usize>(
    simd: S,
    panel: &Panel,
    kind: Scales,
    turn: usize,
    blocks: &[[[Term; TERMS]; RUNS]],
    total: &mut Line,
) {
    let codes = panel.codes[turn * TURN * 2..].as_chunks().0.as_chunks::<RUNS>().0;
    let first_block = turn * (TURN / RUNS);
    let line = &panel.scales[first_block / 4];
    prefetch(line, AHEAD / 4);
    let mut scales = simd.shift_right(simd.load(line), first_block % 4 * 8);
    let mut sum = simd.load(total);
    for (codes, runs) in codes.iter().zip(blocks) {
        let scale = byte_scales(simd, kind, scales);
        scales = simd.shift_right(scales, 8);
        for (lines, terms) in codes.iter().zip(runs) {
            sum = add_run(simd, lines, terms, scale, sum);
        }
    }
    *total = simd.to_line(sum);
}

/// Adds the products of 16 columns to `sum`.
#[inline(always)]
fn add_run<S: Simd, const TERMS: usize>(
    simd: S,
    lines: &[Line; 2],
    terms: &[Term; TERMS],
    scale: S::Vector,
    mut sum: S::Vector,
) -> S::Vector {
    prefetch(lines, AHEAD);
    prefetch(lines, AHEAD + 1);
    let mut partials = [simd.splat(0); TERMS];
    for word in 0..4 {
        let weights =
            E2M1::doubled::<S, { E2M1::OFFSET }>(simd, simd.load(&lines[word / 2]), word % 2);
        for (partial, term) in partials.iter_mut().zip(terms) {
            *partial = simd.dot_bytes(weights, simd.splat(term.bytes[word]), *partial);
        }
    }
    for (&partial, term) in partials.iter().zip(terms) {
        let dot = simd.finish_bytes(partial, simd.splat(term.correction.cast_unsigned()));
        sum = simd.mul_add(simd.i32_to_f32(dot), simd.mul(scale, simd.splat_f32(term.unit)), sum);
    }
    sum
}
