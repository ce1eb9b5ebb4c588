//! Qwen3-MoE: Qwen3's attention, and softmax routing in some or all layers.

use super::moe::{experts, top_k};
use super::{Family, qwen3};
use crate::checkpoint::Fields;
use crate::models::architecture::{Architecture, AttentionConfig, MlpConfig, QkNorm};
use crate::nn::MoeConfig;
use candle_core::Result;
use serde_json::{Value, json};

pub(super) const FAMILY: Family = Family {
    model_types: &["qwen3_moe"],
    defaults: |_| {
        json!({
            "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144,
            "num_hidden_layers": 24, "num_key_value_heads": 4,
            "max_position_embeddings": 32768, "sliding_window": 4096,
            "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8,
            "decoder_sparse_step": 1,
        })
    },
    moe,
    architecture: Some(architecture),
};

pub(super) fn moe(config: &Value, layer: usize) -> Result<Option<MoeConfig>> {
    let count = config.key_or_alias("num_experts", "num_local_experts");
    let dense_layers: Vec<usize> = config.optional("mlp_only_layers")?.unwrap_or_default();
    if config.required::<usize>(count)? == 0
        || dense_layers.contains(&layer)
        || !(layer + 1).is_multiple_of(config.size("decoder_sparse_step", usize::MAX)?)
    {
        return Ok(None);
    }
    let routing = top_k(config)?.with_renormalize(config.flag("norm_topk_prob")?);
    experts(config, count, "moe_intermediate_size", routing).map(Some)
}

fn architecture(config: &Value) -> Result<Architecture> {
    let attention = AttentionConfig::grouped(config, QkNorm::PerHead)?
        .with_attention_bias(config)?
        .with_window(qwen3::window(config)?);
    Architecture::uniform(config, attention, MlpConfig::new(config)?)
}
