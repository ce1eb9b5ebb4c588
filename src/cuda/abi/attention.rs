//! Attention over a paged KV cache, whose keys and values are `[pages, kv_heads, 64, width]`.

use super::common::{Queue, Type};
use super::{Const, Mut, Status};
use std::ffi::c_void;

pub const PAGE_TOKENS: usize = 64;
/// The most queries that a block of a flash kernel takes.
pub const QUERY_TILE_TOKENS: usize = 128;

/// One token of a step.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Query {
    /// Its row in the step's activations.
    pub token: i32,
    /// Its place in its sequence.
    pub position: i32,
    /// Where its key goes: the page times 64, plus the row. Negative for a token that is padding.
    pub slot: i32,
    /// Where its sequence's pages begin in the step's list of pages.
    pub first_page: i32,
}

/// Consecutive tokens of one sequence.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct QueryTile {
    pub first_query: i32,
    pub queries: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Attend {
    /// `[tokens, heads, key_width]`
    pub q: Const<c_void>,
    pub keys: Const<c_void>,
    /// Null in a latent cache (MLA), whose values are the first channels of its keys.
    pub values: Const<c_void>,
    /// A logit for each head that takes a share of the softmax and has no value. May be null.
    pub sinks: Const<f32>,
    /// `[tokens, heads, value_width]`
    pub out: Mut<c_void>,
    pub queries: Const<Query>,
    pub tiles: Const<QueryTile>,
    pub pages: Const<i32>,
    /// `[splits + query_count, heads, value_width]`: what each split of the keys adds up.
    pub partial_sums: Mut<f32>,
    /// `[splits + query_count, heads, 2]`: each split's largest score and softmax denominator.
    pub partial_totals: Mut<f32>,
    pub dtype: Type,
    pub tokens: i32,
    /// The decoding and scalar kernels take this many of the first queries.
    pub query_count: i32,
    /// The flash kernels take this many tiles.
    pub tile_count: i32,
    pub pool_pages: i32,
    pub heads: i32,
    pub kv_heads: i32,
    pub key_width: i32,
    pub value_width: i32,
    /// A query sees this many keys at most, its own included.
    pub window: i32,
    pub scale: f32,
    /// Into about how many shares the keys of all decoding queries are cut. Zero: one for each.
    pub splits: i32,
    pub sms: i32,
    /// Lanes of a warp that report a buffer as read. One is enough, but racecheck needs all 32.
    pub releasing_lanes: i32,
    /// The keys and values are `Fp8Pool`s. The keys' scale is then a factor of `scale`.
    pub is_fp8: i32,
    pub value_scale: f32,
}

/// Some channels of every head, on their way from a projection to the queries or to the cache.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct HeadCopy {
    pub source: Const<c_void>,
    /// The weights of an RMS norm over the channels. May be null.
    pub norm: Const<f32>,
    pub out: Mut<c_void>,
    pub token_stride: i64,
    pub head_stride: i64,
    pub heads: i32,
    pub width: i32,
    pub out_width: i32,
    /// Where the channels begin in a head of `out`.
    pub first_col: i32,
    pub eps: f32,
    pub rotates: i32,
    /// `out` is pages; otherwise it is `[tokens, heads, out_width]`.
    pub to_cache: i32,
    /// These are queries.
    pub grows: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct RopeAndCache {
    /// At most: queries and keys in two parts each, and values.
    pub copies: [HeadCopy; 5],
    pub queries: Const<Query>,
    /// Radians a position, for each pair of channels.
    pub frequencies: Const<f32>,
    pub dtype: Type,
    pub copy_count: i32,
    pub query_count: i32,
    pub pairs: i32,
    /// The channels of a pair are neighbours; otherwise they are `pairs` apart.
    pub interleaved: i32,
    pub amplitude: f32,
    /// Queries are multiplied by `1 + growth * ln(1 + position / growth_period)`, unless that is 0.
    pub growth_period: i32,
    pub growth: f32,
    /// Every run of eight channels is aligned, and lies on one side of each edge of the rotation.
    pub is_vectorized: i32,
}

/// The keys or the values of an FP8 cache.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Fp8Pool {
    pub bytes: Mut<u8>,
    pub width: i32,
    pub scale: f32,
}

/// Rounds each query's keys and values into its slot.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct StoreRows {
    /// A latent cache's second pool is null.
    pub pools: [Fp8Pool; 2],
    /// `[tokens, heads, width]` for each pool.
    pub rows: [Const<c_void>; 2],
    pub queries: Const<Query>,
    pub dtype: Type,
    pub query_count: i32,
    pub heads: i32,
}

/// Row i of `out` is row `rows[i]` of the pool.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct LoadRows {
    pub pool: Fp8Pool,
    pub rows: Const<u32>,
    pub out: Mut<c_void>,
    pub dtype: Type,
    pub count: i32,
}

/// Both in one launch, for a step of one token and a 16-bit cache with values. The copies are the
/// whole heads of the keys, the values and the queries, in that order, and are vectorized.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct RopeAndAttend {
    pub rope: RopeAndCache,
    pub attend: Attend,
}

unsafe extern "C" {
    pub fn fp8_store_rows(args: &StoreRows, queue: &Queue) -> Status;
    pub fn fp8_load_rows(args: &LoadRows, queue: &Queue) -> Status;
    pub fn fp8_rope_and_cache(args: &RopeAndCache, queue: &Queue) -> Status;
    pub fn fp8_attend_decode(args: &Attend, queue: &Queue) -> Status;
    pub fn fp8_rope_and_attend(args: &RopeAndAttend, queue: &Queue) -> Status;
    pub fn fp8_attend_flash_mma(args: &Attend, queue: &Queue) -> Status;
    pub fn fp8_attend_flash_wgmma(args: &Attend, queue: &Queue) -> Status;
    pub fn fp8_attend_scalar(args: &Attend, queue: &Queue) -> Status;
}
