//! The first half of a layer: grouped-query or latent attention, split over ranks by heads.

mod causal;
mod grouped;
mod latent;
mod rotation;

pub(super) use causal::History;

use super::architecture::{AttentionConfig, Kind};
use super::config::DecoderConfig;
use crate::checkpoint::{QuantConfig, Reader};
use crate::nn::QuantLinear;
use candle_core::{DType, Device, Result, Tensor, bail};
use candle_nn::VarBuilder;
use causal::Mask;
use grouped::Grouped;
use latent::Latent;
use rotation::Rotation;
use std::ops::Range;

/// What all layers share in one pass over some positions.
pub(super) struct Pass {
    rotation: Rotation,
    full: Mask,
    sliding: Option<Mask>,
}

impl Pass {
    pub(super) fn new(
        config: &AttentionConfig,
        positions: Range<usize>,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let mask = |window| {
            Mask::new(positions.len(), positions.end, window, config.has_sinks, dtype, device)
        };
        Ok(Self {
            rotation: Rotation::new(&config.rope, positions.clone(), dtype, device)?,
            full: mask(None)?,
            sliding: config
                .windows
                .iter()
                .find(|window| window.is_some())
                .map(|&window| mask(window))
                .transpose()?,
        })
    }
}

#[derive(Clone, Debug)]
pub(super) struct Attention {
    inputs: Inputs,
    o_proj: QuantLinear,
    scale: f64,
    slides: bool,
    /// F32, one for each head of this rank.
    sinks: Option<Tensor>,
}

/// Makes the queries, keys and values.
#[derive(Clone, Debug)]
enum Inputs {
    Grouped(Box<Grouped>),
    Latent(Box<Latent>),
}

impl Attention {
    pub(super) fn load(
        model: &DecoderConfig,
        layer: usize,
        quant: &QuantConfig,
        vb: VarBuilder,
    ) -> Result<Self> {
        let (config, shard) = (&model.architecture.attention, model.shard());
        check_ranks(config, shard.world())?;
        let (inputs, value_width) = match config.kind {
            Kind::Grouped(sizes) => {
                (Inputs::Grouped(Grouped::load(model, sizes, quant, &vb)?.into()), sizes.width)
            }
            Kind::Latent(sizes) => {
                (Inputs::Latent(Latent::load(model, sizes, quant, &vb)?.into()), sizes.value_width)
            }
        };
        let sinks = || {
            let (reader, own) =
                (Reader::new(quant, &vb), shard.equal_part(config.heads, 1, "heads")?);
            let all = reader.vector(&reader.path("sinks"), config.heads)?;
            all.narrow(0, own.start, own.len())?.to_device(vb.device())
        };
        let sinks = config.has_sinks.then(sinks).transpose()?;
        let (width, vb) = (config.heads * value_width, vb.pp("o_proj"));
        let o_proj =
            QuantLinear::load_row_shard(width, model.hidden_size, shard, quant, vb.clone())?;
        config.output_bias.check(&vb)?;
        Ok(Self {
            inputs,
            o_proj,
            scale: config.scale,
            slides: config.windows[layer].is_some(),
            sinks,
        })
    }

    /// The output is this rank's part of a sum.
    pub(super) fn forward(&self, x: &Tensor, pass: &Pass, history: &mut History) -> Result<Tensor> {
        let [q, k, v] = match &self.inputs {
            Inputs::Grouped(inputs) => inputs.forward(x, &pass.rotation)?,
            Inputs::Latent(inputs) => inputs.forward(x, &pass.rotation)?,
        };
        let mask = pass.sliding.as_ref().filter(|_| self.slides).unwrap_or(&pass.full);
        history.attend([&q, &k, &v], self.scale, mask, self.sinks.as_ref())?.apply(&self.o_proj)
    }

    pub(super) fn weight_bytes(&self) -> usize {
        let inputs = match &self.inputs {
            Inputs::Grouped(inputs) => inputs.weight_bytes(),
            Inputs::Latent(inputs) => inputs.weight_bytes(),
        };
        inputs + self.o_proj.weight_bytes()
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
