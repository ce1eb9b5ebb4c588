//! A matrix of which a caller reads a few rows at a time.

use super::dense::{layer_of, read_dense};
use super::names::has_scale;
use crate::checkpoint::tensors::submatrix::Submatrix;
use crate::checkpoint::tensors::{Reader, Role, Stored};
use candle_core::{Result, Tensor, bail};
use std::fmt;

/// An embedding table on the host. With the crate's own backend it stays in the mapped file, so a
/// tied output layer is the only copy in memory.
#[derive(Clone)]
pub(crate) struct EmbeddingTable {
    stored: Stored<'static>,
    size: (usize, usize),
}

impl EmbeddingTable {
    /// The `weight` at the reader's prefix. A quantized one is expanded.
    pub(crate) fn open(reader: &Reader<'static>, size: (usize, usize)) -> Result<Self> {
        let (name, dims) = (reader.path("weight"), [size.0, size.1]);
        let stored = if has_scale(reader, layer_of(&name)) {
            Stored::loaded(&name, read_dense(reader, &name, &dims, reader.dtype)?)?
        } else {
            reader.open(&name, Role::Values)?
        };
        stored.require_float()?;
        stored.require_dims(&dims)?;
        Ok(Self { stored, size })
    }

    /// The rows `ids` in their stored dtype.
    pub(crate) fn rows(&self, ids: &[u32]) -> Result<Tensor> {
        if let Some(id) = ids.iter().find(|&&id| id as usize >= self.size.0) {
            bail!(
                "{}: token id {id} has no row; expected ids below {}",
                self.stored.name,
                self.size.0
            )
        }
        let row =
            |id: usize| self.stored.read(Submatrix::new(0, self.size, id..id + 1, 0..self.size.1));
        Tensor::cat(&ids.iter().map(|&id| row(id as usize)).collect::<Result<Vec<_>>>()?, 0)
    }

    pub(crate) fn all_rows(&self) -> Result<Tensor> {
        self.stored.read(Submatrix::new(0, self.size, 0..self.size.0, 0..self.size.1))
    }

    pub(crate) fn bytes_in_memory(&self) -> usize {
        let Self { stored, .. } = self;
        if stored.is_mapped() { 0 } else { stored.elem_count() * stored.dtype.size_in_bytes() }
    }
}

impl fmt::Debug for EmbeddingTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("EmbeddingTable").field(&self.stored.name).field(&self.size).finish()
    }
}
