//! The second half of a layer: a gated MLP or a mixture of experts.

use crate::checkpoint::QuantConfig;
use crate::models::architecture::Architecture;
use crate::models::config::DecoderConfig;
use crate::nn::{GatedMlp, SparseMoe};
use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;

/// The output is this rank's part of a sum.
#[derive(Clone, Debug)]
pub(crate) enum FeedForward {
    Dense(Box<GatedMlp>),
    Sparse(Box<SparseMoe>),
}

impl FeedForward {
    /// `vb` is at the layer.
    pub fn load(
        model: &DecoderConfig,
        layer: usize,
        quant: &QuantConfig,
        vb: &VarBuilder,
    ) -> Result<Self> {
        let Architecture { mlp_width, mlp_activation, mlp_bias, moe_name, .. } = model.architecture;
        for mlp in ["mlp.", "mlp.shared_experts."] {
            if quant.has_layer(&vb.pp(format!("{mlp}down_proj"))) {
                let check = |name| mlp_bias.check(&vb.pp(format!("{mlp}{name}")));
                ["gate_proj", "up_proj", "down_proj"].into_iter().try_for_each(check)?;
            }
        }
        let Some(moe) = &model.moe[layer] else {
            let (hidden, shard, vb) = (model.hidden_size, model.shard(), vb.pp("mlp"));
            let mlp = GatedMlp::load_shard(hidden, mlp_width, mlp_activation, shard, quant, vb)?;
            return Ok(Self::Dense(mlp.into()));
        };
        // transformers 5 can save Mixtral under the names that it uses in memory.
        let name = if vb.contains_tensor("mlp.gate.weight") { "mlp" } else { moe_name };
        let moe = SparseMoe::load(&moe.clone().with_split(model.split), quant, vb.pp(name))?;
        Ok(Self::Sparse(moe.into()))
    }

    pub fn weight_bytes_per_token(&self) -> usize {
        match self {
            Self::Dense(mlp) => mlp.weight_bytes(),
            Self::Sparse(moe) => moe.weight_bytes_per_token(),
        }
    }

    pub fn weight_bytes(&self) -> usize {
        match self {
            Self::Dense(mlp) => mlp.weight_bytes(),
            Self::Sparse(moe) => moe.weight_bytes(),
        }
    }
}

impl Module for FeedForward {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match self {
            Self::Dense(mlp) => mlp.forward(x),
            Self::Sparse(moe) => moe.forward(x),
        }
    }
}
