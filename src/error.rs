//! Errors that name their subject.

use candle_core::Error;
use std::fmt::Display;

/// Puts the name of a file, tensor or layer in front of an error.
pub(crate) fn about(subject: impl Display, error: impl Display) -> Error {
    Error::Msg(format!("{subject}: {error}"))
}
