//! Experts and embeddings in host memory. A slot is GPU memory for one expert's weights.

use super::common::Queue;
use super::gemm::Tile;
use super::{Const, Mut, Status};

/// The most experts that the CPU computes for one call.
pub const MAILBOX_JOBS: usize = 32;
/// The CPU takes part only in calls of up to so many tokens, and of `MAILBOX_TILES` tiles.
pub const MAILBOX_TOKENS: usize = 8;
pub const MAILBOX_TILES: usize = 256;

/// Where one expert of a layer stands.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Standing {
    /// The layer's experts have each seat once. The first seats are its cache's slots, and the
    /// others are those of a staging buffer, which hold an expert for one call.
    pub seat: i32,
    /// The calls that have used it, with less weight on older ones.
    pub score: f32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Miss {
    pub expert: i32,
    pub slot: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct CacheCounters {
    pub hits: u64,
    pub misses: u64,
    pub missed_bytes: u64,
    /// The misses that the CPU computed.
    pub cpu_jobs: u64,
    /// The number of the last request to the CPU.
    pub request: u32,
}

/// An expert that has one row, for the CPU.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct CpuJob {
    pub expert: i32,
    pub token: i32,
    /// Multiplies the token.
    pub factor: f32,
}

/// The start of the pinned memory through which the GPU asks the CPU, and the CPU answers. Each writes
/// the request's number last.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Mailbox {
    pub asked: u32,
    pub layer: i32,
    pub job_count: i32,
    pub jobs: [CpuJob; 32],
    pub answered: u32,
    /// Set by either side, and for good.
    pub has_failed: u32,
}

/// The CPU's part in one call. All rows are BF16, and aligned to 16 bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct CpuExperts {
    /// Null if it has none.
    pub mailbox: Mut<Mailbox>,
    /// The call's tokens, and their copy in pinned memory.
    pub x: Const<u8>,
    pub tokens: Mut<u8>,
    /// In pinned memory, a row for each job.
    pub results: Const<u8>,
    /// These two are the plan's.
    pub source_row: Const<i32>,
    pub row_weights: Const<f32>,
    /// `[MAILBOX_JOBS]`: each job's row of `rows`, and then -1.
    pub job_rows: Mut<i32>,
    /// The second GEMM's output.
    pub rows: Mut<u8>,
    pub counters: Mut<CacheCounters>,
    pub layer: i32,
    pub token_count: i32,
    pub row_bytes: i32,
    /// Of the misses, so that the CPU and the bus end together. It is in pinned memory, and may change.
    pub share: Const<f32>,
}

/// Turns the group of each tile from an expert into its slot, and lists the experts to be fetched.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct PlaceExperts {
    pub tiles: Mut<Tile>,
    pub tile_count: Mut<i32>,
    /// `[experts]`
    pub standings: Mut<Standing>,
    /// With room for every expert.
    pub misses: Mut<Miss>,
    pub miss_count: Mut<i32>,
    pub counters: Mut<CacheCounters>,
    /// The tiles of the experts that it takes leave the list.
    pub cpu: CpuExperts,
    pub expert_bytes: i64,
    /// The routed ones. Any further groups are shared experts, whose slots follow the cache's.
    pub experts: i32,
    pub cache_slots: i32,
    pub first_staging_slot: i32,
    /// A missing expert may take the seat of one that is used less.
    pub may_evict: i32,
}

/// Something that a GEMM has for each group, such as codes or biases.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct ExpertArray {
    /// `[slots, bytes]`
    pub slots: Mut<u8>,
    /// Where it lies in an expert's host memory. Both numbers are multiples of 16.
    pub offset: i64,
    pub bytes: i64,
}

/// Copies experts from pinned memory into their slots.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct FetchExperts {
    /// `[experts, stride]`
    pub host: Const<u8>,
    pub misses: Const<Miss>,
    pub miss_count: Const<i32>,
    pub arrays: [ExpertArray; 8],
    pub stride: i64,
    /// The bytes of an expert that come before this one are in its slot already.
    pub first_byte: i64,
    pub blocks: i32,
}

/// Row i of `out` is row `ids[i]` of a table in pinned memory, or NaN if there is no such row.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct FetchRows {
    /// Its rows are padded to multiples of 16 bytes.
    pub table: Const<u8>,
    pub ids: Const<u32>,
    pub out: Mut<u8>,
    pub table_rows: u32,
    pub rows: i32,
    pub row_bytes: i32,
}

unsafe extern "C" {
    pub fn fp8_place_experts(args: &PlaceExperts, queue: &Queue) -> Status;
    pub fn fp8_fetch_experts(args: &FetchExperts, queue: &Queue) -> Status;
    /// Waits for the CPU, and copies its results into their rows. If it fails, those are NaN.
    pub fn fp8_collect_experts(args: &CpuExperts, queue: &Queue) -> Status;
    pub fn fp8_fetch_rows(args: &FetchRows, queue: &Queue) -> Status;
}
