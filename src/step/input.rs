//! What a step adds to one sequence.

use crate::Sampling;
use crate::ops::attention::SequenceId;
use candle_core::{Result, Tensor, bail};

/// The id of a position that was given as an embedding, or by [`KvCache::extend`](super::KvCache::extend).
pub(super) const NO_ID: u32 = u32::MAX;

/// The new tokens of one sequence in a step, and the results that are wanted of them.
#[derive(Clone, Copy, Debug)]
pub struct Input<'a> {
    pub(super) sequence: SequenceId,
    pub(super) tokens: Tokens<'a>,
    pub(super) results: usize,
    pub(super) sampling: Option<&'a Sampling>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Tokens<'a> {
    Ids(&'a [u32]),
    Embeddings(&'a Tensor),
}

impl<'a> Input<'a> {
    /// Appends token ids, and asks for one result: that after the last of them.
    pub fn new(sequence: SequenceId, ids: &'a [u32]) -> Self {
        Self { sequence, tokens: Tokens::Ids(ids), results: 1, sampling: None }
    }

    /// Appends `embeddings [tokens, hidden]`, which stand for what
    /// [`Model::embed`](super::Model::embed) gives.
    pub fn embedded(sequence: SequenceId, embeddings: &'a Tensor) -> Self {
        Self { tokens: Tokens::Embeddings(embeddings), ..Self::new(sequence, &[]) }
    }

    /// Asks for a result after each of the last `count` new tokens: all of them to check a draft or
    /// to score a text, or none for the first part of a long prompt.
    pub fn with_results(self, count: usize) -> Self {
        Self { results: count, ..self }
    }

    /// Sets how [`KvCache::sample`](super::KvCache::sample) draws this sequence's tokens. By default
    /// it takes the likeliest.
    pub fn with_sampling(self, sampling: &'a Sampling) -> Self {
        Self { sampling: Some(sampling), ..self }
    }

    pub(super) fn len(&self) -> usize {
        match self.tokens {
            Tokens::Ids(ids) => ids.len(),
            Tokens::Embeddings(embeddings) => embeddings.dims().first().copied().unwrap_or(0),
        }
    }

    /// The new tokens follow `past` others.
    pub(super) fn check(&self, past: usize, vocab_size: usize, context: usize) -> Result<()> {
        let (sequence, count) = (self.sequence, self.len());
        match self.tokens {
            Tokens::Ids(ids) => {
                if let Some(id) = ids.iter().find(|&&id| id as usize >= vocab_size) {
                    let last = vocab_size.saturating_sub(1);
                    bail!("token id {id} is outside the vocabulary; expected 0 to {last}")
                }
            }
            Tokens::Embeddings(embeddings) if embeddings.rank() != 2 => bail!(
                "the embeddings of {sequence:?} have shape {:?}; expected [tokens, hidden]",
                embeddings.dims()
            ),
            Tokens::Embeddings(_) => {}
        }
        self.sampling.map_or(Ok(()), Sampling::check)?;
        if count == 0 {
            bail!("{sequence:?} got no tokens; expected one or more")
        }
        if self.results > count {
            bail!(
                "{sequence:?} asks for {} results; expected at most its {count} new tokens",
                self.results
            )
        }
        if past + count > context {
            bail!(
                "{} tokens are past the model's context; `max_position_embeddings`, with any \
                 RoPE scaling, allows {context}",
                past + count
            )
        }
        Ok(())
    }
}
