//! The sampler against a twin that sorts, in F64.

use crate::support::{Cases, ensure_refused, for_each_kernel, randn, views};
use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::{Sampled, Sampling, ops};
use std::collections::HashSet;

on_every_device!(
    draws_follow_the_twin,
    cuts_of_a_large_vocabulary_keep_the_tokens_of_the_twin,
    one_seed_draws_anew_at_each_position,
    a_row_does_not_depend_on_its_batch_mates,
    log_probabilities_are_the_models_own,
    extreme_values_still_draw_the_likeliest,
    bad_rows_and_options_are_refused,
);

const FORBIDDEN: f32 = f32::NEG_INFINITY;

#[derive(Clone, Copy, Debug)]
struct Options {
    temperature: f64,
    top_k: usize,
    top_p: f64,
    min_p: f64,
    repetition: f64,
    presence: f64,
}

const PLAIN: Options =
    Options { temperature: 1., top_k: 0, top_p: 1., min_p: 0., repetition: 1., presence: 0. };

const ALL: Options =
    Options { temperature: 1.4, top_k: 12, top_p: 0.9, min_p: 0.1, repetition: 1.3, presence: 0.4 };

/// The first three are the prompt. Some repeat, and some are outside every vocabulary here.
const CONTEXT: [u32; 10] = [0, 1, 5, 1, 2, 2, u32::MAX, 7, 1 << 30, 12];
const PROMPT: usize = 3;

impl Options {
    fn sampling(self, seed: u64) -> Sampling {
        Sampling::new(self.temperature, seed)
            .with_min_p(self.min_p)
            .with_top_p(self.top_p)
            .with_top_k(self.top_k)
            .with_presence_penalty(self.presence, PROMPT)
            .with_repetition_penalty(self.repetition)
    }

    /// Each token's probability, by the steps of transformers' logits processors.
    fn twin(self, logits: &[f32], context: &[u32]) -> Vec<f64> {
        let score = |(token, &logit): (u32, &f32)| {
            let penalty = if context.contains(&token) { self.repetition } else { 1. };
            let score = f64::from(logit) * if logit < 0. { penalty } else { penalty.recip() };
            let is_present = context.iter().skip(PROMPT).any(|&other| other == token);
            (score - if is_present { self.presence } else { 0. }) / self.temperature
        };
        let mut scores: Vec<f64> = (0..).zip(logits).map(score).collect();
        let mut rising = Vec::from_iter(0..scores.len());
        rising.sort_by(|&a, &b| (scores[a] + 0.).total_cmp(&(scores[b] + 0.)));
        if self.top_k > 0 {
            let last = scores[rising[scores.len().saturating_sub(self.top_k)]];
            scores.iter_mut().filter(|score| **score < last).for_each(|s| *s = f64::NEG_INFINITY);
        }
        let (probabilities, mut sum) = (softmax(&scores), 0.);
        let likeliest = probabilities[rising[rising.len() - 1]];
        for &token in &rising[..rising.len() - 1] {
            sum += probabilities[token];
            // The margin is for sums that are exactly on the edge, as those of equal tokens can be.
            if sum <= 1. - self.top_p + 1e-12 || probabilities[token] < self.min_p * likeliest {
                scores[token] = f64::NEG_INFINITY;
            }
        }
        softmax(&scores)
    }
}

fn softmax(scores: &[f64]) -> Vec<f64> {
    let largest = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = scores.iter().map(|score| (score - largest).exp()).sum();
    scores.iter().map(|score| (score - largest).exp() / total).collect()
}

fn normal(len: usize, deviation: f64, seed: u64) -> Result<Vec<f32>> {
    Ok((randn(len, seed)? * deviation)?.to_vec1()?)
}

fn draw_one(row: &[f32], options: &Sampling, context: &[u32], device: &Device) -> Result<Sampled> {
    let logits = Tensor::new(row, device)?.unsqueeze(0)?;
    ops::sample(&logits, &[(options, context)])?.pop().context("no result")
}

/// The tokens that `draws` give, each from the same row.
fn draw_all(row: &[f32], draws: &[(Sampling, &[u32])], device: &Device) -> Result<Vec<u32>> {
    let (row, mut tokens) = (Tensor::new(row, device)?, Vec::new());
    for draws in draws.chunks(((1 << 22) / row.elem_count()).min(2000)) {
        let draws: Vec<_> = draws.iter().map(|(options, context)| (options, *context)).collect();
        let drawn = ops::sample(&row.broadcast_left(draws.len())?, &draws)?;
        tokens.extend(drawn.iter().map(|drawn| drawn.token));
    }
    Ok(tokens)
}

/// Pearson's test, with neighbouring tokens pooled until each pool expects ten draws. No token
/// without a probability was drawn, and every one that expects 20 draws was.
fn ensure_distributed(tokens: &[u32], probabilities: &[f64]) -> Result<()> {
    let mut counts = vec![0.; probabilities.len()];
    tokens.iter().for_each(|&token| counts[token as usize] += 1.);
    let mut pools = vec![(0., 0.)];
    for (token, (&count, probability)) in counts.iter().zip(probabilities).enumerate() {
        let expected = probability * tokens.len() as f64;
        let is_possible = if count > 0. { expected > 0. } else { expected < 20. };
        ensure!(is_possible, "token {token} was drawn {count} times, and expects {expected:.1}");
        let pool = pools.last_mut().context("no pool")?;
        *pool = (pool.0 + count, pool.1 + expected);
        if pool.1 >= 10. {
            pools.push((0., 0.));
        }
    }
    let rest = pools.pop().context("no pool")?;
    pools[0] = (pools[0].0 + rest.0, pools[0].1 + rest.1);
    let statistic: f64 = pools.iter().map(|(count, mean)| (count - mean).powi(2) / mean).sum();
    // Laurent and Massart's bound on the tail of chi-squared, for a chance of e^-10.
    let freedom = (pools.len() - 1) as f64;
    let bound = freedom + 2. * (10. * freedom).sqrt() + 20.;
    ensure!(statistic < bound, "chi-squared is {statistic:.1}, over {bound:.1}");
    Ok(())
}

fn check(row: &[f32], options: Options, count: u64, device: &Device) -> Result<()> {
    let draws: Vec<_> = (0..count).map(|seed| (options.sampling(seed), &CONTEXT[..])).collect();
    ensure_distributed(&draw_all(row, &draws, device)?, &options.twin(row, &CONTEXT))
}

fn draws_follow_the_twin(device: &Device) -> Result<()> {
    let smooth = normal(41, 1.5, 1)?;
    let rows = [
        ("tied", smooth.iter().map(|logit| logit.round()).collect()),
        ("forbidden", smooth.iter().map(|&x| if x > 0.5 { FORBIDDEN } else { x - 90. }).collect()),
        ("smooth", smooth.clone()),
        ("equal", vec![-2.; 10]),
        ("single", vec![3.]),
    ];
    let options = [
        PLAIN,
        Options { temperature: 0.6, ..PLAIN },
        Options { top_k: 1, ..PLAIN },
        Options { top_k: 5, ..PLAIN },
        Options { top_k: 40, ..PLAIN },
        Options { top_p: 0., ..PLAIN },
        Options { top_p: 0.1, ..PLAIN },
        Options { top_p: 0.7, temperature: 2., ..PLAIN },
        Options { top_p: 0.6, top_k: 7, ..PLAIN },
        Options { min_p: 0.2, temperature: 1.5, ..PLAIN },
        Options { min_p: 0.3, top_p: 0.8, ..PLAIN },
        Options { min_p: 1., ..PLAIN },
        Options { repetition: 1.7, ..PLAIN },
        Options { presence: 0.8, ..PLAIN },
        Options { repetition: 0.7, presence: -0.5, ..PLAIN },
        ALL,
    ];
    let mut cases = Cases::default();
    for (name, row) in &rows {
        for options in options {
            cases.check(format!("{name}, {options:?}"), || check(row, options, 10_000, device));
        }
    }
    cases.finish()?;
    // The test can tell a temperature that is a tenth off.
    let draws: Vec<_> = (0..10_000).map(|seed| (Sampling::new(1.1, seed), &[][..])).collect();
    let tokens = draw_all(&smooth, &draws, device)?;
    ensure!(ensure_distributed(&tokens, &PLAIN.twin(&smooth, &[])).is_err());
    Ok(())
}

/// A GPU cuts these rows into chunks. Where a cut keeps few tokens, each of them must be drawn.
fn cuts_of_a_large_vocabulary_keep_the_tokens_of_the_twin(device: &Device) -> Result<()> {
    const LEN: usize = 20_011;
    let flat = normal(LEN, 0.01, 2)?;
    let mut peaked = normal(LEN, 2., 3)?;
    for (rank, token) in [LEN - 1, 0, 4095, 4096, 12, 9000, 8191].into_iter().enumerate() {
        peaked[token] = 12. - rank as f32 / 4.;
    }
    let few_tied: Vec<_> = (0..LEN).map(|token| if token % 701 == 0 { 9. } else { 0. }).collect();
    let mut cases = Cases::default();
    for (name, row, options) in [
        ("flat", &flat, Options { temperature: 0.007, top_p: 0.9, ..PLAIN }),
        ("flat", &flat, Options { temperature: 0.7, top_p: 0.9, ..PLAIN }),
        ("flat", &flat, Options { top_p: 0.001, ..PLAIN }),
        ("flat", &flat, Options { top_k: 25, ..PLAIN }),
        ("flat", &flat, Options { top_k: 5000, top_p: 0.0041, ..PLAIN }),
        ("peaked", &peaked, PLAIN),
        ("peaked", &peaked, Options { temperature: 0.7, top_p: 0.9, ..PLAIN }),
        ("peaked", &peaked, ALL),
        ("tied", &few_tied, Options { top_k: 3, ..PLAIN }),
        ("tied", &few_tied, Options { top_p: 0.5, ..PLAIN }),
        ("equal", &vec![1.; LEN], Options { top_p: 0.001, ..PLAIN }),
    ] {
        cases.check(format!("{name}, {options:?}"), || check(row, options, 1000, device));
    }
    cases.finish()
}

fn one_seed_draws_anew_at_each_position(device: &Device) -> Result<()> {
    let (row, text) = (normal(6, 0.7, 4)?, vec![0; 20_000]);
    let draws: Vec<_> = (0..text.len()).map(|len| (PLAIN.sampling(7), &text[..len])).collect();
    let (tokens, single) = (draw_all(&row, &draws, device)?, PLAIN.twin(&row, &[]));
    // Each pair of neighbours is as likely as two independent draws make it.
    let pairs: Vec<_> = tokens.chunks(2).map(|pair| 6 * pair[0] + pair[1]).collect();
    ensure_distributed(&pairs, &Vec::from_iter((0..36).map(|i| single[i / 6] * single[i % 6])))
}

/// Every kind of row in one small call, which also suits a sanitizer.
fn a_row_does_not_depend_on_its_batch_mates(device: &Device) -> Result<()> {
    let options = [
        Sampling::greedy(),
        Sampling::greedy().with_repetition_penalty(2.).with_logprobs(0),
        Sampling::new(1., 1),
        Sampling::new(1., 2).with_top_k(40),
        Sampling::new(3., 3).with_top_p(0.5).with_logprobs(20),
        ALL.sampling(4).with_logprobs(3),
    ];
    let logits = (randn((options.len(), 9001), 5)? * 4.)?.round()?;
    let context: Vec<u32> = (0..700).map(|i| i * 13).collect();
    let draws: Vec<_> = options.iter().zip(1..).map(|(o, i)| (o, &context[..100 * i])).collect();
    let together = ops::sample(&logits.to_device(device)?, &draws)?;
    for (row, (options, context)) in draws.iter().enumerate() {
        let alone = draw_one(&logits.get(row)?.to_vec1()?, options, context, device)?;
        ensure!(alone == together[row], "row {row}: {alone:?}, and {:?}", together[row]);
    }
    for (name, view) in views(&logits, device)? {
        ensure!(ops::sample(&view, &draws)? == together, "{name}");
    }
    // Both devices have the same random numbers, as do all of the CPU's instruction sets.
    for_each_kernel(&Device::Cpu, || {
        let on_cpu = ops::sample(&logits, &draws)?;
        ensure!(on_cpu.iter().zip(&together).all(|(a, b)| a.token == b.token), "{on_cpu:?}");
        Ok(())
    })
}

fn log_probabilities_are_the_models_own(device: &Device) -> Result<()> {
    let check = |row: &[f32], count: usize| {
        let twin = softmax(&Vec::from_iter(row.iter().map(|&logit| f64::from(logit))));
        let mut order: Vec<_> = (0..row.len()).filter(|&token| row[token].is_finite()).collect();
        order.sort_by(|&a, &b| twin[b].total_cmp(&twin[a]));
        let plain = draw_one(row, &ALL.sampling(1), &CONTEXT, device)?;
        ensure!(plain.logprob.is_none() && plain.likeliest.is_empty());
        let drawn = draw_one(row, &ALL.sampling(1).with_logprobs(count), &CONTEXT, device)?;
        ensure!(drawn.token == plain.token, "asking for them changed the token");
        let tokens = drawn.likeliest.iter().map(|&(token, _)| token as usize);
        ensure!(tokens.eq(order.iter().copied().take(count)), "{drawn:?}");
        let chosen = (drawn.token, drawn.logprob.context("no log-probability")?);
        for &(token, found) in drawn.likeliest.iter().chain([&chosen]) {
            let expected = twin[token as usize].ln();
            ensure!((f64::from(found) - expected).abs() < 1e-5, "{token}: {found}, not {expected}");
        }
        ensure!(draw_one(row, &Sampling::default(), &[], device)?.token as usize == order[0]);
        Ok(())
    };
    let mut cases = Cases::default();
    for len in [1, 7, 4097, 151_936] {
        let smooth = normal(len, 3., 6)?;
        let few = (0..len).map(|i| if i % 20_000 < 3 { smooth[i] + 500. } else { FORBIDDEN });
        let tied = smooth.iter().map(|logit| logit.round());
        for (name, row) in [("few", few.collect()), ("tied", tied.collect()), ("smooth", smooth)] {
            for count in [0, 1, 20] {
                cases.check(format!("{name}, {count} of {len}"), || check(&row, count));
            }
        }
    }
    cases.finish()
}

fn extreme_values_still_draw_the_likeliest(device: &Device) -> Result<()> {
    let (usual, huge) = ([1., 3., FORBIDDEN, 2.], [f32::MIN, f32::MAX, FORBIDDEN, 1e38]);
    let new = Sampling::new;
    for (row, options, expected) in [
        (usual, new(1e-300, 0), 1),
        (usual, new(1e-30, 0).with_top_p(0.99).with_top_k(usize::MAX), 1),
        (usual, new(1e38, 0).with_top_p(0.3), 1),
        (usual, new(1., 0).with_repetition_penalty(1.2e-38), 3),
        (usual, Sampling::greedy().with_presence_penalty(-1.5, 0), 3),
        (usual, Sampling::greedy().with_presence_penalty(-1.5, 99), 1),
        (huge, new(1., 0).with_top_p(0.9).with_top_k(3), 1),
        ([FORBIDDEN, FORBIDDEN, FORBIDDEN, f32::MIN], new(1., 0).with_repetition_penalty(9.), 3),
    ] {
        let token = draw_one(&row, &options, &[2, 3], device)?.token;
        ensure!(token == expected, "{options:?} drew {token} from {row:?}");
    }
    let draws: Vec<_> = (0..100).map(|seed| (new(1e38, seed), &[][..])).collect();
    ensure!(HashSet::from_iter(draw_all(&usual, &draws, device)?) == HashSet::from([0, 1, 3]));
    Ok(())
}

fn bad_rows_and_options_are_refused(device: &Device) -> Result<()> {
    let greedy = Sampling::greedy();
    for (usual, odd) in
        [(0., f32::NAN), (0., -f32::NAN), (0., f32::INFINITY), (FORBIDDEN, FORBIDDEN)]
    {
        let mut values = [vec![0.; 5000], vec![usual; 5000]].concat();
        values[5012] = odd;
        let logits = Tensor::from_vec(values, (2, 5000), device)?;
        for options in [greedy.clone(), PLAIN.sampling(0), ALL.sampling(0).with_logprobs(2)] {
            let draws = [(&options, &CONTEXT[..]); 2];
            ensure_refused(ops::sample(&logits, &draws), &["row 1", "NaN"])?;
        }
    }
    let zeros = |dims: &[usize], dtype| Tensor::zeros(dims, dtype, device);
    let logits = zeros(&[1, 4], DType::F32)?;
    for (options, name) in [
        (Sampling::new(-1., 0), "temperature is -1"),
        (Sampling::new(f64::NAN, 0), "temperature is NaN"),
        (Sampling::new(f64::INFINITY, 0), "temperature is inf"),
        (Sampling::greedy().with_top_p(1.5), "top-p is 1.5"),
        (Sampling::greedy().with_min_p(-0.1), "min-p is -0.1"),
        (Sampling::greedy().with_repetition_penalty(0.), "repetition penalty is 0"),
        (Sampling::greedy().with_presence_penalty(f64::NAN, 0), "presence penalty is NaN"),
        (Sampling::greedy().with_logprobs(21), "at most 20"),
    ] {
        ensure_refused(ops::sample(&logits, &[(&options, &[])]), &[name])?;
    }
    let one = [(&greedy, &[][..])];
    ensure_refused(ops::sample(&zeros(&[2, 4], DType::F32)?, &one), &["[2, 4]", "1 draws"])?;
    ensure_refused(ops::sample(&zeros(&[4], DType::F32)?, &one), &["[rows, vocabulary]"])?;
    ensure_refused(ops::sample(&logits.narrow(1, 0, 0)?, &one), &["[1, 0]"])?;
    ensure_refused(ops::sample(&zeros(&[1, 4], DType::BF16)?, &one), &["BF16", "F32"])?;
    ensure!(ops::sample(&logits.narrow(0, 0, 0)?, &[])?.is_empty());
    Ok(())
}
