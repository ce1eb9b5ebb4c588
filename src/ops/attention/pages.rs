//! One layer's pool of pages.

use super::Batch;
use crate::format::limits::{MAX_HEAD_WIDTH, MAX_HEADS};
use crate::format::{KvShape, PAGE_TOKENS};
use crate::ops::check;
use candle_core::{DType, Device, Result, Tensor, bail};

/// The keys and values of one layer, in pages of 64 tokens. Clones share the memory, which
/// [`rope_and_cache`](super::rope_and_cache) writes in place.
///
/// [`KvCache`](crate::KvCache) has one for each layer, and keeps track of whose each page is.
#[derive(Clone, Debug)]
pub struct KvPages {
    pub(super) shape: KvShape,
    pub(super) keys: Tensor,
    pub(super) values: Option<Tensor>,
}

impl KvPages {
    /// A pool of `pages` pages, filled with zeros.
    pub fn new(shape: KvShape, pages: usize, dtype: DType, device: &Device) -> Result<Self> {
        check::supported(device)?;
        check::float("the KV cache", dtype)?;
        let KvShape { kv_heads, key_width, value_width, is_latent } = shape;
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
        let zeros = |width| Tensor::zeros((pages, kv_heads, PAGE_TOKENS, width), dtype, device);
        let values = (!is_latent).then(|| zeros(value_width)).transpose()?;
        Ok(Self { shape, keys: zeros(key_width)?, values })
    }

    /// `[pages, kv_heads, 64, key width]`
    pub fn keys(&self) -> &Tensor {
        &self.keys
    }

    /// `[pages, kv_heads, 64, value width]`. A latent cache has none.
    pub fn values(&self) -> Option<&Tensor> {
        self.values.as_ref()
    }

    pub(crate) fn shape(&self) -> KvShape {
        self.shape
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
        let grown = Self::new(self.shape, pages, self.keys.dtype(), self.keys.device())?;
        grown.tensors().zip(self.tensors()).try_for_each(|(to, from)| to.slice_set(from, 0, 0))?;
        Ok(grown)
    }

    pub(super) fn check_batch(&self, batch: &Batch) -> Result<()> {
        check::on_device("the KV cache", &self.keys, batch.device())?;
        let (last, count) = (batch.last_page(), self.page_count());
        if last as usize >= count {
            bail!("the batch names page {last}; expected pages below the KV cache's {count}")
        }
        Ok(())
    }
}
