//! The description of attention, and the config keys that most families spell alike.

use super::{Bias, Rope, hidden_size, layer_count, layer_types};
use crate::checkpoint::Fields;
use crate::format::limits::{MAX_FEATURES, MAX_HEAD_WIDTH, MAX_HEADS};
use candle_core::{Result, bail};
use serde_json::Value;

#[derive(Clone, Debug)]
pub(crate) struct AttentionConfig {
    pub name: &'static str,
    pub heads: usize,
    pub kind: Kind,
    /// Of the projections that read the hidden state: q, k and v, or the two down projections.
    pub input_bias: Bias,
    /// Of `o_proj`.
    pub output_bias: Bias,
    /// Multiplies the scores.
    pub scale: f64,
    pub rope: Rope,
    /// Token `i` sees token `j` only if `i - j` is below this.
    pub window: Option<usize>,
    /// `sinks [heads]` holds one more score for each head's softmax, which has no value.
    pub has_sinks: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Kind {
    /// Grouped-query attention.
    Grouped(GroupedSizes),
    /// DeepSeek's multi-head latent attention.
    Latent(LatentSizes),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct GroupedSizes {
    pub kv_heads: usize,
    /// The channels of a head.
    pub width: usize,
    pub qk_norm: QkNorm,
    pub values: Values,
    /// `q_proj` gives each head a second half, whose sigmoid multiplies the head's output.
    pub is_gated: bool,
    /// The earlier layer whose keys and values it reads, in place of making its own.
    pub shares_layer: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Values {
    /// The output of `v_proj`.
    Projected,
    /// The same, with an RMS norm of each head that has no weights.
    Normed,
    /// The output of `k_proj`, with that norm.
    NormedKeys,
}

/// The RMS norms `q_norm` and `k_norm`, which come before RoPE.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum QkNorm {
    None,
    /// Each head alone, with weights `[width]`.
    PerHead,
    /// All heads of a token together, with weights `[heads * width]`.
    AllHeads,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct LatentSizes {
    pub q_rank: Option<usize>,
    pub kv_rank: usize,
    /// The channels of a query or key that are not rotated, and those that are.
    pub plain_width: usize,
    pub rope_width: usize,
    pub value_width: usize,
}

impl GroupedSizes {
    /// With values of their own, and no gate.
    pub(crate) fn new(config: &Value, qk_norm: QkNorm) -> Result<Self> {
        let heads = config.size("num_attention_heads", MAX_HEADS)?;
        let kv_heads = config.optional_size("num_key_value_heads", heads)?.unwrap_or(heads);
        if !heads.is_multiple_of(kv_heads) {
            bail!("`num_key_value_heads` is {kv_heads}; expected a divisor of the {heads} heads")
        }
        let width = config
            .optional_size("head_dim", MAX_HEAD_WIDTH)?
            .unwrap_or(hidden_size(config)? / heads);
        if !(1..=MAX_HEAD_WIDTH).contains(&width) {
            bail!(
                "`hidden_size` over `num_attention_heads` is {width}; expected 1 to {MAX_HEAD_WIDTH}"
            )
        }
        let values = Values::Projected;
        Ok(Self { kv_heads, width, qk_norm, values, is_gated: false, shares_layer: None })
    }
}

impl LatentSizes {
    pub(crate) fn new(config: &Value) -> Result<Self> {
        Ok(Self {
            q_rank: config.optional_size("q_lora_rank", MAX_FEATURES)?,
            kv_rank: config.size("kv_lora_rank", MAX_FEATURES)?,
            plain_width: config.size("qk_nope_head_dim", MAX_HEAD_WIDTH)?,
            rope_width: config.size("qk_rope_head_dim", MAX_HEAD_WIDTH)?,
            value_width: config.size("v_head_dim", MAX_HEAD_WIDTH)?,
        })
    }
}

impl AttentionConfig {
    /// Grouped-query attention with RoPE over whole heads, no bias and no window.
    pub(crate) fn grouped(config: &Value, qk_norm: QkNorm) -> Result<Self> {
        let sizes = GroupedSizes::new(config, qk_norm)?;
        Self::grouped_with(config, sizes, Rope::new(config, sizes.width, false)?)
    }

    /// [`Self::grouped`] with RoPE over the first `partial_rotary_factor` of each head.
    pub(crate) fn grouped_with_partial_rope(config: &Value, qk_norm: QkNorm) -> Result<Self> {
        let sizes = GroupedSizes::new(config, qk_norm)?;
        Self::grouped_with(config, sizes, Rope::partial(config, sizes.width)?)
    }

    pub(crate) fn grouped_with(config: &Value, sizes: GroupedSizes, rope: Rope) -> Result<Self> {
        Self::new(config, Kind::Grouped(sizes), rope, 1. / (sizes.width as f64).sqrt())
    }

    /// Latent attention with no bias. RoPE pairs are neighbours if `interleaved`.
    pub(crate) fn latent(config: &Value, interleaved: bool) -> Result<Self> {
        let sizes = LatentSizes::new(config)?;
        Self::latent_with(config, sizes, Rope::new(config, sizes.rope_width, interleaved)?)
    }

    pub(crate) fn latent_with(config: &Value, sizes: LatentSizes, rope: Rope) -> Result<Self> {
        let scale =
            rope.deepseek_score_factor / ((sizes.plain_width + sizes.rope_width) as f64).sqrt();
        Self::new(config, Kind::Latent(sizes), rope, scale)
    }

    fn new(config: &Value, kind: Kind, rope: Rope, scale: f64) -> Result<Self> {
        Ok(Self {
            name: "self_attn",
            heads: config.size("num_attention_heads", MAX_HEADS)?,
            kind,
            input_bias: Bias::Never,
            output_bias: Bias::Never,
            scale,
            rope,
            window: None,
            has_sinks: false,
        })
    }

    /// `attention_bias` decides for the input projections and for `o_proj`.
    pub(crate) fn with_attention_bias(self, config: &Value) -> Result<Self> {
        let bias = Bias::by_key(config, "attention_bias")?;
        Ok(Self { input_bias: bias, output_bias: bias, ..self })
    }

    pub(crate) fn with_window(self, window: Option<usize>) -> Self {
        Self { window, ..self }
    }

    pub(crate) fn shared_layer(&self) -> Option<usize> {
        if let Kind::Grouped(sizes) = self.kind { sizes.shares_layer } else { None }
    }
}

/// `window` for the layers that `layer_types` names or, without that key, that `slides` picks.
pub(crate) fn windows_by_layer(
    config: &Value,
    window: Option<usize>,
    slides: impl Fn(usize) -> Result<bool>,
) -> Result<Vec<Option<usize>>> {
    let types = layer_types(config)?;
    let window_of = |layer: usize| match types.as_ref().map(|types| types[layer].as_str()) {
        None if window.is_some() && slides(layer)? => Ok(window),
        None | Some("full_attention") => Ok(None),
        Some("sliding_attention") if window.is_some() => Ok(window),
        Some(name) => bail!(
            "`layer_types` has `{name}`; expected full_attention, or sliding_attention \
             together with a `sliding_window` that is in use"
        ),
    };
    (0..layer_count(config)?).map(window_of).collect()
}
