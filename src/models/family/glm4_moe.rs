//! GLM-4.5 to 4.7: grouped-query attention with partial RoPE, and DeepSeek-V3's MoE block.

use super::{Family, deepseek_v3};
use crate::checkpoint::Fields;
use crate::models::architecture::{Architecture, AttentionConfig, Bias, MlpConfig, QkNorm};
use candle_core::Result;
use serde_json::{Value, json};

pub(super) const FAMILY: Family = Family {
    model_types: &["glm4_moe"],
    defaults: |_| {
        json!({
            "vocab_size": 151552, "intermediate_size": 10944, "num_hidden_layers": 46,
            "num_attention_heads": 96, "num_key_value_heads": 8, "rms_norm_eps": 1e-5,
            "max_position_embeddings": 131072, "partial_rotary_factor": 0.5,
            "moe_intermediate_size": 1408, "n_routed_experts": 128, "n_shared_experts": 1,
            "num_experts_per_tok": 8, "n_group": 1, "topk_group": 1, "norm_topk_prob": true,
            "routed_scaling_factor": 1, "first_k_dense_replace": 1,
        })
    },
    moe: deepseek_v3::moe,
    architecture: Some(architecture),
};

fn architecture(config: &Value) -> Result<Architecture> {
    let qk_norm = if config.flag("use_qk_norm")? { QkNorm::PerHead } else { QkNorm::None };
    let attention = AttentionConfig {
        input_bias: Bias::by_key(config, "attention_bias")?,
        ..AttentionConfig::grouped_with_partial_rope(config, qk_norm)?
    };
    Architecture::uniform(config, attention, MlpConfig::new(config)?)
}
