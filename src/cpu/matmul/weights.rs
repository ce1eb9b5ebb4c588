//! Weights packed into panels: 16 rows side by side, 32 bits of each row to a cache line.
//!
//! A lane of a vector is then a row of the weight. Kernels multiply by one activation at a time,
//! never add across lanes, and read memory in order. Every instruction set takes the same panels.

use crate::cpu::matrices::{Matrices, Scaled, Values};
use crate::cpu::simd::{LANES, Line};
use crate::cpu::threads;
use crate::format::element::{E4M3_NAN, E8M0_NAN, Element, decode_e4m3};
use crate::format::{Format, ScaleType};
use bytemuck::{cast_slice, cast_slice_mut};
use memmap2::MmapMut;
use std::alloc;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::cpu) enum Encoding {
    F32,
    F16,
    Bf16,
    E4M3,
    E2M1,
}

impl Encoding {
    /// Columns in 32 bits.
    pub(super) fn per_word(self) -> usize {
        match self {
            Self::F32 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::E4M3 => 4,
            Self::E2M1 => 8,
        }
    }
}

/// How a panel stores the scales of its blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::cpu) enum Scales {
    /// The row scales are all there is.
    None,
    /// One F32 for all rows.
    Shared,
    F32,
    E8M0,
    /// E4M3 scales without sign, zero or subnormals: bits 20 to 27 of an F32 of 2 or more.
    E5M3,
}

/// What all panels of a stack have in common.
#[derive(Clone, Copy, Debug)]
pub(in crate::cpu) struct Layout {
    pub encoding: Encoding,
    pub scales: Scales,
    pub rows: usize,
    pub cols: usize,
    /// Columns in a block, before each block is padded to whole lines.
    pub block_cols: usize,
    pub block_lines: usize,
    /// Lines of codes in a panel.
    pub lines: usize,
}

impl Layout {
    /// `joined` holds the parts of one matrix.
    fn new(joined: &[Matrices]) -> Self {
        /// Sums without scales are still taken in blocks, which keeps long rows accurate.
        const SUMMING_BLOCK: usize = 1024;
        let cols = joined[0].cols;
        let (encoding, scales, block_cols) = match joined[0].values {
            Values::F32(_) => (Encoding::F32, Scales::None, SUMMING_BLOCK),
            Values::F16(_) => (Encoding::F16, Scales::None, SUMMING_BLOCK),
            Values::Bf16(_) => (Encoding::Bf16, Scales::None, SUMMING_BLOCK),
            Values::Scaled(Scaled { format: Format::Fp8Tensor | Format::Fp8Channel, .. }) => {
                (Encoding::E4M3, Scales::None, SUMMING_BLOCK)
            }
            Values::Scaled(Scaled {
                format:
                    format @ (Format::Fp8Block { .. } | Format::Mxfp8 | Format::Nvfp4 | Format::Mxfp4),
                ..
            }) => {
                let (height, width) = format.block();
                let heights = joined.iter().rev().skip(1).map(|part| part.rows).chain([height]);
                let scales = match format.scale_type() {
                    ScaleType::F32 if { heights }.all(|rows| rows % LANES == 0) => Scales::Shared,
                    ScaleType::F32 => Scales::F32,
                    ScaleType::E8M0 => Scales::E8M0,
                    ScaleType::E4M3 => Scales::E5M3,
                };
                match format.element() {
                    Element::E4M3 => (Encoding::E4M3, scales, width.min(cols)),
                    Element::E2M1 => (Encoding::E2M1, scales, width),
                }
            }
        };
        let block_lines = block_cols.div_ceil(encoding.per_word());
        let lines = match encoding {
            // The integer kernel takes whole blocks, and these are small.
            Encoding::E2M1 => cols.div_ceil(block_cols) * block_lines,
            Encoding::F32 | Encoding::F16 | Encoding::Bf16 | Encoding::E4M3 => {
                cols / block_cols * block_lines + (cols % block_cols).div_ceil(encoding.per_word())
            }
        };
        let rows = joined.iter().map(|part| part.rows).sum();
        Self { encoding, scales, rows, cols, block_cols, block_lines, lines }
    }

    pub(super) fn panels(&self) -> usize {
        self.rows.div_ceil(LANES)
    }

    /// Columns with their padding.
    pub(in crate::cpu) fn packed_cols(&self) -> usize {
        self.lines * self.encoding.per_word()
    }

    pub(in crate::cpu) fn packed_block_cols(&self) -> usize {
        self.block_lines * self.encoding.per_word()
    }

    fn blocks(&self) -> usize {
        self.cols.div_ceil(self.block_cols)
    }

    /// The row scales, and then the block scales.
    fn scale_lines(&self) -> usize {
        1 + match self.scales {
            Scales::None => 0,
            Scales::Shared => self.blocks().div_ceil(LANES),
            Scales::F32 => self.blocks(),
            Scales::E8M0 | Scales::E5M3 => self.blocks().div_ceil(4),
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Panel<'a> {
    pub codes: &'a [Line],
    pub scales: &'a [Line],
    /// F32: what each row's sum is multiplied by last. It is NaN if the row has a NaN anywhere,
    /// which spares the decoders that case.
    pub row_scales: &'a Line,
}

/// A stack of packed matrices.
#[derive(Debug)]
pub(in crate::cpu) struct Weights {
    pub layout: Layout,
    /// The codes of all panels, and then their scales.
    memory: MmapMut,
    scales_start: usize,
}

impl Weights {
    /// Each run of `joined` parts makes one matrix, of their rows one after another.
    pub(in crate::cpu) fn pack(parts: &[Matrices], joined: usize) -> Self {
        let layout = Layout::new(&parts[..joined]);
        let count = parts.len() / joined;
        let panels = count * layout.panels();
        let scales_start = panels * layout.lines;
        let mut memory = zeroed_lines(scales_start + panels * layout.scale_lines());
        let (codes, scales) = cast_slice_mut::<u8, Line>(&mut memory).split_at_mut(scales_start);
        let tasks = codes.chunks_mut(layout.lines).zip(scales.chunks_mut(layout.scale_lines()));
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
        Self { layout, memory, scales_start }
    }

    pub(in crate::cpu) fn bytes(&self) -> usize {
        self.memory.len()
    }

    #[inline(always)]
    pub(super) fn panel(&self, matrix: usize, panel: usize) -> Panel<'_> {
        let (lines, layout) = (cast_slice::<u8, Line>(&self.memory), &self.layout);
        let index = matrix * layout.panels() + panel;
        let scales = &lines[self.scales_start + index * layout.scale_lines()..];
        Panel {
            codes: &lines[index * layout.lines..][..layout.lines],
            scales: &scales[1..layout.scale_lines()],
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
