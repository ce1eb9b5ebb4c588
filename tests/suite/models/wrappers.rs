//! Small models under the tensor names and the mixes of formats of published checkpoints.

use super::Folder;
use super::families::dequantized;
use super::logits::F32_BOUND;
use crate::checkpoint::fixture::{Fixture, ensure_warns};
use crate::support::Cases;
use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::ActivationPolicy::{Auto, Checkpoint};
use candle_fp8::{Format, ops};
use fancy_regex::Regex;
use serde_json::{Value, json};
use std::collections::HashMap;
use std::path::Path;

on_every_device!(published_layouts_load, published_configs_load_their_mix_of_formats);

const FP8: Option<Format> = Some(Format::Fp8Tensor);
const NVFP4: Option<Format> = Some(Format::Nvfp4);
const QWEN: &str = "qwen3_5_text-biased";
const QWEN_MOE: &str = "qwen3_5_moe_text-yarn";
const GEMMA: &str = "gemma4_text-sharing";
const GEMMA_MOE: &str = "gemma4_text-experts";
const NEMOTRON: &str = "nemotron_h-biased";

/// How a publisher stores a family.
struct Layout {
    /// The wrapper's `model_type`, and its key for the language model.
    wrapper: Option<(&'static str, &'static str)>,
    /// Replacements at the start of names.
    renames: &'static [(&'static str, &'static str)],
    /// Tensors that the language model does not read.
    others: &'static [&'static str],
}

fn layout(name: &str) -> Layout {
    const INSIDE: &[(&str, &str)] = &[("model.", "model.language_model.")];
    const OUTSIDE: &[(&str, &str)] = &[("", "language_model.")];
    let wrapped = |model_type, renames, others| Layout {
        wrapper: Some((model_type, "text_config")),
        renames,
        others,
    };
    let qwen = &[
        "model.visual.blocks.0.attn.qkv.weight",
        "model.visual.merger.norm.weight",
        "mtp.fc.weight",
        "mtp.layers.0.self_attn.q_proj.weight",
        "mtp.pre_fc_norm_hidden.weight",
    ];
    match name {
        QWEN => wrapped("qwen3_5", INSIDE, qwen),
        QWEN_MOE => wrapped("qwen3_5_moe", INSIDE, qwen),
        GEMMA => wrapped(
            "gemma4",
            INSIDE,
            &[
                "model.audio_tower.layers.0.norm_out.weight",
                "model.embed_audio.embedding_projection.weight",
                "model.language_model.layers.2.self_attn.k_proj.weight",
                "model.language_model.layers.3.self_attn.k_norm.weight",
                "model.language_model.layers.3.self_attn.v_proj.weight",
            ],
        ),
        GEMMA_MOE => wrapped(
            "gemma4",
            INSIDE,
            &["model.vision_tower.std_scale", "model.embed_vision.embedding_projection.weight"],
        ),
        "mistral4-small" | "ministral3-sliding" => wrapped(
            "mistral3",
            OUTSIDE,
            &["vision_tower.ln_pre.weight", "multi_modal_projector.linear_1.weight"],
        ),
        "glm4_moe_lite-small" => Layout {
            wrapper: None,
            renames: &[],
            others: &["model.layers.2.eh_proj.weight", "model.layers.2.input_layernorm.weight"],
        },
        _ => Layout {
            wrapper: None,
            renames: &[],
            others: &["mtp.layers.0.eh_proj.weight", "mtp.layers.0.mixer.q_proj.weight"],
        },
    }
}

/// Stacks of experts become a layer for each projection, as ModelOpt writes them.
fn unstacked(name: String, tensor: Tensor) -> Result<Vec<(String, Tensor)>> {
    let Some((block, stack)) = name.split_once("experts.").filter(|_| tensor.rank() == 3) else {
        return Ok(vec![(name, tensor)]);
    };
    let parts = if stack == "down_proj" { &["down_proj"][..] } else { &["gate_proj", "up_proj"] };
    let mut layers = Vec::new();
    for expert in 0..tensor.dim(0)? {
        for (part, weight) in parts.iter().zip(tensor.get(expert)?.chunk(parts.len(), 0)?) {
            layers.push((format!("{block}experts.{expert}.{part}.weight"), weight));
        }
    }
    Ok(layers)
}

/// The layer's tensors in ModelOpt's dialect, or else in `fp8` with blocks or Mistral's scales.
fn spelt(
    layer: &str,
    weight: &Tensor,
    format: Format,
    is_modelopt: bool,
) -> Result<Vec<(String, Tensor)>> {
    let weight = ops::quantize(weight, format)?;
    let (scale, input) = if is_modelopt {
        ("weight_scale", "input_scale")
    } else {
        ("weight_scale_inv", "activation_scale")
    };
    let mut tensors = vec![("weight", weight.codes().clone()), (scale, weight.scales().clone())];
    tensors.extend(weight.global_scale().map(|global| ("weight_scale_2", global.clone())));
    if format != Format::FP8_BLOCK {
        // For inputs of up to 100.
        let largest = if format == Format::Nvfp4 { 2688f32 } else { 448. };
        tensors.push((input, Tensor::new(100. / largest, &Device::Cpu)?));
    }
    if is_modelopt && layer.ends_with("k_proj") {
        tensors.push(("k_scale", Tensor::new(1f32, &Device::Cpu)?));
    }
    Ok(tensors.into_iter().map(|(key, tensor)| (format!("{layer}.{key}"), tensor)).collect())
}

/// Publishes the shipped model `name` with each linear layer in the format that `format_of` gives
/// its full name, and compares it with the decoded weights. Gives the formats that it used.
fn check(
    (name, layout): (&str, Layout),
    quantization: &Value,
    format_of: impl Fn(&str) -> Result<Option<Format>>,
    device: &Device,
) -> Result<Vec<Format>> {
    let folder = Folder::shipped(&format!("models/{name}"))?;
    let stored =
        candle_core::safetensors::load(folder.dir.join("model.safetensors"), &Device::Cpu)?;
    let (mut tensors, mut formats) = (HashMap::new(), Vec::new());
    let is_modelopt = quantization["quant_method"] != "fp8";
    for (name, tensor) in stored {
        let rename = layout.renames.iter().find(|(from, _)| name.starts_with(from));
        let name = rename.map_or(name.clone(), |(from, to)| name.replacen(from, to, 1));
        for (name, tensor) in unstacked(name, tensor)? {
            let is_linear =
                tensor.rank() == 2 && !name.contains("embed") && tensor.dim(1)? % 16 == 0;
            let layer = name.strip_suffix(".weight").filter(|_| is_linear);
            match layer.zip(layer.map(&format_of).transpose()?.flatten()) {
                Some((layer, format)) => {
                    tensors.extend(spelt(layer, &tensor, format, is_modelopt)?);
                    formats.extend(Some(format).filter(|format| !formats.contains(format)));
                }
                None => drop(tensors.insert(name, tensor)),
            }
        }
    }
    let filler = Tensor::ones((16, 16), DType::BF16, &Device::Cpu)?;
    tensors.extend(layout.others.iter().map(|&name| (name.into(), filler.clone())));
    let fixture = tensors
        .iter()
        .fold(Fixture::new(Value::Null), |all, (name, tensor)| all.with(name, tensor));
    let dir = fixture.write()?;
    let mut config: Value =
        serde_json::from_slice(&std::fs::read(folder.dir.join("config.json"))?)?;
    if let Some((model_type, key)) = layout.wrapper {
        config =
            json!({"model_type": model_type, key: config, "vision_config": {"hidden_size": 16}});
    }
    config["quantization_config"] = quantization.clone();
    std::fs::write(dir.path().join("config.json"), config.to_string())?;

    let (published, plain) = (folder.moved_to(dir.path()), tempfile::tempdir()?);
    dequantized(dir.path(), plain.path())?;
    let config = published.config()?;
    let expected = folder.one_pass(&folder.moved_to(plain.path()).load_exact(&config, device)?)?;
    let found = folder.one_pass(&ensure_warns(&[], || published.load_exact(&config, device))?)?;
    folder.compare("as published", &found, &expected, F32_BOUND)?;
    if formats.is_empty() {
        folder.compare("unquantized", &found, &folder.logits, F32_BOUND)?;
    }
    for policy in [Auto, Checkpoint] {
        let logits =
            folder.one_pass(&published.load(device.bf16_default_to_f32(), policy, device)?)?;
        // Wrong scales or names would leave nothing of the logits. Rounding to FP4 leaves most.
        let bound = if policy == Auto { 0.3 } else { 0.7 };
        folder.compare(&policy.to_string(), &logits, &expected, bound)?;
    }
    Ok(formats)
}

/// The format of the first pattern that matches a layer.
fn by_pattern<'a>(
    rules: &'a [(&str, Option<Format>)],
) -> impl Fn(&str) -> Result<Option<Format>> + 'a {
    move |layer| {
        for (pattern, format) in rules {
            if Regex::new(pattern)?.is_match(layer)? {
                return Ok(*format);
            }
        }
        Ok(None)
    }
}

fn published_layouts_load(device: &Device) -> Result<()> {
    let blocks = json!({"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"});
    let mistral =
        json!({"quant_method": "fp8", "weight_block_size": null, "activation_scheme": "static"});
    let modelopt = json!({"quant_method": "modelopt", "quant_algo": "NVFP4"});
    let in_blocks = &[("in_proj_(a|b|ba)$", None), ("_proj", Some(Format::FP8_BLOCK))][..];
    let omni = Layout {
        wrapper: Some(("NemotronH_Nano_Omni_Reasoning_V3", "llm_config")),
        renames: &[("", "language_model.")],
        others: &["mlp1.0.weight", "sound_projection.norm.weight"],
    };
    let mut cases = Cases::default();
    cases.check("omni", || check((NEMOTRON, omni), &Value::Null, |_| Ok(None), device).map(drop));
    for (name, quantization, rules) in [
        (QWEN, &Value::Null, &[][..]),
        (GEMMA, &Value::Null, &[]),
        (QWEN_MOE, &blocks, in_blocks),
        ("qwen3_next-mixed", &blocks, in_blocks),
        ("glm4_moe_lite-small", &blocks, in_blocks),
        ("mistral4-small", &mistral, &[("_proj", FP8)]),
        ("ministral3-sliding", &mistral, &[("_proj", FP8)]),
        (GEMMA_MOE, &modelopt, &[("experts", NVFP4)]),
        (NEMOTRON, &modelopt, &[(r"layers\.4\.", None), ("(in|out|up|down)_proj", NVFP4)]),
    ] {
        cases.check(name, || {
            check((name, layout(name)), quantization, by_pattern(rules), device).map(drop)
        });
    }
    cases.finish()
}

/// The format that ModelOpt's `settings` give a layer like this one, whatever its numbers.
fn modelopt_format(settings: &Value, layer: &str) -> Result<Option<Format>> {
    let numbers = Regex::new(r"\.\d+")?;
    let layer = numbers.replace_all(layer, "");
    let names = |pattern: &str| match numbers.replace_all(pattern, "").trim_end_matches('*') {
        start if pattern.ends_with('*') => layer.starts_with(start),
        module => layer == module || layer.starts_with(&format!("{module}.")),
    };
    let algorithm = match settings["quantized_layers"].as_object() {
        Some(layers) => {
            layers.iter().find(|(name, _)| names(name)).map(|(_, own)| &own["quant_algo"])
        }
        None => {
            let excluded = settings["exclude_modules"].as_array().into_iter().flatten();
            // These are bare parameters or plain by default, which the lists leave out.
            let mut plain = excluded.filter_map(Value::as_str).chain(["lm_head"]);
            let is_small = layer.ends_with("gate") || layer.ends_with("router.proj");
            (!is_small && !plain.any(names)).then_some(&settings["quant_algo"])
        }
    };
    Ok(algorithm.and_then(|name| if name == "FP8" { FP8 } else { NVFP4 }))
}

/// Reads the folders `OWNER--NAME` in `CANDLE_FP8_CONFIGS`, and the benchmark's Gemma 4.
fn published_configs_load_their_mix_of_formats(device: &Device) -> Result<()> {
    let read = |path: &Path| -> Result<Value> {
        Ok(serde_json::from_slice(
            &std::fs::read(path).with_context(|| path.display().to_string())?,
        )?)
    };
    let mut cases = Cases::default();
    let mut check_mix =
        |source: &str, model: (&str, Layout), quantization: &Value, settings: &Value, count| {
            cases.check(source, || {
                let formats =
                    check(model, quantization, |layer| modelopt_format(settings, layer), device)?;
                ensure!(formats.len() == count, "the layers are in {formats:?}");
                Ok(())
            })
        };
    let gemma = "benches/peers/models/gemma-4-26b-a4b-nvfp4.json";
    let quantization = &read(Path::new(gemma))?["quantization_config"];
    let settings = json!({"quant_algo": "NVFP4", "exclude_modules": quantization["ignore"]});
    let bare = Layout { wrapper: None, renames: &[], others: &[] };
    check_mix(gemma, (GEMMA_MOE, bare), quantization, &settings, 1);
    let root = std::env::var_os("CANDLE_FP8_CONFIGS").filter(|root| !root.is_empty());
    for (source, name, count) in [
        ("nvidia--Qwen3.5-122B-A10B-NVFP4", QWEN_MOE, 1),
        ("nvidia--Qwen3.6-27B-NVFP4", QWEN, 2),
        ("nvidia--Qwen3.6-35B-A3B-NVFP4", QWEN_MOE, 2),
        ("nvidia--Gemma-4-31B-IT-NVFP4", GEMMA, 1),
        ("nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8", NEMOTRON, 1),
        ("nvidia--NVIDIA-Nemotron-3-Ultra-550B-A55B-FP8", NEMOTRON, 1),
        ("nvidia--NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4", NEMOTRON, 2),
    ] {
        let Some(root) = &root else { break };
        let own = read(&Path::new(root).join(source).join("hf_quant_config.json"))?;
        check_mix(source, (name, layout(name)), &own, &own["quantization"], count);
        // Not all of these are plain JSON, and only Nemotron's lack this key.
        if name != NEMOTRON {
            let config = read(&Path::new(root).join(source).join("config.json"))?;
            let quantization = &config["quantization_config"];
            check_mix(source, (name, layout(name)), quantization, &own["quantization"], count);
        }
    }
    cases.finish()
}
