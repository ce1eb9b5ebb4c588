//! Qwen2 and Qwen2.5: biases on q, k and v, dense MLPs, and an optional window in the last layers.

use super::{Family, qwen3};
use crate::models::architecture::{Architecture, AttentionConfig, Bias, MlpConfig, QkNorm};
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
    let attention = AttentionConfig::grouped(config, QkNorm::None)?;
    let attention = AttentionConfig { input_bias: Bias::Always, ..attention };
    Architecture::with_windows(config, &qwen3::windows(config)?, attention, MlpConfig::new(config)?)
}
