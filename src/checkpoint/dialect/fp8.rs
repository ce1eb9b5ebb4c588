//! `quant_method: fp8` and its relatives.

use super::modelopt;
use super::scheme::{FP8_BY_SHAPE, Input, Rule};
use crate::checkpoint::files::json::{Fields, number};
use crate::format::{Format, Recipe, ScaleRounding};
use candle_core::{Result, bail};
use serde_json::Value;

/// DeepSeek, Qwen, AutoFP8, and Mistral in Hugging Face's layout.
pub(crate) fn fp8(config: &Value) -> Result<Vec<Rule>> {
    require_e4m3(config, "fmt")?;
    let rounding = match config.text("scale_fmt")?.as_deref() {
        None | Some("float") => ScaleRounding::Standard,
        Some("ue8m0") => ScaleRounding::RoundUp,
        Some(other) => bail!("`scale_fmt` {other} is not supported; expected float or ue8m0"),
    };
    let formats = match config.block("weight_block_size")? {
        Some((1, 32)) if rounding == ScaleRounding::RoundUp => vec![Format::Mxfp8],
        Some((rows, cols)) => vec![Format::Fp8Block { rows, cols }],
        None => FP8_BY_SHAPE.to_vec(),
    };
    let mut rules = rules(&formats, rounding, config.text("activation_scheme")?.as_deref())?;
    match config.text("expert_dtype")?.as_deref() {
        None | Some("fp8") => {}
        // DeepSeek-V4's FP4 experts take the same FP8 activations as its other layers.
        Some("fp4") => {
            rules.push(Rule::new(Format::Mxfp4, Input::dynamic_like(formats[0], rounding)))
        }
        Some(other) => bail!("`expert_dtype` {other} is not supported; expected fp8 or fp4"),
    }
    // ModelOpt keeps this config when it requantizes some layers of an FP8 model.
    rules.extend(modelopt::layer_rules(config)?);
    Ok(rules)
}

/// MiniMax.
pub(crate) fn mxfp8(config: &Value) -> Result<Vec<Rule>> {
    if let Some(block) = config.block("weight_block_size")?.filter(|&block| block != (1, 32)) {
        bail!("`weight_block_size` is {block:?}; expected [1, 32] for mxfp8")
    }
    rules(&[Format::Mxfp8], ScaleRounding::Standard, config.text("activation_scheme")?.as_deref())
}

pub(crate) fn fbgemm(config: &Value) -> Result<Vec<Rule>> {
    let positive =
        |value: &Value| number(value).map(|x| x as f32).filter(|x| x.is_finite() && *x > 0.);
    let bound = config.typed("activation_scale_ub", "a positive number", positive)?;
    let per_token = Recipe::new(Format::Fp8Channel).with_amax_bound(bound.unwrap_or(1200.));
    Ok(vec![Rule::new(Format::Fp8Channel, Input::Dynamic(per_token))])
}

/// Mistral's own `params.json`.
pub(crate) fn mistral(config: &Value) -> Result<Vec<Rule>> {
    require_e4m3(config, "qformat_weight")?;
    let formats = match (config.integer("block_size_out")?, config.integer("block_size_in")?) {
        (None, None) => FP8_BY_SHAPE.to_vec(),
        (Some(rows @ 1..), Some(cols @ 1..)) => {
            vec![Format::Fp8Block { rows: rows as usize, cols: cols as usize }]
        }
        _ => bail!("expected two positive sizes in `block_size_out` and `block_size_in`"),
    };
    let activations = match config.text("qscheme_act")?.as_deref() {
        None => None,
        Some("tensor") => Some("static"),
        Some("no_scales" | "block") => Some("dynamic"),
        Some(other) => {
            bail!("`qscheme_act` {other} is not supported; expected TENSOR, NO_SCALES or BLOCK")
        }
    };
    rules(&formats, ScaleRounding::Standard, activations)
}

fn rules(
    formats: &[Format],
    rounding: ScaleRounding,
    activations: Option<&str>,
) -> Result<Vec<Rule>> {
    let mut rules = Vec::new();
    for &format in formats {
        let dynamic = Input::dynamic_like(format, rounding);
        let inputs = match activations {
            Some("dynamic") => vec![dynamic],
            Some("static") => vec![Input::STATIC_FP8],
            // A stored input scale picks the second.
            None => vec![dynamic, Input::STATIC_FP8],
            Some(other) => {
                bail!("`activation_scheme` {other} is not supported; expected static or dynamic")
            }
        };
        rules.extend(inputs.into_iter().map(|input| Rule::new(format, input)));
    }
    Ok(rules)
}

fn require_e4m3(config: &Value, key: &str) -> Result<()> {
    match config.text(key)? {
        Some(name) if !(name.ends_with("e4m3") || name.ends_with("e4m3fn")) => {
            bail!("`{key}` {name} is not supported; expected e4m3")
        }
        _ => Ok(()),
    }
}
