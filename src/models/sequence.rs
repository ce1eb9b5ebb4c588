//! The forward pass, and the cache that it extends.

use super::attention::{History, Pass};
use super::decoder::Decoder;
use candle_core::{DType, Result, Tensor, bail};
use std::fmt;

type Sum<'a> = Box<dyn Fn(&Tensor) -> Result<Tensor> + 'a>;

/// The tokens that a [`Decoder`] has seen so far, as its KV cache.
pub struct Sequence<'a> {
    model: &'a Decoder,
    sum: Sum<'a>,
    histories: Vec<History>,
    position: usize,
}

impl Decoder {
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
}

impl<'a> Sequence<'a> {
    fn new(model: &'a Decoder, sum: Sum<'a>) -> Self {
        let histories = model.layers.iter().map(|_| History::new()).collect();
        Self { model, sum, histories, position: 0 }
    }

    /// The number of tokens so far.
    pub fn position(&self) -> usize {
        self.position
    }

    /// Appends `tokens`, and gives the logits after each of them: F32 `[tokens, vocabulary]`.
    pub fn forward(&mut self, tokens: &[u32]) -> Result<Tensor> {
        self.run(tokens, tokens.len())
    }

    /// Appends `tokens`, and computes only the logits after the last: F32 `[vocabulary]`.
    pub fn forward_last(&mut self, tokens: &[u32]) -> Result<Tensor> {
        self.run(tokens, 1)?.squeeze(0)
    }

    /// The logits of the last `wanted` tokens.
    fn run(&mut self, tokens: &[u32], wanted: usize) -> Result<Tensor> {
        self.check(tokens)?;
        let Decoder { config, embedding, layers, norm, head, dtype, device } = self.model;
        let positions = self.position..self.position + tokens.len();
        let pass = Pass::new(&config.architecture.attention, positions.clone(), *dtype, device)?;
        let add = |x: Tensor, part| {
            x + scaled((self.sum)(&part)?, config.architecture.multipliers.residual)?
        };

        let x = embedding.rows(tokens)?.to_dtype(*dtype)?.to_device(device)?;
        let mut x = scaled(x, config.architecture.multipliers.embedding)?;
        for (index, (layer, history)) in layers.iter().zip(&mut self.histories).enumerate() {
            let mixed =
                layer.attention.forward(&x.apply(&layer.attention_norm)?, &pass, history)?;
            x = add(x, mixed)?;
            if index + 1 == layers.len() {
                // No later attention reads the other rows.
                x = x.narrow(0, tokens.len() - wanted, wanted)?;
            }
            let fed = x.apply(&layer.feed_forward_norm)?.apply(&layer.feed_forward)?;
            x = add(x, fed)?;
        }
        let logits = scaled(
            head.forward_as(&x.apply(norm)?, DType::F32)?,
            config.architecture.multipliers.logits,
        )?;
        self.position = positions.end;
        Ok(logits)
    }

    fn check(&self, tokens: &[u32]) -> Result<()> {
        let (vocab_size, context) = (self.model.config.vocab_size, self.model.config.context);
        if tokens.is_empty() {
            bail!("the decoder got no tokens; expected one or more")
        }
        if let Some(id) = tokens.iter().find(|&&id| id as usize >= vocab_size) {
            bail!("token id {id} is outside the vocabulary; expected 0 to {}", vocab_size - 1)
        }
        if tokens.len() > context - self.position {
            bail!(
                "{} tokens are past the context; `max_position_embeddings` allows {context}",
                self.position + tokens.len()
            )
        }
        if self.histories.iter().any(|history| history.tokens() != self.position) {
            bail!("an earlier pass failed part of the way through; start a new sequence")
        }
        Ok(())
    }
}

impl fmt::Debug for Sequence<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sequence").field("position", &self.position).finish_non_exhaustive()
    }
}

fn scaled(x: Tensor, factor: f64) -> Result<Tensor> {
    if factor == 1. { Ok(x) } else { x * factor }
}
