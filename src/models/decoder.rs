//! The bundled model, and short forms of its cache's steps.

use super::config::DecoderConfig;
use super::memory::DecoderSize;
use super::transformer::Transformer;
use crate::error::about;
use crate::{Capacity, Input, KvCache, Model, Offload, QuantConfig, SequenceId};
use candle_core::{Result, Tensor, bail};
use candle_nn::VarBuilder;
use std::sync::Arc;

/// What [`Decoder::cache`] spends on recurrent states without being asked.
const RECURRENT_BYTES: usize = 256 << 20;

/// A decoder's weights, or one rank's share of them. Any number of
/// [`Sequence`](super::Sequence)s and [`KvCache`]s can use them, on any threads. Clones share them.
#[derive(Clone, Debug)]
pub struct Decoder {
    model: Arc<Transformer>,
    offload: Option<Offload>,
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
        let Some(budget) = config.gpu_budget.filter(|_| vb.device().is_cuda()) else {
            let model = Transformer::load(config, quant, vb, layer_done)?.into();
            return Ok(Self { model, offload: None });
        };
        DecoderSize::of(config, quant, &vb).check(budget)?;
        let offload = Offload::new(0, vb.device())?;
        let model =
            Transformer::load(config, &quant.clone().with_offload(&offload), vb, layer_done)?;
        // The experts get what the other weights leave.
        let others = model.weight_bytes() - offload.usage()?.host_bytes;
        let Some(rest) = budget.checked_sub(others) else {
            bail!(
                "the budget is {budget} bytes; expected over the {others} that must be on the GPU"
            )
        };
        let subject = format_args!("other weights take {others} of the budget's {budget} bytes");
        offload.set_budget(rest).map_err(|error| about(subject, error))?;
        Ok(Self { model: model.into(), offload: Some(offload) })
    }

    /// The offload that [`DecoderConfig::with_gpu_budget`] has made. Its budget is the experts' part.
    pub fn offload(&self) -> Option<&Offload> {
        self.offload.as_ref()
    }

    /// What the decoder was loaded with.
    pub fn config(&self) -> &DecoderConfig {
        &self.model.config
    }

    /// Bytes of memory that the matrices take, offloaded ones on the host. An embedding that is read
    /// from its file takes none.
    pub fn weight_bytes(&self) -> usize {
        self.model.weight_bytes()
    }

    /// Bytes of weights that one token is multiplied by, which bounds the speed of decoding.
    pub fn weight_bytes_per_token(&self) -> usize {
        self.model.weight_bytes_per_token()
    }

    /// The embeddings of token ids, `[tokens, hidden]`, as [`Input::embedded`] takes them. Where
    /// a token also has an embedding for each layer, as in Gemma 4 E2B, those follow in further columns.
    pub fn embed(&self, ids: &[u32]) -> Result<Tensor> {
        let vocab_size = self.config().vocab_size;
        if let Some(id) = ids.iter().find(|&&id| id as usize >= vocab_size) {
            bail!("token id {id} is outside the vocabulary; expected 0 to {}", vocab_size - 1)
        }
        self.model.embed(&Tensor::new(ids, &self.model.device)?)
    }

    /// A KV cache that runs this decoder, with room for `tokens` tokens of all its sequences together.
    ///
    /// A sequence needs two states of each recurrent layer. There are 8 or, as far as the tokens
    /// can use them, as many as 256 MiB hold.
    pub fn cache(&self, tokens: usize) -> Result<KvCache> {
        let affordable = RECURRENT_BYTES.checked_div(self.model.recurrent_bytes()).unwrap_or(0);
        let states = affordable.min(2 * tokens.div_ceil(64)).max(8);
        self.cache_with(Capacity::new(tokens).with_recurrent_states(states))
    }

    /// [`Self::cache`] with less room for the layers that have a sliding window, or with another
    /// number of recurrent states.
    pub fn cache_with(&self, capacity: Capacity) -> Result<KvCache> {
        KvCache::for_model(self.model.clone(), capacity, &self.model.device)
    }

    /// Appends tokens to sequences of `cache`, and gives the logits after the last token of each:
    /// F32 `[sequences, vocabulary]`. It is short for [`KvCache::logits`].
    ///
    /// ```
    /// # use candle_fp8::models::{Decoder, DecoderConfig};
    /// # let dir = "tests/data/deepseek_v3-fp8-block";
    /// # let checkpoint = unsafe { candle_fp8::Checkpoint::open(dir)? };
    /// # let vb = checkpoint.var_builder(candle_core::DType::F32, &candle_core::Device::Cpu);
    /// # let model = Decoder::load(&DecoderConfig::from_dir(dir)?, &checkpoint.quant_config(), vb)?;
    /// let mut cache = model.cache(4096)?;
    /// let (first, second) = (cache.add(), cache.add());
    /// let next = model.step_greedy(&mut cache, &[(first, &[1, 2, 3])])?;
    /// let logits = model.step(&mut cache, &[(first, &next), (second, &[4, 5, 6, 7])])?;
    /// assert_eq!(logits.dims(), [2, model.config().vocab_size()]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn step(&self, cache: &mut KvCache, tokens: &[(SequenceId, &[u32])]) -> Result<Tensor> {
        cache.logits(&self.inputs(cache, tokens)?)
    }

    /// [`Self::step`] that gives each sequence's likeliest next token. It is short for
    /// [`KvCache::sample`].
    pub fn step_greedy(
        &self,
        cache: &mut KvCache,
        tokens: &[(SequenceId, &[u32])],
    ) -> Result<Vec<u32>> {
        let sampled = cache.sample(&self.inputs(cache, tokens)?)?;
        Ok(sampled.iter().map(|sampled| sampled.token).collect())
    }

    /// [`Self::step`] on one rank of several. All ranks must be given the same tokens. Twice in each
    /// layer they call `sum` with their partial results, and it must return the total to each.
    pub fn step_with_sum(
        &self,
        cache: &mut KvCache,
        tokens: &[(SequenceId, &[u32])],
        sum: impl Fn(&Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        cache.logits_with_sum(&self.inputs(cache, tokens)?, sum)
    }

    fn inputs<'a>(
        &self,
        cache: &KvCache,
        tokens: &[(SequenceId, &'a [u32])],
    ) -> Result<Vec<Input<'a>>> {
        if !cache.runs(&self.model) {
            bail!("the KV cache is not this decoder's; expected one from its `cache` method")
        }
        Ok(tokens.iter().map(|&(sequence, ids)| Input::new(sequence, ids)).collect())
    }
}
