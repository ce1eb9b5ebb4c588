//! The least time that a case can take at the GPU's measured bandwidth and Hopper's tensor-core rates.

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
        let (weights, layers) = (self.weights, self.model.config().layers());
        let ([attention, dense, moe], dense_layers) = (weights.parameters, weights.dense_layers());
        let parameters = layers * attention + dense_layers * dense + (layers - dense_layers) * moe;
        let is_fp4 = matches!(weights.format, Format::Nvfp4 | Format::Mxfp4);
        let widths = match weights.size("kv_lora_rank") {
            0 => 2 * weights.head_width(),
            _ => ["qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"]
                .map(|key| weights.size(key))
                .iter()
                .sum(),
        };
        let pairs: usize = (1..=tokens).map(|length| self.keys_seen(length)).sum();
        2. * (tokens * parameters) as f64 / if is_fp4 { BF16_FLOPS } else { FP8_FLOPS }
            + 2. * (pairs * weights.size("num_attention_heads") * widths) as f64 / BF16_FLOPS
    }

    /// The weights, with `experts` distinct ones in each layer, and the sequences' caches.
    pub fn step_bytes(&self, sequences: usize, length: usize, experts: Option<f64>) -> f64 {
        let weights = self.weights;
        let (all, top_k) = (weights.experts() as f64, weights.size("num_experts_per_tok") as f64);
        let one_token = self.model.weight_bytes_per_token();
        let unused = self.model.weight_bytes() - one_token - 2 * weights.embedding.elem_count();
        let further =
            experts.map_or(0., |experts| unused as f64 * (experts - top_k) / (all - top_k));
        let key_bytes = 2 * match weights.size("kv_lora_rank") {
            0 => 2 * weights.size("num_key_value_heads") * weights.head_width(),
            rank => rank + weights.size("qk_rope_head_dim"),
        };
        (one_token + sequences * self.keys_seen(length) * key_bytes) as f64 + further
    }

    pub fn experts_under_uniform_routing(&self, tokens: usize) -> f64 {
        let (all, top_k) =
            (self.weights.experts() as f64, self.weights.size("num_experts_per_tok") as f64);
        all * (1. - (1. - top_k / all).powi(tokens as i32))
    }

    /// By the last of `length` tokens, over all layers.
    fn keys_seen(&self, length: usize) -> usize {
        let types = self.weights.config["layer_types"].as_array().into_iter().flatten();
        let sliding = types.filter(|&kind| kind == "sliding_attention").count();
        (self.model.config().layers() - sliding) * length
            + sliding * length.min(self.weights.size("sliding_window"))
    }
}
