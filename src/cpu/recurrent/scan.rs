//! The gated delta rule and Mamba-2's scan, token by token in F32. A task is one head of one sequence.

use super::Span;
use super::sweep::{Gates, HeadState, Tokens};
use crate::cpu::float::{dot, sigmoid};
use crate::cpu::kernel::Kernel;
use crate::cpu::matrices::Matrices;
use crate::cpu::scratch::Scratch;
use crate::cpu::simd::Simd;
use crate::cpu::threads;
use crate::format::{L2_NORM_EPS, ScanHeads, ScanRule};
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

/// So many tokens' queries and keys fit L1 beside a strip of the state.
const RUN_TOKENS: usize = 16;

pub(crate) struct Scan<'a> {
    pub rule: ScanRule,
    pub heads: ScanHeads,
    /// For each value head: the rate of decay, the bias of the step, and the factor of the skip.
    pub constants: &'a [[f32; 3]],
    pub step_limits: [f32; 2],
    /// The queries, keys and values.
    pub x: Matrices<'a>,
    /// `[rows, value_heads]`, before softplus.
    pub steps: &'a [f32],
    /// The same before the sigmoid. Empty for Mamba-2.
    pub betas: &'a [f32],
}

struct Task<'a> {
    head: usize,
    first_row: usize,
    /// `None` if the task starts from the state that it saves.
    before: Option<&'a [f32]>,
    /// Each with the end of the rows that come before it.
    saves: Vec<(usize, &'a mut [f32])>,
    /// One for each token.
    outs: Vec<&'a mut [f32]>,
}

impl Scan<'_> {
    pub(crate) fn run(&self, spans: &[Span], pool: &mut [f32], out: &mut [f32]) {
        let (kernel, cycles) = (Kernel::current(), out.len() * self.heads.key_width / 8);
        threads::for_each(self.tasks(spans, pool, out).into_iter(), cycles, |task| {
            with_simd!(kernel, |simd| self.scan_head(simd, task))
        });
    }

    /// Deals out the pool's and the output's memory. Forks may start from the same state.
    fn tasks<'a>(&self, spans: &[Span], pool: &'a mut [f32], out: &'a mut [f32]) -> Vec<Task<'a>> {
        let ScanHeads { value_heads, key_width, value_width, .. } = self.heads;
        let head_len = key_width * value_width;
        let saved = spans.iter().flat_map(|span| &span.saves).map(|&(_, state)| (state, true));
        let used: BTreeMap<_, _> = spans.iter().map(|of| (of.before, false)).chain(saved).collect();
        let (mut states, mut next) = (pool.chunks_mut(value_heads * head_len), 0);
        let (mut read, mut written) = (HashMap::new(), HashMap::new());
        for (index, is_saved) in used {
            let state = states.nth(index - std::mem::replace(&mut next, index + 1));
            if is_saved {
                written.insert(index, state.unwrap_or_default());
            } else {
                read.insert(index, &*state.unwrap_or_default());
            }
        }

        let (mut all, mut outs) = (Vec::new(), out.chunks_mut(value_width));
        for span in spans {
            let new = |head| Task {
                head,
                first_row: span.rows.start,
                before: read.get(&span.before).map(|&state| &state[head * head_len..][..head_len]),
                saves: Vec::new(),
                outs: Vec::with_capacity(span.rows.len()),
            };
            let mut tasks: Vec<_> = (0..value_heads).map(new).collect();
            for &(end, state) in &span.saves {
                let heads = written.remove(&state).unwrap_or_default().chunks_mut(head_len);
                tasks.iter_mut().zip(heads).for_each(|(task, own)| task.saves.push((end, own)));
            }
            for _ in span.rows.clone() {
                tasks.iter_mut().zip(&mut outs).for_each(|(task, own)| task.outs.push(own));
            }
            all.append(&mut tasks);
        }
        all
    }

    #[inline(always)]
    fn scan_head<S: Simd>(&self, simd: S, mut task: Task) {
        let ScanHeads { key_width, value_width, .. } = self.heads;
        let before = task.before.unwrap_or_else(|| task.saves[0].1);
        let mut state = HeadState::new::<S>(before, (key_width, value_width));
        let buffer = &mut *Scratch::new(RUN_TOKENS * (2 * key_width + value_width));
        let mut row = task.first_row;
        for (end, saved) in task.saves {
            while row < end {
                let rows = row..end.min(row + RUN_TOKENS);
                let outs = &mut task.outs[row - task.first_row..][..rows.len()];
                row = rows.end;
                let mut gates = [Gates::default(); RUN_TOKENS];
                let tokens = self.read_run(simd, task.head, rows, buffer, &mut gates);
                match self.rule {
                    ScanRule::Delta => state.advance::<S, true>(simd, &tokens, outs),
                    ScanRule::Mamba2 => state.advance::<S, false>(simd, &tokens, outs),
                }
            }
            state.save::<S>(saved);
        }
    }

    /// Copies a head's inputs together, since rows of a power of two would evict one another.
    #[inline(always)]
    fn read_run<'a>(
        &self,
        simd: impl Simd,
        head: usize,
        rows: Range<usize>,
        buffer: &'a mut [f32],
        gates: &'a mut [Gates],
    ) -> Tokens<'a> {
        let ScanHeads { key_heads, value_heads, key_width, value_width } = self.heads;
        let [q_col, k_col, v_col] = self.rule.columns(self.heads);
        let own_key = head / (value_heads / key_heads) * key_width;
        let stride = 2 * key_width + value_width;
        for ((row, token), gates) in rows.clone().zip(buffer.chunks_mut(stride)).zip(&mut *gates) {
            let (q, rest) = token.split_at_mut(key_width);
            let (k, v) = rest.split_at_mut(key_width);
            self.x.read_floats_at(simd, (row, q_col + own_key), q);
            self.x.read_floats_at(simd, (row, k_col + own_key), k);
            self.x.read_floats_at(simd, (row, v_col + head * value_width), v);
            *gates = self.gates(simd, (row, head), q, k);
        }
        Tokens {
            inputs: buffer,
            stride,
            gates: &gates[..rows.len()],
            skip: self.constants[head][2],
        }
    }

    #[inline(always)]
    fn gates(&self, simd: impl Simd, (row, head): (usize, usize), q: &[f32], k: &[f32]) -> Gates {
        let (index, [rate, bias, _]) = (row * self.heads.value_heads + head, self.constants[head]);
        let step =
            softplus(self.steps[index] + bias).clamp(self.step_limits[0], self.step_limits[1]);
        let shrink = (-rate * step).exp_m1();
        let (q_scale, k_scale, strength) = match self.rule {
            ScanRule::Delta => (
                ((dot(simd, q, q) + L2_NORM_EPS) * q.len() as f32).sqrt().recip(),
                (dot(simd, k, k) + L2_NORM_EPS).sqrt().recip(),
                sigmoid(self.betas[index]),
            ),
            ScanRule::Mamba2 => (1., 1., step),
        };
        Gates {
            shrink,
            recall: (1. + shrink) * k_scale,
            write: strength * k_scale,
            read: (1. + shrink) * q_scale,
            overlap: dot(simd, q, k) * q_scale,
        }
    }
}

fn softplus(x: f32) -> f32 {
    if x > 20. { x } else { x.exp().ln_1p() }
}
