//! The small kernels of a decoder's step, between its GEMMs.

use super::common::{Queue, Type};
use super::{Const, Mut, Status};
use std::ffi::c_void;

/// The widest norm that another kernel holds in its registers.
pub const FUSED_NORM_COLS: usize = 8192;
/// The warps that share a row of logits.
pub const ARGMAX_CANDIDATES: usize = 512;

/// `out` is the RMS norm of `x`, or of `sum = residual + x_scale * x`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Norm {
    pub x: Const<c_void>,
    /// May be null.
    pub residual: Const<c_void>,
    pub weight: Const<f32>,
    pub sum: Mut<c_void>,
    pub out: Mut<c_void>,
    /// Of `x`. The others are contiguous.
    pub row_stride: i64,
    pub dtype: Type,
    pub rows: i32,
    pub cols: i32,
    pub x_scale: f32,
    pub eps: f32,
}

/// Row i of `out` is row `ids[i]` of `table`, times `scale`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct GatherRows {
    pub table: Const<c_void>,
    pub ids: Const<u32>,
    pub out: Mut<c_void>,
    pub dtype: Type,
    pub rows: i32,
    pub cols: i32,
    pub scale: f32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Argmax {
    pub logits: Const<f32>,
    /// `[rows, ARGMAX_CANDIDATES]`
    pub candidates: Mut<u64>,
    /// The largest id marks a row that holds a NaN.
    pub ids: Mut<u32>,
    pub rows: i32,
    pub cols: i32,
}

/// `x [tokens, heads, cols]` times `weight [heads, rows, cols]` gives `out [tokens, heads, rows]`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct HeadMatmul {
    pub x: Const<c_void>,
    pub weight: Const<c_void>,
    pub out: Mut<c_void>,
    pub token_stride: i64,
    pub head_stride: i64,
    pub dtype: Type,
    pub tokens: i32,
    pub heads: i32,
    pub rows: i32,
    pub cols: i32,
}

/// `ids [rows]` gets the first word of each row of `drawn [count, row_words]`. The last row repeats.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct FeedTokens {
    pub drawn: Const<u32>,
    pub ids: Mut<u32>,
    pub count: i32,
    pub row_words: i32,
    pub rows: i32,
    /// A word that is not below it becomes 0.
    pub vocab_size: u32,
}

unsafe extern "C" {
    pub fn fp8_feed_tokens(args: &FeedTokens, queue: &Queue) -> Status;
    pub fn fp8_rms_norm(args: &Norm, queue: &Queue) -> Status;
    pub fn fp8_gather_rows(args: &GatherRows, queue: &Queue) -> Status;
    pub fn fp8_argmax(args: &Argmax, queue: &Queue) -> Status;
    pub fn fp8_head_matmul(args: &HeadMatmul, queue: &Queue) -> Status;
}
