//! Qwen3.5 to 3.8 with experts: Qwen2-MoE's block in every layer, with weights that are always
//! renormalized.

use super::moe::{experts, top_k};
use super::{Family, qwen2_moe, qwen3_5};
use crate::checkpoint::with_defaults;
use crate::nn::MoeConfig;
use candle_core::Result;
use serde_json::{Value, json};

pub(super) const FAMILY: Family = Family {
    model_types: &["qwen3_5_moe_text", "qwen3_5_moe"],
    defaults: |config| {
        let own = json!({
            "hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2,
            "moe_intermediate_size": 512, "num_experts": 256, "num_experts_per_tok": 8,
            "shared_expert_intermediate_size": 512,
        });
        with_defaults(own, (qwen3_5::FAMILY.defaults)(config))
    },
    moe,
    architecture: qwen3_5::FAMILY.architecture,
};

fn moe(config: &Value, _: usize) -> Result<Option<MoeConfig>> {
    let routing = top_k(config)?.with_renormalize(true);
    let moe = experts(config, "num_experts", "moe_intermediate_size", routing)?;
    qwen2_moe::with_shared_expert(config, moe).map(Some)
}
