//! The queries, keys and values of DeepSeek's multi-head latent attention.

use super::rotation::Rotation;
use crate::checkpoint::QuantConfig;
use crate::models::architecture::{Bias, LatentSizes};
use crate::models::config::DecoderConfig;
use crate::models::rms_norm;
use crate::nn::QuantLinear;
use crate::shard::Shard;
use candle_core::{Result, Tensor};
use candle_nn::{RmsNorm, VarBuilder};

/// The norms of the latents do not follow `rms_norm_eps`.
const NORM_EPS: f64 = 1e-6;

#[derive(Clone, Debug)]
pub(super) struct Latent {
    q_down: Option<(QuantLinear, RmsNorm)>,
    q_up: QuantLinear,
    kv_down: QuantLinear,
    kv_norm: RmsNorm,
    kv_up: QuantLinear,
    sizes: LatentSizes,
    /// The heads of this rank.
    heads: usize,
}

impl Latent {
    pub(super) fn load(
        model: &DecoderConfig,
        sizes: LatentSizes,
        quant: &QuantConfig,
        vb: &VarBuilder,
    ) -> Result<Self> {
        let LatentSizes { q_rank, kv_rank, plain_width, rope_width, value_width } = sizes;
        let (hidden, heads, shard) =
            (model.hidden_size, model.architecture.attention.heads, model.shard());
        let linear = |name, inputs, outputs, shard, bias: Bias| -> Result<QuantLinear> {
            let parts = [(name, outputs, shard)];
            let layer = QuantLinear::load_column_shard(inputs, &parts, quant, vb.clone())?;
            bias.check(&vb.pp(name)).map(|()| layer)
        };
        let down = |name, rank| {
            linear(name, hidden, rank, Shard::WHOLE, model.architecture.attention.input_bias)
        };
        let up = |name, rank, width| linear(name, rank, heads * width, shard, Bias::Never);
        let norm = |name, rank| rms_norm(rank, NORM_EPS, quant, vb.pp(name));

        let (q_down, q_name) = match q_rank {
            Some(rank) => {
                (Some((down("q_a_proj", rank)?, norm("q_a_layernorm", rank)?)), "q_b_proj")
            }
            None => (None, "q_proj"),
        };
        Ok(Self {
            q_down,
            q_up: up(q_name, q_rank.unwrap_or(hidden), plain_width + rope_width)?,
            kv_down: down("kv_a_proj_with_mqa", kv_rank + rope_width)?,
            kv_norm: norm("kv_a_layernorm", kv_rank)?,
            kv_up: up("kv_b_proj", kv_rank, plain_width + value_width)?,
            sizes,
            heads: heads / shard.world(),
        })
    }

    /// Each result is `[tokens, heads, width]`.
    pub(super) fn forward(&self, x: &Tensor, rotation: &Rotation) -> Result<[Tensor; 3]> {
        let LatentSizes { kv_rank, plain_width, rope_width, .. } = self.sizes;
        let (tokens, heads) = (x.dim(0)?, self.heads);
        let q = match &self.q_down {
            Some((down, norm)) => x.apply(down)?.apply(norm)?.apply(&self.q_up)?,
            None => x.apply(&self.q_up)?,
        };
        let (q_plain, q_rope) = split(&q.reshape((tokens, heads, ()))?, plain_width)?;

        // All heads share the rotated part of a key.
        let (latent, k_rope) = split(&x.apply(&self.kv_down)?.unsqueeze(1)?, kv_rank)?;
        let k_rope = rotation.apply(&k_rope)?.broadcast_as((tokens, heads, rope_width))?;
        let kv = latent.apply(&self.kv_norm)?.apply(&self.kv_up)?;
        let (k_plain, v) = split(&kv.reshape((tokens, heads, ()))?, plain_width)?;

        let join = |plain, rope: Tensor| Tensor::cat(&[plain, rope.contiguous()?], 2);
        Ok([join(q_plain, rotation.apply(&q_rope)?)?, join(k_plain, k_rope)?, v])
    }

    pub(super) fn weight_bytes(&self) -> usize {
        let q_down = self.q_down.as_ref().map(|(down, _)| down);
        let layers = [&self.q_up, &self.kv_down, &self.kv_up].into_iter().chain(q_down);
        layers.map(QuantLinear::weight_bytes).sum()
    }
}

/// The first `width` channels of each head, and the rest.
fn split(x: &Tensor, width: usize) -> Result<(Tensor, Tensor)> {
    Ok((x.narrow(2, 0, width)?.contiguous()?, x.narrow(2, width, x.dim(2)? - width)?))
}
