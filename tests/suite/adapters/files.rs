//! The spellings and settings of adapters, and what is refused.

use super::Lora;
use crate::support::{Cases, ensure_close, ensure_refused};
use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_fp8::{Adapter, Adapters, QuantConfig, QuantLinear};
use candle_nn::VarBuilder;
use serde_json::{Value, json};
use std::collections::HashMap;
use tempfile::TempDir;

const SIZE: usize = 8;
const RANK: usize = 4;
const LAYER: &str = "model.diffusion_model.transformer_blocks.0.attn.to_out.0";
const MODULE: &str = "transformer_blocks.0.attn.to_out.0";
const KOHYA: &str = "transformer_blocks_0_attn_to_out_0";

type Tensors = HashMap<String, Tensor>;

fn lora() -> Result<Lora> {
    Lora::random((SIZE, SIZE), RANK, 0)
}

/// `{}` in `name` stands for each of `sides`.
fn factors(name: &str, sides: [&str; 2]) -> Result<Tensors> {
    let Lora { down, up } = lora()?;
    Ok(sides.map(|side| name.replace("{}", side)).into_iter().zip([down, up]).collect())
}

fn peft_factors() -> Result<Tensors> {
    factors(&format!("base_model.model.{MODULE}.lora_{{}}.weight"), ["A", "B"])
}

fn with(mut tensors: Tensors, name: &str, tensor: Tensor) -> Tensors {
    tensors.insert(name.into(), tensor);
    tensors
}

fn file_of(tensors: &Tensors, diffusers_config: Option<Value>) -> Result<TempDir> {
    let dir = TempDir::new()?;
    let notes =
        diffusers_config.map(|json| [("lora_adapter_metadata".into(), json.to_string())].into());
    safetensors::serialize_to_file(tensors, notes, &dir.path().join("style.safetensors"))?;
    Ok(dir)
}

fn peft_folder(tensors: &Tensors, settings: Value) -> Result<TempDir> {
    let (dir, mut config) =
        (TempDir::new()?, json!({"peft_type": "LORA", "r": RANK, "lora_alpha": 6}));
    settings.as_object().into_iter().flatten().for_each(|(key, value)| config[key] = value.clone());
    std::fs::write(dir.path().join("adapter_config.json"), config.to_string())?;
    candle_core::safetensors::save(tensors, dir.path().join("adapter_model.safetensors"))?;
    Ok(dir)
}

/// What `adapter` adds to the weight of the first of `layers`, which are all zeros.
fn change_of(adapter: &Adapter, layers: &[&str]) -> candle_core::Result<Tensor> {
    let (adapters, zeros) =
        (Adapters::new(), Tensor::zeros((SIZE, SIZE), DType::F32, &Device::Cpu)?);
    let weights = layers.iter().map(|layer| (format!("{layer}.weight"), zeros.clone()));
    let vb = VarBuilder::from_tensors(weights.collect(), DType::F32, &Device::Cpu);
    let quant = QuantConfig::default().with_adapters(&adapters);
    let load = |layer| QuantLinear::load(SIZE, SIZE, &quant, vb.pp(layer));
    let layers = layers.iter().map(load).collect::<Result<Vec<_>, _>>()?;
    adapters.add("", adapter, 1.)?;
    Tensor::eye(SIZE, DType::F32, &Device::Cpu)?.apply(&layers[0])?.t()
}

fn ensure_adds(adapter: &Adapter, layers: &[&str], scale: f64) -> Result<()> {
    let Lora { down, up } = lora()?;
    ensure_close(&change_of(adapter, layers)?, &(up.matmul(&down)? * scale)?, 1e-5)
}

#[test]
fn every_spelling_gives_its_scale() -> Result<()> {
    let (a_b, down_up) = (["A", "B"], ["down", "up"]);
    let diffusers = factors(&format!("transformer.{MODULE}.lora_{{}}.weight"), a_b)?;
    let kohya = factors(&format!("lora_unet_{KOHYA}.lora_{{}}.weight"), down_up)?;
    let alpha = |value| with(kohya.clone(), &format!("lora_unet_{KOHYA}.alpha"), value);
    let in_metadata = json!({
        "transformer.r": 2, "transformer.rank_pattern": {"to_out.0": RANK},
        "transformer.lora_alpha": 3, "text_encoder.r": 16,
    });
    let patterns =
        json!({"alpha_pattern": {"out.0": 1, "attn.to_(q|out.0)": 10}, "use_rslora": true});
    let folders = [
        (peft_folder(&peft_factors()?, json!({}))?, 1.5),
        (peft_folder(&peft_factors()?, patterns)?, 5.),
        (file_of(&diffusers, None)?, 1.),
        (file_of(&diffusers, Some(in_metadata))?, 0.75),
        (file_of(&kohya, None)?, 1.),
        (file_of(&alpha(Tensor::new(2i64, &Device::Cpu)?), None)?, 0.5),
        (file_of(&alpha(Tensor::new(&[half::f16::ONE], &Device::Cpu)?), None)?, 0.25),
    ];
    let mut cases = Cases::default();
    for (index, (dir, scale)) in folders.iter().enumerate() {
        cases.check(index, || ensure_adds(&Adapter::open(dir)?, &[LAYER], *scale));
    }
    for (name, sides) in [
        (format!("diffusion_model.{MODULE}.lora_{{}}.weight"), down_up),
        (format!("{MODULE}.lora_{{}}.default.weight"), a_b),
        (format!("unet.{MODULE}.lora.{{}}.weight"), down_up),
        (format!("{MODULE}.lora_linear_layer.{{}}.weight"), down_up),
        ("unet.transformer_blocks.0.attn.processor.to_out_lora.{}.weight".into(), down_up),
    ] {
        cases.check(&name, || {
            let dir = file_of(&factors(&name, sides)?, None)?;
            ensure_adds(&Adapter::open(dir.path().join("style.safetensors"))?, &[LAYER], 1.)
        });
    }
    cases.finish()
}

#[test]
fn a_name_finds_its_own_layer_and_no_other() -> Result<()> {
    let named = |layer: &str| {
        anyhow::Ok(Adapter::from_tensors(factors(
            &format!("{layer}.lora_{{}}.weight"),
            ["A", "B"],
        )?)?)
    };
    let wrapped = ["language_model.model.layers.0.q", "vision.encoder.layers.0.q"];
    ensure_adds(&named("base_model.model.model.language_model.layers.0.q")?, &wrapped, 1.)?;
    ensure_adds(&named("encoder.layer.0.q")?, &["bert.encoder.layer.0.q"], 1.)?;
    let towers = ["encoder.layers.0.q", "decoder.layers.0.q"];
    ensure_refused(change_of(&named("layers.0.q")?, &towers), &towers)?;
    ensure_refused(change_of(&named("proj_out")?, &["blocks.0.proj_out"]), &["proj_out.lora_A"])?;

    let mut both = factors("lora_te_layers_0_q.lora_{}.weight", ["down", "up"])?;
    both.extend(factors(&format!("lora_unet_{KOHYA}.lora_{{}}.weight"), ["down", "up"])?);
    let both = Adapter::from_tensors(both)?;
    ensure_refused(change_of(&both, &[LAYER, "layers.0.q"]), &["lora_te_layers_0_q"])?;
    ensure_adds(&both.under("lora_unet_")?, &[LAYER], 1.)?;
    ensure_adds(&both.under("lora_te_")?, &["layers.0.q"], 1.)?;
    ensure_refused(both.under("text_encoder."), &["text_encoder.", "lora_te_"])
}

#[test]
fn what_is_not_plain_lora_is_refused_by_name() -> Result<()> {
    let mut cases = Cases::default();
    for (key, value, word) in [
        ("use_dora", json!(true), "DoRA"),
        ("peft_type", json!("LOHA"), "LOHA"),
        ("init_lora_weights", json!("pissa_niter_4"), "base weights"),
        ("target_parameters", json!(["gate_up_proj"]), "routed experts"),
        ("alora_invocation_tokens", json!([1]), "not supported"),
        ("layer_replication", json!([[0, 1]]), "not supported"),
        ("fan_in_fan_out", json!(true), "not supported"),
        ("of_a_later_version", json!(1), "not supported"),
        ("rank_pattern", json!({"to_out.0": 2}), "the rank is 4"),
        ("alpha_pattern", json!({"(": 2}), "("),
        ("lora_alpha", json!("much"), "much"),
    ] {
        cases.check(key, || {
            ensure_refused(
                Adapter::open(peft_folder(&peft_factors()?, json!({key: value}))?),
                &[key, word],
            )
        });
    }
    let ones = |dims: &[usize]| Tensor::ones(dims, DType::F32, &Device::Cpu);
    let [down, up] = ["A", "B"].map(|side| format!("base_model.model.{MODULE}.lora_{side}.weight"));
    for (name, tensor, word) in [
        ("q.lora_magnitude_vector", ones(&[SIZE])?, "DoRA"),
        ("q.dora_scale", ones(&[SIZE])?, "DoRA"),
        ("embed_tokens.lora_embedding_A", ones(&[RANK, SIZE])?, "not supported"),
        ("q.lora_B.bias", ones(&[SIZE])?, "not supported"),
        ("q.lora_B.weight", ones(&[SIZE, RANK])?, "pairs"),
        (&down, ones(&[RANK, SIZE, 3, 3])?, "matrix"),
        (&down, ones(&[RANK, SIZE])?.to_dtype(DType::U8)?, "dtype"),
        (&up, ones(&[SIZE, RANK + 1])?, "columns"),
        (&up, (ones(&[SIZE, RANK])? * f64::NAN)?, "finite"),
    ] {
        cases.check(name, || {
            let dir = peft_folder(&with(peft_factors()?, name, tensor), json!({}))?;
            ensure_refused(Adapter::open(dir), &[name, word])
        });
    }
    let dir =
        peft_folder(&with(peft_factors()?, "q.lora_A.weight", ones(&[RANK, SIZE])?), json!({}))?;
    ensure_refused(Adapter::open(&dir), &["q.lora_B.weight is missing"])?;
    // Its alpha is unknown without the config.
    std::fs::remove_file(dir.path().join("adapter_config.json"))?;
    ensure_refused(Adapter::open(&dir), &["adapter_config.json"])?;
    ensure_refused(Adapter::open(file_of(&Tensors::new(), None)?), &["no tensors"])?;
    cases.finish()
}
