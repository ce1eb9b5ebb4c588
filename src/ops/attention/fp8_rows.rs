//! The ops that move rows into and out of an FP8 cache. A GPU stores them within `rope_and_cache`.

use super::table::Table;
use crate::cpu;
use crate::format::Fp8Rows;
use crate::ops::host::{self, Locked};
use candle_core::{CpuStorage, CustomOp2, DType, InplaceOp2, Layout, Result, Shape, Tensor, bail};
#[cfg(feature = "cuda")]
use {crate::cuda, candle_core::CudaStorage};

/// Rounds the table's new tokens, `[tokens, heads, width]`, into a pool.
pub(super) struct StoreRows<'a> {
    pub format: Fp8Rows,
    pub table: &'a Table,
}

impl InplaceOp2 for StoreRows<'_> {
    fn name(&self) -> &'static str {
        "candle-fp8 store fp8 rows"
    }

    fn cpu_fwd(
        &self,
        pool: &mut CpuStorage,
        _: &Layout,
        x: &CpuStorage,
        layout: &Layout,
    ) -> Result<()> {
        let CpuStorage::U8(pool) = pool else { bail!("an FP8 cache does not hold bytes") };
        let x = Locked::input(x, layout);
        cpu::store_fp8_rows(&x.matrices()?, &self.table.entries, self.format, pool);
        Ok(())
    }
}

/// Some rows of a pool, by their U32 numbers, as `[rows, width]` in `dtype`.
pub(super) fn load_rows(
    pool: &Tensor,
    format: Fp8Rows,
    rows: &Tensor,
    dtype: DType,
) -> Result<Tensor> {
    pool.apply_op2(rows, LoadRows { tensors: [pool.clone(), rows.clone()], format, dtype })
}

struct LoadRows {
    /// The pool and the rows.
    tensors: [Tensor; 2],
    format: Fp8Rows,
    dtype: DType,
}

impl LoadRows {
    fn shape(&self) -> Shape {
        (self.tensors[1].elem_count(), self.format.width).into()
    }
}

impl CustomOp2 for LoadRows {
    fn name(&self) -> &'static str {
        "candle-fp8 load fp8 rows"
    }

    fn cpu_fwd(
        &self,
        pool: &CpuStorage,
        pool_layout: &Layout,
        rows: &CpuStorage,
        rows_layout: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        let (pool, rows) = (Locked::input(pool, pool_layout), Locked::input(rows, rows_layout));
        let out = cpu::load_fp8_rows(rows.slice()?, self.format, pool.slice()?);
        Ok((host::float_storage(out, self.dtype), self.shape()))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        on: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        let [pool, rows] = &self.tensors;
        Ok((cuda::load_fp8_rows(&on.device, (pool, self.format), rows, self.dtype)?, self.shape()))
    }
}
