//! Mistral Small 4: DeepSeek-V3's block with softmax scores and no correction bias.

use super::Family;
use super::moe::{experts, grouped_top_k, is_leading_dense_layer, shared_width};
use crate::checkpoint::Fields;
use crate::nn::MoeConfig;
use candle_core::Result;
use serde_json::{Value, json};

pub(super) const FAMILY: Family = Family {
    model_types: &["mistral4"],
    defaults: |_| {
        json!({
            "num_hidden_layers": 36, "moe_intermediate_size": 2048, "n_routed_experts": 128,
            "n_shared_experts": 1, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1,
            "norm_topk_prob": true, "routed_scaling_factor": 1,
        })
    },
    moe,
    architecture: None,
};

fn moe(config: &Value, layer: usize) -> Result<Option<MoeConfig>> {
    if is_leading_dense_layer(config, layer)? {
        return Ok(None);
    }
    let routing = grouped_top_k(config)?.with_renormalize(config.flag("norm_topk_prob")?);
    let count = config.key_or_alias("n_routed_experts", "num_local_experts");
    let moe = experts(config, count, "moe_intermediate_size", routing)?;
    Ok(Some(
        moe.with_shared_width(shared_width(config, "n_shared_experts")?)
            .with_groups_scored_by_two(),
    ))
}
