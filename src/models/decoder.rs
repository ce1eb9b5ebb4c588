//! The weights of a decoder, and how they load.

use super::attention::Attention;
use super::config::DecoderConfig;
use super::feed_forward::FeedForward;
use super::rms_norm;
use super::sequence::Sequence;
use crate::checkpoint::{QuantConfig, Reader, Table};
use crate::format::Format;
use crate::nn::QuantLinear;
use candle_core::{DType, Device, Result, Tensor, bail};
use candle_nn::{RmsNorm, VarBuilder};

/// A decoder's weights, or one rank's share of them. Any number of [`Sequence`]s can use them.
#[derive(Clone, Debug)]
pub struct Decoder {
    pub(super) config: DecoderConfig,
    pub(super) embedding: Table,
    pub(super) layers: Vec<Layer>,
    pub(super) norm: RmsNorm,
    pub(super) head: QuantLinear,
    pub(super) dtype: DType,
    pub(super) device: Device,
}

#[derive(Clone, Debug)]
pub(super) struct Layer {
    pub attention_norm: RmsNorm,
    pub attention: Attention,
    pub feed_forward_norm: RmsNorm,
    pub feed_forward: FeedForward,
}

impl Decoder {
    /// Loads the model at the root of `vb`, whose dtype is that of the activations.
    ///
    /// The decoder keeps the `VarBuilder` of a [`Checkpoint`](crate::Checkpoint), and reads the
    /// embeddings of its tokens from the mapped file.
    pub fn load(
        config: &DecoderConfig,
        quant: &QuantConfig,
        vb: VarBuilder<'static>,
    ) -> Result<Self> {
        Self::load_with_progress(config, quant, vb, || ())
    }

    /// [`Self::load`] that calls `layer_done` after each layer.
    pub fn load_with_progress(
        config: &DecoderConfig,
        quant: &QuantConfig,
        vb: VarBuilder<'static>,
        mut layer_done: impl FnMut(),
    ) -> Result<Self> {
        let (dtype, device) = (vb.dtype(), vb.device().clone());
        if !matches!(dtype, DType::F32 | DType::F16 | DType::BF16) {
            bail!("the decoder was asked for {dtype:?} activations; expected F32, F16 or BF16")
        }
        // The head goes first: its staging copy is the largest, and nothing else is held yet.
        let head = load_head(config, quant, &vb)?;
        let vb = vb.pp("model");
        let shape = (config.vocab_size, config.hidden_size);
        let embedding = Table::open(&Reader::new(quant, &vb.pp("embed_tokens")), shape)?;
        let norm = rms_norm(config.hidden_size, config.norm_eps, quant, vb.pp("norm"))?;
        let load_layer = |index| {
            Layer::load(config, index, quant, vb.pp("layers").pp(index)).inspect(|_| layer_done())
        };
        let layers = (0..config.layers).map(load_layer).collect::<Result<_>>()?;
        Ok(Self { config: config.clone(), embedding, layers, norm, head, dtype, device })
    }

    /// An empty sequence. One rank of several needs [`Self::sequence_with_sum`].
    pub fn sequence(&self) -> Result<Sequence<'_>> {
        match self.config.shard().world() {
            1 => Ok(self.sequence_with_sum(|whole| Ok(whole.clone()))),
            world => bail!("this decoder is one rank of {world}; use `sequence_with_sum`"),
        }
    }

    /// An empty sequence on one rank. All ranks must be given the same tokens. Twice in each layer
    /// they call `sum` with their partial results, and it must return the total to each.
    pub fn sequence_with_sum<'a>(
        &'a self,
        sum: impl Fn(&Tensor) -> Result<Tensor> + 'a,
    ) -> Sequence<'a> {
        Sequence::new(self, Box::new(sum))
    }

    /// What the decoder was loaded with.
    pub fn config(&self) -> &DecoderConfig {
        &self.config
    }

    /// Bytes of memory that the matrices take. An embedding that is read from its file takes none.
    pub fn weight_bytes(&self) -> usize {
        self.embedding.bytes_in_memory() + self.bytes_with(FeedForward::weight_bytes)
    }

    /// Bytes of weights that one token is multiplied by, which bounds the speed of decoding.
    pub fn weight_bytes_per_token(&self) -> usize {
        self.bytes_with(FeedForward::weight_bytes_per_token)
    }

    fn bytes_with(&self, feed_forward: fn(&FeedForward) -> usize) -> usize {
        let bytes =
            |layer: &Layer| layer.attention.weight_bytes() + feed_forward(&layer.feed_forward);
        self.layers.iter().map(bytes).sum::<usize>() + self.head.weight_bytes()
    }
}

fn load_head(config: &DecoderConfig, quant: &QuantConfig, vb: &VarBuilder) -> Result<QuantLinear> {
    // As in transformers, a stored head wins over a tie.
    let is_stored =
        ["lm_head.weight", "lm_head.weight_packed"].map(|name| vb.contains_tensor(name));
    let name =
        if config.tied && !is_stored.contains(&true) { "model.embed_tokens" } else { "lm_head" };
    let format = config.quantized_head.then_some(Format::Fp8Channel);
    let quant = quant.clone().with_quantize_on_load(format);
    QuantLinear::load(config.hidden_size, config.vocab_size, &quant, vb.pp(name))
}

impl Layer {
    fn load(
        config: &DecoderConfig,
        index: usize,
        quant: &QuantConfig,
        vb: VarBuilder,
    ) -> Result<Self> {
        let norm = |name| rms_norm(config.hidden_size, config.norm_eps, quant, vb.pp(name));
        Ok(Self {
            attention_norm: norm("input_layernorm")?,
            attention: Attention::load(config, index, quant, vb.pp("self_attn"))?,
            feed_forward_norm: norm("post_attention_layernorm")?,
            feed_forward: FeedForward::load(config, index, quant, &vb)?,
        })
    }
}
