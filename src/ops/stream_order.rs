//! Keeps the work on a KV cache in order when the cache moves between threads.

use candle_core::{Device, Result};

#[derive(Debug)]
pub(crate) struct StreamOrder(#[cfg(feature = "cuda")] Option<crate::cuda::StepOrder>);

impl StreamOrder {
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub(crate) fn new(device: &Device) -> Result<Self> {
        Ok(Self(
            #[cfg(feature = "cuda")]
            device.as_cuda_device().ok().map(crate::cuda::StepOrder::new).transpose()?,
        ))
    }

    /// What `work` queues follows what the last call's did, on whichever thread.
    pub(crate) fn after_the_last<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        #[cfg(feature = "cuda")]
        if let Some(order) = &self.0 {
            order.wait()?;
            let outcome = work();
            return order.record().and(outcome);
        }
        work()
    }
}
