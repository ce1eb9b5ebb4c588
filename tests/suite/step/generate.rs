//! Steps that go on by themselves give what steps one by one do, and leave the same sequences.

use super::hybrid::{FULL, Hybrid, Mixer, NARROW, POISON, text};
use crate::support::ensure_refused;
use anyhow::{Result, ensure};
use candle_core::{DType, Device};
use candle_fp8::{CacheError, Input, Sampled, Sampling};
use std::ops::ControlFlow::{Break, Continue};

on_every_device!(the_tokens_are_those_of_single_steps, a_full_cache_ends_it_after_the_last_token);

fn the_tokens_are_those_of_single_steps(device: &Device) -> Result<()> {
    let drawing = Sampling::new(3., 1).with_logprobs(2);
    let kinds = [Sampling::greedy(), drawing.clone(), drawing.with_repetition_penalty(1.5)];
    let mixes: [&[Mixer]; 2] = [&[FULL, NARROW], &[NARROW, Mixer::Recurrent]];
    for (mixers, options) in mixes.into_iter().flat_map(|mix| kinds.iter().map(move |of| (mix, of)))
    {
        let model = Hybrid::new(mixers, DType::F32, device)?;
        let (mut cache, mut texts) = (model.cache(1024)?, [text(50, 1), text(3, 2), text(64, 3)]);
        let sequences = [(); 3].map(|()| cache.add());
        let inputs = sequences
            .iter()
            .zip(&texts)
            .map(|(&id, ids)| Input::new(id, ids).with_sampling(options));
        let mut steps: Vec<Vec<Sampled>> = Vec::new();
        cache.generate(&inputs.collect::<Vec<_>>(), |sampled| {
            steps.push(sampled.to_vec());
            if steps.len() < 20 { Continue(()) } else { Break(()) }
        })?;

        let mut single = model.cache(1024)?;
        let twins = [(); 3].map(|()| single.add());
        for found in &steps {
            let new = |(&id, ids): (&_, &'_ Vec<u32>)| Ok((id, ids[single.tokens(id)?..].to_vec()));
            let new = twins.iter().zip(&texts).map(new).collect::<Result<Vec<_>>>()?;
            let inputs = new.iter().map(|(id, ids)| Input::new(*id, ids).with_sampling(options));
            let expected = single.sample(&inputs.collect::<Vec<_>>())?;
            ensure!(*found == expected, "{options:?}: got {found:?}, not {expected:?}");
            texts.iter_mut().zip(expected).for_each(|(text, sampled)| text.push(sampled.token));
        }
        for (sequence, text) in sequences.into_iter().zip(&texts) {
            let (held, last) = text.split_at(text.len() - 1);
            ensure!(cache.ids(sequence)? == held, "{options:?}: the sequence has other tokens");
            model.check(&cache.logits(&[Input::new(sequence, last)])?, text)?;
        }
        ensure!(device.is_cpu() || cache.replayed_steps() > 10, "the steps had no graph");
    }
    Ok(())
}

fn a_full_cache_ends_it_after_the_last_token(device: &Device) -> Result<()> {
    let (model, prompt) = (Hybrid::new(&[FULL], DType::F32, device)?, text(55, 1));
    let mut cache = model.cache(64)?;
    let sequence = cache.add();
    for (wanted, is_too_many) in [(10, false), (11, true)] {
        let mut count = 0;
        let outcome = cache.generate(&[Input::new(sequence, &prompt)], |_| {
            count += 1;
            if count < wanted { Continue(()) } else { Break(()) }
        });
        ensure!(outcome.is_err_and(|error| CacheError::of(&error).is_some()) == is_too_many);
        ensure!((count, cache.tokens(sequence)?) == (10, 64), "{count} tokens were taken");
        cache.truncate(sequence, 0)?;
    }
    let endless = |_: &[Sampled]| Continue(());
    ensure_refused(cache.generate(&[Input::new(sequence, &[POISON])], endless), &["NaN"])?;
    let two = Input::new(sequence, &prompt).with_results(2);
    ensure_refused(cache.generate(&[two], endless), &["2 results; expected 1"])
}
