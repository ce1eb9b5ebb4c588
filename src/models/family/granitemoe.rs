//! Granite MoE: stacked experts, and four multipliers in place of the usual scales.

use super::Family;
use super::moe::{experts, top_k};
use crate::checkpoint::Fields;
use crate::models::architecture::{Architecture, AttentionConfig, Multipliers, QkNorm};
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
    let attention = AttentionConfig {
        scale: config.positive("attention_multiplier")?,
        ..AttentionConfig::grouped(config, QkNorm::None)?.with_attention_bias(config)?
    };
    let multiplier = |key| config.optional_positive(key).map(|value| value.unwrap_or(1.));
    Ok(Architecture {
        moe_name: "block_sparse_moe",
        multipliers: Multipliers {
            embedding: multiplier("embedding_multiplier")?,
            residual: multiplier("residual_multiplier")?,
            logits: 1. / multiplier("logits_scaling")?,
        },
        ..Architecture::new(config, attention)?
    })
}
