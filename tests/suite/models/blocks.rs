//! The MoE block of each family against transformers' output.

use super::for_each_dir;
use crate::checkpoint::fixture::{Fixture, Raw, WAYS, Way, ensure_warns};
use crate::support::{Cases, FORMATS, ensure_close, ensure_refused};
use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::ActivationPolicy::{Auto, Unquantized};
use candle_fp8::{
    DenseMoe, Experts, Format, MlpActivation, MoeConfig, MoeSplit, QuantConfig, Routing,
    ScaledTensor, Scoring, Shard, SparseMoe, ops,
};
use candle_nn::{Activation, VarBuilder};
use safetensors::Dtype;
use serde_json::{Value, json};
use std::path::{Path, PathBuf};

const SHIPPED: &str = "tests/data/blocks";
const LAYER: usize = 1;
const BOUND: f64 = 1e-4;
/// Its tensors are I8, which only the crate's own backend reads.
const DEEPSEEK_V4: &str = "deepseek_v4";

on_every_device!(
    both_layers_match_transformers,
    a_batch_in_bf16_stays_close,
    ranks_add_up,
    the_experts_run_on_the_callers_ids,
    quantized_experts_match_their_values
);

struct Block {
    dir: PathBuf,
    prefix: String,
    x: Tensor,
    y: Tensor,
}

impl Block {
    fn open(dir: &Path) -> Result<Self> {
        let bytes = std::fs::read(dir.join("expected/io.safetensors"))?;
        let (_, header) = safetensors::SafeTensors::read_metadata(&bytes)?;
        let prefix = header.metadata().as_ref().and_then(|notes| notes.get("prefix"));
        let io = candle_core::safetensors::load_buffer(&bytes, &Device::Cpu)?;
        let (x, y) = (io["x"].clone(), io["y"].clone());
        Ok(Self { dir: dir.into(), prefix: prefix.context("no prefix")?.clone(), x, y })
    }

    fn shipped(name: &str) -> Result<Self> {
        Self::open(&Path::new(SHIPPED).join(name))
    }

    fn is(&self, name: &str) -> bool {
        self.dir.ends_with(name)
    }

    fn config(&self) -> Result<MoeConfig> {
        Ok(MoeConfig::from_dir(&self.dir, LAYER)?)
    }

    /// In F32 with unrounded activations, at the block.
    fn source(
        &self,
        way: Way,
        dir: &Path,
        device: &Device,
    ) -> Result<(QuantConfig, VarBuilder<'static>)> {
        let (quant, vb) = way.open(dir, DType::F32, device)?;
        Ok((quant.with_policy(Unquantized), vb.pp(&self.prefix)))
    }

    /// The output of the sparse layer, with the tensors in `dir`. Loading must not warn.
    fn run(&self, config: &MoeConfig, dir: &Path, device: &Device) -> Result<Tensor> {
        let (quant, vb) = self.source(Way::OwnBackend, dir, device)?;
        let moe = ensure_warns(&[], || Ok(SparseMoe::load(config, &quant, vb)?))?;
        Ok(self.x.to_device(device)?.apply(&moe)?)
    }

    fn run_copy(&self, tensors: &Fixture, device: &Device) -> Result<Tensor> {
        self.run(&self.config()?, tensors.write()?.path(), device)
    }

    /// By experts over three ranks, and by width over two unless the width is one MXFP4 block.
    fn ensure_ranks_add_up(
        &self,
        dir: &Path,
        is_mxfp4: bool,
        expected: &Tensor,
        device: &Device,
    ) -> Result<()> {
        let splits = [(MoeSplit::Experts as fn(Shard) -> MoeSplit, 3), (MoeSplit::Width, 2)];
        let config = self.config()?;
        let is_one_block = is_mxfp4 && config.expert_width() == 32;
        for &(split, world) in &splits[..if is_one_block { 1 } else { 2 }] {
            let part = |rank| {
                self.run(&config.clone().with_split(split(Shard::new(rank, world)?)), dir, device)
            };
            let parts = (0..world).map(part).collect::<Result<Vec<_>>>()?;
            ensure_close(&Tensor::stack(&parts, 0)?.sum(0)?, expected, BOUND)?;
        }
        Ok(())
    }
}

fn for_each_block(body: impl Fn(&Block) -> Result<()>) -> Result<()> {
    for_each_dir(SHIPPED, "CANDLE_FP8_BLOCKS", |dir| body(&Block::open(dir)?))
}

fn both_layers_match_transformers(device: &Device) -> Result<()> {
    for_each_block(|block| {
        let (config, x) = (block.config()?, block.x.to_device(device)?);
        for &way in if block.is(DEEPSEEK_V4) { &WAYS[..1] } else { &WAYS } {
            let (quant, vb) = block.source(way, &block.dir, device)?;
            let sparse = ensure_warns(&[], || Ok(SparseMoe::load(&config, &quant, vb.clone())?))?;
            ensure!(sparse.experts().is_grouped(), "the experts are not grouped");
            ensure_close(&x.apply(&sparse)?, &block.y, BOUND)?;
            ensure_close(&x.narrow(0, 0, 1)?.apply(&sparse)?, &block.y.narrow(0, 0, 1)?, BOUND)?;
            ensure_close(&x.apply(&DenseMoe::load(&config, &quant, vb)?)?, &block.y, BOUND)?;
        }
        Ok(())
    })
}

fn a_batch_in_bf16_stays_close(device: &Device) -> Result<()> {
    for_each_block(|block| {
        let (quant, vb) = block.source(Way::OwnBackend, &block.dir, device)?;
        let moe = SparseMoe::load(&block.config()?, &quant.with_policy(Auto), vb)?;
        let x = block.x.repeat((6, 1))?.to_dtype(DType::BF16)?.to_device(device)?;
        // DeepSeek-V4's scheme allows FP8 activations in both products, and the others only BF16.
        let bound = if block.is(DEEPSEEK_V4) { 0.06 } else { 0.01 };
        ensure_close(&x.apply(&moe)?, &block.y.repeat((6, 1))?, bound)
    })
}

fn ranks_add_up(device: &Device) -> Result<()> {
    for_each_block(|block| {
        let is_mxfp4 = block.is("gpt_oss") || block.is(DEEPSEEK_V4);
        block.ensure_ranks_add_up(&block.dir, is_mxfp4, &block.y, device)
    })
}

/// The routed and the shared experts are the whole block, and the routed ones need no router.
fn the_experts_run_on_the_callers_ids(device: &Device) -> Result<()> {
    for_each_block(|block| {
        let (config, x) = (block.config()?, block.x.to_device(device)?);
        let (quant, vb) = block.source(Way::OwnBackend, &block.dir, device)?;
        let moe = SparseMoe::load(&config, &quant, vb)?;
        let (weights, ids) = moe.router().route(&x.apply(moe.router())?)?;
        let no_ids = Tensor::full(u32::MAX, ids.shape(), device)?;
        let shared = moe.forward_with_routes(&x, &no_ids, &weights)?;

        let mut tensors = Fixture::read(&block.dir)?;
        tensors.tensors.retain(|name, _| name.contains(".experts.") || name.contains("latent"));
        let dir = tensors.write()?;
        let (quant, vb) = block.source(Way::OwnBackend, dir.path(), device)?;
        let experts = ensure_warns(&[], || Ok(Experts::load(&config, &quant, vb)?))?;
        let sizes = (experts.hidden_size(), experts.expert_width(), experts.ids());
        ensure!(sizes == (x.dim(1)?, config.expert_width(), 0..config.experts()), "{sizes:?}");
        // What no id chooses, such as the bias of a latent projection, is in both terms.
        let unrouted = experts.forward(&x, &no_ids, &weights)?;
        let routed = (experts.forward(&x, &ids, &weights)? - unrouted)?;
        ensure_close(&(routed + shared)?, &block.y, BOUND)
    })
}

/// With the MXFP4 experts of gpt-oss and DeepSeek-V4 as transformers saves them unquantized.
fn without_mxfp4(mut tensors: Fixture) -> Result<Fixture> {
    let values = |codes, scales| {
        ops::dequantize(&ScaledTensor::new(Format::Mxfp4, codes, scales, None)?, DType::F32)
    };
    for name in Vec::from_iter(tensors.tensors.keys().cloned()) {
        if let Some(stack) = name.strip_suffix("_blocks") {
            let scales = format!("{stack}_scales");
            let matrices =
                values(tensors.tensor(&name)?.flatten_from(2)?, tensors.tensor(&scales)?)?;
            tensors = tensors.without(&name).without(&scales);
            tensors = tensors.with(stack, &matrices.t()?.contiguous()?);
        } else if let Some(layer) = name.strip_suffix(".scale") {
            let (weight, as_bytes) =
                (format!("{layer}.weight"), |raw: &mut Raw| raw.dtype = Dtype::U8);
            tensors = tensors.edit(&weight, as_bytes).edit(&name, as_bytes);
            let matrix = values(tensors.tensor(&weight)?, tensors.tensor(&name)?)?;
            tensors = tensors.without(&name).with(weight, &matrix);
        }
    }
    Ok(tensors)
}

/// `plain` with its routed experts in `format`, and with the values that those stand for. They are
/// quantized where they lie, be that in a transposed or an interleaved stack.
fn with_experts_in(format: Format, plain: &Fixture, is_transposed: bool) -> Result<[Fixture; 2]> {
    let config = match format {
        Format::Fp8Block { rows, cols } => {
            json!({"quant_method": "fp8", "weight_block_size": [rows, cols]})
        }
        Format::Nvfp4 => json!({"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}),
        Format::Mxfp8 | Format::Mxfp4 => json!({"quant_method": format.to_string()}),
        _ => json!({"quant_method": "fp8"}),
    };
    let turn = |tensor: &Tensor| {
        if is_transposed && tensor.rank() == 3 {
            tensor.t()?.contiguous()
        } else {
            Ok(tensor.clone())
        }
    };
    let (mut codes, mut values) = (Fixture { config, ..plain.clone() }, plain.clone());
    let is_weight = |name: &&String| name.contains(".experts.") && !name.ends_with("bias");
    for name in plain.tensors.keys().filter(is_weight) {
        let weight = ops::quantize(&turn(&plain.tensor(name)?)?, format)?;
        values = values.with(name, &turn(&ops::dequantize(&weight, DType::F32)?)?);
        let scale =
            format!("{name}{}", if name.ends_with(".weight") { "_scale" } else { "_weight_scale" });
        codes = codes.with(name, &turn(weight.codes())?).with(&scale, &turn(weight.scales())?);
        if let Some(global) = weight.global_scale() {
            codes = codes.with(format!("{scale}_2"), global);
        }
    }
    Ok([codes, values])
}

fn quantized_experts_match_their_values(device: &Device) -> Result<()> {
    for_each_block(|block| {
        let plain = without_mxfp4(Fixture::read(&block.dir)?)?;
        ensure_close(&block.run_copy(&plain, device)?, &block.y, BOUND)?;
        let is_transposed = block.is("gpt_oss") || block.is("llama4_text");
        let (config, x) = (block.config()?, block.x.to_device(device)?);
        let mut cases = Cases::default();
        for format in FORMATS.into_iter().chain([Format::Fp8Block { rows: 16, cols: 16 }]) {
            cases.check(format, || {
                let [codes, values] = with_experts_in(format, &plain, is_transposed)?;
                let (dir, expected) = (codes.write()?, block.run_copy(&values, device)?);
                let (quant, vb) = block.source(Way::StockWithHeaders, dir.path(), device)?;
                let sparse = SparseMoe::load(&config, &quant, vb.clone())?;
                ensure!(sparse.experts().is_grouped() && sparse.experts().format().is_some());
                ensure_close(&x.apply(&sparse)?, &expected, BOUND)?;
                ensure_close(&x.apply(&DenseMoe::load(&config, &quant, vb)?)?, &expected, BOUND)?;
                block.ensure_ranks_add_up(dir.path(), format == Format::Mxfp4, &expected, device)
            });
        }
        cases.finish()
    })
}

#[test]
fn a_config_by_hand_can_say_all_that_a_family_does() -> Result<()> {
    let (top_3, sized) = (Routing::top_k(3), |routing| MoeConfig::new(32, 32, 6, routing));
    let scaled = top_3.with_renormalize(true).with_scaling_factor(1.5);
    let clamped = MlpActivation::new(Activation::Silu).with_limit(1.5);
    let table = [
        (
            "qwen2_moe",
            sized(top_3)
                .with_shared_width(64)
                .with_shared_name("shared_expert")
                .with_shared_gate("shared_expert_gate"),
        ),
        (
            "gpt_oss",
            sized(top_3.with_renormalize(true))
                .with_activation(clamped.with_alpha(1.702).with_up_offset(1.))
                .with_interleaved_gate_up(true)
                .with_expert_bias(true),
        ),
        (
            DEEPSEEK_V4,
            sized(scaled.with_scoring(Scoring::SqrtSoftplus))
                .with_activation(clamped)
                .with_shared_width(32)
                .with_correction_bias_name("gate.bias"),
        ),
        (
            "nemotron_h-latent",
            sized(scaled.with_scoring(Scoring::Sigmoid).with_groups(3, 2))
                .with_activation(Activation::Relu2)
                .with_gate_projection(false)
                .with_shared_width(64)
                .with_latent_projections(64, "fc1_latent_proj", "fc2_latent_proj"),
        ),
    ];
    let mut cases = Cases::default();
    for (name, config) in table {
        cases.check(name, || {
            let block = Block::shipped(name)?;
            ensure_close(&block.run(&config, &block.dir, &Device::Cpu)?, &block.y, BOUND)
        });
    }
    cases.finish()
}

#[test]
fn a_plain_config_never_drops_part_of_a_block_in_silence() -> Result<()> {
    let mut cases = Cases::default();
    for (name, tensor) in [
        ("qwen2_moe", "shared_expert.down_proj"),
        ("qwen3_next", "shared_expert"),
        ("llama4_text", "shared_expert.down_proj"),
        ("lfm2_moe", "expert_bias"),
        ("hy_v3", "gate"),
        ("ernie4_5_moe", "moe_statics"),
        ("gpt_oss", "gate_up_proj_bias"),
    ] {
        cases.check(name, || {
            let block = Block::shipped(name)?;
            let (quant, vb) = block.source(Way::StockWithHeaders, &block.dir, &Device::Cpu)?;
            let config = MoeConfig::new(32, 32, 6, Routing::top_k(3));
            ensure_refused(SparseMoe::load(&config, &quant, vb), &[tensor])
        });
    }
    cases.finish()
}

#[test]
fn a_family_loads_under_the_names_that_transformers_has_in_memory() -> Result<()> {
    let mut cases = Cases::default();
    for (name, renames) in [
        (
            "hy_v3",
            &[
                ("router.gate", "gate"),
                ("expert_bias", "e_score_correction_bias"),
                ("shared_mlp", "shared_experts"),
            ][..],
        ),
        ("ernie4_5_moe", &[("moe_statics", "gate.moe_statics")]),
        (DEEPSEEK_V4, &[("gate.bias", "gate.e_score_correction_bias")]),
    ] {
        cases.check(name, || {
            let block = Block::shipped(name)?;
            let renamed = renames
                .iter()
                .fold(Fixture::read(&block.dir)?, |tensors, (from, to)| tensors.renamed(from, to));
            ensure_close(&block.run_copy(&renamed, &Device::Cpu)?, &block.y, BOUND)
        });
    }
    cases.finish()
}

#[test]
fn a_block_that_contradicts_its_family_is_refused() -> Result<()> {
    let mut cases = Cases::default();
    for (name, extra, missing) in [
        ("qwen2_moe", "adapter.weight", "shared_expert_gate.weight"),
        ("mistral4", "gate.e_score_correction_bias", "shared_experts.up_proj.weight"),
        ("glm4_moe", "gate.bias", "gate.e_score_correction_bias"),
        ("gpt_oss", "experts.norm.weight", "router.bias"),
        ("nemotron_h", "experts.0.gate_proj.weight", "experts.5.up_proj.weight"),
    ] {
        cases.check(name, || {
            let block = Block::shipped(name)?;
            let (clean, ones) =
                (Fixture::read(&block.dir)?, Tensor::ones(6, DType::F32, &Device::Cpu)?);
            let run = |tensors: Fixture| {
                block.run_copy(&tensors, &Device::Cpu).map_err(candle_core::Error::msg)
            };
            ensure_refused(
                run(clean.clone().with(format!("{}.{extra}", block.prefix), &ones)),
                &[extra],
            )?;
            ensure_refused(run(clean.without(missing)), &[missing])
        });
    }
    cases.finish()
}

#[test]
fn a_stock_var_builder_is_told_that_i8_needs_a_checkpoints() -> Result<()> {
    let block = Block::shipped(DEEPSEEK_V4)?;
    WAYS[1..].iter().try_for_each(|&way| {
        let (quant, vb) = block.source(way, &block.dir, &Device::Cpu)?;
        ensure_refused(
            SparseMoe::load(&block.config()?, &quant, vb),
            &["w1.weight", "I8", "Checkpoint"],
        )
    })
}

/// The block's modules lie among the layer's, and its experts' factors may be negative.
#[test]
fn gemmas_block_is_its_experts_under_its_router() -> Result<()> {
    let (dir, layer) = (Path::new("tests/data/models/gemma4_text-experts"), "model.layers.1");
    let (config, x) = (MoeConfig::from_dir(dir, 1)?, crate::support::randn((5, 32), 0)?);
    for (factors, format) in [
        ([0.5f32, 2., 1., 3.], None),
        ([0.5, 2., 1., 3.], Some(Format::Nvfp4)),
        ([-1., 2., 0., 3.], Some(Format::FP8_BLOCK)),
    ] {
        let factors = Tensor::new(&factors, &Device::Cpu)?;
        let copy = Fixture::read(dir)?
            .with(format!("{layer}.router.per_expert_scale"), &factors)
            .write()?;
        let (quant, vb) = Way::OwnBackend.open(copy.path(), DType::F32, &Device::Cpu)?;
        let (quant, vb) =
            (quant.with_policy(Unquantized).with_quantize_on_load(format), vb.pp(layer));
        let normed =
            candle_nn::ops::rms_norm(&x, &(vb.get(32, "router.scale")? / 32f64.sqrt())?, 1e-6)?;
        let logits = normed.matmul(&vb.get((4, 32), "router.proj.weight")?.t()?)?;
        let (weights, ids) = candle_fp8::ops::route(&logits, &config.routing(), None)?;
        let scaled = (&weights * factors.index_select(&ids.flatten_all()?, 0)?.reshape((5, 2))?)?;
        let plain = MoeConfig::new(32, 16, 4, config.routing())
            .with_activation(candle_nn::Activation::GeluPytorchTanh);
        let expected = Experts::load(&plain, &quant, vb.clone())?.forward(&x, &ids, &scaled)?;
        ensure_close(&x.apply(&SparseMoe::load(&config, &quant, vb.clone())?)?, &expected, BOUND)?;
        ensure_close(
            &Experts::load(&config, &quant, vb)?.forward(&x, &ids, &weights)?,
            &expected,
            BOUND,
        )?;
    }
    Ok(())
}

#[test]
fn from_dir_knows_which_layers_have_experts() -> Result<()> {
    let (dir, mut cases) = (tempfile::tempdir()?, Cases::default());
    let of = |model_type: &str, mut keys: Value| {
        keys["model_type"] = model_type.into();
        keys
    };
    for (config, sparse, other, word) in [
        (of("deepseek_v32", json!({})), 3, 2, "dense"),
        (of("glm_moe_dsa", json!({"mlp_layer_types": ["sparse", "dense"]})), 0, 1, "dense"),
        (of(DEEPSEEK_V4, json!({"num_hash_layers": 1})), 1, 0, "token id"),
        (of("llama4", json!({"text_config": {"interleave_moe_layer_step": 2}})), 1, 2, "dense"),
        (of("kimi_k25", json!({"text_config": {"model_type": "kimi_k2"}})), 3, 61, "no layer 61"),
        (of("nemotron_h", json!({"hybrid_override_pattern": "M*E"})), 2, 1, "dense"),
        (of("ernie4_5_moe", json!({"moe_layer_end_index": 4})), 4, 5, "dense"),
        (
            of("minimax_m3_vl_text", json!({"moe_layer_freq": [0, 1], "hidden_act": "swigluoai"})),
            1,
            0,
            "dense",
        ),
        (of("qwen3_next", json!({"mlp_only_layers": [7]})), 6, 7, "dense"),
        (of("glm4_moe_lite", json!({})), 1, 0, "dense"),
        (of("lfm2_moe", json!({})), 2, 1, "dense"),
        (of("hy_v3", json!({})), 1, 0, "dense"),
    ] {
        cases.check(&config, || {
            std::fs::write(dir.path().join("config.json"), config.to_string())?;
            MoeConfig::from_dir(&dir, sparse)?;
            ensure_refused(MoeConfig::from_dir(&dir, other), &["config.json", word])
        });
    }
    cases.finish()?;
    std::fs::write(dir.path().join("config.json"), of("jamba", json!({})).to_string())?;
    ensure_refused(MoeConfig::from_dir(&dir, 0), &["`jamba` is not supported"])
}
