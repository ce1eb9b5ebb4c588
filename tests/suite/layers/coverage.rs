//! Every kernel in few and small launches, so that `scripts/gpu-tests` can put them under the
//! sanitizers.

use super::model::{
    BF16, BLOCK, CHANNEL, Expected, Expert, MXFP4, MXFP8, Matrix, NVFP4, PER_TENSOR, SCHEMES,
    random_router, tokens, weighted_sum, weights_of,
};
use crate::reference::route;
use crate::support::{Cases, for_each_kernel, randn, values};
use anyhow::{Result, ensure};
use candle_core::{DType, Device, Module, Tensor};
use candle_fp8::ActivationPolicy::{self, Auto, Checkpoint, Unquantized};
use candle_fp8::{MaskedMoe, QuantLinear, Routing, SparseMoe, ops};
use candle_nn::Activation::Silu;

on_every_device!(
    one_token_and_two,
    few_tokens,
    many_tokens,
    wide_tokens,
    routed_experts,
    masked_experts
);

const HIDDEN: usize = 288;
const WIDTH: usize = 160;

/// On a GPU, a block has one strip of rows that wraps its ring, or several that its warps share.
fn one_token_and_two(device: &Device) -> Result<()> {
    let (loads, is_usual) = ([(1, Unquantized), (2, Auto)], |kernel: &str| !kernel.contains('='));
    linear_layers(&loads, (39, 100 * 128 + 32), is_usual, device)?;
    linear_layers(&loads, (9000, 288), is_usual, device)
}

/// K wraps the deepest ring of stages.
fn few_tokens(device: &Device) -> Result<()> {
    linear_layers(&[(3, Checkpoint), (11, Auto)], (136, 16 * 128 + 32), |_| true, device)
}

/// Small tiles would only repeat the test above, which takes racecheck minutes.
fn many_tokens(device: &Device) -> Result<()> {
    let is_large = |kernel: &str| {
        !["=8,", "=16,", "=32,", "gemv", "latency"].iter().any(|size| kernel.contains(size))
    };
    linear_layers(&[(136, Auto)], (328, 6 * 128 + 32), is_large, device)
}

/// On a GPU, three thread blocks round each token.
fn wide_tokens(device: &Device) -> Result<()> {
    linear_layers(&[(5, Checkpoint)], (8, 257 * 128 + 32), |kernel| !kernel.contains('='), device)
}

fn linear_layers(
    loads: &[(usize, ActivationPolicy)],
    (rows, depth): (usize, usize),
    is_wanted: impl Fn(&str) -> bool,
    device: &Device,
) -> Result<()> {
    let is_portable_only = |name: &str| ["fp8-block-64x32", "f16", "f32"].contains(&name);
    let schemes = [BLOCK, CHANNEL, MXFP8, NVFP4, MXFP4, BF16];
    let mut table = Vec::new();
    for scheme in
        schemes.into_iter().chain(SCHEMES.into_iter().filter(|scheme| is_portable_only(scheme.0)))
    {
        let matrix = Matrix::random(scheme, rows, depth, 1)?;
        for &(count, policy) in loads {
            let x = tokens(count, depth, DType::BF16)?;
            let expected = Expected::new(1, |rounds| matrix.apply(&values(&x)?, rounds))?;
            table.push((scheme.0, matrix.weight(), policy, x.to_device(device)?, expected));
        }
    }
    let mut cases = Cases::default();
    for kernel in ops::kernel_variants(device)?.into_iter().filter(|kernel| is_wanted(kernel)) {
        for (name, weight, policy, x, expected) in &table {
            // Every other variant of a GPU would run the same kernel on these.
            if device.is_cuda() && is_portable_only(name) && kernel != "mma" {
                continue;
            }
            let case = || {
                let layer = QuantLinear::new(weight.clone(), None, *policy, device)?;
                expected.judge(&layer.forward(x)?, *policy)
            };
            cases.check(format!("{kernel}, {name}, {policy}"), || ops::with_kernel(kernel, case));
        }
    }
    cases.finish()
}

fn routed_experts(device: &Device) -> Result<()> {
    let routing = Routing::top_k(2).with_groups(2, 1);
    let mut table = Vec::new();
    for (scheme, count, policy) in [
        (BLOCK, 150, Auto),
        (MXFP4, 70, Auto),
        (NVFP4, 3, Auto),
        (BLOCK, 1, Auto),
        (MXFP4, 2, Auto),
        (PER_TENSOR, 40, Checkpoint),
    ] {
        let experts = Expert::many(scheme, 4, HIDDEN, WIDTH)?;
        let (x, logits) = (tokens(count, HIDDEN, DType::BF16)?, randn((count, 4), 2)?);
        let routes: Vec<_> =
            values(&logits)?.chunks(4).map(|row| route(row, &routing, None)).collect();
        let expected =
            Expected::new(2, |rounds| weighted_sum(&experts, &values(&x)?, &routes, Silu, rounds))?;
        let router = random_router(4, HIDDEN, routing, None, device)?;
        let layer = SparseMoe::new(router, &weights_of(&experts), Silu, policy)?;
        table.push((
            scheme.0,
            layer,
            policy,
            x.to_device(device)?,
            logits.to_device(device)?,
            expected,
        ));
    }
    for_each_kernel(device, || {
        let mut cases = Cases::default();
        for (name, layer, policy, x, logits, expected) in &table {
            cases.check(name, || expected.judge(&layer.forward_with_logits(x, logits)?, *policy));
        }
        cases.finish()
    })
}

fn masked_experts(device: &Device) -> Result<()> {
    const COUNTS: [u32; 3] = [70, 0, 1];
    const ROWS: usize = 70;
    let mut cases = Cases::default();
    for scheme in [BLOCK, NVFP4] {
        let experts = Expert::many(scheme, COUNTS.len(), HIDDEN, WIDTH)?;
        let x = tokens(COUNTS.len() * ROWS, HIDDEN, DType::BF16)?;
        let expected = Expected::new(2, |rounds| {
            let mut all = Vec::new();
            for ((expert, rows), count) in
                experts.iter().zip(values(&x)?.chunks(ROWS * HIDDEN)).zip(COUNTS)
            {
                let mut output =
                    expert.apply(&rows[..count as usize * HIDDEN], Silu, [rounds; 2])?;
                output.resize(ROWS * HIDDEN, 0.);
                all.extend(output);
            }
            Ok(all)
        })?;
        let layer = MaskedMoe::new(&weights_of(&experts), Silu, Checkpoint, device)?;
        let x = x.reshape((COUNTS.len(), ROWS, HIDDEN))?.to_device(device)?;
        let counts = Tensor::new(&COUNTS, device)?;
        cases.check(scheme.0, || {
            for_each_kernel(device, || {
                let completed = Tensor::zeros(COUNTS.len(), DType::U32, device)?;
                let mut overlap = ops::Overlap::default();
                overlap.completed = Some(completed.clone());
                let y = layer.forward_overlapped(&x, &counts, DType::BF16, &overlap)?;
                ensure!(completed.to_vec1::<u32>()? == [1; 3], "completed: {completed}");
                expected.judge(&y, Checkpoint)
            })
        });
    }
    cases.finish()
}
