//! The CPU kernels: slices in, slices out. Callers have checked every size.

mod layers;
mod matrices;
mod quantize;
mod route;
mod threads;

pub(crate) use layers::{Experts, Linear, masked_matmul};
pub(crate) use matrices::{Matrices, Scaled, Values, dequantize, narrow};
pub(crate) use quantize::Quantizer;
pub(crate) use route::{Routes, route};

/// The kernels that this machine can run, best first.
pub(crate) fn kernel_names() -> Vec<&'static str> {
    vec!["portable"]
}
