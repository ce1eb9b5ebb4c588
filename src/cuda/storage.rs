//! Reads a tensor's storage from inside a custom op.
//!
//! An op holds a read lock on its inputs. `Tensor::storage_and_layout` would take a second one,
//! which deadlocks if a writer is waiting. candle takes a recursive lock only to run an op, so the
//! read is an op.

use candle_core::{CpuStorage, CudaStorage, CustomOp1, Error, Layout, Result, Shape, Tensor, bail};
use std::cell::Cell;

/// Calls `body` with the storage of a contiguous CUDA tensor.
pub(super) fn with_storage<T>(
    tensor: &Tensor,
    body: impl Fn(&CudaStorage, &Layout) -> Result<T>,
) -> Result<T> {
    let result = Cell::new(None);
    if tensor.is_contiguous() {
        let read = Read(&|storage, layout| result.set(Some(body(storage, layout))));
        drop(tensor.apply_op1_no_bwd(&read));
    }
    let Some(result) = result.into_inner() else {
        bail!("a kernel got a tensor that is strided or not on its device")
    };
    result
}

/// It ends in an empty error, since a result would have to be allocated on the device.
struct Read<'a>(&'a dyn Fn(&CudaStorage, &Layout));

impl CustomOp1 for Read<'_> {
    fn name(&self) -> &'static str {
        "candle-fp8 read"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        Err(Error::Msg(String::new()))
    }

    fn cuda_fwd(&self, storage: &CudaStorage, layout: &Layout) -> Result<(CudaStorage, Shape)> {
        self.0(storage, layout);
        Err(Error::Msg(String::new()))
    }
}
