//! The router that sparse and dense MoE layers share.

use super::config::CorrectionBias;
use super::{MoeConfig, QuantLinear};
use crate::checkpoint::{Loaded, QuantConfig, Reader, StoredLayer, WeightShape};
use crate::format::Routing;
use crate::ops::{self, RmsNorm};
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
    norm: Option<RmsNorm>,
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
            norm: None,
            linear: gate,
            routing,
        })
    }

    /// Loads the router of the MoE layer at `vb`, at full precision whatever the dtype of `vb`.
    pub fn load(config: &MoeConfig, quant: &QuantConfig, vb: VarBuilder) -> Result<Self> {
        let reader = config.reader(quant, &vb)?.exact();
        let has_layer = |name: &str| reader.has_layer(&reader.path(name));
        let name = config.stored_name(config.router_name.as_deref(), &ROUTER_NAMES, has_layer);
        let shape = WeightShape::matrix(config.experts, config.hidden_size);
        let stored = StoredLayer::open(&reader, &reader.path(name), shape)?;
        let mut weight = stored.read_whole()?;

        let bias_name = correction_bias_name(config, &reader, name);
        if bias_name == Some(format!("{name}.bias")) {
            weight.bias = None;
        } else {
            stored.require_bias(config.biases.router)?;
        }
        let bias = match (bias_name, &config.correction_bias) {
            (Some(name), _) => Some(reader.vector(&reader.path(&name), config.experts)?),
            (None, CorrectionBias::Zeros) => {
                Some(Tensor::zeros(config.experts, DType::F32, &Device::Cpu)?)
            }
            (None, _) => None,
        };
        let read_norm = |(name, eps): &(String, f64)| {
            let weight = reader.vector(&reader.path(name), config.hidden_size)?;
            let weight = (weight / (config.hidden_size as f64).sqrt())?;
            RmsNorm::new(&weight.to_device(vb.device())?, *eps)
        };
        let norm = config.router_norm.as_ref().map(read_norm).transpose()?;
        // These are the experts' to apply, wherever they are stored.
        config.expert_scales_name.iter().for_each(|name| reader.mark_read(&reader.path(name)));
        config.audit(&reader, Loaded::Router)?;

        // A small error in the logits changes the choice of experts, so speed does not justify any.
        let policy = match quant.policy {
            ActivationPolicy::Auto => ActivationPolicy::Unquantized,
            policy => policy,
        };
        let linear = QuantLinear::new(weight, None, policy, vb.device())?;
        Ok(Self { norm, ..Self::new(linear, config.routing, bias.as_ref())? })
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

/// The tensor to take the correction bias from, relative to the MoE layer.
fn correction_bias_name(config: &MoeConfig, reader: &Reader<'_>, router: &str) -> Option<String> {
    let is_stored = |name: &str| reader.contains(&reader.path(name));
    let (inside, ernie) =
        (format!("{router}.{CORRECTION_BIAS}"), format!("{router}.moe_statics.{CORRECTION_BIAS}"));
    let name = match &config.correction_bias {
        CorrectionBias::IfStored => {
            [&inside, CORRECTION_BIAS].into_iter().find(|name| is_stored(name))?
        }
        CorrectionBias::Required(given) => {
            config.stored_name(given.as_deref(), &[&inside, CORRECTION_BIAS, &ernie], is_stored)
        }
        CorrectionBias::Zeros | CorrectionBias::None => return None,
    };
    Some(name.into())
}

impl Module for Router {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.linear.forward_as(&x.apply(&self.norm.as_ref())?, DType::F32)
    }
}
