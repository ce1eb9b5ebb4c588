//! A stored tensor that nobody reads is refused or named in a warning, unless it cannot matter.

use super::fixture::{Fixture, LAYER, MOE, Names, WAYS, Way, ensure_warns};
use crate::layers::model::{BF16, Expert, Matrix};
use crate::support::{Cases, ensure_refused, randn};
use anyhow::{Result, ensure};
use candle_core::{DType, Device};
use candle_fp8::models::{Decoder, DecoderConfig};
use candle_fp8::{
    DenseMoe, GatedMlp, MaskedMoe, MoeConfig, MoeSplit, QuantConfig, QuantLinear, Router, Routing,
    Shard, SparseMoe,
};
use candle_nn::{Activation, VarBuilder};
use serde_json::json;
use std::path::Path;

const SIZE: usize = 32;
const MLP: &str = "model.ffn";

type Load = fn(&QuantConfig, VarBuilder<'static>) -> candle_core::Result<()>;

#[derive(Clone, Copy, Debug)]
enum Outcome {
    Refused,
    Warned,
    Quiet,
}
use Outcome::{Quiet, Refused, Warned};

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
        Warned => {
            ensure_warns(&[tensor], || Ok(load(&quant, vb.clone())?))?;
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
        (LINEAR, "model.proj.lora_A.weight", Warned),
        (LINEAR, "model.proj.e_score_correction_bias", Warned),
        (LINEAR, "model.proj.k_scale", Quiet),
        (LINEAR, "model.proj_2.weight", Quiet),
        (FUSED, "model.proj.mystery", Refused),
        (FUSED, "model.norm.weight", Quiet),
        (GATED, "model.ffn.mystery", Refused),
        (GATED, "model.ffn.up_proj.mystery", Refused),
        (GATED, "model.ffn.sub_norm.weight", Warned),
        (SPARSE, "model.mlp.mystery", Refused),
        (SPARSE, "model.mlp.gate.mystery", Refused),
        (SPARSE, "model.mlp.experts.1.norm.weight", Refused),
        (SPARSE, "model.mlp.experts.2.up_proj.weight", Refused),
        (SPARSE, "model.mlp.adapter.weight", Warned),
        (DENSE, "model.mlp.experts.0.up_proj.mystery", Refused),
        (DENSE, "model.mlp.adapter.weight", Warned),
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
        ("model.mlp.shared_expert.down_proj.weight", Warned),
        ("model.mlp.shared_mlp.down_proj.weight", Warned),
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
        ("model.layers.2.input_layernorm.weight", Warned),
        ("score.weight", Warned),
        ("model.layers.2.eh_proj.weight", Quiet),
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

/// Runs itself again as a process of its own, since other tests install a subscriber.
#[test]
fn without_a_subscriber_the_warning_goes_to_stderr() -> Result<()> {
    const CHILD: &str = "CANDLE_FP8_TEST_CHILD";
    const TENSOR: &str = "model.mlp.shared_expert.up_proj.weight";
    if std::env::var_os(CHILD).is_some() {
        let dir = layers_with(TENSOR)?.write()?;
        let (quant, vb) = Way::StockWithHeaders.open(dir.path(), DType::F32, &Device::Cpu)?;
        return Ok(SPARSE(&quant, vb)?);
    }
    let mut child = std::process::Command::new(std::env::current_exe()?);
    let output = child.arg("without_a_subscriber_the_warning").env(CHILD, "1").output()?;
    let stderr = String::from_utf8(output.stderr)?;
    ensure!(output.status.success() && stderr.contains(TENSOR), "stderr holds `{stderr}`");
    Ok(())
}
