//! The CUDA backend: checked, contiguous tensors in, storage out. The kernels are in `cuda/`.

mod abi;
mod call;
mod chip;
mod convert;
mod ffi;
mod heuristics;
mod linear;
mod mlp;
mod moe;
mod product;
mod quantize;
mod route;
mod schedule;
mod side_allocation;
mod storage;
mod tokens;
mod tuning;
mod weights;

pub(crate) use convert::{dequantize, swizzle};
pub(crate) use linear::{Linear, masked_matmul};
pub(crate) use mlp::{Mlp, Signals};
pub(crate) use moe::{Routes, SharedExpert};
pub(crate) use quantize::Quantizer;
pub(crate) use route::Router;
pub(crate) use tuning::kernel_names;
