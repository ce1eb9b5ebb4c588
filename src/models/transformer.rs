//! The weights of a decoder, how they load, and its forward pass.

use super::config::DecoderConfig;
use super::mixer::{Attention, FeedForward};
use super::prefixes::Prefixes;
use super::rms_norm;
use crate::ops::{RmsNorm, Rope};
use crate::{Embedding, Format, Model, QuantConfig, QuantLinear, State, Step, load_layers};
use candle_core::{DType, Device, Result, Tensor, bail};
use candle_nn::VarBuilder;

#[derive(Debug)]
pub(super) struct Transformer {
    pub config: DecoderConfig,
    embedding: Embedding,
    rope: Rope,
    layers: Vec<Layer>,
    norm: RmsNorm,
    head: QuantLinear,
    dtype: DType,
    pub device: Device,
}

#[derive(Debug)]
struct Layer {
    attention_norm: RmsNorm,
    attention: Attention,
    feed_forward_norm: RmsNorm,
    feed_forward: FeedForward,
}

impl Model for Transformer {
    fn states(&self) -> Vec<State> {
        let windows = &self.config.architecture.attention.windows;
        let state = |(layer, &window): (&Layer, &Option<usize>)| {
            State::paged(layer.attention.kv_shape(), self.dtype).with_window(window)
        };
        self.layers.iter().zip(windows).map(state).collect()
    }

    fn vocab_size(&self) -> usize {
        self.config.vocab_size
    }

    fn context(&self) -> usize {
        self.config.context
    }

    fn embed(&self, ids: &Tensor) -> Result<Tensor> {
        scaled(ids.apply(&self.embedding)?, self.config.architecture.multipliers.embedding)
    }

    fn forward(&self, step: &Step, embeddings: &Tensor) -> Result<Tensor> {
        let (sum, world) = (step.sum(), self.config.shard().world());
        if sum.is_none() && world > 1 {
            bail!("this decoder is one rank of {world}; use `step_with_sum`")
        }
        let total = |part: Tensor| sum.as_ref().map_or_else(|| Ok(part.clone()), |sum| sum(&part));
        let mut residual = embeddings.clone();
        let mut x = residual.apply(&self.layers[0].attention_norm)?;
        for (index, layer) in self.layers.iter().enumerate() {
            let (pages, next) = (step.pages(index)?, self.layers.get(index + 1));
            let mut mixed = total(layer.attention.forward(&x, &self.rope, pages, step.batch())?)?;
            if next.is_none() {
                // No later attention reads the other rows.
                (mixed, residual) = (step.select(&mixed)?, step.select(&residual)?);
            }
            (x, residual) = layer.feed_forward_norm.forward_residual(&mixed, &residual)?;
            let next_norm = next.map_or(&self.norm, |next| &next.attention_norm);
            (x, residual) =
                next_norm.forward_residual(&total(x.apply(&layer.feed_forward)?)?, &residual)?;
        }
        Ok(x)
    }

    fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
        scaled(
            self.head.forward_as(hidden, DType::F32)?,
            self.config.architecture.multipliers.logits,
        )
    }
}

/// Saves a launch for the many families that have no multiplier.
fn scaled(x: Tensor, factor: f64) -> Result<Tensor> {
    if factor == 1. { Ok(x) } else { x * factor }
}

impl Transformer {
    pub fn load(
        config: &DecoderConfig,
        quant: &QuantConfig,
        vb: VarBuilder<'static>,
        layer_done: impl FnMut(),
    ) -> Result<Self> {
        let (dtype, device) = (vb.dtype(), vb.device().clone());
        if !matches!(dtype, DType::F32 | DType::F16 | DType::BF16) {
            bail!("the decoder's VarBuilder has dtype {dtype:?}; expected F32, F16 or BF16")
        }
        let quant = &quant.strict();
        let prefixes = Prefixes::find(config, quant, &vb);
        // The head goes first: its staging copy is the largest, and nothing else is held yet.
        let head_format = config.quantized_head.then_some(Format::Fp8Channel);
        let head_quant = quant.clone().with_quantize_on_load(head_format);
        let (vocab_size, hidden_size) = (config.vocab_size, config.hidden_size);
        let head = QuantLinear::load(hidden_size, vocab_size, &head_quant, vb.pp(&prefixes.head))?;
        let embedding =
            Embedding::load(vocab_size, hidden_size, quant, vb.pp(&prefixes.embedding))?;
        let body = vb.pp(prefixes.body);
        let norm = residual_norm(config, quant, body.pp("norm"))?;
        prefixes.audit(config, quant, &vb)?;
        let load_layer = |index| Layer::load(config, index, quant, body.pp("layers").pp(index));
        let layers = load_layers(config.layers, &device, load_layer, layer_done)?;
        let rope = &config.architecture.attention.rope;
        let rope = Rope::new(&rope.frequencies, &device)?
            .with_interleaved(rope.interleaved)
            .with_amplitude(rope.amplitude);
        Ok(Self { config: config.clone(), embedding, rope, layers, norm, head, dtype, device })
    }

    pub fn weight_bytes(&self) -> usize {
        let bytes =
            |layer: &Layer| layer.attention.weight_bytes() + layer.feed_forward.weight_bytes();
        self.embedding.weight_bytes() + self.bytes_with(bytes)
    }

    pub fn weight_bytes_per_token(&self) -> usize {
        self.bytes_with(|layer| {
            layer.attention.weight_bytes_per_token() + layer.feed_forward.weight_bytes_per_token()
        })
    }

    fn bytes_with(&self, of_layer: impl Fn(&Layer) -> usize) -> usize {
        self.layers.iter().map(of_layer).sum::<usize>() + self.head.weight_bytes()
    }
}

/// A norm of the residual stream, which first adds the output of the half layer before it.
fn residual_norm(config: &DecoderConfig, quant: &QuantConfig, vb: VarBuilder) -> Result<RmsNorm> {
    let norm = rms_norm(config.hidden_size, config.norm_eps, quant, vb)?;
    Ok(norm.with_branch_scale(config.architecture.multipliers.residual))
}

impl Layer {
    fn load(
        config: &DecoderConfig,
        index: usize,
        quant: &QuantConfig,
        vb: VarBuilder,
    ) -> Result<Self> {
        let quant = &quant.strict();
        let norm = |name| residual_norm(config, quant, vb.pp(name));
        let layer = Self {
            attention_norm: norm("input_layernorm")?,
            attention: Attention::load(config, index, quant, vb.pp("self_attn"))?,
            feed_forward_norm: norm("post_attention_layernorm")?,
            feed_forward: FeedForward::load(config, index, quant, &vb)?,
        };
        quant.check_all_read(&vb)?;
        Ok(layer)
    }
}
