//! The products of one or two tokens. A strip is 16 rows of one weight matrix.

use super::common::{Queue, Type};
use super::gemm::Output;
use super::moe::{Route, SharedGate};
use super::step::Norm;
use super::weights::Weights;
use super::{Const, Status};
use std::ffi::c_void;

pub const STRIP_ROWS: usize = 16;
pub const MATVEC_WARPS: usize = 8;
pub const MATVEC_TOKENS: usize = 2;
/// The most strips of one block: each lane of a warp describes one.
pub const MATVEC_STRIPS: usize = 32;
/// The shared memory of a block, besides its tokens and its ring.
pub const MATVEC_FIXED_BYTES: usize = 7 * 1024;
/// The widest norm that a block holds in registers.
pub const MATVEC_NORM_COLS: usize = 8192;
/// The most experts that a block routes among.
pub const MATVEC_EXPERTS: usize = 512;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Matvec {
    pub weights: Weights,
    /// BF16 rows, aligned to 16 bytes.
    pub x: Const<u8>,
    /// Of its optional parts, only the bias and the activation count.
    pub out: Output,
    pub tokens: i32,
    pub row_bytes: i32,
    /// The strips of one matrix that a block takes, or in `fp8_experts_up` of all matrices.
    pub strips: i32,
    pub shared_bytes: i32,
    /// The next kernel may start when a warp has so many K tiles left to load.
    pub pdl_lead: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct DenseMatvec {
    pub matvec: Matvec,
    /// Unless its `x` is null, the kernel computes this BF16 norm first, whose `out` is the tokens.
    pub norm: Norm,
}

/// One of the two products of a MoE layer. Between them, each token has `top_k + shared_experts`
/// rows, of which the first are those of its experts that are held here.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct ExpertMatvec {
    pub matvec: Matvec,
    /// Its `weights` and `ids` are read if it has no logits, and never written.
    pub route: Route,
    /// These two and the next three are as in `Combine` and `Plan`.
    pub shared_output: Const<c_void>,
    pub shared_gate: SharedGate,
    pub first_expert: i32,
    pub experts: i32,
    pub shared_experts: i32,
    /// Of `shared_output`.
    pub shared_type: Type,
    /// The routing weights multiply the first product, and not the second.
    pub weight_on_input: i32,
}

unsafe extern "C" {
    pub fn fp8_matvec(args: &DenseMatvec, queue: &Queue) -> Status;
    /// Routes, and multiplies by gate and up.
    pub fn fp8_experts_up(args: &ExpertMatvec, queue: &Queue) -> Status;
    /// Multiplies by down, and adds up each token's experts. It must follow `fp8_experts_up`.
    pub fn fp8_experts_down(args: &ExpertMatvec, queue: &Queue) -> Status;
}
