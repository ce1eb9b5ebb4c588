//! Each way in which a producer's config describes a layer loads as that layer, input rounding
//! included.

use super::fixture::{
    COLS, Fixture, LAYER, Names, ROWS, WAYS, fp8_block_config, fp8_static_config, groups_config,
    modelopt_config,
};
use crate::layers::model::{
    BF16, BLOCK, CHANNEL, Input, MXFP4, MXFP8, Matrix, NVFP4, PER_TENSOR, STATIC, Scheme, Stored,
    rounding, weights_only, with_input,
};
use crate::support::{Cases, randn};
use anyhow::Result;
use candle_core::{Device, Tensor};
use candle_fp8::{Format, Recipe, ScaleRounding, ScaledTensor, ops};
use serde_json::{Value, json};

fn blocks(rows: usize, cols: usize) -> Scheme {
    let groups = Recipe::new(Format::Fp8Block { rows: 1, cols });
    Scheme("blocks", Stored::Scaled(Format::Fp8Block { rows, cols }), Input::Dynamic(groups))
}

fn check_configs(names: Names, table: Vec<(Value, Scheme)>) -> Result<()> {
    let mut cases = Cases::default();
    for (config, scheme) in table {
        cases.check(format!("{config} over {}", scheme.0), || {
            let matrix = Matrix::random(scheme, ROWS, COLS, 1)?;
            Fixture::of_layer(config.clone(), &matrix, names)?
                .ensure_loads_as(&matrix, &Device::Cpu)
        });
    }
    cases.finish()
}

#[test]
fn fp8_and_its_relatives() -> Result<()> {
    let bounded = |bound| {
        with_input(CHANNEL, Input::Dynamic(Recipe::new(Format::Fp8Channel).with_amax_bound(bound)))
    };
    let table = vec![
        (fp8_block_config(), BLOCK),
        (fp8_block_config(), BF16),
        (fp8_static_config(), STATIC),
        (
            json!({"quant_method": "FP8", "activation_scheme": "Dynamic", "fmt": "E4M3", "weight_block_size": [128.0, 128.0]}),
            BLOCK,
        ),
        (
            json!({"quant_method": "fp8", "weight_block_size": [64, 32], "scale_fmt": "float"}),
            blocks(64, 32),
        ),
        (
            json!({"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}),
            rounding(BLOCK, ScaleRounding::RoundUp),
        ),
        (json!({"quant_method": "fp8", "activation_scheme": "dynamic"}), PER_TENSOR),
        (json!({"quant_method": "fp8", "activation_scheme": "dynamic"}), CHANNEL),
        (
            json!({"quant_method": "fp8", "activation_scheme": null, "weight_block_size": null}),
            BLOCK,
        ),
        (json!({"quant_method": "fp8"}), STATIC),
        (json!({"activation_scheme": "static"}), STATIC),
        (
            json!({"quant_method": "mxfp8", "weight_block_size": [1, 32], "activation_scheme": "dynamic"}),
            MXFP8,
        ),
        (json!({"quant_method": "fp8", "weight_block_size": [1, 32], "scale_fmt": "ue8m0"}), MXFP8),
        (json!({"quant_method": "fbgemm_fp8", "activation_scale_ub": 2}), bounded(2.)),
        (json!({"quant_method": "fbgemm_fp8", "activation_scale_ub": null}), bounded(1200.)),
        (json!({"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}), STATIC),
        (
            json!({"qformat_weight": "fp8_e4m3", "qscheme_act": "BLOCK", "block_size_out": 32, "block_size_in": 64}),
            blocks(32, 64),
        ),
        (json!(null), weights_only(BLOCK)),
        (json!({}), STATIC),
    ];
    check_configs(Names::DeepSeek, table)
}

#[test]
fn compressed_tensors() -> Result<()> {
    let group = |weights: Value, inputs: Value| {
        groups_config(
            json!({"any name": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}}),
        )
    };
    let float = |bits: u8, strategy: &str, more: Value| {
        let mut args = more;
        (args["type"], args["num_bits"], args["strategy"]) =
            ("float".into(), bits.into(), strategy.into());
        args
    };
    let preset = |name: &str| groups_config(json!({name: ["Linear"]}));
    let (none, dynamic) = (json!({}), json!({"dynamic": true}));
    let groups_of = |size: i64| json!({"dynamic": true, "group_size": size});
    let (nvfp4, mxfp8) =
        [NVFP4, MXFP8].map(|scheme| rounding(scheme, ScaleRounding::CompressedTensors)).into();
    let nvfp4_args = float(4, "tensor_group", json!({"group_size": 16, "dynamic": "local"}));
    let dynamic_nvfp4 =
        Input::Dynamic(Recipe::new(Format::Nvfp4).with_rounding(ScaleRounding::CompressedTensors));
    let mut underscored = preset("fp8_dynamic");
    (underscored["quant_method"], underscored["format"]) =
        ("Compressed_Tensors".into(), "naive-quantized".into());
    let mut float_scales =
        group(float(8, "group", groups_of(32)), float(8, "group", groups_of(32)));
    float_scales["format"] = "float-quantized".into();
    let table = vec![
        (float_scales, blocks(1, 32)),
        (
            group(float(8, "tensor", none.clone()), float(8, "tensor", json!({"dynamic": false}))),
            STATIC,
        ),
        (group(float(8, "tensor", none.clone()), float(8, "tensor", dynamic.clone())), PER_TENSOR),
        (group(float(8, "CHANNEL", none.clone()), float(8, "token", dynamic.clone())), CHANNEL),
        (group(float(8, "channel", none.clone()), json!(null)), weights_only(CHANNEL)),
        (
            group(float(8, "channel", none.clone()), float(8, "tensor", none.clone())),
            with_input(CHANNEL, STATIC.2),
        ),
        (group(json!({"group_size": -1}), dynamic.clone()), CHANNEL),
        (
            group(
                float(8, "block", json!({"block_structure": "64x32"})),
                float(8, "group", groups_of(32)),
            ),
            blocks(64, 32),
        ),
        (
            group(float(8, "group", json!({"group_size": 96})), float(8, "group", groups_of(96))),
            blocks(1, 96),
        ),
        (group(float(8, "group", groups_of(32)), float(8, "group", groups_of(32))), mxfp8),
        (group(nvfp4_args.clone(), nvfp4_args.clone()), nvfp4),
        (
            group(nvfp4_args.clone(), float(4, "tensor_group", groups_of(16))),
            with_input(NVFP4, dynamic_nvfp4),
        ),
        (group(float(4, "group", groups_of(32)), float(4, "group", groups_of(32))), MXFP4),
        (
            group(float(4, "group", groups_of(32)), float(8, "group", groups_of(128))),
            with_input(MXFP4, BLOCK.2),
        ),
        (preset("FP8"), STATIC),
        (preset("FP8_BLOCK"), BLOCK),
        (preset("MXFP8"), mxfp8),
        (preset("NVFP4"), nvfp4),
        (preset("NVFP4A16"), weights_only(NVFP4)),
        (preset("MXFP4A16"), weights_only(MXFP4)),
        (underscored, CHANNEL),
        (
            groups_config(
                json!({"FP8_DYNAMIC": ["re:(?!.*proj).*"], "b": {"targets": ["re:model\\.(?=p)"], "weights": float(8, "channel", none.clone())}}),
            ),
            weights_only(CHANNEL),
        ),
        (
            json!({"quant_method": "compressed-tensors", "kv_cache_scheme": float(8, "tensor", none)}),
            BF16,
        ),
        (json!(null), nvfp4),
    ];
    check_configs(Names::CompressedTensors, table)
}

#[test]
fn modelopt() -> Result<()> {
    let mixed = |ours: &str, theirs: &str| {
        let layers = json!({LAYER: {"quant_algo": ours}, "model.other": {"quant_algo": theirs, "group_size": 16}});
        json!({"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}})
    };
    let mxfp4 = rounding(MXFP4, ScaleRounding::Standard);
    let table = vec![
        (modelopt_config("FP8"), STATIC),
        (modelopt_config("FP8_PER_CHANNEL_PER_TOKEN"), CHANNEL),
        (modelopt_config("fp8_pb_wo"), weights_only(BLOCK)),
        (modelopt_config("MXFP8"), MXFP8),
        (modelopt_config("NVFP4"), NVFP4),
        (modelopt_config("W4A16_NVFP4"), weights_only(NVFP4)),
        (modelopt_config("MXFP4"), mxfp4),
        (modelopt_config("W4A16_MXFP4"), weights_only(MXFP4)),
        (modelopt_config("W4A8_MXFP4_FP8"), with_input(MXFP4, STATIC.2)),
        (
            json!({"quant_method": "modelopt_fp4", "quant_algo": "NVFP4", "kv_cache_scheme": "FP8"}),
            NVFP4,
        ),
        (mixed("FP8", "NVFP4"), STATIC),
        (mixed("NVFP4", "FP8"), NVFP4),
        (mixed("MXFP4", "W4A16_MXFP4"), mxfp4),
        (mixed("W4A16_MXFP4", "MXFP4"), weights_only(MXFP4)),
    ];
    check_configs(Names::ModelOpt, table)
}

#[test]
fn modelopts_further_names_for_block_fp8() -> Result<()> {
    let mut cases = Cases::default();
    for (algorithm, size) in [("FP8_PB", 128), ("FP8_PB", 64), ("FP8_BLOCK_SCALES", 64)] {
        let own = json!({"quant_algo": algorithm, "group_size": size});
        let mixed = json!({"quant_algo": "MIXED_PRECISION", "group_size": 16, "quantized_layers": {LAYER: own}});
        let matrix = Matrix::random(blocks(size, size), ROWS, COLS, 1)?;
        let four_axes = [ROWS.div_ceil(size), 1, COLS.div_ceil(size), 1];
        for config in [own, mixed] {
            cases.check(&config, || {
                let fixture = Fixture::of_layer(config.clone(), &matrix, Names::DeepSeek)?;
                fixture.ensure_loads_as(&matrix, &Device::Cpu)?;
                let fixture = fixture.renamed("_inv", "").reshaped("weight_scale", &four_axes);
                fixture.ensure_loads_as(&matrix, &Device::Cpu)
            });
        }
    }
    cases.finish()
}

#[test]
fn nvfp4_in_blocks_of_32() -> Result<()> {
    let codes = ops::quantize(&randn((ROWS, COLS), 0)?, Format::Nvfp4)?;
    let coarse = ops::quantize(&randn((ROWS, COLS / 2), 1)?, Format::Nvfp4)?.scales().clone();
    let fine = Tensor::stack(&[&coarse, &coarse], 2)?.flatten_from(1)?;
    let global = codes.global_scale().cloned();
    let matrix = Matrix::new(
        ScaledTensor::new(Format::Nvfp4, codes.codes().clone(), fine, global)?,
        STATIC.2,
    )?;
    let fixture = Fixture::of_layer(modelopt_config("W4A8_NVFP4_FP8"), &matrix, Names::ModelOpt)?;
    fixture.ensure_loads_as(&matrix, &Device::Cpu)?;
    let fixture = fixture.with(format!("{LAYER}.weight_scale"), &coarse);
    fixture.ensure_loads_as(&matrix, &Device::Cpu)?;
    let undeclared = Fixture { config: modelopt_config("NVFP4"), ..fixture };
    undeclared.ensure_refused(&WAYS, (ROWS, COLS), &["weight_scale", "[160, 18]"])
}

#[test]
fn a_rotation_loads_if_it_is_folded_into_the_weights() -> Result<()> {
    let matrix = Matrix::random(CHANNEL, ROWS, COLS, 1)?;
    let rotated = |second: &str| {
        let steps =
            ["weight_output", second].map(|at| json!({"targets": ["Linear"], "location": at}));
        let mut config = groups_config(json!({"FP8_DYNAMIC": ["Linear"]}));
        config["transform_config"] =
            json!({"config_groups": {"R1": {"type": "hadamard", "apply": steps}}});
        Fixture::of_layer(config, &matrix, Names::CompressedTensors)
    };
    rotated("weight_input")?.ensure_loads_as(&matrix, &Device::Cpu)?;
    ["input", "output", "k_cache", "q_attn"].into_iter().try_for_each(|location| {
        rotated(location)?.ensure_refused(&WAYS, (ROWS, COLS), &["R1", "rotations"])
    })
}

#[test]
fn quark() -> Result<()> {
    let scheme = |weight: &Value, input: &Value| json!({"weight": weight, "input_tensors": input});
    let config = |global: Value| json!({"quant_method": "quark", "global_quant_config": global});
    let fp8 = |scheme: &str, is_dynamic: bool| json!({"dtype": "fp8_e4m3", "qscheme": scheme, "is_dynamic": is_dynamic});
    let groups = |dtype: &str, size: usize, scales: &str| json!({"dtype": dtype, "qscheme": "per_group", "group_size": size, "scale_format": scales, "is_dynamic": true});
    let (per_tensor, mxfp4) = (fp8("per_tensor", false), groups("fp4", 32, "e8m0"));
    let mut mixed = config(scheme(&mxfp4, &mxfp4));
    mixed["layer_quant_config"] = json!({"*.proj": scheme(&mxfp4, &Value::Null)});
    let table = vec![
        (config(scheme(&per_tensor, &per_tensor)), STATIC),
        (config(scheme(&fp8("per_channel", false), &fp8("per_channel", true))), CHANNEL),
        (config(scheme(&fp8("per_block", false), &groups("fp8_e4m3", 128, "float32"))), BLOCK),
        (config(scheme(&mxfp4, &mxfp4)), MXFP4),
        (mixed, weights_only(MXFP4)),
    ];
    check_configs(Names::ModelOpt, table)?;

    let of_scales = json!({"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_scale_quant": true});
    let nvfp4 = json!([groups("fp4", 16, "float32"), of_scales]);
    let matrix = Matrix::random(NVFP4, ROWS, COLS, 1)?;
    let two_stages = Fixture::of_layer(config(scheme(&nvfp4, &nvfp4)), &matrix, Names::ModelOpt)?
        .renamed("input_scale", "input_scale_2");
    two_stages.ensure_loads_as(&matrix, &Device::Cpu)?;

    // The scales may stay in the quantizers' modules.
    two_stages
        .renamed("_scale_2", "_quantizer.1.scale")
        .renamed("_scale", "_quantizer.0.scale")
        .ensure_loads_as(&matrix, &Device::Cpu)?;
    let (matrix, one) = (Matrix::random(STATIC, ROWS, COLS, 1)?, Tensor::new(1f32, &Device::Cpu)?);
    let zero_point = format!("{LAYER}.weight_quantizer.zero_point");
    let in_modules =
        Fixture::of_layer(config(scheme(&per_tensor, &per_tensor)), &matrix, Names::ModelOpt)?
            .with(format!("{LAYER}.output_scale"), &one)
            .renamed("_scale", "_quantizer.scale")
            .with(&zero_point, &one.zeros_like()?);
    in_modules.ensure_loads_as(&matrix, &Device::Cpu)?;
    in_modules.with(&zero_point, &one).ensure_refused(&WAYS, (ROWS, COLS), &["asymmetric"])
}

#[test]
fn auto_round() -> Result<()> {
    let config = |bits: usize, [weights, input]: [&str; 2], sizes: Value, is_dynamic: bool| {
        json!({
            "quant_method": "auto-round", "bits": bits, "data_type": weights, "group_size": sizes[0],
            "act_bits": bits, "act_data_type": input, "act_group_size": sizes[1], "act_dynamic": is_dynamic,
        })
    };
    let mxfp4 = config(4, ["mx_fp", "mx_fp"], json!([32, 32]), true);
    let mut mixed = mxfp4.clone();
    mixed["extra_config"] = json!({LAYER: {"bits": 8, "act_bits": 16}, "lm_head": {"bits": 16}});
    let nvfp4 = config(4, ["nv_fp", "nv_fp4_with_static_gs"], json!([16, 16]), true);
    let table = vec![
        (config(8, ["fp", "fp"], json!([0, 0]), false), STATIC),
        (config(8, ["fp", "fp"], json!([-1, -1]), true), CHANNEL),
        (config(8, ["fp", "fp"], json!([[128, 128], 128]), true), BLOCK),
        (config(8, ["mx_fp", "mx_fp_rceil"], json!([32, 32]), true), MXFP8),
        (mxfp4, rounding(MXFP4, ScaleRounding::Floor)),
        (mixed, weights_only(MXFP8)),
        (nvfp4, rounding(NVFP4, ScaleRounding::CompressedTensors)),
    ];
    check_configs(Names::CompressedTensors, table)?;

    // It flattens the scales of FP8 groups, a ragged last one included.
    let matrix = Matrix::random(blocks(1, 128), ROWS, COLS, 1)?;
    let groups = config(8, ["fp", "fp"], json!([128, 128]), true);
    let (fixture, count) = (Fixture::of_layer(groups, &matrix, Names::ModelOpt)?, ROWS * 3);
    for dims in [&[count][..], &[count, 1]] {
        fixture.clone().reshaped("weight_scale", dims).ensure_loads_as(&matrix, &Device::Cpu)?;
    }
    Ok(())
}

#[test]
fn fp4_experts_in_an_fp8_config() -> Result<()> {
    let (mut deepseek, mut requantized) = (fp8_block_config(), fp8_block_config());
    deepseek["expert_dtype"] = "fp4".into();
    requantized["quantized_layers"] = json!({LAYER: {"quant_algo": "W4A16_NVFP4"}});
    let table = vec![
        (deepseek.clone(), with_input(MXFP4, BLOCK.2)),
        (deepseek, BLOCK),
        (requantized.clone(), weights_only(NVFP4)),
        (requantized, BLOCK),
    ];
    check_configs(Names::ModelOpt, table)
}
