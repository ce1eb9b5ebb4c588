//! Which layers are quantized, with which scales, and what other readers will say to it.

use super::{granite, quantize, tensors, write_folder};
use crate::common;
use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, IndexOp, Tensor};
use candle_fp8::{ActivationPolicy, Checkpoint, Format, MoeConfig, SparseMoe};
use serde_json::{Value, json};
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use tempfile::TempDir;

const BLOCK: &str = "model.layers.0.mlp";

/// A folder of tensors under [`BLOCK`], and its quantized copy.
struct Run {
    source: HashMap<String, Tensor>,
    out: PathBuf,
    warnings: String,
    _scratch: TempDir,
}

impl Run {
    /// Each tensor is larger than the one before it.
    fn new(config: Value, shapes: &[(&str, &[usize])], options: &str) -> Result<Self> {
        let mut source = HashMap::new();
        for (index, &(name, dims)) in shapes.iter().enumerate() {
            let angles = Tensor::arange(0f32, dims.iter().product::<usize>() as f32, &Device::Cpu)?;
            let values = (angles.sqr()?.sin()? * (1 + index) as f64)?.reshape(dims)?;
            source.insert(format!("{BLOCK}.{name}"), values.to_dtype(DType::BF16)?);
        }
        let scratch = tempfile::tempdir()?;
        let dir = write_folder(&scratch.path().join("in"), config.to_string().as_bytes(), &source)?;
        let out = scratch.path().join("out");
        Ok(Self { source, warnings: quantize(dir, &out, options)?, out, _scratch: scratch })
    }

    fn stored(&self, name: &str) -> Result<Tensor> {
        tensors(&self.out)?.remove(&format!("{BLOCK}.{name}")).with_context(|| format!("no {name}"))
    }

    fn ensure_holds(&self, name: &str, expected: &Tensor) -> Result<()> {
        let vb = common::open(&self.out)?.var_builder(DType::F32, &Device::Cpu);
        let (found, expected) =
            (vb.pp(BLOCK).get(expected.shape(), name)?, expected.to_dtype(DType::F32)?);
        let error = ((found - &expected)?.norm()? / expected.norm()?)?.to_scalar::<f32>()?;
        ensure!(error < 0.04, "{name} is off by {error}");
        Ok(())
    }
}

#[test]
fn what_servers_merge_has_one_global_scale() -> Result<()> {
    let groups = [
        &["q_proj", "k_proj", "v_proj"][..],
        &["q_a_proj", "kv_a_proj_with_mqa"],
        &["shared.gate_proj", "shared.up_proj"],
        &["experts.0.w1", "experts.0.w3"],
        &["experts.1.w1", "experts.1.w3"],
        &["o_proj"],
    ];
    let names: Vec<_> = groups.concat().iter().map(|layer| format!("{layer}.weight")).collect();
    let shapes: Vec<_> = names.iter().map(|name| (&**name, &[32, 32][..])).collect();
    let (run, mut count) = (Run::new(json!({}), &shapes, "--format nvfp4")?, 0);
    for group in groups {
        count += group.len();
        for layer in group {
            let amax = 6. * 448.
                / run.stored(&format!("{layer}.weight_global_scale"))?.to_vec1::<f32>()?[0];
            ensure!((amax - count as f32).abs() < 0.01, "{layer} is scaled for {amax}");
        }
    }
    Ok(())
}

#[test]
fn routers_small_gates_and_towers_stay_plain() -> Result<()> {
    let plain: [(&str, &[usize]); 9] = [
        ("router.proj.weight", &[32, 64]),
        ("router.gate.weight", &[32, 64]),
        ("gate.wg.weight", &[32, 64]),
        ("shared_expert_gate.weight", &[1, 64]),
        ("g_proj.weight", &[4, 64]),
        ("one_output_for_each_expert.weight", &[12, 64]),
        ("vision_tower.layers.0.q_proj.weight", &[64, 64]),
        ("sound_encoder.encoder.layers.0.q_proj.weight", &[64, 64]),
        ("eh_proj.weight", &[64, 128]),
    ];
    let quantized: [(&str, &[usize]); 4] = [
        ("experts.11.gate_proj.weight", &[12, 64]),
        ("k_proj.weight", &[4, 64]),
        ("fc1_latent_proj.weight", &[12, 64]),
        ("in_proj.weight", &[96, 64]),
    ];
    let run = Run::new(json!({}), &[&plain[..], &quantized].concat(), "--format fp8-channel")?;
    let config: Value = serde_json::from_slice(&std::fs::read(run.out.join("config.json"))?)?;
    let ignored = config["quantization_config"]["ignore"].to_string();
    for (names, dtype) in [(&plain[..], DType::BF16), (&quantized, DType::F8E4M3)] {
        for (name, _) in names {
            ensure!(run.stored(name)?.dtype() == dtype, "{name} is not {dtype:?}");
            let is_ignored =
                ignored.contains(&format!("{BLOCK}.{}\"", name.trim_end_matches(".weight")));
            ensure!(is_ignored == (dtype == DType::BF16), "{name} in {ignored}");
        }
    }
    Ok(())
}

/// With a hidden size of twice the width, the fused stack is square in both orientations.
#[test]
fn every_layout_of_stacks_is_taken_apart() -> Result<()> {
    for (family, down_dims) in
        [("qwen3_5_moe_text", [3, 64, 32]), ("llama4_text", [3, 32, 64]), ("gpt_oss", [3, 32, 64])]
    {
        let mut shapes =
            vec![("experts.gate_up_proj", &[3, 64, 64][..]), ("experts.down_proj", &down_dims)];
        if family == "gpt_oss" {
            shapes.extend([
                ("experts.gate_up_proj_bias", &[3, 64][..]),
                ("experts.down_proj_bias", &[3, 64]),
            ]);
        }
        let config = json!({ "text_config": { "model_type": family, "hidden_size": 64 } });
        let run = Run::new(config, &shapes, "--format fp8-tensor")?;
        let rows = |half: u32| {
            let row =
                |index| if family == "gpt_oss" { 2 * index + half } else { 32 * half + index };
            Tensor::from_iter((0..32).map(row), &Device::Cpu)
        };
        for (name, _) in &shapes {
            let mut stored = run.source[&format!("{BLOCK}.{name}")].i(2)?;
            let key = if stored.rank() == 1 { "bias" } else { "weight" };
            if key == "weight" && down_dims[1] == 32 {
                stored = stored.t()?.contiguous()?;
            }
            if name.contains("down") {
                run.ensure_holds(&format!("experts.2.down_proj.{key}"), &stored)?;
            } else {
                run.ensure_holds(&format!("experts.2.gate_proj.{key}"), &stored.i(&rows(0)?)?)?;
                run.ensure_holds(&format!("experts.2.up_proj.{key}"), &stored.i(&rows(1)?)?)?;
            }
        }
        ensure!(run.stored("experts.0.up_proj.weight")?.dtype() == DType::F8E4M3);
    }
    let run = Run::new(
        json!({}),
        &[("experts.up_proj", &[3, 32, 64]), ("experts.down_proj", &[3, 64, 32])],
        "--format mxfp8",
    )?;
    run.ensure_holds(
        "experts.1.up_proj.weight",
        &run.source[&format!("{BLOCK}.experts.up_proj")].i(1)?,
    )
}

#[test]
fn each_familys_block_is_written_as_it_is_quantized_on_load() -> Result<()> {
    for entry in std::fs::read_dir("tests/data/blocks")? {
        let source = entry?.path();
        if common::open(&source)?.quant_config().is_quantized() {
            continue;
        }
        let io =
            candle_core::safetensors::load(source.join("expected/io.safetensors"), &Device::Cpu)?;
        let names = Checkpoint::tensor_files(&source)?;
        let prefix = names.keys().find_map(|name| Some(name.split_once(".experts.")?.0));
        let output = |dir: &Path, on_load: Option<Format>| -> Result<Tensor> {
            let checkpoint = common::open(dir)?;
            let quant = checkpoint.quant_config().with_policy(ActivationPolicy::Unquantized);
            let vb =
                checkpoint.var_builder(DType::F32, &Device::Cpu).pp(prefix.context("no experts")?);
            let (config, quant) =
                (MoeConfig::from_dir(dir, 1)?, quant.with_quantize_on_load(on_load));
            Ok(io["x"].apply(&SparseMoe::load(&config, &quant, vb)?)?)
        };
        for format in ["fp8-block-32x32", "fp8-channel", "mxfp8", "nvfp4", "mxfp4"] {
            let out = tempfile::tempdir()?;
            quantize(&source, out.path(), &format!("--format {format}"))?;
            let expected = output(&source, Some(format.parse()?))?;
            let distance = (output(out.path(), None)? - &expected)?.norm()?;
            let error = (distance / expected.norm()?)?.to_scalar::<f32>()?;
            ensure!(error < 1e-5, "{} in {format} is off by {error}", source.display());
        }
    }
    Ok(())
}

#[test]
fn a_warning_names_the_reader_that_will_refuse_and_what_works() -> Result<()> {
    let dense = |width, options| {
        let shapes = [("gate_proj.weight", &[width, 128][..]), ("up_proj.weight", &[width, 128])];
        Run::new(json!({}), &shapes, options).map(|run| run.warnings)
    };
    let scratch = tempfile::tempdir()?;
    let granite = granite(&scratch.path().join("in"), 128)?;
    let granite =
        |format| quantize(&granite, &scratch.path().join(format), &format!("--format {format}"));
    let unknown = [("o_proj.weight", &[32, 32][..]), ("experts.fc", &[2, 32, 32])];
    for (warnings, words) in [
        (dense(576, "--format fp8-block")?, ["transformers", "fp8-channel"]),
        (dense(256, "--format nvfp4 --skip up_proj")?, ["vLLM", "skip both"]),
        (granite("fp8-block")?, ["transformers", "random values"]),
        (granite("nvfp4")?, ["transformers", "random values"]),
        (Run::new(json!({}), &unknown, "--format nvfp4")?.warnings, ["experts.fc", "unquantized"]),
    ] {
        ensure!(words.iter().all(|word| warnings.contains(word)), "`{warnings}` lacks {words:?}");
    }
    ensure!(
        dense(256, "--format fp8-block")?.is_empty()
            && dense(576, "--format fp8-channel")?.is_empty()
    );
    Ok(())
}
