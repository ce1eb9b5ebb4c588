//! Mistral Small 4: latent attention whose queries grow with the position, and DeepSeek-V3's block
//! with softmax scores and no correction bias.

use super::moe::{experts, grouped_top_k, is_leading_dense_layer, shared_width};
use super::{Family, ministral3};
use crate::checkpoint::Fields;
use crate::models::architecture::{Architecture, AttentionConfig, LatentSizes, MlpConfig, Rope};
use crate::nn::MoeConfig;
use candle_core::Result;
use serde_json::{Value, json};

pub(super) const FAMILY: Family = Family {
    model_types: &["mistral4"],
    defaults: |config| {
        json!({
            "vocab_size": 131072, "intermediate_size": 12288, "max_position_embeddings": 1048576,
            "q_lora_rank": 1024, "kv_lora_rank": 256,
            "qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 128,
            "rope_interleave": true, "rope_parameters": ministral3::yarn(config, 1e4, 128, 8192),
            "num_hidden_layers": 36, "moe_intermediate_size": 2048, "n_routed_experts": 128,
            "n_shared_experts": 1, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1,
            "norm_topk_prob": true, "routed_scaling_factor": 1,
        })
    },
    moe,
    architecture: Some(architecture),
};

fn moe(config: &Value, layer: usize) -> Result<Option<MoeConfig>> {
    if is_leading_dense_layer(config, layer)? {
        return Ok(None);
    }
    let routing = grouped_top_k(config)?.with_renormalize(config.flag("norm_topk_prob")?);
    let count = config.key_or_alias("n_routed_experts", "num_local_experts");
    let moe = experts(config, count, "moe_intermediate_size", routing)?;
    Ok(Some(
        moe.with_shared_width(shared_width(config, "n_shared_experts")?)
            .with_groups_scored_by_two(),
    ))
}

fn architecture(config: &Value) -> Result<Architecture> {
    let sizes = LatentSizes::new(config)?;
    let widths = (sizes.rope_width, sizes.plain_width + sizes.rope_width);
    let rope = Rope::of_part(config, widths, config.flag("rope_interleave")?)?;
    let attention = AttentionConfig::latent_with(config, sizes, rope.with_query_growth(config)?)?;
    Architecture::uniform(config, attention.with_attention_bias(config)?, MlpConfig::new(config)?)
}
