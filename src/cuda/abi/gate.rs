//! The gates on a mixer's output.

use super::common::{Queue, Type};
use super::{Const, Mut, Status};
use std::ffi::c_void;

/// Contiguous rows that lie `stride` elements apart.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Strided {
    pub data: Const<c_void>,
    pub stride: i64,
}

/// An RMS norm of each group of `width` channels, with SiLU of `gate` as a factor.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct GatedNorm {
    /// `[rows, groups, width]`, as `out` is.
    pub x: Const<c_void>,
    pub gate: Strided,
    pub weight: Const<f32>,
    pub out: Mut<c_void>,
    pub dtype: Type,
    pub rows: i32,
    pub groups: i32,
    pub width: i32,
    /// The factor comes before the norm, and each group has weights of its own.
    pub gates_first: i32,
    pub eps: f32,
}

/// `out` is `x` times the sigmoid of `gate`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct SigmoidGate {
    /// `[tokens, heads, width]`, as `out` is.
    pub x: Const<c_void>,
    pub gate: Strided,
    pub gate_head_stride: i64,
    pub out: Mut<c_void>,
    pub dtype: Type,
    pub tokens: i32,
    pub heads: i32,
    pub width: i32,
}

unsafe extern "C" {
    pub fn fp8_gated_norm(args: &GatedNorm, queue: &Queue) -> Status;
    pub fn fp8_sigmoid_gate(args: &SigmoidGate, queue: &Queue) -> Status;
}
