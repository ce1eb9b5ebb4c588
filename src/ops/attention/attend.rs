//! Causal attention over pages.

use super::ledger::Access;
use super::table::Table;
use super::{Batch, KvPages};
use crate::cpu;
use crate::format::Side;
use crate::format::limits::MAX_HEADS;
use crate::ops::check;
use crate::ops::gate::sigmoid_gate;
use crate::ops::host::{self, Locked};
use candle_core::{CpuStorage, CustomOp1, Layout, Result, Shape, Tensor, bail};
use std::sync::Arc;
#[cfg(feature = "cuda")]
use {crate::cuda, candle_core::CudaStorage};

/// Causal attention of a step's tokens to their sequences, which lie in a paged KV cache.
///
/// Consecutive query heads share a key head. A step may mix prompts and single tokens.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use candle_fp8::ops::{Attention, Qkv, Rope, rope_and_cache};
/// use candle_fp8::{KvCache, KvShape};
///
/// let (heads, kv_heads, width, device) = (8, 2, 64, Device::Cpu);
/// let frequencies: Vec<f32> = (0..32).map(|pair| 1e4f32.powf(pair as f32 / -32.)).collect();
/// let (rope, attention) = (Rope::new(&frequencies, &device)?, Attention::new(0.125));
/// let mut cache = KvCache::new(KvShape::new(kv_heads, width, width), 1, 1024, DType::F32, &device)?;
///
/// // One step: five tokens of one sequence, and one of another.
/// let (first, second) = (cache.add(), cache.add());
/// let batch = cache.extend(&[(first, 5), (second, 1)])?;
/// let qkv = Tensor::randn(0f32, 1., (6, heads + 2 * kv_heads, width), &device)?;
/// let (q, k, v) = (qkv.narrow(1, 0, 8)?, qkv.narrow(1, 8, 2)?, qkv.narrow(1, 10, 2)?);
/// let pages = &cache.layers()[0];
/// let q = rope_and_cache(Qkv::new(&q, &k, &v), &rope, pages, &batch)?;
/// assert_eq!(attention.forward(&q, pages, &batch)?.dims(), [6, heads, width]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Attention {
    scale: f32,
    window: usize,
    /// F32 `[heads]`.
    sinks: Option<Tensor>,
}

impl Attention {
    /// `scale` multiplies the scores, and is usually one over the root of a head's width.
    pub fn new(scale: f64) -> Self {
        Self { scale: scale as f32, window: usize::MAX, sinks: None }
    }

    /// Lets a token see only the last `window` tokens, itself included.
    pub fn with_window(self, window: impl Into<Option<usize>>) -> Self {
        Self { window: window.into().unwrap_or(usize::MAX), ..self }
    }

    /// Gives each head one more logit, `sinks [heads]`, which takes its share of the softmax and has
    /// no value, as in gpt-oss. The scale does not apply to it.
    pub fn with_sinks(self, sinks: &Tensor) -> Result<Self> {
        Ok(Self { sinks: Some(check::constant_vector("the sinks", sinks)?), ..self })
    }

    /// From `q [tokens, heads, key width]` to `[tokens, heads, value width]`. The keys and values of
    /// the batch's new tokens must be in `pages` already.
    pub fn forward(&self, q: &Tensor, pages: &KvPages, batch: &Batch) -> Result<Tensor> {
        let table = self.table_in(pages, batch)?;
        check::positive("attention's scale", self.scale)?;
        let (tokens, shape, device) = (table.tokens, pages.shape, &table.device);
        let heads = match *q.dims() {
            [rows, heads @ 1..=MAX_HEADS, _] if rows == tokens && heads % shape.kv_heads == 0 => {
                heads
            }
            _ => bail!(
                "q has shape {:?}; expected [{tokens}, heads, {}], with up to {MAX_HEADS} heads that \
                 the {} key heads divide",
                q.dims(),
                shape.key_width,
                shape.kv_heads
            ),
        };
        check::dtype("q", q, pages.dtype)?;
        let q = check::plain_input("q", q, shape.key_width, device)?;
        self.sinks
            .iter()
            .try_for_each(|sinks| check::vector("the sinks", sinks, heads, device).map(drop))?;
        let (attention, pages, table) = (self.clone(), pages.clone(), table.clone());
        q.apply_op1(Attend { attention, q: q.clone(), pages, table, heads })
    }

    /// [`Self::forward`] times the sigmoid of `gate`, which has the output's shape, as in Qwen3.5.
    pub fn forward_gated(
        &self,
        q: &Tensor,
        gate: &Tensor,
        pages: &KvPages,
        batch: &Batch,
    ) -> Result<Tensor> {
        let out = self.forward(q, pages, batch)?;
        sigmoid_gate(&out, gate)
    }

    pub(super) fn table_in<'a>(&self, pages: &KvPages, batch: &'a Batch) -> Result<&'a Arc<Table>> {
        let table = pages.table_in(batch, Access::Read)?;
        match table.lease.as_ref().map_or(usize::MAX, |lease| lease.window) {
            _ if self.window == 0 => bail!("attention's window is 0; expected 1 or more"),
            kept if kept < self.window => bail!(
                "attention looks further back than the {kept} tokens that its layer's `State` \
                 keeps; expected `Attention::with_window` of at most that"
            ),
            _ => Ok(table),
        }
    }
}

struct Attend {
    attention: Attention,
    q: Tensor,
    pages: KvPages,
    table: Arc<Table>,
    heads: usize,
}

impl Attend {
    fn shape(&self) -> Shape {
        (self.table.tokens, self.heads, self.pages.shape.value_width).into()
    }

    fn cached<'a>(&self, side: Side, pool: &'a Locked) -> Result<cpu::Cached<'a>> {
        Ok(match self.pages.shape.fp8_rows(side) {
            Some(format) => cpu::Cached::Fp8(format, pool.slice()?),
            None => cpu::Cached::Floats(pool.matrices()?),
        })
    }
}

impl CustomOp1 for Attend {
    fn name(&self) -> &'static str {
        "candle-fp8 attention"
    }

    fn cpu_fwd(&self, q: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let (q, keys) = (Locked::input(q, layout), Locked::new(&self.pages.keys));
        let values = self.pages.values.as_ref().map(Locked::new);
        let attention = cpu::Attention {
            q: q.matrices()?,
            keys: self.cached(Side::Keys, &keys)?,
            values: self.cached(Side::Values, values.as_ref().unwrap_or(&keys))?,
            shape: self.pages.shape,
            entries: &self.table.entries,
            window: self.attention.window,
            scale: self.attention.scale,
            sinks: host::floats(self.attention.sinks.as_ref())?,
        };
        Ok((host::float_storage(attention.run(), self.q.dtype()), self.shape()))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(&self, q: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        let attention = cuda::Attention {
            q: &self.q,
            pages: self.pages.on_gpu(),
            batch: self.table.on_gpu()?,
            window: self.attention.window,
            scale: self.attention.scale,
            sinks: self.attention.sinks.as_ref(),
        };
        Ok((attention.run(&q.device)?, self.shape()))
    }
}
