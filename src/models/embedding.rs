//! The table of token embeddings.

use crate::checkpoint::EmbeddingTable;
use crate::ops;
use candle_core::{DType, Device, Result, Tensor};

#[derive(Clone, Debug)]
pub(super) enum Embedding {
    /// Rows are read from the checkpoint as they are needed, so a tied table is in memory once.
    OnHost(EmbeddingTable, DType),
    /// A step on a GPU reads nothing from the host but its ids.
    OnDevice(Tensor),
}

impl Embedding {
    pub(super) fn new(table: EmbeddingTable, dtype: DType, device: &Device) -> Result<Self> {
        if device.is_cpu() {
            return Ok(Self::OnHost(table, dtype));
        }
        Ok(Self::OnDevice(table.all_rows()?.to_dtype(dtype)?.to_device(device)?))
    }

    /// The embeddings of U32 `ids`, which are inside the table, times `scale`.
    pub(super) fn rows(&self, ids: &Tensor, scale: f64) -> Result<Tensor> {
        match self {
            Self::OnHost(table, dtype) => table.rows(&ids.to_vec1()?)?.to_dtype(*dtype)? * scale,
            Self::OnDevice(table) => ops::gather_rows(table, ids, scale),
        }
    }

    pub(super) fn bytes_in_memory(&self) -> usize {
        match self {
            Self::OnHost(table, _) => table.bytes_in_memory(),
            Self::OnDevice(table) => table.elem_count() * table.dtype().size_in_bytes(),
        }
    }
}
