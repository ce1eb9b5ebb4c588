//! The refusals that a serving loop acts on.

use crate::format::PAGE_TOKENS;
use crate::ops::attention::SequenceId;
use candle_core::Error;
use std::{fmt, io};

/// Why a [`KvCache`](super::KvCache) refused a step or a cut. No sequence has changed.
///
/// ```
/// use candle_core::{DType, Device};
/// use candle_fp8::{CacheError, KvCache, KvShape};
///
/// let mut cache = KvCache::new(KvShape::new(1, 8, 8), 1, 64, DType::F32, &Device::Cpu)?;
/// let sequence = cache.add();
/// let error = cache.extend(&[(sequence, 65)]).unwrap_err();
/// assert!(matches!(CacheError::of(&error), Some(CacheError::Full { needed: 2, .. })));
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CacheError {
    /// One of the cache's pools has too little room.
    #[non_exhaustive]
    Full {
        /// The pool holds recurrent states, and not pages of 64 tokens.
        is_recurrent: bool,
        /// The pages or states that the step needs.
        needed: usize,
        /// Those that are free, or that a sequence can give up.
        available: usize,
        /// All of the pool's.
        capacity: usize,
    },
    /// A layer no longer has what it would need to continue from a cut.
    #[non_exhaustive]
    NotHeld {
        /// The sequence that was to be cut.
        sequence: SequenceId,
        /// The length that was asked for.
        tokens: usize,
        /// The longest shorter length that a cut can have. The tokens after it must be stepped again.
        nearest: usize,
    },
}

impl CacheError {
    /// The refusal inside `error`, if it is one.
    pub fn of(error: &Error) -> Option<Self> {
        match error {
            Error::Io(error) => error.get_ref()?.downcast_ref().copied(),
            Error::WithBacktrace { inner, .. } | Error::Context { inner, .. } => Self::of(inner),
            _ => None,
        }
    }
}

impl fmt::Display for CacheError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Full { is_recurrent, needed, available, capacity } => {
                let pages = format!("pages of {PAGE_TOKENS} tokens");
                write!(
                    f,
                    "the KV cache is full: the step needs {needed} more {}, and {available} of its \
                     {capacity} are free",
                    if is_recurrent { "recurrent states" } else { &pages }
                )
            }
            Self::NotHeld { sequence, tokens, nearest } => write!(
                f,
                "cannot cut {sequence:?} to {tokens} tokens, since a layer with a window or a \
                 recurrent state no longer holds that point; cut it to {nearest}, and step the \
                 tokens after that again"
            ),
        }
    }
}

impl std::error::Error for CacheError {}

impl From<CacheError> for Error {
    /// Of candle's variants, only this one keeps both the type and the message.
    fn from(error: CacheError) -> Self {
        Self::Io(io::Error::other(error))
    }
}
