//! Causal attention over a KV cache, with an optional sliding window.

use crate::ops::causal_attention;
use candle_core::{DType, Device, Result, Tensor};
use candle_nn::kv_cache::KvCache;
use candle_nn::ops::softmax_last_dim;

/// The cache grows by a multiple of this many tokens.
const CACHE_STEP: usize = 256;
/// A GPU takes queries in blocks. That keeps the scores' memory linear in the tokens, and skips
/// most of the masked half.
const QUERY_BLOCK: usize = 512;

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
        has_sinks: bool,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let window = window.unwrap_or(keys).min(keys);
        let needs_bias = queries > 1 && (has_sinks || !device.is_cpu());
        let bias = needs_bias.then(|| bias(queries, keys, window, device)?.to_dtype(dtype));
        Ok(Self { window, bias: bias.transpose()? })
    }

    /// Adds the bias to `scores [.., queries, keys]`, whose last query is also the last key.
    fn apply(&self, scores: Tensor, queries: usize, keys: usize) -> Result<Tensor> {
        let Some(bias) = &self.bias else { return Ok(scores) };
        let (rows, cols) = bias.dims2()?;
        let corner = bias.narrow(0, rows - queries, queries)?.narrow(1, cols - keys, keys)?;
        let by_head = scores.reshape(((), queries, keys))?;
        by_head
            .broadcast_add(&corner.contiguous()?.to_dtype(scores.dtype())?)?
            .reshape(scores.shape())
    }
}

fn bias(queries: usize, keys: usize, window: usize, device: &Device) -> Result<Tensor> {
    let rows = queries.min(QUERY_BLOCK);
    let cols = keys.min(window + rows - 1);
    let mut bias = vec![f32::NEG_INFINITY; rows * cols];
    for (row, end) in bias.chunks_mut(cols).zip(cols - rows + 1..) {
        row[end.saturating_sub(window)..end].fill(0.);
    }
    Tensor::from_vec(bias, (rows, cols), device)
}

/// The keys and values of one layer, as `[heads, tokens, width]`.
#[derive(Debug)]
pub(crate) struct History(KvCache);

impl History {
    pub(crate) fn new() -> Self {
        Self(KvCache::new(1, CACHE_STEP))
    }

    pub(crate) fn tokens(&self) -> usize {
        self.0.current_seq_len()
    }

    /// Remembers `k` and `v`, and attends to everything so far. All three inputs are
    /// `[tokens, heads, width]`, and the result is `[tokens, query heads * value width]`.
    pub(super) fn attend(
        &mut self,
        [q, k, v]: [&Tensor; 3],
        scale: f64,
        mask: &Mask,
        sinks: Option<&Tensor>,
    ) -> Result<Tensor> {
        let (is_cpu, past) = (q.device().is_cpu(), self.tokens());
        if past == 0 {
            // Each step of growth copies the cache, so a long prompt gets its room at once.
            self.0 = KvCache::new(1, q.dim(0)?.next_multiple_of(CACHE_STEP));
        }
        let dtype = if is_cpu { DType::F32 } else { q.dtype() };
        let by_head = |x: &Tensor| x.transpose(0, 1)?.contiguous()?.to_dtype(dtype);
        let (k, v) = self.0.append(&by_head(k)?, &by_head(v)?)?;
        match (self.0.k_cache().all_data(), self.0.v_cache().all_data()) {
            (Some(k), Some(v)) if is_cpu && sinks.is_none() => {
                let inputs = [&q.contiguous()?.to_dtype(dtype)?, k, v];
                causal_attention(inputs, past, mask.window, scale as f32)?.to_dtype(q.dtype())
            }
            _ => {
                by_products([&q.to_dtype(dtype)?, &k, &v], scale, mask, sinks)?.to_dtype(q.dtype())
            }
        }
    }
}

/// Attention out of candle's own ops. The queries are the last tokens of `k` and `v`.
fn by_products(
    [q, k, v]: [&Tensor; 3],
    scale: f64,
    mask: &Mask,
    sinks: Option<&Tensor>,
) -> Result<Tensor> {
    let ((tokens, heads, width), (kv_heads, keys, _)) = (q.dims3()?, k.dims3()?);
    let attend_block = |start: usize| {
        let (queries, position) = (QUERY_BLOCK.min(tokens - start), keys - tokens + start);
        let first = (position + 1).saturating_sub(mask.window);
        let seen = position + queries - first;
        // Query heads that share a key head become rows of one product, so no key is repeated.
        // Scaling first keeps the scores within the range of F16.
        let q = (q.narrow(0, start, queries)? * scale)?;
        let q = q.transpose(0, 1)?.reshape((kv_heads, (), width))?;
        let scores = mask.apply(q.matmul(&k.narrow(1, first, seen)?.t()?)?, queries, seen)?;
        let weights = match sinks {
            None => softmax_last_dim(&scores)?,
            Some(sinks) => {
                let sinks =
                    sinks.to_dtype(scores.dtype())?.reshape((heads, 1))?.repeat((1, queries))?;
                let all = Tensor::cat(&[scores, sinks.reshape((kv_heads, (), 1))?], 2)?;
                softmax_last_dim(&all)?.narrow(2, 0, seen)?.contiguous()?
            }
        };
        let mixed = weights.matmul(&v.narrow(1, first, seen)?)?;
        mixed.reshape((heads, queries, ()))?.transpose(0, 1)?.reshape((queries, ()))
    };
    let blocks = (0..tokens).step_by(QUERY_BLOCK).map(attend_block);
    Tensor::cat(&blocks.collect::<Result<Vec<_>>>()?, 0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::{kernel_variants, with_kernel};

    /// This also runs the GPU's way of attending where there is no GPU.
    #[test]
    fn the_cpu_kernel_agrees_with_plain_products() -> Result<()> {
        let wavy = |dims: [usize; 3], step: f64| {
            let count = dims.iter().product::<usize>() as u32;
            let ramp = Tensor::arange(0, count, &Device::Cpu)?.to_dtype(DType::F32)?;
            (ramp * step)?.sqr()?.sin()?.reshape(&dims)
        };
        for (tokens, past, group, window, scale) in [
            (1, 0, 1, 9, 0.3),
            (1, 40, 3, 9, 0.3),
            (37, 5, 3, 99, 30.),
            (20, 0, 20, 1, 0.3),
            (530, 3, 1, 7, 0.3),
            (530, 3, 1, 533, 0.3),
        ] {
            let keys = past + tokens;
            let q = wavy([tokens, 2 * group, 10], 0.7)?;
            let (k, v) = (wavy([2, keys + 3, 10], 0.9)?, wavy([2, keys + 3, 7], 1.1)?);
            let mask = Mask { window, bias: Some(bias(tokens, keys, window, &Device::Cpu)?) };
            let filled = [&q, &k.narrow(1, 0, keys)?, &v.narrow(1, 0, keys)?];
            let expected = by_products(filled, scale, &mask, None)?;
            for kernel in kernel_variants(&Device::Cpu)? {
                let attend = || causal_attention([&q, &k, &v], past, window, scale as f32);
                let distance = (with_kernel(kernel, attend)? - &expected)?.norm()?;
                let error = (distance / expected.norm()?)?.to_scalar::<f32>()?;
                assert!(error < 1e-5, "{kernel}, {tokens} tokens after {past}: {error}");
            }
        }
        Ok(())
    }
}
