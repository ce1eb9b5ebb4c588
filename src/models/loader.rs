//! A place in a checkpoint, and the small tensors that every part of a decoder reads there.

use super::architecture::{Bias, Norm};
use super::config::DecoderConfig;
use crate::ops::RmsNorm;
use crate::{QuantConfig, QuantLinear};
use candle_core::{DType, Result, Shape, Tensor};
use candle_nn::VarBuilder;

#[derive(Clone)]
pub(crate) struct Loader<'a> {
    pub model: &'a DecoderConfig,
    pub quant: QuantConfig,
    pub vb: VarBuilder<'static>,
}

impl Loader<'_> {
    pub fn at(&self, name: impl ToString) -> Self {
        Self { vb: self.vb.pp(name), ..self.clone() }
    }

    /// For the small projections that `CheckpointWriter` leaves alone too.
    pub fn without_quantizing(&self) -> Self {
        Self { quant: self.quant.clone().with_quantize_on_load(None), ..self.clone() }
    }

    /// In F32, whatever the dtype of the activations.
    pub fn tensor(&self, name: &str, shape: impl Into<Shape>) -> Result<Tensor> {
        self.quant.get_plain(shape, name, &self.vb.to_dtype(DType::F32))
    }

    /// The layers `parts` as one, each with its number of outputs.
    pub fn linear(
        &self,
        inputs: usize,
        parts: &[(&str, usize)],
        bias: Bias,
    ) -> Result<QuantLinear> {
        let linear = QuantLinear::load_fused(inputs, parts, &self.quant, self.vb.clone())?;
        parts.iter().try_for_each(|(name, _)| bias.check(&self.vb.pp(name)))?;
        Ok(linear)
    }

    /// A norm of the residual stream's width.
    pub fn norm(&self, name: &str) -> Result<RmsNorm> {
        self.norm_with(self.model.architecture.norm, name, self.model.hidden_size, 1.)
    }

    /// A norm whose output is multiplied by `factor`.
    pub fn norm_with(&self, norm: Norm, name: &str, width: usize, factor: f64) -> Result<RmsNorm> {
        let stored = self.tensor(&format!("{name}.weight"), width)?;
        RmsNorm::new(&stored.affine(factor, factor * norm.weight_offset)?, norm.eps)
    }
}
