//! Rotary position embeddings: plain, linear, YaRN and Llama 3's.

use crate::models::keys::Keys;
use candle_core::{DType, Device, Result, Tensor, bail};
use candle_nn::rotary_emb::{rope_i, rope_thd};
use serde_json::{Map, Value, json};
use std::f64::consts::TAU;
use std::ops::Range;

#[derive(Clone, Debug)]
pub(super) struct Rope {
    /// Radians a position, for each pair of channels.
    frequencies: Vec<f32>,
    /// Multiplies the cosines and sines.
    amplitude: f32,
    /// Pairs are neighbours, and not half a head apart.
    interleaved: bool,
    /// What DeepSeek multiplies its attention scores by.
    pub deepseek_score_factor: f64,
}

/// The rotation of the tokens of one pass.
pub(super) struct Rotation {
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
}

impl Rope {
    /// Reads `rope_parameters`, or the older `rope_theta` and `rope_scaling`, for `width` channels.
    pub(super) fn new(config: &Keys, width: usize, interleaved: bool) -> Result<Self> {
        if !width.is_multiple_of(2) {
            bail!("the config rotates {width} channels of each head; expected an even number")
        }
        let rope = parameters(config)?;
        let theta = rope.positive("rope_theta")?;
        let plain = (0..width / 2).map(|pair| theta.powf(-2. * pair as f64 / width as f64));
        let plain: Vec<f64> = plain.collect();

        // Every scaling slows each pair by `factor`, except for a share of it that is kept.
        let kind: String =
            rope.required(if rope.has("rope_type") { "rope_type" } else { "type" })?;
        let (factor, kept) = match kind.as_str() {
            "default" => (1., vec![1.; plain.len()]),
            // Dynamic scaling sets in past `max_position_embeddings`, where the decoder stops.
            "dynamic" => (rope.positive("factor")?, vec![1.; plain.len()]),
            "linear" => (rope.positive("factor")?, vec![0.; plain.len()]),
            "llama3" => (rope.positive("factor")?, llama3_shares(&rope, &plain)?),
            "yarn" => {
                let stretch = config.positive("max_position_embeddings")? / trained_length(&rope)?;
                let factor = rope.optional_positive("factor")?.unwrap_or(stretch);
                (factor, yarn_shares(&rope, theta, width)?)
            }
            _ => bail!(
                "RoPE scaling `{kind}` is not supported; \
                 expected default, dynamic, linear, llama3 or yarn"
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
        Ok(Self { frequencies, amplitude, interleaved, deepseek_score_factor })
    }

    /// Made for each pass, so that a long context costs no table.
    pub(super) fn at(
        &self,
        positions: Range<usize>,
        dtype: DType,
        device: &Device,
    ) -> Result<Rotation> {
        let table = |function: fn(f32) -> f32| {
            let row = |position| self.frequencies.iter().map(move |f| position as f32 * f);
            let values = positions.clone().flat_map(row).map(|x| function(x) * self.amplitude);
            let shape = (positions.len(), self.frequencies.len());
            Tensor::from_vec(values.collect(), shape, &Device::Cpu)?
                .to_dtype(dtype)?
                .to_device(device)
        };
        Ok(Rotation { cos: table(f32::cos)?, sin: table(f32::sin)?, interleaved: self.interleaved })
    }
}

impl Rotation {
    /// Rotates `x [tokens, heads, width]`.
    pub(super) fn apply(&self, x: &Tensor) -> Result<Tensor> {
        if self.interleaved {
            let by_head = x.transpose(0, 1)?.contiguous()?.unsqueeze(0)?;
            return rope_i(&by_head, &self.cos, &self.sin)?.squeeze(0)?.transpose(0, 1);
        }
        rope_thd(&x.contiguous()?.unsqueeze(0)?, &self.cos, &self.sin)?.squeeze(0)
    }
}

/// Both spellings as one object, with transformers' order of precedence.
fn parameters(config: &Keys) -> Result<Keys> {
    const TRAINED: &str = "original_max_position_embeddings";
    let object = |key| config.optional::<Map<String, Value>>(key).map(Option::unwrap_or_default);
    let older = object("rope_scaling")?;
    let mut given = if older.is_empty() { object("rope_parameters")? } else { older };
    given.retain(|_, value| !value.is_null());
    if let Some((key, _)) = given.iter().find(|(_, value)| value.is_object()) {
        bail!("RoPE settings for each kind of layer (`{key}`) are not supported")
    }
    if let Some(length) = config.optional(TRAINED)? {
        given.insert(TRAINED.into(), length);
    }
    let rope = Keys::new("rope_parameters", given.into())?.with_defaults(json!({
        "type": "default",
        "rope_theta": config.optional::<Value>("rope_theta")?,
        "partial_rotary_factor": config.optional::<Value>("partial_rotary_factor")?,
        TRAINED: config.optional::<Value>("max_position_embeddings")?,
    }))?;
    match rope.optional::<f64>("partial_rotary_factor")? {
        Some(share) if share != 1. => bail!("`partial_rotary_factor` is {share}; expected 1"),
        _ => Ok(rope),
    }
}

fn trained_length(rope: &Keys) -> Result<f64> {
    rope.positive("original_max_position_embeddings")
}

/// transformers takes a zero for an absent key here.
fn nonzero(rope: &Keys, key: &str) -> Result<Option<f64>> {
    Ok(rope.optional(key)?.filter(|&number: &f64| number != 0.))
}

/// The share is linear in the turns that a pair makes over the trained length.
fn llama3_shares(rope: &Keys, frequencies: &[f64]) -> Result<Vec<f64>> {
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
fn yarn_shares(rope: &Keys, theta: f64, width: usize) -> Result<Vec<f64>> {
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
