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
use std::ops::Range;

#[derive(Clone, Debug)]
pub(super) struct Grouped {
    qkv: QuantLinear,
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
            if read == shard {
                Ok(0..heads / shard.world())
            } else {
                shard.equal_part(heads, 1, "heads")
            }
        };
        Ok(Self {
            qkv,
            q_norm: norm("q_norm", heads)?,
            k_norm: norm("k_norm", kv_heads)?,
            projected: parts.map(|(_, size, shard)| size / width / shard.world()),
            own: [own(heads, shard, q_read)?, own(kv_heads, kv_shard, k_read)?],
            width,
        })
    }

    /// Each result is `[tokens, heads, width]`.
    pub(super) fn forward(&self, x: &Tensor, rotation: &Rotation) -> Result<[Tensor; 3]> {
        let [heads, k_heads, v_heads] = self.projected;
        let qkv = x.apply(&self.qkv)?.reshape((x.dim(0)?, (), self.width))?;
        let prepare = |x: Tensor, norm: &Option<RmsNorm>, own: &Range<usize>| {
            let normed = match norm {
                Some(norm) => {
                    x.reshape(((), norm.weight().elem_count()))?.apply(norm)?.reshape(x.shape())?
                }
                None => x,
            };
            rotation.apply(&normed.narrow(1, own.start, own.len())?)
        };
        Ok([
            prepare(qkv.narrow(1, 0, heads)?, &self.q_norm, &self.own[0])?,
            prepare(qkv.narrow(1, heads, k_heads)?, &self.k_norm, &self.own[1])?,
            qkv.narrow(1, heads + k_heads, v_heads)?,
        ])
    }

    pub(super) fn weight_bytes(&self) -> usize {
        self.qkv.weight_bytes()
    }
}
