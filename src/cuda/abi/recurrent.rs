//! The short convolution and the scans. A pool has a row for each state.

use super::common::{Queue, Type};
use super::gate::{GatedNorm, Strided};
use super::{Const, Mut, Status};
use std::ffi::c_void;

/// Of a chunk of a scan on the tensor cores.
pub const CHUNK_TOKENS: usize = 64;
/// What is worked out for one head of a chunk before its state is known.
pub const CHUNK_BYTES: usize = 11024;
/// The most channels of keys, and of values in a block, that the fast kernels take.
pub const SCAN_WIDTH: usize = 128;
/// Of a convolution within a scan's kernel.
pub const FUSED_TAPS: usize = 4;

/// Consecutive sequences of a pass.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Spans {
    /// Each one's first row, and then the end of the last.
    pub starts: Const<i32>,
    /// The state that each starts from.
    pub before: Const<i32>,
    /// For each row of the pass, the state to save after it, or 0. A sequence of over 8 tokens saves
    /// only its last.
    pub saves: Const<i32>,
    pub count: i32,
    /// Of these sequences together.
    pub rows: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Conv {
    pub spans: Spans,
    pub x: Strided,
    /// `[taps, channels]`, the oldest tap first.
    pub weight: Const<f32>,
    pub bias: Const<f32>,
    /// A state is the last `taps - 1` inputs, the oldest first.
    pub pool: Mut<f32>,
    /// `[rows, channels]`
    pub out: Mut<c_void>,
    pub channels: i64,
    pub dtype: Type,
    /// 4 or 8.
    pub taps: i32,
    /// `fp8_short_conv` leaves out the sequences of up to so many tokens.
    pub most_skipped: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Scan {
    /// The sequences, and their queries, keys and values. With a weight, `fp8_scan_tokens`
    /// convolves them, and no sequence may save to the state that it starts from.
    pub input: Conv,
    /// With a weight, `fp8_scan_tokens` normalizes each head, which must fit one of its blocks.
    pub norm: GatedNorm,
    /// `[rows, value_heads]`, before softplus.
    pub steps: Strided,
    /// The same before the sigmoid. Null for Mamba-2.
    pub betas: Strided,
    /// For each value head: the rate of decay, the bias of the step, and the factor of the skip.
    pub constants: Const<f32>,
    /// A state is `[value_heads, key_width, value_width]`.
    pub pool: Mut<f32>,
    /// `[rows, value_heads, value_width]`
    pub out: Mut<c_void>,
    /// `[rows / CHUNK_TOKENS + count, value_heads, CHUNK_BYTES]`, by the sizes of `input.spans`.
    pub chunks: Mut<c_void>,
    pub key_heads: i32,
    pub value_heads: i32,
    pub key_width: i32,
    pub value_width: i32,
    /// Where the queries, keys and values begin in a row.
    pub q_col: i32,
    pub k_col: i32,
    pub v_col: i32,
    pub least_step: f32,
    pub most_step: f32,
    pub l2_norm_eps: f32,
    /// `fp8_scan_tokens` takes the sequences of up to so many tokens, and `fp8_scan_chunks` the rest.
    pub most_serial_tokens: i32,
    /// Runs of four channels are aligned, and keys have at most `SCAN_WIDTH`.
    pub is_vectorized: i32,
}

unsafe extern "C" {
    pub fn fp8_short_conv(args: &Conv, queue: &Queue) -> Status;
    pub fn fp8_scan_tokens(args: &Scan, queue: &Queue) -> Status;
    pub fn fp8_scan_chunks(args: &Scan, queue: &Queue) -> Status;
}
