//! Reads all that a rank holds of a MoE layer.

use super::{MoeConfig, Router};
use crate::checkpoint::{Loaded, QuantConfig, Reader};
use crate::weight::{MlpWeights, Weight};
use candle_core::Result;
use candle_nn::VarBuilder;

/// A MoE layer as its checkpoint has it. Only the router is packed for a device yet.
pub(super) struct MoeWeights {
    pub router: Router,
    pub routed: RoutedWeights,
    pub shared: Option<MlpWeights>,
    /// `[1, hidden]`. The sigmoid of its output multiplies the shared expert's.
    pub shared_gate: Option<Weight>,
}

/// A rank's routed experts.
pub(super) struct RoutedWeights {
    pub experts: Vec<MlpWeights>,
    /// The router's index of the first of `experts`.
    pub first: usize,
    /// `[latent, hidden]` before the experts, and `[hidden, latent]` after them.
    pub latent: Option<[Weight; 2]>,
}

impl MoeWeights {
    pub(super) fn load(config: &MoeConfig, quant: &QuantConfig, vb: &VarBuilder) -> Result<Self> {
        let reader = Reader::new(quant, vb);
        let router = Router::load(config, &reader.quant, vb.clone())?;
        let shared = config.read_shared(&reader)?;
        let routed = RoutedWeights::load(config, &reader)?;
        reader.audit(&reader.path(""), Loaded::Block)?;
        Ok(Self { router, routed, shared, shared_gate: None })
    }
}

impl RoutedWeights {
    pub(super) fn load(config: &MoeConfig, reader: &Reader) -> Result<Self> {
        let (experts, first) = config.read_experts(reader)?;
        Ok(Self { experts, first, latent: None })
    }

    /// All experts of a layer.
    pub(super) fn whole(experts: &[MlpWeights]) -> Self {
        Self { experts: experts.to_vec(), first: 0, latent: None }
    }
}
