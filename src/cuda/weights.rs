//! Weights in the tiles of `cuda/format/tiles.cuh`.

use super::abi::{self, PANEL_ROWS, TILE_K, TileFormat};
use super::call::{Buffer, Call};
use super::ffi;
use crate::format::Format;
use crate::tensor::Operand;
use candle_core::{CudaDevice, DType, Device, Result, bail};

pub(super) const WIDEST_TILE: usize = 4 * PANEL_ROWS;
pub(super) const FP8_TILE_BYTES: usize = PANEL_ROWS * TILE_K;

/// A matrix, or a stack of them for consecutive groups, and the rows that it fills in each.
pub(super) struct Part<'a> {
    pub weight: &'a Operand,
    pub first_group: usize,
    pub first_row: usize,
    /// 2 where gate and up alternate.
    pub row_stride: usize,
}

impl Part<'_> {
    fn rows(&self) -> usize {
        self.weight.dims()[self.weight.dims().len() - 2]
    }

    /// Whether the even rows of any tile share a scale, and the odd ones too.
    fn lines_up(&self, block_rows: usize, block_cols: usize, cols: usize) -> bool {
        self.first_row % PANEL_ROWS < self.row_stride
            && (block_rows >= self.rows()
                || block_rows.is_multiple_of(PANEL_ROWS / self.row_stride))
            && (block_cols >= cols || block_cols.is_multiple_of(TILE_K))
    }
}

#[derive(Debug)]
pub(super) struct Weights {
    tiles: abi::Weights,
    cols: usize,
    bytes: usize,
    _memory: Option<Buffer>,
}

impl Weights {
    /// `groups` matrices of `rows` rows. The parts fill them all, are equally wide, and can join.
    pub fn pack(device: &CudaDevice, groups: usize, rows: usize, parts: &[Part]) -> Result<Self> {
        let Some(first) = parts.first().map(|part| part.weight) else {
            bail!("no weights to pack")
        };
        let cols = first.dims()[first.dims().len() - 1];
        let format = match first.format() {
            None => match first.elements().dtype() {
                DType::BF16 => TileFormat::Bf16,
                DType::F16 => TileFormat::F16,
                _ => TileFormat::F32,
            },
            Some(Format::Fp8Tensor | Format::Fp8Channel) => TileFormat::Fp8,
            Some(Format::Fp8Block { rows: block_rows, cols: block_cols }) => {
                let lines_up = parts.iter().all(|part| part.lines_up(block_rows, block_cols, cols));
                if lines_up { TileFormat::Fp8Block } else { TileFormat::Fp8Fine }
            }
            Some(Format::Mxfp8) => TileFormat::Mxfp8,
            Some(Format::Nvfp4) => TileFormat::Nvfp4,
            Some(Format::Mxfp4) => TileFormat::Mxfp4,
        };

        let (panels, k_tiles) = (rows.div_ceil(PANEL_ROWS), cols.div_ceil(TILE_K));
        let block_cols = first.format().map_or(i32::MAX, |format| ffi::block_of(format).1);
        let blocks = cols.div_ceil(block_cols as usize);
        let (code_bytes, scale_bytes) = format.panel_bytes(k_tiles, blocks);
        let [code_bytes, scale_bytes, row_scale_bytes] = [code_bytes, scale_bytes, 4 * PANEL_ROWS]
            .map(|bytes| (groups * panels * bytes).next_multiple_of(256));
        // The last tile reads row scales for all of its width.
        let flag = code_bytes + scale_bytes + row_scale_bytes + 4 * (WIDEST_TILE - PANEL_ROWS);
        let bytes = flag + size_of::<u32>();
        let memory = Buffer::zeros(device, DType::U8, bytes)?;
        let tiles = abi::Weights {
            codes: memory.pointer(),
            scales: memory.pointer() + code_bytes as u64,
            row_scales: memory.pointer() + (code_bytes + scale_bytes) as u64,
            has_extreme_scales: memory.pointer() + flag as u64,
            format,
            rows: rows as i32,
            panels: panels as i32,
            k_tiles: k_tiles as i32,
            block_cols,
            blocks: blocks as i32,
        };

        // One part at a time is on the device twice.
        for part in parts {
            let weight = part.weight.to_device(&Device::Cuda(device.clone()))?;
            Call::run(device, |call| {
                let pack = abi::Pack {
                    source: call.source(&weight)?,
                    weights: tiles,
                    matrices: weight.dims().iter().rev().skip(2).product::<usize>() as i32,
                    first_group: part.first_group as i32,
                    first_row: part.first_row as i32,
                    row_stride: part.row_stride as i32,
                };
                // SAFETY: `memory` has room for every group, row and column that a part fills.
                unsafe { call.launch(abi::fp8_pack, &pack) }
            })?;
        }
        Ok(Self { tiles, cols, bytes, _memory: Some(memory) })
    }

    /// Packed weights in memory that another owner keeps and counts.
    pub fn borrowed(tiles: abi::Weights, cols: usize) -> Self {
        Self { tiles, cols, bytes: 0, _memory: None }
    }

    /// The bytes of one group's codes and of its scales.
    pub fn group_bytes(&self) -> (usize, usize) {
        let abi::Weights { format, panels, k_tiles, blocks, .. } = self.tiles;
        let (codes, scales) = format.panel_bytes(k_tiles as usize, blocks as usize);
        (panels as usize * codes, panels as usize * scales)
    }

    pub fn tiles(&self) -> &abi::Weights {
        &self.tiles
    }

    pub fn rows(&self) -> usize {
        self.tiles.rows as usize
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

/// What the choice of kernel needs to know of a format.
pub(super) struct Traits {
    /// A weight is one BF16 number, which the Hopper kernels need.
    pub is_one_term: bool,
    /// The FP8 tensor cores can read its tiles as they are.
    pub is_plain_fp8: bool,
    /// The BF16 GEMM has the registers and the shared memory for tiles of four panels.
    pub fits_four_panels: bool,
    /// Decoding takes longer than loading.
    pub is_decode_bound: bool,
}

impl abi::Weights {
    pub(super) fn tiles_per_group(&self) -> usize {
        self.panels as usize * self.k_tiles as usize
    }
}

impl TileFormat {
    pub(super) fn traits(self) -> Traits {
        let usual = Traits {
            is_one_term: true,
            is_plain_fp8: false,
            fits_four_panels: true,
            is_decode_bound: false,
        };
        match self {
            Self::Fp8 => Traits { is_plain_fp8: true, ..usual },
            Self::Fp8Block => Traits { is_plain_fp8: true, fits_four_panels: false, ..usual },
            Self::Mxfp8 => usual,
            Self::Nvfp4 | Self::Mxfp4 => Traits { is_decode_bound: true, ..usual },
            Self::Bf16 => Traits { fits_four_panels: false, ..usual },
            Self::Fp8Fine | Self::F16 | Self::F32 => Traits { is_one_term: false, ..usual },
        }
    }

    /// The bytes of one K tile of one panel.
    pub(super) fn tile_bytes(self) -> usize {
        let (codes, scales) = self.panel_bytes(1, 0);
        codes + scales
    }

    /// The bytes of one panel's codes and of its scales.
    fn panel_bytes(self, k_tiles: usize, blocks: usize) -> (usize, usize) {
        let elements = PANEL_ROWS * TILE_K * k_tiles;
        match self {
            Self::Fp8 => (elements, 0),
            Self::Fp8Block => (elements, 16 * k_tiles),
            Self::Fp8Fine => (elements, 4 * PANEL_ROWS * blocks),
            Self::Mxfp8 => (elements, elements / 32),
            Self::Nvfp4 => (elements / 2, elements / 16),
            Self::Mxfp4 => (elements / 2, elements / 32),
            Self::Bf16 | Self::F16 => (2 * elements, 0),
            Self::F32 => (4 * elements, 0),
        }
    }
}
