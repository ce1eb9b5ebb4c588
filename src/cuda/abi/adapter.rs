//! The kernels of LoRA adapters.

use super::common::{Activation, Queue, Type};
use super::{Const, Mut, Status};
use std::ffi::c_void;

/// Ranks are padded with zeros to a multiple of this.
pub const RANK_CHUNK: usize = 32;
/// The outputs that one thread block updates.
pub const UPDATE_WIDTH: usize = 256;

/// `out = base + x down^T up^T`. All arrays are contiguous.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct LowRank {
    /// `[tokens, inputs]`
    pub x: Const<c_void>,
    /// `[ranks, inputs]`
    pub down: Const<c_void>,
    /// `[outputs, ranks]`
    pub up: Const<c_void>,
    /// For every `UPDATE_WIDTH` outputs, the first rank and the end of those where `up` is not zero.
    pub spans: Const<u32>,
    /// `x down^T`: `[tokens, ranks]`, in the type of the factors.
    pub inner: Const<c_void>,
    /// `[tokens, outputs]`, in the type of `out`.
    pub base: Const<c_void>,
    pub out: Mut<c_void>,
    pub x_type: Type,
    pub factor_type: Type,
    pub out_type: Type,
    pub tokens: i32,
    pub ranks: i32,
    pub inputs: i32,
    pub outputs: i32,
}

/// `out [rows, cols]` is the activation of `x`, whose rows are a gate and then up if it is gated.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Activate {
    pub x: Const<c_void>,
    pub out: Mut<c_void>,
    pub activation: Activation,
    pub dtype: Type,
    pub rows: i32,
    pub cols: i32,
}

unsafe extern "C" {
    /// All of it in one launch, for any types, sizes and alignment. It does not use `inner`.
    pub fn fp8_low_rank(args: &LowRank, queue: &Queue) -> Status;
    /// Writes `out` from `inner`. It needs one 16-bit type, and rows that are aligned to 16 bytes.
    pub fn fp8_low_rank_expand(args: &LowRank, queue: &Queue) -> Status;
    pub fn fp8_activate(args: &Activate, queue: &Queue) -> Status;
}
