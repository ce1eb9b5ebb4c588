//! Grouped-query attention, from the hidden state to the output of each head.

use crate::models::architecture::{AttentionConfig, GroupedSizes, QkNorm, Values};
use crate::models::loader::Loader;
use crate::ops::{Attention, Batch, KvPages, Qkv, RmsNorm, Rope, rope_and_cache};
use crate::{KvShape, QuantLinear, Shard};
use candle_core::{DType, Result, Tensor};
use std::ops::Range;

#[derive(Clone, Debug)]
pub(super) struct Grouped {
    /// Queries, and then keys and values as far as the layer makes them.
    qkv: QuantLinear,
    q_norm: Option<RmsNorm>,
    k_norm: Option<RmsNorm>,
    v_norm: Option<RmsNorm>,
    attention: Attention,
    sizes: GroupedSizes,
    /// The columns of `qkv` for queries, keys and values.
    columns: [usize; 3],
    /// Of the projected query and key heads, those of this rank. A norm over all heads needs the
    /// other ranks' too.
    own: [Range<usize>; 2],
}

impl Grouped {
    pub(super) fn load(
        config: &AttentionConfig,
        sizes: GroupedSizes,
        attention: Attention,
        at: &Loader,
    ) -> Result<Self> {
        let GroupedSizes { kv_heads, width, qk_norm, values, .. } = sizes;
        let (Loader { model, quant, vb }, heads, shard) = (at, config.heads, at.model.shard());
        // With more ranks than key heads, neighbouring ranks hold copies of one.
        let kv_world = shard.world().min(kv_heads);
        let kv_shard = Shard::new(shard.rank() * kv_world / shard.world(), kv_world)?;
        let [q_read, k_read] =
            if qk_norm == QkNorm::AllHeads { [Shard::WHOLE; 2] } else { [shard, kv_shard] };
        let parts = [
            ("q_proj", heads * q_width(sizes), q_read),
            ("k_proj", kv_heads * width, k_read),
            ("v_proj", kv_heads * width, kv_shard),
        ];
        let has_keys = sizes.shares_layer.is_none();
        let stored = match values {
            _ if !has_keys => &parts[..1],
            Values::NormedKeys => &parts[..2],
            Values::Projected | Values::Normed => &parts,
        };
        let qkv = QuantLinear::load_column_shard(model.hidden_size, stored, quant, vb.clone())?;
        stored.iter().try_for_each(|(name, ..)| config.input_bias.check(&vb.pp(name)))?;

        let kind = model.architecture.norm;
        let norm = |name, heads| match qk_norm {
            QkNorm::None => Ok(None),
            QkNorm::PerHead => at.norm_with(kind, name, width, 1.).map(Some),
            QkNorm::AllHeads => at.norm_with(kind, name, heads * width, 1.).map(Some),
        };
        let v_norm = || RmsNorm::new(&Tensor::ones(width, DType::F32, vb.device())?, kind.eps);
        let own = |heads: usize, shard: Shard, read: Shard| {
            let count = heads / shard.world();
            let first = if read == shard { 0 } else { shard.rank() * count };
            first..first + count
        };
        Ok(Self {
            qkv,
            q_norm: norm("q_norm", heads)?,
            k_norm: if has_keys { norm("k_norm", kv_heads)? } else { None },
            v_norm: (has_keys && values != Values::Projected).then(v_norm).transpose()?,
            attention,
            sizes,
            columns: parts.map(|(_, size, shard)| size / shard.world()),
            own: [own(heads, shard, q_read), own(kv_heads, kv_shard, k_read)],
        })
    }

    pub(super) fn kv_shape(&self) -> KvShape {
        KvShape::new(self.own[1].len(), self.sizes.width, self.sizes.width)
    }

    /// `[tokens, heads, width]`
    pub(super) fn attend(
        &self,
        x: &Tensor,
        rope: &Rope,
        pages: &KvPages,
        batch: &Batch,
    ) -> Result<Tensor> {
        let (all, [q_cols, k_cols, v_cols]) = (x.apply(&self.qkv)?, self.columns);
        let GroupedSizes { width, qk_norm, values, .. } = self.sizes;
        let norms = [self.q_norm.as_ref(), self.k_norm.as_ref()];
        let [of_all_heads, of_each_head] =
            if qk_norm == QkNorm::AllHeads { [norms, [None; 2]] } else { [[None; 2], norms] };
        // Unlike `reshape`, `unfold` does not copy columns that are cut from a wider matrix.
        let own = |side: usize, x: Tensor, width| {
            let by_head = x.apply(&of_all_heads[side])?.unfold(1, width, width)?;
            by_head.narrow(1, self.own[side].start, self.own[side].len())
        };
        let q_and_gate = own(0, all.narrow(1, 0, q_cols)?, q_width(self.sizes))?;
        let q = q_and_gate.narrow(2, 0, width)?;
        let q = if self.sizes.shares_layer.is_some() {
            rope_and_cache(Qkv::queries(&q).with_norms(of_each_head[0], None), rope, pages, batch)?
        } else {
            let k = own(1, all.narrow(1, q_cols, k_cols)?, width)?;
            let v = match values {
                Values::NormedKeys => k.clone(),
                _ => all.narrow(1, q_cols + k_cols, v_cols)?.unfold(1, width, width)?,
            };
            let qkv = Qkv::new(&q, &k, &v).with_norms(of_each_head[0], of_each_head[1]);
            rope_and_cache(qkv.with_value_norm(self.v_norm.as_ref()), rope, pages, batch)?
        };
        if self.sizes.is_gated {
            self.attention.forward_gated(&q, &q_and_gate.narrow(2, width, width)?, pages, batch)
        } else {
            self.attention.forward(&q, pages, batch)
        }
    }

    pub(super) fn weight_bytes(&self) -> usize {
        self.qkv.weight_bytes()
    }
}

/// The outputs of `q_proj` for each head.
fn q_width(sizes: GroupedSizes) -> usize {
    if sizes.is_gated { 2 * sizes.width } else { sizes.width }
}
