//! The gated MLP of dense layers and shared experts.

use super::QuantLinear;
use crate::checkpoint::{QuantConfig, Reader, WeightShape};
use crate::format::Gate;
use crate::shard::Shard;
use crate::weight::{ActivationPolicy, MlpWeights, Weight};
use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::{Activation, VarBuilder};

/// `down(activation(gate x) * up x)`, over FP8, FP4 or unquantized weights.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use candle_fp8::{ActivationPolicy, Format, GatedMlp, MlpWeights, ops};
/// use candle_nn::Activation;
///
/// let device = Device::Cpu;
/// let weight = |rows, cols| ops::quantize(&Tensor::randn(0f32, 0.1, (rows, cols), &device)?, Format::Nvfp4);
/// let weights = MlpWeights::new(weight(64, 32)?, weight(64, 32)?, weight(32, 64)?);
/// let mlp = GatedMlp::new(&weights, Activation::Silu, ActivationPolicy::Auto, &device)?;
/// assert_eq!(Tensor::ones((3, 32), DType::F32, &device)?.apply(&mlp)?.dims(), [3, 32]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct GatedMlp {
    // Gate and up stay apart: halves of one output would be strided, which candle's CUDA kernels
    // pay for with an upload on every call.
    gate: QuantLinear,
    up: QuantLinear,
    pub(super) down: QuantLinear,
    activation: Activation,
    span: tracing::Span,
}

impl GatedMlp {
    /// Packs the weights for `device`.
    pub fn new(
        weights: &MlpWeights,
        activation: Activation,
        policy: ActivationPolicy,
        device: &Device,
    ) -> Result<Self> {
        weights.checked_dims()?;
        Gate::new(activation)?;
        let linear = |weight: &Weight| QuantLinear::new(weight.clone(), None, policy, device);
        let (gate, up, down) =
            (linear(&weights.gate)?, linear(&weights.up)?, linear(&weights.down)?);
        Ok(Self { gate, up, down, activation, span: tracing::trace_span!("mlp") })
    }

    /// Loads `gate_proj`, `up_proj` and `down_proj` under `vb`; or `w1`, `w3` and `w2`; or
    /// `gate_up_proj` and `down_proj`.
    pub fn load(
        hidden_size: usize,
        width: usize,
        activation: Activation,
        quant: &QuantConfig,
        vb: VarBuilder,
    ) -> Result<Self> {
        Self::load_shard(hidden_size, width, activation, Shard::WHOLE, quant, vb)
    }

    /// Loads a share of the width. The output is a partial sum.
    pub fn load_shard(
        hidden_size: usize,
        width: usize,
        activation: Activation,
        shard: Shard,
        quant: &QuantConfig,
        vb: VarBuilder,
    ) -> Result<Self> {
        let weights = Reader::new(quant, &vb)
            .read_whole_mlp(WeightShape::matrix(width, hidden_size), shard)?;
        Self::new(&weights, activation, quant.policy, vb.device())
    }

    pub(super) fn forward_as(&self, x: &Tensor, dtype: DType) -> Result<Tensor> {
        let _entered = self.span.enter();
        let gate = self.gate.forward_as(x, DType::F32)?;
        // candle's CUDA kernels cannot be launched on no elements.
        if gate.elem_count() == 0 {
            return self.down.forward_as(&gate, dtype);
        }
        let inner = (gate.apply(&self.activation)? * self.up.forward_as(x, DType::F32)?)?;
        self.down.forward_as(&inner.to_dtype(x.dtype())?, dtype)
    }

    /// Bytes that the weights take on the device.
    pub fn weight_bytes(&self) -> usize {
        [&self.gate, &self.up, &self.down].map(QuantLinear::weight_bytes).iter().sum()
    }
}

impl Module for GatedMlp {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.forward_as(x, x.dtype())
    }
}
