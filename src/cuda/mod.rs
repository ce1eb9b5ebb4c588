//! The CUDA backend: checked, contiguous tensors in, storage out. The kernels are in `cuda/`.

mod abi;
mod attention;
mod batch;
mod call;
mod chip;
mod convert;
mod ffi;
mod fold;
mod gate;
mod gemv;
mod graph;
mod heuristics;
mod linear;
mod mlp;
mod moe;
mod product;
mod quantize;
mod recurrent;
mod route;
mod sample;
mod schedule;
mod step;
mod step_order;
mod storage;
mod stream_k;
#[cfg(test)]
mod sweep;
mod tokens;
mod tuning;
mod weights;

pub(crate) use attention::{Attention, HeadCopy, rope_and_cache};
pub(crate) use batch::{Batch, BatchTables, upload};
pub(crate) use convert::{dequantize, swizzle};
pub(crate) use gate::{GatedNorm, sigmoid_gate};
pub(crate) use graph::{Graph, GraphMemory, Unrecorded};
pub(crate) use linear::{Linear, masked_matmul};
pub(crate) use mlp::{Mlp, Signals};
pub(crate) use moe::{Routes, SharedExpert};
pub(crate) use quantize::Quantizer;
pub(crate) use recurrent::{Conv, Scan, Spans};
pub(crate) use route::Router;
pub(crate) use sample::sample;
pub(crate) use step::{argmax, gather_rows, head_matmul, rms_norm};
pub(crate) use step_order::StepOrder;
pub(crate) use tuning::kernel_names;
