//! Scales that were dropped, shared, misread or cut wrongly.

use super::{UNROUNDED, ensure_weight, full, ones, weight_of};
use crate::checkpoint::fixture::{
    Fixture, LAYER, MOE, Names, ensure_warns, fp8_block_config, fp8_static_config, groups_config,
    modelopt_config,
};
use crate::layers::model::{
    BLOCK, Expected, Expert, Input, Matrix, NVFP4, POLICIES, STATIC, tokens,
};
use crate::support::{DTYPES, ensure_close, from_bytes, randn, values};
use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_fp8::{
    ActivationPolicy, Format, GatedMlp, MoeConfig, MoeSplit, QuantLinear, Routing, ScaledTensor,
    Shard, SparseMoe, ops,
};
use candle_nn::Activation;
use safetensors::Dtype;
use serde_json::json;

on_every_device!(
    fused_nvfp4_parts_keep_their_global_scales,
    gate_and_up_keep_their_fp8_scales,
    an_expert_without_an_input_scale_runs_unrounded,
    nvfp4_without_any_input_scale_runs_as_w4a16,
    an_unusable_input_scale_counts_as_none,
    global_scales_divide_or_multiply_by_dialect,
    stored_scales_are_not_rounded_to_powers_of_two,
    an_exponent_byte_is_not_a_number,
    a_one_column_grid_is_not_a_scale_per_row,
    a_cut_inside_a_block_keeps_the_scales_of_its_rows,
    block_scales_may_be_f32_bf16_or_f16,
    scalar_and_row_scales_take_any_shape_and_survive_a_row_shard
);

const SIZE: usize = 128;

/// Sends 16 tokens to each of `experts` in turn, through the checkpoint's MoE layer.
fn ensure_experts(
    fixture: &Fixture,
    experts: &[Expert],
    warnings: &[&str],
    device: &Device,
) -> Result<()> {
    let (hidden, width) = (experts[0].gate.cols(), experts[0].down.cols());
    let config =
        MoeConfig::new(hidden, width, experts.len(), Routing::top_k(1).with_renormalize(true));
    let x = tokens(16, hidden, DType::F32)?;
    let reference = |expert: &Expert| {
        Expected::new(2, |rounds| expert.apply(&values(&x)?, Activation::Silu, [rounds; 2]))
    };
    let expected = experts.iter().map(reference).collect::<Result<Vec<_>>>()?;
    POLICIES.into_iter().try_for_each(|policy| {
        fixture.for_each_way(policy, device, |quant, vb| {
            let moe = ensure_warns(warnings, || Ok(SparseMoe::load(&config, quant, vb.pp(MOE))?))?;
            expected.iter().enumerate().try_for_each(|(index, expected)| {
                let logits = Tensor::eye(experts.len(), DType::F32, &Device::Cpu)?
                    .narrow(0, index, 1)?
                    .repeat((16, 1))?;
                expected.judge(
                    &moe.forward_with_logits(&x.to_device(device)?, &logits.to_device(device)?)?,
                    policy,
                )
            })
        })
    })
}

/// The same codes under each of two scales for the whole tensor.
fn same_codes(format: Format, scales: [f32; 2]) -> Result<[Matrix; 2]> {
    let base = ops::quantize(&randn((SIZE, SIZE), 0)?, format)?;
    let with_scale = |scale| {
        let (scales, global) = match format {
            Format::Nvfp4 => (base.scales().clone(), Some(full(scale, &[])?)),
            _ => (full(scale, &[])?, None),
        };
        Matrix::new(
            ScaledTensor::new(format, base.codes().clone(), scales, global)?,
            Input::Unrounded,
        )
    };
    Ok([with_scale(scales[0])?, with_scale(scales[1])?])
}

fn ensure_parts_keep_scales(format: Format, scales: [f32; 2], device: &Device) -> Result<()> {
    let [gate, up] = same_codes(format, scales)?;
    let expert = [Expert { down: gate.clone(), gate, up }];
    let fixture = Fixture::new(json!(null)).with_moe(&expert, Names::ModelOpt)?;
    ensure_experts(&fixture, &expert, &[], device)?;
    fixture.for_each_way(UNROUNDED, device, |quant, vb| {
        let parts = ["gate_proj", "up_proj", "down_proj"].map(|name| (name, SIZE));
        let fused = weight_of(
            &QuantLinear::load_fused(SIZE, &parts, quant, vb.pp(MOE).pp("experts.0"))?,
            SIZE,
            device,
        )?;
        let first = Tensor::from_vec(
            crate::reference::dequantize(&expert[0].gate.operand)?,
            (SIZE, SIZE),
            &Device::Cpu,
        )?;
        ensure_close(&fused, &Tensor::cat(&[&first, &(&first * 4.)?, &first], 0)?, 5e-5)
    })
}

fn fused_nvfp4_parts_keep_their_global_scales(device: &Device) -> Result<()> {
    ensure_parts_keep_scales(Format::Nvfp4, [1., 4.], device)
}

fn gate_and_up_keep_their_fp8_scales(device: &Device) -> Result<()> {
    ensure_parts_keep_scales(Format::Fp8Tensor, [0.01, 0.04], device)
}

fn an_expert_without_an_input_scale_runs_unrounded(device: &Device) -> Result<()> {
    for (scheme, config) in [(NVFP4, modelopt_config("NVFP4")), (STATIC, fp8_static_config())] {
        let mut experts = Expert::many(scheme, 4, SIZE, SIZE)?;
        experts[3].down.input = Input::Unrounded;
        let fixture =
            |experts: &[Expert]| Fixture::new(config.clone()).with_moe(experts, Names::ModelOpt);
        ensure_experts(&fixture(&experts)?, &experts, &["experts.3.down_proj"], device)?;
        (experts[3].gate.input, experts[3].up.input) = (Input::Unrounded, Input::Unrounded);
        ensure_experts(
            &fixture(&experts)?,
            &experts,
            &["3.gate_proj", "3.up_proj", "3.down_proj"],
            device,
        )?;
    }
    Ok(())
}

fn nvfp4_without_any_input_scale_runs_as_w4a16(device: &Device) -> Result<()> {
    let mut expert = Expert::random(NVFP4, SIZE, SIZE, 0)?;
    (expert.gate.input, expert.up.input, expert.down.input) = [Input::Unrounded; 3].into();
    let experts = [expert];
    let fixture = Fixture::new(modelopt_config("NVFP4")).with_moe(&experts, Names::ModelOpt)?;
    ensure_experts(&fixture, &experts, &["no usable input scale"; 3], device)
}

fn an_unusable_input_scale_counts_as_none(device: &Device) -> Result<()> {
    let mut experts = Expert::many(NVFP4, 2, SIZE, SIZE)?;
    experts[1].down.input = Input::Unrounded;
    let fixture = Fixture::new(modelopt_config("NVFP4")).with_moe(&experts, Names::ModelOpt)?;
    for (name, scale) in [
        ("input_scale", f32::INFINITY),
        ("input_scale", 0.),
        ("input_scale", 1e-42),
        ("input_global_scale", f32::INFINITY),
        ("input_global_scale", 1e-42),
    ] {
        let fixture =
            fixture.clone().with(format!("{MOE}.experts.1.down_proj.{name}"), &full(scale, &[])?);
        ensure_experts(&fixture, &experts, &["experts.1.down_proj"], device)?;
    }
    Ok(())
}

fn global_scales_divide_or_multiply_by_dialect(device: &Device) -> Result<()> {
    let (codes, scale) =
        (from_bytes(&[0x21; 8], DType::U8, &[1, 8])?, from_bytes(&[0x40], DType::F8E4M3, &[1, 1])?);
    for (config, names, pair) in [
        (
            groups_config(json!({"NVFP4A16": ["Linear"]})),
            ["weight_packed", "weight_global_scale"],
            [0.25f32, 0.5],
        ),
        (modelopt_config("W4A16_NVFP4"), ["weight", "weight_scale_2"], [4., 8.]),
    ] {
        let [weight, global] = names.map(|name| format!("{LAYER}.{name}"));
        let fixture = Fixture::new(config)
            .with(weight, &codes)
            .with(global, &full(4., &[1])?)
            .with(format!("{LAYER}.weight_scale"), &scale);
        ensure_weight(&fixture, &Tensor::new(&[pair], &Device::Cpu)?.repeat((1, 8))?, device)?;
    }
    Ok(())
}

/// A checkpoint whose codes are all 1, so that its weight shows which scale went where.
fn scales_alone(
    config: serde_json::Value,
    (rows, cols): (usize, usize),
    scales: &Tensor,
) -> Result<Fixture> {
    Ok(Fixture::new(config)
        .with(format!("{LAYER}.weight"), &ones(rows, cols)?)
        .with(format!("{LAYER}.weight_scale_inv"), scales))
}

fn stored_scales_are_not_rounded_to_powers_of_two(device: &Device) -> Result<()> {
    let mut config = fp8_block_config();
    config["scale_fmt"] = "ue8m0".into();
    let fixture = scales_alone(config, (SIZE, SIZE), &full(0.75, &[1, 1])?)?;
    POLICIES.into_iter().try_for_each(|policy| {
        fixture.for_each_way(policy, device, |quant, vb| {
            let layer = QuantLinear::load(SIZE, SIZE, quant, vb.pp(LAYER))?;
            ensure_close(&weight_of(&layer, SIZE, device)?, &full(0.75, &[SIZE, SIZE])?, 2e-3)
        })
    })
}

fn an_exponent_byte_is_not_a_number(device: &Device) -> Result<()> {
    let expected = full(2f32.powi(-7), &[SIZE, SIZE])?;
    for (config, grid) in
        [(fp8_block_config(), [1, 1]), (json!({"quant_method": "mxfp8"}), [SIZE, 4])]
    {
        let byte =
            scales_alone(config.clone(), (SIZE, SIZE), &Tensor::full(120u8, &grid, &Device::Cpu)?)?;
        ensure_weight(&byte, &expected, device)?;
        ensure_weight(
            &byte.edit("scale_inv", |raw| raw.dtype = Dtype::F8_E8M0),
            &expected,
            device,
        )?;
        ensure_weight(
            &scales_alone(config, (SIZE, SIZE), &full(2f32.powi(-7), &grid)?)?,
            &expected,
            device,
        )?;
    }
    Ok(())
}

/// Scales 1, 2, 3 and so on for blocks of 128, and the weight that they give to codes of 1.
fn counting_grid((rows, cols): (usize, usize)) -> Result<(Tensor, Tensor)> {
    let grid = (rows.div_ceil(128), cols.div_ceil(128));
    let scales = Tensor::arange(1f32, (1 + grid.0 * grid.1) as f32, &Device::Cpu)?.reshape(grid)?;
    let weight =
        (0..rows * cols).map(|index| (1 + index / cols / 128 * grid.1 + index % cols / 128) as f32);
    Ok((scales, Tensor::from_iter(weight, &Device::Cpu)?.reshape((rows, cols))?))
}

fn a_one_column_grid_is_not_a_scale_per_row(device: &Device) -> Result<()> {
    for shape in [(256, 128), (192, 256)] {
        let (scales, weight) = counting_grid(shape)?;
        for config in [fp8_block_config(), json!({"quant_method": "fp8"})] {
            ensure_weight(&scales_alone(config, shape, &scales)?, &weight, device)?;
        }
    }
    Ok(())
}

fn a_cut_inside_a_block_keeps_the_scales_of_its_rows(device: &Device) -> Result<()> {
    let (scales, weight) = counting_grid((384, 256))?;
    scales_alone(fp8_block_config(), (384, 256), &scales)?.for_each_way(
        UNROUNDED,
        device,
        |quant, vb| {
            let second = QuantLinear::load_column_shard(
                256,
                &[(LAYER, 384, Shard::new(1, 2)?)],
                quant,
                vb.clone(),
            )?;
            ensure_close(&weight_of(&second, 256, device)?, &weight.narrow(0, 192, 192)?, 5e-5)?;
            let halves = QuantLinear::load_packed_shard(
                256,
                &[(192, Shard::WHOLE); 2],
                quant,
                vb.pp(LAYER),
            )?;
            ensure_close(&weight_of(&halves, 256, device)?, &weight, 5e-5)
        },
    )?;

    let narrow = [Expert::random(BLOCK, SIZE, 192, 0)?];
    ensure_experts(
        &Fixture::new(fp8_block_config()).with_moe(&narrow, Names::DeepSeek)?,
        &narrow,
        &[],
        device,
    )?;

    let (wide, x) =
        ([Expert::random(BLOCK, SIZE, 384, 0)?], tokens(4, SIZE, DType::F32)?.to_device(device)?);
    Fixture::new(fp8_block_config()).with_moe(&wide, Names::DeepSeek)?.for_each_way(
        UNROUNDED,
        device,
        |quant, vb| {
            let half = |rank| {
                let config = MoeConfig::new(SIZE, 384, 1, Routing::top_k(1))
                    .with_split(MoeSplit::Width(Shard::new(rank, 2)?));
                x.apply(&SparseMoe::load(&config, quant, vb.pp(MOE))?)
            };
            let whole = GatedMlp::new(
                &wide[0].weights(),
                Activation::Silu,
                ActivationPolicy::Unquantized,
                device,
            )?;
            ensure_close(&(half(0)? + half(1)?)?, &x.apply(&whole)?, 1e-4)
        },
    )
}

fn block_scales_may_be_f32_bf16_or_f16(device: &Device) -> Result<()> {
    let (scales, weight) = counting_grid((192, 256))?;
    for dtype in DTYPES {
        // Each dtype gets a scale that needs all of its precision.
        let step = full(1.2345678 / 64., &[])?.to_dtype(dtype)?;
        let scales = scales.to_dtype(dtype)?.broadcast_mul(&step)?;
        let weight = weight.to_dtype(dtype)?.broadcast_mul(&step)?;
        ensure_weight(&scales_alone(fp8_block_config(), (192, 256), &scales)?, &weight, device)?;
    }
    Ok(())
}

fn scalar_and_row_scales_take_any_shape_and_survive_a_row_shard(device: &Device) -> Result<()> {
    let (rows, cols) = (6, 64);
    for dims in [&[][..], &[1], &[1, 1], &[rows], &[rows, 1]] {
        let scales =
            (Tensor::arange(1f32, 1. + dims.iter().product::<usize>() as f32, &Device::Cpu)?
                * 0.3)?;
        let weight = scales.unsqueeze(1)?.broadcast_as((rows, cols))?;
        let fixture =
            scales_alone(json!({"quant_method": "fp8"}), (rows, cols), &scales.reshape(dims)?)?;
        ensure_weight(&fixture, &weight, device)?;
        fixture.for_each_way(UNROUNDED, device, |quant, vb| {
            let second =
                QuantLinear::load_row_shard(cols, rows, Shard::new(1, 2)?, quant, vb.pp(LAYER))?;
            ensure_close(&weight_of(&second, 32, device)?, &weight.narrow(1, 32, 32)?, 5e-5)
        })?;
    }
    Ok(())
}
