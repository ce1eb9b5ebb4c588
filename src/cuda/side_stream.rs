//! A stream for copies that run beside the work of a device's own.

use super::abi::Pointer;
use candle_core::Result;
use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::{CudaContext, CudaStream, result};
use std::ops::Deref;
use std::sync::Arc;

#[derive(Debug)]
pub(super) struct SideStream(Arc<CudaStream>);

impl SideStream {
    pub fn new(context: &Arc<CudaContext>) -> Result<Self> {
        context.bind_to_thread().w()?;
        // After `new_stream`, cudarc would record events for every tensor, and allow no graphs.
        let stream = result::stream::create(result::stream::StreamKind::NonBlocking).w()?;
        // SAFETY: the stream is this context's, and lives until `self` is dropped.
        Ok(Self(unsafe { context.wrap_borrowed_stream(stream) }))
    }
}

impl Deref for SideStream {
    type Target = CudaStream;

    fn deref(&self) -> &CudaStream {
        &self.0
    }
}

impl Drop for SideStream {
    fn drop(&mut self) {
        // SAFETY: nothing else has the stream.
        self.context().record_err(unsafe { result::stream::destroy(self.cu_stream()) });
    }
}

/// Copies from the GPU, and waits for that.
///
/// # Safety
///
/// `from` has as many bytes as `to`, and they are values of `T`.
pub(super) unsafe fn download<T>(stream: &CudaStream, from: Pointer, to: &mut [T]) -> Result<()> {
    // SAFETY: the caller vouches for `from`, and `to` is borrowed until the copy is done.
    unsafe { result::memcpy_dtoh_async(to, from, stream.cu_stream()) }.w()?;
    stream.synchronize().w()
}
