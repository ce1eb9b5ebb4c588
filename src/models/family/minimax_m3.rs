//! MiniMax-M3: MiniMax-M2's routing, gpt-oss's activation, and a shared expert.

use super::moe::{experts_with, is_listed_dense, layer_entry, require_scoring, scaled_top_k};
use super::{Family, gpt_oss};
use crate::checkpoint::Fields;
use crate::format::Scoring;
use crate::nn::MoeConfig;
use candle_core::Result;
use serde_json::{Value, json};

pub(super) const FAMILY: Family = Family {
    model_types: &["minimax_m3_vl_text", "minimax_m3_vl"],
    defaults: |_| {
        json!({
            "hidden_size": 6144, "num_hidden_layers": 60, "intermediate_size": 3072,
            "num_local_experts": 128, "num_experts_per_tok": 4, "routed_scaling_factor": 2,
            "shared_intermediate_size": 3072, "swiglu_alpha": 1.702, "swiglu_limit": 7,
        })
    },
    moe,
    architecture: None,
};

fn moe(config: &Value, layer: usize) -> Result<Option<MoeConfig>> {
    let is_dense = match is_listed_dense(config, layer)? {
        Some(is_dense) => is_dense,
        None => layer_entry::<u32>(config, "moe_layer_freq", layer)? == Some(0),
    };
    if is_dense {
        return Ok(None);
    }
    require_scoring(config, "sigmoid")?;
    let routing = scaled_top_k(config)?.with_scoring(Scoring::Sigmoid).with_renormalize(true);
    let count = config.key_or_alias("num_local_experts", "num_experts");
    let moe = experts_with(config, count, "intermediate_size", routing, gpt_oss::swiglu(config)?)?;
    Ok(Some(
        moe.with_shared_width(config.required("shared_intermediate_size")?)
            .with_correction_bias(true),
    ))
}
