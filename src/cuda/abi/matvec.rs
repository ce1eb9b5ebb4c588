//! The products of one token. A strip is 16 rows of one weight matrix.

use super::common::{Queue, Type};
use super::gemm::Output;
use super::moe::{Route, SharedGate};
use super::step::Norm;
use super::weights::Weights;
use super::{Const, Mut, Status};
use std::ffi::c_void;

pub const STRIP_ROWS: usize = 16;
/// The most strips of one block: each lane of a warp describes one.
pub const MATVEC_STRIPS: usize = 32;
/// The shared memory of a block, besides its tokens and its ring.
pub const MATVEC_FIXED_BYTES: usize = 3584;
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
    pub row_bytes: i32,
    /// The strips of one matrix that a block takes, or in `fp8_experts_up` of all matrices.
    pub strips: i32,
    /// The shared memory of one of two blocks on an SM, or 0 if two kernels never share one.
    pub half_sm_bytes: i32,
    /// Otherwise the GPU finds an SM for each block unaided.
    pub fills_the_chip: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct DenseMatvec {
    pub matvec: Matvec,
    /// Unless its `x` is null, the kernel computes this BF16 norm first, whose `out` is the tokens.
    pub norm: Norm,
    /// Launches the kind of block that has no prologue, as `matvec/block.cuh` describes.
    pub is_plain: i32,
}

/// A token's experts that are held here, in the order of its choices, and then the shared ones.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Slots {
    pub experts: [u32; 32],
    pub weights: [f32; 32],
    pub count: i32,
}

/// One of the two products of a MoE layer. Between them, each token has `top_k + shared_experts`
/// rows, of which the first are those of its experts that are held here.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct ExpertMatvec {
    pub matvec: Matvec,
    /// Its `weights` and `ids` are read if it has no logits, and never written.
    pub route: Route,
    /// From the first product to the second.
    pub slots: Mut<Slots>,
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
