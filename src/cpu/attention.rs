//! Causal attention over a paged KV cache.

use super::float::dot;
use super::matrices::Matrices;
use super::threads;
use crate::format::{BatchEntry, KvShape, PAGE_TOKENS};

pub(crate) struct Attention<'a> {
    /// `[tokens, heads, key width]`
    pub q: Matrices<'a>,
    /// `[pages * kv_heads, PAGE_TOKENS, key width]`
    pub keys: Matrices<'a>,
    /// The same with the value width. In a latent cache these are the keys, which are wider.
    pub values: Matrices<'a>,
    pub shape: KvShape,
    pub entries: &'a [BatchEntry],
    /// Token `i` sees `j` when `0 <= i - j < window`.
    pub window: usize,
    pub scale: f32,
    /// One more logit for each head, which has no value.
    pub sinks: Option<Vec<f32>>,
}

impl Attention<'_> {
    /// `[tokens, heads, value width]`
    pub(crate) fn run(&self) -> Vec<f32> {
        let (heads, width) = (self.q.rows, self.shape.value_width);
        let mut out = vec![0.; self.q.total_rows() * width];
        let tokens: Vec<_> = self
            .entries
            .iter()
            .flat_map(|entry| entry.positions().map(move |at| (entry, at)))
            .collect();
        let keys: usize = tokens.iter().map(|(_, position)| self.window.min(position + 1)).sum();
        threads::for_each(out.chunks_mut(width).enumerate(), keys * heads * width, |(row, out)| {
            let (entry, position) = tokens[row / heads];
            self.attend(row, entry, position, out)
        });
        out
    }

    fn attend(&self, row: usize, entry: &BatchEntry, position: usize, out: &mut [f32]) {
        let (head, kv_heads) = (row % self.q.rows, self.shape.kv_heads);
        let rows = ((position + 1).saturating_sub(self.window)..=position).map(|key| {
            let page = entry.pages[key / PAGE_TOKENS] as usize;
            (page * kv_heads + head / (self.q.rows / kv_heads)) * PAGE_TOKENS + key % PAGE_TOKENS
        });
        let (mut q, mut key) = (vec![0.; self.q.cols], vec![0.; self.q.cols]);
        self.q.read_row(row, &mut q);
        let score = |row| {
            self.keys.read_row(row, &mut key);
            dot(&q, &key) * self.scale
        };
        let scores: Vec<f32> = rows.clone().map(score).collect();
        let sink = self.sinks.as_ref().map_or(f32::NEG_INFINITY, |sinks| sinks[head]);
        let peak = scores.iter().copied().fold(sink, f32::max);
        let total =
            scores.iter().chain([&sink]).map(|score| f64::from((score - peak).exp())).sum::<f64>();
        let mut value = vec![0.; self.values.cols];
        for (row, score) in rows.zip(scores) {
            self.values.read_row(row, &mut value);
            let weight = (score - peak).exp() / total as f32;
            out.iter_mut().zip(&value).for_each(|(out, value)| *out += weight * value);
        }
    }
}
