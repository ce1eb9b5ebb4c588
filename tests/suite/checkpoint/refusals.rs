//! What is not implemented is refused by name, and a broken tensor is named with what was expected.

use super::fixture::{
    Fixture, LAYER, Names, Raw, WAYS, fp8_block_config, fp8_static_config, groups_config,
    modelopt_config,
};
use crate::layers::model::{
    BF16, BLOCK, Expert, MXFP4, MXFP8, Matrix, NVFP4, STATIC, random_router,
};
use crate::support::{Cases, ensure_refused, randn};
use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_fp8::{
    ActivationPolicy, DenseMoe, Format, QuantConfig, QuantLinear, Routing, SparseMoe, Weight,
};
use candle_nn::{Activation, VarBuilder};
use safetensors::Dtype;
use serde_json::json;

const SHAPE: (usize, usize) = (160, 256);

#[test]
fn unsupported_configs() -> Result<()> {
    let weights = |args| groups_config(json!({"g": {"weights": args}}));
    let compressed = |key: &str, value| json!({"quant_method": "compressed-tensors", key: value});
    let fp8 = |key: &str, value| json!({"quant_method": "fp8", key: value});
    let quark =
        |weight| json!({"quant_method": "quark", "global_quant_config": {"weight": weight}});
    let table = [
        (json!({"quant_method": "gptq", "bits": 4}), "gptq"),
        (json!({"quant_method": "AWQ"}), "awq"),
        (json!({"quant_method": "quark"}), "quark"),
        (quark(json!({"dtype": "int4", "qscheme": "per_group"})), "int4"),
        (quark(json!({"dtype": "fp8_e4m3", "qscheme": "per_channel", "ch_axis": 1})), "ch_axis"),
        (
            json!({"quant_method": "quark", "export": {"weight_format": "fake_quantized"}}),
            "fake_quantized",
        ),
        (json!({"quant_method": "quark", "algo_config": [{"r4": true}]}), "rotations"),
        (json!({"quant_method": "auto-round", "bits": 4, "data_type": "int"}), "int in 4 bits"),
        (json!({"quant_method": "auto-round", "bits": 8, "data_type": "fp8_e5m2"}), "e5m2"),
        (json!({"quant_method": "auto-round", "rotation_config": {"block_size": 32}}), "rotations"),
        (json!({"load_in_4bit": true}), "bitsandbytes"),
        (json!({"group_size": 64}), "quant_method"),
        (json!("fp8"), "expected an object"),
        (fp8("fmt", json!("e5m2")), "e5m2"),
        (fp8("fmt", json!("e4m3fnuz")), "e4m3fnuz"),
        (fp8("scale_fmt", json!("ue4m3")), "ue4m3"),
        (fp8("expert_dtype", json!("int4")), "expert_dtype"),
        (fp8("activation_scheme", json!("sometimes")), "sometimes"),
        (fp8("weight_block_size", json!([128, 0])), "weight_block_size"),
        (fp8("weight_block_size", json!([128])), "weight_block_size"),
        (json!({"quant_method": "fbgemm_fp8", "activation_scale_ub": -1}), "activation_scale_ub"),
        (modelopt_config("NVFP4_AWQ"), "NVFP4_AWQ"),
        (modelopt_config("INT8_SQ"), "INT8_SQ"),
        (weights(json!({"type": "int", "num_bits": 8})), "int"),
        (weights(json!({"symmetric": false})), "asymmetric"),
        (weights(json!({"num_bits": 6})), "num_bits"),
        (weights(json!({"num_bits": 4, "group_size": 64})), "groups of 64"),
        (
            groups_config(json!({"g": {"weights": {}, "input_activations": {"type": "int"}}})),
            "input_activations",
        ),
        (groups_config(json!({"W4A16": ["Linear"]})), "W4A16"),
        (groups_config(json!({"FP8": ["re:("]})), "re:("),
        (compressed("format", json!("pack-quantized")), "pack-quantized"),
        (
            compressed("transform_config", json!({"config_groups": {"u": {"type": "hadamard"}}})),
            "rotations",
        ),
        (
            compressed("sparsity_config", json!({"format": "sparse-24-bitmask"})),
            "sparse-24-bitmask",
        ),
    ];
    let (matrix, mut cases) = (Matrix::random(BF16, SHAPE.0, SHAPE.1, 0)?, Cases::default());
    for (config, word) in table {
        cases.check(&config, || {
            Fixture::of_layer(config.clone(), &matrix, Names::ModelOpt)?.ensure_refused(
                &WAYS,
                SHAPE,
                &[word],
            )
        });
    }
    cases.finish()
}

fn first_float(value: f32) -> impl Fn(&mut Raw) {
    move |raw| raw.bytes[..4].copy_from_slice(&value.to_le_bytes())
}

#[test]
fn unsupported_and_broken_tensors() -> Result<()> {
    let fixture = |config, scheme, names| {
        Fixture::of_layer(config, &Matrix::random(scheme, SHAPE.0, SHAPE.1, 0)?, names)
    };
    let (block, scalar) = (
        fixture(fp8_block_config(), BLOCK, Names::DeepSeek)?,
        fixture(fp8_static_config(), STATIC, Names::ModelOpt)?,
    );
    let (nvfp4, divided) = (
        fixture(modelopt_config("NVFP4"), NVFP4, Names::ModelOpt)?,
        fixture(json!(null), NVFP4, Names::CompressedTensors)?,
    );
    let (mxfp8, mxfp4) = (
        fixture(modelopt_config("MXFP8"), MXFP8, Names::ModelOpt)?,
        fixture(json!(null), MXFP4, Names::ModelOpt)?,
    );
    let plain = fixture(json!(null), BF16, Names::ModelOpt)?;
    let put = |fixture: &Fixture, name: &str, dims: &[usize]| {
        anyhow::Ok(
            fixture
                .clone()
                .with(format!("{LAYER}.{name}"), &Tensor::full(0.75f32, dims, &Device::Cpu)?),
        )
    };
    let retyped = |dtype| block.clone().edit(".weight", move |raw| raw.dtype = dtype);
    let table: Vec<(Fixture, &[&str])> = vec![
        (plain.clone().renamed(".weight", ".qweight"), &["proj.qweight", "GPTQ and AWQ"]),
        (put(&nvfp4, "pre_quant_scale", &[256])?, &["proj.pre_quant_scale", "not supported"]),
        (put(&nvfp4, "svdquant_lora_a", &[256])?, &["SVDQuant"]),
        (put(&scalar, "weight_zero_point", &[])?, &["weight_zero_point", "asymmetric"]),
        (retyped(Dtype::F8_E5M2), &["proj.weight", "E5M2"]),
        (retyped(Dtype::F8_E4M3FNUZ), &["proj.weight", "FNUZ"]),
        (retyped(Dtype::I8), &["proj.weight", "I8"]),
        (retyped(Dtype::U8), &["proj.weight", "expected"]),
        (put(&plain, "weight_scale", &[])?, &["proj.weight", "yet there is a scale"]),
        (block.clone().without(".weight"), &["proj.weight", "no such tensor"]),
        (block.clone().without("scale_inv"), &["proj.weight", "no scale", "weight_scale_inv"]),
        (nvfp4.clone().without("weight_scale"), &["proj.weight", "no scale"]),
        (nvfp4.clone().without("weight_scale_2"), &["model.proj", "no global scale"]),
        (put(&scalar, "weight_scale_2", &[])?, &["weight_scale_2", "NVFP4"]),
        (put(&block, "weight_scale", &[2, 2])?, &["both", "weight_scale and", "weight_scale_inv"]),
        (put(&block, "weight_scale_inv", &[1, 1])?, &["weight_scale_inv", "[1, 1]", "[2, 2]"]),
        (put(&block, "weight_scale_inv", &[4])?, &["weight_scale_inv", "[4]", "[2, 2]"]),
        (put(&scalar, "weight_scale", &[1, 160])?, &["weight_scale", "[1, 160]", "[160, 1]"]),
        (put(&scalar, "input_scale", &[3])?, &["input_scale", "one number"]),
        (put(&block, "bias", &[159])?, &["proj.bias", "[160]"]),
        (put(&mxfp4, "weight_scale", &[160, 8])?, &["weight_scale", "0.75", "E8M0"]),
        (mxfp8.clone().reshaped("weight_scale", &[1280]), &["weight_scale", "[160, 8]"]),
        (
            block.clone().reshaped(".weight", &[256, 160]),
            &["proj.weight", "[256, 160]", "[160, 256]"],
        ),
        (block.clone().edit(".weight", |raw| raw.bytes[9999] = 0xff), &["proj.weight", "NaN"]),
        (block.clone().edit("scale_inv", first_float(f32::NAN)), &["weight_scale_inv", "NaN"]),
        (scalar.clone().edit("weight_scale", first_float(f32::INFINITY)), &["weight_scale", "inf"]),
        (scalar.clone().edit("weight_scale", first_float(-1.)), &["weight_scale", "-1"]),
        (mxfp8.edit("weight_scale", |raw| raw.bytes[700] = 0xff), &["weight_scale", "NaN"]),
        (nvfp4.clone().edit("weight_scale", |raw| raw.bytes[700] = 0x7f), &["weight_scale", "NaN"]),
        (nvfp4.edit("scale_2", first_float(f32::NAN)), &["weight_scale_2", "NaN"]),
        (
            divided.clone().edit("weight_global_scale", first_float(0.)),
            &["weight_global_scale", "positive"],
        ),
        (
            divided.edit("weight_global_scale", first_float(f32::INFINITY)),
            &["weight_global_scale", "inf"],
        ),
    ];
    let mut cases = Cases::default();
    for (fixture, words) in table {
        cases.check(words.join(" "), || fixture.ensure_refused(&WAYS, SHAPE, words));
    }
    // Only the headers can list a scale of an unknown name.
    cases.check("an unknown scale", || {
        put(&block, "smooth_scale", &[256])?.ensure_refused(
            &WAYS[..2],
            SHAPE,
            &["proj.smooth_scale"],
        )
    });
    for shape in [(0, 256), (160, usize::MAX), (1 << 24, 1 << 24)] {
        cases.check(format!("{shape:?}"), || {
            block.ensure_refused(&WAYS, shape, &["model.proj", "expected"])
        });
    }
    cases.finish()
}

#[test]
fn nan_is_refused_when_quantizing_on_load() -> Result<()> {
    let fixture = Fixture::new(json!(null)).with(format!("{LAYER}.weight"), &randn(SHAPE, 0)?);
    fixture.edit("weight", first_float(f32::NAN)).for_each_way(
        ActivationPolicy::Auto,
        &Device::Cpu,
        |quant, vb| {
            crate::support::FORMATS.into_iter().try_for_each(|format: Format| {
                let quant = quant.clone().with_quantize_on_load(format);
                ensure_refused(
                    QuantLinear::load(SHAPE.1, SHAPE.0, &quant, vb.pp(LAYER)),
                    &["proj.weight", "NaN"],
                )
            })
        },
    )
}

#[test]
fn a_var_builder_without_tensors_is_refused() -> Result<()> {
    let vb = VarBuilder::zeros(DType::F32, &Device::Cpu);
    ensure_refused(
        QuantLinear::load(4, 4, &QuantConfig::default(), vb.pp(LAYER)),
        &[LAYER, "stored tensors"],
    )
}

/// Each view would take over 100 GiB as a contiguous tensor, so an allocation aborts the test.
#[test]
fn shapes_are_checked_before_views_are_copied() -> Result<()> {
    const LARGEST: usize = 1 << 24;
    let (device, policy) = (&Device::Cpu, ActivationPolicy::Auto);
    let view = |dims: &[usize]| Tensor::zeros((), DType::F32, device)?.broadcast_as(dims);
    let part = Weight::new(view(&[LARGEST, 1 << 16])?);
    let fused = QuantLinear::new_fused(&[part.clone(), part], None, policy, device);
    ensure_refused(fused, &["rows in all"])?;
    let tall = QuantLinear::new(view(&[1 << 40, 1])?, Some(&view(&[1 << 40])?), policy, device);
    ensure_refused(tall, &["expected two axes"])?;

    let router = random_router(2048, 32, Routing::top_k(1), None, device)?;
    let experts = vec![Expert::random(BF16, 32, 32, 0)?.weights(); 2048];
    let sparse = SparseMoe::new(router.clone(), &experts, Activation::Silu, policy)?;
    let dense = DenseMoe::new(router, &experts, Activation::Silu, policy)?;
    let (x, logits) = (view(&[1, 32])?, view(&[LARGEST, 2048])?);
    ensure_refused(sparse.forward_with_logits(&x, &logits), &["a row for each token"])?;
    ensure_refused(dense.forward_with_logits(&x, &logits), &["a row for each token"])
}
