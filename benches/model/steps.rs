//! Times the steps of any model's cache.

use anyhow::{Result, ensure};
use candle_fp8::{Input, KvCache, Sampling, SequenceId};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use std::ops::ControlFlow;
use std::time::Instant;

pub const WARM_STEPS: usize = 8;
pub const STEPS: usize = 128;
const REPEATS: usize = 3;

/// What each timed step takes.
#[derive(Clone, Copy)]
pub struct Load {
    pub sequences: usize,
    /// The tokens that each holds at the start.
    pub held: usize,
    /// New tokens of each, with a result for every one. All but the first are then cut off again.
    pub tokens: usize,
    /// The prompt of a further, new sequence.
    pub prompt: usize,
    /// At a temperature of 0.7 and a top-p of 0.9.
    pub is_sampled: bool,
}

impl Load {
    pub const fn greedy(sequences: usize, held: usize) -> Self {
        Self { sequences, held, tokens: 1, prompt: 0, is_sampled: false }
    }

    pub fn tokens_in_a_step(self) -> usize {
        self.sequences * self.tokens + self.prompt
    }

    /// The tokens that a cache needs room for.
    pub fn room(self) -> usize {
        self.sequences * (self.held + 256) + self.prompt
    }

    /// The recurrent states that it needs room for: a sequence's own, and one for each new token.
    pub fn states(self) -> usize {
        self.sequences * (1 + self.tokens + usize::from(self.has_snapshots())) + 4
    }

    /// Whether each run can begin at a snapshot. Those of a larger batch would take tens of
    /// gigabytes, so its prompts run again.
    fn has_snapshots(self) -> bool {
        self.sequences <= 32
    }
}

pub struct Steps {
    pub cache: KvCache,
    rng: SmallRng,
}

impl Steps {
    pub fn new(cache: KvCache) -> Self {
        Self { cache, rng: SmallRng::seed_from_u64(0) }
    }

    fn random_tokens(&mut self, count: usize) -> Vec<u32> {
        (0..count).map(|_| self.rng.random_range(100..30_000)).collect()
    }

    /// Seconds until the first new token is on the host.
    pub fn prompt(&mut self, tokens: usize) -> Result<f64> {
        let mut time = || {
            let (prompt, start) = (self.random_tokens(tokens), Instant::now());
            let sequence = self.cache.add();
            self.cache.sample(&[Input::new(sequence, &prompt)])?;
            self.cache.free(sequence)?;
            Ok(start.elapsed().as_secs_f64())
        };
        // The second of these records a short prompt's graph.
        time().and(time())?;
        median(time)
    }

    /// Seconds a step, and the sequences with their next tokens. The caller frees those.
    pub fn decode(&mut self, load: Load) -> Result<(f64, Vec<SequenceId>, Vec<u32>)> {
        let sequences: Vec<_> = (0..load.sequences).map(|_| self.cache.add()).collect();
        let prompts = self.random_tokens(load.sequences * load.held);
        let options = |seed| Sampling::new(0.7, seed).with_top_p(0.9);
        let options = |seed| if load.is_sampled { options(seed) } else { Sampling::greedy() };
        let options: Vec<_> = (0..load.sequences as u64).map(options).collect();
        let (replays, mut next) = (self.cache.replayed_steps(), Vec::new());
        let seconds = median(|| {
            self.hold(load, &sequences, &prompts)?;
            next = self.random_tokens(load.sequences * load.tokens);
            if load.tokens_in_a_step() == load.sequences {
                return self.generate(&sequences, &mut next, &options);
            }
            let mut start = Instant::now();
            for step in 0..WARM_STEPS + STEPS {
                if step == WARM_STEPS {
                    start = Instant::now();
                }
                next = self.step(load, &sequences, &next, &options)?;
            }
            Ok(start.elapsed().as_secs_f64() / STEPS as f64)
        })?;
        let replays = (self.cache.replayed_steps() - replays) as usize;
        ensure!(replays == 0 || replays >= REPEATS * STEPS, "only {replays} steps were replayed");
        Ok((seconds, sequences, next))
    }

    /// Seconds a step, for single tokens. Each step's tokens reach the host, and the last are left in `next`.
    fn generate(
        &mut self,
        sequences: &[SequenceId],
        next: &mut [u32],
        options: &[Sampling],
    ) -> Result<f64> {
        let (first, mut times) = (next.to_vec(), Vec::new());
        let inputs = sequences.iter().zip(first.chunks(1)).zip(options);
        let inputs = inputs.map(|((&id, ids), options)| Input::new(id, ids).with_sampling(options));
        self.cache.generate(&inputs.collect::<Vec<_>>(), |sampled| {
            next.iter_mut().zip(sampled).for_each(|(id, sampled)| *id = sampled.token);
            times.push(Instant::now());
            if times.len() < WARM_STEPS + STEPS {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        })?;
        Ok((times[times.len() - 1] - times[WARM_STEPS - 1]).as_secs_f64() / STEPS as f64)
    }

    /// Leaves each sequence with its prompt and no more.
    fn hold(&mut self, load: Load, sequences: &[SequenceId], prompts: &[u32]) -> Result<()> {
        if sequences.iter().try_for_each(|&id| self.cache.truncate(id, load.held)).is_ok() {
            return Ok(());
        }
        sequences.iter().try_for_each(|&id| self.cache.truncate(id, 0))?;
        let prompts = sequences.iter().zip(prompts.chunks(load.held));
        self.cache.sample(&prompts.map(|(&id, ids)| Input::new(id, ids)).collect::<Vec<_>>())?;
        if load.has_snapshots() {
            sequences.iter().try_for_each(|&id| self.cache.snapshot(id))?;
        }
        Ok(())
    }

    fn step(
        &mut self,
        load: Load,
        sequences: &[SequenceId],
        tokens: &[u32],
        options: &[Sampling],
    ) -> Result<Vec<u32>> {
        let (prompt, newcomer) = (self.random_tokens(load.prompt), self.cache.add());
        let inputs = sequences.iter().zip(tokens.chunks(load.tokens)).zip(options);
        let inputs = inputs.map(|((&id, ids), options)| {
            Input::new(id, ids).with_results(ids.len()).with_sampling(options)
        });
        let inputs = inputs.chain((load.prompt > 0).then(|| Input::new(newcomer, &prompt)));
        let sampled = self.cache.sample(&inputs.collect::<Vec<_>>())?;
        self.cache.free(newcomer)?;
        for &id in sequences {
            self.cache.truncate(id, self.cache.tokens(id)? + 1 - load.tokens)?;
        }
        Ok(sampled[..tokens.len()].iter().map(|sampled| sampled.token).collect())
    }
}

fn median(mut time: impl FnMut() -> Result<f64>) -> Result<f64> {
    let mut times = (0..REPEATS).map(|_| time()).collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    Ok(times[REPEATS / 2])
}
