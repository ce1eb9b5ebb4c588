//! The masked MoE layer of expert-parallel serving: one rank's 32 experts of DeepSeek-V3.

use super::data::{Expert, Scheme, random_bf16, sample_rows};
use super::moe::Model;
use super::{Batch, Case, Workload};
use crate::variant::PLAIN;
use anyhow::Result;
use candle_core::{DType, Device, IndexOp, Tensor};
use candle_fp8::MaskedMoe;
use candle_nn::Activation;

pub const MODEL: Model = Model {
    name: "32x256x7168x2048",
    experts: 32,
    top_k: 1,
    hidden: 7168,
    width: 2048,
    variant: PLAIN,
};
/// The rows that each expert has room for.
pub const ROWS: usize = 256;

pub struct Masked {
    scheme: Scheme,
    experts: Vec<Expert>,
    layer: MaskedMoe,
    device: Device,
}

impl Masked {
    pub fn new(scheme: Scheme, device: &Device) -> Result<Self> {
        let (experts, weights) = MODEL.random(scheme, device)?;
        let layer = MaskedMoe::new(&weights, Activation::Silu, scheme.policy(), device)?;
        Ok(Self { scheme, experts, layer, device: device.clone() })
    }
}

impl Workload for Masked {
    fn case(&self, Batch { tokens, .. }: Batch) -> Result<Case<'_>> {
        // Pairs of experts lie as far below the mean as above it.
        let mean = tokens.min(ROWS);
        let offset = |expert: usize| expert / 2 % mean.min(ROWS - mean + 1);
        let count =
            |e: usize| if e.is_multiple_of(2) { mean - offset(e) } else { mean + offset(e) };
        let counts = Tensor::from_iter((0..MODEL.experts).map(|e| count(e) as u32), &self.device)?;
        let x = random_bf16(&[MODEL.experts, ROWS, MODEL.hidden], &self.device)?;

        let mut expected = Vec::new();
        for expert in sample_rows(MODEL.experts, 4) {
            for row in [0, count(expert) - 1, ROWS - 1] {
                let values = match row < count(expert) {
                    true => self.experts[expert].reference(&x.i((expert, row))?)?,
                    false => vec![0.; MODEL.hidden],
                };
                expected.push((expert * ROWS + row, values));
            }
        }
        Ok(Case {
            // The weights are many times the size of L2.
            round: 4,
            call: Box::new(move |_| self.layer.forward(&x, &counts, DType::BF16)),
            expected,
            floor_us: MODEL.floor_us(self.scheme, MODEL.experts * mean, MODEL.experts as f64),
        })
    }
}
