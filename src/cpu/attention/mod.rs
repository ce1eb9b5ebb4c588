//! Causal attention over a paged KV cache.
//!
//! The queries that share a key head are the *rows* of one problem, token by token. A task is a tile
//! of those rows and a split of their keys. It leaves a partial result for each row, and a second
//! step merges the splits in a fixed order. Tiles and splits depend only on their own sequence, so
//! neither the threads nor the rest of the batch change a bit of its result.

mod cached;
mod decode;
mod flash;
mod softmax;
mod task;

pub(crate) use cached::{Cached, load_fp8_rows, store_fp8_rows};

use super::kernel::Kernel;
use super::matrices::Matrices;
use super::scratch::Scratch;
use super::simd::{LANES, Simd};
use super::threads;
use crate::format::{BatchEntry, KvShape};
use std::f32::consts::LOG2_E;
use task::{Plan, Task};

pub(crate) struct Attention<'a> {
    /// `[tokens, heads, key width]`
    pub q: Matrices<'a>,
    /// `[pages * kv_heads, PAGE_TOKENS, key width]`
    pub keys: Cached<'a>,
    /// The same with the value width. In a latent cache these are the keys, which are wider.
    pub values: Cached<'a>,
    pub shape: KvShape,
    pub entries: &'a [BatchEntry],
    /// Token `i` sees `j` when `0 <= i - j < window`.
    pub window: usize,
    pub scale: f32,
    /// One more logit for each head, which has no value.
    pub sinks: Option<Vec<f32>>,
}

/// A row's partial result is its weighted sum of values, and then these.
const PEAK_AND_TOTAL: usize = 2;

impl Attention<'_> {
    /// `[tokens, heads, value width]`
    pub(crate) fn run(&self) -> Vec<f32> {
        let (kernel, plans) = (Kernel::current(), Plan::of_entries(self));
        let mut partials = Scratch::new(plans.iter().map(Plan::partials_len).sum());
        let mut rest = &mut *partials;
        let mut tasks = Vec::new();
        for task in plans.iter().flat_map(Plan::tasks) {
            let out = rest.split_off_mut(..task.rows.len() * self.partial_len());
            tasks.push((task, out.unwrap_or_default()));
        }
        tasks.sort_by_key(|(task, _)| std::cmp::Reverse(task.cycles()));
        let cycles = tasks.iter().map(|(task, _)| task.cycles()).sum();
        threads::for_each(tasks.into_iter(), cycles, |(task, out)| attend(kernel, &task, out));
        self.merge(kernel, &plans, &partials)
    }

    fn merge(&self, kernel: Kernel, plans: &[Plan], mut partials: &[f32]) -> Vec<f32> {
        let (heads, width, cycles) = (self.q.rows, self.shape.value_width, partials.len());
        let mut out = vec![0.; self.q.total_rows() * width];
        let tokens = plans.iter().flat_map(|plan| {
            let partials = partials.split_off(..plan.partials_len()).unwrap_or_default();
            (0..plan.entry.tokens).map(move |token| (plan, partials, token))
        });
        let tasks = tokens.zip(out.chunks_mut(heads * width));
        threads::for_each(tasks, cycles, |((plan, partials, token), out)| {
            with_simd!(kernel, |_| for (head, out) in out.chunks_exact_mut(width).enumerate() {
                let sink = self.sinks.as_ref().map(|sinks| sinks[head] * LOG2_E);
                softmax::merge(plan.partials_of(partials, token, head), sink, out);
            })
        });
        out
    }

    /// Query heads for each key head.
    fn group(&self) -> usize {
        self.q.rows / self.shape.kv_heads
    }

    fn partial_len(&self) -> usize {
        self.shape.value_width + PEAK_AND_TOTAL
    }
}

/// Fills `out` with the partial result of each of the task's rows.
fn attend(kernel: Kernel, task: &Task, out: &mut [f32]) {
    fn register_tile_rows<S: Simd>(_: S) -> usize {
        S::TILE_VECTORS * LANES
    }
    if 2 * task.rows.len() > with_simd!(kernel, |simd| register_tile_rows(simd)) {
        with_simd!(kernel, |simd| flash::attend(simd, task, out))
    } else {
        with_simd!(kernel, |simd| decode::attend(simd, task, out))
    }
}
