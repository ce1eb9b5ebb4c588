//! Qwen2 and Qwen2.5: biases on q, k and v, dense MLPs, and an optional window in the last layers.

use super::{Family, qwen3};
use crate::checkpoint::Fields;
use crate::models::architecture::{Architecture, AttentionConfig, Bias, QkNorm};
use candle_core::Result;
use serde_json::{Value, json};

pub(super) const FAMILY: Family = Family {
    model_types: &["qwen2"],
    defaults: |_| {
        json!({
            "vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32,
            "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28,
        })
    },
    moe: |_, _| Ok(None),
    architecture: Some(architecture),
};

fn architecture(config: &Value) -> Result<Architecture> {
    let slides = |layer| Ok(layer >= config.required("max_window_layers")?);
    let attention = AttentionConfig::grouped(config, QkNorm::None)?.with_window_by_layer(
        config,
        qwen3::window(config)?,
        slides,
    )?;
    Architecture::new(config, AttentionConfig { input_bias: Bias::Always, ..attention })
}
