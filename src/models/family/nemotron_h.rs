//! Nemotron-H and Nemotron 3: a layer is one branch, of Mamba-2, attention without RoPE, an MLP or
//! a MoE block. The block has DeepSeek-V3's routing, experts without a gate, and optional latent
//! projections around the routed ones.

use super::moe::experts_with;
use super::{Family, deepseek_v3};
use crate::checkpoint::{Fields, non_finite};
use crate::format::limits::{MAX_FEATURES, MAX_LAYERS};
use crate::models::architecture::{
    Architecture, AttentionConfig, Bias, BranchConfig, GroupedSizes, Mamba2Config, MixerConfig,
    MlpConfig, Norm, QkNorm, Rope, ScanSizes, activation,
};
use crate::nn::MoeConfig;
use candle_core::{Result, bail};
use serde_json::{Value, json};

pub(super) const FAMILY: Family =
    Family { model_types: &["nemotron_h"], defaults, moe, architecture: Some(architecture) };

#[derive(Clone, Copy, PartialEq)]
enum Layer {
    Mamba,
    Attention,
    Mlp,
    Moe,
}

fn defaults(config: &Value) -> Value {
    // Newer configs leave out the number of layers. A faulty list is refused where it is read.
    let count = layers(config).map_or(MAX_LAYERS, |layers| layers.len());
    json!({
        "num_hidden_layers": count, "vocab_size": 131072, "intermediate_size": 21504,
        "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 4096,
        "layer_norm_epsilon": 1e-5, "mamba_num_heads": 128, "mamba_head_dim": 64, "n_groups": 8,
        "ssm_state_size": 128, "conv_kernel": 4, "use_conv_bias": true, "mamba_hidden_act": "silu",
        "mlp_hidden_act": "relu2", "moe_intermediate_size": 7688, "n_routed_experts": 8,
        "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "norm_topk_prob": true,
        "routed_scaling_factor": 1, "moe_shared_expert_intermediate_size": 7688,
    })
}

/// Older configs give each layer a letter, and newer ones a name.
fn layers(config: &Value) -> Result<Vec<Layer>> {
    const PATTERN: &str = "hybrid_override_pattern";
    let key = config.key_or_alias("layers_block_type", "layer_types");
    let (key, names) = match (config.optional::<Vec<String>>(key)?, config.text(PATTERN)?) {
        (Some(names), _) => (key, names),
        (None, letters) => {
            (PATTERN, letters.as_deref().unwrap_or("me*-").chars().map(String::from).collect())
        }
    };
    if !(1..=MAX_LAYERS).contains(&names.len()) {
        bail!("`{key}` has {} layers; expected 1 to {MAX_LAYERS}", names.len())
    }
    let layer = |name: &String| match name.as_str() {
        "m" | "mamba" | "linear_attention" => Ok(Layer::Mamba),
        "*" | "attention" | "full_attention" => Ok(Layer::Attention),
        "-" | "mlp" => Ok(Layer::Mlp),
        "e" | "moe" => Ok(Layer::Moe),
        _ => bail!("`{key}` has `{name}`; expected mamba (M), attention (*), mlp (-) or moe (E)"),
    };
    names.iter().map(layer).collect()
}

fn moe(config: &Value, layer: usize) -> Result<Option<MoeConfig>> {
    if layers(config)?.get(layer) != Some(&Layer::Moe) {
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

fn architecture(config: &Value) -> Result<Architecture> {
    let branch = |layer| {
        let mixer = match layer {
            Layer::Mamba => MixerConfig::Mamba2(mamba(config)?),
            Layer::Attention => attention(config)?.into(),
            Layer::Mlp | Layer::Moe => MixerConfig::FeedForward(mlp(config)?),
        };
        Ok(vec![BranchConfig::new("norm", mixer)])
    };
    let layers = layers(config)?.into_iter().map(branch).collect::<Result<_>>()?;
    Ok(Architecture {
        embedding_name: "embeddings",
        final_norm_name: "norm_f",
        norm: Norm::new(config.positive("layer_norm_epsilon")?),
        ..Architecture::new(config, layers)?
    })
}

fn attention(config: &Value) -> Result<AttentionConfig> {
    let sizes = GroupedSizes::new(config, QkNorm::None)?;
    let rope = Rope::none(config, sizes.width)?;
    Ok(AttentionConfig { name: "mixer", ..AttentionConfig::grouped_with(config, sizes, rope)? })
}

fn mlp(config: &Value) -> Result<MlpConfig> {
    let mlp = MlpConfig::with_activation(config, "mlp_hidden_act")?.with_mlp_bias(config)?;
    Ok(MlpConfig { name: "mixer", moe_name: "mixer", is_gated: false, ..mlp })
}

fn mamba(config: &Value) -> Result<Mamba2Config> {
    let sizes = ScanSizes::new(
        config,
        [config.key_or_alias("n_groups", "mamba_n_groups"), "mamba_num_heads"],
        ["ssm_state_size", "mamba_head_dim"],
        [config.key_or_alias("conv_kernel", "mamba_d_conv"), "mamba_hidden_act"],
    )?;
    Ok(Mamba2Config {
        sizes,
        projection_bias: Bias::by_key(config, "use_bias")?,
        conv_bias: Bias::by_key(config, config.key_or_alias("use_conv_bias", "mamba_conv_bias"))?,
        step_limits: step_limits(config)?,
    })
}

fn step_limits(config: &Value) -> Result<[f64; 2]> {
    let key = config.key_or_alias("time_step_limit", "mamba_dt_limit");
    let Some(given) = config.field(key) else { return Ok([0., f64::INFINITY]) };
    let number = |limit: &Value| match non_finite(limit).or(limit.as_str()) {
        Some(name) => name.parse().ok(),
        None => limit.as_f64(),
    };
    match given.as_array().map(|limits| limits.iter().map(number).collect::<Vec<_>>()).as_deref() {
        Some(&[Some(least), Some(most)]) if least <= most && most > 0. => Ok([least.max(0.), most]),
        _ => bail!("`{key}` is {given}; expected a lower and a positive upper limit"),
    }
}
