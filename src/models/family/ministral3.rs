//! Ministral 3 and Devstral 2: Mistral's layers, with queries that grow with the position.

use super::Family;
use crate::checkpoint::Fields;
use crate::models::architecture::{Architecture, AttentionConfig, MlpConfig, QkNorm};
use candle_core::Result;
use serde_json::{Value, json};

pub(super) const FAMILY: Family = Family {
    model_types: &["ministral3"],
    defaults: |config| {
        json!({
            "vocab_size": 131072, "intermediate_size": 14336, "num_hidden_layers": 34,
            "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5,
            "max_position_embeddings": 262144, "rope_parameters": yarn(config, 1e6, 16, 16384),
        })
    },
    moe: |_, _| Ok(None),
    architecture: Some(architecture),
};

/// The default RoPE settings. Those in the older spelling replace all of them, their theta too.
pub(super) fn yarn(config: &Value, theta: f64, factor: usize, trained: usize) -> Option<Value> {
    (!config.has("rope_scaling")).then(|| {
        json!({
            "rope_type": "yarn", "rope_theta": theta, "factor": factor,
            "original_max_position_embeddings": trained, "mscale": 1, "mscale_all_dim": 1,
            "llama_4_scaling_beta": 0.1,
        })
    })
}

fn architecture(config: &Value) -> Result<Architecture> {
    let window = config.optional_size("sliding_window", usize::MAX)?;
    let mut attention = AttentionConfig::grouped(config, QkNorm::None)?.with_window(window);
    attention.rope = attention.rope.with_query_growth(config)?;
    Architecture::uniform(config, attention, MlpConfig::new(config)?)
}
