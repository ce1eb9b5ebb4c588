//! The sum of the ranks' partial results, by NCCL.

use candle_core::backend::BackendStorage;
use candle_core::cuda::cudarc::driver::{DeviceRepr, ValidAsZeroBits};
use candle_core::cuda::cudarc::nccl::{Comm, NcclType, ReduceOp};
use candle_core::cuda::{CudaDType, CudaStorage, WrapErr};
use candle_core::{CpuStorage, CustomOp1, DType, Error, Layout, Result, Shape, Tensor, bail};
use half::{bf16, f16};

/// Sums `x` over the ranks of `comm`. Every rank must call it, with the same shape and dtype.
///
/// Make the communicator on the stream of the rank's device, `CudaDevice::cuda_stream`, so that the
/// sum is ordered with the layers before and after it. Give each rank a process of its own: layers
/// allocate and load kernels as they run, which can deadlock with another thread's collective.
pub fn all_reduce(x: &Tensor, comm: &Comm) -> Result<Tensor> {
    if x.track_op() {
        bail!("all-reduce has no gradient; expected a detached tensor")
    }
    if x.elem_count() == 0 {
        return Ok(x.clone());
    }
    x.contiguous()?.apply_op1_no_bwd(&AllReduce(comm))
}

struct AllReduce<'a>(&'a Comm);

impl AllReduce<'_> {
    fn sum<T>(&self, x: &CudaStorage, layout: &Layout) -> Result<CudaStorage>
    where
        T: CudaDType + NcclType + DeviceRepr + ValidAsZeroBits,
    {
        let (device, count) = (x.device(), layout.shape().elem_count());
        let stream = device.cuda_stream();
        if stream != self.0.stream() {
            bail!("the NCCL communicator is on another stream or device; expected the tensor's")
        }
        stream.context().bind_to_thread().w()?;
        let start = layout.start_offset();
        let partial = x.as_cuda_slice::<T>()?.slice(start..start + count);
        // SAFETY: NCCL writes all `count` elements before anything later on this stream reads them.
        let mut sum = unsafe { device.alloc::<T>(count)? };
        self.0.all_reduce(&partial, &mut sum, &ReduceOp::Sum).map_err(Error::debug)?;
        Ok(CudaStorage::wrap_cuda_slice(sum, device.clone()))
    }
}

impl CustomOp1 for AllReduce<'_> {
    fn name(&self) -> &'static str {
        "all-reduce"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        bail!("all-reduce got a tensor on the CPU; expected one on the communicator's GPU")
    }

    fn cuda_fwd(&self, x: &CudaStorage, layout: &Layout) -> Result<(CudaStorage, Shape)> {
        let sum = match x.dtype() {
            DType::F32 => self.sum::<f32>(x, layout),
            DType::F16 => self.sum::<f16>(x, layout),
            DType::BF16 => self.sum::<bf16>(x, layout),
            dtype => bail!("all-reduce got {dtype:?}; expected F32, F16 or BF16"),
        };
        Ok((sum?, layout.shape().clone()))
    }
}
