//! The cheaper arithmetic that the `auto` policy allows the CPU: integers, and a rough decoder.

use super::{GROUP_128, ensure_near, ensure_same, quantized, uneven};
use crate::reference;
use crate::support::{
    Cases, FORMATS, for_each_kernel, for_each_named_kernel, may_multiply_in_i8, randn, values,
};
use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::{ActivationPolicy, Format, QuantLinear, ScaledTensor, Weight, ops};

/// A weight without an input scheme leaves room for BF16's error only.
fn forward(x: &Tensor, weight: &ScaledTensor, is_weight_only: bool) -> Result<Vec<f64>> {
    let weight = Weight::new(weight);
    let weight = if is_weight_only { weight } else { weight.with_dynamic_input(GROUP_128) };
    values(&x.apply(&QuantLinear::new(weight, None, ActivationPolicy::Auto, &Device::Cpu)?)?)
}

/// The bounds of `docs/numerics.md`. FP8 activations would cost 3e-2, and BF16 ones 2e-3.
fn check(x: &Tensor, weight: &ScaledTensor) -> Result<()> {
    let expected = reference::matmul(&values(x)?, &reference::dequantize(weight)?, x.dim(1)?);
    for_each_named_kernel(&Device::Cpu, |kernel| {
        let rounded_bound = match x.dim(0)? {
            tokens if may_multiply_in_i8(kernel, tokens, (weight.dims()[0], x.dim(1)?)) => 2e-2,
            ..=12 => 1e-2,
            _ => 1e-3,
        };
        for (is_weight_only, bound) in [(true, 5e-5), (false, rounded_bound)] {
            ensure_near(&forward(x, weight, is_weight_only)?, &expected, weight.dims()[0], bound)?;
        }
        Ok(())
    })
}

#[test]
fn they_are_finer_than_fp8() -> Result<()> {
    let mut cases = Cases::default();
    let odd_blocks = [(3, 5), (32, 48)].map(|(rows, cols)| Format::Fp8Block { rows, cols });
    for format in FORMATS.into_iter().chain(odd_blocks) {
        for [tokens, rows, cols] in [
            [1, 150, 1030],
            [3, 16, 6],
            [13, 70, 128],
            [25, 33, 266],
            [400, 20, 50],
            [70, 500, 266],
        ] {
            cases.check(format!("[{tokens}, {cols}] x {format} [{rows}, {cols}]"), || {
                check(
                    &uneven(&[tokens, cols], DType::F32, 1)?,
                    &quantized(&[rows, cols], format, 2, &Device::Cpu)?,
                )
            });
        }
    }
    cases.finish()
}

/// Equal values all become the largest integer, which gives the largest sum that a chunk can have.
#[test]
fn no_sum_overflows_at_any_magnitude() -> Result<()> {
    let mut cases = Cases::default();
    for format in FORMATS {
        for (tokens, input, weight) in [
            (1, 1f32, 1f32),
            (20, 1., -1.),
            (20, 0., 1.),
            (20, 1., 0.),
            (1, -1e25, 1e-20),
            (20, 1e-25, 1e20),
            (70, -1., 1.),
            (70, 0., 0.),
        ] {
            cases.check(format!("{tokens} tokens of {input:e} x {format} of {weight:e}"), || {
                let weight =
                    ops::quantize(&Tensor::full(weight, (512, 256), &Device::Cpu)?, format)?;
                check(&Tensor::full(input, (tokens, 256), &Device::Cpu)?, &weight)
            });
        }
    }
    cases.finish()
}

/// Without VNNI, four products of bytes share an I16. Equal weights all become the largest byte.
#[test]
fn sums_in_i16_do_not_saturate() -> Result<()> {
    let weight = ops::quantize(&Tensor::ones((512, 300), DType::F32, &Device::Cpu)?, GROUP_128)?;
    let magnitudes = uneven(&[70, 300], DType::F32, 3)?.abs()?;
    check(&magnitudes, &weight)?;
    check(&magnitudes.neg()?, &weight)
}

/// A rough decoder that reads zero as a small number would add that up over inputs of one sign.
#[test]
fn zeros_of_a_sparse_weight_add_nothing() -> Result<()> {
    let weight = ops::quantize(&Tensor::eye(2048, DType::F32, &Device::Cpu)?, Format::Fp8Channel)?;
    check(&Tensor::ones((1, 2048), DType::F32, &Device::Cpu)?, &weight)
}

/// The next layer may have large weights for an output whose own are small.
#[test]
fn a_small_row_keeps_its_precision() -> Result<()> {
    let (x, rows) = (uneven(&[4, 256], DType::F32, 4)?, uneven(&[64, 256], DType::F32, 5)?);
    let small = (rows.narrow(0, 63, 1)? * (0.05 / 448.))?;
    let weight = Tensor::cat(&[rows.narrow(0, 0, 63)?, small], 0)?;
    let weight = ops::quantize(&weight, Format::Fp8Tensor)?;
    let last_row = |all: Vec<f64>| Vec::from_iter(all.into_iter().skip(63).step_by(64));
    let exact = reference::matmul(&values(&x)?, &reference::dequantize(&weight)?, 256);
    let expected = last_row(exact);
    for_each_kernel(&Device::Cpu, || {
        ensure_near(&last_row(forward(&x, &weight, false)?), &expected, 4, 1e-2)
    })
}

#[test]
fn bad_values_stay_in_their_token() -> Result<()> {
    let weight = quantized(&[660, 200], Format::Nvfp4, 1, &Device::Cpu)?;
    for (tokens, bad) in [
        (2, f32::INFINITY),
        (2, f32::NAN),
        (20, f32::NEG_INFINITY),
        (20, f32::NAN),
        (70, f32::INFINITY),
        (70, f32::NAN),
    ] {
        let clean = uneven(&[tokens, 200], DType::F32, 2)?;
        let spoiled =
            clean.slice_assign(&[0..1, 199..200], &Tensor::new(&[[bad]], &Device::Cpu)?)?;
        for_each_kernel(&Device::Cpu, || {
            let (found, expected) =
                (forward(&spoiled, &weight, false)?, forward(&clean, &weight, false)?);
            ensure!(
                !found[..660].iter().any(|value| value.is_finite()),
                "{bad} gave a finite output"
            );
            ensure_same("outputs of other tokens", &found[660..], &expected[660..])
        })?;
    }
    Ok(())
}

/// Each weight has its negative some columns on, so an input's mean adds nothing to the output,
/// only to its rounding error. Every other token has the mean.
#[test]
fn a_mean_that_the_weights_cancel_does_not_swamp_the_rest() -> Result<()> {
    let mut cases = Cases::default();
    // The approximate decoder mixes columns that are two apart.
    for (format, distance) in FORMATS.into_iter().flat_map(|format| [(format, 2), (format, 8)]) {
        let half = randn((256, 256 / distance, distance), 1)?;
        let weight =
            ops::quantize(&Tensor::cat(&[&half, &half.neg()?], 2)?.flatten_from(1)?, format)?;
        for (tokens, mean) in [1, 6, 12, 70].into_iter().flat_map(|n| [3., 30.].map(|m| (n, m))) {
            let means = Tensor::from_iter((0..tokens).map(|i| [mean, 0f32][i % 2]), &Device::Cpu)?;
            let x = randn((tokens, 512), 2)?.broadcast_add(&means.unsqueeze(1)?)?;
            let label = format!("{format}, {distance} apart, {tokens} tokens, mean {mean}");
            cases.check(label, || check(&x, &weight));
        }
    }
    cases.finish()
}

/// Each channel has a mean of its own, as in a layer into which a normalization was folded.
#[test]
fn a_mean_that_the_bias_cancels_does_not_swamp_the_rest() -> Result<()> {
    let means = (randn(512, 1)? * 30.)?;
    let mut cases = Cases::default();
    for (format, tokens) in FORMATS.into_iter().flat_map(|format| [(format, 1), (format, 70)]) {
        let weight = ops::quantize(&randn((256, 512), 2)?, format)?;
        let (plain, x) = (reference::dequantize(&weight)?, randn((tokens, 512), 3)?);
        let expected = reference::matmul(&values(&x)?, &plain, 512);
        let bias = reference::matmul(&values(&means)?, &plain, 512);
        let bias = Tensor::from_iter(bias.iter().map(|&sum| -sum as f32), &Device::Cpu)?;
        let weight = Weight::new(weight).with_dynamic_input(GROUP_128);
        cases.check(format!("{format}, {tokens} tokens"), || {
            for_each_kernel(&Device::Cpu, || {
                let policy = ActivationPolicy::Auto;
                let layer = QuantLinear::new(weight.clone(), Some(&bias), policy, &Device::Cpu)?;
                let found = values(&x.broadcast_add(&means)?.apply(&layer)?)?;
                ensure_near(&found, &expected, 256, if tokens == 1 { 1e-2 } else { 2e-2 })
            })
        });
    }
    cases.finish()
}
