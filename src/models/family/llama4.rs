//! Llama 4: the sigmoid of a router logit scales the expert's input, and there is a shared expert.

use super::Family;
use super::moe::{experts, top_k};
use crate::checkpoint::Fields;
use crate::format::Scoring;
use crate::nn::MoeConfig;
use candle_core::Result;
use serde_json::{Value, json};

pub(super) const FAMILY: Family = Family {
    model_types: &["llama4_text", "llama4"],
    defaults: |_| {
        json!({
            "hidden_size": 5120, "num_hidden_layers": 48, "intermediate_size": 8192,
            "num_local_experts": 16, "num_experts_per_tok": 1, "interleave_moe_layer_step": 1,
        })
    },
    moe,
    architecture: None,
};

fn moe(config: &Value, layer: usize) -> Result<Option<MoeConfig>> {
    let has_experts = match config.optional::<Vec<usize>>("moe_layers")? {
        Some(layers) => layers.contains(&layer),
        None => (layer + 1).is_multiple_of(config.size("interleave_moe_layer_step", usize::MAX)?),
    };
    if !has_experts {
        return Ok(None);
    }
    let routing = top_k(config)?.with_scoring(Scoring::Sigmoid).with_weight_on_input(true);
    let moe = experts(config, "num_local_experts", "intermediate_size", routing)?;
    let shared_width = moe.expert_width();
    Ok(Some(moe.with_shared_width(shared_width).with_shared_name("shared_expert")))
}
