//! Qwen3-Next and Coder-Next: Qwen3.5's layers with DeltaNet's projections interleaved, and
//! Qwen2-MoE's block.

use super::{Family, qwen2_moe, qwen3_5};
use crate::checkpoint::with_defaults;
use serde_json::json;

pub(super) const FAMILY: Family = Family {
    model_types: &["qwen3_next"],
    defaults: |config| {
        let own = json!({
            "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632,
            "num_hidden_layers": 48, "num_key_value_heads": 2, "moe_intermediate_size": 512,
            "num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": true,
            "shared_expert_intermediate_size": 512, "decoder_sparse_step": 1,
        });
        with_defaults(own, (qwen3_5::FAMILY.defaults)(config))
    },
    moe: qwen2_moe::moe,
    architecture: Some(|config| qwen3_5::hybrid(config, true)),
};
