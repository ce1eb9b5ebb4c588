//! Values on the way through a layer that are far larger or smaller than its input and output.

use super::model::{
    BLOCK, CHANNEL, Expected, Expert, Matrix, POLICIES, Scheme, Stored, patchy, random_router,
    tokens,
};
use crate::support::{Cases, ensure_close, for_each_kernel, values};
use anyhow::Result;
use candle_core::{DType, Device, Module, Tensor};
use candle_fp8::ActivationPolicy::{Auto, Unquantized};
use candle_fp8::{
    DenseMoe, Format, GatedMlp, MaskedMoe, MlpWeights, QuantLinear, Routing, SparseMoe, ops,
};
use candle_nn::Activation::Silu;

on_every_device!(
    f16_does_not_overflow_between_the_products,
    f16_does_not_overflow_before_the_shared_expert_is_added,
    f16_does_not_overflow_before_it_is_quantized,
    long_sums_of_huge_tokens_stay_finite,
    tiny_values_between_the_products_survive,
    a_massive_activation_does_not_swamp_the_rest
);

const SIZE: usize = 128;

/// Every weight is `up` in the first product and `down` in the second.
fn constant_mlp(up: f32, down: f32) -> Result<MlpWeights> {
    let weight =
        |value| ops::quantize(&Tensor::full(value, (SIZE, SIZE), &Device::Cpu)?, Format::FP8_BLOCK);
    Ok(MlpWeights::new(weight(up)?, weight(up)?, weight(down)?))
}

fn scaled(
    Scheme(name, stored, input): Scheme,
    (rows, cols): (usize, usize),
    size: f32,
    seed: u64,
) -> Result<Matrix> {
    let Stored::Scaled(format) = stored else { anyhow::bail!("{name} is not quantized") };
    Matrix::new(ops::quantize(&patchy(rows, cols, size, seed)?, format)?, input)
}

/// Gate and up are 300 each.
fn f16_does_not_overflow_between_the_products(device: &Device) -> Result<()> {
    let experts = [constant_mlp(300. / SIZE as f32, 1e-4)?];
    let router = random_router(1, SIZE, Routing::top_k(1), None, device)?;
    let mut cases = Cases::default();
    for (policy, count) in POLICIES.into_iter().flat_map(|policy| [(policy, 1), (policy, 80)]) {
        let x = Tensor::ones((1, count, SIZE), DType::F16, device)?;
        let expected = Tensor::full(300f32 * 300. * 1e-4 * SIZE as f32, x.dims(), device)?;
        let counts = Tensor::new(&[count as u32], device)?;
        let outputs = [
            ("MLP", GatedMlp::new(&experts[0], Silu, policy, device)?.forward(&x)?),
            ("sparse", SparseMoe::new(router.clone(), &experts, Silu, policy)?.forward(&x)?),
            ("dense", DenseMoe::new(router.clone(), &experts, Silu, policy)?.forward(&x)?),
            (
                "masked",
                MaskedMoe::new(&experts, Silu, policy, device)?.forward(&x, &counts, DType::F16)?,
            ),
        ];
        let bound = if policy == Auto { 1e-2 } else { 2e-3 };
        for (name, y) in outputs {
            cases
                .check(format!("{name}, {policy}, {count}"), || ensure_close(&y, &expected, bound));
        }
    }
    cases.finish()
}

/// The routed expert gives 128,000 and the shared one -96,000.
fn f16_does_not_overflow_before_the_shared_expert_is_added(device: &Device) -> Result<()> {
    let routed = [constant_mlp(100. / SIZE as f32, 0.1)?];
    let shared =
        GatedMlp::new(&constant_mlp(100. / SIZE as f32, -0.075)?, Silu, Unquantized, device)?;
    let router = random_router(1, SIZE, Routing::top_k(1), None, device)?;
    let x = Tensor::ones((2, SIZE), DType::F16, device)?;
    let expected = Tensor::full(32_000f32, x.dims(), device)?;
    let sparse = SparseMoe::new(router.clone(), &routed, Silu, Unquantized)?;
    ensure_close(&sparse.with_shared_expert(shared.clone()).forward(&x)?, &expected, 2e-3)?;
    let dense = DenseMoe::new(router, &routed, Silu, Unquantized)?;
    ensure_close(&dense.with_shared_expert(shared).forward(&x)?, &expected, 2e-3)
}

fn f16_does_not_overflow_before_it_is_quantized(device: &Device) -> Result<()> {
    let x = Tensor::full(300f32, (1, 1, 2 * SIZE), device)?.to_dtype(DType::F16)?;
    let inner = ops::masked_silu_mul_quantize(
        &x,
        &Tensor::new(&[1u32], device)?,
        Format::Fp8Channel,
        None,
    )?;
    let expected = Tensor::full(90_000f32, (1, 1, SIZE), device)?;
    ensure_close(&ops::dequantize(&inner, DType::F32)?, &expected, 1e-6)
}

/// The sum of tokens times FP8 codes, which reach 448, is far larger than the output.
fn long_sums_of_huge_tokens_stay_finite(device: &Device) -> Result<()> {
    const DEPTH: usize = 8192;
    let x = (tokens(3, DEPTH, DType::F32)? * 3e34)?.to_dtype(DType::BF16)?.to_device(device)?;
    let mut cases = Cases::default();
    for scheme in [CHANNEL, BLOCK] {
        let matrix = Matrix::random(scheme, 64, DEPTH, 1)?;
        let expected = Expected::new(1, |_| matrix.apply(&values(&x)?, false))?;
        cases.check(scheme.0, || {
            for_each_kernel(device, || {
                let layer = QuantLinear::new(matrix.weight(), None, Unquantized, device)?;
                expected.judge(&layer.forward(&x)?, Unquantized)
            })
        });
    }
    cases.finish()
}

/// The input of the second product is near 1e-35, and there are enough tokens for FP8.
fn tiny_values_between_the_products_survive(device: &Device) -> Result<()> {
    let matrix = |size, seed| scaled(BLOCK, (SIZE, SIZE), size, seed);
    let expert = Expert { gate: matrix(0.1, 1)?, up: matrix(0.1, 2)?, down: matrix(1e10, 3)? };
    let x = (tokens(130, SIZE, DType::F32)? * 3e-18)?.to_device(device)?;
    let expected = Expected::new(2, |rounds| expert.apply(&values(&x)?, Silu, [rounds; 2]))?;
    let router = random_router(1, SIZE, Routing::top_k(1), None, device)?;
    expected.judge(&SparseMoe::new(router, &[expert.weights()], Silu, Auto)?.forward(&x)?, Auto)
}

/// FP8 tensor cores drop the low bits of what they add to a large sum. The scheme rounds the
/// largest value of a token exactly, so the gap leaves next to no room for that.
fn a_massive_activation_does_not_swamp_the_rest(device: &Device) -> Result<()> {
    let mut cases = Cases::default();
    for (scheme, depth) in [(CHANNEL, 2048), (CHANNEL, 4096), (CHANNEL, 8192), (BLOCK, 2048)] {
        let matrix = Matrix::random(scheme, 32, depth, 1)?;
        let layer = QuantLinear::new(matrix.weight(), None, Auto, device)?;
        for size in [1e3f32, 3e3, 1e4, 3e4] {
            let outlier = Tensor::full(size, (72, 1), &Device::Cpu)?;
            let x = Tensor::cat(&[outlier, tokens(72, depth - 1, DType::F32)?], 1)?;
            let x = x.to_dtype(DType::BF16)?.to_device(device)?;
            let expected = Expected::new(1, |rounds| matrix.apply(&values(&x)?, rounds))?;
            cases.check(format!("{}, {depth} columns, {size}", scheme.0), || {
                for_each_kernel(device, || expected.judge(&layer.forward(&x)?, Auto))
            });
        }
    }
    cases.finish()
}
