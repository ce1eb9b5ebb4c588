//! The queries, keys and values of grouped-query attention.

use crate::checkpoint::QuantConfig;
use crate::format::KvShape;
use crate::models::architecture::{GroupedSizes, QkNorm};
use crate::models::config::DecoderConfig;
use crate::models::rms_norm;
use crate::nn::QuantLinear;
use crate::ops::{Batch, KvPages, Qkv, RmsNorm, Rope, rope_and_cache};
use crate::shard::Shard;
use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use std::ops::Range;

#[derive(Clone, Debug)]
pub(super) struct Grouped {
    qkv: QuantLinear,
    qk_norm: QkNorm,
    q_norm: Option<RmsNorm>,
    k_norm: Option<RmsNorm>,
    /// The query, key and value heads that `qkv` gives.
    projected: [usize; 3],
    /// Of the projected query and key heads, those of this rank. A norm over all heads needs the
    /// other ranks' too.
    own: [Range<usize>; 2],
    width: usize,
}

impl Grouped {
    pub(super) fn load(
        model: &DecoderConfig,
        GroupedSizes { kv_heads, width, qk_norm }: GroupedSizes,
        quant: &QuantConfig,
        vb: &VarBuilder,
    ) -> Result<Self> {
        let (heads, shard) = (model.architecture.attention.heads, model.shard());
        // With more ranks than key heads, neighbouring ranks hold copies of one.
        let kv_world = shard.world().min(kv_heads);
        let kv_shard = Shard::new(shard.rank() * kv_world / shard.world(), kv_world)?;
        let [q_read, k_read] =
            if qk_norm == QkNorm::AllHeads { [Shard::WHOLE; 2] } else { [shard, kv_shard] };
        let parts = [
            ("q_proj", heads * width, q_read),
            ("k_proj", kv_heads * width, k_read),
            ("v_proj", kv_heads * width, kv_shard),
        ];
        let qkv = QuantLinear::load_column_shard(model.hidden_size, &parts, quant, vb.clone())?;
        parts.iter().try_for_each(|(name, ..)| {
            model.architecture.attention.input_bias.check(&vb.pp(name))
        })?;
        let norm = |name, heads| match qk_norm {
            QkNorm::None => Ok(None),
            QkNorm::PerHead => rms_norm(width, model.norm_eps, quant, vb.pp(name)).map(Some),
            QkNorm::AllHeads => {
                rms_norm(heads * width, model.norm_eps, quant, vb.pp(name)).map(Some)
            }
        };
        let own = |heads: usize, shard: Shard, read: Shard| {
            let count = heads / shard.world();
            let first = if read == shard { 0 } else { shard.rank() * count };
            first..first + count
        };
        Ok(Self {
            qkv,
            qk_norm,
            q_norm: norm("q_norm", heads)?,
            k_norm: norm("k_norm", kv_heads)?,
            projected: parts.map(|(_, size, shard)| size / width / shard.world()),
            own: [own(heads, shard, q_read), own(kv_heads, kv_shard, k_read)],
            width,
        })
    }

    pub(super) fn kv_shape(&self) -> KvShape {
        KvShape::new(self.own[1].len(), self.width, self.width)
    }

    /// Writes the keys and values of `x` to `pages`, and returns its queries.
    pub(super) fn cache(
        &self,
        x: &Tensor,
        rope: &Rope,
        pages: &KvPages,
        batch: &Batch,
    ) -> Result<Tensor> {
        let (qkv, width) = (x.apply(&self.qkv)?, self.width);
        let [q_cols, k_cols, v_cols] = self.projected.map(|heads| heads * width);
        // Unlike `reshape`, `unfold` does not copy columns that are cut from a wider matrix.
        let by_head = |x: Tensor| x.unfold(1, width, width);
        let norms = [self.q_norm.as_ref(), self.k_norm.as_ref()];
        let [of_all_heads, of_each_head] =
            if self.qk_norm == QkNorm::AllHeads { [norms, [None; 2]] } else { [[None; 2], norms] };
        let own = |side: usize, x: Tensor| {
            by_head(x.apply(&of_all_heads[side])?)?.narrow(
                1,
                self.own[side].start,
                self.own[side].len(),
            )
        };
        let (q, k) = (own(0, qkv.narrow(1, 0, q_cols)?)?, own(1, qkv.narrow(1, q_cols, k_cols)?)?);
        let v = by_head(qkv.narrow(1, q_cols + k_cols, v_cols)?)?;
        let qkv = Qkv::new(&q, &k, &v).with_norms(of_each_head[0], of_each_head[1]);
        rope_and_cache(qkv, rope, pages, batch)
    }

    pub(super) fn weight_bytes(&self) -> usize {
        self.qkv.weight_bytes()
    }
}
