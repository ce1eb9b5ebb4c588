//! A model's tensors under other names, and with some of them missing.

use super::Folder;
use crate::checkpoint::fixture::Fixture;
use crate::support::{Cases, ensure_close, ensure_refused};
use anyhow::Result;
use candle_core::{Device, Error, Tensor};
use serde_json::{Value, json};
use std::collections::HashMap;
use std::fs;

/// It has a tied head and attention biases.
const QWEN3: &str = "qwen3-bf16";

/// The logits of a copy of `folder`. `rename` gives each tensor's new name, or `None` to drop it.
fn logits_of_copy(
    folder: &Folder,
    edit_config: impl FnOnce(Value) -> Value,
    rename: impl Fn(&str) -> Option<String>,
) -> Result<Tensor> {
    let dir = tempfile::tempdir()?;
    let config = serde_json::from_slice(&fs::read(folder.dir.join("config.json"))?)?;
    fs::write(dir.path().join("config.json"), edit_config(config).to_string())?;
    let all = candle_core::safetensors::load(folder.dir.join("model.safetensors"), &Device::Cpu)?;
    let kept: HashMap<_, _> =
        all.into_iter().filter_map(|(name, tensor)| Some((rename(&name)?, tensor))).collect();
    candle_core::safetensors::save(&kept, dir.path().join("model.safetensors"))?;
    let copy = Folder { dir: dir.path().into(), ..Folder::open(&folder.dir)? };
    copy.one_pass(&copy.load_exact(&copy.config()?, &Device::Cpu)?)
}

#[test]
fn the_language_model_of_a_multimodal_wrapper_runs() -> Result<()> {
    let wrapped = |mut text: Value| {
        let mut outer = json!({"model_type": "llava", "hidden_size": 1});
        for key in ["tie_word_embeddings", "quantization_config"] {
            outer[key] = text.as_object_mut().and_then(|keys| keys.remove(key)).into();
        }
        outer["text_config"] = text;
        outer
    };
    let spellings: [fn(&str) -> Option<String>; 2] = [
        |name| Some(name.replace("model.", "model.language_model.")),
        |name| Some(format!("language_model.{name}")),
    ];
    let mut cases = Cases::default();
    for name in [QWEN3, "mixtral-fp8-static"] {
        let folder = Folder::shipped(name)?;
        for rename in spellings {
            cases.check(format!("{name}, {:?}", rename("model.norm")), || {
                ensure_close(&logits_of_copy(&folder, wrapped, rename)?, &folder.logits, 1e-4)
            });
        }
    }
    cases.finish()
}

#[test]
fn what_a_wrapper_holds_outside_its_language_model_may_stay_unread() -> Result<()> {
    let folder = Folder::shipped(QWEN3)?;
    let load = |extra: &str| {
        let tensors = Fixture::read(&folder.dir)?.renamed("model.", "language_model.model.");
        let dir = tensors.with(extra, &folder.logits).write()?;
        let copy = Folder { dir: dir.path().into(), ..Folder::open(&folder.dir)? };
        copy.load_exact(&folder.config()?, &Device::Cpu)
    };
    load("connector.weight")?;
    ensure_refused(load("language_model.score.weight").map_err(Error::msg), &["score.weight"])
}

#[test]
fn a_tie_may_be_stored_as_the_head_alone() -> Result<()> {
    let folder = Folder::shipped(QWEN3)?;
    let rename = |name: &str| Some(name.replace("model.embed_tokens", "lm_head"));
    ensure_close(&logits_of_copy(&folder, |config| config, rename)?, &folder.logits, 1e-4)
}

#[test]
fn each_declared_bias_must_be_stored() -> Result<()> {
    let lost = "model.layers.1.self_attn.v_proj.bias";
    let rename = |name: &str| (name != lost).then(|| name.into());
    let logits = logits_of_copy(&Folder::shipped(QWEN3)?, |config| config, rename);
    ensure_refused(logits.map_err(Error::msg), &[lost, "attention_bias"])
}
