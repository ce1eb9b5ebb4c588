//! DeepSeek's multi-head latent attention (MLA).
//!
//! The cache holds one latent and one rotated key for each token, from which `kv_b_proj` makes every
//! head's key and value. Prompts make them. Decoding would have to make them again for each token,
//! so it "absorbs" the two halves of `kv_b_proj` into the queries and the output instead. So do
//! prompts whose keys and values would take too much memory.

use crate::checkpoint::{QuantConfig, Reader, StoredLayer, WeightShape};
use crate::format::{BatchEntry, KvShape};
use crate::models::architecture::{Bias, LatentSizes};
use crate::models::config::DecoderConfig;
use crate::models::rms_norm;
use crate::nn::QuantLinear;
use crate::ops::{
    self, Attention, Batch, KvPages, Qkv, RmsNorm, Rope, head_matmul, rope_and_cache,
};
use crate::shard::Shard;
use crate::tensor::Operand;
use crate::variant::Tuning;
use crate::weight::{ActivationPolicy, Weight};
use candle_core::{DType, Result, Tensor};
use candle_nn::VarBuilder;

/// The norms of the latents do not follow `rms_norm_eps`.
const NORM_EPS: f64 = 1e-6;

/// The most that the keys and values of one step may take. Scratch memory is about twice that.
const MOST_EXPANDED_BYTES: usize = 2 << 30;

#[derive(Clone, Debug)]
pub(super) struct Latent {
    /// The queries or their latent, then the latent of keys and values, then the rotated key.
    down: QuantLinear,
    q_up: Option<(RmsNorm, QuantLinear)>,
    kv_norm: RmsNorm,
    kv_up: QuantLinear,
    /// `None` under the `checkpoint` policy, which must round the input of `kv_b_proj`. The cache
    /// then holds each head's key and value.
    absorbed: Option<Absorbed>,
    sizes: LatentSizes,
    /// The heads of this rank.
    heads: usize,
}

/// The halves of `kv_b_proj`, dequantized.
#[derive(Clone, Debug)]
struct Absorbed {
    /// `[heads, kv_rank, plain_width]`
    into_queries: Tensor,
    /// `[heads, value_width, kv_rank]`
    into_output: Tensor,
}

impl Absorbed {
    fn new(kv_up: &Weight, sizes: LatentSizes, heads: usize, vb: &VarBuilder) -> Result<Self> {
        let values = match &kv_up.values {
            Operand::Plain(values) => values.to_dtype(DType::F32)?,
            Operand::Scaled(values) => ops::dequantize(values, DType::F32)?,
        };
        let by_head = values.to_dtype(vb.dtype())?.reshape((heads, (), sizes.kv_rank))?;
        let placed = |half: Tensor| half.force_contiguous()?.to_device(vb.device());
        Ok(Self {
            into_queries: placed(by_head.narrow(1, 0, sizes.plain_width)?.t()?)?,
            into_output: placed(by_head.narrow(1, sizes.plain_width, sizes.value_width)?)?,
        })
    }

    fn bytes(&self) -> usize {
        let elements = self.into_queries.elem_count() + self.into_output.elem_count();
        elements * self.into_output.dtype().size_in_bytes()
    }
}

impl Latent {
    pub(super) fn load(
        model: &DecoderConfig,
        sizes: LatentSizes,
        quant: &QuantConfig,
        vb: &VarBuilder,
    ) -> Result<Self> {
        let LatentSizes { q_rank, kv_rank, plain_width, rope_width, value_width } = sizes;
        let (config, shard) = (&model.architecture.attention, model.shard());
        let (q_width, heads) =
            (config.heads * (plain_width + rope_width), config.heads / shard.world());
        let linear =
            |inputs, parts: &[_]| QuantLinear::load_column_shard(inputs, parts, quant, vb.clone());
        let norm = |name, rank| rms_norm(rank, NORM_EPS, quant, vb.pp(name));

        let (q_part, q_bias) = match q_rank {
            Some(rank) => (("q_a_proj", rank, Shard::WHOLE), config.input_bias),
            None => (("q_proj", q_width, shard), Bias::Never),
        };
        let kv_part = ("kv_a_proj_with_mqa", kv_rank + rope_width, Shard::WHOLE);
        let down = linear(model.hidden_size, &[q_part, kv_part])?;
        let q_up = |rank| -> Result<_> {
            Ok((norm("q_a_layernorm", rank)?, linear(rank, &[("q_b_proj", q_width, shard)])?))
        };
        let q_up = q_rank.map(q_up).transpose()?;

        let (reader, rows) = (Reader::new(quant, vb), config.heads * (plain_width + value_width));
        let stored = StoredLayer::open_linear(
            &reader,
            &reader.path("kv_b_proj"),
            WeightShape::matrix(rows, kv_rank),
        )?;
        let kv_up = stored.read_outputs(0..rows, shard)?;
        let biases = [
            (q_part.0, q_bias),
            (kv_part.0, config.input_bias),
            ("q_b_proj", Bias::Never),
            ("kv_b_proj", Bias::Never),
        ];
        biases.into_iter().try_for_each(|(name, bias)| bias.check(&vb.pp(name)))?;

        let may_absorb = quant.policy != ActivationPolicy::Checkpoint;
        Ok(Self {
            down,
            q_up,
            kv_norm: norm("kv_a_layernorm", kv_rank)?,
            absorbed: may_absorb.then(|| Absorbed::new(&kv_up, sizes, heads, vb)).transpose()?,
            kv_up: QuantLinear::new(kv_up, None, quant.policy, vb.device())?,
            sizes,
            heads,
        })
    }

    pub(super) fn kv_shape(&self) -> KvShape {
        let LatentSizes { kv_rank, plain_width, rope_width, value_width, .. } = self.sizes;
        match self.absorbed {
            Some(_) => KvShape::latent(kv_rank, rope_width),
            None => KvShape::new(self.heads, plain_width + rope_width, value_width),
        }
    }

    /// `[tokens, heads, value width]`
    pub(super) fn attend(
        &self,
        x: &Tensor,
        (attention, rope): (&Attention, &Rope),
        pages: &KvPages,
        batch: &Batch,
    ) -> Result<Tensor> {
        let LatentSizes { kv_rank, plain_width, rope_width, .. } = self.sizes;
        let (down, tokens) = (x.apply(&self.down)?, x.dim(0)?);
        let (q, kv) = split(&down, down.dim(1)? - kv_rank - rope_width)?;
        let q = match &self.q_up {
            Some((norm, up)) => q.apply(norm)?.apply(up)?,
            None => q,
        };
        // Unlike `reshape`, `unfold` does not copy columns that are cut from a wider matrix.
        let q_width = plain_width + rope_width;
        let (q_plain, q_rope) = split(&q.unfold(1, q_width, q_width)?, plain_width)?;
        let (latent, k_rope) = split(&kv.unsqueeze(1)?, kv_rank)?;

        let Some(absorbed) = &self.absorbed else {
            let kv = latent.squeeze(1)?.apply(&self.kv_norm)?.apply(&self.kv_up)?;
            let (k_plain, v) = split(&kv.reshape((tokens, self.heads, ()))?, plain_width)?;
            let qkv = Qkv::new(&q_plain, &k_plain, &v).with_rope_parts(&q_rope, &k_rope);
            return attention.forward(&rope_and_cache(qkv, rope, pages, batch)?, pages, batch);
        };
        let (mut outputs, mut first) = (Vec::new(), 0);
        for (batch, is_decoding) in batch.decoding_and_prompts()? {
            let rows = |x: &Tensor| x.narrow(0, first, batch.tokens());
            let (q_plain, q_rope, latent, k_rope) =
                (rows(&q_plain)?, rows(&q_rope)?, rows(&latent)?, rows(&k_rope)?);
            let absorbs = is_decoding || !self.may_expand(batch, x.dtype())?;
            let q = if absorbs { head_matmul(&q_plain, &absorbed.into_queries)? } else { q_plain };
            let qkv = Qkv::latent(&q, &latent).with_norms(None, Some(&self.kv_norm));
            let q = rope_and_cache(qkv.with_rope_parts(&q_rope, &k_rope), rope, pages, batch)?;
            outputs.push(if absorbs {
                head_matmul(&attention.forward(&q, pages, batch)?, &absorbed.into_output)?
            } else {
                attention
                    .forward_expanded(&q, pages, batch, |latents| latents.apply(&self.kv_up))?
            });
            first += batch.tokens();
        }
        Tensor::cat(&outputs, 0)
    }

    fn may_expand(&self, batch: &Batch, dtype: DType) -> Result<bool> {
        let LatentSizes { plain_width, rope_width, value_width, .. } = self.sizes;
        let keys: usize = batch.entries().iter().map(BatchEntry::end).sum();
        let elements = keys * self.heads * (plain_width + rope_width + value_width);
        let fits = elements * dtype.size_in_bytes() <= MOST_EXPANDED_BYTES;
        Ok(Tuning::current()?.expand.unwrap_or(fits))
    }

    pub(super) fn weight_bytes(&self) -> usize {
        let expanding = if self.absorbed.is_some() { self.kv_up.weight_bytes() } else { 0 };
        self.weight_bytes_per_token() + expanding
    }

    pub(super) fn weight_bytes_per_token(&self) -> usize {
        let q_up = self.q_up.as_ref().map_or(0, |(_, up)| up.weight_bytes());
        let kv_up = self.absorbed.as_ref().map_or(self.kv_up.weight_bytes(), Absorbed::bytes);
        self.down.weight_bytes() + q_up + kv_up
    }
}

/// The first `width` channels of the last axis, and the rest.
fn split(x: &Tensor, width: usize) -> Result<(Tensor, Tensor)> {
    let axis = x.rank() - 1;
    Ok((x.narrow(axis, 0, width)?, x.narrow(axis, width, x.dim(axis)? - width)?))
}
