//! NVIDIA ModelOpt, from `config.json` or `hf_quant_config.json`.

use super::compressed_tensors;
use super::scheme::{Input, Rule, Targets};
use crate::checkpoint::files::json::Fields;
use crate::format::{Format, Recipe, ScaleRounding};
use candle_core::{Result, bail};
use serde_json::Value;
use std::collections::BTreeMap;
use std::sync::Arc;

const ALGORITHMS: [(&str, Format, Input); 10] = [
    ("FP8", Format::Fp8Tensor, Input::STATIC_FP8),
    ("FP8_PER_CHANNEL_PER_TOKEN", Format::Fp8Channel, dynamic(Format::Fp8Channel)),
    ("FP8_PB_WO", Format::FP8_BLOCK, Input::Unrounded),
    ("MXFP8", Format::Mxfp8, dynamic(Format::Mxfp8)),
    ("NVFP4", Format::Nvfp4, Input::Calibrated(Recipe::new(Format::Nvfp4))),
    ("W4A16_NVFP4", Format::Nvfp4, Input::Unrounded),
    ("W4A8_NVFP4_FP8", Format::Nvfp4, Input::STATIC_FP8),
    ("MXFP4", Format::Mxfp4, dynamic(Format::Mxfp4)),
    ("W4A16_MXFP4", Format::Mxfp4, Input::Unrounded),
    ("W4A8_MXFP4_FP8", Format::Mxfp4, Input::STATIC_FP8),
];

const fn dynamic(format: Format) -> Input {
    Input::Dynamic(Recipe::new(format))
}

pub(crate) fn rules(config: &Value) -> Result<Vec<Rule>> {
    if let Some(algorithm) = config.text("quant_algo")?.filter(|name| name != "mixed_precision") {
        return Ok(vec![rule(&algorithm)?]);
    }
    let mut layers_by_algorithm = BTreeMap::<String, Targets>::new();
    for (layer, settings) in config.entries("quantized_layers")? {
        if let Some(algorithm) = settings.text("quant_algo")? {
            layers_by_algorithm.entry(algorithm).or_default().names.insert(layer.clone());
        }
    }
    if layers_by_algorithm.is_empty() {
        return compressed_tensors::rules(config, ScaleRounding::Standard);
    }
    layers_by_algorithm
        .into_iter()
        .map(|(algorithm, targets)| Ok(Rule { targets: Arc::new(targets), ..rule(&algorithm)? }))
        .collect()
}

fn rule(algorithm: &str) -> Result<Rule> {
    match ALGORITHMS.iter().find(|(name, ..)| name.eq_ignore_ascii_case(algorithm)) {
        Some(&(_, weights, input)) => Ok(Rule::new(weights, input)),
        None => bail!(
            "ModelOpt's `quant_algo` {} is not supported; expected MIXED_PRECISION or one of {}",
            algorithm.to_ascii_uppercase(),
            ALGORITHMS.map(|(name, ..)| name).join(", ")
        ),
    }
}
