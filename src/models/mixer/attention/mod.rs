//! The first half of a layer: grouped-query or latent attention, split over ranks by heads.

mod grouped;
mod latent;

use crate::checkpoint::QuantConfig;
use crate::format::KvShape;
use crate::models::architecture::{AttentionConfig, Kind};
use crate::models::config::DecoderConfig;
use crate::nn::QuantLinear;
use crate::ops::{self, Batch, KvPages, Rope};
use candle_core::{DType, Result, Tensor, bail};
use candle_nn::VarBuilder;
use grouped::Grouped;
use latent::Latent;

#[derive(Clone, Debug)]
pub(crate) struct Attention {
    heads: Heads,
    o_proj: QuantLinear,
}

/// The projections that make queries, keys and values.
#[derive(Clone, Debug)]
enum Heads {
    Grouped(Box<Grouped>, ops::Attention),
    Latent(Box<Latent>),
}

impl Attention {
    pub fn load(
        model: &DecoderConfig,
        layer: usize,
        quant: &QuantConfig,
        vb: VarBuilder,
    ) -> Result<Self> {
        let (config, shard) = (&model.architecture.attention, model.shard());
        check_ranks(config, shard.world())?;
        let sinks = || {
            let own = config.heads / shard.world();
            let all = quant.get_plain(config.heads, "sinks", &vb.to_dtype(DType::F32))?;
            all.narrow(0, shard.rank() * own, own)
        };
        let sinks = config.has_sinks.then(sinks).transpose()?;
        let op = ops::Attention::new(config.scale).with_window(config.windows[layer]);
        let op = match sinks {
            Some(sinks) => op.with_sinks(&sinks)?,
            None => op,
        };
        let (heads, value_width) = match config.kind {
            Kind::Grouped(sizes) => {
                (Heads::Grouped(Grouped::load(model, sizes, quant, &vb)?.into(), op), sizes.width)
            }
            Kind::Latent(sizes) => (
                Heads::Latent(Latent::load(model, sizes, op, quant, &vb)?.into()),
                sizes.value_width,
            ),
        };
        let (width, vb) = (config.heads * value_width, vb.pp("o_proj"));
        let o_proj =
            QuantLinear::load_row_shard(width, model.hidden_size, shard, quant, vb.clone())?;
        config.output_bias.check(&vb)?;
        Ok(Self { heads, o_proj })
    }

    pub fn kv_shape(&self) -> KvShape {
        match &self.heads {
            Heads::Grouped(heads, _) => heads.kv_shape(),
            Heads::Latent(heads) => heads.kv_shape(),
        }
    }

    /// The output is this rank's part of a sum.
    pub fn forward(
        &self,
        x: &Tensor,
        rope: &Rope,
        pages: &KvPages,
        batch: &Batch,
    ) -> Result<Tensor> {
        let mixed = match &self.heads {
            Heads::Grouped(heads, op) => {
                op.forward(&heads.cache(x, rope, pages, batch)?, pages, batch)?
            }
            Heads::Latent(heads) => heads.attend(x, rope, pages, batch)?,
        };
        mixed.flatten_from(1)?.apply(&self.o_proj)
    }

    pub fn weight_bytes(&self) -> usize {
        self.o_proj.weight_bytes()
            + match &self.heads {
                Heads::Grouped(heads, _) => heads.weight_bytes(),
                Heads::Latent(heads) => heads.weight_bytes(),
            }
    }

    pub fn weight_bytes_per_token(&self) -> usize {
        match &self.heads {
            Heads::Grouped(..) => self.weight_bytes(),
            Heads::Latent(heads) => self.o_proj.weight_bytes() + heads.weight_bytes_per_token(),
        }
    }
}

/// Ranks divide the query heads. They divide the key and value heads too, or share them evenly.
fn check_ranks(config: &AttentionConfig, world: usize) -> Result<()> {
    let heads = config.heads;
    let kv_heads = if let Kind::Grouped(sizes) = config.kind { sizes.kv_heads } else { heads };
    let works = |world: &usize| {
        heads.is_multiple_of(*world)
            && (kv_heads.is_multiple_of(*world) || world.is_multiple_of(kv_heads))
    };
    if !works(&world) {
        let counts: Vec<usize> = (1..=heads).filter(works).collect();
        bail!(
            "{world} ranks cannot share {heads} attention heads with {kv_heads} key heads; \
             expected a rank count in {counts:?}"
        )
    }
    Ok(())
}
