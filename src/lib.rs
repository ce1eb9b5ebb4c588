//! FP8, MXFP8, NVFP4 and MXFP4 linear and Mixture-of-Experts layers for candle.
#![warn(missing_docs, clippy::undocumented_unsafe_blocks)]

mod checkpoint;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod format;
pub mod models;
mod nn;
pub mod ops;
mod tensor;
mod variant;

pub use checkpoint::{
    ActivationPolicy, Checkpoint, MlpWeights, PackedExperts, QuantConfig, Shard, Weight,
};
pub use format::{Format, Recipe, Routing, ScaleLayout, ScaleRounding, Scoring};
#[cfg(feature = "nccl")]
pub use nn::all_reduce;
pub use nn::{
    DenseMoe, Fp8Linear, Fp8SparseMoe, GatedMlp, LinearLayer, MaskedMoe, MoeConfig, MoeSplit,
    QuantLinear, Router, SparseMoe, SparseMoeLayer,
};
pub use tensor::{Operand, ScaledTensor};
