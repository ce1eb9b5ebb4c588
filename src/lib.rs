//! FP8, MXFP8, NVFP4 and MXFP4 linear and Mixture-of-Experts layers for candle.
//!
//! The layers load Hugging Face checkpoints through a `VarBuilder`, keep the weights
//! quantized, and run on CPU SIMD or, with the `cuda` feature, on NVIDIA tensor cores.
//!
//! | To | Use |
//! |---|---|
//! | Read a checkpoint's scheme | [`QuantConfig`] |
//! | Replace `candle_nn::Linear` | [`QuantLinear`], or [`Fp8Linear`] to insist on FP8 |
//! | Replace a MoE block | [`SparseMoe`] or [`Fp8SparseMoe`], with [`MoeConfig`] and [`Routing`] |
//! | Put a router of your own over the experts | [`Experts`] |
//! | Run an unedited model on a quantized checkpoint | [`Checkpoint`] |
//! | Put LoRA adapters on the layers | [`Adapter`], [`Adapters`] |
//! | Write a quantized checkpoint | [`CheckpointWriter`] |
//! | Run a whole model | [`models`] |
//! | Run a model of your own with batches, CUDA graphs and sampling | [`Model`], [`KvCache`], [`ops::Attention`], [`Sampling`] |
//! | Run a MoE model that is larger than the GPU | [`Offload`] |
//! | Load one rank's share | [`Shard`], [`MoeSplit`]; the `nccl` feature adds `all_reduce` |
//! | Quantize and multiply tensors | [`ops`], [`Format`], [`ScaledTensor`] |
#![warn(missing_docs, clippy::undocumented_unsafe_blocks)]

mod adapter;
mod checkpoint;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod error;
mod format;
pub mod models;
mod moe_config;
mod nn;
pub mod ops;
mod shard;
mod step;
mod tensor;
mod variant;
mod weight;

pub use adapter::{Adapter, Adapters};
pub use checkpoint::{
    Checkpoint, CheckpointWriter, Footprint, PackedExperts, QuantConfig, WriteEvent, WriteReport,
};
pub use format::{
    Format, KvShape, LatentSizes, MlpActivation, OffloadUsage, Recipe, Routing, Sampled, Sampling,
    ScaleLayout, ScaleRounding, Scoring,
};
#[cfg(feature = "nccl")]
pub use nn::all_reduce;
pub use nn::{
    DenseMoe, Embedding, Experts, Fp8Linear, Fp8SparseMoe, GatedMlp, LatentAttention, LinearLayer,
    MaskedMoe, MoeConfig, MoeSplit, QuantLinear, Router, SparseMoe, SparseMoeLayer, load_layers,
};
pub use ops::attention::SequenceId;
pub use ops::offload::Offload;
pub use shard::Shard;
pub use step::{CacheError, Capacity, Input, KvCache, Model, State, Step};
pub use tensor::{Operand, ScaledTensor};
pub use weight::{ActivationPolicy, MlpWeights, Weight};

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/adapters.md")]
#[doc = include_str!("../docs/attention.md")]
#[doc = include_str!("../docs/converting.md")]
#[doc = include_str!("../docs/models.md")]
#[doc = include_str!("../docs/offload.md")]
#[doc = include_str!("../docs/ops.md")]
#[doc = include_str!("../docs/recurrent.md")]
#[doc = include_str!("../docs/steps.md")]
struct Manual;
