//! DeepSeek-V2: latent attention, softmax routing with optional groups, and shared experts.

use super::Family;
use super::moe::{
    experts, grouped_top_k, is_leading_dense_layer, require_scoring, scaled_top_k, shared_width,
};
use crate::checkpoint::Fields;
use crate::models::architecture::{Architecture, AttentionConfig, MlpConfig};
use crate::nn::MoeConfig;
use candle_core::{Result, bail};
use serde_json::{Value, json};

pub(super) const FAMILY: Family = Family {
    model_types: &["deepseek_v2"],
    defaults: |_| {
        json!({
            "vocab_size": 102400, "moe_intermediate_size": 1407, "n_routed_experts": 64,
            "n_shared_experts": 2, "routed_scaling_factor": 1, "topk_method": "greedy",
            "q_lora_rank": 1536, "kv_lora_rank": 512,
            "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
        })
    },
    moe,
    architecture: Some(architecture),
};

fn moe(config: &Value, layer: usize) -> Result<Option<MoeConfig>> {
    if is_leading_dense_layer(config, layer)? {
        return Ok(None);
    }
    require_scoring(config, "softmax")?;
    if config.flag("norm_topk_prob")? {
        bail!(
            "`norm_topk_prob` is true, which in deepseek_v2 transformers ignores and vLLM obeys; set \
             it to false for transformers' output, or give `MoeConfig::new` the `Routing` that the \
             model was trained with"
        )
    }
    let routing = match config.required::<String>("topk_method")?.as_str() {
        "greedy" => scaled_top_k(config)?,
        "group_limited_greedy" => grouped_top_k(config)?,
        other => bail!("`topk_method` is `{other}`; expected greedy or group_limited_greedy"),
    };
    let count = config.key_or_alias("n_routed_experts", "num_experts");
    let moe = experts(config, count, "moe_intermediate_size", routing)?;
    let moe = moe.with_shared_width(shared_width(config, "n_shared_experts")?);
    Ok(Some(moe.with_shared_bias(config.flag("mlp_bias")?)))
}

fn architecture(config: &Value) -> Result<Architecture> {
    let attention = AttentionConfig::latent(config, true)?.with_attention_bias(config)?;
    Architecture::uniform(config, attention, MlpConfig::new(config)?.with_mlp_bias(config)?)
}
