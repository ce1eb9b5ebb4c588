use super::bound;
use super::layer::Rule::{ConvAlone, Delta, Mamba2};
use super::layer::{POISON, Spec, Weights, text};
use super::twin::Twin;
use crate::support::{Cases, DTYPES, for_each_kernel, relative_error, values};
use anyhow::{Context, Result, ensure};
use candle_core::DType::{BF16, F32};
use candle_core::{DType, Device};
use candle_fp8::{CacheError, Input, KvCache, SequenceId};

on_every_device!(
    every_kernel,
    real_widths_around_every_chunk,
    other_sizes,
    the_longest_sequences,
    forks_and_rejected_drafts,
    a_draft_without_room_is_not_held,
    a_nan_stays_in_its_sequence,
);

const DELTA_NET: Spec = Spec::new(Delta, [2, 4], [128, 128]);
const NEMOTRON: Spec = Spec::new(Mamba2, [2, 4], [128, 64]);

/// Steps `texts`, and holds each sequence's results to `bound`.
fn check_step(
    cache: &mut KvCache,
    texts: &[(SequenceId, &[u32], &[f64])],
    bound: f64,
) -> Result<()> {
    let inputs: Vec<_> = texts
        .iter()
        .map(|&(sequence, ids, _)| Input::new(sequence, ids).with_results(ids.len()))
        .collect();
    let found = values(&cache.hidden_states(&inputs)?)?;
    let mut rest = &found[..];
    for (_, ids, expected) in texts {
        let own = rest.split_off(..expected.len()).context("too few results")?;
        let error = relative_error(own, expected);
        ensure!(
            error < bound,
            "{} new tokens: error {error:.2e}, not under {bound:.0e}",
            ids.len()
        );
    }
    Ok(())
}

/// Each of `steps` has the new tokens of every sequence.
fn check_steps(spec: Spec, steps: &[Vec<usize>], dtypes: &[DType], device: &Device) -> Result<()> {
    let (weights, count) = (Weights::new(spec)?, steps[0].len());
    let (mut twins, mut seed) = (vec![Twin::new(spec, &weights); count], 0);
    let mut advance = |(twin, &len): (&mut Twin, &usize)| {
        seed += 1;
        let ids = text(len, seed);
        (ids.iter().flat_map(|&id| twin.step(id)).collect::<Vec<_>>(), ids)
    };
    let expected: Vec<Vec<_>> =
        steps.iter().map(|step| twins.iter_mut().zip(step).map(&mut advance).collect()).collect();
    let check = |&dtype: &DType| {
        let mut cache = weights.cache(spec, 2 * count, dtype, device)?;
        let sequences: Vec<_> = (0..count).map(|_| cache.add()).collect();
        for (index, step) in expected.iter().enumerate() {
            let texts: Vec<_> = sequences
                .iter()
                .zip(step)
                .map(|(&id, (out, ids))| (id, &ids[..], &out[..]))
                .collect();
            check_step(&mut cache, &texts, bound(dtype))
                .with_context(|| format!("{spec:?}, {dtype:?}, step {index}"))?;
        }
        let repeats = steps.windows(3).any(|run| run[0] == run[1] && run[1] == run[2]);
        ensure!(device.is_cpu() || !repeats || cache.replayed_steps() > 0, "no graph was replayed");
        Ok(())
    };
    let all = || dtypes.iter().try_for_each(check);
    // A GPU's variants differ only in their GEMMs.
    if device.is_cpu() { for_each_kernel(device, all) } else { all() }
}

/// Small enough for the sanitizers.
fn every_kernel(device: &Device) -> Result<()> {
    // States this large are fetched ahead on a GPU.
    check_steps(Spec::new(Delta, [1, 32], [128, 128]), &[vec![1; 3]], &[BF16], device)?;
    let odd = Spec { taps: 6, ..Spec::new(Delta, [1, 2], [10, 7]) };
    let steps = [vec![70, 3], vec![1, 10]];
    [DELTA_NET, NEMOTRON, odd]
        .into_iter()
        .try_for_each(|spec| check_steps(spec, &steps, &[BF16], device))
}

/// Without the norm too, which would hide a wrong scale.
fn real_widths_around_every_chunk(device: &Device) -> Result<()> {
    let lengths = vec![1, 2, 7, 8, 9, 15, 16, 17, 63, 64, 65, 127, 128, 129, 193];
    let short: Vec<_> = (1..=lengths.len()).collect();
    let mut steps = vec![lengths.clone(), short, lengths.iter().rev().copied().collect()];
    steps.extend(vec![vec![1; lengths.len()]; 4]);
    let mut cases = Cases::default();
    for spec in [DELTA_NET, NEMOTRON] {
        let bare = Spec { taps: 0, has_norm: false, ..spec };
        cases.check("whole", || check_steps(spec, &steps, &DTYPES, device));
        cases.check("bare", || check_steps(bare, &steps, &[BF16], device));
    }
    cases.finish()
}

fn other_sizes(device: &Device) -> Result<()> {
    let steps = [vec![3, 70, 1], vec![9, 1, 2], vec![1, 20, 130], vec![1; 3]];
    let mut cases = Cases::default();
    for spec in [
        Spec::new(Delta, [2, 6], [16, 16]),
        Spec { taps: 2, ..Spec::new(Delta, [1, 1], [96, 200]) },
        Spec { taps: 8, ..Spec::new(Delta, [1, 2], [256, 40]) },
        Spec { taps: 1, ..Spec::new(Delta, [3, 3], [5, 37]) },
        Spec { step_limits: [0.5, 1.], ..Spec::new(Mamba2, [1, 8], [64, 80]) },
        Spec { taps: 5, ..Spec::new(Mamba2, [4, 4], [16, 24]) },
        Spec { has_norm: false, ..Spec::new(Mamba2, [1, 3], [130, 6]) },
        Spec::new(ConvAlone, [1, 2], [256, 300]),
        Spec { taps: 7, ..Spec::new(ConvAlone, [1, 1], [3, 5]) },
    ] {
        cases.check("size", || check_steps(spec, &steps, &DTYPES, device));
    }
    cases.finish()
}

/// One head never forgets, and the other does at once. The steps take several passes, and the last
/// pass of the first has two tokens.
fn the_longest_sequences(device: &Device) -> Result<()> {
    const RESULTS: usize = 70;
    for (rule, value_width) in [(Delta, 128), (Mamba2, 64)] {
        let spec = Spec { has_norm: false, ..Spec::new(rule, [1, 2], [128, value_width]) };
        let (weights, ids) = (Weights::new(spec)?, text(131_072, 0));
        let mut twin = Twin::new(spec, &weights);
        let mut caches = Vec::new();
        for (dtype, bound) in [(F32, 1e-4), (BF16, bound(BF16))] {
            let mut cache = weights.cache(spec, 2, dtype, device)?;
            caches.push((cache.add(), cache, dtype, bound));
        }
        for ids in [&ids[..8194], &ids[8194..8300], &ids[8300..]] {
            let outs = ids.iter().map(|&id| twin.step(id));
            let expected: Vec<_> = outs
                .enumerate()
                .filter(|(at, _)| at + RESULTS >= ids.len())
                .map(|(_, out)| out)
                .collect();
            for (sequence, cache, dtype, bound) in &mut caches {
                let found =
                    cache.hidden_states(&[Input::new(*sequence, ids).with_results(RESULTS)])?;
                for head in 0..2 {
                    let own = head * value_width..(head + 1) * value_width;
                    let expected: Vec<_> =
                        expected.iter().flat_map(|out| &out[own.clone()]).copied().collect();
                    let error = relative_error(
                        &values(&found.narrow(1, own.start, own.len())?)?,
                        &expected,
                    );
                    ensure!(error < *bound, "{rule:?}, {dtype:?}, head {head}: error {error:.2e}");
                }
            }
        }
    }
    Ok(())
}

/// Two forks check drafts in every step, and keep each number of their tokens in turn.
fn forks_and_rejected_drafts(device: &Device) -> Result<()> {
    let odd = Spec { taps: 6, ..Spec::new(Mamba2, [1, 2], [9, 5]) };
    for (spec, draft) in [(DELTA_NET, 4), (NEMOTRON, 8), (odd, 8)] {
        let weights = Weights::new(spec)?;
        let mut cache = weights.cache(spec, 2 + 2 * draft, F32, device)?;
        let (first, prompt, mut twin) = (cache.add(), text(20, 0), Twin::new(spec, &weights));
        let expected: Vec<_> = prompt.iter().flat_map(|&id| twin.step(id)).collect();
        check_step(&mut cache, &[(first, &prompt, &expected)], bound(F32))?;
        let mut forks = [(cache.fork(first)?, twin.clone()), (first, twin)];
        for round in 0..=draft + 1 {
            let texts = [text(draft, 2 * round + 1), text(draft, 2 * round + 2)];
            let expected = [0, 1].map(|fork| {
                let mut twin = forks[fork].1.clone();
                texts[fork].iter().flat_map(|&id| twin.step(id)).collect::<Vec<_>>()
            });
            let step = [0, 1].map(|fork| (forks[fork].0, &texts[fork][..], &expected[fork][..]));
            check_step(&mut cache, &step, bound(F32))
                .with_context(|| format!("{spec:?}, round {round}"))?;
            for (fork, (sequence, twin)) in forks.iter_mut().enumerate() {
                let kept = (round + 3 * fork) % (draft + 1);
                cache.truncate(*sequence, cache.tokens(*sequence)? - draft + kept)?;
                texts[fork][..kept].iter().for_each(|&id| drop(twin.step(id)));
            }
        }
        ensure!(device.is_cpu() || cache.replayed_steps() > 0, "no graph was replayed");
    }
    Ok(())
}

fn a_draft_without_room_is_not_held(device: &Device) -> Result<()> {
    let spec = Spec::new(Delta, [1, 1], [8, 8]);
    let mut cache = Weights::new(spec)?.cache(spec, 4, F32, device)?;
    let sequence = cache.add();
    cache.hidden_states(&[Input::new(sequence, &text(10, 0))])?;
    cache.hidden_states(&[Input::new(sequence, &text(6, 1)).with_results(5)])?;
    // The two free states went to the first two results.
    for (tokens, expected) in [(15, 13), (14, 13), (11, 10)] {
        let error = cache.truncate(sequence, tokens).err().context("the cut was made")?;
        ensure!(
            matches!(CacheError::of(&error), Some(CacheError::NotHeld { nearest, .. }) if nearest == expected),
            "a cut to {tokens}: {error}"
        );
    }
    Ok(cache.truncate(sequence, 12)?)
}

fn a_nan_stays_in_its_sequence(device: &Device) -> Result<()> {
    for (spec, lengths) in
        [(DELTA_NET, [20, 30, 70]), (NEMOTRON, [20, 30, 70]), (DELTA_NET, [1, 2, 3])]
    {
        let mut cache = Weights::new(spec)?.cache(spec, 3, BF16, device)?;
        let mut run = |is_poisoned: bool| -> Result<Vec<f64>> {
            let mut texts = lengths.map(|len| text(len, len));
            texts[1][0] = if is_poisoned { POISON } else { 0 };
            let sequences = lengths.map(|_| cache.add());
            let found =
                cache.hidden_states(&[0, 1, 2].map(|at| Input::new(sequences[at], &texts[at])))?;
            sequences.into_iter().try_for_each(|sequence| cache.free(sequence))?;
            values(&found)
        };
        let (clean, poisoned, width) = (run(false)?, run(true)?, spec.values());
        ensure!(poisoned[width..2 * width].iter().all(|value| value.is_nan()), "a NaN was lost");
        ensure!(clean[..width] == poisoned[..width] && clean[2 * width..] == poisoned[2 * width..]);
        ensure!(clean == run(false)?, "a freed state reached a new sequence");
    }
    Ok(())
}
