//! Bad values, bad arguments, limits, gradients and threads.

use super::model::{
    BF16, BLOCK, CHANNEL, Expert, Input, MXFP4, MXFP8, Matrix, NVFP4, POLICIES, STATIC, Scheme,
    random_router, tokens, weights_of,
};
use crate::support::{Cases, ensure_close, ensure_refused, for_each_kernel, randn, values};
use anyhow::{Result, ensure};
use candle_core::{DType, Device, Module, Tensor, Var};
use candle_fp8::{
    ActivationPolicy, DenseMoe, Fp8Linear, Fp8SparseMoe, GatedMlp, MaskedMoe, QuantLinear, Routing,
    SparseMoe, ops,
};
use candle_nn::Activation;
use std::sync::mpsc;
use std::time::Duration;

on_every_device!(
    bad_values_stay_in_their_token,
    an_unselected_expert_cannot_spoil_the_sum,
    bad_arguments_are_named,
    sizes_past_the_limits_are_refused_before_allocating,
    a_call_may_have_131072_tokens,
    gradients_are_an_error,
    several_threads_share_one_layer,
    a_thread_that_writes_the_input_cannot_hang_a_layer,
    an_unknown_kernel_is_an_error
);

const HIDDEN: usize = 128;
const SILU: Activation = Activation::Silu;

type Layers = [(&'static str, Box<dyn Module + Send + Sync>); 4];

fn layers(scheme: Scheme, policy: ActivationPolicy, device: &Device) -> Result<Layers> {
    let experts = Expert::many(scheme, 4, HIDDEN, HIDDEN)?;
    let (weights, router) =
        (weights_of(&experts), random_router(4, HIDDEN, Routing::top_k(2), None, device)?);
    Ok([
        ("linear", Box::new(QuantLinear::new(experts[0].up.weight(), None, policy, device)?)),
        ("mlp", Box::new(GatedMlp::new(&weights[0], SILU, policy, device)?)),
        ("sparse", Box::new(SparseMoe::new(router.clone(), &weights, SILU, policy)?)),
        ("dense", Box::new(DenseMoe::new(router, &weights, SILU, policy)?)),
    ])
}

#[test]
fn layers_can_be_cloned_printed_and_shared() {
    fn check<T: Module + Clone + std::fmt::Debug + Send + Sync>() {}
    let _ = (check::<Fp8Linear>, check::<QuantLinear>, check::<GatedMlp>);
    let _ = (check::<Fp8SparseMoe>, check::<SparseMoe>, check::<DenseMoe>);
}

fn bad_values_stay_in_their_token(device: &Device) -> Result<()> {
    let check = |layer: &dyn Module, count: usize, bad: f64| {
        let clean = tokens(count, HIDDEN, DType::BF16)?;
        let mut spoiled = values(&clean)?;
        spoiled[HIDDEN + 77] = bad;
        let spoiled =
            Tensor::from_vec(spoiled, clean.shape(), &Device::Cpu)?.to_dtype(DType::BF16)?;
        let mut expected = values(&layer.forward(&clean.to_device(device)?)?)?;
        let mut found = values(&layer.forward(&spoiled.to_device(device)?)?)?;
        ensure!(
            found.drain(HIDDEN..2 * HIDDEN).all(|value| !value.is_finite()),
            "the token has finite outputs"
        );
        expected.drain(HIDDEN..2 * HIDDEN);
        ensure!(found == expected, "other tokens changed");
        Ok(())
    };
    for_each_kernel(device, || {
        let mut cases = Cases::default();
        for scheme in [BLOCK, CHANNEL, STATIC, MXFP8, NVFP4, MXFP4, BF16] {
            for policy in POLICIES {
                for (name, layer) in layers(scheme, policy, device)? {
                    for (count, bad) in
                        [(3, f64::NAN), (4, f64::INFINITY), (70, f64::NAN), (71, f64::NEG_INFINITY)]
                    {
                        let label =
                            format!("{name}, {}, {policy}, {bad} in {count} tokens", scheme.0);
                        cases.check(label, || check(&*layer, count, bad));
                    }
                }
            }
        }
        cases.finish()
    })
}

fn an_unselected_expert_cannot_spoil_the_sum(device: &Device) -> Result<()> {
    let mut experts = Expert::many(BF16, 3, HIDDEN, 64)?;
    let (policy, router) =
        (ActivationPolicy::Unquantized, random_router(3, HIDDEN, Routing::top_k(2), None, device)?);
    let x = tokens(2, HIDDEN, DType::F32)?.to_device(device)?;
    let logits = Tensor::new(&[[1f32, -9., 0.], [0., -9., 2.]], device)?;
    let expected = SparseMoe::new(router.clone(), &weights_of(&experts), SILU, policy)?
        .forward_with_logits(&x, &logits)?;

    let infinite = Tensor::full(half::bf16::INFINITY, (64, HIDDEN), &Device::Cpu)?;
    experts[1].up = Matrix::new(infinite, Input::Unrounded)?;
    let sparse = SparseMoe::new(router.clone(), &weights_of(&experts), SILU, policy)?;
    let dense = DenseMoe::new(router, &weights_of(&experts), SILU, policy)?;
    ensure_close(&sparse.forward_with_logits(&x, &logits)?, &expected, 1e-6)?;
    ensure_close(&dense.forward_with_logits(&x, &logits)?, &expected, 1e-4)
}

fn bad_arguments_are_named(device: &Device) -> Result<()> {
    let policy = ActivationPolicy::Auto;
    let zeros = |dims: &[usize], dtype| Tensor::zeros(dims, dtype, device);
    for (_, layer) in layers(BLOCK, policy, device)? {
        ensure_refused(layer.forward(&zeros(&[2, 127], DType::F32)?), &["[2, 127]", "128"])?;
        ensure_refused(layer.forward(&zeros(&[2, HIDDEN], DType::U32)?), &["U32", "BF16"])?;
        ensure_refused(layer.forward(&zeros(&[], DType::F32)?), &["expected"])?;
        if !device.is_cpu() {
            ensure_refused(layer.forward(&tokens(2, HIDDEN, DType::F32)?), &["Cpu", "expected"])?;
        }
    }
    let experts = Expert::many(BLOCK, 4, HIDDEN, 64)?;
    let (weights, router) =
        (weights_of(&experts), random_router(4, HIDDEN, Routing::top_k(2), None, device)?);
    let (sparse, dense) = (
        SparseMoe::new(router.clone(), &weights, SILU, policy)?,
        DenseMoe::new(router.clone(), &weights, SILU, policy)?,
    );
    let x = zeros(&[2, HIDDEN], DType::F32)?;
    for logits in [zeros(&[2, 5], DType::F32)?, zeros(&[3, 4], DType::F32)?] {
        ensure_refused(sparse.forward_with_logits(&x, &logits), &["expected"])?;
        ensure_refused(dense.forward_with_logits(&x, &logits), &["expected"])?;
    }
    ensure_refused(
        SparseMoe::new(router.clone(), &weights[..3], SILU, policy),
        &["3 experts", "expected 4"],
    )?;
    ensure_refused(SparseMoe::new(router, &weights, Activation::Swiglu, policy), &["Swiglu"])?;
    ensure_refused(MaskedMoe::new(&[], SILU, policy, device), &["no experts"])?;
    let unlike = [weights[0].clone(), Expert::random(NVFP4, HIDDEN, 64, 0)?.weights()];
    ensure_refused(MaskedMoe::new(&unlike, SILU, policy, device), &["differ in format"])?;

    let Expert { gate, down, .. } = &experts[0];
    ensure_refused(
        QuantLinear::new_fused(&[gate.weight(), down.weight()], None, policy, device),
        &["64 inputs", "128"],
    )?;
    ensure_refused(QuantLinear::new_fused(&[], None, policy, device), &["no parts"])?;
    ensure_refused(
        QuantLinear::new(gate.weight(), Some(&randn(63, 0)?), policy, device),
        &["bias", "[64]"],
    )?;
    ensure_refused(QuantLinear::new(randn((2, 3, 4), 0)?, None, policy, device), &["[2, 3, 4]"])
}

fn sizes_past_the_limits_are_refused_before_allocating(device: &Device) -> Result<()> {
    let terabytes = Tensor::zeros(HIDDEN, DType::BF16, device)?.broadcast_as((1 << 34, HIDDEN))?;
    for (_, layer) in layers(BLOCK, ActivationPolicy::Auto, device)? {
        ensure_refused(layer.forward(&terabytes), &["at most"])?;
    }
    ensure_refused(
        QuantLinear::new(&terabytes, None, ActivationPolicy::Auto, device),
        &["expected"],
    )?;
    for (experts, top_k) in [(2049, 2), (128, 65), (4, 5), (4, 0)] {
        let router = random_router(experts, 8, Routing::top_k(top_k), None, device);
        ensure!(
            router.is_err_and(|error| error.to_string().contains("expected 1 to")),
            "top {top_k} of {experts}"
        );
    }
    Ok(())
}

fn a_call_may_have_131072_tokens(device: &Device) -> Result<()> {
    let (weights, router) = (
        weights_of(&Expert::many(BLOCK, 4, 16, 16)?),
        random_router(4, 16, Routing::top_k(2), None, device)?,
    );
    let moe = SparseMoe::new(router, &weights, SILU, ActivationPolicy::Unquantized)?;
    let few = tokens(128, 16, DType::F32)?;
    let y = few.repeat((1024, 1))?.to_device(device)?.apply(&moe)?;
    ensure_close(
        &y,
        &few.to_device(device)?.apply(&moe)?.to_device(&Device::Cpu)?.repeat((1024, 1))?,
        1e-4,
    )
}

fn gradients_are_an_error(device: &Device) -> Result<()> {
    let x = Var::from_tensor(&tokens(2, HIDDEN, DType::F32)?.to_device(device)?)?;
    for (name, layer) in layers(BLOCK, ActivationPolicy::Auto, device)? {
        let gradients = layer.forward(&x).and_then(|y| y.sum_all()?.backward());
        ensure!(gradients.is_err(), "{name} gave gradients");
    }
    ensure_refused(
        QuantLinear::new(x.as_tensor(), None, ActivationPolicy::Auto, device),
        &["gradient"],
    )
}

fn several_threads_share_one_layer(device: &Device) -> Result<()> {
    let mut cases = Cases::default();
    for (name, layer) in layers(BLOCK, ActivationPolicy::Auto, device)? {
        let mut work = Vec::new();
        for count in [1, 5, 40, 150] {
            let x = tokens(count, HIDDEN, DType::BF16)?.to_device(device)?;
            work.push((values(&layer.forward(&x)?)?, x));
        }
        device.synchronize()?;
        std::thread::scope(|scope| {
            let run = |(expected, x): &(Vec<f64>, Tensor)| {
                (0..20).try_for_each(|round| {
                    ensure!(
                        values(&layer.forward(x)?)? == *expected,
                        "round {round} of {:?} differs",
                        x.dims()
                    );
                    Ok(())
                })
            };
            for thread in work.iter().map(|job| scope.spawn(move || run(job))).collect::<Vec<_>>() {
                cases.check(name, || {
                    thread.join().unwrap_or_else(|_| anyhow::bail!("a thread panicked"))
                });
            }
        });
    }
    cases.finish()
}

#[cfg(feature = "cuda")]
mod a_layer_works_after_running_out_of_memory {
    use super::*;
    use candle_fp8::{Format, MlpWeights, ops};

    /// The linear layer's output and the experts' scratch memory would each be 256 GiB.
    #[test]
    fn cuda() -> Result<()> {
        let (device, policy) = (&crate::support::gpu()?, ActivationPolicy::Auto);
        let weight = |rows: usize, cols: usize| {
            ops::quantize(&Tensor::full(0.01f32, (rows, cols), device)?, Format::Fp8Channel)
        };
        let linear = QuantLinear::new(weight(1 << 20, 16)?, None, policy, device)?;
        let expert = MlpWeights::new(weight(16, 8192)?, weight(16, 8192)?, weight(8192, 16)?);
        let router = random_router(64, 8192, Routing::top_k(64), None, device)?;
        let moe = SparseMoe::new(router, &vec![expert; 64], SILU, policy)?;

        for (layer, cols) in [(&linear as &dyn Module, 16), (&moe, 8192)] {
            let x = tokens(2, cols, DType::F16)?.to_device(device)?;
            let before = values(&layer.forward(&x)?)?;
            let too_many = Tensor::zeros((1 << 17, cols), DType::F16, device)?;
            ensure_refused(layer.forward(&too_many), &["out of memory"])?;
            ensure!(before.iter().any(|&value| value != 0.), "the output is all zeros");
            ensure!(values(&layer.forward(&x)?)? == before, "the output has changed");
        }
        Ok(())
    }
}

/// A second read lock on the input would wait for the writer, which waits for the first.
fn a_thread_that_writes_the_input_cannot_hang_a_layer(device: &Device) -> Result<()> {
    let x = tokens(1, HIDDEN, DType::BF16)?.to_device(device)?;
    let (layers, input, values) =
        (layers(BLOCK, ActivationPolicy::Auto, device)?, x.clone(), x.copy()?);
    let (done, outcome) = mpsc::channel();
    let reader = std::thread::spawn(move || {
        let mut calls = layers.iter().cycle().take(400);
        let result = calls.try_for_each(|(_, layer)| layer.forward(&input).map(drop));
        done.send(result.and(input.device().synchronize()))
    });
    let writer = std::thread::spawn(move || {
        while !reader.is_finished() && x.slice_set(&values, 0, 0).is_ok() {}
        // The CUDA driver can hang on a thread that ends with work queued.
        x.device().synchronize()
    });
    outcome.recv_timeout(Duration::from_secs(120))??;
    Ok(writer.join().expect("the writer panicked")?)
}

fn an_unknown_kernel_is_an_error(device: &Device) -> Result<()> {
    let x = tokens(1, HIDDEN, DType::BF16)?.to_device(device)?;
    for (_, layer) in layers(BLOCK, ActivationPolicy::Auto, device)? {
        for (setting, word) in [
            ("avx3", "avx3"),
            ("mma,mmma", "mmma"),
            ("chip=75", "chip=75"),
            ("tokens=7", "tokens=7"),
        ] {
            ensure_refused(
                ops::with_kernel(setting, || layer.forward(&x)),
                &[word, "CANDLE_FP8_KERNEL"],
            )?;
        }
        ops::with_kernel("portable,width=128,pdl=0", || layer.forward(&x))?;
    }
    Ok(())
}
