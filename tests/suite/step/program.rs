//! A seeded random program on a small cache, beside plain lists of the same tokens.

use super::hybrid::{FULL, Hybrid, Mixer, NARROW, POISON, VOCABULARY, WIDE};
use crate::support::ensure_refused;
use anyhow::{Result, bail, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::{CacheError, Capacity, Input, KvCache, Model, SequenceId};
use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;

on_every_device!(
    full_window_and_recurrent_layers_agree_with_recomputing,
    padded_steps_agree_with_recomputing,
    windows_alone_agree_with_recomputing,
);

fn full_window_and_recurrent_layers_agree_with_recomputing(device: &Device) -> Result<()> {
    let mixers = [FULL, NARROW, Mixer::Recurrent, Mixer::Borrower, WIDE];
    let capacity = Capacity::new(64 * 12).with_window_tokens(64 * 9).with_recurrent_states(12);
    run(Hybrid::new(&mixers, DType::F32, device)?, capacity, device)
}

/// Without recurrent layers a GPU pads its steps, and in BF16 it runs the tensor cores' kernels.
fn padded_steps_agree_with_recomputing(device: &Device) -> Result<()> {
    let capacity = Capacity::new(64 * 12).with_window_tokens(64 * 9);
    run(Hybrid::new(&[FULL, NARROW, Mixer::Borrower, WIDE], DType::BF16, device)?, capacity, device)
}

/// Some prompts are longer than the pool, and take several passes.
fn windows_alone_agree_with_recomputing(device: &Device) -> Result<()> {
    let model = Hybrid::new(&[NARROW, Mixer::Recurrent, NARROW], DType::F32, device)?;
    run(model, Capacity::new(64 * 5).with_recurrent_states(12), device)
}

fn run(model: Arc<Hybrid>, capacity: Capacity, device: &Device) -> Result<()> {
    let (cache, rng) = (model.cache(capacity)?, SmallRng::seed_from_u64(1));
    let (room, lists, seen) = (cache.free_tokens(), Vec::new(), BTreeSet::new());
    let mut program = Program { model, device: device.clone(), cache, rng, lists, seen };
    for _ in 0..900 {
        program.act()?;
        for (sequence, list) in &program.lists {
            ensure!(
                program.cache.tokens(*sequence)? == list.len(),
                "{sequence:?} has another length"
            );
        }
    }
    let Program { mut cache, lists, seen, .. } = program;
    let expected = ["cut", "cut refused", "failed", "full", "misuse", "poisoned", "stepped"];
    ensure!(seen == expected.into(), "the program met only {seen:?}");
    let replays = cache.replayed_steps();
    ensure!(if device.is_cuda() { replays > 30 } else { replays == 0 }, "{replays} replays");
    lists.into_iter().try_for_each(|(sequence, _)| cache.free(sequence))?;
    ensure!(cache.free_tokens() == room, "pages were lost");
    Ok(())
}

struct Program {
    model: Arc<Hybrid>,
    device: Device,
    cache: KvCache,
    rng: SmallRng,
    lists: Vec<(SequenceId, Vec<u32>)>,
    seen: BTreeSet<&'static str>,
}

impl Program {
    fn act(&mut self) -> Result<()> {
        self.lists.shuffle(&mut self.rng);
        let Some((sequence, list)) = self.lists.last().cloned() else {
            self.lists.push((self.cache.add(), Vec::new()));
            return Ok(());
        };
        match self.rng.random_range(0..24) {
            0 if self.lists.len() < 5 => self.lists.push((self.cache.add(), Vec::new())),
            1 | 2 if self.lists.len() < 5 => self.lists.push((self.cache.fork(sequence)?, list)),
            3 => {
                self.cache.free(sequence)?;
                self.lists.pop();
                ensure_refused(self.cache.logits(&[Input::new(sequence, &[1])]), &["freed"])?;
            }
            4..=6 => self.cut(sequence, list.len())?,
            7 => self.misuse(sequence)?,
            8 => {
                let poisoned = self.cache.sample(&[Input::new(sequence, &[POISON, 1, 2])]);
                if poisoned.as_ref().err().and_then(CacheError::of).is_none() {
                    ensure_refused(poisoned, &["NaN", &format!("{sequence:?}")])?;
                    self.seen.insert("poisoned");
                }
            }
            _ if list.len() > 450 => self.cut(sequence, list.len())?,
            kind => self.step(kind == 9)?,
        }
        Ok(())
    }

    fn cut(&mut self, sequence: SequenceId, length: usize) -> Result<()> {
        let back = *[0, 1, 3, length].choose(&mut self.rng).unwrap_or(&0);
        let mut tokens = length.saturating_sub(self.rng.random_range(0..=back));
        if let Err(error) = self.cache.truncate(sequence, tokens) {
            let Some(CacheError::NotHeld { nearest, .. }) = CacheError::of(&error) else {
                bail!(error)
            };
            ensure!(nearest < tokens && self.cache.tokens(sequence)? == length);
            self.seen.insert("cut refused");
            tokens = nearest;
            self.cache.truncate(sequence, tokens)?;
        }
        self.seen.insert("cut");
        self.lists.iter_mut().rev().take(1).for_each(|(_, list)| list.truncate(tokens));
        Ok(())
    }

    fn misuse(&mut self, sequence: SequenceId) -> Result<()> {
        let (cache, good) = (&mut self.cache, Input::new(sequence, &[1]));
        ensure_refused(cache.logits(&[good, good]), &["twice"])?;
        ensure_refused(cache.logits(&[good.with_results(2)]), &["2 results"])?;
        ensure_refused(cache.logits(&[Input::new(sequence, &[POISON + 1])]), &["vocabulary"])?;
        let length = cache.tokens(sequence)?;
        if cache.extend(&[(sequence, 2)]).is_ok() {
            ensure_refused(cache.logits(&[good]), &["never written"])?;
            cache.truncate(sequence, length)?;
        }
        self.seen.insert("misuse");
        Ok(())
    }

    fn step(&mut self, fails: bool) -> Result<()> {
        let Self { model, device, cache, rng, lists, seen } = self;
        let count = rng.random_range(1..=lists.len());
        let mut new = Vec::new();
        for _ in 0..count {
            let longest = *[1, 1, 1, 1, 1, 1, 1, 4, 40, 400].choose(rng).unwrap_or(&1);
            let tokens = rng.random_range(1..=longest);
            let ids: Vec<u32> = (0..tokens).map(|_| rng.random_range(0..VOCABULARY)).collect();
            let embedded =
                rng.random_bool(0.1).then(|| model.embed(&Tensor::new(&ids[..], device)?));
            let results = if rng.random_bool(0.8) { 1 } else { rng.random_range(0..=tokens) };
            new.push((ids, embedded.transpose()?, results));
        }
        let inputs = lists.iter().zip(&new).map(|((sequence, _), (ids, embedded, results))| {
            let input = embedded.as_ref().map(|rows| Input::embedded(*sequence, rows));
            input.unwrap_or(Input::new(*sequence, ids)).with_results(*results)
        });
        let inputs: Vec<_> = inputs.collect();
        let fits = cache.fits(&inputs)?;
        model.fails.store(fails, Ordering::Relaxed);
        let outcome = cache.logits(&inputs);
        model.fails.store(false, Ordering::Relaxed);
        let logits = match outcome {
            Ok(logits) if fits => logits,
            Err(error)
                if !fits && matches!(CacheError::of(&error), Some(CacheError::Full { .. })) =>
            {
                seen.insert("full");
                return Ok(());
            }
            outcome => {
                ensure!(fails && fits, "`fits` was {fits}, and the step gave {outcome:?}");
                seen.insert("failed");
                return ensure_refused(outcome, &["the model failed"]);
            }
        };
        let mut end = 0;
        for ((_, list), (ids, _, results)) in lists.iter_mut().zip(&new) {
            list.extend(ids);
            if *results > 0 {
                model.check(&logits.narrow(0, end, *results)?, list)?;
            }
            end += results;
        }
        ensure!(logits.dim(0)? == end, "{:?} for {end} results", logits.dims());
        seen.insert("stepped");
        Ok(())
    }
}
