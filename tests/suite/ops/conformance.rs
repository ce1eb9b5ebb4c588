//! Bytes and scales against those that torchao, ModelOpt and compressed-tensors wrote.

use super::{GROUP_128, ensure_near, ensure_same, ensure_same_elements};
use crate::reference::{Decoded, is_fp4};
use crate::support::{Cases, DTYPES, for_each_kernel, values};
use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_fp8::ScaleRounding::{CompressedTensors, Floor, RoundUp, Standard};
use candle_fp8::{Format, Recipe, ScaleRounding, ScaledTensor, ops};
use std::collections::HashMap;

on_every_device!(quantizing_matches_other_libraries, swizzling_matches_torchao);

const ENTRIES: [(&str, Format, ScaleRounding); 11] = [
    ("e4m3_per_tensor", Format::Fp8Tensor, Standard),
    ("e4m3_per_token", Format::Fp8Channel, Standard),
    ("e4m3_per_group128", GROUP_128, Standard),
    ("mxfp8_floor", Format::Mxfp8, Floor),
    ("mxfp8_round_up", Format::Mxfp8, RoundUp),
    ("mxfp8_ct", Format::Mxfp8, CompressedTensors),
    ("mxfp4_floor", Format::Mxfp4, Floor),
    ("mxfp4_round_up", Format::Mxfp4, RoundUp),
    ("mxfp4_ct", Format::Mxfp4, CompressedTensors),
    ("nvfp4_modelopt", Format::Nvfp4, Standard),
    ("nvfp4_ct", Format::Nvfp4, CompressedTensors),
];

struct Recorded(HashMap<String, Tensor>);

impl Recorded {
    fn load() -> Result<Self> {
        Ok(Self(candle_core::safetensors::load("tests/data/ops.safetensors", &Device::Cpu)?))
    }

    fn part(&self, entry: &str, part: &str) -> Tensor {
        self.0[&format!("{entry}.{part}")].clone()
    }

    fn scaled(&self, entry: &str, format: Format) -> Result<ScaledTensor> {
        let global = match self.0.get(&format!("{entry}.global_scale")) {
            Some(divisor) if entry.ends_with("_ct") => Some(divisor.recip()?),
            multiplier => multiplier.cloned(),
        };
        Ok(ScaledTensor::new(
            format,
            self.part(entry, "values"),
            self.part(entry, "scale"),
            global,
        )?)
    }
}

/// Where a library departs from its own formula.
fn is_quirk(entry: &str, format: Format, row: usize, input: f64) -> bool {
    let is_torchao = entry.ends_with("floor") || entry.ends_with("round_up");
    let is_negative_zero = input == 0. && input.is_sign_negative();
    // torchao does not divide subnormals by 2^-127; the others drop the sign of an FP4 zero.
    if is_torchao { row == 3 } else { is_fp4(format) && is_negative_zero }
}

fn quantizing_matches_other_libraries(device: &Device) -> Result<()> {
    let recorded = Recorded::load()?;
    let input = &recorded.0["input"];
    let (inputs, cols) = (values(input)?, input.dim(1)?);
    let check = |entry: &str, recipe: Recipe, dtype| -> Result<()> {
        let format = recipe.format;
        let ours = ops::quantize(&input.to_dtype(dtype)?.to_device(device)?, recipe)?;
        let theirs = recorded.scaled(entry, format)?;
        ensure_same_elements("scales", ours.scales(), theirs.scales())?;
        let codes = |x: &ScaledTensor| -> Result<Vec<u8>> {
            let decoded = Decoded::new(x)?;
            let code =
                |i| if is_quirk(entry, format, i / cols, inputs[i]) { 0 } else { decoded.code(i) };
            Ok((0..inputs.len()).map(code).collect())
        };
        ensure_same("codes", &codes(&ours)?, &codes(&theirs)?)?;
        ensure_same("global scales", &Decoded::new(&ours)?.global, &Decoded::new(&theirs)?.global)?;

        let found = values(&ops::dequantize(&theirs.to_device(device)?, DType::F32)?)?;
        let expected = values(&recorded.part(entry, "dequantized"))?;
        if entry == "nvfp4_ct" {
            // That library divides by its global scale, and we multiply by the rounded reciprocal.
            return ensure_near(&found, &expected, cols, f64::from(f32::EPSILON));
        }
        ensure_same("dequantized values", &found, &expected)
    };
    for_each_kernel(device, || {
        let mut cases = Cases::default();
        for (entry, format, rounding) in ENTRIES {
            // F16 cannot hold the input.
            for dtype in DTYPES.into_iter().filter(|&dtype| dtype != DType::F16) {
                let recipe = Recipe::new(format).with_rounding(rounding);
                cases.check(format!("{entry} from {dtype:?}"), || check(entry, recipe, dtype));
            }
        }
        cases.finish()
    })
}

fn swizzling_matches_torchao(device: &Device) -> Result<()> {
    let recorded = Recorded::load()?;
    let input = recorded.0["swizzle.input"].to_device(device)?;
    let mut cases = Cases::default();
    for (entry, format, rounding) in [ENTRIES[3], ENTRIES[4], ENTRIES[9]] {
        let entry = format!("swizzle.{entry}");
        cases.check(&entry, || {
            let ours = ops::quantize(&input, Recipe::new(format).with_rounding(rounding))?;
            super::ensure_same_parts(&ours, &recorded.scaled(&entry, format)?)?;
            let swizzled = recorded.part(&entry, "scale_128x4").to_device(device)?;
            ensure_same_elements(
                "swizzled scales",
                &ops::swizzle_scales(ours.scales())?,
                &swizzled,
            )?;
            let plain = ops::unswizzle_scales(&swizzled, ours.scales().dims())?;
            ensure_same_elements("unswizzled scales", &plain, ours.scales())
        });
    }
    cases.finish()
}
