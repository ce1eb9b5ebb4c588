//! Quantizing, products and routing as candle custom ops, on the CPU and on CUDA.
//!
//! Inputs are F32, F16 or BF16, with any leading axes and any strides. No op has a gradient:
//! asking for one is an error.

// CONTRACT: these signatures are fixed. Each item moves to a file of its own with its body.
#![allow(unused)]

use crate::format::{Format, Gate, InputRounding, Recipe, Routing};
use crate::tensor::{Operand, ScaledTensor};
use candle_core::{DType, Device, Result, Tensor};
use std::sync::Arc;

#[doc(hidden)]
pub use crate::variant::with_kernel;

/// The names that [`with_kernel`] takes on `device`.
#[doc(hidden)]
pub fn kernel_variants(device: &Device) -> Result<Vec<&'static str>> {
    todo!()
}

/// Quantizes with scales from the data. `Fp8Tensor`, and NVFP4's global scale, cover all of `x`.
pub fn quantize(x: &Tensor, recipe: impl Into<Recipe>) -> Result<ScaledTensor> {
    todo!()
}

/// Quantizes to `Fp8Tensor` with the given scale, or to `Nvfp4` with the given global scale.
/// `scale` multiplies when decoding, and holds one number or one for each matrix.
pub fn quantize_with_scale(
    x: &Tensor,
    recipe: impl Into<Recipe>,
    scale: &Tensor,
) -> Result<ScaledTensor> {
    todo!()
}

/// Each value is `code * (scale * global scale)` in F32, rounded once to `dtype`.
pub fn dequantize(x: &ScaledTensor, dtype: DType) -> Result<Tensor> {
    todo!()
}

/// `x [.., K]` times `weight [N, K]` transposed, plus `bias [N]`. A plain `x` is not rounded.
/// It repacks the weight on every call; a layer does that once.
pub fn scaled_matmul(
    x: impl Into<Operand>,
    weight: &ScaledTensor,
    bias: Option<&Tensor>,
    dtype: DType,
) -> Result<Tensor> {
    todo!()
}

/// F32 weights and U32 expert ids, both `[.., top_k]`, best first.
pub fn route(
    logits: &Tensor,
    routing: &Routing,
    bias: Option<&Tensor>,
) -> Result<(Tensor, Tensor)> {
    todo!()
}

/// Plain rows of 8-bit scales `[.., R, C]` to the padded 128 x 4 layout.
pub fn swizzle_scales(scales: &Tensor) -> Result<Tensor> {
    todo!()
}

/// Swizzled scales, in any shape of the right size, to plain rows of shape `dims`.
pub fn unswizzle_scales(scales: &Tensor, dims: &[usize]) -> Result<Tensor> {
    todo!()
}

/// Joins `Fp8Tensor` parts along their rows under the largest of their scales.
pub fn requantize_to_max_scale(parts: &[ScaledTensor]) -> Result<ScaledTensor> {
    todo!()
}

/// E4M3FNUZ bytes (U8) and the F32 scales that go with them.
pub fn to_fnuz(x: &ScaledTensor) -> Result<(Tensor, Tensor)> {
    todo!()
}

/// The inverse of [`to_fnuz`]. FNUZ's ±240 has no E4M3FN code under the halved scale: an error.
pub fn from_fnuz(format: Format, bytes: &Tensor, scales: &Tensor) -> Result<ScaledTensor> {
    todo!()
}

/// Quantizes the first `counts[e]` rows of each matrix of `x [E, M, K]`; the other rows are not
/// read, and their codes and scales are zero. `counts` is U32 or I32 `[E]`, clamped to `0..=M`.
/// Blocks are one row high. `Fp8Tensor` and `Nvfp4` need `scale`; the others take none.
pub fn masked_quantize(
    x: &Tensor,
    counts: &Tensor,
    recipe: impl Into<Recipe>,
    scale: Option<&Tensor>,
) -> Result<ScaledTensor> {
    todo!()
}

/// [`masked_quantize`] of `silu(x[.., :K]) * x[.., K:]`, computed in F32 and rounded to `x`'s dtype.
pub fn masked_silu_mul_quantize(
    x: &Tensor,
    counts: &Tensor,
    recipe: impl Into<Recipe>,
    scale: Option<&Tensor>,
) -> Result<ScaledTensor> {
    todo!()
}

/// `out[e] = alpha[e] * x[e] * weight[e]^T` for the first `counts[e]` rows, and zeros below them.
/// The operands' global scales apply as everywhere; `alpha` (F32 `[E]`) comes on top of them.
pub fn masked_grouped_matmul(
    x: impl Into<Operand>,
    weight: &ScaledTensor,
    counts: &Tensor,
    alpha: Option<&Tensor>,
    dtype: DType,
) -> Result<Tensor> {
    todo!()
}

/// Lets communication overlap the second product of a masked MoE.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Overlap {
    /// The most SMs that the second product uses. The CPU ignores it.
    pub sm_limit: Option<usize>,
    /// Contiguous U32 `[E]`. Entry `e` goes up by one, in place, once all of expert `e`'s output
    /// is written.
    pub completed: Option<Tensor>,
    /// Recorded on the device's stream just before the second product.
    #[cfg(feature = "cuda")]
    pub start_event: Option<Arc<candle_core::cuda::cudarc::driver::CudaEvent>>,
}

/// Weights packed for one device's kernels, with the rounding of their input. Clones share them.
#[derive(Clone, Debug)]
pub(crate) struct Projection {}

impl Projection {
    /// Whether two weights can share a projection: plain ones of one dtype, `Fp8Tensor` and
    /// `Fp8Channel` in any mix, and otherwise equal formats. Each keeps its own scales.
    pub(crate) fn can_join(a: &Operand, b: &Operand) -> bool {
        todo!()
    }

    /// `parts` are `[N_i, K]`, on any device, and their outputs lie side by side. `bias` is
    /// `[sum of N_i]`. A NaN code or scale makes the outputs of its row NaN.
    pub(crate) fn new(
        parts: &[Operand],
        bias: Option<&Tensor>,
        input: InputRounding,
        device: &Device,
    ) -> Result<Self> {
        todo!()
    }

    /// `[.., K]` to `[.., N]` in `dtype`.
    pub(crate) fn forward(&self, x: &Tensor, dtype: DType) -> Result<Tensor> {
        todo!()
    }

    /// Bytes that the packed weights take.
    pub(crate) fn weight_bytes(&self) -> usize {
        todo!()
    }
}

/// One expert: `down(gate(gate x) * up x)`. `gate` and `up` are `[I, H]` and `down` is `[H, I]`.
#[derive(Clone, Debug)]
pub(crate) struct ExpertWeights {
    pub gate: Operand,
    pub up: Operand,
    pub down: Operand,
}

/// The experts of one layer, packed for one device. Clones share them.
#[derive(Clone, Debug)]
pub(crate) struct Experts {}

impl Experts {
    /// All gates and ups must satisfy [`Projection::can_join`], and so must all downs.
    pub(crate) fn new(
        experts: &[ExpertWeights],
        gate: Gate,
        gate_up_input: InputRounding,
        down_input: InputRounding,
        device: &Device,
    ) -> Result<Self> {
        todo!()
    }

    /// Routes `x [.., H]` by `logits [.., all experts]` and sums the weighted outputs, in `x`'s
    /// dtype. These are experts `first..` of the router's; the others add nothing.
    pub(crate) fn forward(
        &self,
        x: &Tensor,
        logits: &Tensor,
        routing: &Routing,
        bias: Option<&Tensor>,
        first: usize,
    ) -> Result<Tensor> {
        todo!()
    }

    /// Runs expert `e` on the first `counts[e]` rows of `x [E, M, H]`; zeros below them.
    /// An `x` that is already quantized is not rounded again.
    pub(crate) fn forward_masked(
        &self,
        x: &Operand,
        counts: &Tensor,
        dtype: DType,
        overlap: &Overlap,
    ) -> Result<Tensor> {
        todo!()
    }

    /// Bytes that the packed weights take.
    pub(crate) fn weight_bytes(&self) -> usize {
        todo!()
    }
}
