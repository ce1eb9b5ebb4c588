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
pub(super) struct Detour<'a> {
    stream: &'a CudaStream,
    skipped: abi::Detour,
}

impl<'a> Detour<'a> {
    /// Memory that follows no free is not shared within the graph, so only small calls take it.
    pub const MOST_BYTES: usize = 8 << 20;

    pub fn none(stream: &'a CudaStream) -> Self {
        Self { stream, skipped: abi::Detour::default() }
    }

    /// Until `rejoin`, only allocations may be queued.
    pub fn leave(stream: &'a CudaStream) -> Result<Self> {
        let mut detour = Self::none(stream);
        // SAFETY: the stream is live.
        let status =
            unsafe { ffi::fp8_leave_capture_path(stream.cu_stream(), &mut detour.skipped) };
        ffi::check("reading the capture", status).map(|()| detour)
    }

    /// What is queued next follows the previous kernel again.
    pub fn rejoin(&mut self) -> Result<()> {
        depend_on(self.stream, &mut self.skipped.kernel)
    }

    /// What is queued next follows all that it would have without the detour.
    pub fn end(&mut self) -> Result<()> {
        self.rejoin()?;
        depend_on(self.stream, &mut self.skipped.last_free)
    }
}

impl Drop for Detour<'_> {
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
    ffi::check("editing the capture", unsafe { ffi::fp8_depend_on(stream.cu_stream(), node) })
}
