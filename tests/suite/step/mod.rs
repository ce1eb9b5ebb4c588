//! The public step, on a model from outside the crate.

mod generate;
mod hybrid;
mod misuse;
mod program;
#[cfg(feature = "cuda")]
mod replay;
mod room;
