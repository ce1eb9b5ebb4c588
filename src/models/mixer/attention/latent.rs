//! The projections in front of DeepSeek's multi-head latent attention (MLA).

use crate::models::architecture::{self, AttentionConfig, Bias, Norm};
use crate::models::loader::Loader;
use crate::ops::{Attention, Batch, KvPages, RmsNorm, Rope};
use crate::{KvShape, LatentAttention, LatentSizes, QuantLinear, Shard};
use candle_core::{Result, Tensor};

/// The norms of the latents do not follow `rms_norm_eps`.
const NORM: Norm = Norm::new(1e-6);

#[derive(Clone, Debug)]
pub(super) struct Latent {
    /// The queries or their latent, then the latent of keys and values, then the rotated key.
    down: QuantLinear,
    q_up: Option<(RmsNorm, QuantLinear)>,
    attention: LatentAttention,
    sizes: LatentSizes,
}

impl Latent {
    pub(super) fn load(
        config: &AttentionConfig,
        sizes: architecture::LatentSizes,
        op: Attention,
        at: &Loader,
    ) -> Result<Self> {
        let architecture::LatentSizes {
            q_rank,
            kv_rank: rank,
            plain_width,
            rope_width,
            value_width,
        } = sizes;
        let (Loader { model, quant, vb }, shard) = (at, at.model.shard());
        let sizes = LatentSizes { heads: config.heads, rank, plain_width, rope_width, value_width };
        let q_width = config.heads * (plain_width + rope_width);
        let linear =
            |inputs, parts: &[_]| QuantLinear::load_column_shard(inputs, parts, quant, vb.clone());
        let norm = |name, rank| at.norm_with(NORM, name, rank, 1.);

        let (q_part, q_bias) = match q_rank {
            Some(rank) => (("q_a_proj", rank, Shard::WHOLE), config.input_bias),
            None => (("q_proj", q_width, shard), Bias::Never),
        };
        let kv_part = ("kv_a_proj_with_mqa", rank + rope_width, Shard::WHOLE);
        let down = linear(model.hidden_size, &[q_part, kv_part])?;
        let q_up = |rank| -> Result<_> {
            Ok((norm("q_a_layernorm", rank)?, linear(rank, &[("q_b_proj", q_width, shard)])?))
        };
        let q_up = q_rank.map(q_up).transpose()?;
        let biases =
            [(q_part.0, q_bias), (kv_part.0, config.input_bias), ("q_b_proj", Bias::Never)];
        biases.into_iter().try_for_each(|(name, bias)| bias.check(&vb.pp(name)))?;

        let norm = norm("kv_a_layernorm", rank)?;
        let attention = LatentAttention::load(sizes, norm, op, shard, quant, vb.pp("kv_b_proj"))?;
        Ok(Self { down, q_up, attention, sizes })
    }

    pub(super) fn kv_shape(&self) -> KvShape {
        self.attention.kv_shape()
    }

    /// `[tokens, heads, value width]`
    pub(super) fn attend(
        &self,
        x: &Tensor,
        rope: &Rope,
        pages: &KvPages,
        batch: &Batch,
    ) -> Result<Tensor> {
        let LatentSizes { rank, plain_width, rope_width, .. } = self.sizes;
        let (down, q_width) = (x.apply(&self.down)?, plain_width + rope_width);
        let q_cols = down.dim(1)? - rank - rope_width;
        let (q, kv) = (down.narrow(1, 0, q_cols)?, down.narrow(1, q_cols, rank + rope_width)?);
        let q = match &self.q_up {
            Some((norm, up)) => q.apply(norm)?.apply(up)?,
            None => q,
        };
        // Unlike `reshape`, `unfold` does not copy columns that are cut from a wider matrix.
        self.attention.forward(&q.unfold(1, q_width, q_width)?, &kv, rope, pages, batch)
    }

    pub(super) fn weight_bytes(&self) -> usize {
        self.projection_bytes() + self.attention.weight_bytes()
    }

    pub(super) fn weight_bytes_per_token(&self) -> usize {
        self.projection_bytes() + self.attention.weight_bytes_per_token()
    }

    fn projection_bytes(&self) -> usize {
        self.down.weight_bytes() + self.q_up.as_ref().map_or(0, |(_, up)| up.weight_bytes())
    }
}
