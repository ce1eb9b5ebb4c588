//! A single file, which is written for ComfyUI.

use super::architectures::noise;
use super::{common, quantize};
use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device};
use candle_fp8::{ActivationPolicy, Format, QuantLinear, Recipe, ops};
use safetensors::SafeTensors;
use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

const BLOCK: &str = "model.diffusion_model.double_blocks.0";
/// The second needs padding on both axes.
const LAYERS: [(&str, usize, usize); 2] = [("img_attn.qkv", 384, 128), ("img_mlp.0", 130, 72)];
const PLAIN: [&str; 3] = [
    "model.diffusion_model.img_in.weight",
    "model.diffusion_model.pos_embed.weight",
    "vae.decoder.mid_block.attentions.0.to_q.weight",
];

fn write_source(dir: &Path) -> Result<PathBuf> {
    let mut tensors = HashMap::new();
    for (name, rows, cols) in LAYERS {
        tensors.insert(format!("{BLOCK}.{name}.weight"), noise(&[rows, cols], 0.1)?);
        tensors.insert(format!("{BLOCK}.{name}.bias"), noise(&[rows], 0.1)?);
    }
    for name in PLAIN {
        tensors.insert(name.into(), noise(&[32, 32], 1.)?);
    }
    let (path, notes) = (dir.join("dit.safetensors"), [("config".into(), "kept".into())]);
    safetensors::serialize_to_file(&tensors, Some(notes.into()), &path)?;
    Ok(path)
}

#[test]
fn a_file_holds_the_weights_of_quantizing_on_load() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let source = write_source(scratch.path())?;
    let original = common::open(&source)?.var_builder(DType::F32, &Device::Cpu);
    for (format, out, file) in [
        (Format::Fp8Tensor, "fp8.safetensors", "fp8.safetensors"),
        (Format::Mxfp8, "folder", "folder/dit.safetensors"),
        (Format::Nvfp4, "new/fp4.safetensors", "new/fp4.safetensors"),
    ] {
        quantize(&source, &scratch.path().join(out), &format!("--format {format}"))?;
        let file = scratch.path().join(file);
        let (_, header) = SafeTensors::read_metadata(&fs::read(&file)?)?;
        let notes = header.metadata().as_ref().context("no metadata")?;
        ensure!(notes["config"] == "kept" && notes["_quantization_metadata"].contains(BLOCK));
        ensure!(
            PLAIN.iter().all(|name| header.info(name).is_some_and(|t| t.dtype.bitsize() == 32))
        );

        let written = common::open(&file)?;
        let vb = written.var_builder(DType::F32, &Device::Cpu).pp(BLOCK);
        let quant = written.quant_config().with_policy(ActivationPolicy::Unquantized);
        for (name, rows, cols) in LAYERS {
            ensure!(QuantLinear::load(cols, rows, &quant, vb.pp(name))?.format() == Some(format));
            let plain = original.pp(BLOCK).pp(name).get((rows, cols), "weight")?;
            let expected = ops::quantize(&plain, Recipe::for_weights(format))?;
            let found = vb.pp(name).get((rows, cols), "weight")?.to_vec2::<f32>()?;
            ensure!(found == ops::dequantize(&expected, DType::F32)?.to_vec2::<f32>()?, "{name}");
        }
    }
    ensure!(scratch.path().read_dir()?.count() == 4, "something is left behind");
    Ok(())
}

#[test]
fn a_file_is_not_overwritten_or_written_in_a_format_that_comfyui_lacks() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let (source, fresh) = (write_source(scratch.path())?, scratch.path().join("out.safetensors"));
    let quantized = Path::new("tests/data/comfy/single_files/nvfp4-marker.safetensors");
    for (model, out, format, word) in [
        (&*source, &source, "mxfp8", "overwritten"),
        (&source, &fresh, "fp8-block", "expected fp8-tensor"),
        (quantized, &fresh, "mxfp8", "already"),
    ] {
        let error = quantize(model, out, &format!("--format {format}")).err().context(word)?;
        ensure!(error.to_string().contains(word), "`{error}` lacks `{word}`");
        ensure!(scratch.path().read_dir()?.count() == 1);
    }
    Ok(())
}
