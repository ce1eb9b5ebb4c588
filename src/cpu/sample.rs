//! Draws a token from each row of logits, in time that is linear in the vocabulary.

use super::float::exp;
use super::kernel::Kernel;
use super::scratch::Scratch;
use super::simd::LANES;
use super::threads;
use crate::format::{Choice, Draw, Logprob, MAX_LIKELIEST, NEGLIGIBLE_SCORE, NO_TOKEN};
use bytemuck::{cast_slice, cast_slice_mut};
use std::cmp::Ordering;

/// `table` starts with a [`Draw`] for each row, and holds their contexts.
pub(crate) fn sample(logits: &[f32], cols: usize, table: &[u32]) -> Vec<Choice> {
    let (kernel, rows) = (Kernel::current(), logits.len() / cols);
    let draws: &[Draw] = cast_slice(&table[..rows * Draw::WORDS]);
    let mut choices = vec![[Logprob { token: NO_TOKEN, logprob: 0. }; 1 + MAX_LIKELIEST]; rows];
    let tasks = logits.chunks(cols).zip(draws).zip(&mut choices);
    threads::for_each(tasks, 8 * logits.len(), |((logits, draw), choice)| {
        let context = &table[draw.context_start as usize..][..draw.context_len as usize];
        with_simd!(kernel, |_| sample_row(logits, draw, context, choice))
    });
    choices
}

#[inline(always)]
fn sample_row(logits: &[f32], draw: &Draw, context: &[u32], choice: &mut Choice) {
    let Some(largest) = finite_max(logits) else { return };
    let token = if context.is_empty() {
        choose(logits, largest, draw)
    } else {
        let scores = penalize(logits, draw, context);
        choose(&scores, finite_max(&scores).unwrap_or(largest), draw)
    };
    choice[0].token = token;
    if draw.has_logprobs == 0 {
        return;
    }
    let mut weights = Scratch::new(logits.len());
    write_weights(logits, largest, 1., &mut weights);
    let log_total = sum(&weights).ln() as f32;
    let likeliest = best_tokens(logits, draw.likeliest as usize);
    for (entry, token) in choice.iter_mut().zip([token].into_iter().chain(likeliest)) {
        *entry = Logprob { token, logprob: logits[token as usize] - largest - log_total };
    }
}

/// `None` if there is a NaN or +inf, or nothing but -inf.
#[inline(always)]
fn finite_max(values: &[f32]) -> Option<f32> {
    // The compiler vectorizes a maximum of integers. This maps F32 to I32 in order, and back.
    let flip = |bits: i32| bits ^ (bits >> 31 & i32::MAX);
    let mut largest = i32::MIN;
    for value in values {
        let order = if value.is_nan() { i32::MAX } else { flip(value.to_bits().cast_signed()) };
        largest = largest.max(order);
    }
    Some(f32::from_bits(flip(largest).cast_unsigned())).filter(|largest| largest.is_finite())
}

/// Finite logits stay finite.
fn penalize(logits: &[f32], draw: &Draw, context: &[u32]) -> Scratch {
    let mut scores = Scratch::new(logits.len());
    scores.copy_from_slice(logits);
    // Each score is made from the logit, so a repeated token counts once, and its last place decides.
    for (place, &token) in context.iter().enumerate() {
        let Some(&logit) = logits.get(token as usize).filter(|logit| logit.is_finite()) else {
            continue;
        };
        let repetition = draw.repetition_penalty;
        let score = if logit < 0. { logit * repetition } else { logit / repetition };
        let presence = if place < draw.prompt_len as usize { 0. } else { draw.presence_penalty };
        scores[token as usize] = (score - presence).clamp(f32::MIN, f32::MAX);
    }
    scores
}

#[inline(always)]
fn choose(scores: &[f32], largest: f32, draw: &Draw) -> u32 {
    if draw.inverse_temperature == 0. {
        return scores.iter().position(|&score| score == largest).unwrap_or(0) as u32;
    }
    let mut buffers = [(); 3].map(|()| Scratch::new(scores.len()));
    let top_k = if (draw.top_k as usize) < scores.len() { draw.top_k as usize } else { 0 };
    let last_kept = best_tokens(scores, top_k).last().map(|&token| scores[token as usize]);
    let mut field = Field::new(scores, last_kept, &mut buffers);
    write_weights(field.scores, largest, draw.inverse_temperature, field.weights);
    let nucleus = draw.top_p().map(|top_p| top_p * field.weight_of(|_, _| true));
    let least = draw.min_p.max(exp(-NEGLIGIBLE_SCORE));
    for weight in field.weights.iter_mut() {
        *weight = if *weight < least { 0. } else { *weight };
    }
    // The winner of all is also the winner of the nucleus, if it is in it. If not, the nucleus is
    // among the tokens ahead of it, which have half of the weight on average. So nothing is sorted.
    loop {
        let place = field.race(draw);
        let (winner, own) = (field.tokens[place], field.scores[place]);
        let is_ahead = |token: u32, score: f32| (score > own) | (score == own) & (token > winner);
        match nucleus {
            Some(nucleus) if field.weight_of(is_ahead) >= nucleus => field = field.retain(is_ahead),
            _ => return winner,
        }
    }
}

/// The tokens that may still be drawn.
struct Field<'a> {
    tokens: &'a mut [u32],
    scores: &'a mut [f32],
    weights: &'a mut [f32],
}

impl<'a> Field<'a> {
    /// Those with a score of `least` or more, or else all. The weights are not yet set.
    #[inline(always)]
    fn new(all: &[f32], least: Option<f32>, buffers: &'a mut [Scratch; 3]) -> Self {
        let [tokens, scores, weights] = buffers;
        let field = Self { tokens: cast_slice_mut(tokens), scores, weights };
        let Some(least) = least else {
            field.tokens.iter_mut().enumerate().for_each(|(place, token)| *token = place as u32);
            field.scores.copy_from_slice(all);
            return field;
        };
        let mut len = 0;
        for (token, &score) in all.iter().enumerate().filter(|&(_, &score)| score >= least) {
            (field.tokens[len], field.scores[len]) = (token as u32, score);
            len += 1;
        }
        field.first(len)
    }

    fn first(self, len: usize) -> Self {
        let Self { tokens, scores, weights } = self;
        Self {
            tokens: &mut tokens[..len],
            scores: &mut scores[..len],
            weights: &mut weights[..len],
        }
    }

    #[inline(always)]
    fn retain(self, keeps: impl Fn(u32, f32) -> bool) -> Self {
        let (Self { tokens, scores, weights }, mut len) = (self, 0);
        // A branch for each token would often be mispredicted.
        for place in 0..tokens.len() {
            let (token, score) = (tokens[place], scores[place]);
            (tokens[len], scores[len], weights[len]) = (token, score, weights[place]);
            len += usize::from(keeps(token, score));
        }
        Self { tokens, scores, weights }.first(len)
    }

    #[inline(always)]
    fn weight_of(&self, counts: impl Fn(u32, f32) -> bool) -> f64 {
        let (mut total, mut counted) = (0., [0.; 64 * LANES]);
        let parts = self.tokens.chunks(counted.len()).zip(self.scores.chunks(counted.len()));
        for ((tokens, scores), weights) in parts.zip(self.weights.chunks(counted.len())) {
            let part = tokens.iter().zip(scores).zip(weights);
            for (counted, ((&token, &score), &weight)) in counted.iter_mut().zip(part) {
                *counted = if counts(token, score) { weight } else { 0. };
            }
            total += sum(&counted[..weights.len()]);
        }
        total
    }

    /// The winner's place.
    #[inline(always)]
    fn race(&self, draw: &Draw) -> usize {
        let (mut winner, mut shortest) = (0, f32::MAX);
        for (place, (&token, &weight)) in self.tokens.iter().zip(&*self.weights).enumerate() {
            // The exponential number is no less than the uniform one, which spares most logarithms.
            let uniform = draw.uniform(token);
            if uniform < shortest * weight {
                let time = -(-uniform.min(1f32.next_down())).ln_1p() / weight;
                if time < shortest {
                    (winner, shortest) = (place, time);
                }
            }
        }
        winner
    }
}

/// Each token's probability over that of the likeliest.
#[inline(always)]
fn write_weights(scores: &[f32], largest: f32, inverse_temperature: f32, weights: &mut [f32]) {
    for (weight, score) in weights.iter_mut().zip(scores) {
        // Far smaller weights would be subnormal, which is slow on some cores.
        *weight = exp(((score - largest) * inverse_temperature).max(-2. * NEGLIGIBLE_SCORE));
    }
}

#[inline(always)]
fn sum(values: &[f32]) -> f64 {
    let ((vectors, rest), mut sums) = (values.as_chunks::<LANES>(), [0.; LANES]);
    for vector in vectors {
        for lane in 0..LANES {
            sums[lane] += f64::from(vector[lane]);
        }
    }
    sums.into_iter().chain(rest.iter().copied().map(f64::from)).sum()
}

/// Up to `count` tokens of finite scores, best first, and the lower id first in a tie.
fn best_tokens(scores: &[f32], count: usize) -> Vec<u32> {
    if count == 0 {
        return Vec::new();
    }
    let order = |a: &(f32, u32), b: &(f32, u32)| {
        b.0.partial_cmp(&a.0).unwrap_or(Ordering::Equal).then(a.1.cmp(&b.1))
    };
    let (mut best, mut to_beat) = (Vec::new(), f32::NEG_INFINITY);
    for (token, &score) in scores.iter().enumerate() {
        if score > to_beat {
            best.push((score, token as u32));
            if best.len() == 2 * count {
                to_beat = best.select_nth_unstable_by(count - 1, order).1.0;
                best.truncate(count);
            }
        }
    }
    best.sort_unstable_by(order);
    best.into_iter().take(count).map(|(_, token)| token).collect()
}
