//! What a graph holds, and what makes a function run without one.

use super::hybrid::{FULL, Hybrid, NARROW, text};
use crate::support::{ensure_refused, randn, values};
use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::ops::{Graph, RmsNorm};
use candle_fp8::{Input, KvCache, Model, State, Step};
use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// Counts its steps in a tensor, and its calls on the host.
struct Counting {
    inner: Arc<Hybrid>,
    steps: Tensor,
    calls: AtomicUsize,
    is_replayable: bool,
}

impl Model for Counting {
    fn states(&self) -> Vec<State> {
        self.inner.states()
    }

    fn vocab_size(&self) -> usize {
        self.inner.vocab_size()
    }

    fn embed(&self, ids: &Tensor) -> candle_core::Result<Tensor> {
        self.inner.embed(ids)
    }

    fn forward(&self, step: &Step, x: &Tensor) -> candle_core::Result<Tensor> {
        self.calls.fetch_add(1, Ordering::Relaxed);
        self.steps.slice_set(&(&self.steps + 1.)?, 0, 0)?;
        self.inner.forward(step, x)
    }

    fn logits(&self, hidden: &Tensor) -> candle_core::Result<Tensor> {
        self.inner.logits(hidden)
    }

    fn is_replayable(&self) -> bool {
        self.is_replayable
    }
}

mod cuda {
    use super::*;

    #[test]
    fn a_write_in_place_happens_once_in_every_step() -> Result<()> {
        let (device, ids) = (crate::support::gpu()?, text(40, 1));
        for is_replayable in [true, false] {
            let inner = Hybrid::new(&[FULL, NARROW], DType::BF16, &device)?;
            let steps = Tensor::zeros(1, DType::F32, &device)?;
            let model = Arc::new(Counting { inner, steps, calls: 0.into(), is_replayable });
            let mut cache = KvCache::for_model(model.clone(), 64, &device)?;
            let sequence = cache.add();
            for end in 1..=ids.len() {
                let logits = cache.logits(&[Input::new(sequence, &ids[end - 1..end])])?;
                model.inner.check(&logits, &ids[..end])?;
            }
            ensure!(values(&model.steps)? == [40.]);
            let (calls, replays) = (model.calls.load(Ordering::Relaxed), cache.replayed_steps());
            let as_declared =
                if is_replayable { replays > 20 } else { (calls, replays) == (40, 0) };
            ensure!(as_declared, "{calls} calls and {replays} replays");
        }
        Ok(())
    }

    #[test]
    fn drafts_and_short_prompts_are_replayed() -> Result<()> {
        let device = crate::support::gpu()?;
        let model = Hybrid::new(&[FULL, NARROW], DType::BF16, &device)?;
        for lengths in [&[4][..], &[3, 1, 8], &[1, 64, 1], &[9, 1, 130], &[17]] {
            let mut cache = model.cache(4096)?;
            let lists = lengths.iter().zip(0..).map(|(&n, seed)| (cache.add(), text(6 * n, seed)));
            let lists: Vec<_> = lists.collect();
            for round in 0..6 {
                let inputs = lists.iter().zip(lengths).map(|((sequence, ids), &n)| {
                    Input::new(*sequence, &ids[round * n..][..n]).with_results(n.min(4))
                });
                let (logits, mut end) = (cache.logits(&inputs.collect::<Vec<_>>())?, 0);
                for ((_, ids), &n) in lists.iter().zip(lengths) {
                    model.check(&logits.narrow(0, end, n.min(4))?, &ids[..(round + 1) * n])?;
                    end += n.min(4);
                }
            }
            ensure!(cache.replayed_steps() > 0, "no step of {lengths:?} was replayed");
        }
        Ok(())
    }

    #[test]
    #[ignore = "it interrupts the recordings of other tests"]
    fn alone_an_interrupted_recording_gives_its_result_and_is_tried_again() -> Result<()> {
        let (device, calls) = (crate::support::gpu()?, Cell::new(0));
        let x = Tensor::arange(0f32, 6., &device)?.reshape((2, 3))?;
        let stream = device.as_cuda_device()?.cuda_stream();
        let context = stream.context();
        let mut graph = Graph::new(&device, || {
            // The second call is the first to be captured.
            if calls.replace(calls.get() + 1) == 1 {
                std::thread::scope(|scope| drop(scope.spawn(|| context.synchronize())));
            }
            x.broadcast_add(&Tensor::new(1f32, &device)?)
        });
        for is_recorded in [false, true, true] {
            ensure!(graph.run()?.to_vec2::<f32>()? == [[1., 2., 3.], [4., 5., 6.]]);
            ensure!(graph.is_recorded() == is_recorded, "recorded: {}", !is_recorded);
        }
        Ok(())
    }

    /// Runs `graph` until it is recorded. Other tests' threads may interrupt a recording.
    fn is_recordable(graph: &mut Graph) -> Result<bool> {
        (0..20).try_for_each(|_| graph.run().map(drop))?;
        Ok(graph.is_recorded())
    }

    #[test]
    fn candles_own_ops_are_in_the_graph() -> Result<()> {
        let device = crate::support::gpu()?;
        let random = |rows, seed| {
            anyhow::Ok(randn((rows, 512), seed)?.to_dtype(DType::BF16)?.to_device(&device)?)
        };
        let (x, weight) = (random(3, 0)?, random(512, 1)?);
        let norm = RmsNorm::new(&weight.get(0)?, 1e-6)?;
        let function = || {
            let y = candle_nn::ops::softmax_last_dim(&x.apply(&norm)?.matmul(&weight.t()?)?)?;
            let constant = Tensor::new(&[[1f32], [2.], [3.]], &device)?.to_dtype(DType::BF16)?;
            let y = (y.broadcast_mul(&constant)? + x.zeros_like()?)?.apply(&norm)?;
            Tensor::cat(&[y.t()?, x.t()?], 1)
        };
        let mut graph = Graph::new(&device, function);
        ensure!(is_recordable(&mut graph)?, "{graph:?}");
        let mut results = Vec::new();
        for seed in 2..5 {
            x.slice_set(&random(3, seed)?, 0, 0)?;
            results.push((graph.run()?, function()?));
        }
        for (replayed, eager) in results {
            ensure!(values(&replayed)? == values(&eager)?, "a replay differs from a call");
        }
        Ok(())
    }

    #[test]
    fn what_depends_on_the_host_is_never_frozen() -> Result<()> {
        let device = crate::support::gpu()?;
        let (x, calls) = (Tensor::ones(4, DType::F32, &device)?, Cell::new(0.));
        let mut counting = Graph::new(&device, || &x * calls.replace(calls.get() + 1.));
        let mut reading = Graph::new(&device, || &x * f64::from(x.sum_all()?.to_scalar::<f32>()?));
        ensure!(!is_recordable(&mut counting)? && !is_recordable(&mut reading)?);
        x.slice_set(&(&x * 2.)?, 0, 0)?;
        ensure!(values(&counting.run()?)? == [2. * (calls.get() - 1.); 4]);
        ensure!(values(&reading.run()?)? == [16.; 4]);

        let kept = RefCell::new(Vec::new());
        let mut keeping =
            Graph::new(&device, || (&x + 1.).inspect(|y| kept.borrow_mut().push(y.clone())));
        ensure_refused((0..20).try_for_each(|_| keeping.run().map(drop)), &["kept a tensor"])
    }

    /// A random generator's first use, and a new stream, wait for the whole device, which fails
    /// while another thread records a graph.
    #[test]
    #[ignore = "waits for the whole device, so nothing else may run"]
    fn alone_random_numbers_and_shared_streams_have_no_graph() -> Result<()> {
        let device = crate::support::gpu()?;
        let mut graph = Graph::new(&device, || Tensor::randn(0f32, 1., 64, &device));
        graph.run()?;
        ensure!(values(&graph.run()?)? != values(&graph.run()?)?, "the numbers repeat");

        let device = Device::new_cuda_with_stream(0)?;
        let x = Tensor::ones(4, DType::F32, &device)?;
        let mut graph = Graph::new(&device, || &x + 1.);
        ensure!(!is_recordable(&mut graph)? && values(&graph.run()?)? == [2.; 4]);
        Ok(())
    }
}
