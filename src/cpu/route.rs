//! Top-k and grouped top-k, by the rule that [`Routing`] states.

use super::matrices::Matrices;
use super::threads;
use crate::format::{Function, Routing, Scoring};

/// `top_k` entries for each token, best first.
pub(crate) struct Routes {
    pub ids: Vec<u32>,
    pub weights: Vec<f32>,
}

/// The rank of an expert that is taken already or whose group was dropped.
const OUT: u32 = 0;

pub(crate) fn route(logits: &Matrices, routing: &Routing, bias: Option<&[f32]>) -> Routes {
    let (tokens, top_k) = (logits.total_rows(), routing.top_k);
    let (mut ids, mut weights) = (vec![0; tokens * top_k], vec![0.; tokens * top_k]);
    let tasks = ids.chunks_mut(top_k).zip(weights.chunks_mut(top_k)).enumerate();
    threads::for_each(tasks, tokens * logits.cols * top_k, |(token, (ids, weights))| {
        let mut scores = vec![0.; logits.cols];
        logits.read_row(token, &mut scores);
        score(&mut scores, routing.scoring);
        let mut ranks = eligible_ranks(&scores, routing, bias);
        for (id, weight) in ids.iter_mut().zip(&mut *weights) {
            let best = take_best(&mut ranks);
            (*id, *weight) = (best as u32, scores[best]);
        }
        let sum: f32 = weights.iter().sum();
        let divisor = if routing.renormalize && sum > 0. { sum } else { 1. };
        // Passing over a NaN would hide a damaged router, which has lost that expert.
        let has_nan = scores.iter().any(|score| score.is_nan());
        let factor = if has_nan { f32::NAN } else { routing.scaling_factor };
        weights.iter_mut().for_each(|weight| *weight = *weight / divisor * factor);
    });
    Routes { ids, weights }
}

fn score(logits: &mut [f32], scoring: Scoring) {
    match scoring {
        Scoring::Sigmoid => logits.iter_mut().for_each(|x| *x = Function::Sigmoid.apply(*x)),
        // Past 20 the softplus of x is x in F32, and the exponential would soon overflow.
        Scoring::SqrtSoftplus => {
            logits.iter_mut().for_each(|x| *x = if *x > 20. { *x } else { x.exp().ln_1p() }.sqrt())
        }
        Scoring::Softmax => {
            let max = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            logits.iter_mut().for_each(|x| *x = (*x - max).exp());
            let sum: f32 = logits.iter().sum();
            logits.iter_mut().for_each(|x| *x /= sum);
        }
    }
}

fn eligible_ranks(scores: &[f32], routing: &Routing, bias: Option<&[f32]>) -> Vec<u32> {
    let biased = |expert: usize| scores[expert] + bias.map_or(0., |bias| bias[expert]);
    let mut ranks: Vec<_> = (0..scores.len()).map(|expert| rank(biased(expert))).collect();
    if routing.kept_groups == routing.groups {
        return ranks;
    }
    let size = scores.len() / routing.groups;
    let summed = if bias.is_some() { size.min(2) } else { 1 };
    let group_rank = |(group, ranks): (usize, &mut [u32])| {
        rank((0..summed).map(|_| biased(group * size + take_best(ranks))).sum())
    };
    let mut groups: Vec<_> = ranks.clone().chunks_mut(size).enumerate().map(group_rank).collect();
    for _ in 0..routing.kept_groups {
        take_best(&mut groups);
    }
    let dropped = ranks.chunks_mut(size).zip(groups).filter(|(_, group)| *group != OUT);
    dropped.for_each(|(ranks, _)| ranks.fill(OUT));
    ranks
}

/// An integer that orders as `score` does, with NaN below every number and above [`OUT`].
fn rank(score: f32) -> u32 {
    match score.to_bits() {
        _ if score.is_nan() => OUT + 1,
        bits if score < 0. => !bits,
        bits => bits | 1 << 31,
    }
}

/// Strikes out the first of the highest ranks, and returns its index.
fn take_best(ranks: &mut [u32]) -> usize {
    let highest = ranks.iter().copied().max();
    let best = ranks.iter().position(|&rank| Some(rank) == highest).unwrap_or(0);
    ranks[best] = OUT;
    best
}
