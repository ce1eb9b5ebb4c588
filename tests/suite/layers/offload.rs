//! MoE layers whose experts are in host memory, against the same layers on the GPU.

use crate::capture::{capturable_device, capture};
use crate::support::{Cases, FORMATS, ensure_refused, least_budget, randn, relative_error, values};
use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::ops::{self, Graph};
use candle_fp8::{Embedding, Format, MoeConfig, Offload, QuantConfig, Routing, SparseMoe};
use candle_nn::VarBuilder;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use std::collections::HashMap;

const EXPERTS: usize = 16;
/// Enough tokens for a layer to fetch the next one's experts.
const LONG: usize = 300;

/// The tensors of some layers, and a format for each.
struct Stack {
    tensors: HashMap<String, Tensor>,
    config: MoeConfig,
    formats: Vec<Option<Format>>,
    dtype: DType,
}

impl Stack {
    fn new(
        (hidden, width): (usize, usize),
        formats: &[Option<Format>],
        dtype: DType,
    ) -> Result<Self> {
        let mut tensors = HashMap::new();
        let mut add = |name: String, dims: &[usize], size: f64| -> Result<()> {
            let values = (randn(dims, tensors.len() as u64)? * size)?.to_dtype(dtype)?;
            tensors.insert(name, values);
            Ok(())
        };
        for layer in 0..formats.len() {
            add(format!("{layer}.gate.weight"), &[EXPERTS, hidden], 0.1)?;
            let experts = (0..EXPERTS).map(|expert| format!("experts.{expert}"));
            for expert in experts.chain(["shared_experts".into()]) {
                // MX scales this large take another way of decoding, which one expert sets for all.
                let is_extreme = dtype == DType::BF16 && (layer, &*expert) == (1, "experts.5");
                let sizes =
                    [("gate", width, hidden), ("up", width, hidden), ("down", hidden, width)];
                for (name, rows, cols) in sizes {
                    let size = if is_extreme && name == "down" { 1e6 } else { 0.05 };
                    add(format!("{layer}.{expert}.{name}_proj.weight"), &[rows, cols], size)?;
                    add(format!("{layer}.{expert}.{name}_proj.bias"), &[rows], 0.1)?;
                }
            }
        }
        let config =
            MoeConfig::new(hidden, width, EXPERTS, Routing::top_k(2)).with_shared_width(width);
        Ok(Self { tensors, config, formats: formats.into(), dtype })
    }

    fn usual() -> Result<Self> {
        Self::new((256, 128), &[Some(Format::FP8_BLOCK); 4], DType::BF16)
    }

    /// From the last layer to the first, since layers may load in any order.
    fn load(&self, offload: Option<&Offload>, device: &Device) -> Result<Vec<SparseMoe>> {
        let vb = VarBuilder::from_tensors(self.tensors.clone(), self.dtype, device);
        let quant = offload.into_iter().fold(QuantConfig::default(), QuantConfig::with_offload);
        let mut layers = Vec::new();
        for (layer, &format) in self.formats.iter().enumerate().rev() {
            let quant = quant.clone().with_quantize_on_load(format);
            layers.insert(0, SparseMoe::load(&self.config, &quant, vb.pp(layer))?);
        }
        Ok(layers)
    }

    /// The layers on the GPU, and in an offload that caches some of their experts.
    fn both(&self, device: &Device) -> Result<([Vec<SparseMoe>; 2], Offload)> {
        let offload = Offload::new(0, device)?;
        offload.set_cpu_share(0.)?;
        let layers = [self.load(None, device)?, self.load(Some(&offload), device)?];
        offload.set_budget(offload.usage()?.host_bytes * 3 / 4)?;
        Ok((layers, offload))
    }

    fn tokens(&self, count: usize, seed: u64, device: &Device) -> Result<Tensor> {
        Ok(randn((count, self.config.hidden_size()), seed)?
            .to_dtype(self.dtype)?
            .to_device(device)?)
    }
}

fn outputs(layers: &[SparseMoe], x: &Tensor) -> candle_core::Result<Tensor> {
    Tensor::cat(&layers.iter().map(|layer| x.apply(layer)).collect::<Result<Vec<_>, _>>()?, 0)
}

fn ensure_same(found: &Tensor, expected: &Tensor, what: impl std::fmt::Display) -> Result<()> {
    let (found, expected) = (values(found)?, values(expected)?);
    ensure!(
        found == expected && found.iter().any(|&value| value != 0.),
        "{what}: the outputs differ"
    );
    Ok(())
}

/// With a kernel that is forced, layers on the GPU choose what offloaded ones do.
fn agrees_under_every_budget(stack: &Stack, may_pin: bool, device: &Device) -> Result<()> {
    let offload = Offload::new(0, device)?.with_pinned_memory(may_pin);
    offload.set_cpu_share(0.)?;
    let (resident, offloaded) = (stack.load(None, device)?, stack.load(Some(&offload), device)?);
    let (least, all) = (least_budget(&offload)?, offload.usage()?.host_bytes);
    for budget in [least, least + (all - least) / 5, least + (all - least) * 4 / 5, usize::MAX] {
        offload.set_budget(budget)?;
        for kernel in ["gemv=0", "gemv=1", "mma,gemv=0", "fp8=1,fold=0,tokens=128"] {
            for (seed, count) in (0..).zip([1, 2, 1, 7, LONG, 1, 40, LONG, 1]) {
                let x = stack.tokens(count, seed, device)?;
                let [found, expected] = ops::with_kernel(kernel, || {
                    anyhow::Ok([outputs(&offloaded, &x)?, outputs(&resident, &x)?])
                })?;
                ensure_same(
                    &found,
                    &expected,
                    format!("{count} tokens, {budget} bytes, {kernel}"),
                )?;
            }
        }
        let usage = offload.usage()?;
        let has = [usage.cached_experts > 0, usage.misses > 0, usage.is_pinned];
        ensure!(
            has == [budget > least, budget < all, may_pin] && usage.gpu_bytes <= budget,
            "{usage:?}"
        );
    }
    Ok(())
}

/// The two devices round alike, and differ only in the order of their sums.
fn the_cpu_agrees_with_the_gpu(stack: &Stack, device: &Device) -> Result<()> {
    let ([resident, offloaded], offload) = stack.both(device)?;
    let hidden = stack.config.hidden_size();
    for (share, count) in [(Some(1.), 1), (Some(0.5), 3), (Some(1.), 8), (None, 1)] {
        offload.set_cpu_share(share)?;
        let x = stack.tokens(count, 0, device)?;
        let mut graph = Graph::new(device, || outputs(&offloaded, &x));
        for seed in 0..6 {
            x.slice_set(&stack.tokens(count, seed, device)?, 0, 0)?;
            let (found, expected) = (values(&graph.run()?)?, values(&outputs(&resident, &x)?)?);
            for (found, expected) in found.chunks(hidden).zip(expected.chunks(hidden)) {
                let error = relative_error(found, expected);
                ensure!(error < 8e-3, "{count} tokens at a share of {share:?} are off by {error}");
            }
        }
        let usage = offload.usage()?;
        ensure!(
            share.is_none() || usage.computed_by_cpu > usage.misses / 8,
            "{share:?}: {usage:?}"
        );
    }
    Ok(())
}

mod cuda {
    use super::*;

    /// Few enough launches for the sanitizers.
    #[test]
    fn the_cpu_computes_missing_experts() -> Result<()> {
        let stack = Stack::new((160, 96), &[Some(Format::FP8_BLOCK); 4], DType::BF16)?;
        the_cpu_agrees_with_the_gpu(&stack, &crate::support::gpu()?)
    }

    #[test]
    fn the_cpu_computes_missing_experts_in_every_format() -> Result<()> {
        let (device, mut cases) = (crate::support::gpu()?, Cases::default());
        for format in FORMATS {
            for sizes @ (hidden, width) in [(384, 256), (160, 96)] {
                let mut stack = Stack::new(sizes, &[Some(format); 4], DType::BF16)?;
                let routing = Routing::top_k(3).with_weight_on_input(width == 96);
                stack.config =
                    MoeConfig::new(hidden, width, EXPERTS, routing).with_shared_width(width);
                cases.check(format!("{format} {sizes:?}"), || {
                    the_cpu_agrees_with_the_gpu(&stack, &device)
                });
            }
        }
        cases.finish()
    }

    #[test]
    fn every_format_gives_the_bits_of_resident_layers() -> Result<()> {
        let (device, mut cases) = (crate::support::gpu()?, Cases::default());
        let quantized = FORMATS.into_iter().chain([Format::Fp8Block { rows: 16, cols: 32 }]);
        let plain = [DType::BF16, DType::F16, DType::F32].map(|dtype| (None, dtype));
        for (format, dtype) in quantized.map(|format| (Some(format), DType::BF16)).chain(plain) {
            for sizes in [(256, 128), (160, 96)] {
                cases.check(format!("{format:?} {dtype:?} {sizes:?}"), || {
                    agrees_under_every_budget(
                        &Stack::new(sizes, &[format; 4], dtype)?,
                        true,
                        &device,
                    )
                });
            }
        }
        cases.finish()
    }

    #[test]
    fn unlike_layers_share_a_budget_with_and_without_pinning() -> Result<()> {
        let formats = [Format::Mxfp4, Format::Mxfp4, Format::FP8_BLOCK].map(Some).repeat(3);
        let (stack, device) =
            (Stack::new((256, 128), &formats, DType::BF16)?, crate::support::gpu()?);
        [true, false]
            .into_iter()
            .try_for_each(|may_pin| agrees_under_every_budget(&stack, may_pin, &device))
    }

    /// Long calls leave prefetches that nobody wants, between the graphs and calls of other threads.
    #[test]
    fn threads_and_graphs_take_turns() -> Result<()> {
        let (stack, device) = (Stack::usual()?, crate::support::gpu()?);
        let ([resident, offloaded], offload) = stack.both(&device)?;
        let work = |seed: u64| {
            let (input, mut rng) = (stack.tokens(5, seed, &device)?, SmallRng::seed_from_u64(seed));
            let mut graph = Graph::new(&device, || outputs(&offloaded, &input));
            for round in 0..60 {
                let (first, count) = (rng.random_range(0..4), [4, LONG][round % 2]);
                let (layers, x) = (
                    first..rng.random_range(first..4) + 1,
                    stack.tokens(count, rng.random(), &device)?,
                );
                input.slice_set(&stack.tokens(5, rng.random(), &device)?, 0, 0)?;
                let (called, replayed) = (outputs(&offloaded[layers.clone()], &x)?, graph.run()?);
                ensure_same(&called, &outputs(&resident[layers], &x)?, "a call")?;
                ensure_same(&replayed, &outputs(&resident, &input)?, "a graph")?;
                if (seed, round) == (0, 30) {
                    offload.set_budget(offload.usage()?.host_bytes * 2 / 3)?;
                }
            }
            graph.run()?;
            ensure!(graph.is_recorded(), "{graph:?}");
            Ok(device.synchronize()?)
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> = (0..4).map(|seed| scope.spawn(move || work(seed))).collect();
            threads.into_iter().try_for_each(|thread| thread.join().expect("no panic"))
        })
    }

    #[test]
    fn the_most_used_experts_move_to_the_gpu() -> Result<()> {
        let (stack, device) = (Stack::usual()?, crate::support::gpu()?);
        let ([_, layers], offload) = stack.both(&device)?;
        ensure!((24..36).contains(&offload.usage()?.cached_experts), "{:?}", offload.usage()?);
        let (x, weights) =
            (stack.tokens(1, 0, &device)?, Tensor::ones((1, 2), DType::F32, &device)?);
        let hits_of = |routes: &[[u32; 2]]| -> Result<u64> {
            let before = offload.usage()?;
            for &ids in routes {
                layers[0].experts().forward(&x, &Tensor::new(&[ids], &device)?, &weights)?;
            }
            let after = offload.usage()?;
            ensure!(
                after.hits + after.misses - before.hits - before.misses == 2 * routes.len() as u64
            );
            Ok(after.hits - before.hits)
        };
        let (favourites, others) = ([[15, 14], [13, 12]], [[0, 1], [2, 3], [4, 5], [6, 7], [8, 9]]);
        ensure!(hits_of(&favourites)? == 0, "the last experts begin on the host");
        ensure!(hits_of(&favourites.repeat(10))? == 40, "they did not stay");
        hits_of(&others)?;
        ensure!(hits_of(&favourites)? == 4, "experts that were used once have displaced them");
        hits_of(&others[..3].repeat(20))?;
        ensure!(hits_of(&others[..3])? == 6, "the cache did not follow a new text");
        Ok(())
    }

    #[test]
    fn embeddings_are_read_from_host_memory() -> Result<()> {
        let device = crate::support::gpu()?;
        let kinds = [(DType::BF16, 2100), (DType::F16, 7), (DType::F32, 1027)];
        for (may_pin, (dtype, cols)) in
            [true, false].into_iter().flat_map(|pin| kinds.map(|kind| (pin, kind)))
        {
            let (table, offload) =
                (randn((50, cols), 0)?.to_dtype(dtype)?, Offload::new(0, &device)?);
            let quant =
                QuantConfig::default().with_offload(&offload.clone().with_pinned_memory(may_pin));
            let vb =
                VarBuilder::from_tensors([("weight".into(), table.clone())].into(), dtype, &device);
            let (embedding, ids) = (
                Embedding::load(50, cols, &quant, vb)?,
                Tensor::new(&[49u32, 0, 7], &Device::Cpu)?,
            );
            let on_gpu = ids.to_device(&device)?;
            let mut graph = Graph::new(&device, || on_gpu.apply(&embedding));
            for _ in 0..3 {
                ensure_same(&graph.run()?, &table.index_select(&ids, 0)?, format!("{dtype:?}"))?;
            }
            ensure!(
                graph.is_recorded() == may_pin
                    && offload.usage()?.host_bytes == embedding.weight_bytes()
            );
            let outside = Tensor::new(&[50u32, u32::MAX], &device)?.apply(&embedding)?;
            ensure!(values(&outside)?.iter().all(|value| value.is_nan()), "an id has no row");
        }
        Ok(())
    }

    #[test]
    fn a_small_budget_and_another_device_are_refused() -> Result<()> {
        let (stack, device) = (Stack::usual()?, crate::support::gpu()?);
        let (offload, x) = (Offload::new(1000, &device)?, stack.tokens(3, 0, &device)?);
        offload.set_cpu_share(0.)?;
        ensure_refused(offload.set_cpu_share(1.5), &["1.5", "expected 0 to 1"])?;
        let layers = stack.load(Some(&offload), &device)?;
        ensure_refused(outputs(&layers, &x), &["1000 bytes", "expected at least"])?;
        let least = least_budget(&offload)?;
        offload.set_budget(least)?;
        let expected = outputs(&layers, &x)?;
        ensure_refused(offload.set_budget(least - 1), &[&least.to_string()])?;
        ensure_same(&outputs(&layers, &x)?, &expected, "after a refusal")?;

        let error = stack.load(Some(&Offload::new(1 << 30, &Device::Cpu)?), &device).err();
        ensure!(error.is_some_and(|error| error.to_string().contains("another device")));
        Ok(())
    }

    #[cfg(unix)]
    #[test]
    #[ignore = "stops its process for eleven seconds"]
    fn alone_a_cpu_that_stops_fails_the_call() -> Result<()> {
        let (stack, device) = (Stack::usual()?, crate::support::gpu()?);
        let (([_, offloaded], offload), x) = (stack.both(&device)?, stack.tokens(1, 0, &device)?);
        let budget = least_budget(&offload)?;
        offload.set_cpu_share(1.)?;
        offload.set_budget(budget)?;
        // So long that the process stops while the GPU still has requests to make.
        let repeat = || (0..500).try_fold(x.clone(), |_, _| outputs(&offloaded, &x));
        let mut graph = Graph::new(&device, repeat);
        let expected = graph.run()?;
        let script = "sleep 0.2; kill -STOP $PPID; sleep 11; kill -CONT $PPID";
        let mut stopper = std::process::Command::new("sh").args(["-c", script]).spawn()?;
        let error = loop {
            let has_ended = stopper.try_wait()?.is_some();
            match graph.run() {
                Ok(found) => ensure_same(&found, &expected, "before the stop")?,
                Err(error) => break error,
            }
            ensure!(!has_ended, "no call failed");
        };
        stopper.wait()?;
        ensure!(error.to_string().contains("did not answer"), "{error}");
        offload.set_budget(budget)?;
        ensure_same(&graph.run()?, &expected, "after a new start")
    }

    #[test]
    #[ignore = "waits for the whole device, so nothing else may run"]
    fn alone_a_capture_that_takes_no_turns_is_refused() -> Result<()> {
        let (stack, device) = (Stack::usual()?, capturable_device()?);
        let (([resident, offloaded], _), x) = (stack.both(&device)?, stack.tokens(4, 0, &device)?);
        let error = capture(&device, || outputs(&offloaded, &x).map(drop)).err();
        ensure!(error.is_some_and(|error| error.to_string().contains("`ops::Graph`")));
        ensure_same(&outputs(&offloaded, &x)?, &outputs(&resident, &x)?, "after the refusal")
    }
}
