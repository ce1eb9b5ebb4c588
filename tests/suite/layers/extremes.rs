//! The `auto` policy on outlier channels, and on inputs at both ends of F32's range.

use super::model::{
    CHANNEL, Expected, Expert, Input, MAIN_SCHEMES, MXFP4, Matrix, NVFP4, Rounds, SCHEMES, Scheme,
    Stored, tokens, weights_of,
};
use crate::support::{
    Cases, for_all, for_each_kernel, for_each_named_kernel, may_multiply_in_i8, randn,
    relative_error, values,
};
use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::ActivationPolicy::{Auto, Unquantized};
use candle_fp8::{MaskedMoe, QuantLinear, ops};
use candle_nn::Activation::Silu;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

on_every_device!(
    auto_keeps_its_bound_on_any_channel_scales,
    auto_keeps_its_bound_on_one_outlier_and_at_both_ends,
    auto_keeps_its_bound_on_heavy_tails_and_few_channels,
    small_rows_are_as_close_as_large_ones,
    auto_keeps_its_bound_in_experts,
    w4a4_under_auto_is_as_close_as_fp8,
);

/// Enough for the CPU to multiply 256 columns in 8-bit integers.
const ROWS: usize = 512;

/// One count for each algorithm of the CPU, and one for which a GPU rounds to FP8.
const TOKEN_COUNTS: [usize; 5] = [1, 5, 9, 16, 70];

/// Normal values, each column times its entry of `scales`.
fn with_columns(rows: usize, scales: &[f64], seed: u64) -> Result<Tensor> {
    let normal = values(&randn((rows, scales.len()), seed)?)?;
    let scaled = normal.iter().zip(scales.iter().cycle()).map(|(x, scale)| (x * scale) as f32);
    Ok(Tensor::from_vec(scaled.collect(), (rows, scales.len()), &Device::Cpu)?)
}

fn matrix(Scheme(_, stored, input): Scheme, plain: &Tensor) -> Result<Matrix> {
    match stored {
        Stored::Plain(dtype) => Matrix::new(plain.to_dtype(dtype)?, input),
        Stored::Scaled(format) => Matrix::new(ops::quantize(plain, format)?, input),
    }
}

/// The column scales of weights that undo these channel scales, with 0.1 as the largest.
fn inverse(channels: &[f64]) -> Vec<f64> {
    let smallest = channels.iter().copied().fold(f64::INFINITY, f64::min);
    channels.iter().map(|scale| 0.1 * smallest / scale).collect()
}

fn check_linear(matrix: &Matrix, x: &Tensor, device: &Device) -> Result<()> {
    let exact = matrix.apply(&values(x)?, false)?;
    let expected = Expected::new(1, |rounds| match rounds {
        Rounds::Nothing => Ok(exact.clone()),
        _ => matrix.apply(&values(x)?, rounds),
    })?;
    let x = x.to_device(device)?;
    for_each_named_kernel(device, |kernel| {
        let y = x.apply(&QuantLinear::new(matrix.weight(), None, Auto, device)?)?;
        expected.judge(&y, Auto)?;
        // The gap can be huge on such inputs, and the CPU's own bounds do not depend on it.
        if device.is_cpu() && x.dtype() == DType::F32 {
            let bound = cpu_bound(matrix, kernel, x.dim(0)?);
            let error = relative_error(&values(&y)?, &exact);
            ensure!(error < bound, "error {error:.2e} over the CPU's {bound:.0e}");
        }
        Ok(())
    })
}

/// As `docs/numerics.md` states it.
fn cpu_bound(matrix: &Matrix, kernel: &str, tokens: usize) -> f64 {
    match matrix.input {
        Input::Unrounded => 5e-5,
        _ if may_multiply_in_i8(kernel, tokens, (ROWS, matrix.cols())) => 2e-2,
        _ => 1e-2,
    }
}

/// The decimal exponents of 256 channel scales, from 0 to 12: all drawn, or a few far from the rest.
fn any_channels() -> impl Strategy<Value = Vec<f64>> {
    let outliers = (select(&[0., 12.]), vec((0..256usize, 0f64..12.), 1..6));
    let outliers = outliers.prop_map(|(usual, outliers)| {
        let mut exponents = vec![usual; 256];
        outliers.into_iter().for_each(|(channel, exponent)| exponents[channel] = exponent);
        exponents
    });
    prop_oneof![vec(0f64..12., 256), outliers]
}

fn auto_keeps_its_bound_on_any_channel_scales(device: &Device) -> Result<()> {
    // Where the channels lie between 1e-35 and 1e34. A third of the cases touch each end.
    let place = prop_oneof![Just(0.), 0f64..1., Just(1.)];
    let kind = (select(&TOKEN_COUNTS), select(&[DType::F32, DType::F32, DType::BF16]));
    let strategy = (any_channels(), place, prop::bool::weighted(0.75), kind);
    for_all(strategy, |(exponents, place, weights_undo, (count, dtype))| {
        let (low, high) = exponents.iter().fold((12f64, 0f64), |(l, h), &e| (l.min(e), h.max(e)));
        let shift = (-35. - low) * (1. - place) + (34. - high) * place;
        let channels: Vec<_> = exponents.iter().map(|e| 10f64.powf(e + shift)).collect();
        let columns = if weights_undo { inverse(&channels) } else { vec![0.1; channels.len()] };
        let x = with_columns(count, &channels, 1)?.to_dtype(dtype)?;
        let (plain, mut cases) = (with_columns(ROWS, &columns, 2)?, Cases::default());
        for scheme in SCHEMES {
            cases.check(scheme.0, || check_linear(&matrix(scheme, &plain)?, &x, device));
        }
        cases.finish()
    })
}

fn auto_keeps_its_bound_on_one_outlier_and_at_both_ends(device: &Device) -> Result<()> {
    let mut cases = Cases::default();
    for (usual, outlier) in [(1., 1e4), (1., 1e-4), (1., 300.), (1e-35, 1e-35), (1e34, 1e34)] {
        let mut channels = vec![usual; 1024];
        channels[77] = outlier;
        let plain = with_columns(ROWS, &inverse(&channels), 2)?;
        for scheme in [&MAIN_SCHEMES[..], &[MXFP4]].concat() {
            let matrix = matrix(scheme, &plain)?;
            for count in TOKEN_COUNTS {
                let label = format!("{}, {count} tokens of {usual:e} and {outlier:e}", scheme.0);
                cases.check(label, || {
                    let x = with_columns(count, &channels, 1)?;
                    check_linear(&matrix, &x, device)?;
                    let layer = QuantLinear::new(matrix.weight(), None, Unquantized, device)?;
                    Expected::new(1, |_| matrix.apply(&values(&x)?, false))?
                        .judge(&x.to_device(device)?.apply(&layer)?, Unquantized)
                });
            }
        }
    }
    cases.finish()
}

/// Each token has its large values in other channels, as between an MLP's products. When they are
/// few, FP8 holds most of the token exactly, and the gap is small.
fn auto_keeps_its_bound_on_heavy_tails_and_few_channels(device: &Device) -> Result<()> {
    const COLS: usize = 640;
    let normal = randn((70, COLS), 1)?;
    let peaks = |every: usize, size: f64| -> Result<Tensor> {
        let is_peak = |i: usize| (i % COLS + i / COLS).is_multiple_of(every);
        let peaks = (0..70 * COLS).map(|i| if is_peak(i) { size as f32 } else { 0. }).collect();
        Ok((&normal + Tensor::from_vec(peaks, (70, COLS), &Device::Cpu)?)?)
    };
    let inputs = [
        ("cubes", (normal.sqr()? * &normal)?),
        ("log-normal", (&normal * 4.)?.exp()?),
        ("a peak in 32", peaks(32, 200.)?),
        ("a peak in 128", peaks(128, 200.)?),
        ("a low peak in 128", peaks(128, 8.)?),
    ];
    let mut cases = Cases::default();
    for scheme in SCHEMES {
        let matrix = Matrix::random(scheme, ROWS, COLS, 2)?;
        for (name, x) in &inputs {
            cases.check(format!("{}, {name}", scheme.0), || check_linear(&matrix, x, device));
        }
    }
    cases.finish()
}

/// A few large rows make the whole output's norm, but the next layer may care only for the others.
fn small_rows_are_as_close_as_large_ones(device: &Device) -> Result<()> {
    const COLS: usize = 256;
    let x = tokens(70, COLS, DType::F32)?;
    let mut cases = Cases::default();
    for (large_rows, large_cols) in
        [(1, COLS), (2, COLS), (6, COLS), (1, 1), (16, 2), (16, 20), (16, 60), (16, 128)]
    {
        let is_large = |i: usize| i / COLS < large_rows && i % COLS * 77 % COLS < large_cols;
        let sizes = (0..ROWS * COLS).map(|i| if is_large(i) { 100f32 } else { 0.1 }).collect();
        let sizes = Tensor::from_vec(sizes, (ROWS, COLS), &Device::Cpu)?;
        let whole = matrix(CHANNEL, &(randn((ROWS, COLS), 2)? * sizes)?)?;
        let expected = Expected::new(1, |rounds| {
            let all = whole.apply(&values(&x)?, rounds)?;
            Ok(all.chunks(ROWS).flat_map(|token| &token[large_rows..]).copied().collect())
        })?;
        cases.check(format!("{large_rows} rows are large in {large_cols} columns"), || {
            for_each_kernel(device, || {
                let layer = QuantLinear::new(whole.weight(), None, Auto, device)?;
                let y = x.to_device(device)?.apply(&layer)?;
                expected.judge(&y.narrow(1, large_rows, ROWS - large_rows)?, Auto)
            })
        });
    }
    cases.finish()
}

/// Each expert has its outliers in other channels, both of its input and between its two products.
fn auto_keeps_its_bound_in_experts(device: &Device) -> Result<()> {
    const SIZE: usize = 384;
    let channels =
        |outlier: usize| Vec::from_iter((0..SIZE).map(|c| [1., 1e4][usize::from(c == outlier)]));
    let mut cases = Cases::default();
    for scheme in MAIN_SCHEMES {
        let expert = |index: usize| -> Result<Expert> {
            let (input, inner) = (channels(7 + 130 * index), channels(200 - 150 * index));
            let random =
                |columns: &[f64], seed| with_columns(SIZE, columns, seed + 3 * index as u64);
            let rows = Tensor::new(&*inner, &Device::Cpu)?.to_dtype(DType::F32)?.unsqueeze(1)?;
            Ok(Expert {
                gate: matrix(scheme, &random(&inverse(&input), 2)?)?,
                up: matrix(scheme, &random(&inverse(&input), 3)?.broadcast_mul(&rows)?)?,
                down: matrix(scheme, &random(&inverse(&inner), 4)?)?,
            })
        };
        let experts = [expert(0)?, expert(1)?];
        for count in TOKEN_COUNTS {
            cases.check(format!("{}, {count} tokens", scheme.0), || {
                let x = [
                    with_columns(count, &channels(7), 0)?,
                    with_columns(count, &channels(137), 1)?,
                ];
                let expected = Expected::new(2, |rounds| {
                    let output = |e: usize| experts[e].apply(&values(&x[e])?, Silu, [rounds; 2]);
                    Ok([output(0)?, output(1)?].concat())
                })?;
                let x = Tensor::stack(&x, 0)?.to_device(device)?;
                let counts = Tensor::new(&[count as u32; 2], device)?;
                for_each_kernel(device, || {
                    let moe = MaskedMoe::new(&weights_of(&experts), Silu, Auto, device)?;
                    expected.judge(&moe.forward(&x, &counts, DType::F32)?, Auto)
                })
            });
        }
    }
    cases.finish()
}

/// FP4's own gap allows an error of about 0.15, which would hide a scale that is a tenth off.
fn w4a4_under_auto_is_as_close_as_fp8(device: &Device) -> Result<()> {
    let mut cases = Cases::default();
    for scheme in [NVFP4, MXFP4] {
        let matrix = Matrix::random(scheme, ROWS, 384, 0)?;
        for count in TOKEN_COUNTS {
            cases.check(format!("{}, {count} tokens", scheme.0), || {
                let x = tokens(count, 384, DType::BF16)?;
                let expected = Expected::new(1, |rounds| matrix.apply(&values(&x)?, rounds))?;
                for_each_kernel(device, || {
                    let layer = QuantLinear::new(matrix.weight(), None, Auto, device)?;
                    let y = x.to_device(device)?.apply(&layer)?;
                    ensure!(expected.judge(&(&y * 1.06)?, Auto).is_err(), "6% off would pass");
                    expected.judge(&y, Auto)
                })
            });
        }
    }
    cases.finish()
}
