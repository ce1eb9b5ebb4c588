//! What a full cache takes back, and what it keeps.

use super::hybrid::{FULL, Hybrid, Mixer, NARROW, text};
use crate::support::{ensure_refused, values};
use anyhow::{Result, ensure};
use candle_core::{DType, Device};
use candle_fp8::{CacheError, Capacity, Input, KvCache, KvShape, Model, Sampling, SequenceId, ops};

on_every_device!(
    a_window_outlasts_its_pool,
    passed_pages_stay_until_they_are_needed,
    a_snapshot_outlasts_a_full_cache,
    a_grown_cache_keeps_its_sequences,
    a_step_samples_what_its_logits_would,
);

fn nearest(cut: candle_core::Result<()>) -> Option<usize> {
    match CacheError::of(&cut.err()?)? {
        CacheError::NotHeld { nearest, .. } => Some(nearest),
        _ => None,
    }
}

/// Steps the rest of `ids`, `pace` at a time, and checks the last logits.
fn go_on(
    model: &Hybrid,
    (cache, sequence): (&mut KvCache, SequenceId),
    ids: &[u32],
    pace: usize,
) -> Result<()> {
    let steps = ids[cache.tokens(sequence)?..].chunks(pace);
    let logits = steps.map(|new| cache.logits(&[Input::new(sequence, new)]));
    let logits = logits.collect::<Result<Vec<_>, _>>()?;
    model.check(&logits[logits.len() - 1], ids)
}

fn a_window_outlasts_its_pool(device: &Device) -> Result<()> {
    let (model, ids) = (Hybrid::new(&[NARROW; 2], DType::BF16, device)?, text(700, 1));
    for pace in [1, 20, 700] {
        let mut cache = model.cache(128)?;
        let sequence = cache.add();
        go_on(&model, (&mut cache, sequence), &ids, pace)?;
        ensure!(nearest(cache.truncate(sequence, 300)) == Some(0));
        cache.truncate(sequence, 690)?;
        go_on(&model, (&mut cache, sequence), &ids, 10)?;
    }
    Ok(())
}

fn passed_pages_stay_until_they_are_needed(device: &Device) -> Result<()> {
    let (model, ids) = (Hybrid::new(&[NARROW], DType::F32, device)?, text(640, 2));
    let mut cache = model.cache(640)?;
    let (first, second) = (cache.add(), cache.add());
    go_on(&model, (&mut cache, first), &ids, 50)?;
    cache.truncate(first, 3)?;
    go_on(&model, (&mut cache, first), &ids, 50)?;
    // This takes the two oldest pages, and no more.
    go_on(&model, (&mut cache, second), &text(100, 3), 100)?;
    ensure_refused(cache.truncate(first, 133), &["window", "133", "cut it to 0"])?;
    cache.truncate(first, 134)?;
    go_on(&model, (&mut cache, first), &ids[..200], 50)
}

fn a_snapshot_outlasts_a_full_cache(device: &Device) -> Result<()> {
    let (model, ids) =
        (Hybrid::new(&[NARROW, Mixer::Recurrent], DType::F32, device)?, text(400, 4));
    let mut cache = model.cache(Capacity::new(256).with_recurrent_states(4))?;
    let sequence = cache.add();
    go_on(&model, (&mut cache, sequence), &ids[..100], 10)?;
    cache.snapshot(sequence)?;
    go_on(&model, (&mut cache, sequence), &ids, 10)?;
    ensure!(nearest(cache.truncate(sequence, 395)) == Some(390));
    ensure!(nearest(cache.truncate(sequence, 200)) == Some(100));
    let fork = cache.fork(sequence)?;
    cache.truncate(fork, 100)?;
    go_on(&model, (&mut cache, fork), &[&ids[..100], &text(9, 5)].concat(), 9)
}

fn a_grown_cache_keeps_its_sequences(device: &Device) -> Result<()> {
    let (model, ids) = (Hybrid::new(&[FULL, Mixer::Recurrent], DType::F32, device)?, text(90, 6));
    let mut cache = model.cache(Capacity::new(64).with_recurrent_states(2))?;
    let sequence = cache.add();
    go_on(&model, (&mut cache, sequence), &ids[..64], 1)?;
    ensure!(!cache.fits(&[Input::new(sequence, &[1])])?);
    cache.grow(128)?;
    ensure!(cache.capacity() == 128 && cache.ids(sequence)? == &ids[..64]);
    go_on(&model, (&mut cache, sequence), &ids, 1)
}

/// Inside a step, and so inside its graph, each result is drawn from its own row and context.
fn a_step_samples_what_its_logits_would(device: &Device) -> Result<()> {
    let model = Hybrid::new(&[FULL, NARROW], DType::F32, device)?;
    let mut cache = model.cache(1024)?;
    let warm = Sampling::new(9., 1).with_repetition_penalty(1.5).with_logprobs(2);
    let options = [warm, Sampling::greedy(), Sampling::new(20., 2).with_top_p(0.8)];
    let sequences = options.each_ref().map(|_| cache.add());
    for round in 0..8 {
        let new = [text(20, round), text(1, round), text(3, round)];
        let results = [2, 1, 3];
        let input = |at: usize| {
            Input::new(sequences[at], &new[at])
                .with_results(results[at])
                .with_sampling(&options[at])
        };
        let inputs = [0, 1, 2].map(input);
        let take_back = |cache: &mut KvCache| {
            (0..3).try_for_each(|at| cache.truncate(sequences[at], round as usize * new[at].len()))
        };
        let hidden = cache.hidden_states(&inputs)?;
        take_back(&mut cache)?;
        let logits = cache.logits(&inputs)?;
        take_back(&mut cache)?;
        let sampled = cache.sample(&inputs)?;
        crate::support::ensure_close(&model.logits(&hidden)?, &logits, 1e-5)?;

        let mut draws = Vec::new();
        for at in 0..3 {
            let ids = cache.ids(sequences[at])?;
            draws.extend(
                (0..results[at]).rev().map(|back| (&options[at], &ids[..ids.len() - back])),
            );
        }
        // Each row by itself, so that none shares its context with another.
        let alone = |(row, draw)| Ok(ops::sample(&logits.narrow(0, row, 1)?, &[draw])?.remove(0));
        let expected = draws.into_iter().enumerate().map(alone).collect::<Result<Vec<_>>>()?;
        ensure!(sampled == expected, "{sampled:?} of {:?}", values(&logits));
    }
    ensure!(device.is_cpu() || cache.replayed_steps() > 0, "no step was replayed");
    Ok(())
}

#[test]
fn sizes_past_the_memory_are_refused() -> Result<()> {
    let cache = |heads, layers, tokens| {
        KvCache::new(KvShape::new(heads, 8192, 8192), layers, tokens, DType::BF16, &Device::Cpu)
    };
    ensure_refused(cache(1, 1_000_000_000, 64), &["1000000000 layers", "4096"])?;
    // Over the address space, so that no setting of the kernel's can promise the memory.
    let huge = candle_fp8::State::recurrent([((1 << 30, 1 << 20), DType::F32)]);
    ensure_refused(super::misuse::with_states(vec![huge], |_, x| Ok(x.clone())), &["no room"])?;
    ensure_refused(cache(16, 4096, 100_000_000), &["no room", "KV cache"])
}
