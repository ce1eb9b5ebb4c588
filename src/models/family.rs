//! The model types that the decoder knows, and transformers' defaults for their config keys.

use super::keys::Keys;
use candle_core::{Result, bail};
use serde_json::json;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    DeepseekV2,
    DeepseekV3,
    GraniteMoe,
    Llama,
    Mixtral,
    Qwen3,
    Qwen3Moe,
}

impl Family {
    const NAMED: [(&str, Self); 7] = [
        ("deepseek_v2", Self::DeepseekV2),
        ("deepseek_v3", Self::DeepseekV3),
        ("granitemoe", Self::GraniteMoe),
        ("llama", Self::Llama),
        ("mixtral", Self::Mixtral),
        ("qwen3", Self::Qwen3),
        ("qwen3_moe", Self::Qwen3Moe),
    ];

    pub(super) fn named(model_type: &str) -> Result<Self> {
        let Some((_, family)) = Self::NAMED.iter().find(|(name, _)| *name == model_type) else {
            let names = Self::NAMED.map(|(name, _)| name).join(", ");
            bail!("model_type `{model_type}` is not supported; expected one of {names}")
        };
        Ok(*family)
    }

    pub(super) fn is_deepseek(self) -> bool {
        matches!(self, Self::DeepseekV2 | Self::DeepseekV3)
    }

    pub(super) fn fill_in_defaults(self, keys: Keys) -> Result<Keys> {
        let own = match self {
            Self::DeepseekV2 => json!({
                "vocab_size": 102400, "moe_intermediate_size": 1407, "n_routed_experts": 64,
                "n_shared_experts": 2, "routed_scaling_factor": 1, "topk_method": "greedy",
            }),
            Self::DeepseekV3 => json!({
                "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432,
                "num_hidden_layers": 61, "num_attention_heads": 128,
                "max_position_embeddings": 4096, "moe_intermediate_size": 2048,
                "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8,
                "n_group": 8, "topk_group": 4, "norm_topk_prob": true,
                "routed_scaling_factor": 2.5, "first_k_dense_replace": 3, "rope_interleave": true,
            }),
            Self::GraniteMoe => json!({
                "num_local_experts": 8, "num_experts_per_tok": 2, "attention_multiplier": 1,
            }),
            Self::Llama => json!({}),
            Self::Mixtral => json!({
                "intermediate_size": 14336, "num_key_value_heads": 8, "rms_norm_eps": 1e-5,
                "max_position_embeddings": 131072, "rope_theta": 1e6,
                "num_local_experts": 8, "num_experts_per_tok": 2,
            }),
            Self::Qwen3 => json!({
                "vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32,
                "head_dim": 128, "max_position_embeddings": 32768,
                "sliding_window": 4096, "max_window_layers": 28,
            }),
            Self::Qwen3Moe => json!({
                "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144,
                "num_hidden_layers": 24, "num_key_value_heads": 4,
                "max_position_embeddings": 32768, "sliding_window": 4096,
                "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8,
                "decoder_sparse_step": 1,
            }),
        };
        keys.with_defaults(own)?.with_defaults(json!({
            "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008,
            "num_hidden_layers": 32, "num_attention_heads": 32, "hidden_act": "silu",
            "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
            "q_lora_rank": 1536, "kv_lora_rank": 512,
            "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
        }))
    }

    /// The key that counts the experts. transformers lets a second name override the usual one.
    pub(super) fn experts_key(self, keys: &Keys) -> &'static str {
        let (usual, alias) = match self {
            Self::DeepseekV2 => ("n_routed_experts", "num_experts"),
            Self::DeepseekV3 => ("n_routed_experts", "num_local_experts"),
            Self::Qwen3Moe => ("num_experts", "num_local_experts"),
            Self::Mixtral => ("num_local_experts", "num_experts"),
            _ => return "num_local_experts",
        };
        if keys.has(alias) { alias } else { usual }
    }
}
