//! The CPU kernels: slices in, slices out. Callers have checked every size.
//!
//! `docs/cpu.md` explains the design.

#[macro_use]
mod kernel;

mod attention;
mod decode;
mod experts;
mod float;
mod gate;
mod input;
mod linear;
mod matrices;
mod method;
mod product;
mod quantize;
mod route;
mod scratch;
mod simd;
mod stream;
mod threads;
mod tile;
mod token;
mod weights;

pub(crate) use attention::{Attention, Cached};
pub(crate) use experts::{Experts, masked_matmul};
pub(crate) use kernel::kernel_names;
pub(crate) use linear::Linear;
pub(crate) use matrices::{Matrices, Scaled, Values, dequantize, narrow};
pub(crate) use quantize::Quantizer;
pub(crate) use route::{Routes, route};
