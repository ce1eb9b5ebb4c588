//! Packs weights into the panels that `layout` describes.

use super::algorithm::needs_norms;
use super::layout::{Encoding, Layout, Panel, Scales};
use super::norms::ColumnNorms;
use crate::cpu::matrices::{Matrices, Values};
use crate::cpu::simd::{LANES, Line};
use crate::cpu::threads;
use crate::format::InputRounding;
use crate::format::element::{E4M3_NAN, E8M0_NAN, decode_e4m3};
use bytemuck::{cast_slice, cast_slice_mut};
use memmap2::MmapMut;
use std::alloc;

/// A stack of packed matrices.
#[derive(Debug)]
pub(in crate::cpu) struct Weights {
    pub layout: Layout,
    /// The codes of all panels, and then their scales.
    memory: MmapMut,
    scales_start: usize,
    /// That of the layout, which takes a division to work out.
    scale_lines: usize,
    /// For each matrix, if an algorithm that the rounding allows needs them.
    pub(super) norms: Vec<ColumnNorms>,
}

impl Weights {
    /// Each run of `joined` parts makes one matrix, of their rows one after another.
    /// `rounding` is that of the matmuls that will use them.
    pub(in crate::cpu) fn pack(
        parts: &[Matrices],
        joined: usize,
        rounding: &InputRounding,
    ) -> Self {
        let layout = Layout::new(&parts[..joined]);
        let count = parts.len() / joined;
        let panels = count * layout.panels();
        let scales_start = panels * layout.lines;
        let scale_lines = layout.scale_lines();
        let mut memory = zeroed_lines(scales_start + panels * scale_lines);
        let (codes, scales) = cast_slice_mut::<u8, Line>(&mut memory).split_at_mut(scales_start);
        let tasks = codes.chunks_mut(layout.lines).zip(scales.chunks_mut(scale_lines));
        let cycles = scales_start * LANES;
        threads::for_each(tasks.enumerate(), cycles, |(panel, (codes, scales))| {
            let parts = &parts[panel / layout.panels() * joined..][..joined];
            let rows = (panel % layout.panels() * LANES..).map_while(|row| locate(parts, row));
            for (lane, (part, row)) in rows.take(LANES).enumerate() {
                pack_codes(&layout, part.row_bytes(row), codes, lane);
                scales[0][lane] =
                    pack_scales(&layout, part, row, &mut scales[1..], codes, lane).to_bits();
            }
        });
        let mut weights = Self { layout, memory, scales_start, scale_lines, norms: Vec::new() };
        if needs_norms(&layout, rounding) {
            weights.norms = ColumnNorms::measure(&layout, count, |m, p| weights.panel(m, p));
        }
        weights
    }

    pub(in crate::cpu) fn bytes(&self) -> usize {
        self.memory.len() + self.norms.iter().map(ColumnNorms::bytes).sum::<usize>()
    }

    #[inline(always)]
    pub(super) fn panel(&self, matrix: usize, panel: usize) -> Panel<'_> {
        let (lines, layout) = (cast_slice::<u8, Line>(&self.memory), &self.layout);
        let index = matrix * layout.panels() + panel;
        let scales = &lines[self.scales_start + index * self.scale_lines..];
        Panel {
            codes: &lines[index * layout.lines..][..layout.lines],
            scales: &scales[1..self.scale_lines],
            row_scales: &scales[0],
        }
    }
}

/// Mapped, not allocated, to get aligned lines and huge pages. It fails as a `Vec` would.
fn zeroed_lines(lines: usize) -> MmapMut {
    let bytes = lines * size_of::<Line>();
    let Ok(memory) = MmapMut::map_anon(bytes) else {
        alloc::handle_alloc_error(
            alloc::Layout::array::<u8>(bytes).unwrap_or(alloc::Layout::new::<Line>()),
        )
    };
    // Huge pages are quicker to fill and to stream, but small ones will do.
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    memory
}

/// The part that holds `row` of a joined matrix, and the row within it.
fn locate<'a>(parts: &'a [Matrices<'a>], row: usize) -> Option<(&'a Matrices<'a>, usize)> {
    let (first, rest) = parts.split_first()?;
    if row < first.rows { Some((first, row)) } else { locate(rest, row - first.rows) }
}

/// Writes `bytes` down one lane, four to a line, with zeros to fill the last.
fn fill_lane(bytes: &[u8], lines: &mut [Line], lane: usize) {
    let (words, rest) = bytes.as_chunks();
    lines.iter_mut().zip(words).for_each(|(line, word)| line[lane] = u32::from_le_bytes(*word));
    if !rest.is_empty() {
        lines[words.len()][lane] = rest.iter().rfold(0, |word, &byte| word << 8 | u32::from(byte));
    }
}

fn pack_codes(layout: &Layout, row: &[u8], codes: &mut [Line], lane: usize) {
    if layout.block_cols == layout.packed_block_cols() {
        return fill_lane(row, codes, lane);
    }
    // Only E4M3, at a byte a column, comes in blocks of any width.
    let blocks = row.chunks(layout.block_cols).zip(codes.chunks_mut(layout.block_lines));
    blocks.for_each(|(block, lines)| fill_lane(block, lines, lane));
}

/// Returns the row's own scale.
fn pack_scales(
    layout: &Layout,
    part: &Matrices,
    row: usize,
    lines: &mut [Line],
    codes: &mut [Line],
    lane: usize,
) -> f32 {
    let Values::Scaled(scaled) = &part.values else { return 1. };
    let first = part.first_scale(scaled, row);
    let blocks = first..first + layout.blocks();
    let mut row_scale = part.global(scaled, row);
    // A fold, because a search that can stop early is not vectorized.
    let largest_code = || part.row_bytes(row).iter().fold(0, |max, code| max.max(code & 0x7f));
    let mut has_nan = layout.encoding == Encoding::E4M3 && largest_code() == E4M3_NAN;
    match layout.scales {
        Scales::None => row_scale *= scaled.scale(first),
        Scales::Shared => {
            let slots = lines.as_flattened_mut().iter_mut().zip(blocks);
            slots.for_each(|(slot, block)| *slot = scaled.scale(block).to_bits());
        }
        Scales::F32 => {
            let slots = lines.iter_mut().zip(blocks);
            slots.for_each(|(line, block)| line[lane] = scaled.scale(block).to_bits());
        }
        Scales::E8M0 => {
            has_nan |= scaled.scales[blocks.clone()].contains(&E8M0_NAN);
            fill_lane(&scaled.scales[blocks], lines, lane);
        }
        Scales::E5M3 => {
            // This takes the smallest scale, 2^-9, to 2.
            const RAISED: f32 = 1024.;
            row_scale /= RAISED;
            let blocks = scaled.scales[blocks].iter().zip(codes.chunks_mut(layout.block_lines));
            for (block, (&code, codes)) in blocks.enumerate() {
                let scale = decode_e4m3(code) * RAISED;
                has_nan |= scale.is_nan();
                lines[block / 4][lane] |= (scale.to_bits() >> 20 & 0xff) << (block % 4 * 8);
                // A zero or a sign moves from the scale to the elements.
                if scale <= 0. {
                    let moved = |word: u32| if scale == 0. { 0 } else { word ^ 0x8888_8888 };
                    codes.iter_mut().for_each(|line| line[lane] = moved(line[lane]));
                }
            }
        }
    }
    if has_nan { f32::NAN } else { row_scale }
}
