//! In a graph, a kernel may do the work of a small one before it. No result may show that.

use crate::support::{Cases, FORMATS, randn, values};
use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::ActivationPolicy::Auto;
use candle_fp8::ops::{Attention, Batch, BatchEntry, Graph, KvPages, Qkv, RmsNorm, Rope};
use candle_fp8::{Format, KvShape, QuantLinear, Weight, ops};

fn random(dims: &[usize], seed: u64, device: &Device) -> Result<Tensor> {
    Ok(randn(dims, seed)?.to_dtype(DType::BF16)?.to_device(device)?)
}

/// Replays `function` for new values of `input`, up to huge ones, and compares it with calls.
/// `results` lists all that it writes. Gives the launches of a replay.
fn check_replays(
    input: &Tensor,
    function: impl Fn() -> candle_core::Result<Tensor>,
    results: impl Fn(Tensor) -> Result<Vec<f64>>,
) -> Result<usize> {
    let mut graph = Graph::new(input.device(), &function);
    // Another test's thread may interrupt a recording.
    for _ in 0..32 {
        if !graph.is_recorded() {
            graph.run()?;
        }
    }
    for (seed, size) in [(11, 1.), (12, 1e18)] {
        input.slice_set(&(random(input.dims(), seed, input.device())? * size)?, 0, 0)?;
        let (replayed, called) = (results(graph.run()?)?, results(function()?)?);
        ensure!(called.iter().any(|&value| value != 0.), "the results are all zeros");
        let bits = |values: &[f64]| Vec::from_iter(values.iter().map(|value| value.to_bits()));
        ensure!(bits(&replayed) == bits(&called), "a replay differs from a call, at size {size}");
    }
    graph.launches().context("there is no graph")
}

fn norm_and_linear(format: Format, cols: usize, device: &Device) -> Result<(RmsNorm, QuantLinear)> {
    let weight = ops::quantize(&(randn((200, cols), 1)? * 0.05)?, format)?;
    let norm = RmsNorm::new(&random(&[cols], 2, device)?, 1e-6)?.with_branch_scale(0.3);
    Ok((norm, QuantLinear::new(weight, None, Auto, device)?))
}

fn a_product_computes_the_norm_before_it(device: &Device) -> Result<()> {
    let mut cases = Cases::default();
    let sizes = [(1, 2048), (1, 2880), (1, 96), (1, 8192), (1, 8224), (3, 256), (2, 5120)];
    for ((tokens, cols), format) in sizes.into_iter().zip(FORMATS.into_iter().cycle()) {
        let (norm, linear) = norm_and_linear(format, cols, device)?;
        let x = random(&[tokens, cols], 3, device)?;
        let residual = random(&[tokens, cols], 4, device)?;
        cases.check(format!("{tokens} x {cols}, {format}"), || {
            let found = check_replays(&x, || x.apply(&norm)?.apply(&linear), |y| values(&y))?;
            let expected = if tokens == 1 && cols <= 8192 { 1 } else { 2 };
            ensure!(found == expected, "{found} launches");
            // The norm's inputs are freed before the product's result is allocated.
            let with_residual = || {
                let (normed, sum) = norm.forward_residual(&x.neg()?, &residual.neg()?)?;
                Tensor::cat(&[normed.apply(&linear)?, normed, sum], 1)
            };
            check_replays(&x, with_residual, |y| values(&y)).map(drop)
        });
    }
    cases.finish()
}

fn a_norm_rounds_the_tokens_of_an_fp8_product(device: &Device) -> Result<()> {
    let (mut cases, by_groups) = (Cases::default(), Format::Fp8Block { rows: 1, cols: 128 });
    for (tokens, cols) in [(130, 2048), (70, 2896), (200, 8192), (128, 48)] {
        for (format, input) in
            [(Format::FP8_BLOCK, by_groups), (Format::Fp8Channel, Format::Fp8Channel)]
        {
            let weight = Weight::new(ops::quantize(&randn((200, cols), 1)?, format)?);
            let linear = QuantLinear::new(weight.with_dynamic_input(input), None, Auto, device)?;
            let (norm, x) =
                (norm_and_linear(format, cols, device)?.0, random(&[tokens, cols], 3, device)?);
            let chain =
                || norm.forward_residual(&x, &x).and_then(|(normed, _)| normed.apply(&linear));
            cases.check(format!("{tokens} x {cols}, {format}"), || {
                // A chip without FP8 products has nothing to round.
                let found = ops::with_kernel("fp8=1", || check_replays(&x, chain, |y| values(&y)))?;
                ensure!(found == 2, "{found} launches");
                Ok(())
            });
        }
    }
    cases.finish()
}

fn other_work_keeps_two_kernels_apart(device: &Device) -> Result<()> {
    let (norm, linear) = norm_and_linear(Format::FP8_BLOCK, 256, device)?;
    let (x, other) = (random(&[1, 256], 3, device)?, random(&[1, 256], 4, device)?);
    let overwritten = || {
        let normed = x.apply(&norm)?;
        normed.slice_set(&other.narrow(1, 0, 8)?, 1, 0)?;
        normed.apply(&linear)
    };
    ensure!(check_replays(&x, overwritten, |y| values(&y))? == 3);
    let unrelated = || other.apply(&norm).and_then(|_normed| x.apply(&linear));
    ensure!(check_replays(&x, unrelated, |y| values(&y))? == 2);
    Ok(())
}

fn products_in_a_row_keep_their_bits(device: &Device) -> Result<()> {
    let mut cases = Cases::default();
    // Each has blocks for over a quarter of the SMs, so the two kinds of block take turns.
    for (size, format) in [(1024, Format::Mxfp4), (2880, Format::Nvfp4)] {
        let weight = ops::quantize(&(randn((size, size), 1)? * 0.02)?, format)?;
        let linear = QuantLinear::new(weight, None, Auto, device)?;
        let x = random(&[1, size], 3, device)?;
        let chain = || x.apply(&linear)?.apply(&linear)?.apply(&linear);
        cases.check(format!("{size}, {format}"), || {
            let found = check_replays(&x, chain, |y| values(&y))?;
            ensure!(found == 3, "{found} launches");
            Ok(())
        });
    }
    cases.finish()
}

fn attention_rotates_and_caches_its_token(device: &Device) -> Result<()> {
    let mut cases = Cases::default();
    for (heads, kv_heads, width, pairs, held, window) in [
        (16, 2, 128, 64, 1030, None),
        (4, 4, 64, 32, 0, None),
        (40, 2, 96, 16, 127, Some(100)),
        (16, 8, 256, 32, 4160, None),
        (8, 1, 512, 64, 64, Some(1)),
    ] {
        let count = held / 64 + 1;
        let pages = KvPages::new(KvShape::new(kv_heads, width, width), count, DType::BF16, device)?;
        let pools = [pages.keys(), pages.values().context("no values")?];
        for (seed, pool) in (5..).zip(pools) {
            pool.slice_set(&random(pool.dims(), seed, device)?, 0, 0)?;
        }
        let ids = Vec::from_iter((0..count as u32).rev());
        let batch = Batch::new(vec![BatchEntry::new(ids, held, 1)], device)?;
        let frequencies = Vec::from_iter((0..pairs).map(|pair| 0.8f32.powi(pair)));
        let rope = Rope::new(&frequencies, device)?.with_interleaved(width == 96);
        let norm = RmsNorm::new(&random(&[width], 2, device)?, 1e-6)?;
        let attention = Attention::new(0.1).with_window(window);
        let qkv = random(&[1, heads + 2 * kv_heads, width], 3, device)?;
        let (q, k) = (qkv.narrow(1, 0, heads)?, qkv.narrow(1, heads, kv_heads)?);
        let v = qkv.narrow(1, heads + kv_heads, kv_heads)?;
        let attend = || {
            let input = Qkv::new(&q, &k, &v).with_norms(Some(&norm), Some(&norm));
            let input = input.with_value_norm(Some(&norm).filter(|_| width == 512));
            let q = ops::rope_and_cache(input, &rope, &pages, &batch)?;
            Ok::<_, candle_core::Error>([attention.forward(&q, &pages, &batch)?, q])
        };
        let with_pools = |y| Ok([values(&y)?, values(pools[0])?, values(pools[1])?].concat());
        cases.check(format!("{heads} heads of {width} after {held}"), || {
            // Attention, and the merge of its splits.
            let found = check_replays(&qkv, || attend().map(|[out, _]| out), with_pools)?;
            ensure!(found == 2, "{found} launches");
            check_replays(&qkv, || Tensor::cat(&attend()?, 0), with_pools).map(drop)
        });
    }
    cases.finish()
}

mod cuda {
    use super::*;

    #[test]
    fn a_product_computes_the_norm_before_it() -> Result<()> {
        super::a_product_computes_the_norm_before_it(&crate::support::gpu()?)
    }

    #[test]
    fn a_norm_rounds_the_tokens_of_an_fp8_product() -> Result<()> {
        super::a_norm_rounds_the_tokens_of_an_fp8_product(&crate::support::gpu()?)
    }

    #[test]
    fn other_work_keeps_two_kernels_apart() -> Result<()> {
        super::other_work_keeps_two_kernels_apart(&crate::support::gpu()?)
    }

    #[test]
    fn products_in_a_row_keep_their_bits() -> Result<()> {
        super::products_in_a_row_keep_their_bits(&crate::support::gpu()?)
    }

    #[test]
    fn attention_rotates_and_caches_its_token() -> Result<()> {
        super::attention_rotates_and_caches_its_token(&crate::support::gpu()?)
    }
}
