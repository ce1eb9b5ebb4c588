//! Tokens grouped by expert, in chunks that bound the memory between an MLP's two products.

use super::kernel::Kernel;
use super::matmul::{Group, Source};
use super::matrices::Matrices;
use super::route::Routes;
use super::threads;
use crate::format::Dispatch;
use std::ops::Range;

/// One token on its way through one expert.
#[derive(Clone, Copy)]
struct Slot {
    row: usize,
    weight: f32,
}

/// Experts that share each parallel region, and for each of their tokens the row that it comes from.
#[derive(Default)]
pub(super) struct Chunk {
    pub groups: Vec<Group>,
    /// The usual size of a group, which picks the matmul's algorithm.
    pub group_size: usize,
    /// Ascending within a group. The output goes to the same row.
    pub rows: Vec<usize>,
    /// What each input is multiplied by. Empty for ones.
    input_weights: Vec<f32>,
    output_weights: Vec<f32>,
}

/// The tokens of one call.
pub(super) struct Batch {
    pub chunks: Vec<Chunk>,
    /// The widest row that a token takes on its way.
    width: usize,
    weight_on_input: bool,
}

impl Batch {
    /// `shared_weights` has what each token's shared expert is multiplied by.
    pub fn routed(
        routes: &Routes,
        dispatch: Dispatch,
        shared_weights: &[f32],
        width: usize,
    ) -> Self {
        let Dispatch { top_k, experts, first, held, shared, weight_on_input } = dispatch;
        let mut slots = vec![Vec::new(); held];
        for (index, (&id, &weight)) in routes.ids.iter().zip(&routes.weights).enumerate() {
            if let Some(slots) = (id as usize).checked_sub(first).and_then(|e| slots.get_mut(e)) {
                slots.push(Slot { row: index / top_k, weight });
            }
        }
        let mut batch = Self { chunks: Vec::new(), width, weight_on_input };
        for (expert, slots) in slots.into_iter().enumerate() {
            batch.add(expert, routes.ids.len().div_ceil(experts), slots.into_iter());
        }
        batch.weight_on_input = false;
        for expert in held..held + shared {
            let slots =
                shared_weights.iter().enumerate().map(|(row, &weight)| Slot { row, weight });
            batch.add(expert, shared_weights.len(), slots);
        }
        batch
    }

    pub fn masked(x: &Matrices, counts: &[usize], alpha: Option<&[f32]>, width: usize) -> Self {
        let busy = counts.iter().filter(|&&count| count > 0).count();
        let group_size = counts.iter().sum::<usize>().div_ceil(busy.max(1));
        let mut batch = Self { chunks: Vec::new(), width, weight_on_input: false };
        for (expert, count) in counts.iter().enumerate() {
            let weight = alpha.map_or(1., |alpha| alpha[expert]);
            let rows = expert * x.rows..expert * x.rows + count;
            batch.add(expert, group_size, rows.map(|row| Slot { row, weight }));
        }
        batch
    }

    fn add(
        &mut self,
        matrix: usize,
        group_size: usize,
        slots: impl ExactSizeIterator<Item = Slot>,
    ) {
        const CHUNK_VALUES: usize = 1 << 20;
        if slots.len() == 0 {
            return;
        }
        let fits = |chunk: &mut Chunk| {
            chunk.rows.len() * self.width < CHUNK_VALUES
                && chunk.group_size == group_size
                && chunk.input_weights.is_empty() != self.weight_on_input
        };
        let mut chunk =
            self.chunks.pop_if(fits).unwrap_or(Chunk { group_size, ..Chunk::default() });
        chunk
            .groups
            .push(Group { matrix, tokens: chunk.rows.len()..chunk.rows.len() + slots.len() });
        for Slot { row, weight } in slots {
            chunk.rows.push(row);
            chunk.input_weights.extend(self.weight_on_input.then_some(weight));
            chunk.output_weights.push(if self.weight_on_input { 1. } else { weight });
        }
        self.chunks.push(chunk);
    }
}

impl Chunk {
    /// The inputs of some of its tokens.
    pub fn source<'a>(&'a self, x: &'a Matrices, tokens: Range<usize>) -> Source<'a> {
        let weights = self.input_weights.get(tokens.clone()).unwrap_or_default();
        Source::Gathered { x, rows: &self.rows[tokens], weights }
    }

    /// Whether threads should take whole experts: there are enough tokens for the cache to matter,
    /// and the threads would finish at about the same time.
    pub fn suits_whole_experts(&self) -> bool {
        let threads = threads::count();
        self.group_size > 8
            && self.groups.len() >= 4 * threads
            && self.groups.iter().all(|group| group.tokens.len() * threads <= self.rows.len())
    }

    /// Adds each token's weighted result to its row, in the order of the experts.
    pub fn add_to(&self, results: &[f32], width: usize, out: &mut [f32]) {
        let (kernel, rows_per_task) =
            (Kernel::current(), (out.len() / width).div_ceil(4 * threads::count()));
        let tasks = out.chunks_mut(rows_per_task * width).zip((0..).step_by(rows_per_task));
        threads::for_each(tasks, results.len(), |(out, first_row)| {
            for group in &self.groups {
                let rows = &self.rows[group.tokens.clone()];
                let token_at = |row| group.tokens.start + rows.partition_point(|&r| r < row);
                with_simd!(kernel, |_| for token in
                    token_at(first_row)..token_at(first_row + rows_per_task)
                {
                    let (row, weight) = (self.rows[token] - first_row, self.output_weights[token]);
                    for (sum, result) in
                        out[row * width..][..width].iter_mut().zip(&results[token * width..])
                    {
                        *sum += weight * result;
                    }
                });
            }
        });
    }
}
