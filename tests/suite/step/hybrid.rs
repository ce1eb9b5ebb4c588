//! A small model with every kind of state, and its twin that has no cache.

use crate::support::{ensure_close, randn};
use candle_core::{D, DType, Device, Result, Tensor, bail};
use candle_fp8::ops::{Attention, Qkv, Rope, rope_and_cache};
use candle_fp8::{Capacity, KvCache, KvShape, Model, State, Step};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

pub const VOCABULARY: u32 = 50;
/// Its embedding is NaN, which then lies in the pages that other sequences get.
pub const POISON: u32 = VOCABULARY;
const HIDDEN: usize = 128;

#[derive(Clone, Copy)]
pub enum Mixer {
    Attention {
        heads: usize,
        window: Option<usize>,
    },
    /// Attends to the pages of the first layer, which has two heads and no window.
    Borrower,
    /// A running sum.
    Recurrent,
}

pub const FULL: Mixer = Mixer::Attention { heads: 2, window: None };
pub const NARROW: Mixer = Mixer::Attention { heads: 1, window: Some(7) };
pub const WIDE: Mixer = Mixer::Attention { heads: 2, window: Some(100) };

pub struct Hybrid {
    mixers: Vec<Mixer>,
    /// Of attention. The rest is F32.
    dtype: DType,
    table: Tensor,
    head: Tensor,
    no_rotation: Rope,
    /// Makes the next call of `forward` fail after its second layer.
    pub fails: AtomicBool,
}

impl Hybrid {
    pub fn new(mixers: &[Mixer], dtype: DType, device: &Device) -> anyhow::Result<Arc<Self>> {
        let head = randn((VOCABULARY as usize, HIDDEN), 0)?;
        let table = Tensor::cat(&[&head, &(head.narrow(0, 0, 1)? * f64::NAN)?], 0)?;
        Ok(Arc::new(Self {
            mixers: mixers.into(),
            dtype,
            table: table.to_device(device)?,
            head: head.to_device(device)?,
            no_rotation: Rope::new(&[0.], device)?,
            fails: false.into(),
        }))
    }

    pub fn cache(self: &Arc<Self>, capacity: impl Into<Capacity>) -> Result<KvCache> {
        KvCache::for_model(self.clone(), capacity, self.table.device())
    }

    fn by_head(&self, x: &Tensor, heads: usize) -> Result<Tensor> {
        x.to_dtype(self.dtype)?.reshape((x.dim(0)?, heads, ()))
    }

    /// `found` are the logits after the last of `ids`, as a pass without a cache gives them.
    pub fn check(&self, found: &Tensor, ids: &[u32]) -> anyhow::Result<()> {
        let (head, tokens) = (self.head.to_device(&Device::Cpu)?, ids.len());
        let positions = Tensor::arange(0, tokens as u32, &Device::Cpu)?;
        let embedded = head.index_select(&Tensor::new(ids, &Device::Cpu)?, 0)?;
        let first = with_positions(&embedded, &positions)?;
        let mut x = first.clone();
        for mixer in &self.mixers {
            let mixed = match *mixer {
                Mixer::Attention { heads, window } => masked_attention(&x, &x, heads, window)?,
                Mixer::Borrower => masked_attention(&x, &first, 2, None)?,
                Mixer::Recurrent => (x.cumsum(0)? * 0.1)?.sin()?,
            };
            x = (x + mixed)?.tanh()?;
        }
        let rows = x.narrow(0, tokens - found.dim(0)?, found.dim(0)?)?;
        let bound = if self.dtype == DType::F32 { 1e-4 } else { 0.02 };
        ensure_close(found, &rows.matmul(&head.t()?)?, bound)
    }
}

const SCALE: f64 = 0.01;

fn with_positions(x: &Tensor, positions: &Tensor) -> Result<Tensor> {
    x.broadcast_add(&positions.to_dtype(DType::F32)?.sin()?.unsqueeze(1)?)
}

fn masked_attention(
    q: &Tensor,
    kv: &Tensor,
    heads: usize,
    window: Option<usize>,
) -> Result<Tensor> {
    let tokens = q.dim(0)?;
    let by_head = |x: &Tensor| x.reshape((tokens, heads, ()))?.transpose(0, 1)?.contiguous();
    let sees = |i: usize, j: usize| j <= i && i - j < window.unwrap_or(usize::MAX);
    let mask =
        (0..tokens * tokens).map(|at| if sees(at / tokens, at % tokens) { 0f32 } else { -1e9 });
    let mask = Tensor::from_iter(mask, &Device::Cpu)?.reshape((tokens, tokens))?;
    let scores = (by_head(q)?.matmul(&by_head(kv)?.t()?)? * SCALE)?.broadcast_add(&mask)?;
    let weights = candle_nn::ops::softmax(&scores, D::Minus1)?;
    weights.matmul(&by_head(kv)?)?.transpose(0, 1)?.flatten_from(1)
}

fn running_sum(step: &Step, layer: usize, x: &Tensor) -> Result<Tensor> {
    let (state, mut end) = (step.recurrent(layer)?, 0);
    let before = state.read()?.remove(0);
    let (mut sums, mut after) = (Vec::new(), Vec::new());
    for (index, &length) in state.lengths().iter().enumerate() {
        let own = x.narrow(0, end, length)?.cumsum(0)?.broadcast_add(&before.get(index)?)?;
        after.push(own.get(length - 1)?);
        sums.push(own);
        end += length;
    }
    state.write(&[Tensor::stack(&after, 0)?])?;
    Tensor::cat(&sums, 0)
}

impl Model for Hybrid {
    fn states(&self) -> Vec<State> {
        let state = |mixer: &Mixer| match *mixer {
            Mixer::Attention { heads, window } => {
                let shape = KvShape::new(heads, HIDDEN / heads, HIDDEN / heads);
                State::paged(shape, self.dtype).with_window(window)
            }
            Mixer::Borrower => State::none(),
            Mixer::Recurrent => State::recurrent([(HIDDEN, DType::F32)]),
        };
        self.mixers.iter().map(state).collect()
    }

    fn vocab_size(&self) -> usize {
        POISON as usize + 1
    }

    fn embed(&self, ids: &Tensor) -> Result<Tensor> {
        self.table.index_select(ids, 0)
    }

    fn forward(&self, step: &Step, x: &Tensor) -> Result<Tensor> {
        let (mut x, batch) = (with_positions(x, step.positions())?, step.batch());
        for (layer, mixer) in self.mixers.iter().enumerate() {
            if layer == 2 && self.fails.swap(false, Ordering::Relaxed) {
                bail!("the model failed")
            }
            let mixed = match *mixer {
                Mixer::Attention { heads, window } => {
                    let (x, pages) = (self.by_head(&x, heads)?, step.pages(layer)?);
                    let q = rope_and_cache(Qkv::new(&x, &x, &x), &self.no_rotation, pages, batch)?;
                    Attention::new(SCALE).with_window(window).forward(&q, pages, batch)?
                }
                Mixer::Borrower => {
                    Attention::new(SCALE).forward(&self.by_head(&x, 2)?, step.pages(0)?, batch)?
                }
                Mixer::Recurrent => (running_sum(step, layer, &x)? * 0.1)?.sin()?,
            };
            x = (x + mixed.flatten_from(1)?.to_dtype(DType::F32)?)?.tanh()?;
        }
        Ok(x)
    }

    fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
        hidden.matmul(&self.head.t()?)
    }
}

/// Some token ids, none of them [`POISON`].
pub fn text(len: usize, seed: u32) -> Vec<u32> {
    (0..len as u32).map(|at| (at * at / 3 + 7 * seed + at * seed) % VOCABULARY).collect()
}
