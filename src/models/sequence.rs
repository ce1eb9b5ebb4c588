//! One sequence with a KV cache of its own, which grows with it.

use super::decoder::Decoder;
use crate::{CacheError, Input, KvCache, SequenceId};
use candle_core::{Result, Tensor, bail};
use std::fmt;

type Sum<'a> = Box<dyn Fn(&Tensor) -> Result<Tensor> + 'a>;

/// The tokens that a [`Decoder`] has seen so far, as its KV cache.
///
/// For several sequences in one step, see [`Decoder::step`].
pub struct Sequence<'a> {
    model: &'a Decoder,
    sum: Option<Sum<'a>>,
    /// Made by the first pass, which tells how large it should be.
    cache: Option<(KvCache, SequenceId)>,
}

impl Decoder {
    /// An empty sequence. One rank of several needs [`Self::sequence_with_sum`].
    pub fn sequence(&self) -> Result<Sequence<'_>> {
        if let world @ 2.. = self.config().shard().world() {
            bail!("this decoder is one rank of {world}; use `sequence_with_sum`")
        }
        Ok(Sequence { model: self, sum: None, cache: None })
    }

    /// An empty sequence on one rank. All ranks must be given the same tokens. Twice in each layer
    /// they call `sum` with their partial results, and it must return the total to each.
    pub fn sequence_with_sum<'a>(
        &'a self,
        sum: impl Fn(&Tensor) -> Result<Tensor> + 'a,
    ) -> Sequence<'a> {
        Sequence { model: self, sum: Some(Box::new(sum)), cache: None }
    }
}

impl Sequence<'_> {
    /// The number of tokens so far.
    pub fn position(&self) -> usize {
        self.cache.as_ref().and_then(|(cache, id)| cache.tokens(*id).ok()).unwrap_or(0)
    }

    /// Appends `tokens`, and gives the logits after each of them: F32 `[tokens, vocabulary]`.
    pub fn forward(&mut self, tokens: &[u32]) -> Result<Tensor> {
        self.run(tokens, tokens.len())
    }

    /// Appends `tokens`, and computes only the logits after the last: F32 `[vocabulary]`.
    pub fn forward_last(&mut self, tokens: &[u32]) -> Result<Tensor> {
        self.run(tokens, 1)?.squeeze(0)
    }

    /// Cuts the sequence back to its first `tokens` tokens. Recurrent layers cannot go back, so
    /// the tokens since their last state that is still held are run again.
    pub fn truncate(&mut self, tokens: usize) -> Result<()> {
        if tokens > self.position() {
            bail!(
                "cannot cut the sequence to {tokens} tokens; expected at most its {}",
                self.position()
            )
        }
        let Some((cache, id)) = &mut self.cache else { return Ok(()) };
        let Err(error) = cache.truncate(*id, tokens) else { return Ok(()) };
        let Some(CacheError::NotHeld { nearest, .. }) = CacheError::of(&error) else {
            return Err(error);
        };
        let again = cache.ids(*id)?[nearest..tokens].to_vec();
        cache.truncate(*id, nearest)?;
        self.run(&again, 1).map(drop)
    }

    fn run(&mut self, tokens: &[u32], results: usize) -> Result<Tensor> {
        let (needed, context) = (self.position() + tokens.len(), self.model.config().context);
        // The step refuses tokens past the context, so they need no room.
        let needed = if needed > context { 0 } else { needed };
        // Growing by a share of the length keeps the copying linear in the tokens.
        let room = (needed + needed / 4 + 256).min(context);
        let (cache, id) = match &mut self.cache {
            Some(cache) => cache,
            empty => {
                let mut cache = self.model.cache_with(room.into())?;
                let id = cache.add();
                empty.insert((cache, id))
            }
        };
        if needed > cache.capacity() {
            cache.grow(room)?;
        }
        let input = [Input::new(*id, tokens).with_results(results)];
        match &self.sum {
            Some(sum) => cache.logits_with_sum(&input, sum),
            None => cache.logits(&input),
        }
    }
}

impl fmt::Debug for Sequence<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sequence").field("position", &self.position()).finish_non_exhaustive()
    }
}
