//! Keeps the steps on one KV cache in order when it moves between threads. candle's default stream
//! belongs to the thread, and nothing else orders two threads' streams.

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::{CudaEvent, CudaStream};
use candle_core::{CudaDevice, Result};
use std::sync::Arc;

#[derive(Debug)]
pub(crate) struct StepOrder {
    stream: Arc<CudaStream>,
    last_step: CudaEvent,
}

impl StepOrder {
    pub fn new(device: &CudaDevice) -> Result<Self> {
        let stream = device.cuda_stream();
        Ok(Self { last_step: stream.record_event(None).w()?, stream })
    }

    pub fn record(&self) -> Result<()> {
        self.last_step.record(&self.stream).w()
    }

    pub fn wait(&self) -> Result<()> {
        self.stream.wait(&self.last_step).w()
    }
}

impl Drop for StepOrder {
    /// The cache's memory is freed next, in the order of this thread's stream.
    fn drop(&mut self) {
        self.stream.context().record_err(self.stream.wait(&self.last_step));
    }
}
