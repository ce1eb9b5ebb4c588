//! The grouped GEMM: `out = tokens * weights[group]^T`.

use super::common::{Activation, Queue, Rounding, Type};
use super::weights::Weights;
use super::{Const, Mut, Status};
use std::ffi::c_void;

/// The most tokens that one TMA copy brings.
pub const BOX_ROWS: usize = 64;
/// The BF16 GEMM's time grows with a tile's tokens in steps of this many.
pub const TOKEN_STEP: usize = 16;
/// The most warps of a block that hold sums.
pub const STREAM_K_WARPS: usize = 8;
/// The shared memory that an `mma.sync` block of four warps keeps to, so that two fit an SM of sm_80.
pub const MMA_SMALL_SHARED_BYTES: usize = 81 * 1024;
/// The same for 16 tokens and FP4 weights, whose decoding needs more warps: two fit in 100 KiB.
pub const MMA_FP4_SHARED_BYTES: usize = 49 * 1024;
pub const GEMV_WARPS: usize = 8;

/// Consecutive rows of one group: as many as a thread block, or a pair of them, multiplies at once.
#[repr(C, align(16))]
pub struct Tile {
    pub group: i32,
    pub first_row: i32,
    pub rows: i32,
    /// How many tiles the group has.
    pub group_tiles: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Tokens {
    pub data: Const<u8>,
    /// Null: row i of the GEMM is row i of `data`.
    pub source_row: Const<i32>,
    /// `[k_tiles, rows]`, or null.
    pub block_scales: Const<f32>,
    /// `[rows]`, or null.
    pub row_scales: Const<f32>,
    pub rows: i32,
    pub row_bytes: i32,
    /// Those past `rows` hold anything.
    pub readable_rows: i32,
    /// BF16 numbers that add up to one value. Each takes a K tile of its own.
    pub terms: i32,
}

/// A LoRA's `inner up^T`, in BF16, with ranks that are padded as in `LowRank`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct LowRankUpdate {
    /// `[rows, ranks]`
    pub inner: Const<c_void>,
    /// `[ranks / RANK_CHUNK, padded_rows, RANK_CHUNK]`, with room for the whole of the last tile. Of
    /// every 16 rows the even ones come first.
    pub up: Const<c_void>,
    pub ranks: i32,
    pub padded_rows: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Output {
    pub data: Mut<c_void>,
    /// `[groups, 64 * panels]` and one tile more, or null.
    pub bias: Const<f32>,
    /// `[groups]`, or null.
    pub alpha: Const<f32>,
    /// A factor for each row of the GEMM, or null. Like `alpha`, it comes before the bias.
    pub row_weights: Const<f32>,
    /// With `Type::E4M3`, where the output is the next GEMM's `Tokens`.
    pub block_scales: Mut<f32>,
    /// `[groups]` counters of finished warps, zero at the start. Only with `completed`.
    pub finished: Mut<u32>,
    /// `[groups]`, or null. An entry goes up by one when its group is written.
    pub completed: Mut<u32>,
    pub dtype: Type,
    /// If gated, it combines each even weight row with the odd one after it.
    pub activation: Activation,
    /// The rule for the scales of `Type::E4M3`, and the largest magnitude that they cover.
    pub rounding: Rounding,
    pub amax_bound: f32,
    pub rows: i32,
    /// Added after the bias, by `fp8_gemm_a8` alone.
    pub update: LowRankUpdate,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Schedule {
    /// Null: one group of `Tokens::rows` rows.
    pub tiles: Const<Tile>,
    pub tile_count: Const<i32>,
    /// 2^63 / `n_tiles`, rounded up.
    pub n_tiles_reciprocal: u64,
    pub tile_tokens: i32,
    /// Without `tiles`: the rows from one tile to the next, which may be fewer than a tile holds.
    pub dense_tile_rows: i32,
    /// The weight rows in a tile. Only the FP8 `wgmma` GEMM takes parts of panels.
    pub tile_width: i32,
    /// Tiles across the weight rows.
    pub n_tiles: i32,
    /// Thread block swizzle: 2 to this power token tiles are walked side by side.
    pub swizzle_log2: i32,
    pub blocks: i32,
    /// Split-K: blocks of a cluster that share one tile. Then no block has two tiles. In the GEMV,
    /// warps that share 16 weight rows.
    pub split: i32,
    /// Clusters of two blocks share each load of weights, by multicast.
    pub paired: i32,
    /// The FP8 tensor cores' sums move to F32 after every K tile.
    pub promoted: i32,
    pub shared_bytes: i32,
    /// Each group has one tile of tokens, as a rule, so that L2 need not keep its weights.
    pub reads_weights_once: i32,
    /// The tile list was complete before the previous kernel started work.
    pub tiles_are_ready: i32,
    pub tokens_by_tma: i32,
    /// Tokens that one TMA copy brings.
    pub box_rows: i32,
    /// The FP8 GEMM's 16-bit output leaves through shared memory.
    pub staged: i32,
    /// Lanes of a warp that release a stage. One is enough, but racecheck needs all 32.
    pub releasing_lanes: i32,
    /// The next kernel may start when each block has loaded this many K tiles, or has ended.
    pub pdl_delay: i32,
}

/// Stream-K: the tiles that do not fill a whole wave are laid end to end, and each cluster of blocks
/// takes an equal share of their K tiles.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct StreamK {
    /// A tile's worth for each block.
    pub partial_sums: Mut<f32>,
    /// `[blocks, STREAM_K_WARPS]`, with any content at the start. `launch_id` marks a warp's partial
    /// sums as written.
    pub flags: Mut<u64>,
    /// Random, so that no earlier content of `flags` can be taken for it.
    pub launch_id: u64,
    /// The tiles before this one are multiplied whole. A multiple of the number of clusters.
    pub first_tile: i32,
    /// Fewer than a tile has, and at least a 32nd of them. 0: no tile is shared.
    pub share: i32,
    /// The K tiles from the start of one tile to the next. Padding can cut all tiles alike.
    pub tile_stride: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Gemm {
    pub weights: Weights,
    pub tokens: Tokens,
    pub schedule: Schedule,
    /// From its `update` on, most kernels read nothing, which spares a miss of the constant cache.
    pub out: Output,
    pub stream_k: StreamK,
}

unsafe extern "C" {
    pub fn fp8_gemm_mma(args: &Gemm, queue: &Queue) -> Status;
    pub fn fp8_gemm_mma_a8(args: &Gemm, queue: &Queue) -> Status;
    pub fn fp8_gemv(args: &Gemm, queue: &Queue) -> Status;
    pub fn fp8_gemm_a16(args: &Gemm, queue: &Queue) -> Status;
    pub fn fp8_gemm_a8(args: &Gemm, queue: &Queue) -> Status;
    pub fn fp8_gemm_a8_swap_ab(args: &Gemm, queue: &Queue) -> Status;
}
