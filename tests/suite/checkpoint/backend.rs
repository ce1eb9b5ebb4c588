//! The crate's `VarBuilder` backend under code that knows nothing of scales.

use super::fixture::{
    Fixture, LAYER, Names, Way, ensure_layer_is, fp8_block_config, groups_config,
};
use crate::layers::model::{BLOCK, Matrix, NVFP4};
use crate::models::for_each_folder;
use crate::reference::dequantize;
use crate::support::{bytes, ensure_close, ensure_refused, randn, values};
use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::{ActivationPolicy, Format, ops};
use candle_transformers::models::qwen3_moe::{Config, ModelForCausalLM};
use safetensors::Dtype;
use serde_json::{Value, json};

on_every_device!(a_quantized_weight_reads_as_values_or_as_codes);

#[test]
fn an_unedited_candle_model_runs_a_quantized_checkpoint() -> Result<()> {
    let models_run = std::cell::Cell::new(0);
    for_each_folder(|folder| {
        if !["qwen3_moe-fp8-block", "qwen3_moe-ct-nvfp4"].contains(&folder.name.as_str()) {
            return Ok(());
        }
        let mut config: Value =
            serde_json::from_slice(&std::fs::read(folder.dir.join("config.json"))?)?;
        (config["max_window_layers"], config["use_sliding_window"]) = (0.into(), false.into());
        let (_, vb) = Way::OwnBackend.open(&folder.dir, DType::F32, &Device::Cpu)?;
        let mut model = ModelForCausalLM::new(&serde_json::from_value::<Config>(config)?, vb)?;
        let mut logits = Vec::new();
        for (position, &token) in folder.tokens.iter().enumerate() {
            logits.push(
                model.forward(&Tensor::new(&[[token]], &Device::Cpu)?, position)?.flatten_all()?,
            );
        }
        models_run.set(models_run.get() + 1);
        folder.compare("candle-transformers", &Tensor::stack(&logits, 0)?, &folder.logits, 1e-4)
    })?;
    ensure!(models_run.get() > 0, "no Qwen3-MoE folder was found");
    Ok(())
}

fn a_quantized_weight_reads_as_values_or_as_codes(device: &Device) -> Result<()> {
    let (packed, block) = (Matrix::random(NVFP4, 40, 48, 0)?, Matrix::random(BLOCK, 130, 140, 0)?);
    let stack = ops::quantize(&randn((3, 6, 32), 0)?, Format::Fp8Channel)?;
    let fixture = Fixture::of_layer(
        groups_config(json!({"FP8_BLOCK": ["Linear"], "FP8_DYNAMIC": ["stack"]})),
        &block,
        Names::DeepSeek,
    )?
    .with_layer("packed", &packed, Names::CompressedTensors)?
    .with("stack", stack.codes())
    .with("stack_scale", stack.scales())
    .with("lost.weight", stack.codes())
    .with("lost_stack", stack.codes())
    .with("exponents", &Tensor::new(&[120u8, 134], &Device::Cpu)?)
    .edit("exponents", |raw| raw.dtype = Dtype::F8_E8M0);
    let dir = fixture.write()?;
    let (_, vb) = Way::OwnBackend.open(dir.path(), DType::F32, device)?;
    for (name, operand) in [
        ("packed.weight", packed.operand),
        ("model.proj.weight", block.operand),
        ("stack", stack.into()),
    ] {
        let expected = Tensor::from_vec(dequantize(&operand)?, operand.dims(), &Device::Cpu)?;
        ensure!(vb.contains_tensor(name), "no {name}");
        ensure_close(&vb.get(operand.dims(), name)?, &expected, 1e-6)?;
        ensure_close(&vb.get_unchecked_dtype(name, DType::BF16)?, &expected, 4e-3)?;
    }
    let codes = vb.pp(LAYER).get_unchecked_dtype("weight", DType::F8E4M3)?;
    ensure!(bytes(&codes)? == fixture.tensors["model.proj.weight"].bytes, "the codes differ");
    ensure_refused(vb.get((40, 24), "packed.weight"), &["packed.weight", "[40, 48]"])?;
    ensure_refused(vb.get((3, 6, 32), "lost.weight"), &["lost.weight", "no scale"])?;
    ensure_refused(vb.get((3, 6, 32), "lost_stack"), &["lost_stack", "no scale"])?;
    ensure!(values(&vb.get(2, "exponents")?)? == [1. / 128., 128.], "E8M0 reads as its bytes");
    ensure_refused(vb.get(1, "absent"), &["absent"])
}

#[test]
fn a_renaming_var_builder_loads_too() -> Result<()> {
    let (matrix, policy) = (Matrix::random(BLOCK, 130, 140, 0)?, ActivationPolicy::Checkpoint);
    Fixture::of_layer(fp8_block_config(), &matrix, Names::DeepSeek)?.for_each_way(
        policy,
        &Device::Cpu,
        |quant, vb| {
            ensure_layer_is(
                &matrix,
                policy,
                quant,
                vb.rename_f(|name| name.replace("decoder.", "model.")).pp("decoder.proj"),
            )
        },
    )
}
