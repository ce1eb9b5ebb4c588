//! The Mamba-2 layer of Nemotron.

use crate::QuantLinear;
use crate::models::architecture::{Mamba2Config, ScanSizes};
use crate::models::loader::Loader;
use crate::ops::{GatedNorm, Recurrent, Scan, ScanHeads, ScanInput, ShortConv};
use candle_core::{Result, Tensor};

#[derive(Debug)]
pub(crate) struct Mamba2 {
    /// The output's gate, then x, B and C, then each head's step.
    in_proj: QuantLinear,
    pub scan: Scan,
    out_proj: QuantLinear,
    heads: ScanHeads,
}

impl Mamba2 {
    pub fn load(config: Mamba2Config, layer: &Loader) -> Result<Self> {
        let (at, ScanSizes { heads, taps }) = (layer.at("mixer"), config.sizes);
        let (channels, values, count) = (heads.channels(), heads.values(), heads.value_heads);
        let (hidden, bias) = (at.model.hidden_size, config.projection_bias);
        let in_proj = at.linear(hidden, &[("in_proj", values + channels + count)], bias)?;
        let out_proj = at.linear(values, &[("out_proj", hidden)], bias)?;

        let mut conv =
            ShortConv::new(&at.tensor("conv1d.weight", (channels, 1, taps))?.squeeze(1)?)?;
        config.conv_bias.check(&at.vb.pp("conv1d"))?;
        if at.vb.contains_tensor("conv1d.bias") {
            conv = conv.with_bias(&at.tensor("conv1d.bias", channels)?)?;
        }
        let (weight, eps) = (at.tensor("norm.weight", values)?, at.model.architecture.norm.eps);
        let (of_heads, [least, most]) = (|name| at.tensor(name, count), config.step_limits);
        let scan =
            Scan::mamba2(heads, &of_heads("A_log")?, &of_heads("dt_bias")?, &of_heads("D")?)?
                .with_step_limits(least, most)?
                .with_conv(conv)?
                .with_norm(GatedNorm::after_gate(&weight, heads.key_heads, eps)?)?;
        Ok(Self { in_proj, scan, out_proj, heads })
    }

    pub fn forward(&self, x: &Tensor, state: Recurrent) -> Result<Tensor> {
        let (all, values, channels) =
            (x.apply(&self.in_proj)?, self.heads.values(), self.heads.channels());
        let (z, xbc) = (all.narrow(1, 0, values)?, all.narrow(1, values, channels)?);
        let dt = all.narrow(1, values + channels, self.heads.value_heads)?;
        self.scan.forward(ScanInput::mamba2(&xbc, &dt).with_gate(&z), state)?.apply(&self.out_proj)
    }

    pub fn weight_bytes(&self) -> usize {
        self.in_proj.weight_bytes() + self.out_proj.weight_bytes()
    }
}
