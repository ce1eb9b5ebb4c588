//! The queries, keys and values of grouped-query attention.

use super::rotation::Rotation;
use crate::checkpoint::QuantConfig;
use crate::models::architecture::{GroupedSizes, QkNorm};
use crate::models::config::DecoderConfig;
use crate::models::rms_norm;
use crate::nn::QuantLinear;
use crate::shard::Shard;
use candle_core::{Result, Tensor};
use candle_nn::{RmsNorm, VarBuilder};

#[derive(Clone, Debug)]
pub(super) struct Grouped {
    qkv: QuantLinear,
    q_norm: Option<RmsNorm>,
    k_norm: Option<RmsNorm>,
    /// The heads of this rank.
    heads: usize,
    kv_heads: usize,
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
        let parts = [
            ("q_proj", heads * width, shard),
            ("k_proj", kv_heads * width, kv_shard),
            ("v_proj", kv_heads * width, kv_shard),
        ];
        let qkv = QuantLinear::load_column_shard(model.hidden_size, &parts, quant, vb.clone())?;
        parts.iter().try_for_each(|(name, ..)| {
            model.architecture.attention.input_bias.check(&vb.pp(name))
        })?;
        let norm = |name| {
            (qk_norm == QkNorm::PerHead)
                .then(|| rms_norm(width, model.norm_eps, quant, vb.pp(name)))
        };
        Ok(Self {
            qkv,
            q_norm: norm("q_norm").transpose()?,
            k_norm: norm("k_norm").transpose()?,
            heads: heads / shard.world(),
            kv_heads: kv_heads / kv_world,
        })
    }

    /// Each result is `[tokens, heads, width]`.
    pub(super) fn forward(&self, x: &Tensor, rotation: &Rotation) -> Result<[Tensor; 3]> {
        let Self { heads, kv_heads, .. } = *self;
        let qkv = x.apply(&self.qkv)?.reshape((x.dim(0)?, heads + 2 * kv_heads, ()))?;
        let q = qkv.narrow(1, 0, heads)?.contiguous()?.apply(&self.q_norm.as_ref())?;
        let k = qkv.narrow(1, heads, kv_heads)?.contiguous()?.apply(&self.k_norm.as_ref())?;
        Ok([rotation.apply(&q)?, rotation.apply(&k)?, qkv.narrow(1, heads + kv_heads, kv_heads)?])
    }

    pub(super) fn weight_bytes(&self) -> usize {
        self.qkv.weight_bytes()
    }
}
