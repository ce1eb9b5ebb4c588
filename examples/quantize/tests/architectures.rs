//! Models that are no decoders of the usual kind, in candle-transformers' own definitions.

use super::{quantize, tensors, write_folder};
use crate::common;
use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device, Tensor};
use candle_nn::{VarBuilder, VarMap};
use candle_transformers::models::{bert, t5, whisper};
use serde_json::{Value, from_value, json};
use std::collections::HashMap;
use std::path::Path;

/// The same values on every run, within `size` of zero.
pub fn noise(dims: &[usize], size: f64) -> Result<Tensor> {
    let indices = Tensor::arange(0f64, dims.iter().product::<usize>() as f64, &Device::Cpu)?;
    Ok((indices.sqr()?.sin()? * size)?.to_dtype(DType::F32)?.reshape(dims)?)
}

/// BERT's last hidden states, or the logits of the others.
fn output(config: &Value, vb: VarBuilder) -> Result<Tensor> {
    let vocabulary: u32 = from_value(config["vocab_size"].clone())?;
    let ids = (1..25).map(|index| index * 997 % vocabulary);
    let ids = Tensor::from_iter(ids, &Device::Cpu)?.unsqueeze(0)?;
    Ok(match config["model_type"].as_str() {
        Some("bert") => {
            let model = bert::BertModel::load(vb, &from_value(config.clone())?)?;
            model.forward(&ids, &ids.zeros_like()?, None)?
        }
        Some("t5") => t5::T5ForConditionalGeneration::load(vb, &from_value(config.clone())?)?
            .forward(&ids, &ids.narrow(1, 0, 4)?)?,
        Some("whisper") => {
            let mut model = whisper::model::Whisper::load(&vb, from_value(config.clone())?)?;
            let mel = noise(&[1, model.config.num_mel_bins, 64], 1.)?;
            let hidden = model.decoder.forward(&ids, &model.encoder.forward(&mel, true)?, true)?;
            model.decoder.final_linear(&hidden)?
        }
        other => bail!("no model for {other:?}"),
    })
}

/// Writes `source` in `format`, and gives the relative error of the output.
fn error_of(source: &Path, out: &Path, format: &str) -> Result<f32> {
    quantize(source, out, &format!("--format {format}"))?;
    let config = serde_json::from_slice(&std::fs::read(source.join("config.json"))?)?;
    let run = |dir| output(&config, common::open(dir)?.var_builder(DType::F32, &Device::Cpu));
    let expected = run(source)?;
    Ok(((run(out)? - &expected)?.norm()? / expected.norm()?)?.to_scalar()?)
}

#[test]
fn encoders_run_and_keep_their_tables() -> Result<()> {
    let bert = json!({
        "model_type": "bert", "vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 1,
        "num_attention_heads": 2, "intermediate_size": 64, "hidden_act": "gelu",
        "hidden_dropout_prob": 0, "max_position_embeddings": 32, "type_vocab_size": 2,
        "initializer_range": 0.02, "layer_norm_eps": 1e-12, "pad_token_id": 0,
    });
    let t5 = json!({
        "model_type": "t5", "vocab_size": 96, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1,
        "num_heads": 4, "relative_attention_num_buckets": 32, "dropout_rate": 0,
        "layer_norm_epsilon": 1e-6, "initializer_factor": 1, "feed_forward_proj": "gated-gelu",
        "tie_word_embeddings": false, "is_encoder_decoder": true, "pad_token_id": 0,
        "eos_token_id": 1,
    });
    let whisper = json!({
        "model_type": "whisper", "vocab_size": 96, "d_model": 32, "num_mel_bins": 8,
        "max_source_positions": 32, "max_target_positions": 32, "encoder_attention_heads": 2,
        "encoder_layers": 1, "decoder_attention_heads": 2, "decoder_layers": 1,
    });
    for config in [bert, t5, whisper] {
        let (parameters, mut source) = (VarMap::new(), HashMap::new());
        output(&config, VarBuilder::from_varmap(&parameters, DType::F32, &Device::Cpu))?;
        for (name, tensor) in parameters.data().lock().unwrap().iter() {
            source.insert(name.clone(), noise(tensor.dims(), 0.2)?);
        }
        let scratch = tempfile::tempdir()?;
        let dir = write_folder(&scratch.path().join("in"), config.to_string().as_bytes(), &source)?;
        let out = scratch.path().join("out");
        let error = error_of(&dir, &out, "fp8-channel")?;
        ensure!(error > 0. && error < 0.05, "{} is off by {error}", config["model_type"]);
        let written = tensors(out)?;
        for (name, tensor) in &source {
            let tables = ["embed", "shared", "relative_attention_bias", "lm_head"];
            let is_linear = tensor.rank() == 2 && !tables.iter().any(|table| name.contains(table));
            ensure!((written[name].dtype() == DType::F8E4M3) == is_linear, "{name}");
        }
    }
    Ok(())
}

#[test]
fn a_matrix_is_quantized_only_if_it_is_known_for_a_linear_layer() -> Result<()> {
    let quantized = |shapes: &[(&str, &[usize])]| -> Result<Vec<String>> {
        let (scratch, mut source) = (tempfile::tempdir()?, HashMap::new());
        for &(name, dims) in shapes {
            source.insert(name.into(), noise(dims, 1.)?);
        }
        let (dir, out) = (scratch.path().join("in"), scratch.path().join("out"));
        quantize(write_folder(&dir, b"{}", &source)?, &out, "--format fp8-channel")?;
        let mut written = tensors(out)?;
        written.retain(|_, tensor| tensor.dtype() == DType::F8E4M3);
        let mut names = Vec::from_iter(written.into_keys());
        names.sort();
        Ok(names)
    };
    let (matrix, vector) = (&[32, 32][..], &[32][..]);
    let found = quantized(&[
        ("blocks.0.attn.to_q.weight", matrix),
        ("blocks.0.mix.weight", matrix),
        ("blocks.0.mix.bias", vector),
        ("blocks.0.memory.weight", matrix),
        ("blocks.0.attn.rel_pos.weight", matrix),
        ("blocks.0.attn.relative_k.weight", matrix),
        ("layers.0.attn.pos_emb.weight", matrix),
        ("tokens.0.weight", matrix),
        ("visual.blocks.0.qkv.weight", matrix),
    ])?;
    ensure!(found == ["blocks.0.attn.to_q.weight", "blocks.0.mix.weight"], "{found:?}");
    ensure!(quantized(&[("vision_model.layers.0.fc1.weight", matrix)])?.len() == 1);
    let gpt2 = quantized(&[("h.0.mlp.c_fc.weight", &[32, 64]), ("h.0.mlp.c_fc.bias", &[64])]);
    ensure!(gpt2.is_err_and(|error| error.to_string().contains("transposed")));
    Ok(())
}

/// Prints the table of `formats.md`.
#[test]
#[ignore = "needs folders of BERT, T5 or Whisper under CANDLE_FP8_ENCODERS"]
fn published_encoders_stay_close() -> Result<()> {
    let root = std::env::var_os("CANDLE_FP8_ENCODERS").context("CANDLE_FP8_ENCODERS is not set")?;
    for entry in std::fs::read_dir(root)? {
        let source = entry?.path();
        for (format, bound) in [("fp8-channel", 0.15), ("mxfp8", 0.15), ("nvfp4", 0.5)] {
            let error = error_of(&source, tempfile::tempdir()?.path(), format)?;
            println!("{} in {format}: {error:.4}", source.display());
            ensure!(error < bound, "the error is not under {bound}");
        }
    }
    Ok(())
}
