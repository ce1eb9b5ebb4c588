//! What a masked MoE offers to communication that runs beside it.

use super::check;
use candle_core::{DType, Device, Result, Tensor, bail};
#[cfg(feature = "cuda")]
use {candle_core::cuda::cudarc::driver::CudaEvent, std::sync::Arc};

/// Lets communication overlap the second product of a masked MoE.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Overlap {
    /// The most SMs that the second product uses. The CPU ignores it.
    pub sm_limit: Option<usize>,
    /// Contiguous U32 `[E]`. Entry `e` goes up by one, in place, once all of expert `e`'s output
    /// is written, also if it has no rows. FlashInfer's and SGLang's signals count tiles; a reader
    /// of this one waits for 1 a call.
    ///
    /// With cudarc's event tracking on, `device_ptr` makes the stream that it is given wait for the
    /// whole output. So take the output's address with the layer's own stream, or turn tracking off.
    pub completed: Option<Tensor>,
    /// Recorded on the device's stream just before the second product.
    #[cfg(feature = "cuda")]
    pub start_event: Option<Arc<CudaEvent>>,
}

impl Overlap {
    pub(super) fn check(&self, experts: usize, device: &Device) -> Result<()> {
        if self.sm_limit == Some(0) {
            bail!("the limit on SMs is 0; expected 1 or more")
        }
        let Some(completed) = &self.completed else { return Ok(()) };
        check::on_device("the completion counter", completed, device)?;
        let (dtype, dims) = (completed.dtype(), completed.dims());
        if dtype != DType::U32 || dims != [experts] || !completed.is_contiguous() {
            bail!(
                "the completion counter is {dtype:?} {dims:?}; expected contiguous U32 [{experts}]"
            )
        }
        Ok(())
    }

    /// Signals all experts at once, where no kernel does so one by one.
    pub(super) fn complete_all(&self) -> Result<()> {
        self.completed.iter().try_for_each(|counter| counter.slice_set(&(counter + 1.)?, 0, 0))
    }
}
