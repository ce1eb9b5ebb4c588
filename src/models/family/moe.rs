//! The config keys of MoE blocks that most families spell alike.

use crate::checkpoint::Fields;
use crate::format::limits::{MAX_EXPERTS, MAX_FEATURES, MAX_TOP_K};
use crate::format::{MlpActivation, Routing};
use crate::models::architecture::{activation, hidden_size};
use crate::nn::MoeConfig;
use candle_core::{Result, bail};
use serde::de::DeserializeOwned;
use serde_json::Value;

/// Routed experts with `hidden_act`. Their number and their width are under the keys given.
pub(super) fn experts(
    config: &Value,
    count: &str,
    width: &str,
    routing: Routing,
) -> Result<MoeConfig> {
    experts_with(config, count, width, routing, activation(config, "hidden_act")?)
}

/// [`experts`] for a family that does not follow `hidden_act`.
pub(super) fn experts_with(
    config: &Value,
    count: &str,
    width: &str,
    routing: Routing,
    activation: impl Into<MlpActivation>,
) -> Result<MoeConfig> {
    let (experts, width) = (config.size(count, MAX_EXPERTS)?, config.size(width, MAX_FEATURES)?);
    if routing.top_k > experts {
        bail!("`num_experts_per_tok` is {}; expected at most `{count}`, {experts}", routing.top_k)
    }
    let moe = MoeConfig::new(hidden_size(config)?, width, experts, routing);
    Ok(moe.with_activation(activation))
}

/// The best `num_experts_per_tok` of a softmax.
pub(super) fn top_k(config: &Value) -> Result<Routing> {
    Ok(Routing::top_k(config.size("num_experts_per_tok", MAX_TOP_K)?))
}

/// [`top_k`] with weights that are multiplied by `routed_scaling_factor`.
pub(super) fn scaled_top_k(config: &Value) -> Result<Routing> {
    Ok(top_k(config)?.with_scaling_factor(config.positive("routed_scaling_factor")? as f32))
}

/// [`scaled_top_k`] within the best `topk_group` of `n_group` groups of experts.
pub(super) fn grouped_top_k(config: &Value) -> Result<Routing> {
    let groups = config.size("n_group", MAX_EXPERTS)?;
    Ok(scaled_top_k(config)?.with_groups(groups, config.size("topk_group", groups)?))
}

/// The total width of `count` shared experts, each as wide as `moe_intermediate_size`.
pub(super) fn shared_width(config: &Value, count: &str) -> Result<usize> {
    let width = config.size("moe_intermediate_size", MAX_FEATURES)?;
    match config.optional::<usize>(count)? {
        None | Some(0) => Ok(0),
        Some(_) => Ok(config.size(count, MAX_FEATURES / width)? * width),
    }
}

/// Whether `layer` is one of the first `first_k_dense_replace`, which have no experts.
pub(super) fn is_leading_dense_layer(config: &Value, layer: usize) -> Result<bool> {
    Ok(layer < config.optional("first_k_dense_replace")?.unwrap_or(0))
}

/// The entry for `layer` in the list `key`, if the config has that list.
pub(super) fn layer_entry<T: DeserializeOwned>(
    config: &Value,
    key: &str,
    layer: usize,
) -> Result<Option<T>> {
    match config.optional::<Vec<T>>(key)? {
        Some(list) if list.len() <= layer => {
            bail!("`{key}` has {} entries; expected one for each layer", list.len())
        }
        list => Ok(list.map(|mut list| list.swap_remove(layer))),
    }
}

/// Whether `mlp_layer_types` says that `layer` has no experts, if the config has that list.
pub(super) fn is_listed_dense(config: &Value, layer: usize) -> Result<Option<bool>> {
    match layer_entry::<String>(config, "mlp_layer_types", layer)?.as_deref() {
        None => Ok(None),
        Some("dense") => Ok(Some(true)),
        Some("sparse") => Ok(Some(false)),
        Some(other) => bail!("`mlp_layer_types` has `{other}`; expected dense or sparse"),
    }
}

/// transformers ignores `scoring_func` in these families, and the publishers' code obeys it.
pub(super) fn require_scoring(config: &Value, expected: &str) -> Result<()> {
    match config.text("scoring_func")? {
        Some(other) if other != expected => {
            bail!("`scoring_func` is `{other}`; expected `{expected}` for this model type")
        }
        _ => Ok(()),
    }
}
