//! A linear layer: a grouped matmul with one group.

use super::kernel::Kernel;
use super::matmul::{Group, Matmul, Source, Weights};
use super::matrices::Matrices;
use super::simd::LANES;
use crate::format::InputRounding;

#[derive(Debug)]
pub(crate) struct Linear {
    weights: Weights,
    /// Padded to whole panels.
    bias: Option<Vec<f32>>,
    rounding: InputRounding,
}

impl Linear {
    /// The outputs of `parts` lie side by side.
    pub(crate) fn new(parts: &[Matrices], bias: Option<Vec<f32>>, rounding: InputRounding) -> Self {
        let bias = bias.map(|mut bias| {
            bias.resize(bias.len().next_multiple_of(LANES), 0.);
            bias
        });
        Self { weights: Weights::pack(parts, parts.len()), bias, rounding }
    }

    pub(crate) fn forward(&self, x: &Matrices) -> Vec<f32> {
        let tokens = x.total_rows();
        let matmul = Matmul {
            kernel: Kernel::current(),
            weights: &self.weights,
            bias: self.bias.as_ref().map(|bias| bias.as_chunks().0),
            rounding: &self.rounding,
            group_size: tokens,
        };
        let mut out = vec![0.; tokens * self.weights.layout.rows];
        matmul.run(Source::Rows(x), &[Group { matrix: 0, tokens: 0..tokens }], &mut out);
        out
    }

    pub(crate) fn weight_bytes(&self) -> usize {
        self.weights.bytes()
    }
}
