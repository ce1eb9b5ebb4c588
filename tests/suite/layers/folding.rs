//! MXFP8 and FP4 weights on Hopper's FP8 tensor cores, and the weights that must stay off them.

use super::model::{Input, MXFP4, MXFP8, Matrix, NVFP4, Scheme, Stored, patchy, tokens};
use super::model::{weights_only, with_input};
use crate::reference::dequantize;
use crate::support::{Cases, relative_error, values};
use anyhow::{Result, bail, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::ActivationPolicy::Auto;
use candle_fp8::{Format, QuantLinear, ops};

const ROWS: usize = 200;
const COLS: usize = 416;
const TOKENS: usize = 1100;
/// Folded products are above this, since they round tokens to FP8, and BF16 ones are below it.
const BF16_BOUND: f64 = 5e-3;

/// Random weights, each times `size(row, col)`.
fn matrix(Scheme(name, stored, input): Scheme, size: fn(usize, usize) -> f32) -> Result<Matrix> {
    let Stored::Scaled(format) = stored else { bail!("{name} is not quantized") };
    let sizes = (0..ROWS * COLS).map(|index| size(index / COLS, index % COLS)).collect();
    let sizes = Tensor::from_vec(sizes, (ROWS, COLS), &Device::Cpu)?;
    Matrix::new(ops::quantize(&(patchy(ROWS, COLS, 0.1, 1)? * sizes)?, format)?, input)
}

/// The largest error of any output channel, so that small rows count as much as large ones.
fn worst_error(matrix: &Matrix, x: &Tensor, device: &Device) -> Result<f64> {
    let layer = QuantLinear::new(matrix.weight(), None, Auto, device)?;
    // So small a matrix would not pay for it.
    let found = ops::with_kernel("fold=1", || values(&x.to_device(device)?.apply(&layer)?))?;
    let exact = matrix.apply(&values(x)?, false)?;
    let channel = |all: &[f64], row| Vec::from_iter(all[row..].iter().copied().step_by(ROWS));
    let errors = (0..ROWS).map(|row| relative_error(&channel(&found, row), &channel(&exact, row)));
    Ok(errors.max_by(f64::total_cmp).unwrap_or(f64::NAN))
}

fn folds(device: &Device) -> Result<bool> {
    Ok(ops::kernel_variants(device)?.iter().any(|kernel| kernel.contains("fold")))
}

/// Tokens that are exact in FP8 leave only the error of the weights and of the sum.
mod folding_changes_mx_weights_by_nothing_and_nvfp4_by_one_rounding {
    use super::*;

    #[test]
    fn cuda() -> Result<()> {
        let (device, mut cases) = (crate::support::gpu()?, Cases::default());
        let x = tokens(TOKENS, COLS, DType::F32)?;
        let exact = dequantize(ops::quantize(&x, Format::Fp8Block { rows: 1, cols: 128 })?)?;
        let exact = Tensor::from_vec(exact, x.dims(), &Device::Cpu)?.to_dtype(DType::F32)?;
        for (scheme, bound) in [(MXFP8, BF16_BOUND), (MXFP4, BF16_BOUND), (NVFP4, 0.035)] {
            cases.check(scheme.0, || {
                let matrix = matrix(scheme, |row, _| 0.5f32.powi(row as i32 % 11))?;
                let error = worst_error(&matrix, &exact, &device)?;
                ensure!(error < bound, "error {error:.2e} on exact tokens");
                let is_rounded = worst_error(&matrix, &x, &device)? > BF16_BOUND;
                ensure!(is_rounded == folds(&device)?, "the wrong kernel ran");
                Ok(())
            });
        }
        cases.finish()
    }
}

mod what_folding_would_harm_stays_in_bf16 {
    use super::*;

    #[test]
    fn cuda() -> Result<()> {
        let (device, mut cases) = (crate::support::gpu()?, Cases::default());
        let fp8_inputs = Input::Dynamic(Format::Fp8Channel.into());
        let small_column: fn(_, _) -> _ = |_, col| if col == COLS - 1 { 1e-3 } else { 1. };
        let far_blocks: fn(_, _) -> _ = |_, col| if col < 32 { 1e6 } else { 1. };
        for (name, scheme, size) in [
            ("a small column", MXFP8, small_column),
            ("a small column", NVFP4, small_column),
            ("blocks far apart", MXFP4, far_blocks),
            ("no input scheme", weights_only(MXFP4), |_, _| 1.),
            ("FP8 inputs", with_input(NVFP4, fp8_inputs), |_, _| 1.),
        ] {
            cases.check(format!("{}, {name}", scheme.0), || {
                let x = tokens(TOKENS, COLS, DType::F32)?;
                let error = worst_error(&matrix(scheme, size)?, &x, &device)?;
                ensure!(error < BF16_BOUND, "error {error:.2e}");
                Ok(())
            });
        }
        cases.finish()
    }
}
