//! The frequencies of rotary position embeddings: plain, linear, proportional, YaRN and Llama 3's.

use crate::checkpoint::{Fields, non_finite, with_defaults};
use candle_core::{Result, bail};
use serde_json::{Map, Value, json};
use std::f64::consts::TAU;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rope {
    /// Radians a position, for each pair of channels. Channels past these pairs are not rotated.
    pub frequencies: Vec<f32>,
    /// Multiplies the cosines and sines.
    pub amplitude: f32,
    /// Pairs are neighbours, and not half a head apart.
    pub interleaved: bool,
    /// What DeepSeek multiplies its attention scores by.
    pub deepseek_score_factor: f64,
    /// The positions that the angles serve: `max_position_embeddings`, or more under scaling.
    pub context: usize,
    /// A `beta` and a period: queries are multiplied by `1 + beta * ln(1 + floor(position / period))`.
    pub query_growth: Option<(f32, usize)>,
}

impl Rope {
    /// Reads `rope_parameters`, or the older `rope_theta` and `rope_scaling`, for `width` channels.
    pub(crate) fn new(config: &Value, width: usize, interleaved: bool) -> Result<Self> {
        match rotated_share(config)? {
            1. => Self::over(config, width, interleaved),
            _ if is_proportional(config)? => Self::over(config, width, interleaved),
            share => bail!("`partial_rotary_factor` is {share}; expected 1 for this model type"),
        }
    }

    /// The same for the first `partial_rotary_factor` of a head of `width` channels.
    pub(crate) fn partial(config: &Value, width: usize) -> Result<Self> {
        let share = rotated_share(config)?;
        match (width as f64 * share) as usize {
            _ if is_proportional(config)? => Self::over(config, width, false),
            rotated if (1..=width).contains(&rotated) => Self::over(config, rotated, false),
            _ => bail!("`partial_rotary_factor` is {share}; expected a share of {width} channels"),
        }
    }

    /// [`Self::new`] for the `rotated` channels of a head of `width`, whose share the config may repeat.
    pub(crate) fn of_part(
        config: &Value,
        (rotated, width): (usize, usize),
        interleaved: bool,
    ) -> Result<Self> {
        match parameters(config)?.optional::<f64>("partial_rotary_factor")? {
            Some(share) if (share * width as f64).round() != rotated as f64 => bail!(
                "`partial_rotary_factor` is {share}; expected the share of `qk_rope_head_dim`, \
                 {rotated} of {width} channels"
            ),
            _ => Self::over(config, rotated, interleaved),
        }
    }

    /// For attention that does not know positions: pairs that never turn. The kernels take eight at once.
    pub(crate) fn none(config: &Value, width: usize) -> Result<Self> {
        Ok(Self {
            frequencies: vec![0.; (width / 2).clamp(1, 8)],
            amplitude: 1.,
            interleaved: false,
            deepseek_score_factor: 1.,
            context: config.size("max_position_embeddings", usize::MAX)?,
            query_growth: None,
        })
    }

    /// Queries grow by `llama_4_scaling_beta` with each multiple of the trained length.
    pub(crate) fn with_query_growth(self, config: &Value) -> Result<Self> {
        let rope = parameters(config)?;
        let Some(beta) = nonzero(&rope, "llama_4_scaling_beta")? else { return Ok(self) };
        if !(beta as f32).is_finite() {
            bail!("`llama_4_scaling_beta` is {beta:e}; expected an F32 number")
        }
        let period = rope.size("original_max_position_embeddings", usize::MAX)?;
        Ok(Self { query_growth: Some((beta as f32, period)), ..self })
    }

    fn over(config: &Value, width: usize, interleaved: bool) -> Result<Self> {
        if !width.is_multiple_of(2) {
            bail!("the config rotates {width} channels of each head; expected an even number")
        }
        // It stands in for an absent `original_max_position_embeddings`, so it is checked first.
        let limit = config.size("max_position_embeddings", usize::MAX)?;
        let rope = parameters(config)?;
        let theta = rope.positive("rope_theta")?;
        let plain = (0..width / 2).map(|pair| theta.powf(-2. * pair as f64 / width as f64));
        let mut plain: Vec<f64> = plain.collect();

        // Every scaling slows each pair by `factor`, except for a share of it that is kept.
        let kind = kind(&rope)?;
        let (factor, kept) = match kind.as_str() {
            "default" => (1., vec![1.; plain.len()]),
            // Dynamic scaling sets in past `max_position_embeddings`, where the decoder stops.
            "dynamic" => (rope.positive("factor")?, vec![1.; plain.len()]),
            "linear" => (rope.positive("factor")?, vec![0.; plain.len()]),
            // The frequencies are those of the whole head, and only a share of its pairs turn.
            "proportional" => {
                let share = rotated_share(config)?;
                if !(0. ..=1.).contains(&share) {
                    bail!("`partial_rotary_factor` is {share}; expected 0 to 1")
                }
                plain[(share * width as f64 / 2.) as usize..].fill(0.);
                (rope.optional_positive("factor")?.unwrap_or(1.), vec![0.; plain.len()])
            }
            "llama3" => (rope.positive("factor")?, llama3_shares(&rope, &plain)?),
            "yarn" => {
                let stretch = limit as f64 / trained_length(&rope)?;
                let factor = rope.optional_positive("factor")?.unwrap_or(stretch);
                (factor, yarn_shares(&rope, theta, width)?)
            }
            _ => bail!(
                "RoPE scaling `{kind}` is not supported; \
                 expected default, dynamic, linear, proportional, llama3 or yarn"
            ),
        };
        let scaled = plain.iter().zip(kept).map(|(f, kept)| f * (kept + (1. - kept) / factor));
        let frequencies: Vec<f32> = scaled.map(|frequency| frequency as f32).collect();

        let gain = |weight: f64| 1. + 0.1 * weight * factor.max(1.).ln();
        let (mscale, all_dim) = (nonzero(&rope, "mscale")?, nonzero(&rope, "mscale_all_dim")?);
        let amplitude = match (rope.optional_positive("attention_factor")?, mscale, all_dim) {
            _ if kind != "yarn" => 1.,
            (Some(given), ..) => given,
            (None, Some(mscale), Some(all_dim)) => gain(mscale) / gain(all_dim),
            _ => gain(1.),
        } as f32;
        if !frequencies.iter().chain([&amplitude]).all(|number| number.is_finite()) {
            bail!("the `{kind}` RoPE settings give angles that are not finite")
        }
        let deepseek_score_factor = gain(all_dim.unwrap_or(0.)).powi(2);
        let context = context(limit, &rope, &kind, factor)?;
        Ok(Self {
            frequencies,
            amplitude,
            interleaved,
            deepseek_score_factor,
            context,
            query_growth: None,
        })
    }
}

/// Model cards add scaling to a config, and leave `max_position_embeddings` as it was.
fn context(limit: usize, rope: &Value, kind: &str, factor: f64) -> Result<usize> {
    let is_lengthened = match kind {
        "linear" | "yarn" => true,
        // Llama 3.2's factor reaches past the limit that it was then trained for.
        "llama3" => limit as f64 <= trained_length(rope)?,
        _ => false,
    };
    Ok(if is_lengthened { limit.max((trained_length(rope)? * factor) as usize) } else { limit })
}

/// Both spellings as one object. `rope_scaling` replaces the scaling of `rope_parameters`, as in
/// transformers, but not the angles that are scaled.
fn parameters(config: &Value) -> Result<Value> {
    const TRAINED: &str = "original_max_position_embeddings";
    let (older, newer) = (settings(config, "rope_scaling")?, settings(config, "rope_parameters")?);
    let unscaled = |key| newer.get(key).unwrap_or(&config[key]);
    let defaults = json!({
        "type": "default",
        "rope_theta": unscaled("rope_theta"),
        "partial_rotary_factor": unscaled("partial_rotary_factor"),
        TRAINED: config["max_position_embeddings"],
    });
    let mut given = if older.is_empty() { newer } else { older };
    given.extend(config.field(TRAINED).map(|length| (TRAINED.into(), length.clone())));
    Ok(with_defaults(given.into(), defaults))
}

/// The entries of the object `key` that are not null.
fn settings(config: &Value, key: &str) -> Result<Map<String, Value>> {
    let mut given: Map<String, Value> = config.optional(key)?.unwrap_or_default();
    given.retain(|_, value| !value.is_null());
    let is_nested = |value: &Value| value.is_object() && non_finite(value).is_none();
    if let Some((kind, _)) = given.iter().find(|(_, value)| is_nested(value)) {
        bail!(
            "RoPE settings for each kind of layer (`{kind}`) are not supported in this model type"
        )
    }
    Ok(given)
}

fn kind(rope: &Value) -> Result<String> {
    rope.required(if rope.has("rope_type") { "rope_type" } else { "type" })
}

fn is_proportional(config: &Value) -> Result<bool> {
    Ok(kind(&parameters(config)?)? == "proportional")
}

fn rotated_share(config: &Value) -> Result<f64> {
    Ok(parameters(config)?.optional("partial_rotary_factor")?.unwrap_or(1.))
}

fn trained_length(rope: &Value) -> Result<f64> {
    rope.positive("original_max_position_embeddings")
}

/// transformers takes a zero for an absent key here.
fn nonzero(rope: &Value, key: &str) -> Result<Option<f64>> {
    Ok(rope.optional(key)?.filter(|&number: &f64| number != 0.))
}

/// The share is linear in the turns that a pair makes over the trained length.
fn llama3_shares(rope: &Value, frequencies: &[f64]) -> Result<Vec<f64>> {
    let (low, high) = (rope.positive("low_freq_factor")?, rope.positive("high_freq_factor")?);
    if high < low {
        bail!("`high_freq_factor` is {high}; expected at least `low_freq_factor`, {low}")
    }
    let length = trained_length(rope)?;
    let share = |frequency: f64| ((length * frequency / TAU - low) / (high - low)).clamp(0., 1.);
    Ok(frequencies.iter().copied().map(share).collect())
}

/// The share is linear in the pair's index, between the pairs that make `beta_fast` and
/// `beta_slow` turns over the trained length.
fn yarn_shares(rope: &Value, theta: f64, width: usize) -> Result<Vec<f64>> {
    let length = trained_length(rope)?;
    let pair_with = |turns: f64| width as f64 / 2. * (length / (turns * TAU)).log(theta);
    let mut first = pair_with(nonzero(rope, "beta_fast")?.unwrap_or(32.));
    let mut last = pair_with(nonzero(rope, "beta_slow")?.unwrap_or(1.));
    if !(first.is_finite() && last.is_finite()) {
        bail!("YaRN needs positive `beta_fast` and `beta_slow`, and a `rope_theta` other than 1")
    }
    if rope.optional::<bool>("truncate")?.unwrap_or(true) {
        (first, last) = (first.floor(), last.ceil());
    }
    let (first, last) = (first.max(0.), last.min(width as f64 - 1.));
    let span = if first == last { 0.001 } else { last - first };
    Ok((0..width / 2).map(|pair| 1. - ((pair as f64 - first) / span).clamp(0., 1.)).collect())
}
