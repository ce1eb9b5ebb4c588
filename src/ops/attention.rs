//! The decoder's attention on the CPU.

use super::host::Locked;
use crate::cpu::{Attention, Cached};
use candle_core::{Device, Result, Tensor};

/// Attends from `q [tokens, heads, width]`, whose tokens follow `past` others, to the whole buffers
/// `k` and `v` of a cache, `[key heads, room, width]`. All are contiguous F32 on the CPU. The result
/// is `[tokens, heads * value width]`.
pub(crate) fn causal_attention(
    [q, k, v]: [&Tensor; 3],
    past: usize,
    window: usize,
    scale: f32,
) -> Result<Tensor> {
    let ((tokens, heads, width), (kv_heads, _, value_width)) = (q.dims3()?, v.dims3()?);
    let [queries, keys, values] = [q, k, v].map(Locked::new);
    let attention = Attention {
        queries: queries.slice()?,
        keys: Cached { data: keys.slice()?, width },
        values: Cached { data: values.slice()?, width: value_width },
        kv_heads,
        group: heads / kv_heads,
        positions: past..past + tokens,
        window,
        scale,
    };
    let by_head = Tensor::from_vec(attention.run(), (kv_heads, tokens, ()), &Device::Cpu)?;
    by_head.transpose(0, 1)?.reshape((tokens, ()))
}
