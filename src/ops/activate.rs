//! An MLP's activation as an op of its own, for where its result is needed twice.

use super::host::{self, Locked};
use super::with_last;
use crate::cpu;
use crate::format::FusedActivation;
use candle_core::{CpuStorage, CustomOp1, Layout, Result, Shape, Tensor};
#[cfg(feature = "cuda")]
use {crate::cuda, candle_core::CudaStorage};

/// `x` is the output of a layer. A gated activation takes the two halves of each row.
pub(crate) fn activate(x: &Tensor, activation: FusedActivation) -> Result<Tensor> {
    let width = x.dim(candle_core::D::Minus1)? / activation.inputs();
    let (x, shape) = (x.contiguous()?, Shape::from(with_last(x.dims(), width)));
    if shape.elem_count() == 0 {
        return Tensor::zeros(shape, x.dtype(), x.device());
    }
    x.clone().apply_op1(Activate { x, activation, shape })
}

struct Activate {
    x: Tensor,
    activation: FusedActivation,
    shape: Shape,
}

impl CustomOp1 for Activate {
    fn name(&self) -> &'static str {
        "candle-fp8 activation"
    }

    fn cpu_fwd(&self, x: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let out = cpu::activate(&Locked::input(x, layout).matrices()?, self.activation);
        Ok((host::float_storage(out, self.x.dtype()), self.shape.clone()))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(&self, x: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        Ok((cuda::activate(&x.device, &self.x, self.activation)?, self.shape.clone()))
    }
}
