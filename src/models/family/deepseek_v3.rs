//! DeepSeek-V3, R1 and Kimi K2: latent attention, sigmoid scores with a correction bias, groups of
//! experts, and shared experts.

use super::Family;
use super::moe::{experts, grouped_top_k, is_leading_dense_layer, require_scoring, shared_width};
use crate::checkpoint::Fields;
use crate::format::{Routing, Scoring};
use crate::models::architecture::{Architecture, AttentionConfig, MlpConfig};
use crate::nn::MoeConfig;
use candle_core::Result;
use serde_json::{Value, json};

pub(super) const FAMILY: Family = Family {
    model_types: &["deepseek_v3", "kimi_k2", "kimi_k25"],
    defaults: |_| {
        json!({
            "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432,
            "num_hidden_layers": 61, "num_attention_heads": 128,
            "max_position_embeddings": 4096, "moe_intermediate_size": 2048,
            "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8,
            "n_group": 8, "topk_group": 4, "norm_topk_prob": true,
            "routed_scaling_factor": 2.5, "first_k_dense_replace": 3, "rope_interleave": true,
            "q_lora_rank": 1536, "kv_lora_rank": 512,
            "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
        })
    },
    moe,
    architecture: Some(architecture),
};

pub(super) fn moe(config: &Value, layer: usize) -> Result<Option<MoeConfig>> {
    (!is_leading_dense_layer(config, layer)?).then(|| block(config)).transpose()
}

/// The MoE block, which many later families have taken over.
pub(super) fn block(config: &Value) -> Result<MoeConfig> {
    let count = config.key_or_alias("n_routed_experts", "num_local_experts");
    Ok(experts(config, count, "moe_intermediate_size", routing(config)?)?
        .with_shared_width(shared_width(config, "n_shared_experts")?)
        .with_correction_bias(true))
}

pub(super) fn routing(config: &Value) -> Result<Routing> {
    require_scoring(config, "sigmoid")?;
    let routing = grouped_top_k(config)?.with_scoring(Scoring::Sigmoid);
    Ok(routing.with_renormalize(config.flag("norm_topk_prob")?))
}

pub(super) fn architecture(config: &Value) -> Result<Architecture> {
    let attention = AttentionConfig::latent(config, config.flag("rope_interleave")?)?;
    Architecture::uniform(config, attention.with_attention_bias(config)?, MlpConfig::new(config)?)
}
