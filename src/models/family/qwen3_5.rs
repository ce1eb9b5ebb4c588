//! Dense Qwen3.5 to 3.8: gated DeltaNet in most layers, and gated attention with partial RoPE in the
//! others. Norms multiply by one plus their weights.

use super::Family;
use crate::checkpoint::Fields;
use crate::models::architecture::{
    Architecture, AttentionConfig, BranchConfig, DeltaNetConfig, GroupedSizes, MixerConfig,
    MlpConfig, QkNorm, Rope, ScanSizes, layer_count, layer_types,
};
use candle_core::{Result, bail};
use serde_json::{Value, json};

pub(super) const FAMILY: Family = Family {
    model_types: &["qwen3_5_text", "qwen3_5"],
    defaults: |_| {
        json!({
            "vocab_size": 248320, "intermediate_size": 12288, "num_attention_heads": 16,
            "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 32768,
            "partial_rotary_factor": 0.25, "full_attention_interval": 4,
            "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128,
            "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4,
        })
    },
    moe: |_, _| Ok(None),
    architecture: Some(|config| hybrid(config, false)),
};

/// `is_interleaved` is as in [`DeltaNetConfig`].
pub(super) fn hybrid(config: &Value, is_interleaved: bool) -> Result<Architecture> {
    let (types, mlp) = (layer_types(config)?, MlpConfig::new(config)?);
    let layer = |index: usize| {
        let attends = match types.as_ref().map(|types| types[index].as_str()) {
            None => (index + 1).is_multiple_of(config.size("full_attention_interval", usize::MAX)?),
            Some("full_attention" | "attention") => true,
            Some("linear_attention" | "mamba") => false,
            Some(name) => {
                bail!("`layer_types` has `{name}`; expected linear_attention or full_attention")
            }
        };
        let mixer = if attends { attention(config) } else { delta_net(config, is_interleaved) };
        Ok(BranchConfig::pair(mixer?, mlp))
    };
    let layers = (0..layer_count(config)?).map(layer).collect::<Result<_>>()?;
    let mut architecture = Architecture::new(config, layers)?;
    architecture.norm.weight_offset = 1.;
    Ok(architecture)
}

fn attention(config: &Value) -> Result<MixerConfig> {
    // transformers ignores this key and `output_gate_type`, and the publisher's code obeys them.
    if config.optional("attn_output_gate")? == Some(false) {
        bail!("`attn_output_gate` is false; expected true for this model type")
    }
    let sizes = GroupedSizes { is_gated: true, ..GroupedSizes::new(config, QkNorm::PerHead)? };
    let rope = Rope::partial(config, sizes.width)?;
    Ok(AttentionConfig::grouped_with(config, sizes, rope)?.with_attention_bias(config)?.into())
}

fn delta_net(config: &Value, is_interleaved: bool) -> Result<MixerConfig> {
    if let Some(name) =
        config.text("output_gate_type")?.filter(|name| name != "swish" && name != "silu")
    {
        bail!("`output_gate_type` is `{name}`; expected swish")
    }
    let sizes = ScanSizes::new(
        config,
        ["linear_num_key_heads", "linear_num_value_heads"],
        ["linear_key_head_dim", "linear_value_head_dim"],
        ["linear_conv_kernel_dim", "hidden_act"],
    )?;
    Ok(MixerConfig::DeltaNet(DeltaNetConfig { sizes, is_interleaved }))
}
