//! All that a decoder needs to know before it loads.

use super::architecture::{Architecture, hidden_size};
use super::family::ModelConfig;
use crate::checkpoint::{Fields, parse_json, read_json};
use crate::error::about;
use crate::format::Format;
use crate::format::limits::MAX_FEATURES;
use crate::nn::{MoeConfig, MoeSplit};
use crate::shard::Shard;
use candle_core::Result;
use serde_json::Value;
use std::path::Path;

/// Angles are computed in F32, which holds every position up to here.
const MAX_CONTEXT: usize = 1 << 24;

/// The architecture of a [`Decoder`](super::Decoder), and the choices made when it loads.
///
/// An absent key takes transformers' default for the family, and a key that the family ignores
/// there is ignored here.
///
/// ```
/// use candle_fp8::models::DecoderConfig;
///
/// let config = DecoderConfig::from_json(r#"{"model_type": "mixtral", "num_hidden_layers": 2}"#)?;
/// assert_eq!((config.layers(), config.vocab_size()), (2, 32000));
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct DecoderConfig {
    pub(super) model_type: String,
    pub(super) vocab_size: usize,
    pub(super) hidden_size: usize,
    pub(super) layers: usize,
    /// Further layers that predict later tokens, which the decoder leaves unread.
    pub(super) prediction_layers: usize,
    pub(super) context: usize,
    pub(super) tied: bool,
    pub(super) architecture: Architecture,
    /// For each layer, its MoE block if it has one.
    pub(super) moe: Vec<Option<MoeConfig>>,
    pub(super) quantized_head: bool,
    pub(super) fp8_cache: bool,
    pub(super) split: MoeSplit,
    pub(super) gpu_budget: Option<usize>,
}

impl DecoderConfig {
    /// Reads `config.json` in a checkpoint folder.
    pub fn from_dir(dir: impl AsRef<Path>) -> Result<Self> {
        let path = dir.as_ref().join("config.json");
        Self::new(read_json(&path)?).map_err(|error| about(path.display(), error))
    }

    /// Reads the text of a `config.json`.
    pub fn from_json(text: &str) -> Result<Self> {
        Self::new(parse_json(text)?)
    }

    fn new(config: Value) -> Result<Self> {
        let model = ModelConfig::for_decoder(config)?;
        let (architecture, keys) = (model.architecture()?, &model.keys);
        let layers = architecture.layers.len();
        let context = match architecture.ropes().map(|rope| rope.context).min() {
            Some(context) => context,
            None => keys.size("max_position_embeddings", usize::MAX)?,
        };
        let prediction_key = keys.key_or_alias("num_mtp_modules", "num_nextn_predict_layers");
        Ok(Self {
            model_type: model.model_type.clone(),
            vocab_size: keys.size("vocab_size", MAX_FEATURES)?,
            hidden_size: hidden_size(keys)?,
            layers,
            prediction_layers: keys.optional::<u16>(prediction_key)?.unwrap_or(0).into(),
            context: context.min(MAX_CONTEXT),
            tied: keys.flag("tie_word_embeddings")?,
            architecture,
            moe: (0..layers).map(|layer| model.moe_of_known_layer(layer)).collect::<Result<_>>()?,
            quantized_head: false,
            fp8_cache: false,
            split: MoeSplit::Width(Shard::WHOLE),
            gpu_budget: None,
        })
    }

    /// Quantizes a plain output layer to `fp8-channel` on load. By default it stays as it is stored.
    pub fn with_quantized_head(self, quantized_head: bool) -> Self {
        Self { quantized_head, ..self }
    }

    /// Caches keys and values [in FP8](crate::KvShape::with_fp8), with the checkpoint's scales if it
    /// has any. By default they have the activations' dtype, whatever the checkpoint declares.
    pub fn with_fp8_cache(self, fp8_cache: bool) -> Self {
        Self { fp8_cache, ..self }
    }

    /// Loads one rank's share. Attention is split by heads and dense MLPs by width; `split` says
    /// how experts are. Every rank has the whole embedding and output layer. Gemma 4 and the
    /// families with recurrent layers refuse to load on more than one rank.
    pub fn with_split(self, split: MoeSplit) -> Self {
        Self { split, ..self }
    }

    /// Keeps the weights within `bytes` of GPU memory, through an [`Offload`](crate::Offload) of the
    /// routed experts and the embeddings. KV caches and activations come on top. On the CPU it has
    /// no effect.
    pub fn with_gpu_budget(self, bytes: impl Into<Option<usize>>) -> Self {
        Self { gpu_budget: bytes.into(), ..self }
    }

    /// Token ids are below this.
    pub fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    /// The number of decoder layers.
    pub fn layers(&self) -> usize {
        self.layers
    }

    /// The most tokens that a sequence can hold: `max_position_embeddings`, or the length that
    /// RoPE scaling stretches the trained context to, if that is more.
    pub fn context(&self) -> usize {
        self.context
    }

    pub(super) fn head_format(&self) -> Option<Format> {
        self.quantized_head.then_some(Format::Fp8Channel)
    }

    pub(super) fn shard(&self) -> Shard {
        self.split.shard()
    }
}
