//! One token times a strip of panels, decoded in registers as they come from memory.

use super::decode::{Code, E2M1, block_scales, with_code};
use super::input::{CHUNK, INTEGER_CHUNK_WORDS};
use super::product::{STRIP, Strip, Sums};
use super::simd::{Line, Simd, prefetch};
use super::weights::Scales;

/// How many lines ahead to ask for. Hardware stops at each page.
const AHEAD: usize = 12;

pub(super) fn multiply(strip: &Strip, token: &[u32], is_integer: bool) -> Sums {
    let (kernel, layout) = (strip.kernel, strip.layout);
    match layout.scales {
        Scales::E4M3 if is_integer => {
            with_simd!(kernel, |simd| integers::<_, 2>(simd, strip, Scales::E4M3, token))
        }
        Scales::E8M0 if is_integer => {
            with_simd!(kernel, |simd| integers::<_, 4>(simd, strip, Scales::E8M0, token))
        }
        _ => with_code!(kernel, layout.encoding, |C| with_simd!(kernel, |simd| floats::<_, C>(
            simd, strip, token
        ))),
    }
}

#[inline(always)]
fn floats<S: Simd, C: Code>(simd: S, strip: &Strip, token: &[u32]) -> Sums {
    let (layout, panels) = (strip.layout, &strip.panels);
    let (values, unit) = token.split_at(layout.packed_cols());
    let mut totals = [simd.splat(0); STRIP];
    for (block, values) in values.chunks(layout.block_lines * C::COLS).enumerate() {
        let lines = values.len() / C::COLS;
        let mut codes: [&[Line]; STRIP] = [&[]; STRIP];
        for (codes, panel) in codes.iter_mut().zip(panels) {
            *codes = &panel.codes[block * layout.block_lines..][..lines];
        }
        let mut sums = [simd.splat(0); STRIP];
        for (line, values) in (0..lines).zip(values.chunks_exact(C::COLS)) {
            for (sum, codes) in sums.iter_mut().zip(codes) {
                prefetch(codes, line + AHEAD);
                let words = simd.load(&codes[line]);
                for (col, &value) in values.iter().enumerate() {
                    *sum = simd.mul_add(C::column(simd, words, col), simd.splat(value), *sum);
                }
            }
        }
        for p in 0..STRIP {
            let scales =
                block_scales(simd, strip.kernel.uses_subnormals, layout.scales, &panels[p], block);
            totals[p] = simd.mul_add(simd.mul(sums[p], simd.splat(unit[0])), scales, totals[p]);
        }
    }
    to_sums(simd, totals)
}

/// E2M1 in blocks of `LINES` lines, times 16-bit activations.
#[inline(always)]
fn integers<S: Simd, const LINES: usize>(
    simd: S,
    strip: &Strip,
    kind: Scales,
    token: &[u32],
) -> Sums {
    const CHUNK_LINES: usize = CHUNK / E2M1::COLS;
    let mut totals = [simd.splat(0); STRIP];
    for (chunk, words) in token.as_chunks::<INTEGER_CHUNK_WORDS>().0.iter().enumerate() {
        let unit = simd.splat_f32(f32::from_bits(words[0]) * E2M1::INTEGER_UNIT);
        let pairs = words[1..].as_chunks::<4>().0.as_chunks::<LINES>().0;
        for (total, panel) in totals.iter_mut().zip(&strip.panels) {
            let blocks = panel.codes[chunk * CHUNK_LINES..].as_chunks::<LINES>().0;
            prefetch(panel.scales, (chunk + 2) * CHUNK_LINES / LINES / 4);
            for (block, (lines, pairs)) in
                (chunk * CHUNK_LINES / LINES..).zip(blocks.iter().zip(pairs))
            {
                let mut sum = simd.splat(0);
                for line in 0..LINES {
                    prefetch(lines, line + CHUNK_LINES);
                    let words = simd.load(&lines[line]);
                    for (col, &pair) in pairs[line].iter().enumerate() {
                        sum = simd.dot_add(E2M1::pair(simd, words, col), simd.splat(pair), sum);
                    }
                }
                let scales = block_scales(simd, strip.kernel.uses_subnormals, kind, panel, block);
                *total = simd.mul_add(simd.mul(simd.i32_to_f32(sum), unit), scales, *total);
            }
        }
    }
    to_sums(simd, totals)
}

#[inline(always)]
fn to_sums<S: Simd>(simd: S, totals: [S::Vector; STRIP]) -> Sums {
    let mut sums = Sums::default();
    for (sum, total) in sums.iter_mut().zip(totals) {
        *sum = simd.to_line(total);
    }
    sums
}
