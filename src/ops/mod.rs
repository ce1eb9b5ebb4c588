//! Quantizing, products, routing, norms, attention and scans as candle custom ops, on the CPU and on CUDA.
//!
//! Inputs are F32, F16 or BF16, with any leading axes and any strides. No op has a gradient:
//! asking for one is an error.

// Each op is a function that checks its arguments and answers for zero tokens, and a struct whose
// fields are checked, contiguous and on one device. A `*_fwd` method only calls a backend.

mod activate;
pub(crate) mod attention;
pub(crate) mod check;
mod convert;
mod dequantize;
mod gate;
mod graph;
mod head_matmul;
mod host;
mod low_rank;
mod masked_matmul;
mod mlp;
mod moe;
mod norm;
pub(crate) mod offload;
mod overlap;
mod projection;
mod quantize;
mod recurrent;
mod revision;
mod route;
mod sample;
mod stream_order;
mod swizzle;
mod tokens;
mod zeros;

pub use crate::format::{BatchEntry, ScanHeads};
pub(crate) use activate::activate;
pub use attention::{Attention, Batch, KvPages, Qkv, Rope, rope_and_cache};
pub(crate) use attention::{
    Claim, Entries, Lease, Ledger, MOST_ABSORBED_PROMPT_TOKENS, Owner, TableLayout, plan_expansion,
};
pub use convert::{from_fnuz, requantize_to_max_scale, to_fnuz};
pub use dequantize::dequantize;
pub use gate::GatedNorm;
pub use graph::Graph;
pub(crate) use graph::{GraphMemory, Recording, has_graphs};
pub use head_matmul::head_matmul;
pub(crate) use host::with_bytes;
pub(crate) use low_rank::{LowRank, Update, await_all_streams};
pub use masked_matmul::masked_grouped_matmul;
pub(crate) use mlp::Mlp;
pub(crate) use moe::{Routes, SharedExpert, SharedGate, partial_sum_dtype};
pub use norm::RmsNorm;
pub(crate) use offload::{HostTable, Offloading};
pub use overlap::Overlap;
pub(crate) use projection::Projection;
pub use projection::scaled_matmul;
pub(crate) use quantize::{largest_magnitude, quantize_for_magnitude};
pub use quantize::{masked_quantize, masked_silu_mul_quantize, quantize, quantize_with_scale};
pub use recurrent::{Recurrent, Scan, ScanInput, ShortConv};
pub(crate) use recurrent::{Spans, StatePool, Written};
pub(crate) use revision::{Revision, awaiting_cpu_experts};
pub use route::route;
pub use sample::sample;
pub(crate) use sample::{read_sampled, sample_rows, write_draws};
pub(crate) use stream_order::StreamOrder;
pub use swizzle::{swizzle_scales, unswizzle_scales};
#[cfg(feature = "cuda")]
pub(crate) use tokens::Drawn;
pub(crate) use tokens::{NAN_ROW, argmax, gather_rows, overwrite};
pub(crate) use zeros::zeros;

pub use crate::variant::with_kernel;

use candle_core::op::BackpropOp;
use candle_core::{Device, Error, Result, Shape, Storage, Tensor};
use std::sync::{Arc, OnceLock};

/// Names for [`with_kernel`] that between them reach every kernel that `device` can run.
///
/// The first is what runs by default. The names may change from one release to the next.
pub fn kernel_variants(device: &Device) -> Result<Vec<&'static str>> {
    check::supported(device)?;
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => crate::cuda::kernel_names(device),
        _ => Ok(crate::cpu::kernel_names()),
    }
}

/// A further result of a custom op, which can return only one. The op and its caller share it.
#[derive(Clone, Default)]
struct SideOutput(Arc<OnceLock<Tensor>>);

impl SideOutput {
    fn set(&self, storage: Storage, shape: impl Into<Shape>) {
        self.set_tensor(Tensor::from_storage(storage, shape, BackpropOp::none(), false));
    }

    fn set_tensor(&self, tensor: Tensor) {
        self.0.get_or_init(|| tensor);
    }

    fn get(&self) -> Result<Tensor> {
        self.0.get().cloned().ok_or_else(|| Error::msg("an op left out one of its results"))
    }
}

/// The result of an op that is no `CustomOp`, since none of its inputs has a gradient.
#[cfg(feature = "cuda")]
fn from_cuda(storage: candle_core::CudaStorage, shape: impl Into<Shape>) -> Tensor {
    Tensor::from_storage(Storage::Cuda(storage), shape, BackpropOp::none(), false)
}

/// `dims` with another size on the last axis.
fn with_last(dims: &[usize], last: usize) -> Vec<usize> {
    dims.iter().take(dims.len().saturating_sub(1)).copied().chain([last]).collect()
}
