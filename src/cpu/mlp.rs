//! The MLP engine: two grouped matmuls with the activation between them, on dense, routed or masked
//! tokens. The values between the two are F32.

use super::batch::{Batch, Chunk};
use super::float::dot;
use super::kernel::Kernel;
use super::linear::Linear;
use super::matmul::{Group, Matmul, Source};
use super::matrices::{Matrices, Values};
use super::route::Routes;
use super::scratch::Scratch;
use super::threads;
use crate::format::{Dispatch, Function, FusedActivation, InputRounding};

/// The weights of one or more experts. A dense MLP is one.
#[derive(Debug)]
pub(crate) struct Mlp {
    /// Each matrix has the rows of gate, if there is one, above those of up.
    gate_up: Linear,
    down: Linear,
    activation: FusedActivation,
}

/// What a layer's shared expert adds to the sum, besides the groups that [`Dispatch`] counts.
pub(crate) struct SharedExpert<'a> {
    /// Its output, if it ran apart.
    pub output: Option<Matrices<'a>>,
    /// The weight `[hidden]` and the bias of its gate.
    pub gate: Option<(&'a [f32], f32)>,
}

impl Mlp {
    pub(crate) fn new(gate_up: Linear, down: Linear, activation: FusedActivation) -> Self {
        Self { gate_up, down, activation }
    }

    /// Runs the first expert on every row of `x`.
    pub(crate) fn forward_dense(&self, x: &Matrices) -> Vec<f32> {
        let tokens = x.total_rows();
        let mut out = vec![0.; tokens * x.cols];
        self.multiply(
            Kernel::current(),
            x,
            Source::Rows(x),
            &[Group { matrix: 0, tokens: 0..tokens }],
            tokens,
            &mut out,
        );
        out
    }

    pub(crate) fn forward_routed(
        &self,
        x: &Matrices,
        routes: &Routes,
        dispatch: Dispatch,
        shared: &SharedExpert,
    ) -> Vec<f32> {
        let weights = shared.weights(x);
        let mut out = vec![0.; x.total_rows() * x.cols];
        if let Some(output) = &shared.output {
            let rows = out.chunks_mut(x.cols).zip(&weights).enumerate();
            threads::for_each(rows, weights.len() * x.cols, |(row, (out, weight))| {
                output.read_row(row, out);
                out.iter_mut().for_each(|value| *value *= weight);
            });
        }
        self.add_outputs(x, &Batch::routed(routes, dispatch, &weights, self.widest_row()), out)
    }

    pub(crate) fn forward_masked(&self, x: &Matrices, counts: &[usize]) -> Vec<f32> {
        let batch = Batch::masked(x, counts, None, self.widest_row());
        self.add_outputs(x, &batch, vec![0.; x.total_rows() * x.cols])
    }

    pub(crate) fn weight_bytes(&self) -> usize {
        self.gate_up.weight_bytes() + self.down.weight_bytes()
    }

    fn widest_row(&self) -> usize {
        self.gate_up.outputs().max(self.down.outputs())
    }

    fn add_outputs(&self, x: &Matrices, batch: &Batch, mut out: Vec<f32>) -> Vec<f32> {
        for chunk in &batch.chunks {
            let mut results = Scratch::new(chunk.rows.len() * x.cols);
            if chunk.suits_whole_experts() {
                self.multiply_by_expert(x, chunk, &mut results);
            } else {
                let source = chunk.source(x, 0..chunk.rows.len());
                self.multiply(
                    Kernel::current(),
                    x,
                    source,
                    &chunk.groups,
                    chunk.group_size,
                    &mut results,
                );
            }
            chunk.add_to(&results, x.cols, &mut out);
        }
        out
    }

    /// Gives each expert to one thread, so that the values between its matmuls stay in that core's
    /// cache, and no thread waits for another on the way.
    fn multiply_by_expert(&self, x: &Matrices, chunk: &Chunk, mut out: &mut [f32]) {
        let (kernel, cycles) = (Kernel::current(), out.len() * self.gate_up.outputs() / 8);
        let own_rows = |group: &Group| out.split_off_mut(..group.tokens.len() * x.cols);
        let mut tasks: Vec<_> = chunk.groups.iter().map(own_rows).zip(&chunk.groups).collect();
        tasks.sort_by_key(|(_, group)| std::cmp::Reverse(group.tokens.len()));
        threads::for_each(tasks.into_iter(), cycles, |(out, Group { matrix, tokens })| {
            let (source, out) = (chunk.source(x, tokens.clone()), out.unwrap_or_default());
            let alone = [Group { matrix: *matrix, tokens: 0..tokens.len() }];
            self.multiply(kernel, x, source, &alone, chunk.group_size, out);
        });
    }

    /// Both matmuls, for tokens that `source` takes from `x`.
    fn multiply(
        &self,
        kernel: Kernel,
        x: &Matrices,
        source: Source,
        groups: &[Group],
        group_size: usize,
        out: &mut [f32],
    ) {
        let gate_up = self.gate_up.matmul(kernel, group_size);
        let gate_up = match x.values {
            Values::Scaled(_) => Matmul { rounding: &InputRounding::Never, ..gate_up },
            Values::F32(_) | Values::F16(_) | Values::Bf16(_) => gate_up,
        };
        let mut inner = Scratch::new(out.len() / x.cols * self.gate_up.outputs());
        gate_up.run(source, groups, &mut inner);
        self.down.matmul(kernel, group_size).run(
            Source::Activated(self.activation, &inner),
            groups,
            out,
        );
    }
}

impl SharedExpert<'_> {
    /// What its output for each token is multiplied by.
    fn weights(&self, x: &Matrices) -> Vec<f32> {
        let mut weights = vec![1.; x.total_rows()];
        let Some((gate, bias)) = self.gate else { return weights };
        let kernel = Kernel::current();
        threads::for_each(
            weights.iter_mut().enumerate(),
            x.total_rows() * x.cols,
            |(row, weight)| {
                let mut token = Scratch::new(x.cols);
                x.read_row(row, &mut token);
                let logit = with_simd!(kernel, |simd| dot(simd, &token, gate));
                *weight = Function::Sigmoid.apply(logit + bias);
            },
        );
        weights
    }
}

/// `alpha[e] * x[e] * weights[e]^T` for the first `counts[e]` rows. Packs only the busy experts.
pub(crate) fn masked_matmul(
    x: &Matrices,
    weights: &Matrices,
    counts: &[usize],
    alpha: Option<&[f32]>,
) -> Vec<f32> {
    let width = weights.rows;
    let mut out = vec![0.; x.total_rows() * width];
    for mut chunk in Batch::masked(x, counts, alpha, width.max(x.cols)).chunks {
        let busy: Vec<_> = chunk.groups.iter().map(|group| weights.get(group.matrix)).collect();
        chunk.groups.iter_mut().enumerate().for_each(|(packed, group)| group.matrix = packed);
        let linear = Linear::new(&busy, busy.len(), None, InputRounding::Never);
        let mut results = Scratch::new(chunk.rows.len() * width);
        let source = chunk.source(x, 0..chunk.rows.len());
        linear.matmul(Kernel::current(), chunk.group_size).run(source, &chunk.groups, &mut results);
        chunk.add_to(&results, width, &mut out);
    }
    out
}
