//! The MoE layer that runs each token through its own experts only.

use super::experts::Mode;
use super::moe_block::{Choice, MoeBlock};
use super::{Experts, GatedMlp, MoeConfig, Router, pack};
use crate::checkpoint::QuantConfig;
use crate::format::MlpActivation;
use crate::weight::{ActivationPolicy, MlpWeights};
use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;

/// A sparse MoE layer over FP8, FP4 or unquantized experts.
pub type SparseMoe = SparseMoeLayer<false>;
/// A sparse MoE layer that insists on E4M3 routed experts, with any layout of scales.
pub type Fp8SparseMoe = SparseMoeLayer<true>;

/// What [`SparseMoe`] and [`Fp8SparseMoe`] are: `[.., hidden]` in and out, in F32, F16 or BF16.
///
/// Experts that cannot share a grouped product run as in [`DenseMoe`](crate::DenseMoe), with a
/// warning. Clones share the weights.
///
/// ```no_run
/// # fn run(dir: &str, x: candle_core::Tensor) -> candle_core::Result<()> {
/// use candle_core::{DType, Device};
/// use candle_fp8::{Checkpoint, Fp8SparseMoe, MoeConfig, QuantConfig, Routing};
/// use candle_nn::VarBuilder;
///
/// let (quant, files) = (QuantConfig::from_dir(dir)?, Checkpoint::files(dir)?);
/// let vb = unsafe { VarBuilder::from_mmaped_safetensors(&files, DType::BF16, &Device::Cpu)? };
/// let config = MoeConfig::new(4096, 14336, 8, Routing::top_k(2).with_renormalize(true));
/// let moe = Fp8SparseMoe::load(&config, &quant, vb.pp("model.layers.0.block_sparse_moe"))?;
/// let y = x.apply(&moe)?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct SparseMoeLayer<const FP8_ONLY: bool>(MoeBlock);

impl<const FP8_ONLY: bool> SparseMoeLayer<FP8_ONLY> {
    /// Packs the experts for the router's device.
    pub fn new(
        router: Router,
        experts: &[MlpWeights],
        activation: impl Into<MlpActivation>,
        policy: ActivationPolicy,
    ) -> Result<Self> {
        Self::check_format(experts)?;
        MoeBlock::new(router, experts, activation.into(), policy, Mode::Sparse).map(Self)
    }

    /// Loads the router, the experts and the shared experts under `vb`.
    pub fn load(config: &MoeConfig, quant: &QuantConfig, vb: VarBuilder) -> Result<Self> {
        MoeBlock::load(config, quant, &vb, Mode::Sparse, Self::check_format).map(Self)
    }

    fn check_format(experts: &[MlpWeights]) -> Result<()> {
        if !FP8_ONLY {
            return Ok(());
        }
        pack::require_e4m3(experts.iter().flat_map(MlpWeights::all), "SparseMoe")
    }

    /// Adds the output of `shared` for every token.
    pub fn with_shared_expert(mut self, shared: GatedMlp) -> Self {
        self.0.shared.push(shared);
        self
    }

    /// `forward` with the caller's router logits `[.., experts]`.
    pub fn forward_with_logits(&self, x: &Tensor, logits: &Tensor) -> Result<Tensor> {
        self.0.forward(x, Choice::Logits(logits))
    }

    /// `forward` with the caller's choice of experts: [`Experts::forward`] plus the shared experts.
    pub fn forward_with_routes(
        &self,
        x: &Tensor,
        ids: &Tensor,
        weights: &Tensor,
    ) -> Result<Tensor> {
        self.0.forward(x, Choice::Given { ids, weights })
    }

    /// The layer's router.
    pub fn router(&self) -> &Router {
        &self.0.router
    }

    /// The routed experts, which also tell the layer's sizes and format.
    pub fn experts(&self) -> &Experts {
        &self.0.experts
    }

    /// Bytes that the weights take, the router's and the shared experts' too. Offloaded experts
    /// count with their host memory.
    pub fn weight_bytes(&self) -> usize {
        self.0.weight_bytes()
    }

    /// [`Self::weight_bytes`] without the experts that a token does not go to.
    pub fn weight_bytes_per_token(&self) -> usize {
        self.weight_bytes() - self.0.experts.unused_bytes(self.0.router.routing.top_k)
    }
}

impl<const FP8_ONLY: bool> Module for SparseMoeLayer<FP8_ONLY> {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.0.forward(x, Choice::Router)
    }
}
