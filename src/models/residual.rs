//! The residual stream. A branch's output joins it in the launch of the next norm.

use crate::Step;
use crate::ops::RmsNorm;
use candle_core::{Result, Tensor};

pub(super) struct Residual {
    sum: Tensor,
    /// The last branch's output, and what is to multiply `sum` before that is added.
    pending: Option<(Tensor, Option<f64>)>,
    /// Multiplies the output of every branch.
    branch_scale: f64,
}

impl Residual {
    pub fn new(embeddings: Tensor, branch_scale: f64) -> Self {
        Self { sum: embeddings, pending: None, branch_scale }
    }

    /// After [`Self::read`], the stream.
    pub fn sum(&self) -> &Tensor {
        &self.sum
    }

    /// After [`Self::read`], makes the stream `scalar * stream + output`.
    pub fn add(&mut self, output: Tensor, scalar: Option<f64>) {
        self.pending = Some((output, scalar));
    }

    /// The stream under `norm`.
    pub fn read(&mut self, norm: Option<&RmsNorm>) -> Result<Tensor> {
        // The fused norm multiplies one of its two terms.
        let (term, factor, other) = match self.pending.take() {
            None => return self.sum.apply(&norm),
            Some((output, None)) => (output, self.branch_scale, self.sum.clone()),
            Some((output, Some(scalar))) => {
                (self.sum.clone(), scalar, scaled(output, self.branch_scale)?)
            }
        };
        let Some(norm) = norm else {
            self.sum = (scaled(term, factor)? + other)?;
            return Ok(self.sum.clone());
        };
        let (normed, sum) =
            norm.clone().with_branch_scale(factor).forward_residual(&term, &other)?;
        self.sum = sum;
        Ok(normed)
    }

    /// Keeps only the rows whose results are wanted.
    pub fn select(&mut self, step: &Step) -> Result<()> {
        if let Some((output, _)) = &mut self.pending {
            *output = step.select(output)?;
        }
        self.sum = step.select(&self.sum)?;
        Ok(())
    }
}

/// Saves a launch for the many families that have no multiplier.
pub(super) fn scaled(x: Tensor, factor: f64) -> Result<Tensor> {
    if factor == 1. { Ok(x) } else { x * factor }
}
