//! Whole decoders with adapters that PEFT wrote, against its logits.

use crate::checkpoint::fixture::Way;
use crate::support::{Cases, ensure_close, ensure_refused, values};
use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::models::{Decoder, DecoderConfig};
use candle_fp8::{
    ActivationPolicy, Adapter, Adapters, Checkpoint, CheckpointWriter, Format, QuantConfig, Recipe,
    Weight,
};
use std::fs;
use std::path::{Path, PathBuf};
use tempfile::TempDir;

on_every_device!(a_loaded_decoder_gives_pefts_logits, an_adapter_beside_the_weights_is_applied);

const SHIPPED: &str = "tests/data/adapters";

/// An adapter, in a folder that is named as its model is.
struct Case {
    adapter: PathBuf,
    model: PathBuf,
    tokens: Vec<u32>,
    logits: Tensor,
}

impl Case {
    fn open(adapter: PathBuf) -> Result<Self> {
        let name = adapter.file_name().context("no name")?;
        let mut models = roots("tests/data", "CANDLE_FP8_CHECKPOINTS").map(|root| root.join(name));
        let model = models.find(|dir| dir.is_dir()).context("no checkpoint has its name")?;
        let file = adapter.join("expected/logits.safetensors");
        let expected = candle_core::safetensors::load(file, &Device::Cpu)?;
        let tokens = expected["input_ids"].to_dtype(DType::U32)?.to_vec1()?;
        Ok(Self { adapter, model, tokens, logits: expected["logits"].clone() })
    }

    /// The files of the model and of the adapter.
    fn in_one_folder(&self) -> Result<TempDir> {
        let dir = TempDir::new()?;
        for entry in self.model.read_dir()?.chain(self.adapter.read_dir()?) {
            let entry = entry?;
            if entry.path().is_file() {
                fs::write(dir.path().join(entry.file_name()), fs::read(entry.path())?)?;
            }
        }
        Ok(dir)
    }
}

fn roots(shipped: &str, variable: &str) -> impl Iterator<Item = PathBuf> {
    let more = std::env::var_os(variable).filter(|root| !root.is_empty());
    [PathBuf::from(shipped)].into_iter().chain(more.map(PathBuf::from))
}

fn for_each_case(body: impl Fn(&Case) -> Result<()>) -> Result<()> {
    let mut cases = Cases::default();
    for root in roots(SHIPPED, "CANDLE_FP8_ADAPTERS") {
        for entry in root.read_dir()? {
            let dir = entry?.path();
            if dir.is_dir() {
                cases.check(dir.display(), || body(&Case::open(dir.clone())?));
            }
        }
    }
    cases.finish()
}

/// In F32, with unrounded activations.
fn load(
    dir: &Path,
    device: &Device,
    edit: impl FnOnce(QuantConfig) -> QuantConfig,
) -> candle_core::Result<Decoder> {
    let (quant, vb) = Way::OwnBackend.open(dir, DType::F32, device)?;
    let quant = edit(quant.with_policy(ActivationPolicy::Unquantized));
    Decoder::load(&DecoderConfig::from_dir(dir)?, &quant, vb)
}

fn a_loaded_decoder_gives_pefts_logits(device: &Device) -> Result<()> {
    for_each_case(|case| {
        let (adapters, adapter) = (Adapters::new(), Adapter::open(&case.adapter)?);
        let model = load(&case.model, device, |quant| quant.with_adapters(&adapters))?;
        // One cache serves every round, so its graphs meet each change.
        let mut cache = model.cache(1024)?;
        let mut token_by_token = || -> Result<Tensor> {
            let sequence = cache.add();
            let step = |&token: &u32| model.step(&mut cache, &[(sequence, &[token])]);
            Ok(Tensor::cat(&case.tokens.iter().map(step).collect::<Result<Vec<_>, _>>()?, 0)?)
        };
        let base = token_by_token()?;
        let fused = load(&case.model, device, |quant| quant)?;
        ensure_close(&base, &fused.sequence()?.forward(&case.tokens)?, 1e-4)?;

        adapters.add("most", &adapter, 2.)?;
        ensure!(ensure_close(&token_by_token()?, &case.logits, 0.01).is_err());
        adapters.add("rest", &adapter, 0.25)?;
        adapters.set_strength("most", 0.75)?;
        ensure_close(&token_by_token()?, &case.logits, 1e-4)?;
        ensure_close(&model.sequence()?.forward(&case.tokens)?, &case.logits, 1e-4)?;

        ["most", "rest"].into_iter().try_for_each(|name| adapters.remove(name))?;
        ensure_close(&token_by_token()?, &base, 1e-5)?;
        ensure!(device.is_cpu() || cache.replayed_steps() > 0, "no step was replayed");
        Ok(())
    })
}

fn an_adapter_beside_the_weights_is_applied(device: &Device) -> Result<()> {
    for_each_case(|case| {
        let dir = case.in_one_folder()?;
        let logits = |model: Decoder| model.sequence()?.forward(&case.tokens);
        ensure_close(&logits(load(dir.path(), device, |quant| quant)?)?, &case.logits, 1e-4)?;

        // A quantized copy keeps the adapter, at its full precision.
        let (out, recipe) = (TempDir::new()?, Recipe::for_weights(Format::Fp8Channel));
        CheckpointWriter::new(out.path(), recipe)?.write(&dir, |_| ())?;
        let on_load = load(dir.path(), device, |quant| quant.with_recipe_on_load(recipe))?;
        ensure_close(&logits(load(out.path(), device, |quant| quant)?)?, &logits(on_load)?, 1e-4)
    })
}

#[test]
fn other_readers_get_it_merged_or_are_refused() -> Result<()> {
    let case = Case::open(Path::new(SHIPPED).join("qwen3-bf16"))?;
    let dir = case.in_one_folder()?;
    let (quant, vb) = Way::OwnBackend.open(dir.path(), DType::F32, &Device::Cpu)?;
    let mut merged = std::collections::HashMap::new();
    for name in Checkpoint::tensor_files(&case.model)?.into_keys() {
        let tensor = vb.get_unchecked(&name)?;
        ensure!(values(&quant.get_plain(tensor.shape(), &name, &vb)?)? == values(&tensor)?);
        merged.insert(name, tensor);
    }
    let merged = candle_nn::VarBuilder::from_tensors(merged, DType::F32, &Device::Cpu);
    let plain = QuantConfig::default().with_policy(ActivationPolicy::Unquantized);
    let model = Decoder::load(&DecoderConfig::from_dir(&dir)?, &plain, merged)?;
    ensure_close(&model.sequence()?.forward(&case.tokens)?, &case.logits, 1e-4)?;

    let layer = "model.layers.0.mlp.up_proj";
    ensure_refused(Weight::load(64, 64, &quant, vb.pp(layer)), &["up_proj.lora_A", "takes none"])?;
    let renamed = vb.rename_f(move |name| name.replace("other", layer)).pp("other");
    ensure_refused(Weight::load(64, 64, &quant, renamed), &["renames"])?;
    ensure_refused(Checkpoint::files(&dir), &["adapter_model.safetensors", "Checkpoint::open"])?;
    ensure_refused(QuantConfig::from_dir(&case.adapter), &["PEFT adapter", "weights of its model"])
}

#[test]
fn one_beside_the_weights_is_refused_for_routed_experts() -> Result<()> {
    let case = Case::open(Path::new(SHIPPED).join("deepseek_v2-bf16"))?;
    for (layer, word) in [("experts.1.up_proj", "routed expert"), ("absent", "no such layer")] {
        let (dir, name) = (case.in_one_folder()?, "adapter_model.safetensors");
        let tensors = candle_core::safetensors::load(case.adapter.join(name), &Device::Cpu)?;
        let moved =
            tensors.into_iter().map(|(name, t)| (name.replace("shared_experts.up_proj", layer), t));
        candle_core::safetensors::save(&moved.collect(), dir.path().join(name))?;
        ensure_refused(load(dir.path(), &Device::Cpu, |quant| quant), &[layer, word])?;
    }
    Ok(())
}
