//! One sequence in a KV cache, which is kept from one step and one prompt to the next.

use anyhow::Result;
use candle_fp8::models::Decoder;
use candle_fp8::{CacheError, Capacity, Input, KvCache, Sampling, SequenceId};
use std::ops::ControlFlow;

/// A sequence's own, one after each token of a step with a draft, and two for the kept start.
const RECURRENT_STATES: usize = 11;

pub struct Steps {
    cache: KvCache,
    sequence: SequenceId,
    /// A fork of the sequence's start. Unlike a snapshot, it can be freed when the next one is made.
    kept: Option<SequenceId>,
    context: usize,
}

impl Steps {
    pub fn new(model: &Decoder) -> Result<Self> {
        let mut cache = model.cache_with(capacity(1))?;
        Ok(Self { sequence: cache.add(), kept: None, cache, context: model.config().context() })
    }

    /// Leaves in the cache only what `tokens` begins with, and returns its length. A draft may have
    /// been wrong, a template may rewrite earlier turns, and an answer's text may have other tokens
    /// than were drawn.
    pub fn rewind(&mut self, tokens: &[u32]) -> Result<usize> {
        let common = common_start(self.cache.ids(self.sequence)?, tokens);
        let kept = self.kept.map_or(Ok(0), |kept| self.cache.tokens(kept))?;
        if let Some(stale) = self.kept.take_if(|_| common < kept) {
            self.cache.free(stale)?;
        }
        if let Err(error) = self.cache.truncate(self.sequence, common) {
            let Some(CacheError::NotHeld { nearest, .. }) = CacheError::of(&error) else {
                return Err(error.into());
            };
            match self.kept.filter(|_| nearest < kept) {
                Some(start) => {
                    self.cache.free(self.sequence)?;
                    self.sequence = self.cache.fork(start)?;
                }
                None => self.cache.truncate(self.sequence, nearest)?,
            }
        }
        Ok(self.cache.tokens(self.sequence)?)
    }

    /// Runs `tokens`, the start of a text, and makes sure that [`Self::rewind`] can return to their
    /// end. Recurrent layers and windows would otherwise forget it during a long answer.
    pub fn keep(&mut self, tokens: &[u32]) -> Result<()> {
        let cached = self.rewind(tokens)?;
        if cached < tokens.len() {
            let input = Input::new(self.sequence, &tokens[cached..]);
            self.make_room(input, tokens.len())?;
            self.cache.hidden_states(&[input])?;
        }
        let older = self.kept.replace(self.cache.fork(self.sequence)?);
        Ok(older.map_or(Ok(()), |older| self.cache.free(older))?)
    }

    /// Draws a token after each of the last `count` of `tokens`, which are the whole text.
    pub fn draw(&mut self, tokens: &[u32], count: usize, sampling: &Sampling) -> Result<Vec<u32>> {
        let cached = self.rewind(&tokens[..tokens.len() - count])?;
        let input = Input::new(self.sequence, &tokens[cached..]);
        let input = input.with_results(count).with_sampling(sampling);
        self.make_room(input, tokens.len())?;
        Ok(self.cache.sample(&[input])?.into_iter().map(|drawn| drawn.token).collect())
    }

    /// Draws token after token from the end of `tokens`, until `take` breaks off or the cache must grow.
    pub fn draw_on(
        &mut self,
        tokens: &[u32],
        sampling: &Sampling,
        mut take: impl FnMut(u32) -> ControlFlow<()>,
    ) -> Result<()> {
        let cached = self.rewind(&tokens[..tokens.len() - 1])?;
        let input = Input::new(self.sequence, &tokens[cached..]).with_sampling(sampling);
        self.make_room(input, tokens.len())?;
        let mut has_drawn = false;
        let outcome = self.cache.generate(&[input], |drawn| {
            has_drawn = true;
            take(drawn[0].token)
        });
        match outcome.as_ref().map_err(CacheError::of) {
            Err(Some(CacheError::Full { .. })) if has_drawn => Ok(()),
            _ => Ok(outcome?),
        }
    }

    /// For a step that brings the sequence to `length` tokens.
    fn make_room(&mut self, input: Input, length: usize) -> Result<()> {
        if !self.cache.fits(&[input])? {
            // Growing by a share of the length keeps the copying linear in the tokens. The kept
            // start may have a page of its own.
            self.cache.grow(capacity((length + length / 4 + 192).min(self.context) + 64))?;
        }
        Ok(())
    }
}

fn capacity(tokens: usize) -> Capacity {
    Capacity::new(tokens).with_recurrent_states(RECURRENT_STATES)
}

pub fn common_start(one: &[u32], other: &[u32]) -> usize {
    one.iter().zip(other).take_while(|(one, other)| one == other).count()
}
