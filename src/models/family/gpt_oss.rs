//! gpt-oss: biases everywhere, a clamped SwiGLU over interleaved rows, attention sinks, and a
//! sliding window in every other layer.

use super::Family;
use super::moe::{experts_with, top_k};
use crate::checkpoint::Fields;
use crate::format::MlpActivation;
use crate::models::architecture::{
    Architecture, AttentionConfig, MlpConfig, QkNorm, windows_by_layer,
};
use crate::nn::MoeConfig;
use candle_core::Result;
use candle_nn::Activation;
use serde_json::{Value, json};

pub(super) const FAMILY: Family = Family {
    model_types: &["gpt_oss"],
    defaults: |_| {
        json!({
            "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880,
            "num_hidden_layers": 36, "num_attention_heads": 64, "num_key_value_heads": 8,
            "head_dim": 64, "attention_bias": true, "sliding_window": 128, "rms_norm_eps": 1e-5,
            "max_position_embeddings": 131072, "rope_theta": 150000,
            "rope_parameters": {
                "rope_type": "yarn", "factor": 32, "truncate": false,
                "original_max_position_embeddings": 4096,
            },
            "num_local_experts": 128, "num_experts_per_tok": 4,
            "swiglu_alpha": 1.702, "swiglu_limit": 7,
        })
    },
    moe,
    architecture: Some(architecture),
};

fn moe(config: &Value, _: usize) -> Result<Option<MoeConfig>> {
    // A softmax over the chosen logits equals a renormalized softmax over all.
    let routing = top_k(config)?.with_renormalize(true);
    let count = config.key_or_alias("num_local_experts", "num_experts");
    let moe = experts_with(config, count, "intermediate_size", routing, swiglu(config)?)?;
    Ok(Some(moe.with_interleaved_gate_up(true).with_expert_bias(true).with_router_bias(true)))
}

/// `(up + 1) * gate * sigmoid(alpha * gate)`, with gate and up clamped first.
pub(super) fn swiglu(config: &Value) -> Result<MlpActivation> {
    Ok(MlpActivation::new(Activation::Silu)
        .with_alpha(config.positive("swiglu_alpha")? as f32)
        .with_limit(config.positive("swiglu_limit")? as f32)
        .with_up_offset(1.))
}

fn architecture(config: &Value) -> Result<Architecture> {
    let window = config.optional_size("sliding_window", usize::MAX)?;
    let windows = windows_by_layer(config, window, |layer| Ok(layer.is_multiple_of(2)))?;
    let attention = AttentionConfig::grouped(config, QkNorm::None)?.with_attention_bias(config)?;
    let attention = AttentionConfig { has_sinks: true, ..attention };
    Architecture::with_windows(config, &windows, attention, MlpConfig::new(config)?)
}
