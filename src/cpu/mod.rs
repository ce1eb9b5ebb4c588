//! The CPU kernels: slices in, slices out. Callers have checked every size.
//!
//! Imports run one way: the layers (`linear`, `mlp`) use `matmul`, which uses `quantize` and
//! `matrices`. The ops between layers (`attention`, `gate`, `head_matmul`, `norm`, `recurrent`,
//! `rope`) use `rows` and `matrices`. All use `kernel`, `simd`, `threads` and `scratch`.
//! `docs/cpu.md` explains the design.

#[macro_use]
mod kernel;

mod activation;
mod attention;
mod batch;
#[cfg(feature = "cuda")]
mod crew;
mod float;
mod gate;
mod head_matmul;
mod linear;
mod matmul;
mod matrices;
mod mlp;
mod norm;
#[cfg(feature = "cuda")]
mod offloaded;
mod quantize;
mod recurrent;
mod rope;
mod route;
mod rows;
mod sample;
mod scratch;
mod simd;
mod threads;

pub(crate) use activation::activate;
pub(crate) use attention::{Attention, Cached, load_fp8_rows, store_fp8_rows};
pub(crate) use gate::{GatedNorm, sigmoid_gate};
pub(crate) use head_matmul::head_matmul;
pub(crate) use kernel::kernel_names;
pub(crate) use linear::Linear;
pub(crate) use matrices::{Matrices, Scaled, Values, dequantize, narrow};
pub(crate) use mlp::{Mlp, SharedExpert, masked_matmul};
pub(crate) use norm::Norm;
pub(crate) use quantize::{Quantizer, largest_magnitude_of};
pub(crate) use recurrent::{Conv, Scan, Span};
pub(crate) use rope::{FloatsMut, HeadCopy, Turns};
pub(crate) use route::{Routes, route};
pub(crate) use sample::sample;
pub(crate) use scratch::Scratch;
#[cfg(feature = "cuda")]
pub(crate) use {
    crew::{Crew, await_soon},
    matmul::GpuTiles,
    offloaded::{ExpertJob, run_experts},
};
