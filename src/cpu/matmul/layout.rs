//! The layout of packed weights, in panels: 16 rows side by side, 32 bits of each row to a cache line.
//!
//! A lane of a vector is then a row of the weight. Kernels multiply by one activation at a time,
//! never add across lanes, and read memory in order. Every instruction set takes the same panels.

use crate::cpu::matrices::{Matrices, Scaled, Values};
use crate::cpu::simd::{LANES, Line};
use crate::format::element::Element;
use crate::format::{Format, ScaleType};

/// The columns that a GEMM takes at a time, and that share a scale once they are integers.
pub(super) const TILE_K: usize = 128;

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
    pub(super) fn new(joined: &[Matrices]) -> Self {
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

    pub(super) fn blocks(&self) -> usize {
        self.cols.div_ceil(self.block_cols)
    }

    /// The row scales, and then the block scales.
    pub(super) fn scale_lines(&self) -> usize {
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
