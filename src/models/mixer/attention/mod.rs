//! Grouped-query or latent attention, split over ranks by heads.

mod grouped;
mod latent;

use crate::models::architecture::{self, AttentionConfig, Kind};
use crate::models::loader::Loader;
use crate::ops::{self, Rope};
use crate::{QuantLinear, State, Step};
use candle_core::{DType, Device, Result, Tensor, bail};
use grouped::Grouped;
use latent::Latent;
use std::sync::{Mutex, PoisonError};

#[derive(Clone, Debug)]
pub(crate) struct Attention {
    heads: Heads,
    o_proj: QuantLinear,
    rope: Rope,
    window: Option<usize>,
    /// Of keys and of values, if they are cached in FP8.
    fp8_scales: Option<[f32; 2]>,
    /// The layer whose pages it reads, if they are not its own.
    shared_layer: Option<usize>,
}

/// The projections that make queries, keys and values.
#[derive(Clone, Debug)]
enum Heads {
    Grouped(Box<Grouped>),
    Latent(Box<Latent>),
}

/// Each of a model's kinds of RoPE, which the layers of that kind share.
#[derive(Default)]
pub(crate) struct Ropes(Mutex<Vec<(architecture::Rope, Rope)>>);

impl Ropes {
    fn get(&self, config: &architecture::Rope, device: &Device) -> Result<Rope> {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, rope)) = known.iter().find(|(other, _)| other == config) {
            return Ok(rope.clone());
        }
        let (beta, period) = config.query_growth.unwrap_or_default();
        let rope = Rope::new(&config.frequencies, device)?
            .with_interleaved(config.interleaved)
            .with_amplitude(config.amplitude)
            .with_query_growth(beta, period);
        known.push((config.clone(), rope.clone()));
        Ok(rope)
    }
}

impl Attention {
    pub fn load(config: &AttentionConfig, ropes: &Ropes, layer: &Loader) -> Result<Self> {
        let (at, shard) = (&layer.at(config.name), layer.model.shard());
        check_ranks(config, shard.world())?;
        let mut op = ops::Attention::new(config.scale).with_window(config.window);
        if config.has_sinks {
            let (all, own) = (at.tensor("sinks", config.heads)?, config.heads / shard.world());
            op = op.with_sinks(&all.narrow(0, shard.rank() * own, own)?)?;
        }
        let (heads, value_width) = match config.kind {
            Kind::Grouped(sizes) => {
                (Heads::Grouped(Grouped::load(config, sizes, op, at)?.into()), sizes.width)
            }
            Kind::Latent(sizes) => {
                (Heads::Latent(Latent::load(config, sizes, op, at)?.into()), sizes.value_width)
            }
        };
        let (width, hidden, vb) =
            (config.heads * value_width, at.model.hidden_size, at.vb.pp("o_proj"));
        let o_proj = QuantLinear::load_row_shard(width, hidden, shard, &at.quant, vb.clone())?;
        config.output_bias.check(&vb)?;
        let rope = ropes.get(&config.rope, vb.device())?;
        let fp8_scales = at.model.fp8_cache.then(|| at.quant.kv_scales(&at.vb)).transpose()?;
        Ok(Self {
            heads,
            o_proj,
            rope,
            fp8_scales,
            window: config.window,
            shared_layer: config.shared_layer(),
        })
    }

    pub fn state(&self, dtype: DType) -> Option<State> {
        let shape = match &self.heads {
            Heads::Grouped(heads) => heads.kv_shape(),
            Heads::Latent(heads) => heads.kv_shape(),
        };
        let shape = self.fp8_scales.map_or(shape, |[keys, values]| shape.with_fp8(keys, values));
        self.shared_layer.is_none().then(|| State::paged(shape, dtype).with_window(self.window))
    }

    /// The output is this rank's part of a sum.
    pub fn forward(&self, x: &Tensor, step: &Step, layer: usize) -> Result<Tensor> {
        let (pages, batch) = (step.pages(self.shared_layer.unwrap_or(layer))?, step.batch());
        let mixed = match &self.heads {
            Heads::Grouped(heads) => heads.attend(x, &self.rope, pages, batch)?,
            Heads::Latent(heads) => heads.attend(x, &self.rope, pages, batch)?,
        };
        mixed.flatten_from(1)?.apply(&self.o_proj)
    }

    pub fn weight_bytes(&self) -> usize {
        self.o_proj.weight_bytes()
            + match &self.heads {
                Heads::Grouped(heads) => heads.weight_bytes(),
                Heads::Latent(heads) => heads.weight_bytes(),
            }
    }

    pub fn weight_bytes_per_token(&self) -> usize {
        match &self.heads {
            Heads::Grouped(_) => self.weight_bytes(),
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
