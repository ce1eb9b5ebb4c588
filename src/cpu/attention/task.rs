//! Cuts a sequence's attention into tasks, and finds their queries and keys.

use super::Attention;
use crate::cpu::simd::Simd;
use crate::format::{BatchEntry, PAGE_TOKENS};
use std::f32::consts::LOG2_E;
use std::ops::Range;

/// The rows of a whole tile.
const TILE_ROWS: usize = 64;
/// A sequence's keys are split until it has this many tasks, which is enough for a large machine.
const WANTED_TASKS: usize = 128;
/// Fewer keys than this would not pay for their merge.
const SHORTEST_SPLIT: usize = 2 * PAGE_TOKENS;

/// The tasks of one sequence. Their order is by key head, by tile, and by split.
pub(super) struct Plan<'a> {
    attention: &'a Attention<'a>,
    pub entry: &'a BatchEntry,
    /// Where its tokens begin among those of the step.
    first_token: usize,
    /// For each key head.
    rows: usize,
    /// For each tile.
    splits: usize,
}

impl<'a> Plan<'a> {
    pub(super) fn of_entries(attention: &'a Attention<'a>) -> Vec<Self> {
        let mut tokens = 0;
        let plan = |entry: &'a BatchEntry| {
            let rows = entry.tokens * attention.group();
            let tiles = attention.shape.kv_heads * rows.div_ceil(TILE_ROWS);
            let most = entry.end().min(attention.window).div_ceil(SHORTEST_SPLIT);
            tokens += entry.tokens;
            let splits = (WANTED_TASKS / tiles).clamp(1, most);
            Self { attention, entry, first_token: tokens - entry.tokens, rows, splits }
        };
        attention.entries.iter().map(plan).collect()
    }

    pub(super) fn tasks(&self) -> impl Iterator<Item = Task<'_>> {
        let tiles = (0..self.attention.shape.kv_heads).flat_map(move |kv_head| {
            (0..self.rows).step_by(TILE_ROWS).map(move |first| (kv_head, self.tile_of(first)))
        });
        tiles.flat_map(move |(kv_head, rows)| {
            let seen = self.seen_by(rows.start).start..self.seen_by(rows.end - 1).end;
            let pages = seen.start / PAGE_TOKENS..seen.end.div_ceil(PAGE_TOKENS);
            let edge = move |split: usize| {
                let page = pages.start + pages.len() * split / self.splits;
                (page * PAGE_TOKENS).clamp(seen.start, seen.end)
            };
            (0..self.splits).map(move |split| Task {
                attention: self.attention,
                plan: self,
                kv_head,
                rows: rows.clone(),
                keys: edge(split)..edge(split + 1),
            })
        })
    }

    /// The numbers that its tasks leave.
    pub(super) fn partials_len(&self) -> usize {
        self.attention.shape.kv_heads * self.rows * self.splits * self.attention.partial_len()
    }

    /// What each split has left for one query, given all that the tasks have left in their order.
    #[inline(always)]
    pub(super) fn partials_of<'p>(
        &self,
        all: &'p [f32],
        token: usize,
        head: usize,
    ) -> impl Iterator<Item = &'p [f32]> + Clone {
        let (group, len) = (self.attention.group(), self.attention.partial_len());
        let row = token * group + head % group;
        let tile = self.tile_of(row);
        let first = (head / group * self.rows + tile.start) * self.splits + row - tile.start;
        (0..self.splits).map(move |split| &all[(first + split * tile.len()) * len..][..len])
    }

    fn tile_of(&self, row: usize) -> Range<usize> {
        let first = row - row % TILE_ROWS;
        first..self.rows.min(first + TILE_ROWS)
    }

    /// The positions of the keys that a row attends to.
    fn seen_by(&self, row: usize) -> Range<usize> {
        let end = self.entry.past + row / self.attention.group() + 1;
        end.saturating_sub(self.attention.window)..end
    }
}

pub(super) struct Task<'a> {
    pub attention: &'a Attention<'a>,
    plan: &'a Plan<'a>,
    kv_head: usize,
    pub rows: Range<usize>,
    /// Positions in the sequence. There may be none.
    keys: Range<usize>,
}

/// The keys of a task that lie in one page.
pub(super) struct Run {
    pub positions: Range<usize>,
    /// In the matrices of the cache.
    pub rows: Range<usize>,
}

impl Task<'_> {
    /// A rough estimate. Reading a key costs about as much as four rows' products with it.
    pub(super) fn cycles(&self) -> usize {
        let shape = self.attention.shape;
        (self.rows.len() + 4) * self.keys.len() * (shape.key_width + shape.value_width) / 8
    }

    pub(super) fn runs(&self) -> impl Iterator<Item = Run> {
        let pages = self.keys.start / PAGE_TOKENS..self.keys.end.div_ceil(PAGE_TOKENS);
        let runs = pages.map(|index| {
            let start = self.keys.start.max(index * PAGE_TOKENS);
            let positions = start..self.keys.end.min((index + 1) * PAGE_TOKENS);
            let page = self.plan.entry.pages[index] as usize;
            let matrix = page * self.attention.shape.kv_heads + self.kv_head;
            let first = matrix * PAGE_TOKENS + start % PAGE_TOKENS;
            Run { rows: first..first + positions.len(), positions }
        });
        runs.filter(|run| !run.rows.is_empty())
    }

    /// The keys of `run` that a row attends to, counted from the run's first.
    #[inline(always)]
    pub(super) fn visible(&self, row: usize, run: &Run) -> Range<usize> {
        let (seen, Range { start, end }) = (self.plan.seen_by(row), run.positions.clone());
        seen.start.clamp(start, end) - start..seen.end.clamp(start, end) - start
    }

    /// A row's query, scaled so that its scores are logarithms to base 2.
    #[inline(always)]
    pub(super) fn read_query(&self, simd: impl Simd, row: usize, out: &mut [f32]) {
        let (Attention { q, scale, .. }, group) = (self.attention, self.attention.group());
        let (token, head) =
            (self.plan.first_token + row / group, self.kv_head * group + row % group);
        q.read_floats(simd, token * q.rows + head, out);
        let factor = scale * LOG2_E;
        for value in out {
            *value *= factor;
        }
    }
}
