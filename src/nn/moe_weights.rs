//! Reads all that a rank holds of a MoE layer.

use super::{MoeConfig, Router};
use crate::checkpoint::{Loaded, QuantConfig, Reader};
use crate::weight::MlpWeights;
use candle_core::Result;
use candle_nn::VarBuilder;

/// A MoE layer as its checkpoint has it. Only the router is packed for a device yet.
pub(super) struct MoeWeights {
    pub router: Router,
    pub experts: Vec<MlpWeights>,
    /// The router's index of the first of `experts`.
    pub first: usize,
    pub shared: Option<MlpWeights>,
}

impl MoeWeights {
    pub(super) fn load(config: &MoeConfig, quant: &QuantConfig, vb: &VarBuilder) -> Result<Self> {
        let reader = Reader::new(quant, vb);
        let router = Router::load(config, &reader.quant, vb.clone())?;
        let shared = config.read_shared(&reader)?;
        let (experts, first) = config.read_experts(&reader)?;
        reader.audit(&reader.path(""), Loaded::Block)?;
        Ok(Self { router, experts, first, shared })
    }
}
