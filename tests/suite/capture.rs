//! Captures calls in a CUDA graph by hand, as a program with graphs of its own does.

use anyhow::{Context, Result};
use candle_core::Device;
use candle_core::cuda::cudarc::driver::{CudaGraph, sys};

/// A device whose work can be captured: it has a stream of its own and records no events.
pub fn capturable_device() -> Result<Device> {
    let device = Device::new_cuda_with_stream(0)?;
    // SAFETY: the device is new, and all of its tensors will be used on its one stream.
    unsafe { device.as_cuda_device()?.disable_event_tracking() };
    Ok(device)
}

/// Records the work of `body` without running it. `body` must drop every tensor that it makes, so
/// that the graph frees what it allocates.
pub fn capture(
    device: &Device,
    body: impl FnOnce() -> candle_core::Result<()>,
) -> Result<CudaGraph> {
    let stream = device.as_cuda_device()?.cuda_stream();
    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    let recorded = body();
    // The capture ends even after an error, or the stream would be of no further use.
    let graph = stream.end_capture(sys::CUgraphInstantiate_flags(0));
    recorded?;
    graph?.context("the capture is empty")
}
