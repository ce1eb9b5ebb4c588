//! Sampling. `src/format/sampling.rs` explains a draw and its result.

use super::common::Queue;
use super::{Const, Mut, Status};

/// The logits of a row that one block takes.
pub const SAMPLE_CHUNK: usize = 4096;
/// The bins of one pass of the search for a cut.
pub const CUT_BINS: usize = 2048;
/// A pass reads one histogram, fills the next, and clears the third.
pub const CUT_HISTOGRAMS: usize = 3;
pub const MAX_LIKELIEST: usize = 20;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Draw {
    pub key: [u32; 2],
    pub inverse_temperature: f32,
    pub top_k: u32,
    pub top_p: u32,
    pub min_p: f32,
    pub repetition_penalty: f32,
    pub presence_penalty: f32,
    pub context_start: u32,
    pub context_len: u32,
    pub prompt_len: u32,
    pub has_logprobs: u32,
    pub likeliest: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Logprob {
    pub token: u32,
    pub logprob: f32,
}

/// What a block found in its chunk. A candidate is a value above its token, as one number.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct ChunkSummary {
    /// The candidate of the largest score, which is a logit after the penalties.
    pub best_score: u64,
    /// The candidate that won the race of the tokens above the cut.
    pub winner: u64,
    /// The same for those that tie with the cut, of which top-p may keep only some.
    pub tied_winner: u64,
    pub ties: u32,
    pub largest_logit: f32,
    /// The sum of `exp(logit - largest_logit)`.
    pub total: f32,
}

/// The search for the lowest score that top-k or top-p keeps. Scores are ordered integers here.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Cut {
    /// The tokens or the mass still to take, from `high` down. 0 before top-p has its total.
    pub wanted: u64,
    pub low: u32,
    pub high: u32,
    /// The row's largest score. It is not finite if the row has no distribution.
    pub largest: f32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Sample {
    pub logits: Const<f32>,
    /// A `Draw` for each row, and their contexts.
    pub table: Const<u32>,
    /// `[rows, cols]`, written only for rows with a penalty.
    pub scores: Mut<f32>,
    /// `[rows, chunks]`
    pub summaries: Mut<ChunkSummary>,
    /// `[rows, chunks, MAX_LIKELIEST]` candidates.
    pub likeliest: Mut<u64>,
    /// `[rows, CUT_HISTOGRAMS, CUT_BINS]`
    pub histograms: Mut<u64>,
    /// `[rows, CUT_HISTOGRAMS]`
    pub cuts: Mut<Cut>,
    /// `[rows, 1 + MAX_LIKELIEST]`
    pub out: Mut<Logprob>,
    pub table_len: i64,
    pub rows: i32,
    pub cols: i32,
    pub negligible_score: f32,
}

unsafe extern "C" {
    pub fn fp8_sample(args: &Sample, queue: &Queue) -> Status;
}
