//! FP8, MXFP8, NVFP4 and MXFP4 linear and Mixture-of-Experts layers for candle.
#![warn(missing_docs, clippy::undocumented_unsafe_blocks)]

mod format;
pub mod ops;
mod tensor;
mod variant;

pub use format::{Format, Recipe, Routing, ScaleLayout, ScaleRounding, Scoring};
pub use tensor::{Operand, ScaledTensor};
