//! Hunyuan 3: sigmoid scores, a correction bias and shared experts, all under names of their own.

use super::Family;
use super::moe::{experts, is_listed_dense, shared_width, top_k};
use crate::checkpoint::Fields;
use crate::format::Scoring;
use crate::nn::MoeConfig;
use candle_core::Result;
use serde_json::{Value, json};

pub(super) const FAMILY: Family = Family {
    model_types: &["hy_v3"],
    defaults: |_| {
        json!({
            "num_hidden_layers": 80, "moe_intermediate_size": 1536, "num_experts": 192,
            "num_experts_per_tok": 8, "num_shared_experts": 1, "router_scaling_factor": 2.826,
        })
    },
    moe,
    architecture: None,
};

fn moe(config: &Value, layer: usize) -> Result<Option<MoeConfig>> {
    if is_listed_dense(config, layer)?.unwrap_or(layer == 0) {
        return Ok(None);
    }
    let routing = top_k(config)?
        .with_scoring(Scoring::Sigmoid)
        .with_renormalize(true)
        .with_scaling_factor(config.positive("router_scaling_factor")? as f32);
    let count = config.key_or_alias("num_experts", "num_local_experts");
    let moe = experts(config, count, "moe_intermediate_size", routing)?
        .with_router_name("router.gate")
        .with_correction_bias_name("expert_bias")
        .with_shared_width(shared_width(config, "num_shared_experts")?)
        .with_shared_name("shared_mlp");
    Ok(Some(moe.with_shared_bias(config.flag("mlp_bias")?)))
}
