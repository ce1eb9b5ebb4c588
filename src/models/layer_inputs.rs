//! Gemma 4's embeddings for each layer: a second table, plus a projection of the usual embedding.

use super::architecture::{Bias, LayerInputSizes, Norm};
use super::loader::Loader;
use crate::ops::RmsNorm;
use crate::{Embedding, QuantLinear};
use candle_core::{Result, Tensor};
use std::f64::consts::FRAC_1_SQRT_2;

#[derive(Debug)]
pub(super) struct LayerInputs {
    pub table: Embedding,
    pub projection: QuantLinear,
    norm: RmsNorm,
    /// Of one layer's part.
    width: usize,
}

impl LayerInputs {
    pub fn load(LayerInputSizes { rows, width }: LayerInputSizes, body: &Loader) -> Result<Self> {
        let (model, all) = (body.model, width * body.model.layers);
        let table = body.vb.pp("embed_tokens_per_layer");
        let table = Embedding::load(rows, all, &body.quant, table)?;
        let parts = [("per_layer_model_projection", all)];
        let projection =
            body.without_quantizing().linear(model.hidden_size, &parts, Bias::Never)?;
        // The projection is to be divided by the root of the hidden size, which moves only epsilon.
        let norm = Norm::new(model.architecture.norm.eps * model.hidden_size as f64);
        let norm = body.norm_with(norm, "per_layer_projection_norm", width, FRAC_1_SQRT_2)?;
        Ok(Self { table, projection, norm, width })
    }

    /// Appends the table's rows to the usual `embeddings`, so that a step needs no token ids.
    pub fn append(&self, ids: &Tensor, embeddings: Tensor) -> Result<Tensor> {
        let rows = (ids.apply(&self.table)? * ((self.width as f64).sqrt() * FRAC_1_SQRT_2))?;
        Tensor::cat(&[embeddings, rows], 1)
    }

    /// From what [`Self::append`] gave, the usual embeddings and the inputs `[rows, layers * width]`.
    pub fn split(&self, appended: &Tensor) -> Result<(Tensor, Tensor)> {
        let (hidden, all) = (self.projection.in_dim(), self.projection.out_dim());
        let embeddings = appended.narrow(1, 0, hidden)?.contiguous()?;
        let projected = embeddings.apply(&self.projection)?.reshape(((), self.width))?;
        let normed = projected.apply(&self.norm)?.reshape(((), all))?;
        Ok((embeddings, (normed + appended.narrow(1, hidden, all)?)?))
    }
}
