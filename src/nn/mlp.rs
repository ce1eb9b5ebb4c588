//! The MLP of dense layers and shared experts.

use super::{QuantLinear, pack};
use crate::checkpoint::{MlpLayout, QuantConfig, Reader, WeightShape};
use crate::error::about;
use crate::format::{FusedActivation, MlpActivation};
use crate::ops::{self, Projection};
use crate::shard::Shard;
use crate::weight::{ActivationPolicy, MlpWeights, Weight};
use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::VarBuilder;
use std::sync::Arc;

/// `down(activation(gate x) * up x)`, over FP8, FP4 or unquantized weights.
/// From [`MlpWeights::ungated`] it is `down(activation(up x))`.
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
    packed: Packed,
    name: Arc<str>,
    span: tracing::Span,
}

#[derive(Clone, Debug)]
enum Packed {
    /// One expert, on the grouped products of a MoE layer.
    Fused(ops::Mlp),
    /// Gate and up differ in format or in the rounding of their input, and so take a product each.
    Separate { gate_up: QuantLinear, activation: FusedActivation, down: Box<Projection> },
    /// Adapters change what goes into the activation, and read what comes out of it.
    Adaptable { layers: Box<[QuantLinear; 2]>, activation: FusedActivation },
}

impl GatedMlp {
    /// Packs the weights for `device`.
    pub fn new(
        weights: &MlpWeights,
        activation: impl Into<MlpActivation>,
        policy: ActivationPolicy,
        device: &Device,
    ) -> Result<Self> {
        let activation = activation.into();
        let packed =
            match pack::grouped(std::slice::from_ref(weights), activation, policy, device, None)? {
                Ok(mlp) => Packed::Fused(mlp),
                Err(_) => {
                    let gate_up: Vec<Weight> = weights.gate_and_up().cloned().collect();
                    let gate_up = QuantLinear::new_fused(&gate_up, None, policy, device)?;
                    let activation = FusedActivation::new(activation, weights.gate.is_some())?;
                    let down = std::slice::from_ref(&weights.down);
                    if weights.takes_adapters() {
                        let down = QuantLinear::new_fused(down, None, policy, device)?;
                        Packed::Adaptable { layers: [gate_up, down].into(), activation }
                    } else {
                        let down = pack::projections(down, policy, device)?.remove(0).into();
                        Packed::Separate { gate_up, activation, down }
                    }
                }
            };
        Ok(Self { packed, name: weights.up.name.clone(), span: tracing::trace_span!("mlp") })
    }

    /// Loads `gate_proj`, `up_proj` and `down_proj` under `vb`; or `w1`, `w3` and `w2`; or
    /// `gate_up_proj` and `down_proj`.
    pub fn load(
        hidden_size: usize,
        width: usize,
        activation: impl Into<MlpActivation>,
        quant: &QuantConfig,
        vb: VarBuilder,
    ) -> Result<Self> {
        Self::load_shard(hidden_size, width, activation, Shard::WHOLE, quant, vb)
    }

    /// Loads a share of the width. The output is a partial sum.
    pub fn load_shard(
        hidden_size: usize,
        width: usize,
        activation: impl Into<MlpActivation>,
        shard: Shard,
        quant: &QuantConfig,
        vb: VarBuilder,
    ) -> Result<Self> {
        let layout = MlpLayout::gated(width, hidden_size);
        let weights = Reader::new(quant, &vb).read_whole_mlp(layout, shard)?;
        Self::new(&weights, activation, quant.policy, vb.device())
    }

    /// [`Self::load_shard`] for an MLP with no gate, such as Nemotron's `up_proj` and `down_proj`.
    pub fn load_ungated(
        hidden_size: usize,
        width: usize,
        activation: impl Into<MlpActivation>,
        shard: Shard,
        quant: &QuantConfig,
        vb: VarBuilder,
    ) -> Result<Self> {
        let layout = MlpLayout { is_gated: false, ..MlpLayout::gated(width, hidden_size) };
        let weights = Reader::new(quant, &vb).read_whole_mlp(layout, shard)?;
        Self::new(&weights, activation, quant.policy, vb.device())
    }

    /// [`Self::load_shard`] with other `names` for gate, up and down, such as T5's
    /// `["wi_0", "wi_1", "wo"]`. Where the first two are the same, that tensor holds the gate and
    /// then up. Other modules under `vb` are left to the caller.
    pub fn load_named(
        hidden_size: usize,
        width: usize,
        activation: impl Into<MlpActivation>,
        names: [&str; 3],
        shard: Shard,
        quant: &QuantConfig,
        vb: VarBuilder,
    ) -> Result<Self> {
        let shape = WeightShape::matrix(width, hidden_size);
        let weights = Reader::new(quant, &vb).read_named_mlp(names, shape, shard)?;
        Self::new(&weights, activation, quant.policy, vb.device())
    }

    pub(super) fn forward_as(&self, x: &Tensor, dtype: DType) -> Result<Tensor> {
        let _entered = self.span.enter();
        let named = |error| about(&self.name, error);
        match &self.packed {
            Packed::Fused(mlp) => mlp.forward_dense(x, dtype).map_err(named),
            Packed::Separate { gate_up, activation, down } => down
                .forward_activated(&gate_up.forward_as(x, DType::F32)?, *activation, dtype)
                .map_err(named),
            Packed::Adaptable { layers, activation } => {
                // The product of gate and up may pass the range of F16.
                let inner = if x.dtype() == DType::BF16 { DType::BF16 } else { DType::F32 };
                let gate_up = layers[0].forward_as(x, inner)?;
                layers[1].forward_as(&ops::activate(&gate_up, *activation)?, dtype)
            }
        }
    }

    /// Bytes that the weights take on the device.
    pub fn weight_bytes(&self) -> usize {
        match &self.packed {
            Packed::Fused(mlp) => mlp.weight_bytes(),
            Packed::Separate { gate_up, down, .. } => gate_up.weight_bytes() + down.weight_bytes(),
            Packed::Adaptable { layers, .. } => layers.iter().map(QuantLinear::weight_bytes).sum(),
        }
    }
}

impl Module for GatedMlp {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.forward_as(x, x.dtype())
    }
}
