//! The gated delta rule and Mamba-2's scan, in F32 and in chunks. A task is one head of one sequence.

use super::Span;
use super::chunk::{Chunk, Gates, Key};
use super::sweep::{HeadState, vectors};
use crate::cpu::float::sigmoid;
use crate::cpu::kernel::Kernel;
use crate::cpu::matrices::Matrices;
use crate::cpu::scratch::Scratch;
use crate::cpu::simd::{LANES, Simd};
use crate::cpu::threads;
use crate::format::limits::MAX_SCAN_KEY_WIDTH;
use crate::format::{ScanHeads, ScanRule};
use std::collections::{BTreeMap, HashMap};

/// Three tokens for each vector of a strip, so that their sums about fill the registers.
const LONGEST_CHUNK: usize = 6;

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
        let mut state = HeadState::new::<S>([before, task.saves[0].1], (key_width, value_width));
        let mut buffer = Scratch::new(2 * LONGEST_CHUNK * MAX_SCAN_KEY_WIDTH);
        let (keys, mut row) = (buffer.as_chunks_mut().0, task.first_row);
        for (end, saved) in task.saves {
            while row < end {
                let outs = &mut task.outs[row - task.first_row..end - task.first_row];
                let (at, state) = ((row, task.head), &mut state);
                row += match outs.len().min(3 * vectors::<S>()) {
                    LONGEST_CHUNK => self.advance::<S, LONGEST_CHUNK>(simd, at, keys, state, outs),
                    3.. => self.advance::<S, 3>(simd, at, keys, state, outs),
                    _ => self.advance::<S, 1>(simd, at, keys, state, outs),
                };
            }
            state.save::<S>(saved);
        }
    }

    /// Runs a head's `N` tokens from `first_row` on, and gives their number.
    #[inline(always)]
    fn advance<S: Simd, const N: usize>(
        &self,
        simd: S,
        (first_row, head): (usize, usize),
        keys: &mut [Key],
        state: &mut HeadState,
        outs: &mut [&mut [f32]],
    ) -> usize {
        let ScanHeads { key_heads, value_heads, key_width, value_width } = self.heads;
        let ([q_col, k_col, v_col], own_key) =
            (self.rule.columns(self.heads), head / (value_heads / key_heads) * key_width);
        let [q_col, k_col, v_col] = [q_col + own_key, k_col + own_key, v_col + head * value_width];
        let (q, k) = keys.as_chunks_mut::<N>().0.split_at_mut(1);
        let (q, k, outs) = (&mut q[0], &mut k[0], &mut outs.as_chunks_mut::<N>().0[0]);
        let mut gates = [Gates::default(); N];
        for t in 0..N {
            let row = first_row + t;
            self.x.read_floats_at(simd, (row, q_col), &mut q[t][..key_width]);
            self.x.read_floats_at(simd, (row, k_col), &mut k[t][..key_width]);
            self.x.read_floats_at(simd, (row, v_col), outs[t]);
            gates[t] = self.gates(row, head);
        }
        let chunk = Chunk::new(simd, (self.rule, key_width), [q, k], &gates);
        let both = (&chunk, self.constants[head][2]);
        // The next chunk's inputs lie a row apart, where the hardware does not look for them.
        let strips = value_width.div_ceil(vectors::<S>() * LANES);
        let fetch = |strip: usize| {
            for t in (strip..N).step_by(strips) {
                for (col, len) in [(q_col, key_width), (k_col, key_width), (v_col, value_width)] {
                    self.x.prefetch((first_row + N + t, col), len);
                }
            }
        };
        match self.rule {
            ScanRule::Delta => state.advance::<S, N, true>(simd, both, outs, fetch),
            ScanRule::Mamba2 => state.advance::<S, N, false>(simd, both, outs, fetch),
        }
        N
    }

    #[inline(always)]
    fn gates(&self, row: usize, head: usize) -> Gates {
        let (index, [rate, bias, _]) = (row * self.heads.value_heads + head, self.constants[head]);
        let step =
            softplus(self.steps[index] + bias).clamp(self.step_limits[0], self.step_limits[1]);
        let strength = match self.rule {
            ScanRule::Delta => sigmoid(self.betas[index]),
            ScanRule::Mamba2 => step,
        };
        Gates { shrink: (-rate * step).exp_m1(), strength }
    }
}

fn softplus(x: f32) -> f32 {
    if x > 20. { x } else { x.exp().ln_1p() }
}
