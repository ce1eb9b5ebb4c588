//! ComfyUI's dialects: how a layer is described, and what must not pass for ModelOpt's.

use super::fixture::{Fixture, Names, WAYS, Way, ensure_layer_is, modelopt_config};
use crate::layers::model::{
    Input, MXFP8, Matrix, NVFP4, PER_TENSOR, STATIC, Scheme, weights_only, with_input,
};
use crate::reference::dequantize;
use crate::support::{Cases, bytes, ensure_close, ensure_refused, from_bytes};
use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::{ActivationPolicy, Format, Operand, QuantConfig, QuantLinear};
use candle_nn::VarBuilder;
use safetensors::SafeTensors;
use serde_json::{Value, json};
use std::collections::HashMap;
use tempfile::TempDir;

on_every_device!(every_format_loads_at_any_size, full_precision_is_honoured);

const LAYER: &str = "double_blocks.0.img_mlp.0";
/// At this size, swizzled scales have the shape of plain ones.
const SIZE: usize = 128;
const FORMATS: [(Scheme, &str); 3] =
    [(PER_TENSOR, "float8_e4m3fn"), (MXFP8, "mxfp8"), (NVFP4, "nvfp4")];

/// Adds `matrix` as ComfyUI stores it, with no description.
pub fn with_comfy_layer(fixture: Fixture, layer: &str, matrix: &Matrix) -> Result<Fixture> {
    let fixture = fixture.with_layer(layer, matrix, Names::ModelOpt)?;
    let weight = match &matrix.operand {
        Operand::Scaled(weight) if weight.format() != Format::Fp8Tensor => weight,
        _ => return Ok(fixture),
    };
    let (block, turn) = if weight.format() == Format::Nvfp4 { (16, 4) } else { (32, 0) };
    let (rows, width) = weight.codes().dims2()?;
    let (_, blocks) = weight.scales().dims2()?;
    let dims = [rows.next_multiple_of(block), blocks * if turn == 4 { 8 } else { 32 }];
    let mut codes = vec![0; dims[0] * dims[1]];
    for (index, code) in bytes(weight.codes())?.into_iter().enumerate() {
        codes[index / width * dims[1] + index % width] = code.rotate_left(turn);
    }
    let grid = [rows.next_multiple_of(128), blocks.next_multiple_of(4)];
    let mut scales = vec![0; grid[0] * grid[1]];
    for (index, scale) in bytes(weight.scales())?.into_iter().enumerate() {
        let (row, col) = (index / blocks, index % blocks);
        let tile = row / 128 * grid[1] / 4 + col / 4;
        scales[tile * 512 + row % 32 * 16 + row % 128 / 32 * 4 + col % 4] = scale;
    }
    Ok(fixture
        .with(format!("{layer}.weight"), &from_bytes(&codes, weight.codes().dtype(), &dims)?)
        .with(
            format!("{layer}.weight_scale"),
            &from_bytes(&scales, weight.scales().dtype(), &grid)?,
        ))
}

pub fn with_marker(fixture: Fixture, layer: &str, description: &Value) -> Result<Fixture> {
    let marker = Tensor::new(description.to_string().as_bytes(), &Device::Cpu)?;
    Ok(fixture.with(format!("{layer}.comfy_quant"), &marker))
}

/// A folder whose file has `layers` in its metadata.
pub fn write_with_metadata(fixture: &Fixture, layers: Value) -> Result<TempDir> {
    let (dir, bytes) = (fixture.write()?, fixture.safetensors()?);
    let layers = json!({"layers": layers}).to_string();
    let metadata = HashMap::from([("_quantization_metadata".into(), layers)]);
    let file = safetensors::serialize(SafeTensors::deserialize(&bytes)?.tensors(), Some(metadata))?;
    std::fs::write(dir.path().join("model.safetensors"), file)?;
    Ok(dir)
}

fn example(scheme: Scheme, (rows, cols): (usize, usize)) -> Result<(Matrix, Fixture)> {
    let matrix = Matrix::random(scheme, rows, cols, 0)?;
    Ok((matrix.clone(), with_comfy_layer(Fixture::new(json!(null)), LAYER, &matrix)?))
}

/// With `description` of the layer in the file's metadata, and in a tensor; each with the ways in
/// which that is seen.
fn described(fixture: &Fixture, description: Value) -> Result<[(TempDir, &'static [Way]); 2]> {
    let marked = with_marker(fixture.clone(), LAYER, &description)?.write()?;
    Ok([(write_with_metadata(fixture, json!({LAYER: description}))?, &WAYS[..2]), (marked, &WAYS)])
}

fn load(dir: &TempDir, way: Way, layer: &str) -> candle_core::Result<QuantLinear> {
    let (quant, vb) = way.open(dir.path(), DType::F32, &Device::Cpu)?;
    QuantLinear::load(SIZE, SIZE, &quant, vb.pp(layer))
}

fn every_format_loads_at_any_size(device: &Device) -> Result<()> {
    let mut cases = Cases::default();
    for (scheme, format) in FORMATS {
        for size in [(SIZE, SIZE), (288, 160), (3, 32), (130, 72)] {
            let (matrix, fixture) = example(weights_only(scheme), size)?;
            let values = Tensor::from_vec(dequantize(&matrix.operand)?, size, &Device::Cpu)?;
            for (dir, ways) in described(&fixture, json!({"format": format}))? {
                for &way in ways {
                    cases.check(format!("{format} {size:?}, {way:?}"), || {
                        let (quant, vb) = way.open(dir.path(), DType::F32, device)?;
                        let vb = vb.pp(LAYER);
                        let layer = QuantLinear::load(size.1, size.0, &quant, vb.clone())?;
                        ensure!(layer.format() == matrix.operand.format(), "it is widened");
                        if way == Way::OwnBackend {
                            ensure_close(&vb.get(size, "weight")?, &values, 1e-6)?;
                        }
                        let too_few = QuantLinear::load(size.1, size.0 - 1, &quant, vb.clone());
                        ensure_refused(too_few, &[LAYER, "shape"])?;
                        ensure_layer_is(&matrix, ActivationPolicy::Unquantized, &quant, vb)
                    });
                }
            }
        }
    }
    cases.finish()
}

fn full_precision_is_honoured(device: &Device) -> Result<()> {
    let mut cases = Cases::default();
    let mut check = |label: String, dir: &TempDir, ways: &[Way], matrix: &Matrix, is_full: bool| {
        let input = if is_full { Input::Unrounded } else { matrix.input };
        for policy in [ActivationPolicy::Checkpoint, ActivationPolicy::Auto] {
            for way in ways {
                cases.check(format!("{label}, {is_full}, {policy}, {way:?}"), || {
                    let (quant, vb) = way.open(dir.path(), DType::F32, device)?;
                    ensure_layer_is(
                        &Matrix::new(&matrix.operand, input)?,
                        policy,
                        &quant,
                        vb.pp(LAYER),
                    )
                });
            }
        }
    };
    let dynamic = with_input(NVFP4, Input::Dynamic(Format::Nvfp4.into()));
    let by_token = with_input(PER_TENSOR, Input::Dynamic(Format::Fp8Channel.into()));
    let fp8 = [STATIC, by_token].map(|scheme| (scheme, FORMATS[0].1));
    for (scheme, format) in [fp8[0], fp8[1], FORMATS[1], FORMATS[2], (dynamic, "nvfp4")] {
        let (matrix, fixture) = example(scheme, (SIZE, SIZE))?;
        for is_full in [false, true] {
            let description = json!({"format": format, "full_precision_matrix_mult": is_full});
            for (dir, ways) in described(&fixture, description)? {
                check(format.into(), &dir, ways, &matrix, is_full);
            }
        }
    }
    // The older files ask by the size of `scaled_fp8`, and store an input scale of 1 for none.
    let (matrix, fixture) = example(STATIC, (SIZE, SIZE))?;
    let old = fixture.renamed("weight_scale", "scale_weight").renamed("input_scale", "scale_input");
    let marked = |name: &str, size| {
        anyhow::Ok(old.clone().with(name, &from_bytes(&[0; 2][..size], DType::F8E4M3, &[size])?))
    };
    let one = Tensor::new(1f32, &Device::Cpu)?;
    for (fixture, ways, is_full) in [
        (marked("scaled_fp8", 0)?, &WAYS[..2], false),
        (marked("text_encoders.scaled_fp8", 2)?, &WAYS[..2], false),
        (marked("double_blocks.scaled_fp8", 2)?, &WAYS, true),
    ] {
        check("scaled_fp8".into(), &fixture.write()?, ways, &matrix, is_full);
    }
    let placeholder = marked("scaled_fp8", 0)?.with(format!("{LAYER}.scale_input"), &one);
    let uncalibrated = Matrix::new(&matrix.operand, by_token.2)?;
    check("scale_input of 1".into(), &placeholder.write()?, &WAYS[..2], &uncalibrated, false);
    cases.finish()
}

#[test]
fn the_metadata_is_found_under_other_prefixes() -> Result<()> {
    let (matrix, fixture) = example(NVFP4, (SIZE, SIZE))?;
    let long = "model.diffusion_model.double_blocks.0.img_mlp.0";
    for (stored, listed) in [(long, LAYER), (LAYER, long)] {
        let dir =
            write_with_metadata(&fixture.clone().renamed(LAYER, stored), json!({listed: "nvfp4"}))?;
        for way in &WAYS[..2] {
            let (quant, vb) = way.open(dir.path(), DType::F32, &Device::Cpu)?;
            ensure_layer_is(&matrix, ActivationPolicy::Unquantized, &quant, vb.pp(stored))?;
            let vb = vb.rename_f(move |name| name.replace("model.proj", stored)).pp("model.proj");
            match way {
                Way::OwnBackend => {
                    ensure_layer_is(&matrix, ActivationPolicy::Unquantized, &quant, vb)?
                }
                _ => ensure_refused(QuantLinear::load(SIZE, SIZE, &quant, vb), &["ComfyUI"])?,
            }
        }
    }
    Ok(())
}

#[test]
fn block_formats_are_refused_where_their_description_is_not_seen() -> Result<()> {
    for (scheme, format) in &FORMATS[1..] {
        let (words, fixture) = (["ComfyUI", format, LAYER], example(*scheme, (SIZE, SIZE))?.1);
        let dir = write_with_metadata(&fixture, json!({LAYER: format}))?;
        ensure_refused(load(&dir, WAYS[2], LAYER), &words)?;
        let file = std::fs::read(dir.path().join("model.safetensors"))?;
        let vb = VarBuilder::from_buffered_safetensors(file, DType::F32, &Device::Cpu)?;
        ensure_refused(
            QuantLinear::load(SIZE, SIZE, &QuantConfig::default(), vb.pp(LAYER)),
            &words,
        )?;

        let dir = write_with_metadata(&fixture, json!({"another": format}))?;
        WAYS.iter().try_for_each(|&way| ensure_refused(load(&dir, way, LAYER), &words))?;

        // Without the headers, these two would be taken for ModelOpt's.
        let declared = Fixture { config: modelopt_config("NVFP4"), ..fixture.clone() };
        for (fixture, layer) in
            [(fixture.renamed(LAYER, "model.proj"), "model.proj"), (declared, LAYER)]
        {
            let dir = write_with_metadata(&fixture, json!({layer: format}))?;
            load(&dir, Way::OwnBackend, layer)?;
            ensure_refused(load(&dir, WAYS[2], layer), &["ComfyUI", format, "Checkpoint::open"])?;
        }
    }
    Ok(())
}

#[test]
fn modelopts_lookalike_loads_once_headers_a_config_or_its_name_tell() -> Result<()> {
    let matrix = Matrix::random(weights_only(NVFP4), SIZE, SIZE, 0)?;
    let fixture = Fixture::new(json!(null)).with_layer(LAYER, &matrix, Names::ModelOpt)?;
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
fn what_is_unknown_or_does_not_fit_its_description_is_refused() -> Result<()> {
    let fixture = |scheme| anyhow::Ok(example(scheme, (SIZE, SIZE))?.1);
    let (fp8, nvfp4) = (fixture(PER_TENSOR)?, fixture(NVFP4)?);
    let format = |name: &str| json!({"format": name});
    let table = [
        (fp8.clone(), format("int8_tensorwise"), "int8_tensorwise"),
        (fp8.clone(), json!({"format": "float8_e4m3fn", "convrot": true}), "convrot"),
        (nvfp4.clone(), json!({"format": "nvfp4", "group_size": 32}), "group_size"),
        (fp8.clone(), format("nvfp4"), "U8"),
        (fp8.clone(), format("mxfp8"), "weight_scale"),
        (fp8.without("weight_scale"), format("float8_e4m3fn"), "no scale"),
        (fixture(MXFP8)?, format("float8_e4m3fn"), "mxfp8"),
        (nvfp4.without("weight_scale_2"), format("nvfp4"), "weight_scale_2"),
    ];
    let mut cases = Cases::default();
    for (fixture, description, word) in table {
        for (dir, ways) in described(&fixture, description)? {
            for &way in ways {
                cases.check(format!("{word}, {way:?}"), || {
                    ensure_refused(load(&dir, way, LAYER), &[LAYER, word])
                });
            }
        }
    }
    cases.check("two descriptions", || {
        let marked = with_marker(fixture(NVFP4)?, LAYER, &format("nvfp4"))?;
        let dir = write_with_metadata(&marked, json!({LAYER: "mxfp8"}))?;
        ensure_refused(load(&dir, WAYS[0], LAYER), &[LAYER, "two formats"])
    });
    cases.finish()
}
