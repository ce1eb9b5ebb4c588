//! The layers.

// CONTRACT: these signatures are fixed. Each item moves to a file of its own with its body.
#![allow(unused)]

use crate::checkpoint::{ActivationPolicy, QuantConfig, Shard, Weight};
use crate::format::Routing;
use crate::ops::Overlap;
use crate::tensor::Operand;
use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::{Activation, VarBuilder};

/// A linear layer over FP8, FP4 or unquantized weights.
pub type QuantLinear = LinearLayer<false>;
/// A linear layer that insists on E4M3 weights.
pub type Fp8Linear = LinearLayer<true>;

/// What [`QuantLinear`] and [`Fp8Linear`] are. A stored bias is always loaded.
#[derive(Clone, Debug)]
pub struct LinearLayer<const FP8_ONLY: bool> {}

impl<const FP8_ONLY: bool> LinearLayer<FP8_ONLY> {
    /// Packs `weight` for `device`.
    pub fn new(
        weight: impl Into<Weight>,
        bias: Option<&Tensor>,
        policy: ActivationPolicy,
        device: &Device,
    ) -> Result<Self> {
        todo!()
    }
    /// The outputs of `parts` lie side by side.
    pub fn new_fused(
        parts: &[Weight],
        bias: Option<&Tensor>,
        policy: ActivationPolicy,
        device: &Device,
    ) -> Result<Self> {
        todo!()
    }
    /// Loads the layer at `vb`.
    pub fn load(
        in_dim: usize,
        out_dim: usize,
        quant: &QuantConfig,
        vb: VarBuilder,
    ) -> Result<Self> {
        todo!()
    }
    /// `parts` are the names of layers under `vb`, with their output sizes.
    pub fn load_fused(
        in_dim: usize,
        parts: &[(&str, usize)],
        quant: &QuantConfig,
        vb: VarBuilder,
    ) -> Result<Self> {
        todo!()
    }
    /// A share of the outputs of each part. Sizes are those of the whole. Each part has its own
    /// shard, so that ranks can share key and value heads.
    pub fn load_column_shard(
        in_dim: usize,
        parts: &[(&str, usize, Shard)],
        quant: &QuantConfig,
        vb: VarBuilder,
    ) -> Result<Self> {
        todo!()
    }
    /// The same where the parts are consecutive rows of the one layer at `vb`.
    pub fn load_packed_shard(
        in_dim: usize,
        parts: &[(usize, Shard)],
        quant: &QuantConfig,
        vb: VarBuilder,
    ) -> Result<Self> {
        todo!()
    }
    /// A share of the inputs. The output is a partial sum, and rank 0 holds the bias.
    pub fn load_row_shard(
        in_dim: usize,
        out_dim: usize,
        shard: Shard,
        quant: &QuantConfig,
        vb: VarBuilder,
    ) -> Result<Self> {
        todo!()
    }
    /// `forward` with an output dtype.
    pub fn forward_as(&self, x: &Tensor, dtype: DType) -> Result<Tensor> {
        todo!()
    }
    /// Whether the checkpoint has a bias for this layer, on every rank.
    pub fn has_bias(&self) -> bool {
        todo!()
    }
    /// Bytes that the weights take on the device.
    pub fn weight_bytes(&self) -> usize {
        todo!()
    }
}

impl<const FP8_ONLY: bool> Module for LinearLayer<FP8_ONLY> {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        todo!()
    }
}

/// The three weights of a gated MLP or an expert.
#[derive(Clone, Debug)]
pub struct MlpWeights {}

impl MlpWeights {
    /// `gate` and `up` are `[width, hidden]` and `down` is `[hidden, width]`.
    pub fn new(gate: impl Into<Weight>, up: impl Into<Weight>, down: impl Into<Weight>) -> Self {
        todo!()
    }
}

/// `down(activation(gate x) * up x)`.
#[derive(Clone, Debug)]
pub struct GatedMlp {}

impl GatedMlp {
    /// Packs the weights for `device`.
    pub fn new(
        weights: &MlpWeights,
        activation: Activation,
        policy: ActivationPolicy,
        device: &Device,
    ) -> Result<Self> {
        todo!()
    }
    /// Loads `gate_proj`, `up_proj` and `down_proj` under `vb`.
    pub fn load(
        hidden_size: usize,
        width: usize,
        activation: Activation,
        quant: &QuantConfig,
        vb: VarBuilder,
    ) -> Result<Self> {
        todo!()
    }
    /// A share of the width. The output is a partial sum.
    pub fn load_shard(
        hidden_size: usize,
        width: usize,
        activation: Activation,
        shard: Shard,
        quant: &QuantConfig,
        vb: VarBuilder,
    ) -> Result<Self> {
        todo!()
    }
    /// Bytes that the weights take on the device.
    pub fn weight_bytes(&self) -> usize {
        todo!()
    }
}

impl Module for GatedMlp {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        todo!()
    }
}

/// How ranks share a MoE layer. Either way the output is a partial sum, shared experts included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MoeSplit {
    /// Tensor parallel: a share of every expert's width.
    Width(Shard),
    /// Expert parallel: a share of the experts.
    Experts(Shard),
}

/// The sizes and rules of a MoE layer. The tensor names of Mixtral, Qwen, DeepSeek and Granite,
/// per expert or stacked, are found without being told.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MoeConfig {}

impl MoeConfig {
    /// SiLU experts, no shared expert, no split.
    pub fn new(hidden_size: usize, expert_width: usize, experts: usize, routing: Routing) -> Self {
        todo!()
    }
    /// Sets the experts' activation.
    pub fn with_activation(self, activation: Activation) -> Self {
        todo!()
    }
    /// The total width of `shared_experts`; 0 for none.
    pub fn with_shared_width(self, width: usize) -> Self {
        todo!()
    }
    /// Makes a missing `e_score_correction_bias` an error. A stored one is always used.
    pub fn with_correction_bias(self, required: bool) -> Self {
        todo!()
    }
    /// Sets the share of this rank.
    pub fn with_split(self, split: MoeSplit) -> Self {
        todo!()
    }
}

/// A gate and a routing rule.
#[derive(Clone, Debug)]
pub struct Router {}

impl Router {
    /// `gate` maps a token to one logit for each expert.
    pub fn new(
        gate: QuantLinear,
        routing: Routing,
        correction_bias: Option<&Tensor>,
    ) -> Result<Self> {
        todo!()
    }
    /// Loads the router of the MoE layer at `vb`.
    pub fn load(config: &MoeConfig, quant: &QuantConfig, vb: VarBuilder) -> Result<Self> {
        todo!()
    }
    /// F32 weights and U32 expert ids, both `[.., top_k]`.
    pub fn route(&self, logits: &Tensor) -> Result<(Tensor, Tensor)> {
        todo!()
    }
}

/// Gives F32 logits.
impl Module for Router {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        todo!()
    }
}

/// A sparse MoE layer over FP8, FP4 or unquantized experts.
pub type SparseMoe = SparseMoeLayer<false>;
/// A sparse MoE layer that insists on E4M3 experts.
pub type Fp8SparseMoe = SparseMoeLayer<true>;

/// What [`SparseMoe`] and [`Fp8SparseMoe`] are.
#[derive(Clone, Debug)]
pub struct SparseMoeLayer<const FP8_ONLY: bool> {}

impl<const FP8_ONLY: bool> SparseMoeLayer<FP8_ONLY> {
    /// Packs the experts for the router's device.
    pub fn new(
        router: Router,
        experts: &[MlpWeights],
        activation: Activation,
        policy: ActivationPolicy,
    ) -> Result<Self> {
        todo!()
    }
    /// Loads the router, the experts and the shared experts under `vb`.
    pub fn load(config: &MoeConfig, quant: &QuantConfig, vb: VarBuilder) -> Result<Self> {
        todo!()
    }
    /// Adds the output of `shared` for every token.
    pub fn with_shared_expert(self, shared: GatedMlp) -> Self {
        todo!()
    }
    /// `forward` with the caller's router logits `[.., experts]`.
    pub fn forward_with_logits(&self, x: &Tensor, logits: &Tensor) -> Result<Tensor> {
        todo!()
    }
    /// Bytes that the weights take on the device, the router's and the shared experts' too.
    pub fn weight_bytes(&self) -> usize {
        todo!()
    }
}

impl<const FP8_ONLY: bool> Module for SparseMoeLayer<FP8_ONLY> {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        todo!()
    }
}

/// Runs every expert on every token. Its methods are those of [`SparseMoe`].
#[derive(Clone, Debug)]
pub struct DenseMoe {}

impl DenseMoe {
    /// Packs the experts for the router's device.
    pub fn new(
        router: Router,
        experts: &[MlpWeights],
        activation: Activation,
        policy: ActivationPolicy,
    ) -> Result<Self> {
        todo!()
    }
    /// Loads the router, the experts and the shared experts under `vb`.
    pub fn load(config: &MoeConfig, quant: &QuantConfig, vb: VarBuilder) -> Result<Self> {
        todo!()
    }
    /// `forward` with the caller's router logits `[.., experts]`.
    pub fn forward_with_logits(&self, x: &Tensor, logits: &Tensor) -> Result<Tensor> {
        todo!()
    }
}

impl Module for DenseMoe {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        todo!()
    }
}

/// Experts for tokens that arrive sorted, as `[experts, m, hidden]` with a row count for each.
#[derive(Clone, Debug)]
pub struct MaskedMoe {}

impl MaskedMoe {
    /// Packs the experts for `device`.
    pub fn new(
        experts: &[MlpWeights],
        activation: Activation,
        policy: ActivationPolicy,
        device: &Device,
    ) -> Result<Self> {
        todo!()
    }
    /// Loads the routed experts of the MoE layer at `vb`.
    pub fn load(config: &MoeConfig, quant: &QuantConfig, vb: VarBuilder) -> Result<Self> {
        todo!()
    }
    /// Runs expert `e` on the first `counts[e]` rows of `x`; zeros below them.
    pub fn forward(&self, x: impl Into<Operand>, counts: &Tensor, dtype: DType) -> Result<Tensor> {
        todo!()
    }
    /// `forward` with the means to overlap communication.
    pub fn forward_overlapped(
        &self,
        x: impl Into<Operand>,
        counts: &Tensor,
        dtype: DType,
        overlap: &Overlap,
    ) -> Result<Tensor> {
        todo!()
    }
    /// Bytes that the weights take on the device.
    pub fn weight_bytes(&self) -> usize {
        todo!()
    }
}

/// Sums the ranks' partial results.
#[cfg(feature = "nccl")]
pub fn all_reduce(x: &Tensor, comm: &candle_core::cuda::cudarc::nccl::Comm) -> Result<Tensor> {
    todo!()
}
