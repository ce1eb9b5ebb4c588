//! The description of a branch: a norm, a mixer, and perhaps a second norm.

use super::{AttentionConfig, Bias, MlpConfig, activation};
use crate::checkpoint::Fields;
use crate::format::limits::{MAX_CONV_TAPS, MAX_HEAD_WIDTH, MAX_HEADS, MAX_SCAN_KEY_WIDTH};
use crate::ops::ScanHeads;
use candle_core::{Result, bail};
use candle_nn::Activation;
use serde_json::Value;

/// Names are those of modules in the layer.
#[derive(Clone, Debug)]
pub(crate) struct BranchConfig {
    pub norm: Option<&'static str>,
    pub mixer: MixerConfig,
    pub post_norm: Option<PostNorm>,
}

/// The norm of a mixer's output.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PostNorm {
    pub name: &'static str,
    /// A tensor `[1]` that multiplies the whole residual stream, once the branch is added to it.
    pub scalar: Option<&'static str>,
}

#[derive(Clone, Debug)]
pub(crate) enum MixerConfig {
    Attention(AttentionConfig),
    DeltaNet(DeltaNetConfig),
    Mamba2(Mamba2Config),
    /// The layer's MoE block if it has one, and otherwise this MLP.
    FeedForward(MlpConfig),
    /// The sum of this MLP and the layer's MoE block, each with norms of its own.
    MlpBesideExperts(MlpConfig),
    /// The token's embedding for this layer, of this width, under a gate with this activation.
    LayerInput(usize, Activation),
}

/// A gated DeltaNet, named `linear_attn`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DeltaNetConfig {
    pub sizes: ScanSizes,
    /// Two projections hold the four, with the outputs that belong to a key head together.
    pub is_interleaved: bool,
}

/// A Mamba-2 layer, named `mixer`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mamba2Config {
    pub sizes: ScanSizes,
    pub projection_bias: Bias,
    pub conv_bias: Bias,
    pub step_limits: [f64; 2],
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct ScanSizes {
    pub heads: ScanHeads,
    /// The tokens that the convolution spans.
    pub taps: usize,
}

impl BranchConfig {
    pub(crate) fn new(norm: &'static str, mixer: impl Into<MixerConfig>) -> Self {
        Self { norm: Some(norm), mixer: mixer.into(), post_norm: None }
    }

    /// The usual layer: a mixer of tokens, and then an MLP or a MoE block.
    pub(crate) fn pair(mixer: impl Into<MixerConfig>, mlp: MlpConfig) -> Vec<Self> {
        vec![
            Self::new("input_layernorm", mixer),
            Self::new("post_attention_layernorm", MixerConfig::FeedForward(mlp)),
        ]
    }

    /// Whether ranks can each compute a part of the branch's sum.
    pub(crate) fn can_be_split(&self) -> bool {
        self.post_norm.is_none()
            && match self.mixer {
                MixerConfig::Attention(_) => true,
                MixerConfig::FeedForward(mlp) => mlp.is_gated,
                _ => false,
            }
    }
}

impl From<AttentionConfig> for MixerConfig {
    fn from(attention: AttentionConfig) -> Self {
        Self::Attention(attention)
    }
}

impl ScanSizes {
    /// `heads`, `widths` and `conv` are config keys: of the key heads and then the value heads, and
    /// of the convolution's span and then its activation.
    pub(crate) fn new(
        config: &Value,
        heads: [&str; 2],
        widths: [&str; 2],
        conv: [&str; 2],
    ) -> Result<Self> {
        let (key_heads, value_heads) =
            (config.size(heads[0], MAX_HEADS)?, config.size(heads[1], MAX_HEADS)?);
        if !value_heads.is_multiple_of(key_heads) {
            let [keys, values] = heads;
            bail!("`{keys}` is {key_heads}; expected a divisor of `{values}`, {value_heads}")
        }
        if activation(config, conv[1]).ok() != Some(Activation::Silu) {
            bail!("`{}` is {}; expected silu in a recurrent layer", conv[1], config[conv[1]])
        }
        let key_width = config.size(widths[0], MAX_SCAN_KEY_WIDTH)?;
        let value_width = config.size(widths[1], MAX_HEAD_WIDTH)?;
        let heads = ScanHeads { key_heads, value_heads, key_width, value_width };
        Ok(Self { heads, taps: config.size(conv[0], MAX_CONV_TAPS)? })
    }
}
