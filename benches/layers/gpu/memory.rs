//! The pool from which candle allocates on a GPU.

use anyhow::Result;
use candle_core::Device;

/// The most bytes that `body` holds at once, beyond those in use before it. 0 on the CPU.
pub fn peak_bytes(
    device: &Device,
    body: impl FnOnce() -> candle_core::Result<()>,
) -> Result<usize> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(cuda) => {
            use pool::Attribute::{
                CU_MEMPOOL_ATTR_USED_MEM_CURRENT, CU_MEMPOOL_ATTR_USED_MEM_HIGH,
            };
            device.synchronize()?;
            let before = pool::get(cuda, CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?;
            pool::set(cuda, CU_MEMPOOL_ATTR_USED_MEM_HIGH, 0)?;
            body()?;
            device.synchronize()?;
            Ok(pool::get(cuda, CU_MEMPOOL_ATTR_USED_MEM_HIGH)?.saturating_sub(before) as usize)
        }
        _ => Ok(body().map(|()| 0)?),
    }
}

/// By default the pool gives its free memory back at every wait, and a timing would pay to map it again.
#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
pub fn keep_freed(device: &Device) -> Result<()> {
    #[cfg(feature = "cuda")]
    if let Device::Cuda(cuda) = device {
        pool::set(cuda, pool::Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX)?;
    }
    Ok(())
}

#[cfg(feature = "cuda")]
mod pool {
    use anyhow::Result;
    use candle_core::CudaDevice;
    use candle_core::cuda::cudarc::driver::sys;
    pub use candle_core::cuda::cudarc::driver::sys::CUmemPool_attribute as Attribute;

    fn of(device: &CudaDevice) -> Result<sys::CUmemoryPool> {
        let (mut pool, device) = (std::ptr::null_mut(), device.cuda_stream().context().cu_device());
        // SAFETY: the call only writes the handle.
        unsafe { sys::cuDeviceGetMemPool(&mut pool, device) }.result()?;
        Ok(pool)
    }

    /// `attribute` is one of those that hold 64 bits, here and in [`set`].
    pub fn get(device: &CudaDevice, attribute: Attribute) -> Result<u64> {
        let mut value = 0u64;
        // SAFETY: no attribute is wider than `value`.
        unsafe { sys::cuMemPoolGetAttribute(of(device)?, attribute, (&raw mut value).cast()) }
            .result()?;
        Ok(value)
    }

    pub fn set(device: &CudaDevice, attribute: Attribute, mut value: u64) -> Result<()> {
        // SAFETY: as above.
        Ok(unsafe { sys::cuMemPoolSetAttribute(of(device)?, attribute, (&raw mut value).cast()) }
            .result()?)
    }
}
