//! The MoE layer that runs every expert on every token.

use super::moe_parts::MoeParts;
use super::{GatedMlp, MoeConfig, Router};
use crate::checkpoint::QuantConfig;
use crate::ops::check;
use crate::weight::{ActivationPolicy, MlpWeights};
use candle_core::{DType, Module, Result, Tensor, bail};
use candle_nn::{Activation, VarBuilder};
use std::sync::Arc;

/// Runs every expert on every token, and keeps what the router chose.
///
/// It is the reference for [`SparseMoe`](crate::SparseMoe), and has the same methods. Its experts
/// may differ in format and width, and may have biases.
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
pub struct DenseMoe {
    parts: MoeParts,
    experts: DenseExperts,
}

impl DenseMoe {
    /// Packs the experts for the router's device.
    pub fn new(
        router: Router,
        experts: &[MlpWeights],
        activation: Activation,
        policy: ActivationPolicy,
    ) -> Result<Self> {
        let parts = MoeParts::new(router, experts)?;
        Ok(Self { experts: DenseExperts::new(&parts, experts, activation, policy)?, parts })
    }

    /// Loads the router, the experts and the shared experts under `vb`.
    pub fn load(config: &MoeConfig, quant: &QuantConfig, vb: VarBuilder) -> Result<Self> {
        let (parts, experts) = MoeParts::load(config, quant, &vb)?;
        Ok(Self {
            experts: DenseExperts::new(&parts, &experts, config.activation, quant.policy)?,
            parts,
        })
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
        self.parts.weight_bytes() + self.experts.weight_bytes()
    }

    fn run(&self, x: &Tensor, logits: Option<&Tensor>) -> Result<Tensor> {
        self.parts.forward(x, logits, |logits| self.experts.forward(&self.parts.router, x, logits))
    }
}

impl Module for DenseMoe {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.run(x, None)
    }
}

/// Each expert with its index, as a U32 scalar on the device.
#[derive(Clone, Debug)]
pub(super) struct DenseExperts(Arc<[(Tensor, GatedMlp)]>);

impl DenseExperts {
    pub(super) fn new(
        parts: &MoeParts,
        experts: &[MlpWeights],
        activation: Activation,
        policy: ActivationPolicy,
    ) -> Result<Self> {
        let device = &parts.router.gate.device;
        let pack = |(id, weights)| {
            Ok((Tensor::new(id, device)?, GatedMlp::new(weights, activation, policy, device)?))
        };
        (parts.first as u32..).zip(experts).map(pack).collect::<Result<_>>().map(Self)
    }

    pub(super) fn forward(&self, router: &Router, x: &Tensor, logits: &Tensor) -> Result<Tensor> {
        let (weights, ids) = router.route(logits)?;
        let expected = [&logits.dims()[..logits.rank() - 1], &[router.gate.in_dim]].concat();
        if x.dims() != expected {
            bail!("x has shape {:?}; expected {expected:?}", x.dims())
        }
        check::float("x", x.dtype())?;
        let zero_rows = x.zeros_like()?;
        if x.elem_count() == 0 {
            return Ok(zero_rows);
        }
        let zero_weights = weights.zeros_like()?;
        let zero_outputs = Tensor::zeros(x.shape(), DType::F32, x.device())?;
        let last = x.rank() - 1;
        let mut sum = zero_outputs.clone();
        for (id, expert) in self.0.iter() {
            let is_choice = ids.broadcast_eq(id)?;
            let weight = is_choice.where_cond(&weights, &zero_weights)?.sum_keepdim(last)?;
            let is_routed = is_choice.max_keepdim(last)?.broadcast_as(x.shape())?;
            // Other rows would move a scale for the whole tensor, and 0 times their Inf is NaN.
            let output = expert.forward_as(&is_routed.where_cond(x, &zero_rows)?, DType::F32)?;
            sum = (sum + is_routed.where_cond(&output.broadcast_mul(&weight)?, &zero_outputs)?)?;
        }
        sum.to_dtype(x.dtype())
    }

    pub(super) fn weight_bytes(&self) -> usize {
        self.0.iter().map(|(_, expert)| expert.weight_bytes()).sum()
    }
}
