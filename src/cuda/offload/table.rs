//! An embedding table in host memory.

use super::host::HostMemory;
use crate::cuda::abi;
use crate::cuda::call::{Buffer, Call};
use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::result;
use candle_core::{CudaDevice, CudaStorage, DType, Result, Tensor};

#[derive(Debug)]
pub(crate) struct HostTable {
    pub(super) memory: HostMemory,
    rows: usize,
    cols: usize,
    dtype: DType,
}

impl HostTable {
    /// `values` is a matrix of `rows` rows in `dtype`, and is not empty.
    pub fn new(
        device: &CudaDevice,
        values: &[u8],
        (rows, dtype): (usize, DType),
        may_pin: bool,
    ) -> Result<Self> {
        let row_bytes = values.len() / rows;
        let (stream, stride) = (device.cuda_stream(), row_bytes.next_multiple_of(16));
        let mut memory = HostMemory::zeros(stream.context(), rows * stride, may_pin)?;
        for (to, row) in memory.bytes.chunks_mut(stride).zip(values.chunks(row_bytes)) {
            to[..row_bytes].copy_from_slice(row);
        }
        Ok(Self { memory, rows, cols: row_bytes / dtype.size_in_bytes(), dtype })
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    pub fn bytes(&self) -> usize {
        self.memory.bytes.len()
    }

    /// `ids` is a contiguous U32 vector. An id that has no row gives NaN.
    pub(super) fn rows(&self, device: &CudaDevice, ids: &Tensor) -> Result<CudaStorage> {
        let (count, row_bytes) = (ids.elem_count(), self.cols * self.dtype.size_in_bytes());
        let Some(table) = self.memory.mapped else {
            let mut rows = vec![u8::MAX; count * row_bytes];
            for (to, id) in rows.chunks_mut(row_bytes).zip(ids.to_vec1::<u32>()?) {
                if let Some(row) =
                    self.memory.bytes.chunks(self.bytes() / self.rows).nth(id as usize)
                {
                    to.copy_from_slice(&row[..row_bytes]);
                }
            }
            let (out, stream) =
                (Buffer::new(device, self.dtype, count * self.cols)?, device.cuda_stream());
            // SAFETY: `out` is as large, and the driver has staged pageable memory when it returns.
            unsafe { result::memcpy_htod_async(out.pointer(), &rows, stream.cu_stream()) }.w()?;
            return out.finish();
        };
        Call::produce(device, (self.dtype, count * self.cols), |call, out| {
            let args = abi::FetchRows {
                table,
                ids: call.read(ids)?,
                out,
                table_rows: self.rows as u32,
                rows: count as i32,
                row_bytes: row_bytes as i32,
            };
            // SAFETY: the kernel checks the ids, and `out` has a row for each.
            unsafe { call.launch(abi::fp8_fetch_rows, &args) }
        })
    }
}
