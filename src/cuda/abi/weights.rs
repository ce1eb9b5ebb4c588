//! Weights, packed into the tiles of `cuda/format/tiles.cuh`.

use super::common::{Queue, Source};
use super::{Mut, Status};

/// A panel is this many consecutive weight rows: the fixed side of one `wgmma`.
pub const PANEL_ROWS: usize = 64;
/// The columns of a K tile, which is what one pipeline stage holds of the K axis.
pub const TILE_K: usize = 128;

#[repr(i32)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TileFormat {
    #[default]
    Fp8,
    Fp8Block,
    Mxfp8,
    Nvfp4,
    Mxfp4,
    Bf16,
    Fp8Fine,
    F16,
    F32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Weights {
    /// `[groups, panels, k_tiles]` tiles.
    pub codes: Mut<u8>,
    /// As many tiles of scales; in `Fp8Fine`, F32 `[groups, 64 * panels, blocks]`.
    pub scales: Mut<u8>,
    /// `[groups, 64 * panels]`
    pub row_scales: Mut<f32>,
    /// Not zero if an MX scale is too large or too small for the usual decoding.
    pub has_extreme_scales: Mut<u32>,
    pub format: TileFormat,
    pub rows: i32,
    pub panels: i32,
    pub k_tiles: i32,
    /// The width of a scale block of `Fp8Fine`.
    pub block_cols: i32,
    /// The scale blocks in a row of `Fp8Fine`.
    pub blocks: i32,
}

/// Row r of matrix m goes to row `first_row + r * row_stride` of group `first_group + m`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Pack {
    pub source: Source,
    pub weights: Weights,
    pub matrices: i32,
    pub first_group: i32,
    pub first_row: i32,
    pub row_stride: i32,
}

/// Weights with byte scales, and their twin in `TileFormat::Fp8`: see `cuda/format/fold.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Fold {
    pub weights: Weights,
    /// `[groups, 64 * panels]` powers of two that bring each row into E4M3's range.
    pub factors: Mut<f32>,
    /// The twin's `Weights::row_scales` and `Weights::codes`.
    pub row_scales: Mut<f32>,
    pub codes: Mut<u8>,
    /// `[groups, 128 * k_tiles, 2]`: the L2 norm of a column, and that of the change to it.
    pub norms: Mut<f32>,
    pub groups: i32,
}

unsafe extern "C" {
    pub fn fp8_pack(args: &Pack, queue: &Queue) -> Status;
    /// Writes `factors`, `row_scales` and `norms`.
    pub fn fp8_measure_fold(args: &Fold, queue: &Queue) -> Status;
    /// Writes `codes`.
    pub fn fp8_fold(args: &Fold, queue: &Queue) -> Status;
}
