//! Adapters on every linear layer of the hybrid and wrapped families, against merged weights.

use super::Lora;
use crate::support::{Cases, ensure_close, randn};
use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor, safetensors};
use candle_fp8::models::{Decoder, DecoderConfig};
use candle_fp8::{ActivationPolicy, Adapter, Adapters, Checkpoint};
use serde_json::{Value, json};
use std::collections::HashMap;
use std::fs;
use std::path::Path;

on_every_device!(every_linear_layer_of_a_family_takes_an_adapter);

type Tensors = HashMap<String, Tensor>;

const WRAPPED: &str = "model.language_model.";
const NEMOTRON: &str = "nemotron_h-biased";
const RANK: usize = 2;

/// The config and the F32 tensors of a shipped model, with its body under `body`.
fn model(name: &str, body: &str) -> Result<(Value, Tensors)> {
    let dir = Path::new("tests/data/models").join(name);
    let mut config: Value = serde_json::from_slice(&fs::read(dir.join("config.json"))?)?;
    let mut stored = safetensors::load(dir.join("model.safetensors"), &Device::Cpu)?;
    if name == NEMOTRON {
        // Latent projections that keep the width leave the experts as they are.
        config["moe_latent_size"] = config["hidden_size"].clone();
        for seed in [1, 2] {
            let layer = format!("backbone.layers.1.mixer.fc{seed}_latent_proj");
            stored.insert(format!("{layer}.weight"), (randn((32, 32), seed)? / 6.)?);
            stored.insert(format!("{layer}.bias"), randn(32, seed)?);
        }
    }
    let mut tensors = Tensors::new();
    for (name, tensor) in stored {
        let rest = ["model.", "backbone."].iter().find_map(|start| name.strip_prefix(start));
        let name = rest.map_or(name.clone(), |rest| format!("{body}{rest}"));
        tensors.insert(name, tensor.to_dtype(DType::F32)?);
    }
    Ok((config, tensors))
}

/// The layers under `body` that are no table, router or routed expert, by the rest of their names.
fn linear_layers<'a>(tensors: &'a Tensors, body: &str) -> Vec<&'a str> {
    let others = ["embed", ".experts.", "router", ".gate.", "shared_expert_gate"];
    let is_linear = |(name, tensor): &(&String, &Tensor)| {
        tensor.rank() == 2 && !others.iter().any(|word| name.contains(word))
    };
    let names = tensors.iter().filter(is_linear).map(|(name, _)| name);
    let mut layers: Vec<_> =
        names.filter_map(|name| name.strip_prefix(body)?.strip_suffix(".weight")).collect();
    layers.sort_unstable();
    layers
}

fn logits(dir: &Path, added: Option<&Adapter>, device: &Device) -> Result<Tensor> {
    // SAFETY: the folder is written only between calls.
    let (checkpoint, adapters) = (unsafe { Checkpoint::open(dir)? }, Adapters::new());
    let quant = checkpoint.quant_config().with_policy(ActivationPolicy::Unquantized);
    let quant = if added.is_some() { quant.with_adapters(&adapters) } else { quant };
    let vb = checkpoint.var_builder(DType::F32, device);
    let model = Decoder::load(&DecoderConfig::from_dir(dir)?, &quant, vb)?;
    added.map(|adapter| adapters.add("all", adapter, 1.)).transpose()?;
    Ok(model.sequence()?.forward(&[3, 14, 15, 92, 65, 35])?)
}

/// The checkpoint has the body under `stored`, and the trainer had it under `trained`.
fn check(name: &str, (stored, trained): (&str, &str), device: &Device) -> Result<()> {
    let (config, mut base) = model(name, stored)?;
    let (mut merged, mut factors, mut predicting) = (base.clone(), Tensors::new(), Tensors::new());
    for (seed, layer) in (0..).zip(linear_layers(&base, stored)) {
        let name = format!("{stored}{layer}.weight");
        let Lora { down, up } = Lora::random(base[&name].dims2()?, RANK, seed)?;
        merged.insert(name.clone(), (&base[&name] + (up.matmul(&down)? / 4.)?)?);
        factors.insert(format!("base_model.model.{trained}{layer}.lora_A.weight"), down);
        factors.insert(format!("base_model.model.{trained}{layer}.lora_B.weight"), up);
        // A prediction head repeats the names of the first layers.
        predicting.insert(format!("mtp.{layer}.weight"), base[&name].clone());
    }
    base.extend(predicting);

    let (dir, apart) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let (dir, weights) = (dir.path(), dir.path().join("model.safetensors"));
    let write_adapter = |dir: &Path| -> Result<()> {
        let settings = json!({"r": RANK, "lora_alpha": RANK as f64 / 4.});
        fs::write(dir.join("adapter_config.json"), settings.to_string())?;
        Ok(safetensors::save(&factors, dir.join("adapter_model.safetensors"))?)
    };
    fs::write(dir.join("config.json"), config.to_string())?;
    safetensors::save(&merged, &weights)?;
    let expected = logits(dir, None, device)?;
    safetensors::save(&base, &weights)?;
    ensure!(ensure_close(&logits(dir, None, device)?, &expected, 0.01).is_err());

    write_adapter(apart.path())?;
    ensure_close(&logits(dir, Some(&Adapter::open(&apart)?), device)?, &expected, 1e-4)?;
    write_adapter(dir)?;
    ensure_close(&logits(dir, None, device)?, &expected, 1e-4)
}

fn every_linear_layer_of_a_family_takes_an_adapter(device: &Device) -> Result<()> {
    let mut cases = Cases::default();
    for (name, bodies) in [
        ("qwen3_5_text-biased", (WRAPPED, WRAPPED)),
        ("qwen3_5_moe_text-yarn", (WRAPPED, "model.")),
        ("qwen3_next-mixed", ("model.", "model.")),
        ("gemma4_text-sharing", (WRAPPED, WRAPPED)),
        ("gemma4_text-experts", ("model.", WRAPPED)),
        ("glm4_moe_lite-small", ("model.", "model.")),
        (NEMOTRON, ("backbone.", "model.")),
        (NEMOTRON, ("model.", "backbone.")),
    ] {
        cases.check(format!("{name} {bodies:?}"), || check(name, bodies, device));
    }
    cases.finish()
}
