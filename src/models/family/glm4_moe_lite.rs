//! GLM-4.7-Flash: DeepSeek-V3's layers, with experts in those that `mlp_layer_types` names.

use super::moe::is_listed_dense;
use super::{Family, deepseek_v3};
use crate::nn::MoeConfig;
use candle_core::Result;
use serde_json::{Value, json};

pub(super) const FAMILY: Family = Family {
    model_types: &["glm4_moe_lite"],
    defaults: |_| {
        json!({
            "vocab_size": 154880, "hidden_size": 2048, "intermediate_size": 10240,
            "num_hidden_layers": 47, "num_attention_heads": 20, "rms_norm_eps": 1e-5,
            "max_position_embeddings": 202752, "moe_intermediate_size": 1536,
            "n_routed_experts": 64, "n_shared_experts": 1, "num_experts_per_tok": 4,
            "n_group": 1, "topk_group": 1, "norm_topk_prob": true, "routed_scaling_factor": 1.8,
            "rope_interleave": true, "q_lora_rank": 768, "kv_lora_rank": 512,
            "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256,
        })
    },
    moe,
    architecture: Some(deepseek_v3::architecture),
};

fn moe(config: &Value, layer: usize) -> Result<Option<MoeConfig>> {
    let is_dense = is_listed_dense(config, layer)?.unwrap_or(layer == 0);
    (!is_dense).then(|| deepseek_v3::block(config)).transpose()
}
