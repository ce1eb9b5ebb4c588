//! The least time that a case can take at the GPU's measured bandwidth and Hopper's tensor-core rates.

use crate::layout::{Attention, Layer, Part};
use crate::random_model::RandomModel;
use candle_fp8::Format;
use candle_fp8::models::Decoder;

const FP8_FLOPS: f64 = 1526e12;
const BF16_FLOPS: f64 = 801e12;

pub struct Floor<'a> {
    weights: &'a RandomModel,
    model: &'a Decoder,
}

impl<'a> Floor<'a> {
    pub fn new(weights: &'a RandomModel, model: &'a Decoder) -> Self {
        Self { weights, model }
    }

    /// The products of the layers in their weights' precision, and those of attention in BF16.
    pub fn prompt_seconds(&self, tokens: usize) -> f64 {
        let is_fp4 = matches!(self.weights.format, Format::Nvfp4 | Format::Mxfp4);
        let of_token = |(_, part): &(String, Part)| match part {
            Part::Linear(linear) | Part::Stack(linear) => {
                let flops = if linear.is_quantized && !is_fp4 { FP8_FLOPS } else { BF16_FLOPS };
                2. * (linear.uses * linear.size.0 * linear.size.1) as f64 / flops
            }
            Part::Filled(..) | Part::Random(_) => 0.,
        };
        let of_attention = |Attention { products, window, .. }| {
            let pairs: usize = (1..=tokens).map(|length| length.min(window)).sum();
            2. * (pairs * products) as f64 / BF16_FLOPS
        };
        let of_layer = |layer: &Layer| {
            tokens as f64 * layer.parts.iter().map(of_token).sum::<f64>()
                + layer.attention.map_or(0., of_attention)
        };
        self.weights.layers.iter().map(of_layer).sum()
    }

    /// The weights, with `experts` distinct ones in each layer, and the sequences' caches. A
    /// recurrent state is read and written in F32.
    pub fn step_bytes(&self, sequences: usize, length: usize, experts: Option<f64>) -> f64 {
        let layout = &self.weights.layout;
        let (all, top_k) = (layout.experts() as f64, layout.top_k() as f64);
        let one_token = self.model.weight_bytes_per_token();
        let embedding = 2 * layout.size("vocab_size") * layout.size("hidden_size");
        let unused = self.model.weight_bytes() - one_token - embedding;
        let further =
            experts.map_or(0., |experts| unused as f64 * (experts - top_k) / (all - top_k));
        let of_layer = |layer: &Layer| {
            8 * layer.state + layer.attention.map_or(0, |of| 2 * of.cached * length.min(of.window))
        };
        let cache: usize = self.weights.layers.iter().map(of_layer).sum();
        (one_token + sequences * cache) as f64 + further
    }

    pub fn experts_under_uniform_routing(&self, tokens: usize) -> f64 {
        let layout = &self.weights.layout;
        let (all, top_k) = (layout.experts() as f64, layout.top_k() as f64);
        all * (1. - (1. - top_k / all).powi(tokens as i32))
    }
}
