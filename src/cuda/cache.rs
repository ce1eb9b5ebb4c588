//! The launches that fill the KV cache, and that read rows of an FP8 one back.

use super::abi::{self, Pointer};
use super::batch::Batch;
use super::call::Call;
use super::graph::Prologue;
use crate::format::{Fp8Rows, KvShape, QueryGrowth, Rotation, Side};
use candle_core::{CudaDevice, CudaStorage, DType, Result, Tensor};

pub(crate) struct Pages<'a> {
    pub keys: &'a Tensor,
    pub values: Option<&'a Tensor>,
    pub shape: KvShape,
}

/// Some channels of every head, and where they go.
pub(crate) struct HeadCopy<'a> {
    /// `[tokens, heads, width]`, with a last stride of 1.
    pub source: &'a Tensor,
    /// The weight and the epsilon.
    pub norm: Option<(&'a Tensor, f32)>,
    pub rotates: bool,
    /// `None` for the queries.
    pub side: Option<Side>,
    pub first_col: usize,
}

impl HeadCopy<'_> {
    fn args(
        &self,
        call: &mut Call,
        (out, out_width): (Pointer, usize),
        to_cache: bool,
    ) -> Result<abi::HeadCopy> {
        let (_, heads, width) = self.source.dims3()?;
        let (source, [token_stride, head_stride]) = call.read_rows(self.source)?;
        Ok(abi::HeadCopy {
            source,
            norm: call.read_optional(self.norm.map(|(weight, _)| weight))?,
            out,
            token_stride,
            head_stride,
            heads: heads as i32,
            width: width as i32,
            out_width: out_width as i32,
            first_col: self.first_col as i32,
            eps: self.norm.map_or(0., |(_, eps)| eps),
            rotates: self.rotates.into(),
            to_cache: to_cache.into(),
            grows: self.side.is_none().into(),
        })
    }
}

/// Makes up to five copies, and returns the queries. `rope` comes with its frequencies on the device.
pub(crate) fn rope_and_cache(
    device: &CudaDevice,
    copies: &[HeadCopy],
    rope: Option<(&Rotation, &Tensor)>,
    (pages, batch): (Pages, &Batch),
    (q_heads, q_width): (usize, usize),
) -> Result<CudaStorage> {
    let (dtype, tokens) = (copies[0].source.dtype(), batch.tokens());
    Call::produce(device, (dtype, tokens * q_heads * q_width), |call, q| {
        let mut args = abi::RopeAndCache {
            queries: batch.read(call)?[0],
            dtype: dtype.into(),
            copy_count: copies.len() as i32,
            query_count: tokens as i32,
            ..Default::default()
        };
        if let Some((rotation, frequencies)) = rope {
            args.frequencies = call.read(frequencies)?;
            args.pairs = rotation.frequencies.len() as i32;
            (args.interleaved, args.amplitude) = (rotation.interleaved.into(), rotation.amplitude);
            if let Some(QueryGrowth { beta, period }) = rotation.growth {
                (args.growth, args.growth_period) = (beta, period.min(i32::MAX as usize) as i32);
            }
        }
        let mut outs = [call.read(pages.keys)?, call.read_optional(pages.values)?];
        let mut store = abi::StoreRows {
            queries: args.queries,
            dtype: args.dtype,
            query_count: args.query_count,
            heads: pages.shape.kv_heads as i32,
            ..Default::default()
        };
        // An FP8 row's power of two depends on all of its parts, so they meet in scratch memory.
        for side in [Side::Keys, Side::Values] {
            let is_written = copies.iter().any(|copy| copy.side == Some(side));
            if let Some(format) = pages.shape.fp8_rows(side).filter(|_| is_written) {
                let (out, len) =
                    (&mut outs[side as usize], tokens * pages.shape.kv_heads * format.width);
                store.pools[side as usize] = fp8_pool(*out, format);
                *out = call.scratch(len * dtype.size_in_bytes());
            }
        }
        let is_fp8 = store.pools[0].bytes != 0;
        for (copy, args) in copies.iter().zip(&mut args.copies) {
            let out = copy
                .side
                .map_or((q, q_width), |side| (outs[side as usize], pages.shape.width(side)));
            *args = copy.args(call, out, copy.side.is_some() && !is_fp8)?;
        }
        args.is_vectorized = is_vectorized(&args).into();
        // SAFETY: the op checked that each copy fits its heads, and that the pages are in the pool.
        unsafe {
            call.launch(abi::fp8_rope_and_cache, &args)?;
            if is_fp8 {
                return call.launch(abi::fp8_store_rows, &abi::StoreRows { rows: outs, ..store });
            }
        }
        let norms = copies.iter().filter_map(|copy| Some(copy.norm?.0));
        let inputs = copies.iter().map(|copy| copy.source).chain(norms);
        let inputs = inputs.chain(rope.map(|(_, frequencies)| frequencies));
        call.offer(|| (Prologue::RopeAndCache(args.into()), inputs.cloned().collect()));
        Ok(())
    })
}

fn is_vectorized(args: &abi::RopeAndCache) -> bool {
    let is_aligned = |copy: &abi::HeadCopy| {
        (copy.source | copy.out | copy.norm).is_multiple_of(16)
            && (copy.token_stride | copy.head_stride) % 8 == 0
            && (copy.width | copy.out_width | copy.first_col) % 8 == 0
    };
    args.pairs % 8 == 0 && args.copies.iter().all(is_aligned)
}

fn fp8_pool(bytes: Pointer, Fp8Rows { width, scale }: Fp8Rows) -> abi::Fp8Pool {
    abi::Fp8Pool { bytes, width: width as i32, scale }
}

/// Each of the U32 `rows` is in the pool.
pub(crate) fn load_fp8_rows(
    device: &CudaDevice,
    (pool, format): (&Tensor, Fp8Rows),
    rows: &Tensor,
    dtype: DType,
) -> Result<CudaStorage> {
    Call::produce(device, (dtype, rows.elem_count() * format.width), |call, out| {
        let (pool, count) = (fp8_pool(call.read(pool)?, format), rows.elem_count() as i32);
        let args = abi::LoadRows { pool, rows: call.read(rows)?, out, dtype: dtype.into(), count };
        // SAFETY: the rows come from a batch that was checked against the pool.
        unsafe { call.launch(abi::fp8_load_rows, &args) }
    })
}
