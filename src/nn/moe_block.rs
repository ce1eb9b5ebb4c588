//! A whole MoE block: router, routed experts and shared experts. `SparseMoe` and `DenseMoe` wrap it.

use super::experts::{Mode, Settings};
use super::moe_weights::{MoeWeights, RoutedWeights};
use super::{Experts, GatedMlp, MoeConfig, Router};
use crate::checkpoint::QuantConfig;
use crate::error::about;
use crate::format::MlpActivation;
use crate::ops::{self, Routes, SharedExpert, SharedGate, partial_sum_dtype};
use crate::tensor::Operand;
use crate::weight::{ActivationPolicy, MlpWeights, Weight};
use candle_core::{D, DType, Device, Result, Tensor, bail};
use candle_nn::VarBuilder;
use std::sync::Arc;

#[derive(Clone, Debug)]
pub(super) struct MoeBlock {
    pub router: Router,
    pub experts: Experts,
    /// The shared experts that run apart from the routed ones.
    pub shared: Vec<GatedMlp>,
    /// Of the loaded shared expert, which is among `experts` or else the first of `shared`.
    shared_gate: Option<SharedGate>,
    name: Arc<str>,
    span: tracing::Span,
}

/// Who chooses the experts of one call.
pub(super) enum Choice<'a> {
    Router,
    Logits(&'a Tensor),
    Given { ids: &'a Tensor, weights: &'a Tensor },
}

impl MoeBlock {
    pub(super) fn new(
        router: Router,
        experts: &[MlpWeights],
        activation: MlpActivation,
        policy: ActivationPolicy,
        mode: Mode,
    ) -> Result<Self> {
        let (count, device) = (router.linear.out_dim, &router.linear.device.clone());
        if experts.len() != count {
            bail!(
                "there are {} experts; expected {count}, one for each router logit",
                experts.len()
            )
        }
        let weights = MoeWeights {
            router,
            routed: RoutedWeights::whole(experts),
            shared: None,
            shared_gate: None,
        };
        Self::pack(
            weights,
            Settings { mode, activation, policy, device, name: "moe", offload: None },
        )
    }

    /// `check` sees the routed experts before they are packed.
    pub(super) fn load(
        config: &MoeConfig,
        quant: &QuantConfig,
        vb: &VarBuilder,
        mode: Mode,
        check: impl FnOnce(&[MlpWeights]) -> Result<()>,
    ) -> Result<Self> {
        let weights = MoeWeights::load(config, quant, vb)?;
        check(&weights.routed.experts)?;
        let (activation, policy, name) = (config.activation, quant.policy, &vb.prefix());
        let (device, offload) = (vb.device(), quant.offload.as_ref());
        Self::pack(weights, Settings { mode, activation, policy, device, name, offload })
    }

    fn pack(weights: MoeWeights, settings: Settings) -> Result<Self> {
        let router = weights.router;
        let Settings { activation, policy, device, name, .. } = settings;
        let (total, hidden, shared) =
            (router.linear.out_dim, router.linear.in_dim, weights.shared.as_ref());
        let experts = Experts::pack(&weights.routed, total, shared, settings)?
            .with_weight_on_input(router.routing.weight_on_input);
        if experts.hidden_size() != hidden {
            let found = experts.hidden_size();
            bail!(
                "{name}: the experts have a hidden size of {found}; expected the router's {hidden}"
            )
        }
        let apart = shared.filter(|_| !experts.holds_shared_expert());
        let apart = apart.map(|weights| GatedMlp::new(weights, activation, policy, device));
        let gate = shared.and(weights.shared_gate.as_ref()).map(|gate| shared_gate(gate, device));
        Ok(Self {
            router,
            experts,
            shared: apart.into_iter().collect::<Result<_>>()?,
            shared_gate: gate.transpose()?,
            name: name.into(),
            span: tracing::trace_span!("moe", layer = name),
        })
    }

    pub(super) fn forward(&self, x: &Tensor, choice: Choice) -> Result<Tensor> {
        let _entered = self.span.enter();
        let output = self.routes(x, choice).and_then(|routes| self.sum(x, &routes));
        output.map_err(|error| about(&self.name, error))
    }

    pub(super) fn weight_bytes(&self) -> usize {
        self.router.linear.weight_bytes()
            + self.experts.weight_bytes()
            + self.shared.iter().map(GatedMlp::weight_bytes).sum::<usize>()
    }

    fn routes(&self, x: &Tensor, choice: Choice) -> Result<Routes> {
        let Router { linear, routing, correction_bias, .. } = &self.router;
        let logits = match choice {
            Choice::Router => &x.apply(&self.router)?,
            Choice::Logits(logits) => logits,
            Choice::Given { ids, weights } => {
                return Routes::given(x, ids, weights, &linear.device);
            }
        };
        self.router.check_logits_of(x, logits)?;
        Routes::from_logits(x, logits, routing, correction_bias.as_ref(), &linear.device)
    }

    fn sum(&self, x: &Tensor, routes: &Routes) -> Result<Tensor> {
        if x.elem_count() == 0 {
            return self.experts.run(x, routes, None, x.dtype());
        }
        let partial = partial_sum_dtype(x.dtype());
        let mut outputs = self.shared.iter().map(|mlp| mlp.forward_as(x, partial));
        // The experts' own op adds one shared expert, so that a loaded block needs no other.
        let mut gate = self.shared_gate.clone();
        let first = if self.experts.holds_shared_expert() {
            Some(SharedExpert { output: None, gate: gate.take() })
        } else if self.experts.can_add_shared_expert() {
            Some(SharedExpert { output: outputs.next().transpose()?, gate: gate.take() })
        } else {
            None
        };
        let dtype = if outputs.len() == 0 { x.dtype() } else { partial };
        let mut sum = self.experts.run(x, routes, first, dtype)?;
        for output in outputs {
            sum = match gate.take() {
                Some(gate) => {
                    sum + output?.broadcast_mul(&gate_weights(&gate, x)?.to_dtype(partial)?)?
                }
                None => sum + output?,
            }?;
        }
        sum.to_dtype(x.dtype())
    }
}

/// `weight` is `[1, hidden]`. Like a router, it sees its input unrounded.
fn shared_gate(weight: &Weight, device: &Device) -> Result<SharedGate> {
    let values = match &weight.values {
        Operand::Plain(values) => values.to_dtype(DType::F32)?,
        Operand::Scaled(values) => ops::dequantize(values, DType::F32)?,
    };
    let bias = weight.bias.as_ref().map_or(Ok(0.), |bias| bias.get(0)?.to_scalar())?;
    Ok(SharedGate { weight: values.flatten_all()?.force_contiguous()?.to_device(device)?, bias })
}

/// F32 `[.., 1]`, by candle's own ops.
fn gate_weights(gate: &SharedGate, x: &Tensor) -> Result<Tensor> {
    let logits = x.to_dtype(DType::F32)?.broadcast_mul(&gate.weight)?.sum_keepdim(D::Minus1)?;
    candle_nn::ops::sigmoid(&(logits + f64::from(gate.bias))?)
}
