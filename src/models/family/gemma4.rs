//! Gemma 4: norms before and after each branch, and window and global layers that differ in their
//! heads and their RoPE. Some sizes have experts beside the MLP. Others have embeddings for each
//! layer, and late layers that read the keys and values of earlier ones.

use super::Family;
use super::moe::experts_with;
use crate::checkpoint::Fields;
use crate::format::Routing;
use crate::format::limits::{MAX_EXPERTS, MAX_FEATURES, MAX_HEAD_WIDTH, MAX_HEADS, MAX_TOP_K};
use crate::models::architecture::{
    Architecture, AttentionConfig, BranchConfig, GroupedSizes, LayerInputSizes, MixerConfig,
    MlpConfig, Multipliers, PostNorm, QkNorm, Rope, Values, activation, hidden_size,
    windows_by_layer,
};
use crate::nn::MoeConfig;
use candle_core::{Result, bail};
use serde_json::{Value, json};

pub(super) const FAMILY: Family = Family {
    model_types: &["gemma4_text", "gemma4", "gemma4_unified_text", "gemma4_unified"],
    defaults,
    moe,
    architecture: Some(architecture),
};

fn defaults(config: &Value) -> Value {
    let is_unified = config["model_type"].as_str().is_some_and(|name| name.contains("unified"));
    let (context, window, layer_input) =
        if is_unified { (262144, 1024, 0) } else { (131072, 512, 256) };
    json!({
        "vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216,
        "num_hidden_layers": 30, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "global_head_dim": 512, "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": context, "sliding_window": window, "tie_word_embeddings": true,
        "hidden_size_per_layer_input": layer_input, "vocab_size_per_layer_input": 262144,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {
                "rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25,
            },
        },
    })
}

/// Its modules lie in the layer itself.
fn moe(config: &Value, _: usize) -> Result<Option<MoeConfig>> {
    if !config.flag("enable_moe_block")? {
        return Ok(None);
    }
    let most = config.size("num_experts", MAX_EXPERTS)?.min(MAX_TOP_K);
    let routing = Routing::top_k(config.size("top_k_experts", most)?).with_renormalize(true);
    let width = config.key_or_alias("expert_intermediate_size", "moe_intermediate_size");
    let function = activation(config, "hidden_activation")?;
    let moe = experts_with(config, "num_experts", width, routing, function)?
        .with_modules(&["router", "experts"])
        .with_router_name("router.proj")
        .with_router_norm("router.scale", config.positive("rms_norm_eps")?)
        .with_expert_scales("router.per_expert_scale");
    Ok(Some(moe))
}

fn architecture(config: &Value) -> Result<Architecture> {
    if let Some(name) = config.text("use_bidirectional_attention")?.filter(|name| name != "vision")
    {
        bail!("`use_bidirectional_attention` is `{name}`; expected vision or null, for causal text")
    }
    let window = config.optional_size("sliding_window", usize::MAX)?;
    let mut windows = windows_by_layer(config, window, |layer| Ok(layer % 6 != 5))?;
    // As in transformers, the last layer is global whatever the config says.
    windows.last_mut().into_iter().for_each(|last| *last = None);
    let (mlp, layer_inputs) =
        (MlpConfig::with_activation(config, "hidden_activation")?, layer_inputs(config)?);
    let layer = |index: usize| {
        let shares_layer = shared_layer(config, &windows, index)?;
        let is_wide = shares_layer.is_some() && config.flag("use_double_wide_mlp")?;
        let mlp = MlpConfig { width: if is_wide { 2 * mlp.width } else { mlp.width }, ..mlp };
        let attention = attention(config, index, windows[index], shares_layer)?;
        Ok(branches(attention, mlp, layer_inputs.map(|sizes| sizes.width)))
    };
    let embedding = (hidden_size(config)? as f64).sqrt();
    Ok(Architecture {
        multipliers: Multipliers { embedding, ..Multipliers::NONE },
        logit_cap: config.optional_positive("final_logit_softcapping")?,
        layer_inputs,
        ..Architecture::new(config, (0..windows.len()).map(layer).collect::<Result<_>>()?)?
    })
}

fn branches(attention: AttentionConfig, mlp: MlpConfig, input: Option<usize>) -> Vec<BranchConfig> {
    let branch = |norm, mixer, name, is_last: bool| {
        let post_norm = Some(PostNorm { name, scalar: is_last.then_some("layer_scalar") });
        BranchConfig { norm, mixer, post_norm }
    };
    let feed_forward = MixerConfig::MlpBesideExperts(mlp);
    let mut branches = vec![
        branch(Some("input_layernorm"), attention.into(), "post_attention_layernorm", false),
        branch(
            Some("pre_feedforward_layernorm"),
            feed_forward,
            "post_feedforward_layernorm",
            input.is_none(),
        ),
    ];
    let mixer = input.map(|width| MixerConfig::LayerInput(width, mlp.activation));
    branches.extend(mixer.map(|mixer| branch(None, mixer, "post_per_layer_input_norm", true)));
    branches
}

fn attention(
    config: &Value,
    layer: usize,
    window: Option<usize>,
    shares_layer: Option<usize>,
) -> Result<AttentionConfig> {
    let keys = &layer_keys(config, layer, window.is_none())?;
    let from_keys = window.is_none() && config.flag("attention_k_eq_v")?;
    let values = if from_keys { Values::NormedKeys } else { Values::Normed };
    let sizes = GroupedSizes { values, shares_layer, ..GroupedSizes::new(keys, QkNorm::PerHead)? };
    let attention =
        AttentionConfig::grouped_with(keys, sizes, Rope::new(keys, sizes.width, false)?)?;
    Ok(AttentionConfig { scale: 1., window, ..attention.with_attention_bias(config)? })
}

/// The keys of one layer's attention, as a family with one kind of layer would spell them.
fn layer_keys(config: &Value, layer: usize, is_global: bool) -> Result<Value> {
    const HEADS: [&str; 2] = ["head_dim", "num_key_value_heads"];
    let kind = if is_global { "full_attention" } else { "sliding_attention" };
    let rope_key = config.key_or_alias("rope_parameters", "rope_scaling");
    let Some(rope) = config[rope_key].object(kind)? else {
        bail!("`{rope_key}` has no `{kind}`; expected settings for each kind of layer")
    };
    let mut keys = json!({"rope_parameters": rope});
    let common = ["hidden_size", "num_attention_heads", "max_position_embeddings", "rope_theta"];
    common.into_iter().chain(HEADS).for_each(|key| keys[key] = config[key].clone());
    // Newer configs list the layers that differ, and older ones have keys for the global layers.
    if config.get("per_layer_config").is_none() && is_global {
        keys[HEADS[0]] = config.size("global_head_dim", MAX_HEAD_WIDTH)?.into();
        let heads = config.optional_size("num_global_key_value_heads", MAX_HEADS)?;
        if heads.is_some() && config.flag("attention_k_eq_v")? {
            keys[HEADS[1]] = heads.into();
        }
    }
    for (name, own) in config.entries("per_layer_config")? {
        let (Ok(index), Some(own)) = (name.parse::<usize>(), own.as_object()) else {
            bail!("`per_layer_config` has `{name}`; expected a layer's number, with its keys")
        };
        for (key, value) in own.iter().filter(|_| index == layer) {
            if !HEADS.contains(&key.as_str()) {
                bail!("`per_layer_config` sets `{key}`; expected only {}", HEADS.join(" and "))
            }
            keys[key] = value.clone();
        }
    }
    Ok(keys)
}

/// Each of the last `num_kv_shared_layers` reads the last layer of its kind before them.
fn shared_layer(config: &Value, windows: &[Option<usize>], layer: usize) -> Result<Option<usize>> {
    let count: usize = config.optional("num_kv_shared_layers")?.unwrap_or(0);
    let own = &windows[..windows.len().saturating_sub(count)];
    match own.iter().rposition(|&window| window == windows[layer]) {
        _ if layer < own.len() => Ok(None),
        None => bail!(
            "`num_kv_shared_layers` is {count}; expected it to leave layer {layer} an earlier one \
             of its kind to read"
        ),
        source => Ok(source),
    }
}

fn layer_inputs(config: &Value) -> Result<Option<LayerInputSizes>> {
    const WIDTH: &str = "hidden_size_per_layer_input";
    if config.optional(WIDTH)?.unwrap_or(0usize) == 0 {
        return Ok(None);
    }
    let (rows, tokens) = (
        config.size("vocab_size_per_layer_input", MAX_FEATURES)?,
        config.size("vocab_size", MAX_FEATURES)?,
    );
    if rows < tokens {
        bail!("`vocab_size_per_layer_input` is {rows}; expected a row for each of {tokens} tokens")
    }
    Ok(Some(LayerInputSizes { rows, width: config.size(WIDTH, MAX_HEAD_WIDTH)? }))
}
