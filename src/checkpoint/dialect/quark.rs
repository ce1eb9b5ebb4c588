//! AMD Quark: one scheme for all layers, and others for layers that match a glob or a class.

use super::scheme::{Input, Rule, Targets};
use crate::checkpoint::files::json::Fields;
use crate::error::about;
use crate::format::{Format, Recipe, ScaleRounding};
use candle_core::{Result, bail};
use fancy_regex::{Regex, escape};
use serde_json::Value;
use std::sync::Arc;

pub(super) fn rules(config: &Value) -> Result<Vec<Rule>> {
    if let Some(kind) =
        config["export"].text("weight_format")?.filter(|kind| kind != "real_quantized")
    {
        bail!("`weight_format` {kind} is not supported; expected real_quantized")
    }
    for algorithm in config["algo_config"].as_array().into_iter().flatten() {
        if let Some(key) =
            ["online_r1_rotation", "r3", "r4"].iter().find(|key| algorithm[key] == true)
        {
            bail!("`{key}`: rotations at run time are not supported; expected it to be false")
        }
    }
    let Some(global) = config.object("global_quant_config")? else {
        bail!("`global_quant_config` is missing; expected the scheme of the layers")
    };
    let every_layer = || Targets { every_layer: true, ..Targets::default() };
    let mut rules = Vec::new();
    for (glob, scheme) in config.entries("layer_quant_config")? {
        let pattern = glob.split('*').map(escape).collect::<Vec<_>>().join(".*");
        let pattern = Regex::new(&format!("^{pattern}$")).map_err(|error| about(glob, error))?;
        let targets = Targets { patterns: vec![pattern], ..Targets::default() };
        rules.extend(rule(scheme, targets).map_err(|error| about(glob, error))?);
    }
    let by_class = config.entries("layer_type_quant_config")?.map(|(_, scheme)| scheme);
    for scheme in by_class.chain([global]) {
        rules.extend(rule(scheme, every_layer())?);
    }
    Ok(rules)
}

fn rule(scheme: &Value, targets: Targets) -> Result<Option<Rule>> {
    let Some(weight) = scheme.field("weight") else { return Ok(None) };
    if scheme.has("bias") {
        bail!("quantized biases are not supported; expected `bias` to be null")
    }
    let weights = format(weight).map_err(|error| about("weight", error))?;
    // Scales along the other axis of a square weight would have the same shape.
    if weights == Format::Fp8Channel && weight.integer("ch_axis")?.is_some_and(|axis| axis != 0) {
        bail!(
            "a weight's `ch_axis` is {}; expected 0, one scale for each output",
            weight["ch_axis"]
        )
    }
    let input = match scheme.field("input_tensors") {
        Some(spec) => input(spec).map_err(|error| about("input_tensors", error))?,
        None => Input::Unrounded,
    };
    Ok(Some(Rule { targets: Arc::new(targets), ..Rule::new(weights, input) }))
}

/// The spec of the elements and, for NVFP4, the spec that quantizes their scales.
fn stages(spec: &Value) -> Result<(&Value, Option<&Value>)> {
    match spec.as_array().map_or(std::slice::from_ref(spec), Vec::as_slice) {
        [elements] => Ok((elements, None)),
        [elements, scales] if scales.flag("is_scale_quant")? => Ok((elements, Some(scales))),
        _ => bail!("quantizing in several stages is not supported; expected one, or NVFP4's two"),
    }
}

fn format(spec: &Value) -> Result<Format> {
    let (spec, of_scales) = stages(spec)?;
    if spec.optional("symmetric")? == Some(false) {
        bail!("asymmetric quantization is not supported; expected `symmetric` to be true")
    }
    let (dtype, scheme) = (spec.required::<String>("dtype")?, spec.required::<String>("qscheme")?);
    let group = spec.integer("group_size")?;
    let is_mx = spec.text("scale_format")?.is_none_or(|format| format == "e8m0");
    let scale_dtype =
        of_scales.unwrap_or(&Value::Null).text("dtype")?.or(spec.text("scale_format")?);
    if let Some(name) = scale_dtype.filter(|name| name.contains("e5m")) {
        bail!("scales in {name} are not supported; expected F32, E8M0 or E4M3")
    }
    Ok(match (dtype.as_str(), scheme.as_str(), group, of_scales) {
        ("fp8_e4m3", "per_tensor", _, None) => Format::Fp8Tensor,
        ("fp8_e4m3", "per_channel", _, None) => Format::Fp8Channel,
        ("fp8_e4m3", "per_block", _, None) => spec
            .block("block_size")?
            .map_or(Format::FP8_BLOCK, |(rows, cols)| Format::Fp8Block { rows, cols }),
        ("fp8_e4m3", "per_group", Some(32), None) if is_mx => Format::Mxfp8,
        ("fp8_e4m3", "per_group", Some(cols @ 1..), None) => {
            Format::Fp8Block { rows: 1, cols: cols as usize }
        }
        ("fp4", "per_group", Some(32), None) if is_mx => Format::Mxfp4,
        ("fp4", "per_group", Some(16), _) => Format::Nvfp4,
        _ => bail!(
            "`dtype` {dtype} with `qscheme` {scheme} is not supported; \
             expected fp8_e4m3, or fp4 as MXFP4 or NVFP4"
        ),
    })
}

fn input(spec: &Value) -> Result<Input> {
    let (format, (elements, of_scales)) = (format(spec)?, stages(spec)?);
    let rounding = match (format, elements.text("scale_calculation_mode")?.as_deref()) {
        (Format::Mxfp8 | Format::Mxfp4, Some("ceil")) => ScaleRounding::RoundUp,
        // Quark's default, `even`, moves up from a significand of 1.75 in FP4 and of 1.94 in FP8.
        (Format::Mxfp4, Some("even") | None) => ScaleRounding::CompressedTensors,
        (Format::Mxfp8 | Format::Mxfp4, _) => ScaleRounding::Floor,
        _ => ScaleRounding::Standard,
    };
    let is_dynamic = of_scales.unwrap_or(elements).flag("is_dynamic")?;
    Ok(if format.has_tensor_scale() && !is_dynamic {
        Input::Calibrated(Recipe::new(format))
    } else {
        Input::dynamic_like(format, rounding)
    })
}
