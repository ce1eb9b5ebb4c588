//! Turns tokens into text as they come.
//!
//! The `DecodeStream` of tokenizers does not serve: it cannot be flushed, and fails on a stray byte.

use anyhow::{Error, Result};
use tokenizers::Tokenizer;

pub struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    /// The tokens of the last piece, on which the text of the next may depend, and those since.
    tokens: Vec<u32>,
    /// How many of `tokens` belong to the last piece.
    released: usize,
}

impl<'a> TextStream<'a> {
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, tokens: Vec::new(), released: 0 }
    }

    /// Adds tokens without releasing their text.
    pub fn extend(&mut self, tokens: impl IntoIterator<Item = u32>) {
        self.tokens.extend(tokens);
    }

    /// Adds a token, and returns the new text unless its last character may be unfinished.
    pub fn push(&mut self, token: u32) -> Result<String> {
        self.tokens.push(token);
        let text = self.pending()?;
        let is_unfinished = text.ends_with(char::REPLACEMENT_CHARACTER);
        Ok(if is_unfinished { String::new() } else { self.release(text) })
    }

    /// All text that has not been returned yet.
    pub fn flush(&mut self) -> Result<String> {
        let text = self.pending()?;
        Ok(self.release(text))
    }

    fn pending(&self) -> Result<String> {
        let decode = |tokens| self.tokenizer.decode(tokens, false).map_err(Error::msg);
        let (old, new) = self.tokens.split_at(self.released);
        match decode(&self.tokens)?.strip_prefix(&decode(old)?) {
            Some(text) => Ok(text.into()),
            // One bad byte spoils a whole run of byte tokens, also those that were released.
            None => decode(new),
        }
    }

    fn release(&mut self, text: String) -> String {
        if !text.is_empty() {
            self.tokens.drain(..self.released);
            self.released = self.tokens.len();
        }
        text
    }
}
