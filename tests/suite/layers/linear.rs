//! Linear layers against F64.

use super::model::{
    BF16, BLOCK, CHANNEL, Expected, MAIN_SCHEMES, MXFP4, MXFP8, Matrix, NVFP4, POLICIES, SCHEMES,
    STATIC, Scheme, tokens,
};
use crate::support::{Cases, DTYPES, ensure_refused, for_each_kernel, randn, values};
use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::{ActivationPolicy, Fp8Linear, QuantLinear};

on_every_device!(
    every_scheme_policy_and_dtype,
    token_counts_from_zero_to_a_thousand,
    ragged_shapes,
    fused_parts_keep_their_own_scales,
    parts_that_cannot_join_still_fuse,
    weights_stay_quantized_in_memory,
    fp8_layers_insist_on_fp8
);

/// Runs a layer of `parts`, each a scheme and its rows, with a bias, on each kind of input.
fn check(
    parts: &[(Scheme, usize)],
    cols: usize,
    inputs: &[(usize, DType)],
    device: &Device,
) -> Result<()> {
    let matrices = parts
        .iter()
        .zip(1..)
        .map(|(&(scheme, rows), seed)| Matrix::random(scheme, rows, cols, seed));
    let matrices = matrices.collect::<Result<Vec<_>>>()?;
    let out_dim = parts.iter().map(|(_, rows)| rows).sum();
    let bias = (randn(out_dim, 7)? * 0.1)?;
    let reference = |x: &Tensor, rounds| {
        let mut outputs = Vec::new();
        for (matrix, (_, rows)) in matrices.iter().zip(parts) {
            outputs.push(Tensor::from_vec(
                matrix.apply(&values(x)?, rounds)?,
                (x.dim(0)?, *rows),
                &Device::Cpu,
            )?);
        }
        values(&Tensor::cat(&outputs, 1)?.broadcast_add(&bias.to_dtype(DType::F64)?)?)
    };
    let mut table = Vec::new();
    for &(count, dtype) in inputs {
        let x = tokens(count, cols, dtype)?;
        let output = |rounds| if count == 0 { Ok(Vec::new()) } else { reference(&x, rounds) };
        table.push((x.to_device(device)?.unsqueeze(0)?, Expected::new(1, output)?));
    }
    let weights: Vec<_> = matrices.iter().map(Matrix::weight).collect();
    for_each_kernel(device, || {
        let mut cases = Cases::default();
        for policy in POLICIES {
            let layer = QuantLinear::new_fused(&weights, Some(&bias), policy, device)?;
            for (x, expected) in &table {
                cases.check(format!("{policy}, {:?} {:?}", x.dtype(), x.dims()), || {
                    let y = x.apply(&layer)?;
                    ensure!(
                        y.dims() == [1, x.dim(1)?, out_dim] && y.dtype() == x.dtype(),
                        "got {y:?}"
                    );
                    expected.judge(&y, policy)?;
                    ensure!(values(&x.apply(&layer)?)? == values(&y)?, "a second run differs");
                    Ok(())
                });
            }
        }
        cases.finish()
    })
}

fn check_schemes(
    schemes: &[Scheme],
    shapes: &[(usize, usize)],
    inputs: &[(usize, DType)],
    device: &Device,
) -> Result<()> {
    let mut cases = Cases::default();
    for &scheme in schemes {
        for &(rows, cols) in shapes {
            cases.check(format!("{} {rows}x{cols}", scheme.0), || {
                check(&[(scheme, rows)], cols, inputs, device)
            });
        }
    }
    cases.finish()
}

fn every_scheme_policy_and_dtype(device: &Device) -> Result<()> {
    let inputs: Vec<_> = DTYPES.into_iter().flat_map(|dtype| [(3, dtype), (70, dtype)]).collect();
    check_schemes(&SCHEMES, &[(256, 384)], &inputs, device)
}

fn token_counts_from_zero_to_a_thousand(device: &Device) -> Result<()> {
    let inputs = [0, 1, 2, 7, 17, 33, 65, 129, 300, 1030].map(|count| (count, DType::BF16));
    check_schemes(&MAIN_SCHEMES, &[(192, 256)], &inputs, device)
}

/// K is long enough for the GEMV to want its deepest ring.
#[cfg(feature = "cuda")]
mod a_few_tokens_fit_an_rtx_card {
    use super::*;

    #[test]
    fn cuda() -> Result<()> {
        let (device, mut cases) = (crate::support::gpu()?, Cases::default());
        for scheme in [BLOCK, CHANNEL, MXFP8, NVFP4, MXFP4, BF16] {
            let matrix = Matrix::random(scheme, 72, 4096, 1)?;
            let layer = QuantLinear::new(matrix.weight(), None, ActivationPolicy::Auto, &device)?;
            for count in [2, 3, 8] {
                cases.check(format!("{}, {count} tokens", scheme.0), || {
                    let x = tokens(count, 4096, DType::BF16)?;
                    let expected = Expected::new(1, |_| matrix.apply(&values(&x)?, false))?;
                    let x = x.to_device(&device)?;
                    let y = candle_fp8::ops::with_kernel("chip=86", || x.apply(&layer))?;
                    expected.judge(&y, ActivationPolicy::Unquantized)
                });
            }
        }
        cases.finish()
    }
}

fn ragged_shapes(device: &Device) -> Result<()> {
    let schemes = [&MAIN_SCHEMES[..], &[STATIC, MXFP4]].concat();
    let shapes = [(37, 50), (161, 464), (24, 2066), (576, 130)];
    check_schemes(&schemes, &shapes, &[(9, DType::F32), (131, DType::BF16)], device)
}

const FUSED_INPUTS: [(usize, DType); 4] =
    [(0, DType::BF16), (1, DType::BF16), (5, DType::F32), (140, DType::BF16)];

fn fused_parts_keep_their_own_scales(device: &Device) -> Result<()> {
    let mut cases = Cases::default();
    for scheme in [&MAIN_SCHEMES[..], &[STATIC, MXFP4]].concat() {
        for sizes in [[256, 128, 128], [192, 40, 71]] {
            let parts = sizes.map(|rows| (scheme, rows));
            cases.check(format!("{} {sizes:?}", scheme.0), || {
                check(&parts, 256, &FUSED_INPUTS, device)
            });
        }
    }
    cases.finish()
}

fn parts_that_cannot_join_still_fuse(device: &Device) -> Result<()> {
    let mut cases = Cases::default();
    for schemes in [
        [BLOCK, BF16, MXFP8],
        [STATIC, STATIC.recalibrated(1.37), CHANNEL],
        [NVFP4, NVFP4, NVFP4.recalibrated(1.37)],
    ] {
        let parts = schemes.map(|scheme| (scheme, 72));
        cases.check(format!("{:?}", schemes.map(|scheme| scheme.0)), || {
            check(&parts, 256, &FUSED_INPUTS, device)
        });
    }
    cases.finish()
}

fn weights_stay_quantized_in_memory(device: &Device) -> Result<()> {
    let (rows, cols) = (512, 1024);
    let mut cases = Cases::default();
    for (scheme, bits) in
        [(BLOCK, 8.), (CHANNEL, 8.03), (MXFP8, 8.25), (NVFP4, 4.5), (MXFP4, 4.25), (BF16, 16.)]
    {
        cases.check(scheme.0, || {
            let weight = Matrix::random(scheme, rows, cols, 0)?.weight();
            let layer = QuantLinear::new(weight, None, ActivationPolicy::Auto, device)?;
            let ratio = layer.weight_bytes() as f64 / ((rows * cols) as f64 * bits / 8.);
            ensure!((0.99..=1.05).contains(&ratio), "{ratio:.3} times the checkpoint's bytes");
            Ok(())
        });
    }
    cases.finish()
}

fn fp8_layers_insist_on_fp8(device: &Device) -> Result<()> {
    let new = |scheme| -> Result<_> {
        Ok(Fp8Linear::new(
            Matrix::random(scheme, 8, 32, 0)?.weight(),
            None,
            ActivationPolicy::Auto,
            device,
        ))
    };
    new(MXFP8)??;
    ensure_refused(new(NVFP4)?, &["nvfp4", "expected FP8", "QuantLinear"])?;
    ensure_refused(new(BF16)?, &["unquantized", "expected FP8", "QuantLinear"])
}
