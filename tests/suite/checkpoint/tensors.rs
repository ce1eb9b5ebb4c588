//! A layer's scales and bias load under each name, shape and dtype that producers give them.

use super::fixture::{
    COLS, Fixture, LAYER, Names, ROWS, WAYS, fp8_block_config, fp8_static_config, groups_config,
    modelopt_config,
};
use crate::layers::model::{BLOCK, Expert, MXFP8, Matrix, NVFP4, STATIC, Scheme, weights_only};
use crate::support::{Cases, ensure_close, ensure_refused, randn};
use anyhow::{Result, bail, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::{ActivationPolicy, Fp8Linear, GatedMlp, Operand, Shard, Weight};
use candle_nn::Activation;
use safetensors::Dtype;
use serde_json::{Value, json};

#[test]
fn names_and_shapes_of_scales() -> Result<()> {
    type Edit = fn(Fixture) -> Fixture;
    let table: [(&str, Value, Scheme, Edit); 10] = [
        ("Mistral", fp8_static_config(), STATIC, |f| {
            f.renamed("weight_scale", "weight_scale_inv").renamed("input_scale", "activation_scale")
        }),
        ("Mistral's own", fp8_static_config(), STATIC, |f| {
            f.renamed("weight_scale", "qscale_weight").renamed("input_scale", "qscale_act")
        }),
        ("early AutoFP8", fp8_static_config(), STATIC, |f| {
            f.renamed("input_scale", "act_scale").reshaped("act_scale", &[1])
        }),
        ("DeepSeek-V4", fp8_block_config(), BLOCK, |f| f.renamed("weight_scale", "scale")),
        ("four axes", modelopt_config("FP8_PB_WO"), weights_only(BLOCK), |f| {
            f.reshaped("weight_scale", &[2, 1, 3, 1])
        }),
        ("converted", groups_config(json!({"FP8_BLOCK": ["Linear"]})), BLOCK, |f| {
            f.renamed("weight_scale", "weight_scale_inv")
        }),
        ("E8M0", modelopt_config("MXFP8"), MXFP8, |f| {
            f.edit("weight_scale", |raw| raw.dtype = Dtype::F8_E8M0)
        }),
        ("global scales of one axis", modelopt_config("NVFP4"), NVFP4, |f| {
            f.reshaped("scale_2", &[1]).reshaped("input_scale", &[1, 1])
        }),
        ("tensors that nobody reads", fp8_static_config(), STATIC, |mut f| {
            let scale = f.tensors["model.proj.input_scale"].clone();
            let names = [
                "model.proj.k_scale",
                "model.proj.output_scale",
                "model.layers.61.weight_scale",
                "vision.weight",
            ];
            f.tensors.extend(names.map(|name| (name.into(), scale.clone())));
            f.edit("vision.weight", |raw| (raw.dtype, raw.dims) = (Dtype::I8, vec![4]))
        }),
        ("zero points of zero", fp8_static_config(), STATIC, |mut f| {
            f.tensors.insert(
                "model.proj.weight_zero_point".into(),
                f.tensors["model.proj.input_scale"].clone(),
            );
            f.edit("zero_point", |raw| (raw.dtype, raw.bytes) = (Dtype::F8_E4M3, vec![0]))
        }),
    ];
    let mut cases = Cases::default();
    for (label, config, scheme, edit) in table {
        cases.check(label, || {
            let matrix = Matrix::random(scheme, ROWS, COLS, 1)?;
            edit(Fixture::of_layer(config, &matrix, Names::ModelOpt)?)
                .ensure_loads_as(&matrix, &Device::Cpu)
        });
    }
    cases.finish()
}

#[test]
fn scales_that_look_like_reciprocals_are_refused_unless_they_are_meant() -> Result<()> {
    for (config, scheme) in [(fp8_block_config(), BLOCK), (fp8_static_config(), STATIC)] {
        let matrix = Matrix::random(scheme, ROWS, COLS, 1)?;
        let fixture = Fixture::of_layer(config, &matrix, Names::DeepSeek)?;
        let name = format!("{LAYER}.weight_scale_inv");
        let reciprocals = fixture.tensor(&name)?.recip()?;
        let fixture = fixture.with(&name, &reciprocals);
        fixture.ensure_refused(
            &WAYS,
            (ROWS, COLS),
            &[&name, "reciprocals", "with_large_scales"],
        )?;
        fixture.for_each_way(ActivationPolicy::Auto, &Device::Cpu, |quant, vb| {
            let quant = quant.clone().with_large_scales(true);
            let weight = Weight::load(COLS, ROWS, &quant, vb.pp(LAYER))?;
            let Operand::Scaled(values) = weight.values() else { bail!("it is not quantized") };
            ensure_close(values.scales(), &reciprocals, 1e-9)
        })?;
    }
    Ok(())
}

#[test]
fn a_stored_bias_is_loaded_at_full_precision() -> Result<()> {
    let bias = randn(ROWS, 3)?;
    let fixture = Fixture::of_layer(
        fp8_block_config(),
        &Matrix::random(BLOCK, ROWS, COLS, 1)?,
        Names::DeepSeek,
    )?;
    let fixture =
        fixture.with_layer("model.plain", &Matrix::random(BLOCK, 8, COLS, 2)?, Names::DeepSeek)?;
    fixture.with(format!("{LAYER}.bias"), &bias).for_each_way(
        ActivationPolicy::Auto,
        &Device::Cpu,
        |quant, vb| {
            let fused = Fp8Linear::load_fused(
                COLS,
                &[("plain", 8), ("proj", ROWS)],
                quant,
                vb.pp("model"),
            )?;
            ensure!(
                fused.has_bias()
                    && !Fp8Linear::load(COLS, 8, quant, vb.pp("model.plain"))?.has_bias()
            );
            let y = Tensor::zeros(COLS, DType::F32, &Device::Cpu)?.apply(&fused)?;
            ensure_close(&y, &bias.pad_with_zeros(0, 8, 0)?, 1e-7)
        },
    )
}

#[test]
fn an_mlp_loads_under_the_names_that_it_is_given() -> Result<()> {
    let (device, policy, gelu) = (&Device::Cpu, ActivationPolicy::Unquantized, Activation::NewGelu);
    let (weights, x) = (Expert::random(MXFP8, 32, 64, 0)?, randn((3, 32), 0)?);
    let expected = x.apply(&GatedMlp::new(&weights.weights(), gelu, policy, device)?)?;
    let fixture = Fixture::new(json!(null))
        .with_mlp("ff", &weights, Names::ModelOpt)?
        .with("ff.norm.weight", &randn(32, 1)?)
        .renamed("gate_proj", "wi_0")
        .renamed("up_proj", "wi_1")
        .renamed("down_proj", "wo");
    let load = |fixture: &Fixture, shard| -> Result<_> {
        let dir = fixture.write()?;
        let (quant, vb) = WAYS[0].open(dir.path(), DType::F32, device)?;
        let (names, quant) = (["wi_0", "wi_1", "wo"], quant.with_policy(policy));
        Ok(GatedMlp::load_named(32, 64, gelu, names, shard, &quant, vb.pp("ff")))
    };
    let share = |rank| anyhow::Ok(x.apply(&load(&fixture, Shard::new(rank, 2)?)??)?);
    ensure_close(&(share(0)? + share(1)?)?, &expected, 1e-5)?;
    let unused = fixture.clone().with("ff.wo.offset", &x);
    ensure_refused(load(&unused, Shard::WHOLE)?, &["ff.wo.offset"])
}
