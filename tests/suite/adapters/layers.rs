//! Layers with adapters, against the sum of the products in F64.

use super::{Lora, adapter_of};
use crate::checkpoint::fixture::{Fixture, LAYER, MOE, Names, Way, fp8_block_config};
use crate::layers::model::{
    BLOCK, CHANNEL, Expert, MAIN_SCHEMES, Matrix, Scheme, product_bound, tokens,
};
use crate::reference::silu;
use crate::support::{
    Cases, DTYPES, ensure_close, ensure_refused, for_each_kernel, relative_error, values, views,
};
use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::{
    ActivationPolicy, Adapters, GatedMlp, MlpActivation, MoeConfig, QuantConfig, QuantLinear,
    Routing, Shard, SparseMoe, ops,
};
use candle_nn::Activation::Silu;
use candle_nn::VarBuilder;
use serde_json::{Value, json};

on_every_device!(
    one_token_and_two_add_their_adapters,
    a_linear_layer_adds_its_adapters,
    an_update_joins_a_product_of_rounded_tokens,
    an_update_joins_short_and_long_rows_with_one_scale,
    each_part_of_a_fused_layer_has_its_own,
    an_mlp_adapts_each_projection_and_its_shards_add_up,
    a_graph_follows_every_change,
    a_refused_change_changes_nothing,
);

/// The layers of `fixture` with unrounded input, and the adapters that they will take.
fn open(
    fixture: &Fixture,
    dtype: DType,
    device: &Device,
) -> Result<(Adapters, QuantConfig, VarBuilder<'static>)> {
    let (adapters, dir) = (Adapters::new(), fixture.write()?);
    let quant = Way::OwnBackend.open(dir.path(), dtype, device)?.0;
    let tensors =
        candle_core::safetensors::load(dir.path().join("model.safetensors"), &Device::Cpu);
    let quant = quant.with_policy(ActivationPolicy::Unquantized).with_adapters(&adapters);
    Ok((adapters, quant, VarBuilder::from_tensors(tensors?, dtype, device)))
}

fn plain() -> Fixture {
    Fixture::new(json!(null))
}

/// Within the error of so many `products` without adapters.
fn ensure_is(found: &Tensor, expected: &[f64], dtype: DType, products: f64) -> Result<()> {
    let error = relative_error(&values(found)?, expected);
    ensure!(error < products * product_bound(found.device(), dtype), "the error is {error:.2e}");
    Ok(())
}

/// A GPU runs these with no call of cuBLAS, so every sanitizer can check them.
fn one_token_and_two_add_their_adapters(device: &Device) -> Result<()> {
    adds_its_adapters(&[1, 2], device)
}

fn a_linear_layer_adds_its_adapters(device: &Device) -> Result<()> {
    adds_its_adapters(&[3, 70], device)
}

fn adds_its_adapters(counts: &[usize], device: &Device) -> Result<()> {
    let mut cases = Cases::default();
    let sizes = MAIN_SCHEMES.map(|scheme| (scheme, (264, 160)));
    // Too odd for vector loads, and wider than one round of a block's warps.
    for (scheme, size) in sizes.into_iter().chain([(CHANNEL, (259, 77)), (CHANNEL, (8, 1096))]) {
        let matrix = Matrix::random(scheme, size.0, size.1, 0)?;
        let fixture = plain().with_layer(LAYER, &matrix, Names::ModelOpt)?;
        let loras = [(Lora::random(size, 3, 0)?, 0.5), (Lora::random(size, 40, 1)?, -1.)];
        for dtype in DTYPES {
            let (adapters, quant, vb) = open(&fixture, dtype, device)?;
            let layer = QuantLinear::load(size.1, size.0, &quant, vb.pp(LAYER))?;
            for (name, (lora, strength)) in ["first", "second"].iter().zip(&loras) {
                adapters.add(name, &adapter_of(&[(LAYER, lora)])?, *strength)?;
            }
            for &count in counts {
                cases.check(format!("{} {size:?}, {count} of {dtype:?}", scheme.0), || {
                    let x = tokens(count, size.1, dtype)?;
                    let mut y = matrix.apply(&values(&x)?, false)?;
                    loras
                        .iter()
                        .try_for_each(|(lora, by)| lora.add_to(&mut y, &values(&x)?, *by))?;
                    let whole = x.to_device(device)?.unsqueeze(0)?;
                    ensure_is(&layer.forward_as(&whole, DType::F32)?, &y, dtype, 1.)?;
                    ensure!(whole.narrow(1, 0, 0)?.apply(&layer)?.dims() == [1, 0, size.0]);
                    let mut inputs =
                        views(&x, device)?.map(|(_, view)| view).into_iter().chain([whole]);
                    inputs.try_for_each(|x| ensure_is(&x.apply(&layer)?, &y, dtype, 1.))
                });
            }
        }
    }
    cases.finish()
}

fn an_update_joins_a_product_of_rounded_tokens(device: &Device) -> Result<()> {
    joins_the_product(fp8_block_config(), BLOCK, (584, 256), device)
}

/// The tensor cores keep the whole sum of a short row, and only parts of a long one's.
fn an_update_joins_short_and_long_rows_with_one_scale(device: &Device) -> Result<()> {
    let config = json!({"quant_method": "fp8", "activation_scheme": "dynamic"});
    [256, 65 * 128]
        .into_iter()
        .try_for_each(|cols| joins_the_product(config.clone(), CHANNEL, (264, cols), device))
}

/// On Hopper the FP8 product adds the update itself. The layer's own output is taken as it is, since
/// its rounding would hide an error of the update.
fn joins_the_product(
    config: Value,
    scheme: Scheme,
    size: (usize, usize),
    device: &Device,
) -> Result<()> {
    let matrix = Matrix::random(scheme, size.0, size.1, 0)?;
    let fixture = Fixture::of_layer(config, &matrix, Names::DeepSeek)?;
    let (adapters, quant, vb) = open(&fixture, DType::BF16, device)?;
    let layer = QuantLinear::load(
        size.1,
        size.0,
        &quant.with_policy(ActivationPolicy::Auto),
        vb.pp(LAYER),
    )?;
    let (x, lora) =
        (tokens(150, size.1, DType::BF16)?.to_device(device)?, Lora::random(size, 40, 0)?);
    let adapter = adapter_of(&[(LAYER, &lora)])?;
    for_each_kernel(device, || {
        let mut y = values(&layer.forward_as(&x, DType::F32)?)?;
        lora.add_to(&mut y, &values(&x)?, 2.)?;
        adapters.add("only", &adapter, 2.)?;
        let found = x.apply(&layer)?;
        adapters.remove("only")?;
        ensure_is(&found, &y, DType::BF16, 1.)
    })
}

fn each_part_of_a_fused_layer_has_its_own(device: &Device) -> Result<()> {
    const COLS: usize = 96;
    // The second part has no adapter, and covers whole thread blocks. The last is another product.
    let parts = [("q", 264), ("k", 520), ("v", 40)];
    let (mut fixture, mut matrices) = (plain(), Vec::new());
    for ((name, rows), scheme) in parts.into_iter().zip([CHANNEL, CHANNEL, BLOCK]) {
        matrices.push(Matrix::random(scheme, rows, COLS, rows as u64)?);
        fixture = fixture.with_layer(name, &matrices[matrices.len() - 1], Names::ModelOpt)?;
    }
    let (q, v) = (Lora::random((264, COLS), 40, 0)?, Lora::random((40, COLS), 8, 1)?);
    for dtype in DTYPES {
        let (adapters, quant, vb) = open(&fixture, dtype, device)?;
        let layer = QuantLinear::load_fused(COLS, &parts, &quant, vb)?;
        adapters.add("both", &adapter_of(&[("q", &q), ("v", &v)])?, 1.)?;
        for count in [1, 33] {
            let x = tokens(count, COLS, dtype)?;
            let (found, mut first) = (x.to_device(device)?.apply(&layer)?, 0);
            for (((_, rows), matrix), lora) in
                parts.iter().zip(&matrices).zip([Some(&q), None, Some(&v)])
            {
                let mut y = matrix.apply(&values(&x)?, false)?;
                lora.iter().try_for_each(|lora| lora.add_to(&mut y, &values(&x)?, 1.))?;
                ensure_is(&found.narrow(1, first, *rows)?, &y, dtype, 1.)?;
                first += rows;
            }
        }
    }
    Ok(())
}

fn an_mlp_adapts_each_projection_and_its_shards_add_up(device: &Device) -> Result<()> {
    // Two ranks cut a block of the width.
    let (hidden, width, limit) = (128, 384, 2.);
    let expert = Expert::random(BLOCK, hidden, width, 0)?;
    let fixture = Fixture::new(fp8_block_config()).with_mlp("mlp", &expert, Names::DeepSeek)?;
    let [gate, up] = [0, 1].map(|seed| Lora::random((width, hidden), 4, seed));
    let (gate, up, down) = (gate?, up?, Lora::random((hidden, width), 4, 2)?);
    let adapter =
        adapter_of(&[("mlp.gate_proj", &gate), ("mlp.up_proj", &up), ("mlp.down_proj", &down)])?;
    let adapted = |matrix: &Matrix, lora: &Lora, x: &[f64]| {
        let mut y = matrix.apply(x, false)?;
        lora.add_to(&mut y, x, 1.).map(|()| y)
    };
    let activation = MlpActivation::new(Silu).with_limit(limit as f32).with_up_offset(1.);
    for (dtype, world) in DTYPES.into_iter().flat_map(|dtype| [(dtype, 1), (dtype, 2)]) {
        let (adapters, quant, vb) = open(&fixture, dtype, device)?;
        let load = |rank| {
            let shard = Shard::new(rank, world)?;
            GatedMlp::load_shard(hidden, width, activation, shard, &quant, vb.pp("mlp"))
        };
        let shards = (0..world).map(load).collect::<Result<Vec<_>, _>>()?;
        adapters.add("all", &adapter, 1.)?;
        for count in [1, 20] {
            let x = tokens(count, hidden, dtype)?;
            let rows = values(&x)?;
            let pairs = adapted(&expert.gate, &gate, &rows)?
                .into_iter()
                .zip(adapted(&expert.up, &up, &rows)?);
            let inner =
                pairs.map(|(gate, up)| silu(gate.min(limit)) * (up.clamp(-limit, limit) + 1.));
            let expected = adapted(&expert.down, &down, &Vec::from_iter(inner))?;
            let part = |mlp| x.to_device(device)?.apply(mlp)?.to_dtype(DType::F32);
            let parts = shards.iter().map(part).collect::<Result<Vec<_>, _>>()?;
            ensure_is(&Tensor::stack(&parts, 0)?.sum(0)?, &expected, dtype, 2.)?;
        }
    }
    Ok(())
}

fn a_graph_follows_every_change(device: &Device) -> Result<()> {
    let size = (128, 256);
    let fixture =
        plain().with_layer(LAYER, &Matrix::random(CHANNEL, size.0, size.1, 0)?, Names::ModelOpt)?;
    let adapter = |seed| adapter_of(&[(LAYER, &Lora::random(size, 8, seed)?)]);
    for (count, dtype) in [(1, DType::BF16), (40, DType::BF16), (40, DType::F32)] {
        let (adapters, quant, vb) = open(&fixture, dtype, device)?;
        let layer = QuantLinear::load(size.1, size.0, &quant, vb.pp(LAYER))?;
        let x = tokens(count, size.1, dtype)?.to_device(device)?;
        let mut graph = ops::Graph::new(device, || x.apply(&layer));
        let mut run = || -> Result<Vec<f64>> {
            let eager = values(&x.apply(&layer)?)?;
            // Other tests may interrupt a recording.
            for run in 0..20 {
                let was_recorded = graph.is_recorded();
                ensure!(values(&graph.run()?)? == eager, "run {run} differs from a call");
                if was_recorded || device.is_cpu() {
                    return Ok(eager);
                }
            }
            anyhow::bail!("there is no graph: {graph:?}")
        };
        let base = run()?;
        adapters.add("one", &adapter(0)?, 1.)?;
        let one = run()?;
        adapters.add("two", &adapter(1)?, 1.)?;
        let both = run()?;
        adapters.set_strength("two", 0.25)?;
        ensure!(base != one && one != both && both != run()?);
        adapters.remove("two")?;
        ensure!(run()? == one);
        adapters.set_strength("one", 0.)?;
        ensure!(run()? == base && adapters.list() == [("one".into(), 0.)]);
    }
    Ok(())
}

fn a_refused_change_changes_nothing(device: &Device) -> Result<()> {
    const SIZE: usize = 32;
    let fixture = plain()
        .with_layer(LAYER, &Matrix::random(CHANNEL, SIZE, SIZE, 0)?, Names::ModelOpt)?
        .with_layer("other", &Matrix::random(CHANNEL, SIZE, SIZE, 1)?, Names::ModelOpt)?
        .with_moe(&Expert::many(CHANNEL, 2, SIZE, SIZE)?, Names::ModelOpt)?;
    let (adapters, quant, vb) = open(&fixture, DType::F32, device)?;
    let (fits, wide) = (Lora::random((SIZE, SIZE), 2, 0)?, Lora::random((SIZE, 2 * SIZE), 2, 0)?);
    let good = adapter_of(&[(LAYER, &fits)])?;
    ensure_refused(adapters.add("early", &good, 1.), &["with_adapters"])?;

    let layer = QuantLinear::load(SIZE, SIZE, &quant, vb.pp(LAYER))?;
    let _other = QuantLinear::load(SIZE, SIZE, &quant, vb.pp("other"))?;
    let config = MoeConfig::new(SIZE, SIZE, 2, Routing::top_k(1));
    let moe = SparseMoe::load(&config, &quant, vb.pp(MOE))?;
    ensure!(moe.experts().is_grouped());
    adapters.add("kept", &good, 1.)?;
    let x = tokens(3, SIZE, DType::F32)?.to_device(device)?;
    let before = x.apply(&layer)?;
    let expert = format!("{MOE}.experts.0.up_proj");
    for (name, lora, word) in [
        (&*expert, &fits, "routed expert"),
        ("absent", &fits, "no such layer"),
        ("other", &wide, "[32, 64]"),
        ("base_model.model.model.proj", &fits, "both"),
    ] {
        let adapter = adapter_of(&[(LAYER, &fits), (name, lora)])?;
        ensure_refused(adapters.add("bad", &adapter, 1.), &[name, word])?;
    }
    ensure_refused(adapters.add("kept", &good, 1.), &["kept", "already"])?;
    ensure_refused(adapters.set_strength("kept", f64::NAN), &["finite"])?;
    ensure_refused(adapters.remove("bad"), &["bad", "kept"])?;
    ensure_refused(x.narrow(1, 0, 8)?.apply(&layer), &[LAYER, "last axis"])?;
    ensure!(values(&x.apply(&layer)?)? == values(&before)? && adapters.list().len() == 1);
    // A layer that loads later gets what the set holds.
    ensure_close(&x.apply(&QuantLinear::load(SIZE, SIZE, &quant, vb.pp(LAYER))?)?, &before, 1e-9)
}
