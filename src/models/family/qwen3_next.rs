//! Qwen3-Next: Qwen2-MoE's block.

use super::{Family, qwen2_moe};
use serde_json::json;

pub(super) const FAMILY: Family = Family {
    model_types: &["qwen3_next"],
    defaults: |_| {
        json!({
            "hidden_size": 2048, "num_hidden_layers": 48, "moe_intermediate_size": 512,
            "num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": true,
            "shared_expert_intermediate_size": 512, "decoder_sparse_step": 1,
        })
    },
    moe: qwen2_moe::moe,
    architecture: None,
};
