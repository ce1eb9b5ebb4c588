//! Layers that were taken for another format than the one they are stored in.

use crate::checkpoint::fixture::{
    Fixture, LAYER, Names, ensure_layer_is, fp8_block_config, groups_config,
};
use crate::layers::model::{BF16, BLOCK, CHANNEL, Input, Matrix, NVFP4};
use crate::reference::dequantize;
use crate::support::{ensure_close, ensure_refused};
use anyhow::Result;
use candle_core::{Device, Tensor};
use candle_fp8::{ActivationPolicy, Format, QuantLinear, Recipe, ScaleRounding};
use serde_json::json;

on_every_device!(
    an_ignore_entry_does_not_catch_a_longer_name,
    the_stored_dtype_decides_whatever_the_prefix,
    the_tensors_decide_between_overlapping_groups,
    raw_fp8_never_passes_for_a_plain_tensor
);

const POLICY: ActivationPolicy = ActivationPolicy::Checkpoint;

fn ensure_layer(name: &str, ignored: &str, matrix: &Matrix, device: &Device) -> Result<()> {
    let mut config = fp8_block_config();
    config["modules_to_not_convert"] = json!([ignored]);
    let fixture = Fixture::new(config).with_layer(name, matrix, Names::DeepSeek)?;
    fixture.for_each_way(POLICY, device, |quant, vb| {
        ensure_layer_is(matrix, POLICY, quant, vb.pp(name))
    })
}

fn an_ignore_entry_does_not_catch_a_longer_name(device: &Device) -> Result<()> {
    ensure_layer("model.mlp.gate_proj", "mlp.gate", &Matrix::random(BLOCK, 128, 256, 0)?, device)
}

fn the_stored_dtype_decides_whatever_the_prefix(device: &Device) -> Result<()> {
    ensure_layer(
        "model.o_proj",
        "model.language_model.o_proj",
        &Matrix::random(BF16, 128, 256, 0)?,
        device,
    )
}

fn the_tensors_decide_between_overlapping_groups(device: &Device) -> Result<()> {
    let config = groups_config(json!({"FP8_DYNAMIC": ["re:.*proj"], "NVFP4": [LAYER]}));
    let mut nvfp4 = Matrix::random(NVFP4, 128, 256, 0)?;
    nvfp4.input = Input::Calibrated(
        Recipe::new(Format::Nvfp4).with_rounding(ScaleRounding::CompressedTensors),
        0.005,
    );
    [nvfp4, Matrix::random(CHANNEL, 128, 256, 0)?].iter().try_for_each(|matrix| {
        Fixture::of_layer(config.clone(), matrix, Names::CompressedTensors)?
            .ensure_loads_as(matrix, device)
    })
}

fn raw_fp8_never_passes_for_a_plain_tensor(device: &Device) -> Result<()> {
    let (matrix, shape) = (Matrix::random(BLOCK, 128, 256, 0)?, (128, 256));
    let expected = Tensor::from_vec(dequantize(&matrix.operand)?, shape, &Device::Cpu)?;
    [fp8_block_config(), json!(null)].into_iter().try_for_each(|config| {
        let fixture = Fixture::of_layer(config, &matrix, Names::DeepSeek)?;
        fixture.for_each_way(POLICY, device, |quant, vb| {
            ensure_close(&quant.get_plain(shape, "weight", &vb.pp(LAYER))?, &expected, 4e-3)
        })?;
        // With no scheme and no scale at all, the weights would count as cast.
        let fixture = fixture.without("scale_inv").with_layer("other", &matrix, Names::DeepSeek)?;
        fixture.for_each_way(POLICY, device, |quant, vb| {
            ensure_refused(
                quant.get_plain(shape, "weight", &vb.pp(LAYER)),
                &["proj.weight", "no scale"],
            )?;
            ensure_refused(
                QuantLinear::load(256, 128, quant, vb.pp(LAYER)),
                &["proj.weight", "no scale"],
            )
        })
    })
}
