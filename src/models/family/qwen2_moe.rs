//! Qwen1.5-MoE and Qwen2-MoE: Qwen2's attention, and a shared expert under a sigmoid gate.

use super::{Family, qwen3, qwen3_moe};
use crate::checkpoint::Fields;
use crate::models::architecture::{
    Architecture, AttentionConfig, Bias, MlpConfig, QkNorm, windows_by_layer,
};
use crate::nn::MoeConfig;
use candle_core::Result;
use serde_json::{Value, json};

pub(super) const FAMILY: Family = Family {
    model_types: &["qwen2_moe"],
    defaults: |_| {
        json!({
            "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632,
            "num_hidden_layers": 24, "num_attention_heads": 16, "num_key_value_heads": 16,
            "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28,
            "qkv_bias": true, "moe_intermediate_size": 1408, "num_experts": 60,
            "num_experts_per_tok": 4, "shared_expert_intermediate_size": 5632,
            "decoder_sparse_step": 1,
        })
    },
    moe,
    architecture: Some(architecture),
};

pub(super) fn moe(config: &Value, layer: usize) -> Result<Option<MoeConfig>> {
    qwen3_moe::moe(config, layer)?.map(|moe| with_shared_expert(config, moe)).transpose()
}

pub(super) fn with_shared_expert(config: &Value, moe: MoeConfig) -> Result<MoeConfig> {
    Ok(moe
        .with_shared_width(config.required("shared_expert_intermediate_size")?)
        .with_shared_name("shared_expert")
        .with_shared_gate("shared_expert_gate"))
}

fn architecture(config: &Value) -> Result<Architecture> {
    let slides =
        |layer: usize| Ok(layer.is_multiple_of(2) && layer < config.required("max_window_layers")?);
    let windows = windows_by_layer(config, qwen3::window(config)?, slides)?;
    let input_bias = Bias::by_key(config, "qkv_bias")?;
    let attention =
        AttentionConfig { input_bias, ..AttentionConfig::grouped(config, QkNorm::None)? };
    Architecture::with_windows(config, &windows, attention, MlpConfig::new(config)?)
}
