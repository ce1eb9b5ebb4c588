//! A sparse MoE layer, from router logits to the weighted sum of its experts.

use super::data::{Expert, Scheme, random_bf16, sample_rows, to_host};
use super::{Batch, Case, Workload};
use crate::variant::{PLAIN, Variant};
use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_fp8::{ActivationPolicy, MlpWeights, QuantLinear, Router, Routing, SparseMoe};
use std::collections::HashSet;

#[derive(Clone, Copy)]
pub struct Model {
    pub name: &'static str,
    pub experts: usize,
    pub top_k: usize,
    pub hidden: usize,
    pub width: usize,
    pub variant: Variant,
}

pub const MIXTRAL: Model = Model {
    name: "mixtral-8x7b",
    experts: 8,
    top_k: 2,
    hidden: 4096,
    width: 14336,
    variant: PLAIN,
};
pub const QWEN3: Model = Model {
    name: "qwen3-30b-a3b",
    experts: 128,
    top_k: 8,
    hidden: 2048,
    width: 768,
    variant: PLAIN,
};
pub const DEEPSEEK_V3: Model = Model {
    name: "deepseek-v3-tp8",
    experts: 256,
    top_k: 8,
    hidden: 7168,
    width: 256,
    variant: PLAIN,
};
pub const QWEN3_NEXT: Model =
    Model { name: "qwen3-next", experts: 512, top_k: 10, hidden: 2048, width: 512, variant: PLAIN };
pub const GLM_AIR: Model =
    Model { name: "glm-air", experts: 128, top_k: 8, hidden: 4096, width: 1408, variant: PLAIN };
pub const DEEPSEEK_V2_LITE: Model = Model {
    name: "deepseek-v2-lite",
    experts: 64,
    top_k: 6,
    hidden: 2048,
    width: 1408,
    variant: PLAIN,
};

impl Model {
    /// Distinct experts, for the reference and for a layer.
    pub fn random(self, scheme: Scheme, device: &Device) -> Result<(Vec<Expert>, Vec<MlpWeights>)> {
        let experts = (0..self.experts)
            .map(|_| Expert::random(self.hidden, self.width, self.variant, scheme, device));
        let experts = experts.collect::<Result<Vec<_>>>()?;
        let weights = experts.iter().map(|expert| expert.weights(scheme)).collect::<Result<_>>()?;
        Ok((experts, weights))
    }

    /// The floor when `tokens` go to `top_k` experts each, and `touched` experts are read.
    pub fn floor_us(self, scheme: Scheme, tokens: usize, touched: f64) -> f64 {
        let expert = 3 * self.hidden * self.width;
        let weights = (touched * expert as f64) as usize;
        scheme.floor_us(weights, 2 * tokens * self.hidden, tokens * self.top_k * expert)
    }
}

pub struct Moe {
    model: Model,
    scheme: Scheme,
    experts: Vec<Expert>,
    layer: SparseMoe,
    device: Device,
}

impl Moe {
    pub fn new(model: Model, scheme: Scheme, device: &Device) -> Result<Self> {
        let (experts, weights) = model.random(scheme, device)?;
        let gate = random_bf16(&[model.experts, model.hidden], device)?;
        let gate = QuantLinear::new(gate, None, ActivationPolicy::Unquantized, device)?;
        let routing = Routing::top_k(model.top_k).with_renormalize(true);
        let router =
            Router::new(gate, routing.with_weight_on_input(model.variant.weight_on_input), None)?;
        let layer = SparseMoe::new(router, &weights, model.variant.activation, scheme.policy())?;
        Ok(Self { model, scheme, experts, layer, device: device.clone() })
    }

    fn logits(&self, Batch { tokens, skewed }: Batch) -> Result<Tensor> {
        let experts = self.model.experts;
        let logits = random_bf16(&[tokens, experts], &self.device)?;
        if !skewed {
            return Ok(logits);
        }
        let boost = (0..tokens * experts).map(|i| if i % (2 * experts) == 0 { 8f32 } else { 0. });
        let boost = Tensor::from_vec(boost.collect(), (tokens, experts), &self.device)?;
        Ok((&logits + boost.to_dtype(logits.dtype())?)?)
    }

    /// The experts of one token, with the lower index first among equals.
    fn choose(&self, logits: &[f32]) -> Vec<usize> {
        let mut ids: Vec<usize> = (0..logits.len()).collect();
        let order = |a: &usize, b: &usize| logits[*b].total_cmp(&logits[*a]).then(a.cmp(b));
        ids.select_nth_unstable_by(self.model.top_k, order);
        ids.truncate(self.model.top_k);
        ids
    }

    fn reference(&self, x: &Tensor, logits: &[f32]) -> Result<Vec<f32>> {
        let ids = self.choose(logits);
        let total: f32 = ids.iter().map(|&id| logits[id].exp()).sum();
        let mut sum = vec![0.; self.model.hidden];
        for id in ids {
            let weight = logits[id].exp() / total;
            let (before, after) =
                if self.model.variant.weight_on_input { (weight, 1.) } else { (1., weight) };
            let output =
                self.experts[id].reference(&(x.to_dtype(DType::F32)? * f64::from(before))?)?;
            sum.iter_mut().zip(output).for_each(|(sum, y)| *sum += after * y);
        }
        Ok(sum)
    }

    /// How many experts `logits` reach.
    fn touched(&self, logits: &Tensor) -> Result<usize> {
        let mut touched = HashSet::new();
        for row in to_host(logits)?.chunks(self.model.experts) {
            touched.extend(self.choose(row));
            if touched.len() == self.model.experts {
                break;
            }
        }
        Ok(touched.len())
    }
}

impl Workload for Moe {
    fn case(&self, batch: Batch) -> Result<Case<'_>> {
        let round = if batch.tokens < 128 { 32 } else { 8 };
        let x = random_bf16(&[batch.tokens, self.model.hidden], &self.device)?;
        let logits = (0..round).map(|_| self.logits(batch)).collect::<Result<Vec<_>>>()?;
        let expect =
            |row| Ok((row, self.reference(&x.get(row)?, &to_host(&logits[0].get(row)?)?)?));
        let expected =
            sample_rows(batch.tokens, 4).into_iter().map(expect).collect::<Result<_>>()?;
        let touched: usize = logits.iter().map(|set| self.touched(set)).sum::<Result<_>>()?;
        Ok(Case {
            round,
            call: Box::new(move |set| self.layer.forward_with_logits(&x, &logits[set])),
            expected,
            floor_us: self.model.floor_us(self.scheme, batch.tokens, touched as f64 / round as f64),
        })
    }
}
