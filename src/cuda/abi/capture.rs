//! Edits to the dependencies of a stream capture: see `src/cuda/side_allocation.rs`.

use super::Status;
use candle_core::cuda::cudarc::driver::sys::{CUgraphNode, CUstream};

/// The last nodes of a capture, which a layer's allocations do not wait for.
#[repr(C)]
#[derive(Debug, Default)]
pub struct CaptureTail {
    pub kernel: CUgraphNode,
    pub last_free: CUgraphNode,
}

unsafe extern "C" {
    pub fn fp8_clear_capture_dependencies(stream: CUstream, tail: &mut CaptureTail) -> Status;
    pub fn fp8_add_capture_dependency(stream: CUstream, node: CUgraphNode) -> Status;
}
