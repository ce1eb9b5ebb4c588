//! One product for each expert, over as many rows as its count says.

use super::check;
use super::host;
use crate::cpu;
use crate::tensor::{Operand, ScaledTensor};
use candle_core::{CpuStorage, CustomOp2, DType, Layout, Result, Shape, Tensor, bail};
#[cfg(feature = "cuda")]
use {crate::cuda, candle_core::CudaStorage};

/// `out[e] = alpha[e] * x[e] * weight[e]^T` for the first `counts[e]` rows, and zeros below them.
/// The operands' global scales apply as everywhere; `alpha` (F32 `[E]`) comes on top of them.
///
/// `x` is `[E, M, K]` and `weight` is `[E, N, K]`. It repacks the weights on every call.
pub fn masked_grouped_matmul(
    x: impl Into<Operand>,
    weight: &ScaledTensor,
    counts: &Tensor,
    alpha: Option<&Tensor>,
    dtype: DType,
) -> Result<Tensor> {
    let (x, device) = (x.into(), weight.device());
    check::float("the output", dtype)?;
    let counts = check::counts(counts, x.dims(), device)?;
    let (experts, rows) = (x.dims()[0], x.dims()[1]);
    let (out_features, in_features) = match *weight.dims() {
        [matrices, n, k] if matrices == experts => (n, k),
        _ => bail!("weight has shape {:?}; expected [{experts}, n, k]", weight.dims()),
    };
    check::weight("each expert's weight", &weight.get(0)?.into())?;
    let alpha = alpha.map(|alpha| check::vector("alpha", alpha, experts, device)).transpose()?;
    let x = check::input("x", &x, in_features, device)?;
    let shape = Shape::from((experts, rows, out_features));
    if rows == 0 {
        return Tensor::zeros(shape, dtype, device);
    }
    let op = MaskedMatmul { x: x.clone(), weight: weight.into(), counts, alpha, shape, dtype };
    x.elements().apply_op2(weight.codes(), op)
}

struct MaskedMatmul {
    x: Operand,
    weight: Operand,
    /// U32 or I32 `[E]`.
    counts: Tensor,
    /// F32 `[E]`.
    alpha: Option<Tensor>,
    shape: Shape,
    dtype: DType,
}

impl CustomOp2 for MaskedMatmul {
    fn name(&self) -> &'static str {
        "candle-fp8 masked matmul"
    }

    fn cpu_fwd(
        &self,
        x: &CpuStorage,
        x_layout: &Layout,
        codes: &CpuStorage,
        codes_layout: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        let counts = host::counts(&self.counts, self.x.dims()[1])?;
        let alpha = host::floats(self.alpha.as_ref())?;
        let out = host::with_input(&self.x, x, x_layout, |x| {
            host::with_input(&self.weight, codes, codes_layout, |weight| {
                cpu::masked_matmul(x, weight, &counts, alpha.as_deref())
            })
        })??;
        Ok((host::float_storage(out, self.dtype), self.shape.clone()))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        first: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        let Self { x, weight, counts, alpha, shape, dtype } = self;
        let out = cuda::masked_matmul(&first.device, x, weight, counts, alpha.as_ref(), *dtype)?;
        Ok((out, shape.clone()))
    }
}
