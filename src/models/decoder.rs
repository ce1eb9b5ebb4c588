//! The weights of a decoder, and how they load.

use super::attention::Attention;
use super::config::DecoderConfig;
use super::embedding::Embedding;
use super::feed_forward::FeedForward;
use super::parallel::load_layers;
use super::prefixes::Prefixes;
use super::rms_norm;
use crate::checkpoint::{EmbeddingTable, QuantConfig, Reader};
use crate::format::Format;
use crate::nn::QuantLinear;
use crate::ops::{RmsNorm, Rope, check};
use candle_core::{DType, Device, Result};
use candle_nn::VarBuilder;
use std::sync::atomic::{AtomicU64, Ordering};

/// A decoder's weights, or one rank's share of them. Any number of
/// [`Sequence`](super::Sequence)s and [`KvCache`](crate::KvCache)s can use them, on any threads.
#[derive(Clone, Debug)]
pub struct Decoder {
    pub(super) config: DecoderConfig,
    /// Tells a cache's CUDA graphs of this decoder from those of another. Clones share it.
    pub(super) id: u64,
    pub(super) embedding: Embedding,
    pub(super) rope: Rope,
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
    /// On the CPU the decoder keeps the `VarBuilder` of a [`Checkpoint`](crate::Checkpoint), and reads
    /// the embeddings of its tokens from the mapped file.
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
        layer_done: impl FnMut(),
    ) -> Result<Self> {
        let (dtype, device) = (vb.dtype(), vb.device().clone());
        check::float("the decoder's VarBuilder", dtype)?;
        let quant = &quant.strict();
        let root = vb.clone();
        let prefixes = Prefixes::find(config, quant, &root);
        // The head goes first: its staging copy is the largest, and nothing else is held yet.
        let head_format = config.quantized_head.then_some(Format::Fp8Channel);
        let head_quant = quant.clone().with_quantize_on_load(head_format);
        let (vocab_size, hidden_size) = (config.vocab_size, config.hidden_size);
        let head = QuantLinear::load(hidden_size, vocab_size, &head_quant, vb.pp(&prefixes.head))?;
        let embedding = Reader::new(quant, &vb.pp(&prefixes.embedding));
        let embedding = EmbeddingTable::open(&embedding, (vocab_size, hidden_size))?;
        let embedding = Embedding::new(embedding, dtype, &device)?;
        let vb = vb.pp(prefixes.body);
        let norm = residual_norm(config, quant, vb.pp("norm"))?;
        prefixes.audit(config, quant, &root)?;
        let load_layer = |index| Layer::load(config, index, quant, vb.pp("layers").pp(index));
        let layers = load_layers(config.layers, &device, load_layer, layer_done)?;
        let rope = &config.architecture.attention.rope;
        let rope = Rope::new(&rope.frequencies, &device)?
            .with_interleaved(rope.interleaved)
            .with_amplitude(rope.amplitude);
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let (config, id) = (config.clone(), NEXT_ID.fetch_add(1, Ordering::Relaxed));
        Ok(Self { config, id, embedding, rope, layers, norm, head, dtype, device })
    }

    /// What the decoder was loaded with.
    pub fn config(&self) -> &DecoderConfig {
        &self.config
    }

    /// Bytes of memory that the matrices take. An embedding that is read from its file takes none.
    pub fn weight_bytes(&self) -> usize {
        let bytes =
            |layer: &Layer| layer.attention.weight_bytes() + layer.feed_forward.weight_bytes();
        self.embedding.bytes_in_memory() + self.bytes_with(bytes)
    }

    /// Bytes of weights that one token is multiplied by, which bounds the speed of decoding.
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
