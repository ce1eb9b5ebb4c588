//! Quantizing on load, with the result that the `quantize` example would write to a file.

use super::StoredLayer;
use super::names::plain_weight;
use crate::checkpoint::tensors::Stored;
use crate::checkpoint::tensors::submatrix::Submatrix;
use crate::error::about;
use crate::format::{Format, Recipe, merged_layers};
use crate::ops;
use crate::tensor::ScaledTensor;
use candle_core::{Result, Tensor};
use std::sync::PoisonError;

impl StoredLayer<'_> {
    /// Quantizes `part`, which is some or all of the rows of one matrix of `stored`.
    ///
    /// Servers merge q, k and v, or gate and up, under one NVFP4 global scale. So that scale covers
    /// the whole matrix, and the same matrix of each layer that it would be merged with.
    pub(super) fn quantize(
        &self,
        stored: &Stored<'_>,
        matrix: usize,
        part: &Tensor,
        recipe: Recipe,
    ) -> Result<ScaledTensor> {
        let merged = merged_layers(&self.name);
        let others: Vec<_> =
            merged.iter().filter_map(|layer| plain_weight(&self.reader, layer)).collect();
        if recipe.format != Format::Nvfp4 || others.is_empty() && part.dim(0)? == self.shape.rows {
            return ops::quantize(part, recipe);
        }
        let mut amax = self.largest_magnitude(&stored.name, matrix, || Ok(stored.clone()))?;
        for name in &others {
            amax = amax.max(self.largest_magnitude(name, matrix, || self.reader.peek(name))?);
        }
        ops::quantize_for_magnitude(part, recipe, amax)
    }

    /// Of one matrix of the tensor `name`. The reader remembers those of all its matrices.
    fn largest_magnitude<'a>(
        &self,
        name: &str,
        matrix: usize,
        open: impl FnOnce() -> Result<Stored<'a>>,
    ) -> Result<f32> {
        let mut known = self.reader.magnitudes.lock().unwrap_or_else(PoisonError::into_inner);
        if !known.contains_key(name) {
            let (stored, matrices) = (open()?, self.shape.matrices.unwrap_or(1));
            let cols = stored.dims.last().map_or(1, |&cols| cols.max(1));
            let rows = stored.elem_count() / cols / matrices;
            let of_matrix = |index| {
                let values = stored.read(Submatrix::new(index, (rows, cols), 0..rows, 0..cols))?;
                ops::largest_magnitude(&super::without_f64(values)?)
                    .map_err(|error| about(name, error))
            };
            known.insert(name.into(), (0..matrices).map(of_matrix).collect::<Result<_>>()?);
        }
        Ok(known[name][matrix])
    }
}
