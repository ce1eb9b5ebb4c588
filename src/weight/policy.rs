//! Whether layers round their input: a policy, applied to the schemes of some weights.

use super::{InputScheme, Weight};
use crate::format::{ErrorAllowance, Format, InputRounding, Recipe};
use candle_core::{Error, Result, bail};
use std::fmt;
use std::str::FromStr;

/// Whether layers round their input. Parses from and prints as its lower-case name.
///
/// ```
/// use candle_fp8::ActivationPolicy;
///
/// assert_eq!("unquantized".parse::<ActivationPolicy>()?, ActivationPolicy::Unquantized);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ActivationPolicy {
    /// Where that is expected to be faster, and at least as accurately as [`Self::Checkpoint`]. It
    /// adds no more error than BF16 rounding to a weight-only checkpoint, and no more than FP8 in
    /// groups of 128 to weights that are quantized on load.
    #[default]
    Auto,
    /// Exactly as the checkpoint's scheme says, on every device.
    Checkpoint,
    /// Never: W8A16 and W4A16.
    Unquantized,
}

impl ActivationPolicy {
    const NAMED: [(&str, Self); 3] = [
        ("auto", Self::Auto),
        ("checkpoint", Self::Checkpoint),
        ("unquantized", Self::Unquantized),
    ];

    /// The rounding of a product in which each of `groups` has its own rows of input, if one
    /// rounding can serve them all.
    pub(crate) fn rounding(self, groups: &[&Weight]) -> Option<InputRounding> {
        let schemes = groups.iter().map(|weight| weight.input);
        match self {
            Self::Auto => schemes.map(allowance).reduce(stricter).map(InputRounding::Within),
            Self::Checkpoint => as_the_checkpoint(&schemes.collect::<Vec<_>>()),
            Self::Unquantized => Some(InputRounding::Never),
        }
    }

    /// Whether two weights can multiply the same rounded input.
    pub(crate) fn can_share_input(self, a: &Weight, b: &Weight) -> bool {
        self != Self::Checkpoint || self.rounding(&[a]) == self.rounding(&[b])
    }
}

fn allowance(scheme: InputScheme) -> ErrorAllowance {
    // Also for FP4: an outlier spoils its whole group, so a wider one could do worse.
    let fp8 = |recipe: Recipe, amax_bound: Option<f32>| ErrorAllowance::Fp8 {
        group: recipe.format.block().1,
        amax_bound: amax_bound.unwrap_or(f32::INFINITY),
        has_fp4_inputs: matches!(recipe.format, Format::Nvfp4 | Format::Mxfp4),
    };
    match scheme {
        InputScheme::Unrounded => ErrorAllowance::Bf16,
        InputScheme::QuantizedOnLoad => fp8(Format::Fp8Block { rows: 1, cols: 128 }.into(), None),
        InputScheme::Dynamic(recipe) => fp8(recipe, recipe.amax_bound),
        InputScheme::Calibrated(recipe, scale) => fp8(
            recipe,
            (recipe.format == Format::Fp8Tensor).then_some(recipe.format.element().max() * scale),
        ),
    }
}

/// The narrower groups, and no clipping that either lacks.
fn stricter(a: ErrorAllowance, b: ErrorAllowance) -> ErrorAllowance {
    use ErrorAllowance::{Bf16, Fp8};
    match (a, b) {
        (
            Fp8 { group, amax_bound, has_fp4_inputs },
            Fp8 { group: other_group, amax_bound: other_bound, has_fp4_inputs: other_has },
        ) => Fp8 {
            group: group.min(other_group),
            amax_bound: amax_bound.max(other_bound),
            has_fp4_inputs: has_fp4_inputs && other_has,
        },
        (Bf16, _) | (_, Bf16) => Bf16,
    }
}

fn as_the_checkpoint(schemes: &[InputScheme]) -> Option<InputRounding> {
    use InputScheme::{Calibrated, Dynamic, QuantizedOnLoad, Unrounded};
    match schemes.iter().find(|scheme| matches!(scheme, Dynamic(_) | Calibrated(..))) {
        Some(&Dynamic(recipe)) => schemes
            .iter()
            .all(|&other| other == Dynamic(recipe))
            .then_some(InputRounding::Dynamic(recipe)),
        Some(&Calibrated(recipe, _)) => {
            let scales = schemes.iter().map(|scheme| match *scheme {
                Calibrated(other, scale) if other == recipe => Some(Some(scale)),
                Unrounded | QuantizedOnLoad => Some(None),
                _ => None,
            });
            Some(InputRounding::Calibrated(recipe, scales.collect::<Option<_>>()?))
        }
        _ => Some(InputRounding::Never),
    }
}

impl fmt::Display for ActivationPolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Self::NAMED
            .iter()
            .filter(|(_, policy)| policy == self)
            .try_for_each(|(name, _)| f.pad(name))
    }
}

impl FromStr for ActivationPolicy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match Self::NAMED.iter().find(|(name, _)| name.eq_ignore_ascii_case(text)) {
            Some((_, policy)) => Ok(*policy),
            None => bail!(
                "unknown activation policy `{text}`; expected auto, checkpoint or unquantized"
            ),
        }
    }
}
