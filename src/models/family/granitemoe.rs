//! Granite MoE: stacked experts, and Granite's multipliers.

use super::moe::{experts, top_k};
use super::{Family, granite};
use crate::models::architecture::{Architecture, MlpConfig};
use crate::nn::MoeConfig;
use candle_core::Result;
use serde_json::{Value, json};

pub(super) const FAMILY: Family = Family {
    model_types: &["granitemoe"],
    defaults: |_| {
        json!({
            "num_local_experts": 8, "num_experts_per_tok": 2, "attention_multiplier": 1,
        })
    },
    moe,
    architecture: Some(architecture),
};

fn moe(config: &Value, _: usize) -> Result<Option<MoeConfig>> {
    // A softmax over the chosen logits equals a renormalized softmax over all.
    let routing = top_k(config)?.with_renormalize(true);
    experts(config, "num_local_experts", "intermediate_size", routing).map(Some)
}

fn architecture(config: &Value) -> Result<Architecture> {
    granite::with_mlp(config, MlpConfig::new(config)?.with_moe_name("block_sparse_moe"))
}
