//! Multiplies a token again, in F32, if its output came out too small for its rounding error.
//!
//! That error grows with the activations. The output need not: weights whose rows add up to zero
//! cancel a large mean, and so may a bias. Only the result shows that.

use super::input::PackedInput;
use super::{Group, Matmul, Source};
use crate::cpu::matrices::{Matrices, Values};
use crate::cpu::simd::LANES;
use crate::cpu::threads;
use crate::format::InputRounding;

impl Matmul<'_> {
    /// `out` holds the products with `input`, which was packed from `source`.
    pub(super) fn redo_cancelled(
        &self,
        source: Source,
        groups: &[Group],
        input: &PackedInput,
        out: &mut [f32],
    ) {
        let (rows, cols) = (self.weights.layout.rows, self.weights.layout.cols);
        let mut is_cancelled = vec![false; out.len() / rows];
        let tasks = out.chunks(rows).zip(&mut is_cancelled).enumerate();
        threads::for_each(tasks, out.len() / 8, |(token, (out, is_cancelled))| {
            let least = input.least_output(token);
            *is_cancelled = least > 0. && with_simd!(self.kernel, |_| is_norm_under(out, least));
        });
        let (mut tokens, mut redone_groups) = (Vec::new(), Vec::new());
        for group in groups {
            let first = tokens.len();
            tokens.extend(group.tokens.clone().filter(|&token| is_cancelled[token]));
            if tokens.len() > first {
                redone_groups.push(Group { matrix: group.matrix, tokens: first..tokens.len() });
            }
        }
        if tokens.is_empty() {
            return;
        }
        let mut values = vec![0.; tokens.len() * cols];
        values.chunks_mut(cols).zip(&tokens).for_each(|(row, &token)| source.read(token, row));
        let x = Matrices::new(&[tokens.len(), cols], Values::F32(&values));
        let mut exact = vec![0.; tokens.len() * rows];
        // The group size stays, so that the algorithm does not depend on the other tokens' values.
        let unrounded = Matmul { rounding: &InputRounding::Never, ..*self };
        unrounded.run(Source::Rows(&x), &redone_groups, &mut exact);
        for (token, exact) in tokens.into_iter().zip(exact.chunks(rows)) {
            out[token * rows..][..rows].copy_from_slice(exact);
        }
    }
}

/// Stops once the answer is no, which is early for nearly all tokens. A NaN is not under any limit.
#[inline(always)]
fn is_norm_under(values: &[f32], limit: f64) -> bool {
    let (factor, mut total) = ((limit.recip() as f32).min(f32::MAX), 0.);
    for part in values.chunks(16 * LANES) {
        let ((vectors, rest), mut sums) = (part.as_chunks::<LANES>(), [0.; LANES]);
        for vector in vectors {
            for lane in 0..LANES {
                sums[lane] += (vector[lane] * factor).powi(2);
            }
        }
        total += sums.iter().sum::<f32>();
        total += rest.iter().map(|value| (value * factor).powi(2)).sum::<f32>();
        if total >= 1. {
            return false;
        }
    }
    total < 1.
}
