//! What sparse and dense MoE layers have in common: all but the routed experts' product.

use super::moe_weights::MoeWeights;
use super::{GatedMlp, MoeConfig, Router};
use crate::checkpoint::QuantConfig;
use crate::error::about;
use crate::weight::MlpWeights;
use candle_core::{Result, Tensor, bail};
use candle_nn::VarBuilder;
use std::sync::Arc;

#[derive(Clone, Debug)]
pub(super) struct MoeParts {
    pub router: Router,
    pub shared: Vec<GatedMlp>,
    /// The router's index of the first expert that this rank holds.
    pub first: usize,
    pub name: Arc<str>,
    span: tracing::Span,
}

impl MoeParts {
    pub(super) fn new(router: Router, experts: &[MlpWeights]) -> Result<Self> {
        let (count, hidden) = (router.gate.out_dim, router.gate.in_dim);
        if experts.len() != count {
            bail!(
                "there are {} experts; expected {count}, one for each router logit",
                experts.len()
            )
        }
        for (index, expert) in experts.iter().enumerate() {
            let (_, found) = expert
                .checked_dims()
                .map_err(|error| about(format_args!("expert {index}"), error))?;
            if found != hidden {
                bail!("expert {index} has a hidden size of {found}; expected the router's {hidden}")
            }
        }
        Ok(Self::named("moe", router, 0))
    }

    fn named(name: &str, router: Router, first: usize) -> Self {
        let span = tracing::trace_span!("moe", layer = name);
        Self { router, shared: Vec::new(), first, name: name.into(), span }
    }

    /// Also gives the weights of this rank's routed experts.
    pub(super) fn load(
        config: &MoeConfig,
        quant: &QuantConfig,
        vb: &VarBuilder,
    ) -> Result<(Self, Vec<MlpWeights>)> {
        let MoeWeights { router, experts, first, shared } = MoeWeights::load(config, quant, vb)?;
        let pack = |weights| GatedMlp::new(&weights, config.activation, quant.policy, vb.device());
        let shared = shared.map(pack).into_iter().collect::<Result<_>>()?;
        Ok((Self { shared, ..Self::named(&vb.prefix(), router, first) }, experts))
    }

    /// Runs `routed` on the given logits or the router's, and adds the shared experts.
    pub(super) fn forward(
        &self,
        x: &Tensor,
        logits: Option<&Tensor>,
        routed: impl FnOnce(&Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let _entered = self.span.enter();
        let run = || {
            let logits =
                logits.map_or_else(|| x.apply(&self.router), |logits| Ok(logits.clone()))?;
            self.router.check_logits_of(x, &logits)?;
            let mut sum = routed(&logits)?;
            for shared in self.shared.iter().filter(|_| x.elem_count() > 0) {
                sum = (sum + x.apply(shared)?)?;
            }
            Ok(sum)
        };
        run().map_err(|error: candle_core::Error| about(&self.name, error))
    }

    pub(super) fn weight_bytes(&self) -> usize {
        self.router.gate.weight_bytes()
            + self.shared.iter().map(GatedMlp::weight_bytes).sum::<usize>()
    }
}
