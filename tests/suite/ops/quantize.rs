//! Quantizing and dequantizing, for all formats, shapes and dtypes.

use super::{GROUP_128, ensure_same, ensure_same_parts, rounded, uneven};
use crate::reference::{Decoded, is_fp4};
use crate::support::{Cases, DTYPES, FORMATS, for_each_kernel, values, views};
use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::ScaleRounding::{CompressedTensors, Floor, RoundUp};
use candle_fp8::{Format, Recipe, ScaleLayout, ScaledTensor, ops};

on_every_device!(
    every_recipe_follows_its_rule,
    a_given_scale_is_kept,
    strides_and_offsets_change_nothing,
    bad_values_stay_in_their_block,
    empty_tensors_keep_their_shape,
);

pub(super) fn recipes() -> Vec<Recipe> {
    let odd_blocks = [(1, 128), (1, 1), (3, 5), (32, 32), (64, 48), (1000, 1000)];
    let formats =
        FORMATS.into_iter().chain(odd_blocks.map(|(rows, cols)| Format::Fp8Block { rows, cols }));
    let others = [
        Recipe::new(Format::FP8_BLOCK).with_rounding(RoundUp),
        Recipe::new(GROUP_128).with_rounding(RoundUp),
        Recipe::new(Format::Fp8Tensor).with_rounding(Floor),
        Recipe::new(Format::Fp8Channel).with_amax_bound(1.5),
        Recipe::new(Format::Mxfp8).with_rounding(Floor),
        Recipe::new(Format::Mxfp4).with_rounding(CompressedTensors),
        Recipe::new(Format::Nvfp4).with_rounding(CompressedTensors),
    ];
    formats.map(Recipe::new).chain(others).collect()
}

/// The scale that `recipe` asks for, before it is rounded to its own type.
fn ideal_scale(recipe: &Recipe, amax: f64) -> f64 {
    let amax = amax.min(recipe.amax_bound.map_or(f64::INFINITY, f64::from));
    let max: f64 = if is_fp4(recipe.format) { 6. } else { 448. };
    let is_mx = matches!(recipe.format, Format::Mxfp8 | Format::Mxfp4);
    let floor = (amax.log2().floor() - max.log2().floor()).exp2();
    match recipe.rounding {
        Floor => floor,
        CompressedTensors if is_mx => {
            floor * if amax >= 1.75 * amax.log2().floor().exp2() { 2. } else { 1. }
        }
        rounding if is_mx || rounding == RoundUp => (amax / max).log2().ceil().exp2(),
        _ => amax / max,
    }
}

fn check_scales(inputs: &[f64], decoded: &Decoded, recipe: &Recipe) -> Result<()> {
    let mut maxima = vec![0f64; decoded.scales.len()];
    for (index, input) in inputs.iter().enumerate() {
        let max = &mut maxima[decoded.block_of(index)];
        *max = max.max(input.abs());
    }
    let global = decoded.global[0];
    let is_nvfp4 = recipe.format == Format::Nvfp4;
    if is_nvfp4 {
        let ideal = maxima.iter().copied().fold(0., f64::max) / (6. * 448.);
        ensure!((global / ideal - 1.).abs() < 2e-7, "the global scale is {global}, not {ideal}");
    }
    for (block, (&scale, amax)) in decoded.scales.iter().zip(maxima).enumerate() {
        let ideal = ideal_scale(recipe, amax) / global;
        // Half a step of E4M3, or of F32.
        let half_step = if is_nvfp4 { (ideal / 16.).max(2e-3) } else { ideal * 6e-8 };
        let is_right = amax == 0. || (scale - ideal).abs() <= half_step;
        ensure!(is_right, "scale {block} is {scale}, not {ideal}");
    }
    Ok(())
}

/// Each code is the nearest to its input over its scale, and decodes as the reference does.
fn check_codes(x: &Tensor, quantized: &ScaledTensor, recipe: &Recipe) -> Result<()> {
    let (inputs, decoded) = (values(x)?, Decoded::new(quantized)?);
    let scale = |index| decoded.scale(index) as f32;
    // That rule divides by the global scale's reciprocal, which the result does not keep.
    let slack = if (recipe.format, recipe.rounding) == (Format::Nvfp4, CompressedTensors) {
        3e-7
    } else {
        0.
    };
    for (index, &input) in inputs.iter().enumerate() {
        let quotient = f64::from(input as f32 / scale(index));
        let (found, nearest) =
            (decoded.code(index), [1. - slack, 1. + slack].map(|f| decoded.nearest(quotient * f)));
        ensure!(
            nearest.contains(&found),
            "code {index} is {found}, not {nearest:?}, for {quotient}"
        );
    }
    let value = |index| decoded.element(decoded.code(index)) * f64::from(scale(index));
    let expected = rounded(&(0..inputs.len()).map(value).collect::<Vec<_>>(), x.dtype())?;
    ensure_same("dequantized values", &values(&ops::dequantize(quantized, x.dtype())?)?, &expected)
}

/// Quantizes a CPU tensor on `device`: every variant gives the same bits, and they are right.
pub(super) fn check_quantize(x: &Tensor, recipe: Recipe, device: &Device) -> Result<()> {
    let (on_cpu, on_device) = (ops::quantize(x, recipe)?, x.to_device(device)?);
    for_each_kernel(device, || ensure_same_parts(&ops::quantize(&on_device, recipe)?, &on_cpu))?;
    let scale_shape = recipe.format.scale_shape(x.dims(), ScaleLayout::RowMajor)?;
    ensure!(on_cpu.dims() == x.dims() && on_cpu.scales().dims() == scale_shape, "wrong shapes");
    check_scales(&values(x)?, &Decoded::new(&on_cpu)?, &recipe)?;
    check_codes(x, &on_cpu.to_device(device)?, &recipe)
}

fn every_recipe_follows_its_rule(device: &Device) -> Result<()> {
    let shapes: [&[usize]; 7] =
        [&[1, 2], &[5, 37], &[3, 256], &[131, 150], &[2, 130, 34], &[2, 3, 2, 72], &[2, 9000]];
    let mut cases = Cases::default();
    for (r, recipe) in recipes().into_iter().enumerate() {
        for (s, dims) in shapes.into_iter().enumerate() {
            if !is_fp4(recipe.format) || dims[dims.len() - 1] % 2 == 0 {
                let x = uneven(dims, DTYPES[(r + s) % 3], s as u64)?;
                cases.check(format!("{x:?}, {recipe:?}"), || check_quantize(&x, recipe, device));
            }
        }
    }
    cases.finish()
}

fn a_given_scale_is_kept(device: &Device) -> Result<()> {
    let mut cases = Cases::default();
    // The smallest scales make the larger values saturate.
    let scales =
        [Tensor::new(1e-3f32, &Device::Cpu)?, Tensor::new(&[0.02f32, 1e-4, 3.], &Device::Cpu)?];
    for format in [Format::Fp8Tensor, Format::Nvfp4] {
        for (dtype, scale) in
            DTYPES.into_iter().flat_map(|dtype| scales.iter().map(move |s| (dtype, s)))
        {
            cases.check(format!("{format} from {dtype:?} with {scale:?}"), || {
                let x = uneven(&[3, 9, 70], dtype, 1)?;
                let found = ops::quantize_with_scale(
                    &x.to_device(device)?,
                    format,
                    &scale.to_device(device)?,
                )?;
                super::ensure_same_elements(
                    "scales",
                    found.global_scale().unwrap_or(found.scales()),
                    scale,
                )?;
                ensure_same_parts(&found, &ops::quantize_with_scale(&x, format, scale)?)?;
                check_codes(&x, &found, &format.into())
            });
        }
    }
    cases.finish()
}

fn strides_and_offsets_change_nothing(device: &Device) -> Result<()> {
    let mut cases = Cases::default();
    for dtype in DTYPES {
        let x = uneven(&[9, 160], dtype, 2)?;
        for (name, view) in views(&x, device)? {
            for format in FORMATS {
                cases.check(format!("{name} {dtype:?} to {format}"), || {
                    ensure_same_parts(&ops::quantize(&view, format)?, &ops::quantize(&x, format)?)
                });
            }
        }
    }
    for format in FORMATS {
        cases.check(format!("dequantizing a matrix of a {format} stack"), || {
            let stack = super::quantized(&[3, 3, 34], format, 3, device)?;
            let whole = values(&ops::dequantize(&stack, DType::F32)?)?;
            ensure_same(
                "values",
                &values(&ops::dequantize(&stack.get(1)?, DType::F32)?)?,
                &whole[102..204],
            )
        });
    }
    cases.finish()
}

fn bad_values_stay_in_their_block(device: &Device) -> Result<()> {
    const BAD_INDEX: usize = 2 * 300 + 170;
    let mut cases = Cases::default();
    let scale = Tensor::new(0.01f32, device)?;
    for (bad, dtype) in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY].into_iter().zip(DTYPES) {
        let clean = uneven(&[4, 300], DType::F32, 4)?;
        let mut spoiled = clean.flatten_all()?.to_vec1()?;
        spoiled[BAD_INDEX] = bad;
        let [clean, spoiled] = [clean, Tensor::from_vec(spoiled, (4, 300), &Device::Cpu)?]
            .map(|x| x.to_dtype(dtype)?.to_device(device));
        let (clean, spoiled) = (clean?, spoiled?);
        let dynamic = FORMATS.into_iter().chain([GROUP_128]).map(|format| (format, None));
        for (format, scale) in
            dynamic.chain([Format::Fp8Tensor, Format::Nvfp4].map(|f| (f, Some(&scale))))
        {
            let quantize = |x| match scale {
                Some(scale) => Decoded::new(&ops::quantize_with_scale(x, format, scale)?),
                None => Decoded::new(&ops::quantize(x, format)?),
            };
            let check = || {
                let (found, clean) = (quantize(&spoiled)?, quantize(&clean)?);
                let is_spoiled = |index| match (format, scale) {
                    (Format::Fp8Tensor, Some(_)) => index == BAD_INDEX,
                    (Format::Nvfp4, None) => true,
                    _ => found.block_of(index) == found.block_of(BAD_INDEX),
                };
                let expected = |i| if is_spoiled(i) { f64::NAN } else { clean.value(i) };
                let (found, expected): (Vec<_>, Vec<_>) =
                    (0..1200).map(|i| (found.value(i), expected(i))).unzip();
                ensure_same("values", &found, &expected)
            };
            cases.check(format!("{bad} in {dtype:?} to {format}, scale {scale:?}"), || {
                for_each_kernel(device, check)
            });
        }
    }
    cases.finish()
}

fn empty_tensors_keep_their_shape(device: &Device) -> Result<()> {
    let mut cases = Cases::default();
    for format in FORMATS {
        for dims in [&[0, 64][..], &[2, 0, 64], &[0, 3, 64], &[3, 0]] {
            cases.check(format!("{dims:?} to {format}"), || {
                let quantized = ops::quantize(&Tensor::zeros(dims, DType::BF16, device)?, format)?;
                ensure!(ops::dequantize(&quantized, DType::F16)?.dims() == dims);
                Ok(())
            });
        }
    }
    cases.finish()
}
