//! A model of Qwen3-30B-A3B's size with random weights.
//!
//! The checkpoint on disk has one layer with one expert, and a renaming `VarBuilder` serves it for
//! all. Every layer and expert is still packed into memory of its own.

use crate::common::{ModelArgs, open};
use crate::dialect;
use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_fp8::Format;
use candle_fp8::models::Decoder;
use serde_json::json;
use std::collections::HashMap;
use std::path::Path;

pub const LAYERS: usize = 48;
const VOCABULARY: usize = 151936;
const HIDDEN: usize = 2048;
const EXPERTS: usize = 128;
const WIDTH: usize = 768;
const HEAD: usize = 128;
const HEADS: usize = 32;
const KV_HEADS: usize = 4;

pub fn load(
    layers: usize,
    format: Format,
    options: &ModelArgs,
    device: &Device,
) -> Result<Decoder> {
    let dir = tempfile::tempdir()?;
    let config = json!({
        "model_type": "qwen3_moe", "num_hidden_layers": layers, "vocab_size": VOCABULARY,
        "hidden_size": HIDDEN, "moe_intermediate_size": WIDTH, "head_dim": HEAD,
        "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS,
        "num_experts": EXPERTS, "num_experts_per_tok": 8, "norm_topk_prob": true,
        "rope_theta": 1e6, "tie_word_embeddings": true,
        "quantization_config": dialect::config(format, &[])?,
    });
    std::fs::write(dir.path().join("config.json"), config.to_string())?;
    write_weights(&dir.path().join("model.safetensors"), format, device)?;

    let checkpoint = open(dir.path())?;
    let quant = checkpoint.quant_config().with_policy(options.activations);
    let vb =
        checkpoint.var_builder(options.dtype(device), &Device::Cpu).rename_f(first_of_its_kind);
    Ok(Decoder::load(&options.config(dir.path())?, &quant, vb.set_device(device.clone()))?)
}

/// The name with 0 for the index of its layer and of its expert.
fn first_of_its_kind(name: &str) -> String {
    let parts = name.split('.').map(|part| if part.parse::<usize>().is_ok() { "0" } else { part });
    parts.collect::<Vec<_>>().join(".")
}

fn write_weights(path: &Path, format: Format, device: &Device) -> Result<()> {
    let random = |rows: usize, cols: usize, size: f32| {
        Tensor::randn(0., size, (rows, cols), device)?
            .to_dtype(DType::BF16)?
            .to_device(&Device::Cpu)
    };
    let ones = |size: usize| Tensor::ones(size, DType::BF16, &Device::Cpu);
    let mut tensors: HashMap<String, Tensor> = [
        ("embed_tokens", random(VOCABULARY, HIDDEN, 1.)?),
        ("norm", ones(HIDDEN)?),
        ("layers.0.input_layernorm", ones(HIDDEN)?),
        ("layers.0.post_attention_layernorm", ones(HIDDEN)?),
        ("layers.0.self_attn.q_norm", ones(HEAD)?),
        ("layers.0.self_attn.k_norm", ones(HEAD)?),
        ("layers.0.mlp.gate", random(EXPERTS, HIDDEN, 0.02)?),
    ]
    .map(|(name, tensor)| (format!("model.{name}.weight"), tensor))
    .into();
    // What the layers add is small beside the embedding, so tokens stay distinct and spread over
    // the experts.
    for (name, rows, cols, size) in [
        ("self_attn.q_proj", HEADS * HEAD, HIDDEN, 0.02),
        ("self_attn.k_proj", KV_HEADS * HEAD, HIDDEN, 0.02),
        ("self_attn.v_proj", KV_HEADS * HEAD, HIDDEN, 0.02),
        ("self_attn.o_proj", HIDDEN, HEADS * HEAD, 1e-4),
        ("mlp.experts.0.gate_proj", WIDTH, HIDDEN, 0.02),
        ("mlp.experts.0.up_proj", WIDTH, HIDDEN, 0.02),
        ("mlp.experts.0.down_proj", HIDDEN, WIDTH, 1e-3),
    ] {
        let name = format!("model.layers.0.{name}");
        let weight = candle_fp8::ops::quantize(&random(rows, cols, size)?, format)?;
        tensors.extend(dialect::tensors(&name, &weight)?);
    }
    Ok(candle_core::safetensors::save(&tensors, path)?)
}
