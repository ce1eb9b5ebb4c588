//! GLM-5: DeepSeek-V3.2's block.

use super::{Family, deepseek_v32};
use serde_json::json;

pub(super) const FAMILY: Family = Family {
    model_types: &["glm_moe_dsa"],
    defaults: |config| {
        json!({
            "hidden_size": 6144, "num_hidden_layers": 78, "moe_intermediate_size": 2048,
            "n_routed_experts": 256, "num_local_experts": config["num_experts"],
            "n_shared_experts": 1, "num_experts_per_tok": 8, "n_group": 1, "topk_group": 1,
            "norm_topk_prob": true, "routed_scaling_factor": 2.5, "first_k_dense_replace": 3,
        })
    },
    moe: deepseek_v32::moe,
    architecture: None,
};
