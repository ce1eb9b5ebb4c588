//! Diffusion models in one file: FP8 that was simply cast, E5M2, and a whole Flux.

use super::comfy::{with_comfy_layer, with_marker, write_with_metadata};
use super::fixture::{Fixture, WAYS, Way, ensure_layer_is, fp8_static_config};
use crate::layers::model::{Input, MXFP8, Matrix, NVFP4, PER_TENSOR, weights_only};
use crate::reference::dequantize;
use crate::support::{Cases, ensure_close, ensure_refused, from_bytes, randn, values};
use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::{ActivationPolicy, Format, QuantLinear};
use candle_nn::{VarBuilder, VarMap};
use candle_transformers::models::flux::WithForward;
use candle_transformers::models::flux::model::{Config, Flux};
use float8::{F8E4M3, F8E5M2};
use safetensors::Dtype;
use serde_json::{Map, json};
use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

on_every_device!(
    files_from_comfy_kitchen_give_their_outputs,
    cast_fp8_loads_exactly,
    e5m2_takes_a_scale,
    an_unedited_flux_runs
);

const SHIPPED: &str = "tests/data/comfy/single_files";
const PREFIX: &str = "model.diffusion_model";

/// Of the shipped files, and of those in `CANDLE_FP8_SINGLE_FILES`.
fn files_from_comfy_kitchen_give_their_outputs(device: &Device) -> Result<()> {
    let more = std::env::var_os("CANDLE_FP8_SINGLE_FILES").filter(|root| !root.is_empty());
    let mut cases = Cases::default();
    for root in [PathBuf::from(SHIPPED)].into_iter().chain(more.map(PathBuf::from)) {
        let io = candle_core::safetensors::load(root.join("expected/io.safetensors"), device)?;
        for (name, expected) in io.iter().filter(|(name, _)| *name != "x") {
            let path = root.join(format!("{name}.safetensors"));
            for way in &WAYS[..2] {
                cases.check(format!("{}, {way:?}", path.display()), || {
                    let (quant, vb) = way.open(&path, DType::F32, device)?;
                    let quant = quant.with_policy(ActivationPolicy::Unquantized).strict();
                    let mut y = io["x"].clone();
                    for layer in [0, 1].map(|index| vb.pp("double_blocks.0.img_mlp").pp(index)) {
                        let outputs = layer.get_unchecked("bias")?.dim(0)?;
                        let layer = QuantLinear::load(y.dim(1)?, outputs, &quant, layer)?;
                        ensure!(layer.format().is_some() || name == "e5m2", "it is widened");
                        y = y.apply(&layer)?;
                    }
                    quant.check_all_read(&vb)?;
                    ensure_close(&y, expected, 1e-4)
                });
            }
        }
    }
    cases.finish()
}

fn decode(code: u8, dtype: Dtype) -> f32 {
    match dtype {
        Dtype::F8_E5M2 => F8E5M2::from_bits(code).to_f32(),
        _ => F8E4M3::from_bits(code).to_f32(),
    }
}

/// Adds the tensor `name` of these codes, and gives its values.
fn with_codes(
    fixture: Fixture,
    name: &str,
    (codes, dtype): (&[u8], Dtype),
    dims: &[usize],
) -> Result<(Fixture, Tensor)> {
    let numbers: Vec<_> = codes.iter().map(|&code| decode(code, dtype)).collect();
    let mut fixture = fixture.with(name, &from_bytes(codes, DType::U8, dims)?);
    fixture.tensors.entry(name.into()).and_modify(|raw| raw.dtype = dtype);
    Ok((fixture, Tensor::from_vec(numbers, dims, &Device::Cpu)?))
}

/// A weight `[8, 32]` that holds every finite code.
fn every_code(dtype: Dtype) -> Result<(Fixture, Tensor)> {
    let largest = if dtype == Dtype::F8_E5M2 { 0x7b } else { 0x7e };
    let codes: Vec<u8> =
        (0..=255).map(|code| if code & 0x7f > largest { 0 } else { code }).collect();
    with_codes(Fixture::new(json!(null)), "proj.weight", (&codes, dtype), &[8, 32])
}

fn cast_fp8_loads_exactly(device: &Device) -> Result<()> {
    let one = Tensor::new(1f32, &Device::Cpu)?;
    for dtype in [Dtype::F8_E4M3, Dtype::F8_E5M2] {
        let (fixture, weight) = every_code(dtype)?;
        // A model's own parameters may be called scales.
        let fixture = fixture.with("norm.scale", &one).with("logit_scale", &one);
        let codes = [1, 9, 50, 60, 70, 129, 180, 200];
        let (biased, bias) = with_codes(fixture.clone(), "proj.bias", (&codes, dtype), &[8])?;
        let dir = biased.write()?;
        for way in &WAYS[..2] {
            let (quant, vb) = way.open(dir.path(), DType::F32, device)?;
            let (quant, vb) = (quant.with_policy(ActivationPolicy::Unquantized), vb.pp("proj"));
            ensure!(values(&quant.get_plain((8, 32), "weight", &vb)?)? == values(&weight)?);
            let layer = QuantLinear::load(32, 8, &quant, vb)?;
            ensure!(layer.format() == (dtype == Dtype::F8_E4M3).then_some(Format::Fp8Tensor));
            let found = Tensor::eye(32, DType::F32, device)?.apply(&layer)?;
            ensure_close(&found, &weight.t()?.broadcast_add(&bias)?, 1e-6)?;
        }

        // With a scheme or any scale, this weight has lost its own.
        for fixture in [
            Fixture { config: fp8_static_config(), ..fixture.clone() },
            fixture.clone().with("scaled_fp8", &one),
            fixture.clone().with("other.weight_scale", &one),
            fixture.clone().with("proj.input_scale", &one),
            fixture.clone().with("norm.weight", &weight.to_dtype(DType::F8E4M3)?),
        ] {
            let dir = fixture.write()?;
            for way in &WAYS[..2] {
                let (quant, vb) = way.open(dir.path(), DType::F32, device)?;
                let words = ["proj.weight", "no scale"];
                ensure_refused(QuantLinear::load(32, 8, &quant, vb.pp("proj")), &words)?;
                if *way == Way::OwnBackend {
                    ensure_refused(vb.get((8, 32), "proj.weight"), &words)?;
                }
            }
        }
        let (quant, vb) = Way::StockWithoutHeaders.open(dir.path(), DType::F32, device)?;
        ensure_refused(QuantLinear::load(32, 8, &quant, vb.pp("proj")), &["proj.weight"])?;
    }
    Ok(())
}

fn e5m2_takes_a_scale(device: &Device) -> Result<()> {
    let ((fixture, codes), scale) =
        (every_code(Dtype::F8_E5M2)?, Tensor::new(3e-5f32, &Device::Cpu)?);
    let matrix = Matrix::new(codes.broadcast_mul(&scale)?, Input::Unrounded)?;
    let marked = with_marker(fixture.clone(), "proj", &json!({"format": "float8_e5m2"}))?;
    for fixture in
        [marked.with("proj.weight_scale", &scale), fixture.with("proj.scale_weight", &scale)]
    {
        let dir = fixture.write()?;
        for way in &WAYS[..2] {
            let (quant, vb) = way.open(dir.path(), DType::F32, device)?;
            ensure_layer_is(&matrix, ActivationPolicy::Unquantized, &quant, vb.pp("proj"))?;
        }
    }
    Ok(())
}

fn an_unedited_flux_runs(device: &Device) -> Result<()> {
    let config = Config {
        in_channels: 8,
        vec_in_dim: 24,
        context_in_dim: 48,
        hidden_size: 64,
        mlp_ratio: 2.5,
        num_heads: 2,
        depth: 1,
        depth_single_blocks: 1,
        axes_dim: vec![8, 12, 12],
        ..Config::dev()
    };
    let output = |vb: VarBuilder| -> Result<Tensor> {
        let input = |dims: &[usize], seed| anyhow::Ok(randn(dims, seed)?.to_device(device)?);
        Ok(Flux::new(&config, vb.pp(PREFIX))?.forward(
            &input(&[1, 6, 8], 0)?,
            &input(&[1, 6, 3], 1)?,
            &input(&[1, 4, 48], 2)?,
            &input(&[1, 4, 3], 3)?,
            &input(&[1], 4)?,
            &input(&[1, 24], 5)?,
            Some(&input(&[1], 6)?),
        )?)
    };
    let parameters = VarMap::new();
    Flux::new(&config, VarBuilder::from_varmap(&parameters, DType::F32, &Device::Cpu).pp(PREFIX))?;
    let shapes: BTreeMap<_, _> = (parameters.data().lock().unwrap().iter())
        .map(|(name, tensor)| (name.clone(), tensor.dims().to_vec()))
        .collect();
    let ensure_runs = |dir: tempfile::TempDir, plain: HashMap<String, Tensor>| {
        let file = dir.path().join("flux.safetensors");
        std::fs::rename(dir.path().join("model.safetensors"), &file)?;
        let expected = output(VarBuilder::from_tensors(plain, DType::F32, device))?;
        ensure_close(&output(Way::OwnBackend.open(&file, DType::F32, device)?.1)?, &expected, 1e-4)
    };

    // Every tensor is cast, norms and biases too.
    for dtype in [Dtype::F8_E4M3, Dtype::F8_E5M2] {
        let (mut fixture, mut plain) = (Fixture::new(json!(null)), HashMap::new());
        for (seed, (name, dims)) in (0..).zip(&shapes) {
            let encode = |value: f64| match dtype {
                Dtype::F8_E5M2 => F8E5M2::from_f64(value / 8.).to_bits(),
                _ => F8E4M3::from_f64(value / 8.).to_bits(),
            };
            let codes: Vec<u8> = values(&randn(&**dims, seed)?)?.into_iter().map(encode).collect();
            let tensor;
            (fixture, tensor) = with_codes(fixture, name, (&codes, dtype), dims)?;
            plain.insert(name.clone(), tensor);
        }
        ensure_runs(fixture.write()?, plain)?;
    }

    // The layers take turns at the formats, and at the ways to describe them.
    let (mut fixture, mut plain, mut layers) =
        (Fixture::new(json!(null)), HashMap::new(), Map::new());
    let formats = [(PER_TENSOR, "float8_e4m3fn"), (MXFP8, "mxfp8"), (NVFP4, "nvfp4")];
    let mut turns = (0..7).cycle();
    for (seed, (name, dims)) in (0..).zip(&shapes) {
        let (Some(layer), &[rows, cols]) = (name.strip_suffix(".weight"), &**dims) else {
            plain.insert(name.clone(), randn(&**dims, seed)?);
            fixture = fixture.with(name, &plain[name]);
            continue;
        };
        let turn = turns.next().unwrap_or(0);
        let (scheme, format) = formats[turn % 3];
        let matrix = Matrix::random(weights_only(scheme), rows, cols, seed)?;
        plain.insert(
            name.clone(),
            Tensor::from_vec(dequantize(&matrix.operand)?, &**dims, &Device::Cpu)?,
        );
        fixture = with_comfy_layer(fixture, layer, &matrix)?;
        match turn / 3 {
            0 => fixture = with_marker(fixture, layer, &json!({"format": format}))?,
            1 => drop(layers.insert(layer.into(), json!({"format": format}))),
            _ => {
                fixture =
                    fixture.renamed(&format!("{name}_scale"), &format!("{layer}.scale_weight"))
            }
        }
    }
    ensure_runs(write_with_metadata(&fixture, layers.into())?, plain)
}
