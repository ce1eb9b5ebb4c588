//! The launchers of `cuda/*.cu`, and this crate's types in their terms.

use super::abi::{self, GateKind, Queue, Type};
use crate::format::element::Element;
use crate::format::{Format, Gate, Recipe, ScaleRounding, ScaleType};
use candle_core::cuda::cudarc::driver::sys::{CUgraphNode, CUstream};
use candle_core::{DType, Error, Result};
use std::ffi::{CStr, c_char, c_int};

/// A `cudaError_t`; zero is success.
type Status = c_int;

pub(super) type Launcher<Args> = unsafe extern "C" fn(&Args, &Queue) -> Status;

unsafe extern "C" {
    pub(super) fn fp8_amax(args: &abi::Amax, queue: &Queue) -> Status;
    pub(super) fn fp8_quantize(args: &abi::Quantize, queue: &Queue) -> Status;
    pub(super) fn fp8_round_tokens(args: &abi::RoundTokens, queue: &Queue) -> Status;
    pub(super) fn fp8_dequantize(args: &abi::Dequantize, queue: &Queue) -> Status;
    pub(super) fn fp8_swizzle(args: &abi::Swizzle, queue: &Queue) -> Status;
    pub(super) fn fp8_pack(args: &abi::Pack, queue: &Queue) -> Status;
    pub(super) fn fp8_gemm_mma(args: &abi::Gemm, queue: &Queue) -> Status;
    pub(super) fn fp8_gemm_a16(args: &abi::Gemm, queue: &Queue) -> Status;
    pub(super) fn fp8_gemm_a8(args: &abi::Gemm, queue: &Queue) -> Status;
    pub(super) fn fp8_route(args: &abi::Route, queue: &Queue) -> Status;
    pub(super) fn fp8_plan(args: &abi::Plan, queue: &Queue) -> Status;
    pub(super) fn fp8_plan_masked(args: &abi::PlanMasked, queue: &Queue) -> Status;
    pub(super) fn fp8_zero_idle_rows(args: &abi::ZeroIdleRows, queue: &Queue) -> Status;
    pub(super) fn fp8_combine(args: &abi::Combine, queue: &Queue) -> Status;

    pub(super) fn fp8_leave_capture_path(stream: CUstream, detour: &mut abi::Detour) -> Status;
    pub(super) fn fp8_depend_on(stream: CUstream, node: CUgraphNode) -> Status;

    pub(super) safe fn fp8_has_wgmma(answer: &mut c_int) -> Status;
    pub(super) safe fn fp8_cluster_capacity(
        device: c_int,
        size: c_int,
        shared_bytes: c_int,
        clusters: &mut c_int,
    ) -> Status;

    safe fn cudaGetErrorString(status: Status) -> *const c_char;
    safe fn cudaGetLastError() -> Status;
}

pub(super) fn check(what: &str, status: Status) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    // Reported here, so that the next user of the runtime does not find it.
    cudaGetLastError();
    // SAFETY: the runtime returns a static C string for every number.
    let reason = unsafe { CStr::from_ptr(cudaGetErrorString(status)) }.to_string_lossy();
    Err(Error::Cuda(format!("{what} failed: {reason}").into()).bt())
}

impl From<DType> for Type {
    /// For the float dtypes, which are all that the ops let through.
    fn from(dtype: DType) -> Self {
        match dtype {
            DType::BF16 => Self::Bf16,
            DType::F16 => Self::F16,
            _ => Self::F32,
        }
    }
}

impl From<Element> for Type {
    fn from(element: Element) -> Self {
        match element {
            Element::E4M3 => Self::E4M3,
            Element::E2M1 => Self::E2M1,
        }
    }
}

impl From<ScaleType> for Type {
    fn from(scale: ScaleType) -> Self {
        match scale {
            ScaleType::F32 => Self::F32,
            ScaleType::E8M0 => Self::E8M0,
            ScaleType::E4M3 => Self::E4M3,
        }
    }
}

/// To a kernel, `i32::MAX` is the whole axis, and only the formats that mean that may say so.
pub(super) fn block_of(format: Format) -> (i32, i32) {
    let most = i32::MAX as usize - usize::from(matches!(format, Format::Fp8Block { .. }));
    let (rows, cols) = format.block();
    (rows.min(most) as i32, cols.min(most) as i32)
}

impl From<Recipe> for abi::Recipe {
    fn from(recipe: Recipe) -> Self {
        let (block_rows, block_cols) = block_of(recipe.format);
        Self {
            element: recipe.format.element().into(),
            scale_type: recipe.format.scale_type().into(),
            rounding: match recipe.rounding {
                ScaleRounding::Standard => abi::Rounding::Standard,
                ScaleRounding::RoundUp => abi::Rounding::RoundUp,
                ScaleRounding::Floor => abi::Rounding::Floor,
                ScaleRounding::CompressedTensors => abi::Rounding::CompressedTensors,
            },
            amax_bound: recipe.amax_bound.unwrap_or(f32::INFINITY),
            block_rows,
            block_cols,
        }
    }
}

impl From<Gate> for abi::Gate {
    fn from(gate: Gate) -> Self {
        let (kind, parameter) = match gate {
            Gate::Silu => (GateKind::Silu, 0.),
            Gate::GeluErf => (GateKind::GeluErf, 0.),
            Gate::GeluTanh => (GateKind::GeluTanh, 0.),
            Gate::Relu => (GateKind::Relu, 0.),
            Gate::Relu2 => (GateKind::Relu2, 0.),
            Gate::Relu6 => (GateKind::Relu6, 0.),
            Gate::Sigmoid => (GateKind::Sigmoid, 0.),
            Gate::HardSigmoid => (GateKind::HardSigmoid, 0.),
            Gate::HardSwish => (GateKind::HardSwish, 0.),
            Gate::Mish => (GateKind::Mish, 0.),
            Gate::Elu(alpha) => (GateKind::Elu, alpha),
            Gate::LeakyRelu(slope) => (GateKind::LeakyRelu, slope),
        };
        Self { kind, parameter }
    }
}
