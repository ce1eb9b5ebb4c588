//! A linear layer, in enough copies that L2 never holds the next one.

use super::data::{Scheme, product, random_bf16, sample_rows};
use super::{Batch, Case, Workload};
use anyhow::Result;
use candle_core::{Device, Tensor};
use candle_fp8::{QuantLinear, ScaledTensor};

const COLD_BYTES: f64 = (256 << 20) as f64;
const FEWEST_COPIES: usize = 8;

pub struct Linear {
    scheme: Scheme,
    weight: ScaledTensor,
    copies: Vec<QuantLinear>,
}

impl Linear {
    pub fn new(n: usize, k: usize, scheme: Scheme, device: &Device) -> Result<Self> {
        let count = ((COLD_BYTES / scheme.bytes(n * k)).ceil() as usize).max(FEWEST_COPIES);
        // A layer may keep the tensor that it is given, so each gets one of its own.
        let weights = (0..count).map(|_| scheme.random_weight(n, k, device));
        let mut weights = weights.collect::<Result<Vec<_>>>()?;
        let layer = |weight| QuantLinear::new(scheme.weight(weight), None, scheme.policy(), device);
        let copies = weights.iter().map(layer).collect::<Result<_, _>>()?;
        Ok(Self { scheme, weight: weights.swap_remove(0), copies })
    }
}

impl Workload for Linear {
    fn case(&self, Batch { tokens, .. }: Batch) -> Result<Case<'_>> {
        let (n, k) = (self.weight.dims()[0], self.weight.dims()[1]);
        let x = random_bf16(&[tokens, k], self.weight.device())?;
        let rows = sample_rows(tokens, 12);
        let sample = rows.iter().map(|&row| x.get(row)).collect::<Result<Vec<_>, _>>()?;
        let expected = product(&Tensor::stack(&sample, 0)?, &self.weight)?.to_vec2()?;
        Ok(Case {
            round: self.copies.len(),
            call: Box::new(move |copy| x.apply(&self.copies[copy])),
            expected: rows.into_iter().zip(expected).collect(),
            floor_us: self.scheme.floor_us(n * k, tokens * (n + k), tokens * n * k),
        })
    }
}
