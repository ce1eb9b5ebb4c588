//! DeepSeek-V4: scores are `sqrt(softplus)`, gate and up are clamped, and the router's `bias` only
//! moves the choice.

use super::Family;
use super::moe::{experts_with, layer_entry, scaled_top_k};
use crate::checkpoint::Fields;
use crate::format::{MlpActivation, Scoring};
use crate::models::architecture::activation;
use crate::nn::MoeConfig;
use candle_core::{Result, bail};
use serde_json::{Value, json};

pub(super) const FAMILY: Family = Family {
    model_types: &["deepseek_v4"],
    defaults: |_| {
        json!({
            "num_hidden_layers": 43, "num_hash_layers": 3, "moe_intermediate_size": 2048,
            "n_routed_experts": 256, "num_experts_per_tok": 6, "scoring_func": "sqrtsoftplus",
            "routed_scaling_factor": 1.5, "swiglu_limit": 10,
        })
    },
    moe,
    architecture: None,
};

fn moe(config: &Value, layer: usize) -> Result<Option<MoeConfig>> {
    let routes_by_token_id =
        match layer_entry::<String>(config, "mlp_layer_types", layer)?.as_deref() {
            None => layer < config.required("num_hash_layers")?,
            Some("hash_moe") => true,
            Some("moe") => false,
            Some(other) => bail!("`mlp_layer_types` has `{other}`; expected hash_moe or moe"),
        };
    if routes_by_token_id {
        bail!(
            "layer {layer} is a hash layer, which picks experts by token id and so needs ids from \
             the caller; load `Experts` with the config of a later layer, which has the same sizes"
        )
    }
    let scoring = match config.required::<String>("scoring_func")?.as_str() {
        "sqrtsoftplus" => Scoring::SqrtSoftplus,
        "sigmoid" => Scoring::Sigmoid,
        other => bail!("`scoring_func` is `{other}`; expected sqrtsoftplus or sigmoid"),
    };
    let routing = scaled_top_k(config)?.with_scoring(scoring).with_renormalize(true);
    let clamped = MlpActivation::new(activation(config, "hidden_act")?)
        .with_limit(config.positive("swiglu_limit")? as f32);
    let count = config.key_or_alias("n_routed_experts", "num_local_experts");
    let moe = experts_with(config, count, "moe_intermediate_size", routing, clamped)?;
    let shared_width = moe.expert_width();
    Ok(Some(
        moe.with_shared_width(shared_width)
            .with_shared_bias(config.flag("mlp_bias")?)
            .with_correction_bias_name("gate.bias"),
    ))
}
