//! Mixtral: softmax routing in every layer, and an optional sliding window.

use super::Family;
use super::moe::{experts, top_k};
use crate::checkpoint::Fields;
use crate::models::architecture::{Architecture, AttentionConfig, MlpConfig, QkNorm};
use crate::nn::MoeConfig;
use candle_core::Result;
use serde_json::{Value, json};

pub(super) const FAMILY: Family = Family {
    model_types: &["mixtral"],
    defaults: |_| {
        json!({
            "intermediate_size": 14336, "num_key_value_heads": 8, "rms_norm_eps": 1e-5,
            "max_position_embeddings": 131072, "rope_theta": 1e6,
            "num_local_experts": 8, "num_experts_per_tok": 2,
        })
    },
    moe,
    architecture: Some(architecture),
};

fn moe(config: &Value, _: usize) -> Result<Option<MoeConfig>> {
    let count = config.key_or_alias("num_local_experts", "num_experts");
    experts(config, count, "intermediate_size", top_k(config)?.with_renormalize(true)).map(Some)
}

fn architecture(config: &Value) -> Result<Architecture> {
    let window = config.optional_size("sliding_window", usize::MAX)?;
    let attention = AttentionConfig::grouped(config, QkNorm::None)?.with_window(window);
    Architecture::uniform(
        config,
        attention,
        MlpConfig::new(config)?.with_moe_name("block_sparse_moe"),
    )
}
