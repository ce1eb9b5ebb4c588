//! How a block's largest magnitude becomes its scale. The CUDA kernels have the same rules in
//! `recipe.cuh`, except for the search.

use super::element::{E4M3_NAN, E8M0_NAN, Element, decode_e4m3, decode_e8m0, encode_e4m3};
use super::scale::{BlockScale, GlobalScale};
use super::{Format, ScaleType, scale_search};
use candle_core::{Result, bail};

/// The rule that turns a block's largest magnitude `a` into a scale. Decoding is the same for all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ScaleRounding {
    /// FP8: `a / 448` as it is. MXFP8 and MXFP4: [`Self::RoundUp`]. NVFP4: ModelOpt's rule.
    #[default]
    Standard,
    /// The smallest power of two that clips nothing. For FP8 this is DeepSeek's `ue8m0`.
    RoundUp,
    /// The OCP MX rule: `floor(log2 a)` less the element's largest exponent. It may clip.
    Floor,
    /// As compressed-tensors. MXFP8 and MXFP4: [`Self::Floor`], one higher from a significand of
    /// 1.75. NVFP4: a block scale that rounds to 0 becomes 0.125. FP8: [`Self::Standard`].
    CompressedTensors,
    /// NVFP4 and MXFP4: of a few scales around the standard one, that with the least squared error
    /// over the block. Other formats: [`Self::Standard`]. It is for weights: it runs on the CPU,
    /// wherever the tensor is, and a layer does not round its input by it.
    Search,
}

/// A [`Format`] and the choices that quantizing to it leaves open.
///
/// ```
/// use candle_fp8::{Format, Recipe, ScaleRounding};
///
/// let ue8m0 = Recipe::new(Format::FP8_BLOCK).with_rounding(ScaleRounding::RoundUp);
/// let fbgemm = Recipe::new(Format::Fp8Channel).with_amax_bound(1200.);
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Recipe {
    /// The format of the result.
    pub format: Format,
    /// How scales are rounded.
    pub rounding: ScaleRounding,
    /// Caps the magnitude that a scale is made for; larger values saturate.
    pub amax_bound: Option<f32>,
}

/// Orders as the magnitude does, with NaN on top, so that an integer maximum never loses a NaN.
#[inline(always)]
pub(crate) fn magnitude_bits(value: f32) -> u32 {
    value.to_bits() & 0x7fff_ffff
}

impl Recipe {
    /// The standard rounding and no bound.
    pub const fn new(format: Format) -> Self {
        Self { format, rounding: ScaleRounding::Standard, amax_bound: None }
    }

    /// The most accurate recipe for weights: [`ScaleRounding::Search`] for the FP4 formats.
    pub const fn for_weights(format: Format) -> Self {
        match format.element() {
            Element::E2M1 => Self::new(format).with_rounding(ScaleRounding::Search),
            Element::E4M3 => Self::new(format),
        }
    }

    /// Sets [`Self::rounding`].
    pub const fn with_rounding(self, rounding: ScaleRounding) -> Self {
        Self { rounding, ..self }
    }

    /// Sets [`Self::amax_bound`].
    pub const fn with_amax_bound(self, bound: f32) -> Self {
        Self { amax_bound: Some(bound), ..self }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        self.format.validate()?;
        if let Some(bound) = self.amax_bound.filter(|bound| !(bound.is_finite() && *bound > 0.)) {
            bail!("the bound on the largest magnitude is {bound}; expected a positive number")
        }
        if self.format == Format::Nvfp4 && self.is_power_of_two() {
            bail!("nvfp4 scales are E4M3 numbers; {:?} is for powers of two", self.rounding)
        }
        if self.searches() && self.amax_bound.is_some() {
            bail!("searched scales got a bound on the largest magnitude; expected one or the other")
        }
        Ok(())
    }

    /// Whether a block's scale depends on all of its values, and not on the largest alone.
    pub(crate) fn searches(&self) -> bool {
        self.rounding == ScaleRounding::Search && self.format.element() == Element::E2M1
    }

    /// If the recipe searches, improves the `scales` that [`Self::block_scale`] gave for a row.
    /// `row` is padded with zeros to whole blocks.
    #[inline(always)]
    pub(crate) fn search(&self, scales: &mut [BlockScale], row: &[f32], global: GlobalScale) {
        match self.format {
            _ if self.rounding != ScaleRounding::Search => {}
            Format::Nvfp4 => scale_search::nvfp4(scales, row, global),
            Format::Mxfp4 => scale_search::mxfp4(scales, row),
            Format::Fp8Tensor | Format::Fp8Channel | Format::Fp8Block { .. } | Format::Mxfp8 => {}
        }
    }

    fn is_power_of_two(&self) -> bool {
        self.format.scale_type() == ScaleType::E8M0
            || matches!(self.rounding, ScaleRounding::RoundUp | ScaleRounding::Floor)
    }

    /// NVFP4's global scale for a tensor whose largest magnitude is `amax`.
    pub(crate) fn global_scale(&self, amax: f32) -> GlobalScale {
        const RANGE: f32 = Element::E4M3.max() * Element::E2M1.max();
        // Below this the reciprocal, or the smallest block scale times the multiplier, leaves F32.
        const SMALLEST: f32 = 1e-30;
        if !amax.is_finite() {
            return GlobalScale::from_multiplier(f32::NAN);
        }
        if amax == 0. {
            return GlobalScale::ONE;
        }
        let amax = self.bounded(amax).max(SMALLEST);
        if self.rounding == ScaleRounding::CompressedTensors {
            let reciprocal = RANGE / amax;
            return GlobalScale { multiplier: 1. / reciprocal, reciprocal };
        }
        GlobalScale::from_multiplier(amax / RANGE)
    }

    /// The scale of a block whose largest magnitude is `amax`; NaN if that is not finite.
    #[inline(always)]
    pub(crate) fn block_scale(&self, amax: f32, global: GlobalScale) -> BlockScale {
        let is_nvfp4 = self.format == Format::Nvfp4;
        if !amax.is_finite() {
            let code = if is_nvfp4 { E4M3_NAN } else { E8M0_NAN };
            return BlockScale { divisor: f32::NAN, code };
        }
        let amax = self.bounded(amax);
        if is_nvfp4 {
            return self.nvfp4_scale(amax, global);
        }
        if self.is_power_of_two() {
            let code = self.exponent_code(amax);
            return BlockScale { divisor: decode_e8m0(code), code };
        }
        let divisor = amax / Element::E4M3.max();
        BlockScale { divisor: if divisor == 0. { f32::EPSILON } else { divisor }, code: 0 }
    }

    #[inline(always)]
    fn bounded(&self, amax: f32) -> f32 {
        self.amax_bound.map_or(amax, |bound| amax.min(bound))
    }

    /// Works on the bits of `amax`, so that a maximum exactly on a threshold is never misjudged.
    #[inline(always)]
    fn exponent_code(&self, amax: f32) -> u8 {
        const MANTISSA: u32 = (1 << 23) - 1;
        const THREE_QUARTERS: u32 = 3 << 21;
        let (bits, max) = (amax.to_bits(), self.format.element().max().to_bits());
        let one_higher = match self.rounding {
            ScaleRounding::Floor => false,
            ScaleRounding::CompressedTensors => bits & MANTISSA >= THREE_QUARTERS,
            ScaleRounding::Standard | ScaleRounding::RoundUp | ScaleRounding::Search => {
                bits & MANTISSA > max & MANTISSA
            }
        };
        ((bits >> 23) + u32::from(one_higher)).saturating_sub((max >> 23) - 127) as u8
    }

    #[inline(always)]
    fn nvfp4_scale(&self, amax: f32, global: GlobalScale) -> BlockScale {
        const SMALLEST_E4M3: f32 = 1. / 512.;
        let max = Element::E2M1.max();
        if self.rounding == ScaleRounding::CompressedTensors {
            let code = match encode_e4m3(global.reciprocal * (amax / max)) {
                0 => encode_e4m3(0.125),
                code => code,
            };
            return BlockScale { divisor: decode_e4m3(code) / global.reciprocal, code };
        }
        let scale = if amax == 0. { 1. } else { amax / (max * global.multiplier) };
        let code = encode_e4m3(scale.max(SMALLEST_E4M3));
        BlockScale { divisor: decode_e4m3(code) * global.multiplier, code }
    }
}

impl From<Format> for Recipe {
    fn from(format: Format) -> Self {
        Self::new(format)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_three_power_of_two_rules_part_at_their_thresholds() {
        use ScaleRounding::{CompressedTensors, Floor, RoundUp};
        for (format, amax, codes) in [
            (Format::Mxfp8, 0., [0, 0, 0]),
            (Format::Mxfp8, 1., [119, 119, 119]),
            (Format::Mxfp8, 448., [127, 127, 128]),
            (Format::Mxfp8, 480., [127, 128, 128]),
            (Format::Mxfp8, 512., [128, 128, 128]),
            (Format::Mxfp4, 6.5, [127, 128, 127]),
            (Format::Mxfp4, 7., [127, 128, 128]),
        ] {
            let code = |rule| Recipe::new(format).with_rounding(rule).exponent_code(amax);
            assert_eq!([Floor, RoundUp, CompressedTensors].map(code), codes, "{format} {amax}");
        }
    }
}
