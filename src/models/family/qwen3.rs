//! Qwen3: normalized query and key heads, dense MLPs, and an optional window in the last layers.

use super::Family;
use crate::checkpoint::Fields;
use crate::models::architecture::{
    Architecture, AttentionConfig, MlpConfig, QkNorm, windows_by_layer,
};
use candle_core::Result;
use serde_json::{Value, json};

pub(super) const FAMILY: Family = Family {
    model_types: &["qwen3"],
    defaults: |_| {
        json!({
            "vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32,
            "head_dim": 128, "max_position_embeddings": 32768,
            "sliding_window": 4096, "max_window_layers": 28,
        })
    },
    moe: |_, _| Ok(None),
    architecture: Some(architecture),
};

fn architecture(config: &Value) -> Result<Architecture> {
    let attention =
        AttentionConfig::grouped(config, QkNorm::PerHead)?.with_attention_bias(config)?;
    Architecture::with_windows(config, &windows(config)?, attention, MlpConfig::new(config)?)
}

/// The layers from `max_window_layers` on slide.
pub(super) fn windows(config: &Value) -> Result<Vec<Option<usize>>> {
    let slides = |layer| Ok(layer >= config.required("max_window_layers")?);
    windows_by_layer(config, window(config)?, slides)
}

/// In all Qwen families, `sliding_window` counts only with `use_sliding_window`.
pub(super) fn window(config: &Value) -> Result<Option<usize>> {
    if !config.flag("use_sliding_window")? {
        return Ok(None);
    }
    config.optional_size("sliding_window", usize::MAX)
}
