//! Packed matrices with their biases and the rounding of their input: one for a linear layer, or
//! one for each expert.

use super::kernel::Kernel;
use super::matmul::{Group, Matmul, Source, Weights};
use super::matrices::{Matrices, dequantize};
use super::simd::LANES;
use crate::format::{FusedActivation, InputRounding};

#[derive(Debug)]
pub(crate) struct Linear {
    weights: Weights,
    /// Each matrix's is padded to whole panels.
    bias: Option<Vec<f32>>,
    rounding: InputRounding,
}

impl Linear {
    /// `count` matrices, each of as many of `parts` one below the other. `bias` is in that order.
    pub(crate) fn new(
        parts: &[Matrices],
        count: usize,
        bias: Option<Vec<f32>>,
        rounding: InputRounding,
    ) -> Self {
        let weights = Weights::pack(parts, parts.len() / count, &rounding);
        let rows = weights.layout.rows;
        let padded =
            |bias: &[f32]| [bias, &[0.; LANES][..rows.next_multiple_of(LANES) - rows]].concat();
        Self {
            weights,
            bias: bias.map(|bias| bias.chunks(rows).flat_map(padded).collect()),
            rounding,
        }
    }

    /// The product with the first matrix. `activation` is applied to `x` first.
    pub(crate) fn forward(&self, x: &Matrices, activation: Option<FusedActivation>) -> Vec<f32> {
        let tokens = x.total_rows();
        let source = match activation {
            Some(activation) => Source::Activated(activation, &dequantize(x)),
            None => Source::Rows(x),
        };
        let mut out = vec![0.; tokens * self.outputs()];
        self.matmul(Kernel::current(), tokens).run(
            source,
            &[Group { matrix: 0, tokens: 0..tokens }],
            &mut out,
        );
        out
    }

    pub(super) fn matmul(&self, kernel: Kernel, group_size: usize) -> Matmul<'_> {
        Matmul {
            kernel,
            weights: &self.weights,
            bias: self.bias.as_ref().map(|bias| bias.as_chunks().0),
            rounding: &self.rounding,
            group_size,
        }
    }

    pub(super) fn outputs(&self) -> usize {
        self.weights.layout.rows
    }

    pub(crate) fn weight_bytes(&self) -> usize {
        self.weights.bytes()
    }
}
