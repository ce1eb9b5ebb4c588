//! What a path may be: a file, an index, a folder with no config, or diffusers' folder.

use super::fixture::{Fixture, LAYER, Names, WAYS, ensure_layer_is, modelopt_config};
use crate::layers::model::{Input, Matrix, NVFP4};
use crate::support::ensure_refused;
use anyhow::{Context, Result};
use candle_core::{DType, Device};
use candle_fp8::ActivationPolicy;
use serde_json::{Map, json};
use std::fs;
use std::path::Path;

const STEM: &str = "diffusion_pytorch_model";

fn ensure_opens_as(path: &Path, matrix: &Matrix) -> Result<()> {
    WAYS[..2].iter().try_for_each(|way| {
        let (quant, vb) = way.open(path, DType::F32, &Device::Cpu)?;
        ensure_layer_is(matrix, ActivationPolicy::Checkpoint, &quant, vb.pp(LAYER))
            .with_context(|| format!("{}, {way:?}", path.display()))
    })
}

#[test]
fn a_file_takes_the_config_beside_it_only_under_a_usual_name() -> Result<()> {
    // Under this config alone, the stored input scale is not used.
    let calibrated = Matrix::random(NVFP4, 48, 64, 0)?;
    let unrounded = Matrix::new(&calibrated.operand, Input::Unrounded)?;
    let fixture = Fixture::of_layer(modelopt_config("W4A16_NVFP4"), &calibrated, Names::ModelOpt)?;
    let dir = fixture.write()?;
    for (name, matrix) in [
        ("model.safetensors", &unrounded),
        ("diffusion_pytorch_model.fp16.safetensors", &unrounded),
        ("flux1-dev.sft", &calibrated),
    ] {
        fs::write(dir.path().join(name), fixture.safetensors()?)?;
        ensure_opens_as(&dir.path().join(name), matrix)?;
    }
    fs::remove_file(dir.path().join("config.json"))?;
    ensure_opens_as(dir.path(), &calibrated)?;

    let open = |name: &str| WAYS[0].open(&dir.path().join(name), DType::F32, &Device::Cpu);
    ensure_refused(open("absent.safetensors"), &["absent.safetensors"])?;
    fs::write(dir.path().join("adapter_model.safetensors"), fixture.safetensors()?)?;
    ensure_refused(open("adapter_model.safetensors"), &["PEFT"])?;
    ensure_refused(open("model.safetensors"), &["PEFT"])
}

#[test]
fn diffusers_weights_are_told_from_their_variants() -> Result<()> {
    let (main, variant) = (Matrix::random(NVFP4, 48, 64, 0)?, Matrix::random(NVFP4, 48, 64, 1)?);
    let fixture = |matrix| Fixture::of_layer(json!(null), matrix, Names::ModelOpt);
    let dir = tempfile::tempdir()?;
    let path = |end: &str| dir.path().join(format!("{STEM}{end}"));
    fs::write(path(".safetensors"), fixture(&main)?.safetensors()?)?;
    fs::write(path(".fp16.safetensors"), fixture(&variant)?.safetensors()?)?;
    ensure_opens_as(dir.path(), &main)?;
    ensure_opens_as(&path(".fp16.safetensors"), &variant)?;

    let mut map = Map::new();
    for (number, tensor) in (1..).zip(fixture(&main)?.tensors) {
        let end = format!("-0000{number}-of-00004.safetensors");
        map.insert(tensor.0.clone(), format!("{STEM}{end}").into());
        fs::write(
            path(&end),
            Fixture { config: json!(null), tensors: [tensor].into() }.safetensors()?,
        )?;
    }
    fs::write(path(".safetensors.index.json"), json!({"weight_map": map}).to_string())?;
    let open = |path: &Path| WAYS[0].open(path, DType::F32, &Device::Cpu);
    ensure_refused(open(dir.path()), &["both", "diffusion_pytorch_model.safetensors.index.json"])?;
    fs::remove_file(path(".safetensors"))?;
    ensure_opens_as(dir.path(), &main)?;
    ensure_opens_as(&path(".safetensors.index.json"), &main)?;
    ensure_refused(open(&path("-00001-of-00004.safetensors")), &["series", "folder"])
}
