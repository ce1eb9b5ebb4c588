//! A config without its dialect: the formats that layers may have, and the input of each.

use crate::format::{Format, Recipe, ScaleRounding};
use fancy_regex::Regex;
use std::collections::HashSet;
use std::sync::Arc;

/// What a config says of a layer's input.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Input {
    Unrounded,
    Dynamic(Recipe),
    /// The scale is a tensor of the layer.
    Calibrated(Recipe),
}

impl Input {
    pub(crate) const STATIC_FP8: Self = Self::Calibrated(Recipe::new(Format::Fp8Tensor));

    /// Dynamic scales that cover the same columns as the scales of `weights`.
    pub(crate) fn dynamic_like(weights: Format, rounding: ScaleRounding) -> Self {
        let format = match weights {
            Format::Fp8Block { cols, .. } => Format::Fp8Block { rows: 1, cols },
            format => format,
        };
        Self::Dynamic(Recipe::new(format).with_rounding(rounding))
    }
}

/// The layers that a rule names.
#[derive(Debug, Default)]
pub(crate) struct Targets {
    pub names: HashSet<String>,
    pub patterns: Vec<Regex>,
    pub every_layer: bool,
}

/// How closely a rule names a layer.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Match {
    Not,
    ByClass,
    ByPattern,
    ByName,
}

impl Targets {
    fn matches(&self, layer: &str) -> Match {
        let mut parents = layer.match_indices('.').map(|(end, _)| &layer[..end]);
        if self.names.contains(layer) || parents.any(|parent| self.names.contains(parent)) {
            Match::ByName
        } else if self.patterns.iter().any(|pattern| pattern.is_match(layer).unwrap_or(false)) {
            Match::ByPattern
        } else if self.every_layer {
            Match::ByClass
        } else {
            Match::Not
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Rule {
    pub weights: Format,
    pub input: Input,
    pub targets: Arc<Targets>,
    /// NVFP4 with a scale for 32 columns, which then serves two blocks of 16.
    pub has_double_blocks: bool,
}

impl Rule {
    pub(crate) fn new(weights: Format, input: Input) -> Self {
        Self { weights, input, targets: Arc::default(), has_double_blocks: false }
    }

    /// A format whose blocks are those of the stored scales.
    pub(crate) fn stored_blocks(&self) -> Format {
        if self.has_double_blocks { Format::Mxfp4 } else { self.weights }
    }

    /// Scales by tensor and by row cannot be mistaken for each other, so a rule for one takes both.
    fn formats(&self) -> Vec<Format> {
        match self.weights {
            Format::Fp8Tensor => vec![Format::Fp8Tensor, Format::Fp8Channel],
            Format::Fp8Channel => vec![Format::Fp8Channel, Format::Fp8Tensor],
            format => vec![format],
        }
    }
}

/// The FP8 formats that the shape of the scales tells apart when the config is silent.
pub(crate) const FP8_BY_SHAPE: [Format; 3] =
    [Format::FP8_BLOCK, Format::Fp8Tensor, Format::Fp8Channel];

/// Empty if the checkpoint declares nothing.
#[derive(Clone, Debug, Default)]
pub(crate) struct Scheme {
    pub rules: Vec<Rule>,
    /// Weights may be saved in BF16 beside the scales that they are to be rounded with.
    pub is_uncompressed: bool,
}

impl Scheme {
    /// The rules for layers that the config does not account for.
    pub(crate) fn undeclared(rounding: ScaleRounding) -> Self {
        let formats = FP8_BY_SHAPE.into_iter().chain([Format::Mxfp8, Format::Nvfp4, Format::Mxfp4]);
        let rules = formats.flat_map(|format| {
            let calibrated = match format {
                Format::Nvfp4 => Input::Calibrated(Recipe::new(format).with_rounding(rounding)),
                Format::Fp8Tensor
                | Format::Fp8Channel
                | Format::Fp8Block { .. }
                | Format::Mxfp8
                | Format::Mxfp4 => Input::STATIC_FP8,
            };
            [Rule::new(format, Input::Unrounded), Rule::new(format, calibrated)]
        });
        Self { rules: rules.collect(), is_uncompressed: false }
    }

    /// What `layer` may be, the likeliest first. The caller takes the first that fits the tensors,
    /// so it does not matter how producer and consumer resolve groups that overlap.
    pub(crate) fn candidates(&self, layer: &str, has_input_scale: bool) -> Vec<Rule> {
        let mut ranked = Vec::new();
        for rule in &self.rules {
            let matches =
                if self.rules.len() > 1 { rule.targets.matches(layer) } else { Match::Not };
            let explains_input = matches!(rule.input, Input::Calibrated(_)) == has_input_scale;
            for format in rule.formats() {
                let rank = (matches != Match::Not, explains_input, format == rule.weights, matches);
                ranked.push((rank, Rule { weights: format, ..rule.clone() }));
            }
        }
        ranked.sort_by_key(|(rank, ..)| std::cmp::Reverse(*rank));
        ranked.into_iter().map(|(_, rule)| rule).collect()
    }
}
