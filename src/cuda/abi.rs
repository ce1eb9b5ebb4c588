//! The arguments of the launchers: `cuda/abi.h`, field for field. It explains them.

use candle_core::cuda::cudarc::driver::sys::{CUgraphNode, CUstream};

/// A device address; zero is null.
pub(super) type Pointer = u64;

pub(super) const STRIP_ROWS: usize = 64;
pub(super) const STEP_COLS: usize = 128;
pub(super) const BOX_ROWS: usize = 64;

/// The size of a `Tile`, which only kernels read and write.
pub(super) const TILE_BYTES: usize = 16;

#[repr(i32)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Type {
    #[default]
    F32,
    F16,
    Bf16,
    E4M3,
    E2M1,
    E8M0,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub(super) struct Queue {
    pub stream: CUstream,
    pub device: i32,
    pub dependent: i32,
}

#[repr(C)]
#[derive(Debug, Default)]
pub(super) struct Detour {
    pub kernel: CUgraphNode,
    pub last_free: CUgraphNode,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Source {
    pub data: Pointer,
    pub scales: Pointer,
    pub global: Pointer,
    pub rows: i64,
    pub cols: i32,
    pub kind: Type,
    pub scale_type: Type,
    pub block_rows: i32,
    pub block_cols: i32,
    pub shared_scale: i32,
    pub shared_global: i32,
}

#[repr(i32)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum GateKind {
    #[default]
    None,
    Silu,
    GeluErf,
    GeluTanh,
    Relu,
    Relu2,
    Relu6,
    Sigmoid,
    HardSigmoid,
    HardSwish,
    Mish,
    Elu,
    LeakyRelu,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Gate {
    pub kind: GateKind,
    pub parameter: f32,
}

#[repr(i32)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Rounding {
    #[default]
    Standard,
    RoundUp,
    Floor,
    CompressedTensors,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Recipe {
    pub element: Type,
    pub scale_type: Type,
    pub rounding: Rounding,
    pub amax_bound: f32,
    pub block_rows: i32,
    pub block_cols: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Counts {
    pub values: Pointer,
    pub is_signed: i32,
    pub limit: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Rows {
    pub count: i64,
    pub per_group: i64,
    pub source_row: Pointer,
    pub groups: Pointer,
    pub counts: Counts,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Reading {
    pub source: Source,
    pub rows: Rows,
    pub gate: Gate,
    pub interleaved: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Amax {
    pub input: Reading,
    pub table: Pointer,
    pub block_rows: i32,
    pub block_cols: i32,
    pub per_group: i32,
}

#[repr(i32)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Layout {
    #[default]
    Plain,
    Fp8Tokens,
    Bf16Terms,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Quantize {
    pub input: Reading,
    pub recipe: Recipe,
    pub given: Pointer,
    pub group_amax: Pointer,
    pub block_amax: Pointer,
    pub values: Pointer,
    pub scales: Pointer,
    pub wide_scales: Pointer,
    pub layout: Layout,
    pub rounds: i32,
    pub terms: i32,
    pub shared_given: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct WeightHeads {
    pub codes: Pointer,
    pub strips: i32,
    pub steps: i32,
    pub parts: i32,
    pub bytes: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct RoundTokens {
    pub source: Pointer,
    pub values: Pointer,
    pub step_scales: Pointer,
    pub row_scales: Pointer,
    pub out_row: Pointer,
    pub counts: Counts,
    pub prefetch: WeightHeads,
    pub rounding: Rounding,
    pub rows: i32,
    pub cols: i32,
    pub copies: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Dequantize {
    pub source: Source,
    pub out: Pointer,
    pub rows: i64,
    pub kind: Type,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Swizzle {
    pub from: Pointer,
    pub out: Pointer,
    pub matrices: i64,
    pub rows: i64,
    pub cols: i64,
    pub inverse: i32,
}

#[repr(i32)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum TileFormat {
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
pub(super) struct Weights {
    pub codes: Pointer,
    pub scales: Pointer,
    pub row_scales: Pointer,
    pub format: TileFormat,
    pub rows: i32,
    pub strips: i32,
    pub steps: i32,
    pub block_cols: i32,
    pub blocks: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Pack {
    pub source: Source,
    pub weights: Weights,
    pub matrices: i32,
    pub first_group: i32,
    pub first_row: i32,
    pub row_step: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tokens {
    pub data: Pointer,
    pub source_row: Pointer,
    pub step_scales: Pointer,
    pub row_scales: Pointer,
    pub rows: i32,
    pub row_bytes: i32,
    pub readable_rows: i32,
    pub terms: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Output {
    pub data: Pointer,
    pub bias: Pointer,
    pub alpha: Pointer,
    pub step_scales: Pointer,
    pub finished: Pointer,
    pub completed: Pointer,
    pub kind: Type,
    pub gate: Gate,
    pub rounding: Rounding,
    pub rows: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Schedule {
    pub tiles: Pointer,
    pub tile_count: Pointer,
    pub by_columns: u64,
    pub tile_tokens: i32,
    pub tile_strips: i32,
    pub columns: i32,
    pub band_log2: i32,
    pub blocks: i32,
    pub split: i32,
    pub paired: i32,
    pub promoted: i32,
    pub shared_bytes: i32,
    pub tiles_are_old: i32,
    pub tokens_by_tma: i32,
    pub box_rows: i32,
    pub staged: i32,
    pub releasing_lanes: i32,
    pub admit_lead: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Gemm {
    pub weights: Weights,
    pub tokens: Tokens,
    pub out: Output,
    pub schedule: Schedule,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Route {
    pub logits: Pointer,
    pub bias: Pointer,
    pub weights: Pointer,
    pub ids: Pointer,
    pub kind: Type,
    pub tokens: i32,
    pub experts: i32,
    pub top_k: i32,
    pub groups: i32,
    pub kept_groups: i32,
    pub sigmoid: i32,
    pub renormalize: i32,
    pub scaling_factor: f32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Plan {
    pub route: Route,
    pub tiles: Pointer,
    pub tile_count: Pointer,
    pub source_row: Pointer,
    pub groups: Pointer,
    pub slot_row: Pointer,
    pub first_expert: i32,
    pub experts: i32,
    pub tile_rows: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct PlanMasked {
    pub counts: Counts,
    pub tiles: Pointer,
    pub tile_count: Pointer,
    pub finished: Pointer,
    pub completed: Pointer,
    pub experts: i32,
    pub tile_rows: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct ZeroIdleRows {
    pub counts: Counts,
    pub data: Pointer,
    pub row_bytes: i64,
    pub experts: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Combine {
    pub rows: Pointer,
    pub slot_row: Pointer,
    pub weights: Pointer,
    pub out: Pointer,
    pub row_type: Type,
    pub kind: Type,
    pub tokens: i32,
    pub top_k: i32,
    pub cols: i32,
}
