//! Causal attention over a KV cache, with an optional sliding window.

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::attention::{AttnMask, flash_attn};
use candle_nn::kv_cache::KvCache;
use candle_nn::ops::softmax_last_dim;

/// Tokens that the cache grows by.
const CACHE_STEP: usize = 512;

/// Queries are taken in blocks. That keeps the scores' memory linear in the tokens, and skips most
/// of the masked half. A CPU's block should stay in its cache; a GPU's should outweigh a launch.
fn query_block(device: &Device) -> usize {
    if device.is_cpu() { 64 } else { 512 }
}

/// On the CPU, candle's BF16 and F16 products are many times slower than widening once.
fn working_dtype(dtype: DType, device: &Device) -> DType {
    if device.is_cpu() { DType::F32 } else { dtype }
}

/// Which keys the queries of one pass see: token `i` sees `j` when `0 <= i - j < window`.
pub(super) struct Mask {
    window: usize,
    /// Zeros and -Inf for the last block of queries. The rule depends on `i - j` alone, so the
    /// bias of every other block is a lower right corner of it. One query needs none.
    bias: Option<Tensor>,
}

impl Mask {
    /// For the last `queries` of `keys` tokens.
    pub(super) fn new(
        queries: usize,
        keys: usize,
        window: Option<usize>,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let window = window.unwrap_or(keys).min(keys);
        if queries == 1 {
            return Ok(Self { window, bias: None });
        }
        let rows = queries.min(query_block(device));
        let cols = keys.min(window + rows - 1);
        let entry =
            |i: usize, j: usize| if j <= i && i - j < window { 0. } else { f32::NEG_INFINITY };
        let bias = (cols - rows..cols).flat_map(|i| (0..cols).map(move |j| entry(i, j)));
        let bias = Tensor::from_vec(bias.collect(), (rows, cols), device)?;
        Ok(Self { window, bias: Some(bias.to_dtype(working_dtype(dtype, device))?) })
    }

    /// Adds the bias to `scores [.., queries, keys]`, whose last query is also the last key.
    fn apply(&self, scores: Tensor, queries: usize, keys: usize) -> Result<Tensor> {
        let Some(bias) = &self.bias else { return Ok(scores) };
        let (rows, cols) = bias.dims2()?;
        let corner = bias.narrow(0, rows - queries, queries)?.narrow(1, cols - keys, keys)?;
        let by_head = scores.reshape(((), queries, keys))?;
        by_head.broadcast_add(&corner.contiguous()?)?.reshape(scores.shape())
    }
}

/// The keys and values of one layer.
#[derive(Debug)]
pub(crate) struct History {
    cache: KvCache,
    /// cuBLAS needs each head's rows together, and candle's CPU attention each token's.
    by_head: bool,
}

impl History {
    pub(crate) fn new(device: &Device) -> Self {
        let by_head = !device.is_cpu();
        Self { cache: KvCache::new(usize::from(by_head), CACHE_STEP), by_head }
    }

    pub(crate) fn holds(&self, tokens: usize) -> bool {
        self.cache.current_seq_len() == tokens
    }

    /// Remembers `k` and `v`, and attends to everything so far. All three inputs are
    /// `[tokens, heads, width]`, and the result is `[tokens, query heads * value width]`.
    pub(super) fn attend(
        &mut self,
        [q, k, v]: [&Tensor; 3],
        scale: f64,
        mask: &Mask,
    ) -> Result<Tensor> {
        let dtype = working_dtype(q.dtype(), q.device());
        let (k, v) = self.append(&k.to_dtype(dtype)?, &v.to_dtype(dtype)?)?;
        let (tokens, block) = (q.dim(0)?, query_block(q.device()));
        let past = k.dim(0)? - tokens;

        let attend_block = |start: usize| {
            let queries = q.narrow(0, start, block.min(tokens - start))?.to_dtype(dtype)?;
            let first = (past + start + 1).saturating_sub(mask.window);
            let seen = past + start + queries.dim(0)? - first;
            let (k, v) = (k.narrow(0, first, seen)?, v.narrow(0, first, seen)?);
            if tokens == 1 && q.device().is_cpu() && k.dims() == v.dims() {
                return in_one_sweep(&queries, &k, &v, scale);
            }
            by_products(&queries, &k, &v, scale, mask)
        };
        let blocks = (0..tokens).step_by(block).map(attend_block).collect::<Result<Vec<_>>>()?;
        Tensor::cat(&blocks, 0)?.to_dtype(q.dtype())
    }

    /// Views of all keys and values as `[tokens, heads, width]`.
    fn append(&mut self, k: &Tensor, v: &Tensor) -> Result<(Tensor, Tensor)> {
        let by_head = self.by_head;
        let swap = |x: &Tensor| if by_head { x.transpose(0, 1) } else { Ok(x.clone()) };
        let (k, v) = self.cache.append(&swap(k)?.contiguous()?, &swap(v)?.contiguous()?)?;
        Ok((swap(&k)?, swap(&v)?))
    }
}

/// For one query on the CPU, where setting up two products would cost more than running them.
fn in_one_sweep(q: &Tensor, k: &Tensor, v: &Tensor, scale: f64) -> Result<Tensor> {
    let mask = AttnMask::causal_with_offset(k.dim(0)? - 1);
    let (q, k, v) = (q.unsqueeze(0)?, k.unsqueeze(0)?, v.unsqueeze(0)?);
    flash_attn::<f32>(&q, &k, &v, scale as f32, mask, None, None)?.reshape((1, ()))
}

fn by_products(q: &Tensor, k: &Tensor, v: &Tensor, scale: f64, mask: &Mask) -> Result<Tensor> {
    let ((queries, heads, width), (keys, kv_heads, _)) = (q.dims3()?, k.dims3()?);
    // Query heads that share a key head become rows of one product, so no key is repeated.
    // Scaling first keeps the scores within the range of F16.
    let q = (q * scale)?.transpose(0, 1)?.reshape((kv_heads, (), width))?;
    let scores = mask.apply(q.matmul(&k.permute((1, 2, 0))?)?, queries, keys)?;
    let mixed = softmax_last_dim(&scores)?.matmul(&v.transpose(0, 1)?)?;
    mixed.reshape((heads, queries, ()))?.transpose(0, 1)?.reshape((queries, ()))
}
