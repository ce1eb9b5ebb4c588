//! The CUDA runtime's errors, and this crate's types as the kernels take them.

use super::abi::{self, ActivationKind, Queue, Status, Type};
use crate::format::element::Element;
use crate::format::{Format, Gate, Recipe, ScaleRounding, ScaleType};
use candle_core::{DType, Error, Result};
use std::ffi::{CStr, c_char};

pub(super) type Launcher<Args> = unsafe extern "C" fn(&Args, &Queue) -> Status;

unsafe extern "C" {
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
                ScaleRounding::Standard | ScaleRounding::Search => abi::Rounding::Standard,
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

impl From<Gate> for abi::Activation {
    fn from(gate: Gate) -> Self {
        let (kind, parameter) = match gate {
            Gate::Silu => (ActivationKind::Silu, 0.),
            Gate::GeluErf => (ActivationKind::GeluErf, 0.),
            Gate::GeluTanh => (ActivationKind::GeluTanh, 0.),
            Gate::Relu => (ActivationKind::Relu, 0.),
            Gate::Relu2 => (ActivationKind::Relu2, 0.),
            Gate::Relu6 => (ActivationKind::Relu6, 0.),
            Gate::Sigmoid => (ActivationKind::Sigmoid, 0.),
            Gate::HardSigmoid => (ActivationKind::HardSigmoid, 0.),
            Gate::HardSwish => (ActivationKind::HardSwish, 0.),
            Gate::Mish => (ActivationKind::Mish, 0.),
            Gate::Elu(alpha) => (ActivationKind::Elu, alpha),
            Gate::LeakyRelu(slope) => (ActivationKind::LeakyRelu, slope),
        };
        Self { kind, parameter }
    }
}
