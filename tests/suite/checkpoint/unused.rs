//! A stored tensor that nobody reads is refused, unless the caller loads it or it cannot matter.

use super::fixture::{Fixture, LAYER, MOE, Names, WAYS, Way, ensure_warns};
use crate::layers::model::{BF16, Expert, Matrix};
use crate::support::{Cases, ensure_refused, randn};
use anyhow::Result;
use candle_core::{DType, Device};
use candle_fp8::models::{Decoder, DecoderConfig};
use candle_fp8::{
    DenseMoe, GatedMlp, MaskedMoe, MoeConfig, MoeSplit, QuantConfig, QuantLinear, Router, Routing,
    Shard, SparseMoe,
};
use candle_nn::{Activation, VarBuilder};
use serde_json::{Value, json};
use std::path::Path;

const SIZE: usize = 32;
const MLP: &str = "model.ffn";

type Load = fn(&QuantConfig, VarBuilder<'static>) -> candle_core::Result<()>;

#[derive(Clone, Copy, Debug)]
enum Outcome {
    Refused,
    /// Refused, until the caller says that it loads the tensor.
    LeftToCaller,
    Quiet,
}
use Outcome::{LeftToCaller, Quiet, Refused};

fn config() -> MoeConfig {
    MoeConfig::new(SIZE, SIZE, 2, Routing::top_k(1))
}

const LINEAR: Load = |quant, vb| QuantLinear::load(SIZE, SIZE, quant, vb.pp(LAYER)).map(drop);
const FUSED: Load =
    |quant, vb| QuantLinear::load_fused(SIZE, &[("proj", SIZE)], quant, vb.pp("model")).map(drop);
const GATED: Load =
    |quant, vb| GatedMlp::load(SIZE, SIZE, Activation::Silu, quant, vb.pp(MLP)).map(drop);
const SPARSE: Load = |quant, vb| SparseMoe::load(&config(), quant, vb.pp(MOE)).map(drop);
const DENSE: Load = |quant, vb| DenseMoe::load(&config(), quant, vb.pp(MOE)).map(drop);
const MASKED: Load = |quant, vb| MaskedMoe::load(&config(), quant, vb.pp(MOE)).map(drop);
const ROUTER: Load = |quant, vb| Router::load(&config(), quant, vb.pp(MOE)).map(drop);
const SECOND_RANK: Load = |quant, vb| {
    let config = config().with_split(MoeSplit::Experts(Shard::new(1, 2)?));
    SparseMoe::load(&config, quant, vb.pp(MOE)).map(drop)
};

/// A linear layer, an MLP and a MoE layer, and one more tensor.
fn layers_with(extra: &str) -> Result<Fixture> {
    Ok(Fixture::of_layer(json!(null), &Matrix::random(BF16, SIZE, SIZE, 0)?, Names::ModelOpt)?
        .with_mlp(MLP, &Expert::random(BF16, SIZE, SIZE, 0)?, Names::ModelOpt)?
        .with_moe(&Expert::many(BF16, 2, SIZE, SIZE)?, Names::ModelOpt)?
        .with(extra, &randn(2, 0)?))
}

fn ensure_outcome(
    (dir, way): (&Path, Way),
    tensor: &str,
    outcome: Outcome,
    load: impl Fn(&QuantConfig, VarBuilder<'static>) -> candle_core::Result<()>,
) -> Result<()> {
    let (quant, vb) = way.open(dir, DType::F32, &Device::Cpu)?;
    let silent = quant.clone().with_unused_tensor_warnings(false);
    match outcome {
        Refused => ensure_refused(load(&silent, vb), &[tensor]),
        LeftToCaller => {
            ensure_refused(
                load(&quant, vb.clone()),
                &[tensor, "with_unused_tensor_warnings(false)"],
            )?;
            ensure_warns(&[], || Ok(load(&silent, vb)?))
        }
        Quiet => ensure_warns(&[], || Ok(load(&quant, vb)?)),
    }
}

#[test]
fn each_kind_of_layer_accounts_for_the_tensors_under_it() -> Result<()> {
    let mut cases = Cases::default();
    for (load, tensor, outcome) in [
        (LINEAR, "model.proj.mystery", Refused),
        (LINEAR, "model.proj.lora_A.weight", LeftToCaller),
        (LINEAR, "model.proj.e_score_correction_bias", LeftToCaller),
        (LINEAR, "model.proj.k_scale", Quiet),
        (LINEAR, "model.proj_2.weight", Quiet),
        (FUSED, "model.proj.mystery", Refused),
        (FUSED, "model.norm.weight", Quiet),
        (GATED, "model.ffn.mystery", Refused),
        (GATED, "model.ffn.up_proj.mystery", Refused),
        (GATED, "model.ffn.sub_norm.weight", LeftToCaller),
        (SPARSE, "model.mlp.mystery", Refused),
        (SPARSE, "model.mlp.gate.mystery", Refused),
        (SPARSE, "model.mlp.experts.1.norm.weight", Refused),
        (SPARSE, "model.mlp.experts.2.up_proj.weight", Refused),
        (SPARSE, "model.mlp.adapter.weight", LeftToCaller),
        (DENSE, "model.mlp.experts.0.up_proj.mystery", Refused),
        (DENSE, "model.mlp.adapter.weight", LeftToCaller),
        (SECOND_RANK, "model.mlp.experts.0.up_proj.mystery", Quiet),
        (SECOND_RANK, "model.mlp.experts.1.up_proj.mystery", Refused),
        (MASKED, "model.mlp.experts.mystery", Refused),
        (MASKED, "model.mlp.expert_bias", Quiet),
        (ROUTER, "model.mlp.gate.mystery", Refused),
        (ROUTER, "model.mlp.expert_bias", Refused),
        (ROUTER, "model.mlp.experts.mystery", Quiet),
    ] {
        let dir = layers_with(tensor)?.write()?;
        for &way in &WAYS[..2] {
            cases.check(format!("{tensor}, {way:?}"), || {
                ensure_outcome((dir.path(), way), tensor, outcome, load)
            });
        }
    }
    cases.finish()
}

#[test]
fn well_known_names_are_noticed_without_headers_too() -> Result<()> {
    let mut cases = Cases::default();
    for (tensor, outcome) in [
        ("model.mlp.expert_bias", Refused),
        ("model.mlp.moe_statics.e_score_correction_bias", Refused),
        ("model.mlp.shared_expert.down_proj.weight", LeftToCaller),
        ("model.mlp.shared_mlp.down_proj.weight", LeftToCaller),
    ] {
        let dir = layers_with(tensor)?.write()?;
        for way in WAYS {
            cases.check(format!("{tensor}, {way:?}"), || {
                ensure_outcome((dir.path(), way), tensor, outcome, SPARSE)
            });
        }
    }
    cases.finish()
}

#[test]
fn names_that_a_var_builder_renames_count_as_read() -> Result<()> {
    let dir = layers_with("model.other")?.renamed("ffn.up_proj", "ffn.fc").write()?;
    let load = |quant: &QuantConfig, vb: VarBuilder<'static>| {
        GATED(quant, vb.rename_f(|name| name.replace("up_proj", "fc")))
    };
    WAYS.into_iter().try_for_each(|way| ensure_outcome((dir.path(), way), "", Quiet, load))
}

#[test]
fn the_decoder_accounts_for_the_whole_checkpoint() -> Result<()> {
    let source = Path::new("tests/data/mixtral-sliding-bf16");
    let clean = candle_core::safetensors::load(source.join("model.safetensors"), &Device::Cpu)?;
    let config = DecoderConfig::from_dir(source)?;
    let load = |quant: &QuantConfig, vb| Decoder::load(&config, quant, vb).map(drop);
    let mut cases = Cases::default();
    for (tensor, outcome) in [
        ("model.layers.1.post_feedforward_layernorm.weight", Refused),
        ("model.layers.0.input_layernorm.bias", Refused),
        ("model.layers.0.self_attn.sinks", Refused),
        ("model.layers.0.self_attn.q_proj.lora_A.weight", Refused),
        ("model.layers.1.block_sparse_moe.shared_expert.up_proj.weight", Refused),
        ("model.norm.bias", Refused),
        ("model.embed_norm.weight", Refused),
        ("lm_head.mystery", Refused),
        ("model.layers.2.input_layernorm.weight", LeftToCaller),
        ("score.weight", LeftToCaller),
        ("model.layers.2.eh_proj.weight", Quiet),
        ("v_head.summary.weight", Quiet),
        ("mtp.layers.0.norm.weight", Quiet),
        ("model.layers.0.self_attn.k_scale", Quiet),
        ("model.layers.0.self_attn.rotary_emb.inv_freq", Quiet),
        ("model.vision_tower.patch_embed.weight", Quiet),
    ] {
        let (dir, mut tensors) = (tempfile::tempdir()?, clean.clone());
        tensors.insert(tensor.into(), randn(2, 0)?);
        std::fs::copy(source.join("config.json"), dir.path().join("config.json"))?;
        candle_core::safetensors::save(&tensors, dir.path().join("model.safetensors"))?;
        for &way in &WAYS[..2] {
            cases.check(format!("{tensor}, {way:?}"), || {
                ensure_outcome((dir.path(), way), tensor, outcome, load)
            });
        }
    }
    cases.finish()
}

/// A config that counts too few layers runs half a model. One that counts prediction layers does not.
#[test]
fn further_layers_are_refused_unless_they_predict() -> Result<()> {
    const SECOND: &str = "model.layers.1.";
    let source = Path::new("tests/data/mixtral-sliding-bf16");
    let clean: Value = serde_json::from_slice(&std::fs::read(source.join("config.json"))?)?;
    let mut cases = Cases::default();
    for (count_key, extra, ways, outcome) in [
        ("nothing", None, &WAYS[..], LeftToCaller),
        ("num_nextn_predict_layers", None, &WAYS, Quiet),
        ("num_mtp_modules", None, &WAYS, Quiet),
        ("nothing", Some("model.layers.1.eh_proj.weight"), &WAYS, Quiet),
        (
            "num_nextn_predict_layers",
            Some("model.layers.2.eh_proj.weight"),
            &WAYS[..2],
            LeftToCaller,
        ),
    ] {
        let (mut config, mut tensors) = (clean.clone(), Fixture::read(source)?);
        (config["num_hidden_layers"], config[count_key]) = (1.into(), 1.into());
        let config = DecoderConfig::from_json(&config.to_string())?;
        if let Some(name) = extra {
            tensors = tensors.with(name, &randn(2, 0)?);
        }
        let dir = tensors.write()?;
        let load = |quant: &QuantConfig, vb| Decoder::load(&config, quant, vb).map(drop);
        for &way in ways {
            cases.check(format!("{count_key}, {extra:?}, {way:?}"), || {
                ensure_outcome((dir.path(), way), SECOND, outcome, load)
            });
        }
    }
    cases.finish()
}
