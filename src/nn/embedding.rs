//! The table of token embeddings.

use crate::checkpoint::{EmbeddingTable, QuantConfig, Reader};
use crate::ops::HostTable;
use candle_core::{DType, Module, Result, Tensor, bail};
use candle_nn::VarBuilder;

/// `candle_nn::Embedding` for any checkpoint: from U32 ids `[tokens]` to `[tokens, hidden]`.
///
/// A quantized table gets its scales. On the CPU, with the `VarBuilder` of a
/// [`Checkpoint`](crate::Checkpoint), a plain table stays in its mapped file, so a tied output layer
/// is the only copy in memory. With an [`Offload`](crate::Offload), a GPU reads the table from host
/// memory.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use candle_fp8::{Checkpoint, Embedding};
///
/// // SAFETY: nothing changes the files while they are mapped.
/// let checkpoint = unsafe { Checkpoint::open("tests/data/mixtral-fp8-static")? };
/// let vb = checkpoint.var_builder(DType::F32, &Device::Cpu).pp("model.embed_tokens");
/// let embedding = Embedding::load(128, 256, &checkpoint.quant_config(), vb)?;
/// assert_eq!(Tensor::new(&[5u32, 7], &Device::Cpu)?.apply(&embedding)?.dims(), [2, 256]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Embedding(Table);

#[derive(Clone, Debug)]
enum Table {
    OnHost(EmbeddingTable, DType),
    OnDevice(Tensor),
    Offloaded(HostTable),
}

impl Embedding {
    /// Loads the `weight` at `vb`, whose dtype is that of the result.
    pub fn load(
        vocab_size: usize,
        hidden_size: usize,
        quant: &QuantConfig,
        vb: VarBuilder<'static>,
    ) -> Result<Self> {
        let table = EmbeddingTable::open(&Reader::new(quant, &vb), (vocab_size, hidden_size))?;
        if vb.device().is_cpu() {
            return Ok(Self(Table::OnHost(table, vb.dtype())));
        }
        let rows = table.all_rows()?.to_dtype(vb.dtype())?;
        Ok(Self(match &quant.offload {
            Some(offload) => Table::Offloaded(offload.add_table(&rows.contiguous()?, vb.device())?),
            None => Table::OnDevice(rows.to_device(vb.device())?),
        }))
    }

    /// Bytes of memory that the table takes. One that is read from its file takes none.
    pub fn weight_bytes(&self) -> usize {
        match &self.0 {
            Table::OnHost(table, _) => table.bytes_in_memory(),
            Table::OnDevice(table) => table.elem_count() * table.dtype().size_in_bytes(),
            Table::Offloaded(table) => table.bytes,
        }
    }
}

impl Module for Embedding {
    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        if ids.dtype() != DType::U32 || !matches!(ids.dims(), [(1..)]) {
            bail!("the token ids are {:?} {:?}; expected U32 [1 or more]", ids.dtype(), ids.dims())
        }
        match &self.0 {
            Table::OnHost(table, dtype) => table.rows(&ids.to_vec1()?)?.to_dtype(*dtype),
            Table::OnDevice(table) => table.index_select(&ids.contiguous()?, 0),
            Table::Offloaded(table) => table.rows(&ids.contiguous()?),
        }
    }
}
