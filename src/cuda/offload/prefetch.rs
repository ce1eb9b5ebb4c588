//! Copies a layer's experts on a stream of their own, while the layer before it runs on a long input.

use super::cache::Cache;
use crate::cuda::abi::Standing;
use crate::cuda::side_stream::SideStream;
use candle_core::Result;
use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::{CudaEvent, CudaStream};

#[derive(Debug)]
pub(super) struct Prefetcher {
    stream: SideStream,
    done: CudaEvent,
    pending: Option<Prefetched>,
}

/// The experts that are on their way. They hold for the very next call only.
#[derive(Debug)]
pub(super) struct Prefetched {
    pub layer: usize,
    pub buffer: usize,
    /// Of all layers. Those of later ones stay true while each call is that of a prefetched layer.
    pub standings: Vec<Standing>,
}

impl Prefetcher {
    pub fn new(beside: &CudaStream) -> Result<Self> {
        let (stream, done) = (SideStream::new(beside.context())?, beside.record_event(None).w()?);
        Ok(Self { stream, done, pending: None })
    }

    /// Makes `stream` wait for any copies, and tells what they bring.
    pub fn join(&mut self, stream: &CudaStream) -> Result<Option<Prefetched>> {
        if self.pending.is_some() {
            stream.wait(&self.done).w()?;
        }
        Ok(self.pending.take())
    }

    /// # Safety
    ///
    /// Nothing uses the buffer or frees `cache` from `is_free` until the next [`Self::join`].
    pub unsafe fn start(
        &mut self,
        cache: &Cache,
        is_free: &CudaEvent,
        what: Prefetched,
    ) -> Result<()> {
        self.stream.wait(is_free).w()?;
        // SAFETY: the caller vouches for it.
        let queued = unsafe {
            cache.layers[what.layer].prefetch(&self.stream, &what.standings, what.buffer)
        };
        if let Err(error) = queued.and_then(|()| self.done.record(&self.stream).w()) {
            // No later call will wait for the copies that did start.
            return self.stream.synchronize().w().and(Err(error));
        }
        self.pending = Some(what);
        Ok(())
    }
}
