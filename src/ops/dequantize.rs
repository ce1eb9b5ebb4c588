//! Codes and scales to values.

use super::check;
use super::host;
use crate::cpu;
use crate::tensor::ScaledTensor;
use candle_core::{CpuStorage, CustomOp1, DType, Layout, Result, Shape, Tensor};
#[cfg(feature = "cuda")]
use {crate::cuda, candle_core::CudaStorage};

/// Each value is `code * (scale * global scale)` in F32, rounded once to `dtype`.
pub fn dequantize(x: &ScaledTensor, dtype: DType) -> Result<Tensor> {
    check::supported(x.device())?;
    check::float("the output", dtype)?;
    check::rows("x", x.dims())?;
    if x.codes().elem_count() == 0 {
        return Tensor::zeros(x.dims(), dtype, x.device());
    }
    x.codes().apply_op1(Dequantize { x: x.clone(), dtype })
}

struct Dequantize {
    x: ScaledTensor,
    dtype: DType,
}

impl CustomOp1 for Dequantize {
    fn name(&self) -> &'static str {
        "candle-fp8 dequantize"
    }

    fn cpu_fwd(&self, codes: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let values = host::with_input(&(&self.x).into(), codes, layout, cpu::dequantize)?;
        Ok((host::float_storage(values, self.dtype), self.x.dims().into()))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(&self, x: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        Ok((cuda::dequantize(&x.device, &self.x, self.dtype)?, self.x.dims().into()))
    }
}
