//! The router that sparse and dense MoE layers share.

use super::{MoeConfig, QuantLinear};
use crate::checkpoint::{Loaded, QuantConfig, Reader, StoredLayer, WeightShape};
use crate::format::Routing;
use crate::ops;
use crate::shard::Shard;
use crate::weight::ActivationPolicy;
use candle_core::{DType, Device, Module, Result, Tensor, bail};
use candle_nn::VarBuilder;

const ROUTER_NAMES: [&str; 3] = ["gate", "router.layer", "router"];
const CORRECTION_BIAS: &str = "e_score_correction_bias";

/// A linear layer, which checkpoints call `gate`, and a routing rule. As a `Module` it gives F32 logits.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use candle_fp8::{ActivationPolicy, QuantLinear, Router, Routing};
///
/// let device = Device::Cpu;
/// let weight = Tensor::new(&[[1f32, 0.], [0., 1.], [-1., 0.]], &device)?;
/// let gate = QuantLinear::new(weight, None, ActivationPolicy::Unquantized, &device)?;
/// let router = Router::new(gate, Routing::top_k(2), None)?;
///
/// let logits = Tensor::new(&[[1f32, 2.]], &device)?.apply(&router)?;
/// let (_weights, experts) = router.route(&logits)?;
/// assert_eq!(experts.to_vec2::<u32>()?, [[1, 0]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Router {
    pub(super) linear: QuantLinear,
    pub(super) routing: Routing,
    pub(super) correction_bias: Option<Tensor>,
}

impl Router {
    /// `gate` maps a token to one logit for each expert. `correction_bias [experts]` moves the
    /// choice of experts, and not their weights.
    pub fn new(
        gate: QuantLinear,
        routing: Routing,
        correction_bias: Option<&Tensor>,
    ) -> Result<Self> {
        let experts = gate.out_dim;
        routing.validate(experts)?;
        let checked = |bias: &Tensor| {
            if bias.dims() != [experts] {
                bail!("the correction bias has shape {:?}; expected [{experts}]", bias.dims())
            }
            let values = bias.to_device(&Device::Cpu)?.to_dtype(DType::F32)?.to_vec1::<f32>()?;
            if values.iter().any(|value| value.is_nan()) {
                bail!("`{CORRECTION_BIAS}` holds NaN; expected numbers")
            }
            Tensor::new(values, &gate.device)
        };
        Ok(Self {
            correction_bias: correction_bias.map(checked).transpose()?,
            linear: gate,
            routing,
        })
    }

    /// Loads the router of the MoE layer at `vb`, at full precision whatever the dtype of `vb`.
    pub fn load(config: &MoeConfig, quant: &QuantConfig, vb: VarBuilder) -> Result<Self> {
        let reader = Reader::new(quant, &vb).exact();
        config.validate(&reader)?;
        let stored_name =
            || ROUTER_NAMES.into_iter().find(|name| reader.has_layer(&reader.path(name)));
        let name = config.router_name.as_deref().or_else(stored_name).unwrap_or(ROUTER_NAMES[0]);
        let shape = WeightShape::matrix(config.experts, config.hidden_size);
        let weight = StoredLayer::open(&reader, &reader.path(name), shape)?
            .read_outputs(0..config.experts, Shard::WHOLE)?;
        // A small error in the logits changes the choice of experts, so speed does not justify any.
        let policy = match quant.policy {
            ActivationPolicy::Auto => ActivationPolicy::Unquantized,
            policy => policy,
        };
        let gate = QuantLinear::new(weight, None, policy, vb.device())?;

        let places =
            [reader.path(&format!("{name}.{CORRECTION_BIAS}")), reader.path(CORRECTION_BIAS)];
        let required = config.needs_correction_bias.then_some(&places[0]);
        let bias = places.iter().find(|name| reader.contains(name)).or(required);
        let bias = bias.map(|name| reader.vector(name, config.experts)).transpose()?;
        reader.audit(&reader.path(""), Loaded::Router)?;
        Self::new(gate, config.routing, bias.as_ref())
    }

    /// The rule by which it chooses.
    pub fn routing(&self) -> Routing {
        self.routing
    }

    /// The experts that it chooses from, on all ranks.
    pub fn experts(&self) -> usize {
        self.linear.out_dim
    }

    /// F32 weights and U32 expert ids, both `[.., top_k]`, best first.
    pub fn route(&self, logits: &Tensor) -> Result<(Tensor, Tensor)> {
        self.check_logits(logits)?;
        ops::route(logits, &self.routing, self.correction_bias.as_ref())
    }

    /// Runs before either tensor is made contiguous, which for a broadcast view takes memory.
    pub(super) fn check_logits_of(&self, x: &Tensor, logits: &Tensor) -> Result<()> {
        self.check_logits(logits)?;
        if x.dims().last() != Some(&self.linear.in_dim) {
            bail!("x has shape {:?}; expected a last axis of {}", x.dims(), self.linear.in_dim)
        }
        Ok(())
    }

    fn check_logits(&self, logits: &Tensor) -> Result<()> {
        if logits.dims().last() != Some(&self.linear.out_dim) {
            bail!(
                "the router logits have shape {:?}; expected [.., {}]",
                logits.dims(),
                self.linear.out_dim
            )
        }
        Ok(())
    }
}

impl Module for Router {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.linear.forward_as(x, DType::F32)
    }
}
