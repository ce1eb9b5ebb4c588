//! One layer's pool of pages.

use super::Batch;
use super::ledger::Access;
use super::table::Table;
use crate::format::limits::{MAX_HEAD_WIDTH, MAX_HEADS};
use crate::format::{KvShape, PAGE_TOKENS, Side};
use crate::ops::{check, graph, zeros};
use candle_core::{DType, Device, Result, Tensor, bail};
use std::sync::Arc;

/// The keys and values of one layer, in pages of 64 tokens. Clones share the memory, which
/// [`rope_and_cache`](super::rope_and_cache) writes in place.
///
/// [`KvCache`](crate::KvCache) has one for each layer, and keeps track of whose each page is.
#[derive(Clone, Debug)]
pub struct KvPages {
    pub(super) shape: KvShape,
    /// Of the queries, and of the keys and values unless those are FP8.
    pub(super) dtype: DType,
    pub(super) keys: Tensor,
    pub(super) values: Option<Tensor>,
    /// `None` if the caller keeps the pages itself.
    pub(crate) owner: Option<Owner>,
}

/// Whose pages a pool holds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Owner {
    /// As in a batch's lease.
    pub table: u64,
    /// Among the cache's layers that have pages.
    pub layer: usize,
}

impl KvPages {
    /// A pool of `pages` pages, filled with zeros.
    pub fn new(shape: KvShape, pages: usize, dtype: DType, device: &Device) -> Result<Self> {
        check::supported(device)?;
        let KvShape { kv_heads, key_width, value_width, is_latent, .. } = shape;
        check::float("the KV cache", dtype)?;
        for scale in shape.fp8_scales().into_iter().flatten() {
            check::positive("a scale of the KV cache", scale)?;
        }
        let widths = 1..=2 * MAX_HEAD_WIDTH;
        if !(1..=MAX_HEADS).contains(&kv_heads)
            || !widths.contains(&key_width)
            || !widths.contains(&value_width)
        {
            bail!(
                "the KV cache has {kv_heads} heads, with keys of {key_width} and values of \
                 {value_width}; expected 1 to {MAX_HEADS} heads, and widths of {widths:?}"
            )
        }
        // Kernels number the rows of a pool in 32 bits.
        let most = i32::MAX as usize / (kv_heads * PAGE_TOKENS);
        if !(1..=most).contains(&pages) {
            bail!("the KV cache has {pages} pages of {PAGE_TOKENS} tokens; expected 1 to {most}")
        }
        let pool = |side| match shape.fp8_rows(side) {
            Some(rows) => {
                zeros("the KV cache", &[pages, kv_heads, rows.page_bytes()], DType::U8, device)
            }
            None => zeros(
                "the KV cache",
                &[pages, kv_heads, PAGE_TOKENS, shape.width(side)],
                dtype,
                device,
            ),
        };
        let values = (!is_latent).then(|| pool(Side::Values)).transpose()?;
        Ok(Self { shape, dtype, keys: pool(Side::Keys)?, values, owner: None })
    }

    /// `[pages, kv_heads, 64, key width]`. In FP8 it is U8 `[pages, kv_heads, 64 * (key width + 1)]`:
    /// the E4M3 codes of 64 rows, and then each row's power of two in E8M0.
    pub fn keys(&self) -> &Tensor {
        &self.keys
    }

    /// The same for the values. A latent cache has none.
    pub fn values(&self) -> Option<&Tensor> {
        self.values.as_ref()
    }

    pub(super) fn pool(&self, side: Side) -> &Tensor {
        self.values.as_ref().filter(|_| side == Side::Values).unwrap_or(&self.keys)
    }

    #[cfg(feature = "cuda")]
    pub(super) fn on_gpu(&self) -> crate::cuda::Pages<'_> {
        crate::cuda::Pages { keys: &self.keys, values: self.values.as_ref(), shape: self.shape }
    }

    pub(crate) fn is_latent(&self) -> bool {
        self.shape.is_latent
    }

    pub(crate) fn page_count(&self) -> usize {
        self.keys.dims()[0]
    }

    fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        [&self.keys].into_iter().chain(&self.values)
    }

    pub(crate) fn copy_page(&self, from: u32, to: u32) -> Result<()> {
        self.tensors().try_for_each(|pool| {
            pool.slice_set(&pool.narrow(0, from as usize, 1)?.force_contiguous()?, 0, to as usize)
        })
    }

    /// A larger pool that begins with a copy of this one.
    pub(crate) fn grown(&self, pages: usize) -> Result<Self> {
        let grown = Self::new(self.shape, pages, self.dtype, self.keys.device())?;
        grown.tensors().zip(self.tensors()).try_for_each(|(to, from)| to.slice_set(from, 0, 0))?;
        Ok(Self { owner: self.owner, ..grown })
    }

    /// The table of `batch` that describes these pages, if `access` reaches only its own rows.
    pub(super) fn table_in<'a>(&self, batch: &'a Batch, access: Access) -> Result<&'a Arc<Table>> {
        let own = self.owner.map(|owner| owner.table);
        let is_own = |table: &&Arc<Table>| table.lease.as_ref().map(|lease| lease.table) == own;
        let Some(table) = batch.tables.iter().find(is_own) else {
            match own {
                Some(_) => bail!(
                    "the batch is not of the KV cache that has these pages; expected one that this \
                     cache made"
                ),
                None => bail!(
                    "the batch is of a KV cache that does not have these pages; expected that \
                     cache's pages, or a batch from `Batch::new`"
                ),
            }
        };
        check::on_device("the KV cache", &self.keys, &table.device)?;
        if let Some(Owner { layer, .. }) = self.owner {
            if !table.is_for_graph && graph::is_recording(&table.device) {
                bail!("it uses a batch of a KV cache, whose pages go to other sequences later")
            }
            return table
                .claims()
                .iter()
                .try_for_each(|claim| claim.check(layer, access))
                .map(|()| table);
        }
        let count = self.page_count();
        let mut pages = table.entries.iter().flat_map(|entry| &entry.pages);
        if let Some(page) = pages.find(|&&page| page as usize >= count) {
            bail!("the batch names page {page}; expected pages below the KV cache's {count}")
        }
        Ok(table)
    }
}
