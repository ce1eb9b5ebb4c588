//! Llama 2 and 3: grouped-query attention and dense MLPs.

use super::Family;
use crate::models::architecture::{Architecture, AttentionConfig, MlpConfig, QkNorm};
use candle_core::Result;
use serde_json::{Value, json};

pub(super) const FAMILY: Family = Family {
    model_types: &["llama"],
    defaults: |_| {
        json!({
            "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008,
            "num_hidden_layers": 32, "num_attention_heads": 32, "hidden_act": "silu",
            "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
        })
    },
    moe: |_, _| Ok(None),
    architecture: Some(architecture),
};

fn architecture(config: &Value) -> Result<Architecture> {
    let attention = AttentionConfig::grouped(config, QkNorm::None)?.with_attention_bias(config)?;
    Architecture::uniform(config, attention, MlpConfig::new(config)?.with_mlp_bias(config)?)
}
