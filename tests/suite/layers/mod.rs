//! The layers, built from tensors, under every activation policy and kernel variant.

mod coverage;
mod extremes;
#[cfg(feature = "cuda")]
mod folding;
mod linear;
mod masked;
pub mod model;
mod moe;
#[cfg(feature = "cuda")]
mod offload;
mod properties;
mod range;
mod safety;
mod shared;
mod variants;
