//! An MLP or a mixture of experts.

use crate::models::architecture::MlpConfig;
use crate::models::loader::Loader;
use crate::{GatedMlp, MoeConfig, SparseMoe};
use candle_core::{Module, Result, Tensor};

/// The output is this rank's part of a sum.
#[derive(Clone, Debug)]
pub(crate) enum FeedForward {
    Dense(Box<GatedMlp>),
    Sparse(Box<SparseMoe>),
}

impl FeedForward {
    /// The block `moe` of a layer, or else its MLP.
    pub fn load(mlp: MlpConfig, moe: Option<&MoeConfig>, layer: &Loader) -> Result<Self> {
        let Loader { model, quant, vb } = layer;
        let names = &["gate_proj", "up_proj", "down_proj"][usize::from(!mlp.is_gated)..];
        for module in [vb.pp(mlp.name), vb.pp(mlp.name).pp("shared_experts")] {
            if quant.has_layer(&module.pp("down_proj")) {
                names.iter().try_for_each(|name| mlp.bias.check(&module.pp(name)))?;
            }
        }
        let Some(moe) = moe else { return Ok(Self::Dense(load_mlp(mlp, layer)?.into())) };
        // transformers 5 can save Mixtral under the names that it uses in memory.
        let name = if vb.contains_tensor("mlp.gate.weight") { "mlp" } else { mlp.moe_name };
        let moe = SparseMoe::load(&moe.clone().with_split(model.split), quant, vb.pp(name))?;
        Ok(Self::Sparse(moe.into()))
    }

    pub fn weight_bytes(&self) -> usize {
        match self {
            Self::Dense(mlp) => mlp.weight_bytes(),
            Self::Sparse(moe) => moe.weight_bytes(),
        }
    }
}

fn load_mlp(mlp: MlpConfig, layer: &Loader) -> Result<GatedMlp> {
    let Loader { model, quant, vb } = &layer.at(mlp.name);
    let (hidden, MlpConfig { width, activation, .. }) = (model.hidden_size, mlp);
    let load = if mlp.is_gated { GatedMlp::load_shard } else { GatedMlp::load_ungated };
    load(hidden, width, activation, model.shard(), quant, vb.clone())
}

impl Module for FeedForward {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match self {
            Self::Dense(mlp) => mlp.forward(x),
            Self::Sparse(moe) => moe.forward(x),
        }
    }
}
