//! The MoE layer that runs every expert on every token.

use super::experts::Mode;
use super::moe_block::{Choice, MoeBlock};
use super::{Experts, GatedMlp, MoeConfig, Router};
use crate::checkpoint::QuantConfig;
use crate::format::MlpActivation;
use crate::weight::{ActivationPolicy, MlpWeights};
use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;

/// Runs every expert on every token, and keeps what the router chose.
///
/// It is the reference for [`SparseMoe`](crate::SparseMoe), and has the same methods. Its experts
/// may differ in format and width.
///
/// ```no_run
/// # fn load(quant: &candle_fp8::QuantConfig, vb: candle_nn::VarBuilder) -> candle_core::Result<()> {
/// use candle_fp8::{DenseMoe, MoeConfig, Routing};
///
/// let config = MoeConfig::new(4096, 14336, 8, Routing::top_k(2).with_renormalize(true));
/// let moe = DenseMoe::load(&config, quant, vb.pp("model.layers.0.block_sparse_moe"))?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct DenseMoe(MoeBlock);

impl DenseMoe {
    /// Packs the experts for the router's device.
    pub fn new(
        router: Router,
        experts: &[MlpWeights],
        activation: impl Into<MlpActivation>,
        policy: ActivationPolicy,
    ) -> Result<Self> {
        MoeBlock::new(router, experts, activation.into(), policy, Mode::Dense).map(Self)
    }

    /// Loads the router, the experts and the shared experts under `vb`.
    pub fn load(config: &MoeConfig, quant: &QuantConfig, vb: VarBuilder) -> Result<Self> {
        MoeBlock::load(config, quant, &vb, Mode::Dense, |_| Ok(())).map(Self)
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

    /// Bytes that the weights take on the device, the router's and the shared experts' too.
    pub fn weight_bytes(&self) -> usize {
        self.0.weight_bytes()
    }
}

impl Module for DenseMoe {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.0.forward(x, Choice::Router)
    }
}
