//! NVIDIA ModelOpt, from `config.json` or `hf_quant_config.json`.

use super::compressed_tensors;
use super::scheme::{Input, Rule, Targets};
use crate::checkpoint::files::json::Fields;
use crate::format::{Format, Recipe, ScaleRounding};
use candle_core::{Result, bail};
use serde_json::Value;
use std::collections::BTreeMap;
use std::sync::Arc;

const ALGORITHMS: [(&str, Format, Input); 12] = [
    ("FP8", Format::Fp8Tensor, Input::STATIC_FP8),
    ("FP8_PER_CHANNEL_PER_TOKEN", Format::Fp8Channel, dynamic(Format::Fp8Channel)),
    ("FP8_PB_WO", Format::FP8_BLOCK, Input::Unrounded),
    ("FP8_PB", Format::FP8_BLOCK, dynamic(Format::FP8_BLOCK)),
    ("FP8_BLOCK_SCALES", Format::FP8_BLOCK, dynamic(Format::FP8_BLOCK)),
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
        return algorithm_rules(&algorithm, &group_sizes(config)?);
    }
    match layer_rules(config)? {
        rules if rules.is_empty() => compressed_tensors::rules(config, ScaleRounding::Standard),
        rules => Ok(rules),
    }
}

/// The rules of `quantized_layers`, which gives each layer its own algorithm.
pub(crate) fn layer_rules(config: &Value) -> Result<Vec<Rule>> {
    let mut layers_by_kind = BTreeMap::<_, Targets>::new();
    for (layer, settings) in config.entries("quantized_layers")? {
        if let Some(algorithm) = settings.text("quant_algo")? {
            let kind = (algorithm, group_sizes(settings)?);
            layers_by_kind.entry(kind).or_default().names.insert(layer.clone());
        }
    }
    let mut rules = Vec::new();
    for ((algorithm, own_sizes), targets) in layers_by_kind {
        let sizes = if own_sizes.is_empty() { group_sizes(config)? } else { own_sizes };
        let targets = Arc::new(targets);
        let with_targets = |rule| Rule { targets: targets.clone(), ..rule };
        rules.extend(algorithm_rules(&algorithm, &sizes)?.into_iter().map(with_targets));
    }
    Ok(rules)
}

/// `group_size`, which `config.json` may have only in its `config_groups`.
fn group_sizes(config: &Value) -> Result<Vec<usize>> {
    let groups = config.entries("config_groups")?.map(|(_, group)| &group["weights"]);
    let mut sizes = Vec::new();
    for settings in [config].into_iter().chain(groups) {
        sizes.extend(
            settings.integer("group_size")?.filter(|&size| size > 0).map(|size| size as usize),
        );
    }
    Ok(sizes)
}

/// One rule for each block size that the config allows, the declared ones first.
fn algorithm_rules(algorithm: &str, group_sizes: &[usize]) -> Result<Vec<Rule>> {
    let known = ALGORITHMS.iter().find(|(name, ..)| name.eq_ignore_ascii_case(algorithm));
    let Some(&(_, weights, input)) = known else {
        bail!(
            "ModelOpt's `quant_algo` {} is not supported; expected MIXED_PRECISION or one of {}",
            algorithm.to_ascii_uppercase(),
            ALGORITHMS.map(|(name, ..)| name).join(", ")
        )
    };
    let usual = Rule::new(weights, input);
    Ok(match weights {
        Format::Fp8Block { rows: usual_size, .. } => {
            let square = |&size: &usize| {
                let weights = Format::Fp8Block { rows: size, cols: size };
                let rounded = Input::dynamic_like(weights, ScaleRounding::Standard);
                Rule::new(weights, if input == Input::Unrounded { input } else { rounded })
            };
            // In a mixed config, a size of 16 is NVFP4's. `FP8_PB_WO` may have 128 all the same.
            let mut sizes: Vec<usize> =
                group_sizes.iter().copied().filter(|&size| size != 16).collect();
            if sizes.is_empty() || input == Input::Unrounded {
                sizes.push(usual_size);
            }
            sizes.iter().map(square).collect()
        }
        // The algorithm with FP8 activations has blocks of 32 even where its config is silent.
        Format::Nvfp4 if input == Input::STATIC_FP8 || group_sizes.contains(&32) => {
            vec![usual.clone(), Rule { has_double_blocks: true, ..usual }]
        }
        Format::Fp8Tensor | Format::Fp8Channel | Format::Mxfp8 | Format::Nvfp4 | Format::Mxfp4 => {
            vec![usual]
        }
    })
}
