//! The MoE layer that runs each token through its own experts only.

use super::dense_moe::DenseExperts;
use super::moe_parts::MoeParts;
use super::{GatedMlp, MoeConfig, Router, pack};
use crate::checkpoint::QuantConfig;
use crate::error::about;
use crate::ops::Experts;
use crate::weight::{ActivationPolicy, MlpWeights};
use candle_core::{Module, Result, Tensor};
use candle_nn::{Activation, VarBuilder};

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
pub struct SparseMoeLayer<const FP8_ONLY: bool> {
    parts: MoeParts,
    experts: Routed,
}

#[derive(Clone, Debug)]
enum Routed {
    Grouped(Experts),
    Dense(DenseExperts),
}

impl<const FP8_ONLY: bool> SparseMoeLayer<FP8_ONLY> {
    /// Packs the experts for the router's device.
    pub fn new(
        router: Router,
        experts: &[MlpWeights],
        activation: Activation,
        policy: ActivationPolicy,
    ) -> Result<Self> {
        Self::from_parts(MoeParts::new(router, experts)?, experts, activation, policy)
    }

    /// Loads the router, the experts and the shared experts under `vb`.
    pub fn load(config: &MoeConfig, quant: &QuantConfig, vb: VarBuilder) -> Result<Self> {
        let (parts, experts) = MoeParts::load(config, quant, &vb)?;
        Self::from_parts(parts, &experts, config.activation, quant.policy)
    }

    fn from_parts(
        parts: MoeParts,
        experts: &[MlpWeights],
        activation: Activation,
        policy: ActivationPolicy,
    ) -> Result<Self> {
        if FP8_ONLY {
            pack::require_e4m3(experts.iter().flat_map(MlpWeights::all), "SparseMoe")?;
        }
        let grouped = pack::grouped(experts, activation, policy, &parts.router.gate.device);
        let experts = match grouped.map_err(|error| about(&parts.name, error))? {
            Ok(experts) => Routed::Grouped(experts),
            Err(reason) => {
                tracing::warn!("{} falls back to DenseMoe, which is slow: {reason}", parts.name);
                Routed::Dense(DenseExperts::new(&parts, experts, activation, policy)?)
            }
        };
        Ok(Self { parts, experts })
    }

    /// Adds the output of `shared` for every token.
    pub fn with_shared_expert(mut self, shared: GatedMlp) -> Self {
        self.parts.shared.push(shared);
        self
    }

    /// `forward` with the caller's router logits `[.., experts]`.
    pub fn forward_with_logits(&self, x: &Tensor, logits: &Tensor) -> Result<Tensor> {
        self.run(x, Some(logits))
    }

    /// Bytes that the weights take on the device, the router's and the shared experts' too.
    pub fn weight_bytes(&self) -> usize {
        self.parts.weight_bytes()
            + match &self.experts {
                Routed::Grouped(experts) => experts.weight_bytes(),
                Routed::Dense(experts) => experts.weight_bytes(),
            }
    }

    /// [`Self::weight_bytes`] without the experts that a token does not go to.
    pub(crate) fn weight_bytes_per_token(&self) -> usize {
        let (always, router) = (self.parts.weight_bytes(), &self.parts.router);
        always + (self.weight_bytes() - always) * router.routing.top_k / router.gate.out_dim
    }

    fn run(&self, x: &Tensor, logits: Option<&Tensor>) -> Result<Tensor> {
        let MoeParts { router, first, .. } = &self.parts;
        self.parts.forward(x, logits, |logits| match &self.experts {
            Routed::Grouped(experts) => {
                experts.forward(x, logits, &router.routing, router.correction_bias.as_ref(), *first)
            }
            Routed::Dense(experts) => experts.forward(router, x, logits),
        })
    }
}

impl<const FP8_ONLY: bool> Module for SparseMoeLayer<FP8_ONLY> {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.run(x, None)
    }
}
