//! Keeps the steps on one KV cache in order when it moves between threads. candle's default stream
//! belongs to the thread, and nothing else orders two threads' streams.

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::{CudaEvent, CudaStream};
use candle_core::{CudaDevice, Result};
use std::cell::RefCell;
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
        drain_before_thread_exit(&self.stream);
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

/// Driver 580 can hang when a thread ends while its own stream still runs a step.
fn drain_before_thread_exit(stream: &Arc<CudaStream>) {
    struct Drain(Arc<CudaStream>);
    impl Drop for Drain {
        fn drop(&mut self) {
            self.0.context().record_err(self.0.synchronize());
        }
    }
    thread_local! {
        static OF_EACH_DEVICE: RefCell<Vec<Drain>> = const { RefCell::new(Vec::new()) };
    }
    let device = stream.context().ordinal();
    // This fails only if the thread is ending already.
    let _ = OF_EACH_DEVICE.try_with(|drains| {
        let is_known = drains.borrow().iter().any(|drain| drain.0.context().ordinal() == device);
        drains
            .borrow_mut()
            .extend((!is_known).then(|| Drain(stream.context().per_thread_stream())));
    });
}
