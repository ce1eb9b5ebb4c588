//! Intel AutoRound's own format: one scheme, and the keys that differ from it for single layers.

use super::scheme::{Input, Rule, Targets};
use crate::checkpoint::files::json::{Fields, with_defaults};
use crate::error::about;
use crate::format::{Format, Recipe, ScaleRounding};
use candle_core::{Result, bail};
use fancy_regex::Regex;
use serde_json::{Map, Value};
use std::sync::Arc;

const SCHEME_KEYS: [&str; 7] = [
    "bits",
    "data_type",
    "group_size",
    "act_bits",
    "act_data_type",
    "act_group_size",
    "act_dynamic",
];

pub(super) fn rules(config: &Value) -> Result<Vec<Rule>> {
    let rotations = ["rotation_config", "hadamard_config", "spinquant_config"];
    let is_set =
        |key: &&str| config.field(key).is_some_and(|value| *value != Value::from(Map::new()));
    if let Some(key) = rotations.into_iter().find(is_set) {
        bail!("`{key}`: rotations at run time are not supported; expected none")
    }
    let mut rules =
        Vec::from_iter(rule(config, Targets { every_layer: true, ..Targets::default() })?);
    let common =
        Value::from(Map::from_iter(SCHEME_KEYS.map(|key| (key.into(), config[key].clone()))));
    for (layer, own) in config.entries("extra_config")? {
        // A key is a layer's name or a regex.
        let is_regex = layer.contains(['*', '\\', '(', '[']);
        let patterns = Vec::from_iter(is_regex.then(|| Regex::new(layer).ok()).flatten());
        let targets = Targets { names: [layer.clone()].into(), patterns, every_layer: false };
        let scheme = with_defaults(own.clone(), common.clone());
        rules.extend(rule(&scheme, targets).map_err(|error| about(layer, error))?);
    }
    Ok(rules)
}

fn rule(scheme: &Value, targets: Targets) -> Result<Option<Rule>> {
    let Some(weights) = format(scheme, "")? else { return Ok(None) };
    let data_type = scheme.text("act_data_type")?.unwrap_or_default();
    let input = match format(scheme, "act_")? {
        None => Input::Unrounded,
        Some(Format::Nvfp4) if data_type.contains("static_gs") => Input::Calibrated(
            Recipe::new(Format::Nvfp4).with_rounding(ScaleRounding::CompressedTensors),
        ),
        Some(Format::Fp8Tensor) if scheme.optional("act_dynamic")? == Some(false) => {
            Input::STATIC_FP8
        }
        Some(format @ (Format::Mxfp8 | Format::Mxfp4)) if !data_type.contains("rceil") => {
            Input::dynamic_like(format, ScaleRounding::Floor)
        }
        Some(format) => Input::dynamic_like(format, ScaleRounding::Standard),
    };
    Ok(Some(Rule { targets: Arc::new(targets), ..Rule::new(weights, input) }))
}

/// From the keys that begin with `start`; `None` if they leave the values as they are.
fn format(scheme: &Value, start: &str) -> Result<Option<Format>> {
    let [bits, data_type, group_size] =
        ["bits", "data_type", "group_size"].map(|key| format!("{start}{key}"));
    let Some(bits @ ..16) = scheme.integer(&bits)? else { return Ok(None) };
    let name = scheme.text(&data_type)?.unwrap_or("int".into());
    let is_known =
        |family: &str| name.starts_with(family) && !name.contains("e5m") && !name.contains("int");
    Ok(Some(match bits {
        8 if is_known("mx_fp") => Format::Mxfp8,
        4 if is_known("mx_fp") => Format::Mxfp4,
        4 if is_known("nv_fp") => Format::Nvfp4,
        8 if is_known("fp") || is_known("block_fp") => match scheme.integer(&group_size) {
            Ok(Some(0)) => Format::Fp8Tensor,
            Ok(Some(cols @ 1..)) => Format::Fp8Block { rows: 1, cols: cols as usize },
            Ok(_) => Format::Fp8Channel,
            Err(_) => scheme
                .block(&group_size)?
                .map_or(Format::FP8_BLOCK, |(rows, cols)| Format::Fp8Block { rows, cols }),
        },
        _ => bail!(
            "`{data_type}` {name} in {bits} bits is not supported; expected E4M3, MXFP8, MXFP4 or NVFP4"
        ),
    }))
}
