//! LFM2-MoE: sigmoid scores, with a correction bias that is called `expert_bias`.

use super::Family;
use super::moe::{experts_with, scaled_top_k};
use crate::checkpoint::Fields;
use crate::format::Scoring;
use crate::nn::MoeConfig;
use candle_core::Result;
use candle_nn::Activation;
use serde_json::{Value, json};

pub(super) const FAMILY: Family = Family {
    model_types: &["lfm2_moe"],
    defaults: |_| {
        json!({
            "hidden_size": 2048, "num_hidden_layers": 32, "num_dense_layers": 2,
            "moe_intermediate_size": 1792, "num_experts": 32, "num_experts_per_tok": 4,
            "use_expert_bias": true, "norm_topk_prob": true, "routed_scaling_factor": 1,
        })
    },
    moe,
    architecture: None,
};

fn moe(config: &Value, layer: usize) -> Result<Option<MoeConfig>> {
    if layer < config.required("num_dense_layers")? {
        return Ok(None);
    }
    let routing = scaled_top_k(config)?
        .with_scoring(Scoring::Sigmoid)
        .with_renormalize(config.flag("norm_topk_prob")?);
    let moe =
        experts_with(config, "num_experts", "moe_intermediate_size", routing, Activation::Silu)?;
    let has_bias = config.flag("use_expert_bias")?;
    Ok(Some(if has_bias { moe.with_correction_bias_name("expert_bias") } else { moe }))
}
