//! Layers of experts: tokens are grouped by expert, and all groups share each parallel region.

use super::kernel::Kernel;
use super::matmul::{Group, Matmul, Source, Weights};
use super::matrices::{Matrices, Values};
use super::route::Routes;
use super::scratch::Scratch;
use super::threads;
use crate::format::{Gate, InputRounding};

/// Experts that run together, and for each of their tokens the row that it comes from.
#[derive(Default)]
struct Chunk {
    groups: Vec<Group>,
    /// Ascending within a group. The output goes to the same row.
    rows: Vec<usize>,
    /// What each output is multiplied by.
    weights: Vec<f32>,
}

/// The tokens of one call.
struct Batch {
    chunks: Vec<Chunk>,
    group_size: usize,
}

impl Batch {
    /// `experts` gives the rows and weights of each. Chunks bound the memory between the products.
    fn new<I: Iterator<Item = (usize, f32)>>(
        experts: impl Iterator<Item = I>,
        width: usize,
        group_size: usize,
    ) -> Self {
        const CHUNK_VALUES: usize = 1 << 20;
        let mut chunks = vec![Chunk::default()];
        for (matrix, tokens) in experts.enumerate() {
            let mut chunk =
                chunks.pop_if(|chunk| chunk.rows.len() * width < CHUNK_VALUES).unwrap_or_default();
            let first = chunk.rows.len();
            for (row, weight) in tokens {
                chunk.rows.push(row);
                chunk.weights.push(weight);
            }
            chunk.groups.extend(
                (chunk.rows.len() > first)
                    .then_some(Group { matrix, tokens: first..chunk.rows.len() }),
            );
            chunks.push(chunk);
        }
        Self { chunks, group_size }
    }

    fn routed(routes: &Routes, first: usize, experts: usize, width: usize) -> Self {
        let mut tokens = vec![Vec::new(); experts];
        for (slot, (&id, &weight)) in routes.ids.iter().zip(&routes.weights).enumerate() {
            if let Some(tokens) = (id as usize).checked_sub(first).and_then(|e| tokens.get_mut(e)) {
                tokens.push((slot / routes.top_k, weight));
            }
        }
        Self::new(
            tokens.into_iter().map(Vec::into_iter),
            width,
            routes.ids.len().div_ceil(routes.experts),
        )
    }

    fn masked(x: &Matrices, counts: &[usize], alpha: Option<&[f32]>, width: usize) -> Self {
        let tokens = counts.iter().enumerate().map(|(expert, count)| {
            let weight = alpha.map_or(1., |alpha| alpha[expert]);
            (expert * x.rows..expert * x.rows + count).map(move |row| (row, weight))
        });
        let busy = counts.iter().filter(|&&count| count > 0).count();
        Self::new(tokens, width, counts.iter().sum::<usize>().div_ceil(busy.max(1)))
    }
}

impl Chunk {
    /// Adds each token's weighted result to its row, in the order of the experts.
    fn add_to(&self, kernel: Kernel, results: &[f32], width: usize, out: &mut [f32]) {
        let rows_per_task = (out.len() / width).div_ceil(4 * threads::count());
        let tasks = out.chunks_mut(rows_per_task * width).zip((0..).step_by(rows_per_task));
        threads::for_each(tasks, results.len(), |(out, first_row)| {
            for group in &self.groups {
                let rows = &self.rows[group.tokens.clone()];
                let token_at = |row| group.tokens.start + rows.partition_point(|&r| r < row);
                with_simd!(kernel, |_| for token in
                    token_at(first_row)..token_at(first_row + rows_per_task)
                {
                    let (row, weight) = (self.rows[token] - first_row, self.weights[token]);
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

#[derive(Debug)]
pub(crate) struct Experts {
    gate_up: Weights,
    down: Weights,
    gate: Gate,
    gate_up_input: InputRounding,
    down_input: InputRounding,
}

impl Experts {
    /// `gate_ups` has the gate and the up weight of each expert in turn.
    pub(crate) fn new(
        gate_ups: &[Matrices],
        downs: &[Matrices],
        gate: Gate,
        gate_up_input: InputRounding,
        down_input: InputRounding,
    ) -> Self {
        let (gate_up, down) = (Weights::pack(gate_ups, 2), Weights::pack(downs, 1));
        Self { gate_up, down, gate, gate_up_input, down_input }
    }

    /// These are experts `first..` of those that `routes` names.
    pub(crate) fn forward(&self, x: &Matrices, routes: &Routes, first: usize) -> Vec<f32> {
        self.run(x, &Batch::routed(routes, first, self.down.count, self.widest_row()))
    }

    pub(crate) fn forward_masked(&self, x: &Matrices, counts: &[usize]) -> Vec<f32> {
        self.run(x, &Batch::masked(x, counts, None, self.widest_row()))
    }

    pub(crate) fn weight_bytes(&self) -> usize {
        self.gate_up.bytes() + self.down.bytes()
    }

    fn widest_row(&self) -> usize {
        self.gate_up.layout.rows.max(self.down.layout.rows)
    }

    fn run(&self, x: &Matrices, batch: &Batch) -> Vec<f32> {
        let (kernel, group_size) = (Kernel::current(), batch.group_size);
        let rounding = match x.values {
            Values::Scaled(_) => &InputRounding::Never,
            Values::F32(_) | Values::F16(_) | Values::Bf16(_) => &self.gate_up_input,
        };
        let gate_up = Matmul { kernel, weights: &self.gate_up, bias: None, rounding, group_size };
        let down = Matmul { weights: &self.down, rounding: &self.down_input, ..gate_up };
        let mut out = vec![0.; x.total_rows() * x.cols];
        for chunk in &batch.chunks {
            let mut hidden = Scratch::new(chunk.rows.len() * self.gate_up.layout.rows);
            let mut results = Scratch::new(chunk.rows.len() * x.cols);
            gate_up.run(Source::Gathered(x, &chunk.rows), &chunk.groups, &mut hidden);
            down.run(Source::Gated(self.gate, &hidden), &chunk.groups, &mut results);
            chunk.add_to(kernel, &results, x.cols, &mut out);
        }
        out
    }
}

/// `alpha[e] * x[e] * weights[e]^T` for the first `counts[e]` rows. Packs only the busy experts.
pub(crate) fn masked_matmul(
    x: &Matrices,
    weights: &Matrices,
    counts: &[usize],
    alpha: Option<&[f32]>,
) -> Vec<f32> {
    let (kernel, width) = (Kernel::current(), weights.rows);
    let Batch { chunks, group_size } = Batch::masked(x, counts, alpha, width.max(x.cols));
    let mut out = vec![0.; x.total_rows() * width];
    for mut chunk in chunks.into_iter().filter(|chunk| !chunk.groups.is_empty()) {
        let busy: Vec<_> = chunk.groups.iter().map(|group| weights.get(group.matrix)).collect();
        chunk.groups.iter_mut().enumerate().for_each(|(packed, group)| group.matrix = packed);
        let (weights, rounding) = (&Weights::pack(&busy, 1), &InputRounding::Never);
        let mut results = Scratch::new(chunk.rows.len() * width);
        let matmul = Matmul { kernel, weights, bias: None, rounding, group_size };
        matmul.run(Source::Gathered(x, &chunk.rows), &chunk.groups, &mut results);
        chunk.add_to(kernel, &results, width, &mut out);
    }
    out
}
