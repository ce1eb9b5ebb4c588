//! FP4 scales that are searched for the least squared error.

use super::{ensure_same_parts, uneven};
use crate::reference::dequantize;
use crate::support::{ensure_refused, for_each_kernel, randn, relative_error, values};
use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::{ActivationPolicy, Format, QuantLinear, Recipe, Weight, ops};

on_every_device!(no_block_gets_worse_and_every_kernel_agrees, activations_are_not_searched);

fn no_block_gets_worse_and_every_kernel_agrees(device: &Device) -> Result<()> {
    for (format, width) in [(Format::Nvfp4, 16), (Format::Mxfp4, 32)] {
        for (cols, size) in [(6, 1.), (24, 1e-25), (608, 1.), (1002, 1e30)] {
            let (x, recipe) =
                ((uneven(&[2, 9, cols], DType::F32, 3)? * size)?, Recipe::for_weights(format));
            let block_errors = |recipe| -> Result<Vec<f64>> {
                let pairs = dequantize(ops::quantize(&x, recipe)?)?.into_iter().zip(values(&x)?);
                let squares: Vec<_> = pairs.map(|(found, exact)| (found - exact).powi(2)).collect();
                let blocks = squares.chunks(cols).flat_map(|row| row.chunks(width));
                Ok(blocks.map(|block| block.iter().sum()).collect())
            };
            for (searched, standard) in
                block_errors(recipe)?.iter().zip(block_errors(format.into())?)
            {
                ensure!(*searched <= standard * 1.0001, "{format}: {searched:e} from {standard:e}");
            }
            let (expected, x) = (ops::quantize(&x, recipe)?, x.to_device(device)?);
            for_each_kernel(device, || ensure_same_parts(&ops::quantize(&x, recipe)?, &expected))?;
        }
    }
    Ok(())
}

fn activations_are_not_searched(device: &Device) -> Result<()> {
    let weight = Weight::new(ops::quantize(&randn((8, 32), 1)?, Format::Nvfp4)?);
    let weight = weight.with_dynamic_input(Recipe::for_weights(Format::Nvfp4));
    ensure_refused(
        QuantLinear::new(weight, None, ActivationPolicy::Checkpoint, device),
        &["searched"],
    )
}

#[test]
fn normal_weights_lose_less() -> Result<()> {
    let x = randn((64, 1024), 5)?;
    for (format, standard, searched) in
        [(Format::Nvfp4, 0.094, 0.083), (Format::Mxfp4, 0.114, 0.113)]
    {
        let error = |recipe| -> Result<f64> {
            Ok(relative_error(&dequantize(ops::quantize(&x, recipe)?)?, &values(&x)?))
        };
        let errors = (error(format.into())?, error(Recipe::for_weights(format))?);
        ensure!(errors.0 > standard && errors.1 < searched, "{format}: {errors:?}");
    }
    Ok(())
}

#[test]
fn zeros_and_bad_values_get_the_standard_scales() -> Result<()> {
    let rows = [[0.; 32], [f32::NAN; 32], [f32::INFINITY; 32]];
    let (x, one) = (Tensor::new(&rows, &Device::Cpu)?, Tensor::new(1f32, &Device::Cpu)?);
    let nvfp4 = |recipe| ops::quantize_with_scale(&x, recipe, &one);
    ensure_same_parts(&nvfp4(Recipe::for_weights(Format::Nvfp4))?, &nvfp4(Format::Nvfp4.into())?)?;
    let mxfp4 = |recipe| ops::quantize(&x, recipe);
    ensure_same_parts(&mxfp4(Recipe::for_weights(Format::Mxfp4))?, &mxfp4(Format::Mxfp4.into())?)
}
