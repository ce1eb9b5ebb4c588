//! What a layer remembers of a sequence, and how much of it a cache has room for.

use crate::format::KvShape;
use candle_core::{DType, Shape};

/// What one layer of a [`Model`](super::Model) remembers of each sequence.
///
/// ```
/// use candle_core::DType;
/// use candle_fp8::{KvShape, State};
///
/// let states = vec![
///     State::paged(KvShape::new(8, 128, 128), DType::BF16).with_window(1024),
///     State::paged(KvShape::latent(512, 64), DType::BF16),
///     State::recurrent([((32, 128, 128), DType::F32)]),
///     State::none(),
/// ];
/// ```
#[derive(Clone, Debug)]
pub struct State {
    pub(super) kind: Kind,
    pub(super) window: Option<usize>,
}

#[derive(Clone, Debug)]
pub(super) enum Kind {
    None,
    Paged(KvShape, DType),
    Recurrent(Vec<(Shape, DType)>),
}

impl State {
    /// For a layer that remembers nothing, or that reads another layer's pages.
    pub fn none() -> Self {
        Self { kind: Kind::None, window: None }
    }

    /// Keys and values for every token, in pages.
    pub fn paged(shape: KvShape, dtype: DType) -> Self {
        Self { kind: Kind::Paged(shape, dtype), window: None }
    }

    /// Says that a token sees only the last `window` tokens of these pages, itself included. A full
    /// cache then takes back the pages that a sequence has passed.
    pub fn with_window(self, window: impl Into<Option<usize>>) -> Self {
        Self { window: window.into(), ..self }
    }

    /// Float tensors of fixed shapes that every token changes. They start as zeros.
    pub fn recurrent<S: Into<Shape>>(tensors: impl IntoIterator<Item = (S, DType)>) -> Self {
        let tensors = tensors.into_iter().map(|(shape, dtype)| (shape.into(), dtype));
        Self { kind: Kind::Recurrent(tensors.collect()), window: None }
    }
}

/// The room in a [`KvCache`](super::KvCache), for all of its sequences together. A number converts
/// to room for so many tokens.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    tokens: usize,
    window_tokens: Option<usize>,
    pub(super) recurrent_states: usize,
}

impl Capacity {
    /// Room for `tokens` tokens in each layer with pages, and for 8 recurrent states.
    pub fn new(tokens: usize) -> Self {
        Self { tokens, window_tokens: None, recurrent_states: 8 }
    }

    /// Gives the layers with a window room of their own. A sequence needs its window and two pages
    /// of 64 tokens there, and during a longer step up to twice that.
    pub fn with_window_tokens(self, tokens: usize) -> Self {
        Self { window_tokens: Some(tokens), ..self }
    }

    /// Sets the number of states in each recurrent layer. A sequence needs one, another during a
    /// step, and one for each snapshot.
    pub fn with_recurrent_states(self, recurrent_states: usize) -> Self {
        Self { recurrent_states, ..self }
    }

    pub(super) fn tokens_under(&self, window: usize) -> usize {
        self.window_tokens.filter(|_| window < usize::MAX).unwrap_or(self.tokens)
    }
}

impl From<usize> for Capacity {
    fn from(tokens: usize) -> Self {
        Self::new(tokens)
    }
}
