mod architectures;
mod folders;
mod layers;
mod single_files;

use super::{Args, common, run};
use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::models::{Decoder, DecoderConfig};
use candle_fp8::{ActivationPolicy, Recipe};
use clap::Parser;
use serde_json::json;
use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

const QWEN3: &str = "tests/data/qwen3-bf16";

/// Returns the warnings.
fn quantize(model: impl AsRef<Path>, out: &Path, options: &str) -> Result<String> {
    let paths = [Path::new("--model"), model.as_ref(), Path::new("--out"), out];
    let words = ["quantize"].into_iter().chain(options.split(' ')).map(Path::new);
    let mut warnings = String::new();
    run(&Args::try_parse_from(words.chain(paths))?, &mut Vec::new(), |warning| {
        warnings += &warning
    })?;
    Ok(warnings)
}

fn logits(dir: &Path, on_load: Option<Recipe>) -> Result<Tensor> {
    let checkpoint = common::open(dir)?;
    let quant = checkpoint.quant_config().with_policy(ActivationPolicy::Unquantized);
    let vb = checkpoint.var_builder(DType::F32, &Device::Cpu);
    let model =
        Decoder::load(&DecoderConfig::from_dir(dir)?, &quant.with_recipe_on_load(on_load), vb)?;
    Ok(model.sequence()?.forward(&(3..27).collect::<Vec<_>>())?)
}

fn tensors(dir: impl AsRef<Path>) -> Result<HashMap<String, Tensor>> {
    Ok(candle_core::safetensors::load(dir.as_ref().join("model.safetensors"), &Device::Cpu)?)
}

fn write_folder(dir: &Path, config: &[u8], tensors: &HashMap<String, Tensor>) -> Result<PathBuf> {
    fs::create_dir(dir)?;
    fs::write(dir.join("config.json"), config)?;
    candle_core::safetensors::save(tensors, dir.join("model.safetensors"))?;
    Ok(dir.into())
}

/// Qwen3's attention with Granite's stacked experts of `width`.
fn granite(dir: &Path, width: usize) -> Result<PathBuf> {
    let mut all = tensors(QWEN3)?;
    all.retain(|name, _| {
        !["layers.1.", ".mlp.", "q_norm", "k_norm"].iter().any(|part| name.contains(part))
    });
    let embedding = all.get("model.embed_tokens.weight").context("no embedding")?;
    let pool = (embedding.flatten_all()? * 0.2)?.repeat(20)?;
    for (name, dims) in [
        ("router.layer", vec![4, 64]),
        ("input_linear", vec![4, 2 * width, 64]),
        ("output_linear", vec![4, 64, width]),
    ] {
        // Each row has a size of its own, so that no two blocks have one scale.
        let count: usize = dims.iter().product();
        let ramp =
            (Tensor::arange(0, count as u32, &Device::Cpu)?.to_dtype(DType::F32)? / count as f64)?;
        let values = (pool.narrow(0, 0, count)? * (ramp + 0.5)?.to_dtype(DType::BF16)?)?;
        all.insert(format!("model.layers.0.block_sparse_moe.{name}.weight"), values.reshape(dims)?);
    }
    let config = json!({
        "model_type": "granitemoe", "vocab_size": 128, "hidden_size": 64, "num_hidden_layers": 1,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "attention_bias": true,
        "intermediate_size": width, "num_local_experts": 4, "tie_word_embeddings": true,
    });
    write_folder(dir, config.to_string().as_bytes(), &all)
}

#[test]
fn what_is_written_gives_the_logits_of_quantizing_on_load() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let shipped = [QWEN3, "tests/data/mixtral-sliding-bf16", "tests/data/deepseek_v2-bf16"];
    let mut sources = shipped.map(PathBuf::from).to_vec();
    for width in [64, 128] {
        sources.push(granite(&scratch.path().join(format!("granite-{width}")), width)?);
    }
    for (index, source) in sources.iter().enumerate() {
        let formats = ["fp8-tensor", "fp8-block", "fp8-channel", "mxfp8", "nvfp4", "mxfp4"];
        for format in formats.into_iter().chain(["nvfp4 --no-scale-search"]) {
            let out = scratch.path().join(format!("{index}-{format}"));
            quantize(source, &out, &format!("--format {format}"))?;
            let recipe = match format.split_once(' ') {
                Some((format, _)) => Recipe::new(format.parse()?),
                None => Recipe::for_weights(format.parse()?),
            };
            let expected = logits(source, Some(recipe))?;
            let distance = (logits(&out, None)? - &expected)?.norm()?.to_scalar::<f32>()?;
            let error = distance / expected.norm()?.to_scalar::<f32>()?;
            ensure!(error < 1e-5, "{} in {format} is off by {error}", source.display());
        }
    }
    Ok(())
}

#[test]
fn skipped_layers_and_the_tokenizer_come_through_as_they_are() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let (source, out) = (granite(&scratch.path().join("in"), 64)?, scratch.path().join("out"));
    fs::write(source.join("tokenizer.json"), "{}")?;
    quantize(&source, &out, r"--format mxfp8 --skip [qk]_proj --skip experts\.3\.")?;
    ensure!(fs::read(out.join("tokenizer.json"))? == b"{}");
    for (name, tensor) in tensors(&out)?.iter().filter(|(name, _)| name.ends_with(".weight")) {
        let is_skipped = ["q_proj", "k_proj", "experts.3."].iter().any(|part| name.contains(part));
        let expected =
            if name.contains("_proj") && !is_skipped { DType::F8E4M3 } else { DType::BF16 };
        ensure!(tensor.dtype() == expected, "{name} is {:?}", tensor.dtype());
    }
    logits(&out, None).map(drop)
}

#[test]
fn a_refused_or_failed_run_leaves_nothing_behind() -> Result<()> {
    let (scratch, sources) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let mut broken = tensors(QWEN3)?;
    let weight = broken.get_mut("model.layers.1.self_attn.v_proj.weight").context("no v_proj")?;
    *weight = (&*weight * f64::INFINITY)?;
    let config = fs::read(Path::new(QWEN3).join("config.json"))?;
    let broken = write_folder(&sources.path().join("broken"), &config, &broken)?;

    let kept = scratch.path().join("kept");
    fs::write(&kept, "mine")?;
    let fresh = scratch.path().join("fresh");
    for (model, out, options, word) in [
        (Path::new(QWEN3), scratch.path(), "--format nvfp4", "overwritten"),
        (Path::new(QWEN3), &kept, "--format nvfp4", "overwritten"),
        (Path::new(QWEN3), &fresh, "--format nvfp4 --skip typo", "matches no layer"),
        (Path::new("tests/data/mixtral-fp8-static"), &fresh, "--format nvfp4", "already"),
        (&broken, &fresh, "--format nvfp4", "layers.1.self_attn.v_proj"),
    ] {
        let error = quantize(model, out, options).err().with_context(|| format!("no `{word}`"))?;
        ensure!(error.to_string().contains(word), "`{error}` lacks `{word}`");
        ensure!(scratch.path().read_dir()?.count() == 1 && fs::read(&kept)? == b"mine");
    }
    Ok(())
}

#[test]
fn a_tensor_that_is_only_copied_must_hold_numbers_too() -> Result<()> {
    let source = Path::new("tests/data/glm4_moe-bf16");
    let config = fs::read(source.join("config.json"))?;
    for (name, value, is_refused) in [
        ("model.layers.1.mlp.gate.weight", f32::NAN, true),
        ("model.layers.1.mlp.gate.e_score_correction_bias", f32::NAN, true),
        ("model.layers.1.mlp.gate.e_score_correction_bias", f32::NEG_INFINITY, false),
        ("model.norm.weight", f32::INFINITY, true),
        ("model.embed_tokens.weight", f32::NEG_INFINITY, true),
    ] {
        let (scratch, mut all) = (tempfile::tempdir()?, tensors(source)?);
        let tensor = all.get_mut(name).with_context(|| format!("no {name}"))?;
        let mut values = tensor.flatten_all()?.to_dtype(DType::F32)?.to_vec1::<f32>()?;
        *values.last_mut().context("no values")? = value;
        *tensor =
            Tensor::from_vec(values, tensor.shape(), &Device::Cpu)?.to_dtype(tensor.dtype())?;
        let damaged = write_folder(&scratch.path().join("in"), &config, &all)?;
        match quantize(damaged, &scratch.path().join("out"), "--format mxfp8") {
            Ok(_) => ensure!(!is_refused, "{value} in {name} is written"),
            Err(error) => ensure!(is_refused && error.to_string().contains(name), error),
        }
    }
    Ok(())
}

/// transformers drops the scales of a stack, and vLLM refuses it.
#[test]
fn granites_experts_are_written_one_by_one_in_fp8_blocks_too() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let (source, out) = (granite(&scratch.path().join("in"), 128)?, scratch.path().join("out"));
    quantize(source, &out, "--format fp8-block")?;
    let written = tensors(out)?;
    ensure!(written.values().all(|tensor| tensor.rank() < 3), "a stack is written");
    let up = "model.layers.0.block_sparse_moe.experts.3.up_proj.weight";
    ensure!(written[up].dtype() == DType::F8E4M3 && written[up].dims() == [128, 64]);
    Ok(())
}

/// transformers knows Granite's experts only as stacks.
#[test]
fn a_stack_that_is_skipped_whole_stays_a_stack() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let (source, out) = (granite(&scratch.path().join("in"), 64)?, scratch.path().join("out"));
    ensure!(quantize(&source, &out, "--format fp8-channel --skip experts")?.is_empty());
    let (before, after) = (tensors(source)?, tensors(&out)?);
    ensure!(!after.keys().any(|name| name.contains("experts")), "the experts are taken apart");
    let config = fs::read_to_string(out.join("config.json"))?;
    ensure!(config.contains("block_sparse_moe.experts\""), "readers are not told to leave them");
    for stack in ["input_linear", "output_linear"] {
        let name = format!("model.layers.0.block_sparse_moe.{stack}.weight");
        ensure!(after[&name].to_vec3::<half::bf16>()? == before[&name].to_vec3::<half::bf16>()?);
    }
    logits(&out, None).map(drop)
}
