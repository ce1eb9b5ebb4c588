//! A plain description of a decoder's layers. Each family fills it in, and the decoder follows it.

mod attention;
mod bias;
mod branch;
mod mlp;
mod rope;

pub(super) use attention::{
    AttentionConfig, GroupedSizes, Kind, LatentSizes, QkNorm, Values, windows_by_layer,
};
pub(super) use bias::Bias;
pub(super) use branch::{
    BranchConfig, DeltaNetConfig, Mamba2Config, MixerConfig, PostNorm, ScanSizes,
};
pub(super) use mlp::{MlpConfig, activation};
pub(super) use rope::Rope;

use crate::checkpoint::Fields;
use crate::format::limits::{MAX_FEATURES, MAX_LAYERS};
use candle_core::{Result, bail};
use serde_json::Value;

#[derive(Clone, Debug)]
pub(super) struct Architecture {
    /// The branches of a layer add to the residual stream, one after the other. At most one of them
    /// remembers anything of a sequence.
    pub layers: Vec<Vec<BranchConfig>>,
    pub embedding_name: &'static str,
    pub final_norm_name: &'static str,
    pub norm: Norm,
    pub multipliers: Multipliers,
    /// Logits become `cap * tanh(logits / cap)`.
    pub logit_cap: Option<f64>,
    pub layer_inputs: Option<LayerInputSizes>,
}

/// A table with a further embedding of each token for each layer.
#[derive(Clone, Copy, Debug)]
pub(super) struct LayerInputSizes {
    pub rows: usize,
    /// Of one layer's part.
    pub width: usize,
}

/// The RMS norms of the residual stream, and of attention's heads.
#[derive(Clone, Copy, Debug)]
pub(super) struct Norm {
    pub eps: f64,
    /// Is added to the stored weights.
    pub weight_offset: f64,
}

/// Scalars on the embeddings, on what each branch adds to the residual, and on the logits.
#[derive(Clone, Copy, Debug)]
pub(super) struct Multipliers {
    pub embedding: f64,
    pub residual: f64,
    pub logits: f64,
}

impl Architecture {
    /// Llama's names and norms, and no multipliers.
    pub(super) fn new(config: &Value, layers: Vec<Vec<BranchConfig>>) -> Result<Self> {
        Ok(Self {
            layers,
            embedding_name: "embed_tokens",
            final_norm_name: "norm",
            norm: Norm::new(config.positive("rms_norm_eps")?),
            multipliers: Multipliers::NONE,
            logit_cap: None,
            layer_inputs: None,
        })
    }

    /// Every layer is this attention, and then this MLP or the layer's MoE block.
    pub(super) fn uniform(
        config: &Value,
        attention: AttentionConfig,
        mlp: MlpConfig,
    ) -> Result<Self> {
        Self::with_windows(config, &vec![attention.window; layer_count(config)?], attention, mlp)
    }

    /// [`Self::uniform`] but for each layer's window.
    pub(super) fn with_windows(
        config: &Value,
        windows: &[Option<usize>],
        attention: AttentionConfig,
        mlp: MlpConfig,
    ) -> Result<Self> {
        let layer = |&window| BranchConfig::pair(attention.clone().with_window(window), mlp);
        Self::new(config, windows.iter().map(layer).collect())
    }

    pub(super) fn branches(&self) -> impl Iterator<Item = &BranchConfig> {
        self.layers.iter().flatten()
    }

    /// Of each layer with attention.
    pub(super) fn ropes(&self) -> impl Iterator<Item = &Rope> {
        self.branches().filter_map(|branch| match &branch.mixer {
            MixerConfig::Attention(attention) => Some(&attention.rope),
            _ => None,
        })
    }
}

impl Norm {
    pub(super) const fn new(eps: f64) -> Self {
        Self { eps, weight_offset: 0. }
    }
}

impl Multipliers {
    pub(super) const NONE: Self = Self { embedding: 1., residual: 1., logits: 1. };
}

pub(super) fn hidden_size(config: &Value) -> Result<usize> {
    config.size("hidden_size", MAX_FEATURES)
}

pub(super) fn layer_count(config: &Value) -> Result<usize> {
    config.size("num_hidden_layers", MAX_LAYERS)
}

/// The entries of `layer_types`, if the config has that list.
pub(super) fn layer_types(config: &Value) -> Result<Option<Vec<String>>> {
    let layers = layer_count(config)?;
    match config.optional::<Vec<String>>("layer_types")? {
        Some(types) if types.len() != layers => bail!(
            "`layer_types` has {} entries; expected one for each of {layers} layers",
            types.len()
        ),
        types => Ok(types),
    }
}
