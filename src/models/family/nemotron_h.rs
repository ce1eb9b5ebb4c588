//! Nemotron-H and Nemotron 3: DeepSeek-V3's routing, experts without a gate, and optional latent
//! projections around the routed ones.

use super::moe::{experts_with, layer_entry};
use super::{Family, deepseek_v3};
use crate::checkpoint::Fields;
use crate::format::limits::MAX_FEATURES;
use crate::models::architecture::activation;
use crate::nn::MoeConfig;
use candle_core::Result;
use serde_json::{Value, json};

pub(super) const FAMILY: Family =
    Family { model_types: &["nemotron_h"], defaults, moe, architecture: None };

fn defaults(config: &Value) -> Value {
    // Older configs give each layer a letter, and newer ones leave out the number of layers.
    let kind = |letter| if letter == 'E' { "moe" } else { "other" };
    let pattern = config["hybrid_override_pattern"].as_str().unwrap_or("ME*-");
    let kinds = match config.field(config.key_or_alias("layers_block_type", "layer_types")) {
        Some(kinds) => kinds.clone(),
        None => pattern.trim().to_ascii_uppercase().chars().map(kind).collect(),
    };
    json!({
        "num_hidden_layers": kinds.as_array().map(Vec::len), "layer_types": kinds,
        "mlp_hidden_act": "relu2", "moe_intermediate_size": 7688, "n_routed_experts": 8,
        "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "norm_topk_prob": true,
        "routed_scaling_factor": 1, "moe_shared_expert_intermediate_size": 7688,
    })
}

fn moe(config: &Value, layer: usize) -> Result<Option<MoeConfig>> {
    // `defaults` cannot refuse it.
    config.text("hybrid_override_pattern")?;
    let kinds = config.key_or_alias("layers_block_type", "layer_types");
    if layer_entry::<String>(config, kinds, layer)?.as_deref() != Some("moe") {
        return Ok(None);
    }
    let count = config.key_or_alias("n_routed_experts", "num_local_experts");
    let (routing, function) =
        (deepseek_v3::routing(config)?, activation(config, "mlp_hidden_act")?);
    let moe = experts_with(config, count, "moe_intermediate_size", routing, function)?
        .with_gate_projection(false)
        .with_correction_bias(true)
        .with_shared_width(config.size("moe_shared_expert_intermediate_size", MAX_FEATURES)?)
        .with_shared_bias(config.flag("mlp_bias")?);
    Ok(Some(match config.optional_size("moe_latent_size", MAX_FEATURES)? {
        Some(size) => moe.with_latent_projections(size, "fc1_latent_proj", "fc2_latent_proj"),
        None => moe,
    }))
}
