//! Every layout of experts gives the layer that separate tensors give.

use super::fixture::{
    Fixture, MOE, Names, Way, ensure_warns, fp8_block_config, fp8_static_config, groups_config,
    modelopt_config,
};
use crate::layers::model::{BF16, BLOCK, CHANNEL, Expert, MXFP4, MXFP8, NVFP4, STATIC, tokens};
use crate::support::{Cases, ensure_close, ensure_refused, randn};
use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_fp8::{
    ActivationPolicy, Fp8SparseMoe, GatedMlp, MaskedMoe, MoeConfig, Routing, SparseMoe,
};
use candle_nn::Activation;
use serde_json::json;

const EXPERTS: usize = 3;
const HIDDEN: usize = 256;
const WIDTH: usize = 128;
const POLICY: ActivationPolicy = ActivationPolicy::Checkpoint;

fn config() -> MoeConfig {
    MoeConfig::new(HIDDEN, WIDTH, EXPERTS, Routing::top_k(2))
}

fn bf16_fixture() -> Result<Fixture> {
    Fixture::new(json!(null))
        .with_moe(&Expert::many(BF16, EXPERTS, HIDDEN, WIDTH)?, Names::ModelOpt)
}

/// `other` under `other_config` gives what `separate` gives.
fn ensure_same_layer(separate: &Fixture, other: &Fixture, other_config: &MoeConfig) -> Result<()> {
    let (x, dir) = (tokens(9, HIDDEN, DType::F32)?, separate.write()?);
    let (quant, vb) = Way::OwnBackend.open(dir.path(), DType::F32, &Device::Cpu)?;
    let expected = x.apply(&SparseMoe::load(&config(), &quant.with_policy(POLICY), vb.pp(MOE))?)?;
    other.for_each_way(POLICY, &Device::Cpu, |quant, vb| {
        let moe = ensure_warns(&[], || Ok(SparseMoe::load(other_config, quant, vb.pp(MOE))?))?;
        ensure_close(&x.apply(&moe)?, &expected, 1e-6)
    })
}

/// Joins each expert's tensors into stacks, under the names that `rename(stack, suffix)` gives.
fn stacked(
    separate: &Fixture,
    is_transposed: bool,
    rename: impl Fn(&str, &str) -> String,
) -> Result<Fixture> {
    let mut fixture = separate.clone();
    fixture.tensors.retain(|name, _| !name.contains(".experts."));
    let first = format!("{MOE}.experts.0.down_proj.");
    for suffix in separate.tensors.keys().filter_map(|name| name.strip_prefix(&first)) {
        for (stack, parts) in
            [("gate_up_proj", &["gate_proj", "up_proj"][..]), ("down_proj", &["down_proj"])]
        {
            let mut matrices = Vec::new();
            for expert in 0..EXPERTS {
                let part = |part| {
                    let tensor =
                        separate.tensor(&format!("{MOE}.experts.{expert}.{part}.{suffix}"))?;
                    anyhow::Ok(if tensor.rank() == 0 { tensor.unsqueeze(0)? } else { tensor })
                };
                let matrix = Tensor::cat(&parts.iter().map(part).collect::<Result<Vec<_>>>()?, 0)?;
                matrices.push(if is_transposed && matrix.rank() == 2 {
                    matrix.t()?.contiguous()?
                } else {
                    matrix
                });
            }
            fixture = fixture
                .with(format!("{MOE}.{}", rename(stack, suffix)), &Tensor::stack(&matrices, 0)?);
        }
    }
    Ok(fixture)
}

#[test]
fn stacks_in_every_format_and_spelling() -> Result<()> {
    let module = |stack: &str, suffix: &str| format!("experts.{stack}.{suffix}");
    let granite = |stack: &str, suffix: &str| {
        format!("{}_linear.{suffix}", if stack == "down_proj" { "output" } else { "input" })
    };
    let bare = |stack: &str, suffix: &str| match suffix {
        "weight" | "weight_packed" => format!("experts.{stack}"),
        "weight_scale_inv" => format!("experts.{stack}_scale_inv"),
        _ => format!("experts.{stack}_{suffix}"),
    };
    let mut cases = Cases::default();
    for (scheme, quant, names) in [
        (BF16, json!(null), Names::ModelOpt),
        (BLOCK, fp8_block_config(), Names::DeepSeek),
        (STATIC, fp8_static_config(), Names::DeepSeek),
        (CHANNEL, json!({"quant_method": "fbgemm_fp8"}), Names::ModelOpt),
        (MXFP8, modelopt_config("MXFP8"), Names::ModelOpt),
        (NVFP4, modelopt_config("NVFP4"), Names::ModelOpt),
        (NVFP4, groups_config(json!({"NVFP4": ["Linear"]})), Names::CompressedTensors),
        (MXFP4, groups_config(json!({"MXFP4": ["Linear"]})), Names::CompressedTensors),
    ] {
        let separate =
            Fixture::new(quant).with_moe(&Expert::many(scheme, EXPERTS, HIDDEN, WIDTH)?, names)?;
        for (layout, other) in [
            ("modules", stacked(&separate, false, module)?),
            (
                "Granite",
                stacked(&separate, false, granite)?.renamed("mlp.gate.", "mlp.router.layer."),
            ),
            ("bare parameters", stacked(&separate, false, bare)?),
            ("transposed", stacked(&separate, true, bare)?.renamed("mlp.gate.", "mlp.router.")),
        ] {
            cases.check(format!("{}, {names:?}, {layout}", scheme.0), || {
                ensure_same_layer(&separate, &other, &config())
            });
        }
    }
    cases.finish()
}

#[test]
fn names_are_found_or_configured() -> Result<()> {
    let separate = bf16_fixture()?;
    let mixtral = separate
        .clone()
        .renamed("gate_proj", "w1")
        .renamed("up_proj", "w3")
        .renamed("down_proj", "w2");
    ensure_same_layer(&separate, &mixtral, &config())?;
    let own = mixtral.renamed("experts.", "ffn_").renamed("mlp.gate", "mlp.switch");
    let named = config().with_router_name("switch").with_expert_names(
        "ffn_{}.w1",
        "ffn_{}.w3",
        "ffn_{}.w2",
    );
    ensure_same_layer(&separate, &own, &named)
}

#[test]
fn shared_experts_of_no_width_count_as_none() -> Result<()> {
    let mut empty = bf16_fixture()?;
    for (name, dims) in [("gate", (0, HIDDEN)), ("up", (0, HIDDEN)), ("down", (HIDDEN, 0))] {
        let weight = Tensor::zeros(dims, DType::BF16, &Device::Cpu)?;
        empty = empty.with(format!("{MOE}.shared_experts.{name}_proj.weight"), &weight);
    }
    ensure_same_layer(&bf16_fixture()?, &empty, &config())
}

#[test]
fn the_stored_bias_of_an_expert_is_used() -> Result<()> {
    let (bias, x) = (randn(HIDDEN, 0)?, Tensor::zeros((1, HIDDEN), DType::F32, &Device::Cpu)?);
    let fixture = bf16_fixture()?.with(format!("{MOE}.experts.1.down_proj.bias"), &bias);
    fixture.for_each_way(POLICY, &Device::Cpu, |quant, vb| {
        let moe = ensure_warns(&[], || Ok(SparseMoe::load(&config(), quant, vb.pp(MOE))?))?;
        let (rows, counts) =
            (x.broadcast_left(EXPERTS)?, Tensor::new(&[1u32; EXPERTS], &Device::Cpu)?);
        let masked =
            MaskedMoe::load(&config(), quant, vb.pp(MOE))?.forward(&rows, &counts, DType::F32)?;
        ensure_close(&masked.get(1)?, &bias.unsqueeze(0)?, 1e-6)?;
        ensure_refused(
            SparseMoe::load(&config().with_expert_bias(true), quant, vb.pp(MOE)),
            &["experts.0.gate_proj.bias is missing"],
        )?;
        ensure_close(&x.apply(&moe)?, &(bias.unsqueeze(0)? / 3.)?, 1e-6)
    })
}

#[test]
fn the_masked_layer_loads_the_same_experts() -> Result<()> {
    let fixture = Fixture::new(modelopt_config("NVFP4"))
        .with_moe(&Expert::many(NVFP4, EXPERTS, HIDDEN, WIDTH)?, Names::ModelOpt)?;
    fixture.for_each_way(ActivationPolicy::Unquantized, &Device::Cpu, |quant, vb| {
        let (x, counts) =
            (randn((EXPERTS, 4, HIDDEN), 0)?, Tensor::new(&[0u32, 1, 4], &Device::Cpu)?);
        let y = MaskedMoe::load(&config(), quant, vb.pp(MOE))?.forward(&x, &counts, DType::F32)?;
        let last =
            GatedMlp::load(HIDDEN, WIDTH, Activation::Silu, quant, vb.pp(MOE).pp("experts.2"))?;
        ensure_close(&y.get(2)?, &x.get(2)?.apply(&last)?, 1e-5)
    })
}

#[test]
fn a_layer_that_contradicts_its_config_is_refused() -> Result<()> {
    let (clean, sized) = (bf16_fixture()?, |width, experts, routing| {
        MoeConfig::new(HIDDEN, width, experts, routing)
    });
    let shared = clean.clone().with_mlp(
        &format!("{MOE}.shared_experts"),
        &Expert::random(BF16, HIDDEN, 64, 0)?,
        Names::ModelOpt,
    )?;
    let twice =
        clean.clone().with(format!("{MOE}.experts.0.w1.weight"), &randn((WIDTH, HIDDEN), 0)?);
    let bare = stacked(&clean, false, |stack, _| format!("experts.{stack}"))?;
    let table: [(&Fixture, MoeConfig, &[&str]); 12] = [
        (&clean, sized(WIDTH, 3, Routing::top_k(4)), &[MOE, "top-k of 4"]),
        (&clean, sized(WIDTH, 3, Routing::top_k(1).with_groups(2, 1)), &["2 groups", "divisor"]),
        (&clean, sized(WIDTH, 2, Routing::top_k(1)), &["mlp.gate.weight", "[3, 256]", "[2, 256]"]),
        (&clean, sized(WIDTH, usize::MAX, Routing::top_k(1)), &["expected 1 to 2048"]),
        (&clean, sized(0, 3, Routing::top_k(1)), &["expected sizes from 1"]),
        (&bare, sized(usize::MAX, 3, Routing::top_k(1)), &["expected sizes from 1"]),
        (&clean, config().with_correction_bias(true), &["gate.e_score_correction_bias"]),
        (&clean, config().with_shared_width(64), &["shared_experts"]),
        (&shared, config(), &["shared_experts", "their width"]),
        (&twice, config(), &["both", "gate_proj", "w1"]),
        (&clean.clone().without("2.up_proj.weight"), config(), &["experts.2.up_proj.weight"]),
        (
            &bare.clone().with(format!("{MOE}.experts.down_proj_bias"), &randn((3, HIDDEN), 0)?),
            config(),
            &["down_proj_bias"],
        ),
    ];
    let mut cases = Cases::default();
    for (fixture, config, words) in table {
        cases.check(words[0], || {
            fixture.for_each_way(POLICY, &Device::Cpu, |quant, vb| {
                ensure_refused(SparseMoe::load(&config, quant, vb.pp(MOE)), words)
            })
        });
    }
    cases.check("FP8 only", || {
        clean.for_each_way(POLICY, &Device::Cpu, |quant, vb| {
            ensure_refused(
                Fp8SparseMoe::load(&config(), quant, vb.pp(MOE)),
                &["experts.0.gate_proj", "expected FP8"],
            )
        })
    });
    cases.finish()
}
