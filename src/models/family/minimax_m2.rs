//! MiniMax-M2: norms over all query and key heads together, partial RoPE, and sigmoid scores with a
//! correction bias.

use super::Family;
use super::moe::{experts, require_scoring, top_k};
use crate::checkpoint::Fields;
use crate::format::Scoring;
use crate::models::architecture::{Architecture, AttentionConfig, MlpConfig, QkNorm};
use crate::nn::MoeConfig;
use candle_core::Result;
use serde_json::{Value, json};

pub(super) const FAMILY: Family =
    Family { model_types: &["minimax_m2"], defaults, moe, architecture: Some(architecture) };

fn defaults(config: &Value) -> Value {
    // Published configs give the rotated channels as a count.
    let head_dim = config["head_dim"].as_f64().unwrap_or(128.);
    let rotated_share = config["rotary_dim"].as_f64().map(|channels| channels / head_dim);
    json!({
        "vocab_size": 200064, "hidden_size": 3072, "intermediate_size": 1536,
        "num_hidden_layers": 62, "num_attention_heads": 48, "num_key_value_heads": 8,
        "head_dim": 128, "max_position_embeddings": 196608, "rope_theta": 5e6,
        "partial_rotary_factor": rotated_share,
        "num_local_experts": 256, "num_experts_per_tok": 8,
    })
}

fn moe(config: &Value, _: usize) -> Result<Option<MoeConfig>> {
    require_scoring(config, "sigmoid")?;
    let routing = top_k(config)?.with_scoring(Scoring::Sigmoid).with_renormalize(true);
    let count = config.key_or_alias("num_local_experts", "num_experts");
    Ok(Some(experts(config, count, "intermediate_size", routing)?.with_correction_bias(true)))
}

fn architecture(config: &Value) -> Result<Architecture> {
    // `defaults` cannot refuse it.
    config.optional_positive("rotary_dim")?;
    let attention = AttentionConfig::grouped_with_partial_rope(config, QkNorm::AllHeads)?;
    Architecture::uniform(
        config,
        attention,
        MlpConfig::new(config)?.with_moe_name("block_sparse_moe"),
    )
}
