//! compressed-tensors, which llm-compressor writes: groups of layers, each with its own scheme.

use super::scheme::{FP8_BY_SHAPE, Input, Rule, Targets};
use crate::checkpoint::files::json::Fields;
use crate::error::about;
use crate::format::element::Element;
use crate::format::{Format, Recipe, ScaleRounding, ScaleType};
use candle_core::{Result, bail};
use fancy_regex::RegexBuilder;
use serde_json::Value;
use std::sync::Arc;

const STORAGE_FORMATS: [&str; 7] = [
    "float-quantized",
    "naive-quantized",
    "mxfp8-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
    "dense",
];

pub(crate) fn rules(config: &Value, rounding: ScaleRounding) -> Result<Vec<Rule>> {
    refuse_online_rotations(config)?;
    if let Some(sparsity) = config.object("sparsity_config")?
        && let Some(format) = sparsity.text("format")?.filter(|format| format != "dense")
    {
        bail!("the sparse format {format} is not supported; expected dense in `sparsity_config`")
    }
    let storage = config.text("format")?;
    let mut rules = Vec::new();
    for (name, group) in config.entries("config_groups")? {
        let parsed = match group {
            Value::Array(_) => {
                preset(name, rounding).and_then(|rules| with_targets(rules, Some(group)))
            }
            Value::Object(_) | Value::Null => group_rules(group, storage.as_deref(), rounding),
            _ => bail!("config group `{name}` is {group}; expected an object or a list of targets"),
        };
        rules.extend(parsed.map_err(|error| about(format_args!("config group `{name}`"), error))?);
    }
    require_known_storage(storage.as_deref())?;
    Ok(rules)
}

/// Whether the model was saved with `save_compressed=False`.
pub(crate) fn is_uncompressed(config: &Value) -> Result<bool> {
    let status = config.text("quantization_status")?;
    Ok(matches!(status.as_deref(), Some("frozen" | "calibration" | "decompressed"))
        || config.text("format")?.as_deref() == Some("dense"))
}

/// A rotation of weights is already folded into the stored ones. Any other would have to run.
fn refuse_online_rotations(config: &Value) -> Result<()> {
    let Some(transforms) = config.object("transform_config")? else { return Ok(()) };
    let is_folded = |step: &Value| {
        let location = step.text("location").ok().flatten();
        matches!(location.as_deref(), Some("weight_input" | "weight_output"))
    };
    let is_set =
        |value: &Value| !value.is_null() && value.as_object().is_none_or(|map| !map.is_empty());
    let online = transforms.entries("config_groups")?.find(|(_, group)| {
        !group["apply"].as_array().is_some_and(|steps| steps.iter().all(is_folded))
    });
    let unknown = config
        .entries("transform_config")?
        .find(|(key, value)| *key != "config_groups" && is_set(value));
    if let Some((name, _)) = online.or(unknown) {
        bail!(
            "`{name}` in `transform_config`: rotations at run time are not supported; \
             expected only the locations weight_input and weight_output"
        )
    }
    Ok(())
}

fn require_known_storage(storage: Option<&str>) -> Result<()> {
    match storage.filter(|name| !STORAGE_FORMATS.contains(&name.replace('_', "-").as_str())) {
        Some(name) => bail!(
            "`format` {name} is not supported; expected one of {}",
            STORAGE_FORMATS.join(", ")
        ),
        None => Ok(()),
    }
}

fn preset(name: &str, rounding: ScaleRounding) -> Result<Vec<Rule>> {
    let name = name.to_ascii_uppercase();
    let weights = match name.trim_end_matches("A16") {
        "UNQUANTIZED" => return Ok(Vec::new()),
        "FP8" => Format::Fp8Tensor,
        "FP8_DYNAMIC" => Format::Fp8Channel,
        "FP8_BLOCK" => Format::FP8_BLOCK,
        "MXFP8" => Format::Mxfp8,
        "NVFP4" => Format::Nvfp4,
        "MXFP4" => Format::Mxfp4,
        _ => bail!("this preset is not supported; expected one of FP8, MXFP8, NVFP4 or MXFP4"),
    };
    let input = match weights {
        _ if name.ends_with("A16") => Input::Unrounded,
        Format::Fp8Tensor | Format::Nvfp4 => {
            Input::Calibrated(Recipe::new(weights).with_rounding(rounding))
        }
        _ => Input::dynamic_like(weights, rounding),
    };
    Ok(vec![Rule::new(weights, input)])
}

fn group_rules(group: &Value, storage: Option<&str>, rounding: ScaleRounding) -> Result<Vec<Rule>> {
    let Some(weights) = group.object("weights")? else { return Ok(Vec::new()) };
    let own_storage = group.text("format")?;
    let storage = own_storage.as_deref().or(storage);
    let formats = weight_formats(weights, storage.unwrap_or_default())
        .map_err(|error| about("weights", error))?;
    require_known_storage(storage)?;
    let mut rules = Vec::new();
    for format in formats {
        let inputs = match group.object("input_activations")? {
            Some(args) => {
                inputs(args, format, rounding).map_err(|error| about("input_activations", error))?
            }
            None => vec![Input::Unrounded],
        };
        rules.extend(inputs.into_iter().map(|input| Rule::new(format, input)));
    }
    with_targets(rules, group.field("targets"))
}

/// The keys that weights and activations have in common.
struct Args {
    element: Option<Element>,
    strategy: Option<String>,
    group: Option<usize>,
}

impl Args {
    fn parse(args: &Value) -> Result<Self> {
        if let Some(kind) = args.text("type")?.filter(|kind| kind != "float") {
            bail!("`type` {kind} is not supported; expected float")
        }
        if args.typed("symmetric", "true or false", Value::as_bool)? == Some(false) {
            bail!("asymmetric quantization is not supported; expected `symmetric` to be true")
        }
        let mut strategy = args.text("strategy")?;
        let element = match args.integer("num_bits")? {
            Some(8) => Some(Element::E4M3),
            Some(4) => Some(Element::E2M1),
            Some(bits) => bail!("`num_bits` {bits} is not supported; expected 8 or 4"),
            None => (strategy.as_deref() == Some("tensor_group")).then_some(Element::E2M1),
        };
        let group = match args.integer("group_size")? {
            None => None,
            Some(size @ 1..) => Some(size as usize),
            Some(-1) => {
                strategy = strategy.filter(|name| name != "group").or(Some("channel".into()));
                None
            }
            Some(size) => bail!("`group_size` is {size}; expected a positive size, or -1"),
        };
        Ok(Self { element, strategy, group })
    }
}

fn has_exponent_scales(args: &Value) -> Result<Option<bool>> {
    Ok(args.text("scale_dtype")?.map(|dtype| dtype.ends_with("uint8") || dtype.contains("e8m0")))
}

fn fp4_format(group: usize) -> Result<Format> {
    match group {
        16 => Ok(Format::Nvfp4),
        32 => Ok(Format::Mxfp4),
        _ => bail!("FP4 in groups of {group} is not supported; expected 16 or 32"),
    }
}

/// Several formats where absent keys leave the choice to the tensors.
fn weight_formats(weights: &Value, storage: &str) -> Result<Vec<Format>> {
    let Args { element, strategy, group } = Args::parse(weights)?;
    if element.map_or(storage.contains("fp4"), |element| element == Element::E2M1) {
        return match group {
            Some(group) => Ok(vec![fp4_format(group)?]),
            None => Ok(vec![Format::Nvfp4, Format::Mxfp4]),
        };
    }
    let block =
        weights.block("block_structure")?.map(|(rows, cols)| Format::Fp8Block { rows, cols });
    let may_be_mx = has_exponent_scales(weights)?.unwrap_or(!storage.starts_with("float"));
    Ok(match (strategy.as_deref(), group, block) {
        (Some("tensor"), ..) => vec![Format::Fp8Tensor],
        (Some("channel"), ..) => vec![Format::Fp8Channel],
        (Some("block") | None, _, Some(block)) => vec![block],
        (Some("block"), ..) => vec![Format::FP8_BLOCK],
        (Some("group"), None, _) => vec![Format::Mxfp8],
        (Some("group") | None, Some(32), _) if may_be_mx => vec![Format::Mxfp8],
        (Some("group") | None, Some(cols), _) => vec![Format::Fp8Block { rows: 1, cols }],
        (None, ..) => [&FP8_BY_SHAPE[..], &[Format::Mxfp8]].concat(),
        (Some(other), ..) => {
            bail!("`strategy` {other} is not supported; expected tensor, channel, block or group")
        }
    })
}

/// Absent keys follow the weights.
fn inputs(args: &Value, weights: Format, rounding: ScaleRounding) -> Result<Vec<Input>> {
    let Args { element, strategy, group } = Args::parse(args)?;
    // "local" makes block scales from the data and the global scale from calibration.
    let is_dynamic = args.typed("dynamic", "true, false or \"local\"", |value| match value {
        Value::String(text) => text.eq_ignore_ascii_case("local").then_some(false),
        _ => value.as_bool(),
    })?;
    let is_mx = has_exponent_scales(args)?.unwrap_or(weights.scale_type() == ScaleType::E8M0);
    let weight_group = Some(weights.block().1).filter(|&cols| cols != usize::MAX);
    let format = match (
        element.unwrap_or(weights.element()),
        strategy.as_deref(),
        group.or(weight_group),
    ) {
        (Element::E2M1, _, group) => fp4_format(group.unwrap_or(16))?,
        (_, Some("tensor"), _) => Format::Fp8Tensor,
        (_, None, _) if group.is_none() && is_dynamic == Some(false) => Format::Fp8Tensor,
        (_, Some("token" | "channel"), _) => Format::Fp8Channel,
        (_, Some("group") | None, Some(32)) if is_mx => Format::Mxfp8,
        (_, Some("group") | None, Some(cols)) => Format::Fp8Block { rows: 1, cols },
        (_, None, None) => weights,
        (_, Some(other), _) => {
            bail!(
                "`strategy` {other} is not supported; expected tensor, token, or group with a size"
            )
        }
    };
    let recipe = Recipe::new(format).with_rounding(rounding);
    Ok(match (format, is_dynamic) {
        (Format::Fp8Tensor, None) => vec![Input::Dynamic(recipe), Input::Calibrated(recipe)],
        (Format::Fp8Tensor | Format::Nvfp4, Some(false) | None) => vec![Input::Calibrated(recipe)],
        _ => vec![Input::Dynamic(recipe)],
    })
}

/// A target is a layer's name, a Python regex after `re:`, or the name of a class.
fn with_targets(rules: Vec<Rule>, list: Option<&Value>) -> Result<Vec<Rule>> {
    let mut targets = Targets { every_layer: list.is_none(), ..Targets::default() };
    let entries =
        list.map(|list| list.as_array().map_or(std::slice::from_ref(list), Vec::as_slice));
    for entry in entries.unwrap_or_default() {
        let Some(target) = entry.as_str() else { bail!("a target is {entry}; expected a string") };
        if let Some(pattern) = target.strip_prefix("re:") {
            let anchored =
                RegexBuilder::new(&format!("^(?:{pattern})")).backtrack_limit(100_000).build();
            targets
                .patterns
                .push(anchored.map_err(|error| about(format_args!("target {entry}"), error))?);
        } else if target.starts_with(char::is_uppercase) && !target.contains('.') {
            targets.every_layer = true;
        } else {
            targets.names.insert(target.to_owned());
        }
    }
    let targets = Arc::new(targets);
    Ok(rules.into_iter().map(|rule| Rule { targets: targets.clone(), ..rule }).collect())
}
