//! Dense Granite: Llama's layers, with four multipliers in place of the usual scales.

use super::Family;
use crate::checkpoint::Fields;
use crate::models::architecture::{Architecture, AttentionConfig, MlpConfig, Multipliers, QkNorm};
use candle_core::Result;
use serde_json::{Value, json};

pub(super) const FAMILY: Family = Family {
    model_types: &["granite"],
    defaults: |_| json!({"attention_multiplier": 1}),
    moe: |_, _| Ok(None),
    architecture: Some(|config| with_mlp(config, MlpConfig::new(config)?.with_mlp_bias(config)?)),
};

pub(super) fn with_mlp(config: &Value, mlp: MlpConfig) -> Result<Architecture> {
    let attention = AttentionConfig {
        scale: config.positive("attention_multiplier")?,
        ..AttentionConfig::grouped(config, QkNorm::None)?.with_attention_bias(config)?
    };
    let multiplier = |key| config.optional_positive(key).map(|value| value.unwrap_or(1.));
    let multipliers = Multipliers {
        embedding: multiplier("embedding_multiplier")?,
        residual: multiplier("residual_multiplier")?,
        logits: 1. / multiplier("logits_scaling")?,
    };
    Ok(Architecture { multipliers, ..Architecture::uniform(config, attention, mlp)? })
}
