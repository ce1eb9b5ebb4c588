//! The CUDA runtime's errors, and this crate's types as the kernels take them.

use super::abi::{self, Queue, Status, Type};
use crate::format::element::Element;
use crate::format::{Format, Function, FusedActivation, Recipe, ScaleRounding, ScaleType};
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

impl From<FusedActivation> for abi::Activation {
    fn from(FusedActivation { function, gated, limit, up_offset }: FusedActivation) -> Self {
        let (function, parameter) = match function {
            Function::Swish(alpha) => (abi::Function::Swish, alpha),
            Function::GeluErf => (abi::Function::GeluErf, 0.),
            Function::GeluTanh => (abi::Function::GeluTanh, 0.),
            Function::Relu => (abi::Function::Relu, 0.),
            Function::Relu2 => (abi::Function::Relu2, 0.),
            Function::Relu6 => (abi::Function::Relu6, 0.),
            Function::Sigmoid => (abi::Function::Sigmoid, 0.),
            Function::HardSigmoid => (abi::Function::HardSigmoid, 0.),
            Function::HardSwish => (abi::Function::HardSwish, 0.),
            Function::Mish => (abi::Function::Mish, 0.),
            Function::Elu(alpha) => (abi::Function::Elu, alpha),
            Function::LeakyRelu(slope) => (abi::Function::LeakyRelu, slope),
        };
        Self { function, parameter, gated: gated.into(), limit, up_offset }
    }
}

impl abi::Activation {
    pub(super) fn is_none(&self) -> bool {
        self.function == abi::Function::None
    }

    /// Whether a GEMM's epilogue can apply it. The rest would grow every GEMM for no known model.
    pub(super) fn is_fused(&self) -> bool {
        use abi::Function::*;
        match self.function {
            None | Swish | GeluErf | GeluTanh | Relu | Relu2 => true,
            Relu6 | Sigmoid | HardSigmoid | HardSwish | Mish | Elu | LeakyRelu => false,
        }
    }
}
