//! Mistral: Llama's layers with an optional sliding window.

use super::Family;
use crate::checkpoint::Fields;
use crate::models::architecture::{
    Architecture, AttentionConfig, MlpConfig, QkNorm, windows_by_layer,
};
use candle_core::Result;
use serde_json::{Value, json};

pub(super) const FAMILY: Family = Family {
    model_types: &["mistral", "ministral"],
    defaults: |_| {
        json!({
            "intermediate_size": 14336, "num_key_value_heads": 8,
            "max_position_embeddings": 131072, "sliding_window": 4096,
        })
    },
    moe: |_, _| Ok(None),
    architecture: Some(architecture),
};

fn architecture(config: &Value) -> Result<Architecture> {
    let window = config.optional_size("sliding_window", usize::MAX)?;
    // With `layer_types`, transformers runs and saves the model as Ministral.
    let windows = windows_by_layer(config, window, |_| Ok(true))?;
    let attention = AttentionConfig::grouped(config, QkNorm::None)?;
    Architecture::with_windows(config, &windows, attention, MlpConfig::new(config)?)
}
