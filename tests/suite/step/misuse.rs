//! No use of a cache reaches the rows that another sequence wrote.

use super::hybrid::{FULL, Hybrid, Mixer, text};
use crate::support::ensure_refused;
use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::ops::{Attention, Batch, BatchEntry, Graph, KvPages, Qkv, Rope, rope_and_cache};
use candle_fp8::{Input, KvCache, KvShape, Model, State, Step};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

on_every_device!(
    unwritten_rows_are_never_read,
    a_batch_ends_with_its_sequence,
    a_batch_serves_only_its_cache,
    pages_end_when_their_cache_grows,
    a_graph_does_not_outlive_its_batch,
    embeddings_must_be_the_models_kind,
);

fn shape() -> KvShape {
    KvShape::new(1, 2, 2)
}

fn cache(device: &Device) -> candle_core::Result<KvCache> {
    KvCache::new(shape(), 2, 256, DType::F32, device)
}

fn ones(pages: &KvPages, batch: &Batch) -> candle_core::Result<Tensor> {
    Tensor::ones((batch.tokens(), 1, 2), DType::F32, pages.keys().device())
}

fn write(pages: &KvPages, batch: &Batch) -> candle_core::Result<Tensor> {
    let x = ones(pages, batch)?;
    rope_and_cache(Qkv::new(&x, &x, &x), &Rope::new(&[1.], x.device())?, pages, batch)
}

fn read(pages: &KvPages, batch: &Batch) -> candle_core::Result<Tensor> {
    Attention::new(1.).forward(&ones(pages, batch)?, pages, batch)
}

fn unwritten_rows_are_never_read(device: &Device) -> Result<()> {
    let mut cache = cache(device)?;
    let (sequence, layers) = (cache.add(), cache.layers().to_vec());
    let failed = cache.extend(&[(sequence, 5)])?;
    write(&layers[0], &failed)?;
    ensure_refused(read(&layers[1], &failed), &["tokens 0 to 4", "never written"])?;

    let retry = cache.extend(&[(sequence, 5)])?;
    ensure_refused(write(&layers[1], &retry), &["tokens 0 to 4", "truncate"])?;
    ensure_refused(read(&layers[1], &retry), &["never written"])?;
    let fork = cache.fork(sequence)?;
    ensure_refused(write(&layers[0], &cache.extend(&[(fork, 1)])?), &["tokens 5 to 9"])?;

    cache.truncate(sequence, 0)?;
    let batch = cache.extend(&[(sequence, 5)])?;
    ensure_refused(read(&layers[0], &batch), &["never written"])?;
    for pages in layers.iter().cycle().take(4) {
        write(pages, &batch).and_then(|_| read(pages, &batch))?;
    }
    Ok(())
}

fn a_batch_ends_with_its_sequence(device: &Device) -> Result<()> {
    let mut cache = cache(device)?;
    let pages = cache.layers()[0].clone();
    for change in 0..3 {
        let (sequence, other) = (cache.add(), cache.add());
        let batch = cache.extend(&[(sequence, 3)])?;
        write(&pages, &batch)?;
        cache.free(other)?;
        read(&pages, &batch)?;
        match change {
            0 => cache.free(sequence)?,
            1 => cache.truncate(sequence, 1)?,
            _ => drop(cache.fork(sequence)?),
        }
        let words = [&format!("{sequence:?}")[..], "after this batch was made"];
        ensure_refused(write(&pages, &batch), &words)?;
        ensure_refused(read(&pages, &batch), &words)?;
    }
    Ok(())
}

fn a_batch_serves_only_its_cache(device: &Device) -> Result<()> {
    let (mut one, other) = (cache(device)?, cache(device)?);
    let sequence = one.add();
    let batch = one.extend(&[(sequence, 3)])?;
    let by_hand = Batch::new(vec![BatchEntry::new([0], 0, 3)], device)?;
    let own_pages = KvPages::new(shape(), 4, DType::F32, device)?;
    for access in [write, read] {
        ensure_refused(access(&other.layers()[0], &batch), &["not of the KV cache"])?;
        ensure_refused(access(&one.layers()[0], &by_hand), &["not of the KV cache"])?;
        ensure_refused(access(&own_pages, &batch), &["does not have these pages"])?;
    }
    let crossed = vec![BatchEntry::new([0], 10, 1), BatchEntry::new([0, 1], 64, 1)];
    ensure_refused(Batch::new(crossed, device), &["entry 1", "reads page 0"])?;
    ensure_refused(Batch::new(vec![BatchEntry::new([2, 2], 64, 1)], device), &["reads page 2"])?;
    ensure_refused(one.logits(&[Input::new(sequence, &[1])]), &["no model"])
}

fn pages_end_when_their_cache_grows(device: &Device) -> Result<()> {
    let mut cache = cache(device)?;
    let (sequence, old) = (cache.add(), cache.layers()[0].clone());
    let before = cache.extend(&[(sequence, 3)])?;
    write(&old, &before)?;
    cache.grow(4096)?;
    let after = cache.extend(&[(sequence, 1000)])?;
    ensure_refused(write(&old, &before), &["after this batch was made"])?;
    ensure_refused(write(&old, &after), &["not of the KV cache"])?;
    Ok(write(&cache.layers()[0], &after).map(drop)?)
}

fn a_graph_does_not_outlive_its_batch(device: &Device) -> Result<()> {
    let mut cache = cache(device)?;
    let (sequence, pages) = (cache.add(), cache.layers()[0].clone());
    let batch = cache.extend(&[(sequence, 1)])?;
    let (x, rope) = (ones(&pages, &batch)?, Rope::new(&[1.], device)?);
    let mut graph =
        Graph::new(device, || rope_and_cache(Qkv::new(&x, &x, &x), &rope, &pages, &batch));
    (0..5).try_for_each(|_| graph.run().map(drop))?;
    cache.free(sequence)?;
    ensure_refused(graph.run(), &["freed"])
}

fn embeddings_must_be_the_models_kind(device: &Device) -> Result<()> {
    let mut cache = Hybrid::new(&[FULL], DType::F32, device)?.cache(64)?;
    let sequence = cache.add();
    for (dims, dtype) in
        [(&[2, 127][..], DType::F32), (&[2, 128], DType::F16), (&[128], DType::F32)]
    {
        let rows = Tensor::zeros(dims, dtype, device)?;
        let input = [Input::embedded(sequence, &rows)];
        ensure_refused(cache.fits(&input), &["the embeddings of"])?;
        ensure_refused(cache.logits(&input), &["the embeddings of"])?;
    }
    let cold = candle_fp8::Sampling::new(-1., 0);
    ensure_refused(
        cache.fits(&[Input::new(sequence, &[1]).with_sampling(&cold)]),
        &["temperature"],
    )?;
    ensure!(cache.tokens(sequence)? == 0 && cache.free_tokens() == 64);
    Ok(())
}

type Forward = fn(&Step, &Tensor) -> candle_core::Result<Tensor>;

struct Custom(Vec<State>, Forward);

impl Model for Custom {
    fn states(&self) -> Vec<State> {
        self.0.clone()
    }

    fn vocab_size(&self) -> usize {
        100
    }

    fn embed(&self, ids: &Tensor) -> candle_core::Result<Tensor> {
        ids.to_dtype(DType::F32)?.unsqueeze(1)
    }

    fn forward(&self, step: &Step, x: &Tensor) -> candle_core::Result<Tensor> {
        self.1(step, x)
    }

    fn logits(&self, hidden: &Tensor) -> candle_core::Result<Tensor> {
        Ok(hidden.clone())
    }
}

pub fn with_states(states: Vec<State>, forward: Forward) -> candle_core::Result<KvCache> {
    KvCache::for_model(Arc::new(Custom(states, forward)), 256, &Device::Cpu)
}

#[test]
fn a_model_must_keep_to_its_states() -> Result<()> {
    let paged = State::paged(shape(), DType::F32);
    let recurrent = State::recurrent([(3, DType::F32)]);
    let looks_too_far: Forward = |step, _| {
        write(step.pages(0)?, step.batch())?;
        read(step.pages(0)?, step.batch())?.squeeze(1)
    };
    let cases: [(State, Forward, &str); 7] = [
        (paged.clone(), |_, x| Ok(x.clone()), "never written"),
        (paged.clone().with_window(7), looks_too_far, "further back than the 7 tokens"),
        (paged, |step, _| step.recurrent(0)?.read().map(|mut all| all.remove(0)), "not recurrent"),
        (recurrent.clone(), |_, x| Ok(x.clone()), "layer 0 did not write its state"),
        (
            recurrent,
            |step, x| step.recurrent(0)?.write(std::slice::from_ref(x)).map(|()| x.clone()),
            "[1, 3]",
        ),
        (State::none(), |step, x| step.pages(0).map(|_| x.clone()), "no pages"),
        (State::none(), |step, x| step.select(x).map(|_| x.clone()), "`Step::select`"),
    ];
    for (state, forward, words) in cases {
        let mut cache = with_states(vec![state], forward)?;
        let sequence = cache.add();
        ensure_refused(cache.logits(&[Input::new(sequence, &[1, 2])]), &[words])?;
        ensure!(cache.tokens(sequence)? == 0);
    }
    ensure_refused(with_states(vec![State::none().with_window(3)], looks_too_far), &["window of 3"])
}

#[test]
fn a_panic_takes_the_step_back() -> Result<()> {
    let model = Hybrid::new(&[FULL, Mixer::Recurrent], DType::F32, &Device::Cpu)?;
    let mut cache = with_states(model.states(), |_, _| panic!("in the model"))?;
    let (sequence, ids) = (cache.add(), text(70, 0));
    ensure!(
        catch_unwind(AssertUnwindSafe(|| cache.logits(&[Input::new(sequence, &ids)]))).is_err()
    );
    ensure!(cache.tokens(sequence)? == 0 && cache.free_tokens() == 256);
    Ok(())
}
