//! Keeps a layer's allocations out of the way of dependent launch in a CUDA graph.
//!
//! A capture turns allocations and frees into nodes between one layer's last kernel and the next
//! layer's first, and only a direct edge lets the two overlap. So the nodes go beside the kernels:
//!
//! ```text
//!   kernel A ------------> kernel B ---> whatever follows B
//!      |    allocations of B --^               ^
//!      +--> frees after A ---------------------+
//! ```
//!
//! An edge from older frees to the allocations would let them reuse memory, and undo the overlap.

use super::abi;
use super::ffi;
use candle_core::Result;
use candle_core::cuda::cudarc::driver::CudaStream;
use candle_core::cuda::cudarc::driver::sys::CUgraphNode;

/// Outside a capture this does nothing.
pub(super) struct SideAllocation<'a> {
    stream: &'a CudaStream,
    skipped: abi::CaptureTail,
}

impl<'a> SideAllocation<'a> {
    /// Memory that follows no free is not shared within the graph, so only small calls take it.
    pub const MOST_BYTES: usize = 8 << 20;

    pub fn none(stream: &'a CudaStream) -> Self {
        Self { stream, skipped: abi::CaptureTail::default() }
    }

    /// Until `rejoin`, only allocations may be queued.
    pub fn leave(stream: &'a CudaStream) -> Result<Self> {
        let mut side = Self::none(stream);
        // SAFETY: the stream is live.
        let status =
            unsafe { abi::fp8_clear_capture_dependencies(stream.cu_stream(), &mut side.skipped) };
        ffi::check("reading the capture", status).map(|()| side)
    }

    /// What is queued next follows the previous kernel again.
    pub fn rejoin(&mut self) -> Result<()> {
        depend_on(self.stream, &mut self.skipped.kernel)
    }

    /// What is queued next follows all that it would have if the allocations had stayed in line.
    pub fn end(&mut self) -> Result<()> {
        self.rejoin()?;
        depend_on(self.stream, &mut self.skipped.last_free)
    }
}

impl Drop for SideAllocation<'_> {
    fn drop(&mut self) {
        // Anything is left to do only after an error, and that one is reported.
        let _ = self.end();
    }
}

fn depend_on(stream: &CudaStream, node: &mut CUgraphNode) -> Result<()> {
    let node = std::mem::take(node);
    if node.is_null() {
        return Ok(());
    }
    // SAFETY: the node is one of the graph that this stream is capturing.
    ffi::check("editing the capture", unsafe {
        abi::fp8_add_capture_dependency(stream.cu_stream(), node)
    })
}
