//! ERNIE 4.5: softmax scores with a correction bias, and shared experts.

use super::Family;
use super::moe::{experts, shared_width};
use crate::checkpoint::Fields;
use crate::format::Routing;
use crate::format::limits::MAX_TOP_K;
use crate::nn::MoeConfig;
use candle_core::Result;
use serde_json::{Value, json};

pub(super) const FAMILY: Family = Family {
    model_types: &["ernie4_5_moe"],
    defaults: |_| {
        json!({
            "hidden_size": 2560, "num_hidden_layers": 28, "moe_intermediate_size": 1536,
            "moe_num_experts": 64, "moe_num_shared_experts": 2, "moe_k": 6,
            "moe_layer_start_index": 1, "moe_layer_end_index": -1, "moe_layer_interval": 1,
        })
    },
    moe,
    architecture: None,
};

fn moe(config: &Value, layer: usize) -> Result<Option<MoeConfig>> {
    // An end of -1 stands for the last layer.
    let end = usize::try_from(config.required::<i64>("moe_layer_end_index")?).unwrap_or(layer);
    if !(config.required("moe_layer_start_index")?..=end).contains(&layer)
        || !(layer + 1).is_multiple_of(config.size("moe_layer_interval", usize::MAX)?)
    {
        return Ok(None);
    }
    let chosen = config.size(config.key_or_alias("moe_k", "num_experts_per_tok"), MAX_TOP_K)?;
    let routing = Routing::top_k(chosen).with_renormalize(true);
    let count = config.key_or_alias("moe_num_experts", "num_experts");
    let moe = experts(config, count, "moe_intermediate_size", routing)?
        .with_shared_width(shared_width(config, "moe_num_shared_experts")?)
        .with_shared_bias(config.flag("use_bias")?);
    Ok(Some(moe.with_correction_bias_name("moe_statics.e_score_correction_bias")))
}
