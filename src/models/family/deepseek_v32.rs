//! DeepSeek-V3.2: V3's block, in the layers that `mlp_layer_types` names.

use super::moe::is_listed_dense;
use super::{Family, deepseek_v3};
use crate::checkpoint::with_defaults;
use crate::nn::MoeConfig;
use candle_core::Result;
use serde_json::{Value, json};

pub(super) const FAMILY: Family =
    Family { model_types: &["deepseek_v32"], defaults, moe, architecture: None };

fn defaults(config: &Value) -> Value {
    with_defaults(
        json!({"num_local_experts": config["num_experts"]}),
        (deepseek_v3::FAMILY.defaults)(config),
    )
}

pub(super) fn moe(config: &Value, layer: usize) -> Result<Option<MoeConfig>> {
    match is_listed_dense(config, layer)? {
        Some(is_dense) => (!is_dense).then(|| deepseek_v3::block(config)).transpose(),
        None => deepseek_v3::moe(config, layer),
    }
}
