//! Host memory that kernels can read, if the system lets it be pinned.

use crate::cuda::abi::Pointer;
use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::{CudaContext, sys};
use candle_core::{Error, Result};
use memmap2::MmapMut;
use std::sync::Arc;

#[derive(Debug)]
pub(super) struct HostMemory {
    pub bytes: MmapMut,
    /// Its address on the GPU, if it is pinned.
    pub mapped: Option<Pointer>,
    context: Arc<CudaContext>,
}

impl HostMemory {
    pub fn zeros(context: &Arc<CudaContext>, len: usize, may_pin: bool) -> Result<Self> {
        let mut bytes = MmapMut::map_anon(len).map_err(|error| {
            Error::msg(format!("there is no host memory for {len} bytes of weights: {error}"))
        })?;
        #[cfg(target_os = "linux")]
        let _ = bytes.advise(memmap2::Advice::HugePage);
        // Otherwise the driver would fault the pages in, while other loading threads wait for it.
        bytes.iter_mut().step_by(4096).for_each(|byte| *std::hint::black_box(byte) = 0);
        context.bind_to_thread().w()?;
        let mapped = if may_pin { pin(&mut bytes) } else { None };
        Ok(Self { bytes, mapped, context: context.clone() })
    }
}

fn pin(bytes: &mut MmapMut) -> Option<Pointer> {
    let (start, mut mapped) = (bytes.as_mut_ptr().cast(), 0);
    // SAFETY: the range is one mapping, which `HostMemory` unregisters before it unmaps it.
    unsafe {
        let flags = sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        sys::cuMemHostRegister_v2(start, bytes.len(), flags).result().ok()?;
        if sys::cuMemHostGetDevicePointer_v2(&mut mapped, start, 0).result().is_err() {
            let _ = sys::cuMemHostUnregister(start);
            return None;
        }
    }
    Some(mapped)
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        if self.mapped.is_some() {
            self.context.record_err(self.context.bind_to_thread());
            // SAFETY: `pin` registered this address, and the owner has waited for all that reads it.
            let status = unsafe { sys::cuMemHostUnregister(self.bytes.as_mut_ptr().cast()) };
            self.context.record_err(status.result());
        }
    }
}
