//! What an expert may have beyond SwiGLU. Each variant is timed beside a plain block of its bytes.

use anyhow::Result;
use candle_core::{Device, Tensor};
use candle_fp8::{MlpActivation, MlpWeights, Weight};
use candle_nn::Activation::{Relu2, Silu};

#[derive(Clone, Copy)]
pub struct Variant {
    /// What a case's name has after its model.
    pub suffix: &'static str,
    pub activation: MlpActivation,
    pub gated: bool,
    pub biased: bool,
    pub weight_on_input: bool,
}

const SILU: MlpActivation = MlpActivation::new(Silu);

pub const PLAIN: Variant =
    Variant { suffix: "", activation: SILU, gated: true, biased: false, weight_on_input: false };

pub const ALL: [Variant; 5] = [
    PLAIN,
    Variant { suffix: "+clamped", activation: SILU.with_limit(2.), ..PLAIN },
    Variant {
        suffix: "+gpt-oss",
        activation: SILU.with_limit(2.).with_alpha(1.702).with_up_offset(1.),
        biased: true,
        ..PLAIN
    },
    Variant { suffix: "+ungated", activation: MlpActivation::new(Relu2), gated: false, ..PLAIN },
    Variant { suffix: "+weight-on-input", weight_on_input: true, ..PLAIN },
];

impl Variant {
    /// The shapes of gate, up and down. Without a gate, the other two are half as wide again.
    pub fn shapes(self, hidden: usize, width: usize) -> Vec<(usize, usize)> {
        let (inputs, width) = if self.gated { (2, width) } else { (1, width * 3 / 2) };
        [vec![(width, hidden); inputs], vec![(hidden, width)]].concat()
    }

    /// Random biases for [`Self::shapes`], if the variant has any.
    pub fn biases(self, shapes: &[(usize, usize)], device: &Device) -> Result<Vec<Tensor>> {
        let shapes = shapes.iter().filter(|_| self.biased);
        shapes.map(|&(rows, _)| Ok(Tensor::randn(0f32, 0.3, rows, device)?)).collect()
    }
}

/// `weights` are in the order of [`Variant::shapes`].
pub fn mlp_weights(weights: impl Iterator<Item = Weight>, biases: &[Tensor]) -> Result<MlpWeights> {
    let with_bias = |(index, weight): (usize, Weight)| match biases.get(index) {
        Some(bias) => weight.with_bias(bias),
        None => Ok(weight),
    };
    Ok(match &weights.enumerate().map(with_bias).collect::<candle_core::Result<Vec<_>>>()?[..] {
        [gate, up, down] => MlpWeights::new(gate.clone(), up.clone(), down.clone()),
        [up, down] => MlpWeights::ungated(up.clone(), down.clone()),
        _ => anyhow::bail!("an MLP has two or three weights"),
    })
}
