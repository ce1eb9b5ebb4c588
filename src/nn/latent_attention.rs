//! DeepSeek's multi-head latent attention (MLA), from the latents on.
//!
//! The cache holds one latent and one rotated key for each token, from which `kv_b_proj` makes every
//! head's key and value. Long prompts make them. A few new tokens would have to make them again for
//! the whole sequence, so they "absorb" the halves of `kv_b_proj` into the queries and the output.

use super::QuantLinear;
use crate::adapter::Slot;
use crate::checkpoint::{QuantConfig, Reader, StoredLayer, WeightShape};
use crate::format::limits::{MAX_HEAD_WIDTH, MAX_HEADS};
use crate::format::{KvShape, LatentSizes};
use crate::ops::{
    self, Attention, Batch, KvPages, Qkv, RmsNorm, Rope, Update, head_matmul, rope_and_cache,
};
use crate::shard::Shard;
use crate::tensor::Operand;
use crate::weight::{ActivationPolicy, Weight};
use candle_core::{DType, Device, Result, Tensor, bail};
use candle_nn::VarBuilder;
use std::sync::Arc;

/// Multi-head latent attention with its `kv_b_proj`, over a cache of latents.
///
/// For each sequence of a step it takes the cheaper of two ways: attending to the latents
/// themselves, or expanding them all into keys and values.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use candle_fp8::ops::{Attention, RmsNorm, Rope};
/// use candle_fp8::{KvCache, LatentAttention, LatentSizes, QuantConfig, Shard};
/// use candle_nn::VarBuilder;
///
/// let (dtype, device) = (DType::F32, Device::Cpu);
/// let sizes = LatentSizes { heads: 4, rank: 32, plain_width: 16, rope_width: 2, value_width: 8 };
/// let norm = RmsNorm::new(&Tensor::ones(32, dtype, &device)?, 1e-6)?;
/// let weight = Tensor::randn(0f32, 0.1, (4 * (16 + 8), 32), &device)?;
/// let vb = VarBuilder::from_tensors([("weight".into(), weight)].into(), dtype, &device);
/// let quant = QuantConfig::default();
/// let layer = LatentAttention::load(sizes, norm, Attention::new(0.2), Shard::WHOLE, &quant, vb)?;
///
/// let mut cache = KvCache::new(layer.kv_shape(), 1, 64, dtype, &device)?;
/// let sequence = cache.add();
/// let (batch, rope) = (cache.extend(&[(sequence, 5)])?, Rope::new(&[1.], &device)?);
/// let (q, kv) = (Tensor::ones((5, 4, 18), dtype, &device)?, Tensor::ones((5, 34), dtype, &device)?);
/// assert_eq!(layer.forward(&q, &kv, &rope, &cache.layers()[0], &batch)?.dims(), [5, 4, 8]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct LatentAttention {
    /// With the heads of this rank.
    sizes: LatentSizes,
    norm: RmsNorm,
    attention: Attention,
    kv_up: QuantLinear,
    /// `None` under the `checkpoint` policy, which must round the input of `kv_b_proj`. The cache
    /// then holds each head's key and value.
    absorbed: Option<Absorbed>,
    /// The same with the adapters of `kv_b_proj` added.
    adapted: Option<Arc<Slot<Absorbed>>>,
}

/// The halves of `kv_b_proj`, dequantized.
#[derive(Clone, Debug)]
struct Absorbed {
    /// `[heads, rank, plain_width]`
    into_queries: Tensor,
    /// `[heads, value_width, rank]`
    into_output: Tensor,
}

impl Absorbed {
    fn new(kv_up: &Weight, sizes: LatentSizes, vb: &VarBuilder) -> Result<Self> {
        let values = match &kv_up.values {
            Operand::Plain(values) => values.to_dtype(DType::F32)?,
            Operand::Scaled(values) => ops::dequantize(values, DType::F32)?,
        };
        Self::split(&values.to_dtype(vb.dtype())?, sizes, vb.device())
    }

    fn split(values: &Tensor, sizes: LatentSizes, device: &Device) -> Result<Self> {
        let by_head = values.reshape((sizes.heads, (), sizes.rank))?;
        let placed = |half: Tensor| half.force_contiguous()?.to_device(device);
        Ok(Self {
            into_queries: placed(by_head.narrow(1, 0, sizes.plain_width)?.t()?)?,
            into_output: placed(by_head.narrow(1, sizes.plain_width, sizes.value_width)?)?,
        })
    }

    fn plus(&self, updates: &[Update], sizes: LatentSizes) -> Result<Self> {
        let (mut sum, device) = (self.clone(), self.into_output.device());
        let add = |own: &Tensor, change: Tensor| {
            (own.to_dtype(DType::F32)? + change)?.to_dtype(own.dtype())
        };
        for Update { down, up, .. } in updates {
            let change = Self::split(&up.matmul(down)?, sizes, device)?;
            sum.into_queries = add(&sum.into_queries, change.into_queries)?;
            sum.into_output = add(&sum.into_output, change.into_output)?;
        }
        device.synchronize()?;
        Ok(sum)
    }

    fn bytes(&self) -> usize {
        let elements = self.into_queries.elem_count() + self.into_output.elem_count();
        elements * self.into_output.dtype().size_in_bytes()
    }
}

impl LatentAttention {
    /// Loads `kv_b_proj`, which is at `vb`, for a shard's equal share of the heads. `norm` is that of
    /// the latent, `kv_a_layernorm`.
    pub fn load(
        sizes: LatentSizes,
        norm: RmsNorm,
        attention: Attention,
        shard: Shard,
        quant: &QuantConfig,
        vb: VarBuilder,
    ) -> Result<Self> {
        let LatentSizes { heads, rank, plain_width, rope_width, value_width } = sizes;
        let is_width = |width| (1..=MAX_HEAD_WIDTH).contains(width);
        if !(1..=MAX_HEADS).contains(&heads)
            || ![rank, plain_width, rope_width, value_width].iter().all(is_width)
        {
            bail!("{sizes:?}: expected 1 to {MAX_HEADS} heads, and widths of 1 to {MAX_HEAD_WIDTH}")
        }
        if vb.contains_tensor("bias") {
            bail!("{}.bias is stored; expected none in latent attention", vb.prefix())
        }
        let sizes = LatentSizes { heads: shard.equal_part(heads, 1, "heads")?.len(), ..sizes };
        let (reader, rows) =
            (Reader::new(quant, &vb).taking_adapters(), heads * (plain_width + value_width));
        let stored =
            StoredLayer::open_linear(&reader, &vb.prefix(), WeightShape::matrix(rows, rank))?;
        let kv_up = stored.read_outputs(0..rows, shard)?;
        let may_absorb = quant.policy != ActivationPolicy::Checkpoint;
        let absorbed = may_absorb.then(|| Absorbed::new(&kv_up, sizes, &vb)).transpose()?;
        let adapted = match (absorbed.clone(), kv_up.target.clone()) {
            (Some(plain), Some(target)) => {
                Slot::new(vec![(0, target)], vb.device(), move |updates| {
                    plain.plus(updates, sizes)
                })?
            }
            _ => None,
        };
        Ok(Self {
            sizes,
            norm,
            attention,
            absorbed,
            adapted,
            kv_up: QuantLinear::new(kv_up, None, quant.policy, vb.device())?,
        })
    }

    /// What the layer caches. Under the `checkpoint` policy that is each head's key and value.
    pub fn kv_shape(&self) -> KvShape {
        let LatentSizes { heads, rank, plain_width, rope_width, value_width } = self.sizes;
        match self.absorbed {
            Some(_) => KvShape::latent(rank, rope_width),
            None => KvShape::new(heads, plain_width + rope_width, value_width),
        }
    }

    /// Caches `kv [tokens, rank + rope_width]`, the output of `kv_a_proj_with_mqa`, and attends with
    /// `q [tokens, heads, plain_width + rope_width]`. Gives `[tokens, heads, value_width]`.
    pub fn forward(
        &self,
        q: &Tensor,
        kv: &Tensor,
        rope: &Rope,
        pages: &KvPages,
        batch: &Batch,
    ) -> Result<Tensor> {
        let LatentSizes { heads, rank, plain_width, rope_width, .. } = self.sizes;
        let (attention, tokens) = (&self.attention, batch.tokens());
        let expected = ([tokens, heads, plain_width + rope_width], [tokens, rank + rope_width]);
        if q.dims() != expected.0 || kv.dims() != expected.1 {
            bail!("q and kv have the shapes {:?}; expected {expected:?}", (q.dims(), kv.dims()))
        }
        let ((q_plain, q_rope), (latent, k_rope)) =
            (split(q, plain_width)?, split(&kv.unsqueeze(1)?, rank)?);

        let Some(absorbed) = &self.absorbed else {
            let kv = latent.squeeze(1)?.apply(&self.norm)?.apply(&self.kv_up)?;
            let (k_plain, v) = split(&kv.reshape((tokens, heads, ()))?, plain_width)?;
            let qkv = Qkv::new(&q_plain, &k_plain, &v).with_rope_parts(&q_rope, &k_rope);
            return attention.forward(&rope_and_cache(qkv, rope, pages, batch)?, pages, batch);
        };
        let adapted = self.adapted.as_ref().map(|slot| slot.read());
        let absorbed = adapted.as_deref().and_then(Option::as_ref).unwrap_or(absorbed);
        let (mut outputs, mut first) = (Vec::new(), 0);
        for (batch, expands) in &ops::plan_expansion(self.sizes, pages, batch)? {
            let rows = |x: &Tensor| x.narrow(0, first, batch.tokens());
            let (q_plain, q_rope, latent, k_rope) =
                (rows(&q_plain)?, rows(&q_rope)?, rows(&latent)?, rows(&k_rope)?);
            let q = if *expands { q_plain } else { head_matmul(&q_plain, &absorbed.into_queries)? };
            let qkv = Qkv::latent(&q, &latent).with_norms(None, Some(&self.norm));
            let q = rope_and_cache(qkv.with_rope_parts(&q_rope, &k_rope), rope, pages, batch)?;
            outputs.push(if *expands {
                attention
                    .forward_expanded(&q, pages, batch, |latents| latents.apply(&self.kv_up))?
            } else {
                head_matmul(&attention.forward(&q, pages, batch)?, &absorbed.into_output)?
            });
            first += batch.tokens();
        }
        Tensor::cat(&outputs, 0)
    }

    /// Bytes that the weights take on the device.
    pub fn weight_bytes(&self) -> usize {
        self.kv_up.weight_bytes() + self.absorbed.as_ref().map_or(0, Absorbed::bytes)
    }

    /// Those of them that decoding reads.
    pub fn weight_bytes_per_token(&self) -> usize {
        self.absorbed.as_ref().map_or(self.kv_up.weight_bytes(), Absorbed::bytes)
    }
}

/// The first `width` channels of each head, and the rest.
fn split(x: &Tensor, width: usize) -> Result<(Tensor, Tensor)> {
    Ok((x.narrow(2, 0, width)?, x.narrow(2, width, x.dim(2)? - width)?))
}
