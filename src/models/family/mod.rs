//! The model types that the crate knows. Each file turns one family's config keys into a plain
//! description, as transformers reads them. Nothing else asks which family a model is of.

mod moe;

use super::architecture::{Architecture, layer_count};
use crate::checkpoint::{Fields, with_defaults};
use crate::nn::MoeConfig;
use candle_core::{Result, bail};
use serde_json::{Value, json};

macro_rules! families {
    ($($name:ident,)*) => {
        $(mod $name;)*
        const FAMILIES: &[&Family] = &[$(&$name::FAMILY),*];
    };
}

families! {
    deepseek_v2,
    deepseek_v3,
    deepseek_v32,
    deepseek_v4,
    ernie4_5_moe,
    gemma4,
    glm4_moe,
    glm4_moe_lite,
    glm_moe_dsa,
    gpt_oss,
    granite,
    granitemoe,
    hy_v3,
    lfm2_moe,
    llama,
    llama4,
    minimax_m2,
    minimax_m3,
    ministral3,
    mistral,
    mistral4,
    mixtral,
    nemotron_h,
    qwen2,
    qwen2_moe,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    qwen3_next,
}

struct Family {
    /// The values of `model_type`.
    model_types: &'static [&'static str],
    /// transformers' values for absent keys, where they differ from Llama's.
    defaults: fn(config: &Value) -> Value,
    /// The MoE block of a layer, or `None` if that layer has none.
    moe: fn(config: &Value, layer: usize) -> Result<Option<MoeConfig>>,
    /// The rest of the model, if the decoder can run it.
    architecture: Option<fn(config: &Value) -> Result<Architecture>>,
}

impl Family {
    fn has_decoder(&self) -> bool {
        self.architecture.is_some()
    }
}

/// A `config.json` whose family is known, with that family's defaults filled in.
pub(crate) struct ModelConfig {
    pub keys: Value,
    pub model_type: String,
    family: &'static Family,
}

impl ModelConfig {
    /// For its MoE blocks.
    pub(crate) fn new(config: Value) -> Result<Self> {
        Self::read(config, |_| true)
    }

    /// For the whole model.
    pub(super) fn for_decoder(config: Value) -> Result<Self> {
        Self::read(config, Family::has_decoder)
    }

    /// The error for an unknown family lists those that `would_serve` the caller.
    fn read(config: Value, would_serve: fn(&Family) -> bool) -> Result<Self> {
        let mut keys = language_model_keys(config);
        // Unlike other keys, this one takes its default when it is null.
        if let Some(keys) = keys.as_object_mut() {
            keys.retain(|key, value| key != "rope_parameters" || !value.is_null());
        }
        let model_type = keys.required::<String>("model_type")?;
        let known = FAMILIES.iter().find(|family| family.model_types.contains(&&*model_type));
        let Some(family) = known else {
            bail!(
                "model_type `{model_type}` is not supported; expected one of {}",
                model_types(would_serve)
            )
        };
        let defaults = with_defaults((family.defaults)(&keys), (llama::FAMILY.defaults)(&keys));
        Ok(Self { keys: with_defaults(keys, defaults), model_type, family })
    }

    pub(crate) fn moe(&self, layer: usize) -> Result<Option<MoeConfig>> {
        let layers = layer_count(&self.keys)?;
        if layer >= layers {
            bail!("there is no layer {layer}; expected 0 to {}", layers - 1)
        }
        self.moe_of_known_layer(layer)
    }

    pub(super) fn moe_of_known_layer(&self, layer: usize) -> Result<Option<MoeConfig>> {
        (self.family.moe)(&self.keys, layer)?.map(MoeConfig::completed).transpose()
    }

    pub(super) fn architecture(&self) -> Result<Architecture> {
        match self.family.architecture {
            Some(describe) => describe(&self.keys),
            None => bail!(
                "the decoder cannot run model_type `{}`, though its MoE blocks load; expected one of {}",
                self.model_type,
                model_types(Family::has_decoder)
            ),
        }
    }
}

fn model_types(keep: fn(&Family) -> bool) -> String {
    let kept = FAMILIES.iter().filter(|family| keep(family));
    kept.flat_map(|family| family.model_types).copied().collect::<Vec<_>>().join(", ")
}

/// A multimodal wrapper has its language model in `text_config`, but may state the tie outside it.
fn language_model_keys(mut config: Value) -> Value {
    const TIE: &str = "tie_word_embeddings";
    let key = config.key_or_alias("text_config", "llm_config");
    let text = &config[key];
    if !(text.has("model_type") || text.is_object() && !config.has("hidden_size")) {
        return config;
    }
    let mut keys = with_defaults(config[key].take(), json!({"model_type": config["model_type"]}));
    // Mistral's wrapper ties by default, whatever its language model says.
    let by_default = (config["model_type"] == "mistral3").then_some(&Value::Bool(true));
    if let Some(tie) = config.field(TIE).or(by_default).filter(|&tie| tie == true || !keys.has(TIE))
    {
        keys[TIE] = tie.clone();
    }
    keys
}
