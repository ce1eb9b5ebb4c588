//! The gated DeltaNet of Qwen3-Next and Qwen3.5.

use crate::QuantLinear;
use crate::models::architecture::{Bias, DeltaNetConfig, ScanSizes};
use crate::models::loader::Loader;
use crate::ops::{GatedNorm, Recurrent, Scan, ScanHeads, ScanInput, ShortConv};
use candle_core::{Result, Tensor};

#[derive(Debug)]
pub(crate) struct DeltaNet {
    /// Queries, keys, values and the output's gate.
    qkvz: Projection,
    /// The strength of each head's update, and its decay. Checkpoints leave these unquantized, so
    /// they cannot share a product with the others.
    ba: Projection,
    pub scan: Scan,
    out_proj: QuantLinear,
    heads: ScanHeads,
}

/// A linear layer whose outputs are several parts, one after the other.
#[derive(Debug)]
struct Projection {
    linear: QuantLinear,
    /// If the parts are interleaved, the stored output for each place.
    order: Option<Tensor>,
}

impl Projection {
    fn in_order(parts: &[(&str, usize)], at: &Loader) -> Result<Self> {
        Ok(Self { linear: at.linear(at.model.hidden_size, parts, Bias::Never)?, order: None })
    }

    /// The layer `name` gives each of `groups` its share of every part in turn.
    fn interleaved(name: &str, parts: &[usize], groups: usize, at: &Loader) -> Result<Self> {
        let outputs: usize = parts.iter().sum();
        let Self { linear, .. } = Self::in_order(&[(name, outputs)], at)?;
        let (mut order, mut first) = (Vec::with_capacity(outputs), 0);
        for share in parts.iter().map(|part| part / groups) {
            let starts = (first..outputs).step_by(outputs / groups);
            order.extend(starts.flat_map(|start| start as u32..(start + share) as u32));
            first += share;
        }
        Ok(Self { linear, order: Some(Tensor::new(order, at.vb.device())?) })
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let stored = x.apply(&self.linear)?;
        self.order.as_ref().map_or(Ok(stored.clone()), |order| stored.index_select(order, 1))
    }
}

impl DeltaNet {
    pub fn load(config: DeltaNetConfig, layer: &Loader) -> Result<Self> {
        let (at, ScanSizes { heads, taps }) = (&layer.at("linear_attn"), config.sizes);
        let (channels, values, count) = (heads.channels(), heads.values(), heads.value_heads);
        let small = &at.without_quantizing();
        let (qkvz, ba) = if config.is_interleaved {
            let (keys, groups) = (heads.key_heads * heads.key_width, heads.key_heads);
            (
                Projection::interleaved("in_proj_qkvz", &[keys, keys, values, values], groups, at)?,
                Projection::interleaved("in_proj_ba", &[count, count], groups, small)?,
            )
        } else {
            (
                Projection::in_order(&[("in_proj_qkv", channels), ("in_proj_z", values)], at)?,
                Projection::in_order(&[("in_proj_b", count), ("in_proj_a", count)], small)?,
            )
        };
        let conv = ShortConv::new(&at.tensor("conv1d.weight", (channels, 1, taps))?.squeeze(1)?)?;
        let norm = at.tensor("norm.weight", heads.value_width)?;
        let norm = GatedNorm::before_gate(&norm, at.model.architecture.norm.eps)?;
        let scan =
            Scan::delta_rule(heads, &at.tensor("A_log", count)?, &at.tensor("dt_bias", count)?)?;
        let out_proj = at.linear(values, &[("out_proj", at.model.hidden_size)], Bias::Never)?;
        Ok(Self { qkvz, ba, scan: scan.with_conv(conv)?.with_norm(norm)?, out_proj, heads })
    }

    pub fn forward(&self, x: &Tensor, state: Recurrent) -> Result<Tensor> {
        let (qkvz, ba) = (self.qkvz.forward(x)?, self.ba.forward(x)?);
        let (channels, count) = (self.heads.channels(), self.heads.value_heads);
        let (qkv, z) =
            (qkvz.narrow(1, 0, channels)?, qkvz.narrow(1, channels, self.heads.values())?);
        let (b, a) = (ba.narrow(1, 0, count)?, ba.narrow(1, count, count)?);
        let input = ScanInput::delta_rule(&qkv, &a, &b).with_gate(&z);
        self.scan.forward(input, state)?.apply(&self.out_proj)
    }

    pub fn weight_bytes(&self) -> usize {
        [&self.qkvz.linear, &self.ba.linear, &self.out_proj]
            .map(QuantLinear::weight_bytes)
            .iter()
            .sum()
    }
}
