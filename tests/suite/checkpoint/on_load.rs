//! Weights that are stored as plain floats and quantized as they load.

use super::fixture::{COLS, Fixture, LAYER, Names, ROWS, WAYS, groups_config};
use crate::layers::model::{
    BLOCK, CHANNEL, MXFP4, MXFP8, Matrix, NVFP4, STATIC, Scheme, Stored, rounding, tokens,
};
use crate::support::{Cases, ensure_close, randn};
use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device};
use candle_fp8::{
    ActivationPolicy, Format, Operand, QuantLinear, Recipe, ScaleRounding, Weight, ops,
};
use serde_json::json;

#[test]
fn plain_weights_of_any_dtype_quantize_on_load() -> Result<()> {
    let mut cases = Cases::default();
    for dtype in crate::support::DTYPES {
        let weight = (randn((ROWS, COLS), 1)? * 0.05)?.to_dtype(dtype)?;
        let dir = Fixture::new(json!(null)).with(format!("{LAYER}.weight"), &weight).write()?;
        let x = tokens(4, COLS, DType::F32)?;
        for way in WAYS {
            for format in crate::support::FORMATS.map(Some).into_iter().chain([None]) {
                cases.check(format!("{dtype:?} to {format:?}, {way:?}"), || {
                    let (quant, vb) = way.open(dir.path(), DType::F32, &Device::Cpu)?;
                    let quant = quant
                        .with_quantize_on_load(format)
                        .with_policy(ActivationPolicy::Checkpoint);
                    let layer = QuantLinear::load(COLS, ROWS, &quant, vb.pp(LAYER))?;
                    let values = match format {
                        Some(format) => ops::dequantize(
                            &ops::quantize(&weight, Recipe::for_weights(format))?,
                            DType::F32,
                        )?,
                        None => weight.to_dtype(DType::F32)?,
                    };
                    let stored_bytes = weight.elem_count() * dtype.size_in_bytes();
                    ensure!(
                        format.is_some() || layer.weight_bytes() < stored_bytes * 3 / 2,
                        "the weight was widened"
                    );
                    ensure_close(&x.apply(&layer)?, &x.matmul(&values.t()?)?, 1e-5)
                });
            }
        }
    }
    cases.finish()
}

#[test]
fn a_weight_loads_without_a_layer_and_by_any_recipe() -> Result<()> {
    let (values, bias) = (randn((ROWS, COLS), 0)?, randn(ROWS, 1)?);
    let recipe = Recipe::new(Format::Mxfp4).with_rounding(ScaleRounding::Floor);
    let expected = ops::dequantize(&ops::quantize(&values, recipe)?, DType::F32)?;
    let fixture = Fixture::new(json!(null))
        .with(format!("{LAYER}.weight"), &values)
        .with(format!("{LAYER}.bias"), &bias);
    fixture.for_each_way(ActivationPolicy::Unquantized, &Device::Cpu, |quant, vb| {
        let weight =
            Weight::load(COLS, ROWS, &quant.clone().with_recipe_on_load(recipe), vb.pp(LAYER))?;
        let Operand::Scaled(found) = weight.values() else { anyhow::bail!("it is not quantized") };
        ensure_close(&ops::dequantize(found, DType::F32)?, &expected, 1e-7)?;
        ensure_close(weight.bias().context("no bias")?, &bias, 1e-7)?;

        let layer = QuantLinear::new(weight, None, ActivationPolicy::Auto, &Device::Cpu)?;
        ensure!(
            (layer.in_dim(), layer.out_dim(), layer.format()) == (COLS, ROWS, Some(Format::Mxfp4))
        );
        Ok(())
    })
}

#[test]
fn compressed_tensors_saved_uncompressed_is_rounded_with_its_scales() -> Result<()> {
    let as_theirs = |scheme| rounding(scheme, ScaleRounding::CompressedTensors);
    let original = (randn((ROWS, COLS), 0)? * 0.05)?.to_dtype(DType::BF16)?;
    let (weight, mut cases) = (format!("{LAYER}.weight"), Cases::default());
    for (preset, Scheme(_, stored, input)) in [
        ("FP8", STATIC),
        ("FP8_DYNAMIC", CHANNEL),
        ("FP8_BLOCK", BLOCK),
        ("MXFP8", as_theirs(MXFP8)),
        ("MXFP4", MXFP4),
        ("NVFP4", as_theirs(NVFP4)),
    ] {
        cases.check(preset, || {
            let Stored::Scaled(format) = stored else { anyhow::bail!("no format") };
            let matrix = Matrix::new(ops::quantize(&original, format)?, input)?;
            let mut config = groups_config(json!({preset: ["Linear"]}));
            config["quantization_status"] = "frozen".into();
            let mut fixture = Fixture::of_layer(config, &matrix, Names::CompressedTensors)?
                .renamed("weight_packed", "weight")
                .with(&weight, &original);
            fixture.ensure_loads_as(&matrix, &Device::Cpu)?;

            let too_large = fixture.clone().with(&weight, &(&original * 100.)?);
            too_large.ensure_refused(&WAYS, (ROWS, COLS), &[&weight, "cover"])?;
            fixture.config["quantization_status"] = "compressed".into();
            fixture.ensure_refused(&WAYS, (ROWS, COLS), &[&weight, "yet there is a scale"])
        });
    }
    cases.finish()
}
