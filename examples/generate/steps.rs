//! One sequence in a KV cache, which is kept from one step and one prompt to the next.

use anyhow::Result;
use candle_fp8::models::Decoder;
use candle_fp8::{CacheError, Input, KvCache, Sampling, SequenceId};

pub struct Steps {
    cache: KvCache,
    sequence: SequenceId,
    context: usize,
}

impl Steps {
    pub fn new(model: &Decoder) -> Result<Self> {
        let mut cache = model.cache(1)?;
        Ok(Self { sequence: cache.add(), cache, context: model.config().context() })
    }

    /// Leaves in the cache only what `tokens` begins with, and returns its length. A draft may have
    /// been wrong, a template may rewrite earlier turns, and an answer's text may have other tokens
    /// than were drawn.
    pub fn rewind(&mut self, tokens: &[u32]) -> Result<usize> {
        let cached = self.cache.ids(self.sequence)?;
        let common = cached.iter().zip(tokens).take_while(|(old, new)| old == new).count();
        if common < cached.len()
            && let Err(error) = self.cache.truncate(self.sequence, common)
        {
            let Some(CacheError::NotHeld { nearest, .. }) = CacheError::of(&error) else {
                return Err(error.into());
            };
            self.cache.truncate(self.sequence, nearest)?;
        }
        Ok(self.cache.tokens(self.sequence)?)
    }

    /// Draws a token after each of the last `count` of `tokens`, which are the whole text.
    pub fn draw(&mut self, tokens: &[u32], count: usize, sampling: &Sampling) -> Result<Vec<u32>> {
        let cached = self.rewind(&tokens[..tokens.len() - count])?;
        let input = Input::new(self.sequence, &tokens[cached..]);
        let step = [input.with_results(count).with_sampling(sampling)];
        if !self.cache.fits(&step)? {
            // Growing by a share of the length keeps the copying linear in the tokens.
            self.cache.grow((tokens.len() + tokens.len() / 4 + 256).min(self.context))?;
        }
        Ok(self.cache.sample(&step)?.into_iter().map(|drawn| drawn.token).collect())
    }
}
