//! ComfyUI's NVFP4 and MXFP8 look like ModelOpt's, and are refused by name. Its FP8 loads.

use super::fixture::{Fixture, Names, WAYS, ensure_layer_is, modelopt_config};
use crate::layers::model::{MXFP8, Matrix, NVFP4, PER_TENSOR, Scheme, weights_only};
use crate::support::ensure_refused;
use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_fp8::{ActivationPolicy, QuantConfig, QuantLinear};
use candle_nn::VarBuilder;
use safetensors::SafeTensors;
use serde_json::{Value, json};
use std::collections::HashMap;
use tempfile::TempDir;

const LAYER: &str = "double_blocks.0.img_mlp.0";
/// At this size, swizzled scales have the shape of plain ones.
const SIZE: usize = 128;

fn example(scheme: Scheme) -> Result<(Matrix, Fixture)> {
    let matrix = Matrix::random(weights_only(scheme), SIZE, SIZE, 0)?;
    Ok((matrix.clone(), Fixture::new(json!(null)).with_layer(LAYER, &matrix, Names::ModelOpt)?))
}

/// Two folders: with `description` of the layer in the file's metadata, and in a tensor.
fn described(fixture: &Fixture, description: Value) -> Result<[TempDir; 2]> {
    let (header, bytes) = (fixture.write()?, fixture.safetensors()?);
    let layers = json!({"layers": {LAYER: description}}).to_string();
    let metadata = HashMap::from([("_quantization_metadata".into(), layers)]);
    let file = safetensors::serialize(SafeTensors::deserialize(&bytes)?.tensors(), Some(metadata))?;
    std::fs::write(header.path().join("model.safetensors"), file)?;
    let marker = Tensor::new(description.to_string().as_bytes(), &Device::Cpu)?;
    Ok([header, fixture.clone().with(format!("{LAYER}.comfy_quant"), &marker).write()?])
}

fn load((quant, vb): (QuantConfig, VarBuilder)) -> candle_core::Result<QuantLinear> {
    QuantLinear::load(SIZE, SIZE, &quant, vb.pp(LAYER))
}

#[test]
fn block_formats_are_refused_however_the_file_is_opened() -> Result<()> {
    for (scheme, format) in [(NVFP4, "nvfp4"), (MXFP8, "mxfp8")] {
        let words = ["ComfyUI", format, LAYER];
        for dir in described(&example(scheme)?.1, json!({"format": format}))? {
            let open = |way: usize| WAYS[way].open(dir.path(), DType::F32, &Device::Cpu);
            (0..WAYS.len()).try_for_each(|way| ensure_refused(open(way).and_then(load), &words))?;
            let values = open(0).and_then(|(_, vb)| vb.pp(LAYER).get((SIZE, SIZE), "weight"));
            ensure_refused(values, &words)?;

            let file = std::fs::read(dir.path().join("model.safetensors"))?;
            let vb = VarBuilder::from_buffered_safetensors(file, DType::F32, &Device::Cpu)?;
            ensure_refused(load((QuantConfig::default(), vb)), &words)?;
        }
    }
    Ok(())
}

#[test]
fn modelopts_lookalike_loads_once_headers_a_config_or_its_name_tell() -> Result<()> {
    let (matrix, fixture) = example(NVFP4)?;
    let declared = Fixture { config: modelopt_config("W4A16_NVFP4"), ..fixture.clone() };
    let renamed = fixture.clone().renamed(LAYER, "model.proj");
    for (fixture, layer, ways) in
        [(fixture, LAYER, &WAYS[..2]), (declared, LAYER, &WAYS), (renamed, "model.proj", &WAYS)]
    {
        let dir = fixture.write()?;
        for way in ways {
            let (quant, vb) = way.open(dir.path(), DType::F32, &Device::Cpu)?;
            ensure_layer_is(&matrix, ActivationPolicy::Unquantized, &quant, vb.pp(layer))?;
        }
    }
    Ok(())
}

#[test]
fn fp8_loads_unless_it_has_unknown_settings() -> Result<()> {
    let (matrix, fixture) = example(PER_TENSOR)?;
    for way in WAYS {
        let open = |dir: &TempDir| way.open(dir.path(), DType::F32, &Device::Cpu);
        for dir in described(&fixture, json!({"format": "float8_e4m3fn"}))? {
            let (quant, vb) = open(&dir)?;
            ensure_layer_is(&matrix, ActivationPolicy::Unquantized, &quant, vb.pp(LAYER))?;
        }
        for dir in described(&fixture, json!({"format": "float8_e4m3fn", "rotated": true}))? {
            ensure_refused(open(&dir).and_then(load), &["ComfyUI", "rotated"])?;
        }
    }
    Ok(())
}
