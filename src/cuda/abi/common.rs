//! What the arguments of several kernels have in common.

use super::{Const, Status};
use candle_core::cuda::cudarc::driver::sys::CUstream;
use std::ffi::c_void;

#[repr(i32)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Type {
    #[default]
    F32,
    F16,
    Bf16,
    E4M3,
    E2M1,
    E8M0,
}

/// What a chip allows a launch, as far as chips differ.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct ChipLimits {
    /// Of one block.
    pub shared_bytes: u32,
    /// The most blocks in a cluster: 1 on a chip without clusters.
    pub cluster_blocks: u32,
    pub has_pdl: i32,
}

/// Where a kernel is launched.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Queue {
    pub stream: CUstream,
    pub device: i32,
    /// Programmatic dependent launch (PDL): start before the previous kernel has ended.
    pub dependent: i32,
    pub limits: ChipLimits,
    /// A launch is only checked against `limits`, which needs no device.
    pub checks_only: i32,
}

/// A stack of row-major matrices as candle holds it, quantized or not.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Source {
    pub data: Const<c_void>,
    /// Null for plain values.
    pub scales: Const<c_void>,
    /// Null except in NVFP4.
    pub global: Const<f32>,
    /// Of one matrix.
    pub rows: i64,
    pub cols: i32,
    pub dtype: Type,
    pub scale_type: Type,
    pub block_rows: i32,
    pub block_cols: i32,
    /// One number in `scales` serves every matrix.
    pub shared_scale: i32,
    /// One number in `global` serves every matrix.
    pub shared_global: i32,
}

#[repr(i32)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Function {
    /// No activation: the other fields of `Activation` are zero.
    #[default]
    None,
    Swish,
    GeluErf,
    GeluTanh,
    Relu,
    Relu2,
    Relu6,
    Sigmoid,
    HardSigmoid,
    HardSwish,
    Mish,
    Elu,
    LeakyRelu,
}

/// `FusedActivation`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Activation {
    pub function: Function,
    /// The number in `Swish`, `Elu` and `LeakyRelu`.
    pub parameter: f32,
    /// Each result takes a gate and an up value.
    pub gated: i32,
    /// Infinity if there is none.
    pub limit: f32,
    pub up_offset: f32,
}

/// `ScaleRounding`.
#[repr(i32)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Rounding {
    #[default]
    Standard,
    RoundUp,
    Floor,
    CompressedTensors,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Recipe {
    pub element: Type,
    pub scale_type: Type,
    pub rounding: Rounding,
    /// Infinity if there is none.
    pub amax_bound: f32,
    pub block_rows: i32,
    pub block_cols: i32,
}

/// The valid rows of each matrix in the masked layout.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub values: Const<u32>,
    pub is_signed: i32,
    /// The rows of one matrix.
    pub limit: i32,
}

/// The rows that a row-wise kernel visits, and the group (expert) of each.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Rows {
    pub count: i64,
    /// Without `groups`, runs of this many rows form a group.
    pub per_group: i64,
    /// Null: row i is row i of the source.
    pub source_row: Const<i32>,
    /// A negative entry marks a row that is not in use.
    pub groups: Const<i32>,
    /// If given, only the first rows of each run are in use.
    pub counts: Counts,
}

/// The input of a row-wise kernel: rows of a source, gathered and activated.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct InputRows {
    /// With a gated activation, its rows are twice as wide as the result.
    pub source: Source,
    pub rows: Rows,
    /// What each row is multiplied by, or null.
    pub row_weights: Const<f32>,
    pub activation: Activation,
    /// Gate and up alternate; otherwise they are the two halves of a row.
    pub interleaved: i32,
}

unsafe extern "C" {
    /// The compute capability that the device's code was compiled for, such as 89.
    pub fn fp8_compiled_for(capability: &mut i32, has_wgmma: &mut i32) -> Status;
    pub fn fp8_cluster_capacity(
        device: i32,
        size: i32,
        shared_bytes: i32,
        clusters: &mut i32,
    ) -> Status;
}
