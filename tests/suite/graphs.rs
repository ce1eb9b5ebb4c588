//! Every layer can be captured in a CUDA graph, and replayed with new inputs and new routing.

use crate::adapters::{Lora, adapter_of};
use crate::capture::{capturable_device, capture};
use crate::support::{Cases, FORMATS, randn, values};
use anyhow::{Result, ensure};
use candle_core::cuda::cudarc::driver::sys;
use candle_core::{DType, Device, Module, Tensor};
use candle_fp8::ActivationPolicy::{self, Auto, Checkpoint, Unquantized};
use candle_fp8::{
    Adapters, DenseMoe, Format, GatedMlp, MaskedMoe, MlpActivation, MlpWeights, QuantConfig,
    QuantLinear, Router, Routing, SparseMoe, Weight, ops,
};
use candle_nn::Activation::{Relu2, Silu};
use candle_nn::VarBuilder;
use std::process::Command;

const HIDDEN: usize = 256;
const WIDTH: usize = 128;
const EXPERTS: usize = 6;

fn weight(format: Format, shape: (usize, usize), seed: u64) -> Result<Weight> {
    let weight = Weight::new(ops::quantize(&(randn(shape, seed)? * 0.06)?, format)?);
    Ok(match format {
        Format::Fp8Block { cols, .. } => {
            weight.with_dynamic_input(Format::Fp8Block { rows: 1, cols })
        }
        Format::Nvfp4 => weight.with_calibrated_input(format, 0.005),
        _ => weight.with_dynamic_input(format),
    })
}

fn experts(format: Format) -> Result<Vec<MlpWeights>> {
    let expert = |seed: u64| {
        let wide = |part| weight(format, (WIDTH, HIDDEN), 3 * seed + part);
        Ok(MlpWeights::new(wide(0)?, wide(1)?, weight(format, (HIDDEN, WIDTH), 3 * seed + 2)?))
    };
    (0..EXPERTS as u64).map(expert).collect()
}

fn input(dims: &[usize], seed: u64, device: &Device) -> Result<Tensor> {
    Ok(randn(dims, seed)?.to_dtype(DType::BF16)?.to_device(device)?)
}

/// Captures `layer` on the first set of inputs. Replays on two more must give the bits of eager
/// calls, and so must those of a `Graph`.
fn check_replays(
    inputs: impl Fn(u64) -> Result<Vec<Tensor>>,
    layer: impl Fn(&[Tensor]) -> candle_core::Result<Tensor>,
) -> Result<()> {
    let slots = inputs(0)?;
    let device = slots[0].device();
    // candle uploads the strides of a view, which a graph can take only from this cache.
    let strides = device.as_cuda_device()?.enable_cuda_graph_htod_cache();
    let output = layer(&slots)?.zeros_like()?;
    let graph = capture(device, || output.slice_set(&layer(&slots)?, 0, 0))?;
    drop(strides);
    let mut recorded = ops::Graph::new(device, || layer(&slots));
    recorded.run()?;
    ensure!(recorded.is_recorded(), "there is no graph");
    for seed in 1..=2 {
        let fresh = inputs(seed)?;
        slots.iter().zip(&fresh).try_for_each(|(slot, new)| slot.slice_set(new, 0, 0))?;
        graph.launch()?;
        let (replayed, eager) = (values(&output)?, values(&layer(&fresh)?)?);
        ensure!(eager.iter().any(|&value| value != 0.), "the output is all zeros");
        ensure!(replayed == eager, "replay {seed} differs from an eager call");
        ensure!(values(&recorded.run()?)? == eager, "the graph's run {seed} differs from a call");
    }
    Ok(())
}

fn check_layers(
    format: Format,
    policy: ActivationPolicy,
    device: &Device,
    cases: &mut Cases,
) -> Result<()> {
    let experts = experts(format)?;
    let gate = QuantLinear::new(input(&[EXPERTS, HIDDEN], 7, device)?, None, policy, device)?;
    let router = Router::new(gate, Routing::top_k(2).with_renormalize(true), None)?;
    let bias = input(&[WIDTH], 8, device)?;
    let linear =
        QuantLinear::new(weight(format, (WIDTH, HIDDEN), 9)?, Some(&bias), policy, device)?;
    let mlp = GatedMlp::new(&experts[0], Silu, policy, device)?;
    let sparse =
        SparseMoe::new(router.clone(), &experts, Silu, policy)?.with_shared_expert(mlp.clone());
    let dense = DenseMoe::new(router, &experts, Silu, policy)?;
    let masked = MaskedMoe::new(&experts, Silu, policy, device)?;

    let layers: [(&str, &dyn Module); 4] =
        [("linear", &linear), ("MLP", &mlp), ("sparse MoE", &sparse), ("dense MoE", &dense)];
    for tokens in [1, 16, 300] {
        let label = |name| format!("{name}, {format}, {policy}, {tokens} tokens");
        for (name, layer) in layers {
            let inputs = |seed| Ok(vec![input(&[tokens, HIDDEN], seed, device)?]);
            cases.check(label(name), || check_replays(inputs, |x| layer.forward(&x[0])));
        }
        // Each layer starts before the one before it ends, and the MLP's input is freed between two.
        let chain = |x: &[Tensor]| x[0].apply(&sparse)?.apply(&mlp)?.apply(&mlp)?.apply(&linear);
        let inputs = |seed| Ok(vec![input(&[tokens, HIDDEN], seed, device)?]);
        cases.check(label("a chain"), || check_replays(inputs, chain));
        let inputs = |seed| {
            let count = |expert| ((expert * 101 + seed as usize * 37) % (tokens + 1)) as u32;
            let counts = Tensor::from_iter((0..EXPERTS).map(count), device)?;
            Ok(vec![input(&[EXPERTS, tokens, HIDDEN], seed, device)?, counts])
        };
        let layer = |x: &[Tensor]| masked.forward(&x[0], &x[1], DType::BF16);
        cases.check(label("masked MoE"), || check_replays(inputs, layer));
    }
    Ok(())
}

/// The kernels that one call of `layer` on one BF16 token launches.
fn launches(layer: &dyn Module, device: &Device) -> Result<usize> {
    let x = input(&[1, HIDDEN], 0, device)?;
    layer.forward(&x)?;
    let graph = capture(device, || layer.forward(&x).map(drop))?;
    let (mut nodes, mut count, mut kernels) = ([std::ptr::null_mut(); 64], 64, 0);
    // SAFETY: the graph is alive, and `nodes` has room for `count`.
    unsafe { sys::cuGraphGetNodes(graph.cu_graph(), nodes.as_mut_ptr(), &mut count) }.result()?;
    for &node in &nodes[..count] {
        let mut kind = sys::CUgraphNodeType::CU_GRAPH_NODE_TYPE_EMPTY;
        // SAFETY: the node is one of that graph.
        unsafe { sys::cuGraphNodeGetType(node, &mut kind) }.result()?;
        kernels += usize::from(kind == sys::CUgraphNodeType::CU_GRAPH_NODE_TYPE_KERNEL);
    }
    Ok(kernels)
}

fn check_launches(device: &Device) -> Result<()> {
    let bias = |weight: Weight, len| anyhow::Ok(weight.with_bias(&randn(len, 1)?)?);
    let wide = || weight(Format::FP8_BLOCK, (WIDTH, HIDDEN), 1);
    let down = || weight(Format::FP8_BLOCK, (HIDDEN, WIDTH), 2);
    let biased =
        MlpWeights::new(bias(wide()?, WIDTH)?, bias(wide()?, WIDTH)?, bias(down()?, HIDDEN)?);
    let gpt_oss = MlpActivation::new(Silu).with_limit(7.).with_alpha(1.702).with_up_offset(1.);
    let gate = QuantLinear::new(input(&[1, HIDDEN], 7, device)?, None, Auto, device)?;
    let router = Router::new(gate, Routing::top_k(1).with_weight_on_input(true), None)?;
    for (weights, activation) in [
        (MlpWeights::new(wide()?, wide()?, down()?), Silu.into()),
        (MlpWeights::ungated(wide()?, down()?), Relu2.into()),
        (biased, gpt_oss),
    ] {
        let mlp = |policy| GatedMlp::new(&weights, activation, policy, device);
        let moe = SparseMoe::new(router.clone(), std::slice::from_ref(&weights), activation, Auto)?;
        let found = [
            launches(&mlp(Auto)?, device)?,
            ops::with_kernel("tokens=128", || launches(&mlp(Checkpoint)?, device))?,
            // The router and two products.
            launches(&moe, device)?,
            launches(&moe.with_shared_expert(mlp(Auto)?), device)?,
        ];
        // Only Hopper's FP8 product of 128 tokens can round its own output.
        let rounding = if ops::kernel_variants(device)?[0] == "mma" { 2 } else { 1 };
        ensure!(found == [2, 2 + rounding, 3, 5], "{activation:?}: {found:?}");
    }
    Ok(())
}

fn check_adapter_launches(device: &Device) -> Result<()> {
    let tensors = [("proj.weight".into(), randn((WIDTH, HIDDEN), 0)?)];
    let (vb, adapters) =
        (VarBuilder::from_tensors(tensors.into(), DType::BF16, device), Adapters::new());
    let quant = QuantConfig::default().with_quantize_on_load(Format::FP8_BLOCK);
    let layer = QuantLinear::load(HIDDEN, WIDTH, &quant.with_adapters(&adapters), vb.pp("proj"))?;
    let mut found = vec![launches(&layer, device)?];
    for (name, rank) in [("first", 32), ("second", 5)] {
        adapters.add(
            name,
            &adapter_of(&[("proj", &Lora::random((WIDTH, HIDDEN), rank, 0)?)])?,
            1.,
        )?;
        found.push(launches(&layer, device)?);
    }
    ensure!(found == [1, 2, 2], "{found:?}");
    Ok(())
}

/// Runs the test `name` in a process of its own: a capture fails if any thread synchronizes the
/// context, as other tests do.
fn alone(name: &str, body: impl FnOnce(&Device) -> Result<()>) -> Result<()> {
    const ALONE: &str = "CANDLE_FP8_TEST_ALONE";
    if std::env::var_os(ALONE).is_some() {
        return body(&capturable_device()?);
    }
    let mut again = Command::new(std::env::current_exe()?);
    again.args(["--exact", &format!("graphs::{name}::cuda")]).env(ALONE, "1");
    let report = String::from_utf8(again.output()?.stdout)?;
    ensure!(report.contains("ok. 1 passed"), "{report}");
    Ok(())
}

mod replays_equal_eager_calls {
    use super::*;

    #[test]
    fn cuda() -> Result<()> {
        alone("replays_equal_eager_calls", |device| {
            let mut cases = Cases::default();
            for format in FORMATS {
                for policy in [Auto, Checkpoint, Unquantized] {
                    check_layers(format, policy, device, &mut cases)?;
                }
            }
            cases.finish()
        })
    }
}

mod adapters_add_one_launch {
    #[test]
    fn cuda() -> anyhow::Result<()> {
        super::alone("adapters_add_one_launch", super::check_adapter_launches)
    }
}

mod activations_and_biases_add_no_launch {
    #[test]
    fn cuda() -> anyhow::Result<()> {
        super::alone("activations_and_biases_add_no_launch", super::check_launches)
    }
}
