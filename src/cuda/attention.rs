//! The choice and launch of attention kernels, and of the kernel that fills the KV cache.

use super::abi::{self, Pointer, Type};
use super::batch::Batch;
use super::call::Call;
use crate::format::{KvShape, QueryGrowth, Rotation};
use candle_core::{CudaDevice, CudaStorage, Result, Tensor};

/// Query heads in a block of the decoding kernel.
const HEAD_TILE: usize = 16;
/// Every block of the decoding kernel reads the lengths of all queries to find its split. More
/// queries than this fill the chip unsplit.
const MOST_SPLIT_QUERIES: usize = 512;

pub(crate) struct Attention<'a> {
    pub q: &'a Tensor,
    pub keys: &'a Tensor,
    pub values: Option<&'a Tensor>,
    pub shape: KvShape,
    pub batch: &'a Batch,
    pub window: usize,
    pub scale: f32,
    pub sinks: Option<&'a Tensor>,
}

impl Attention<'_> {
    pub fn run(&self, device: &CudaDevice) -> Result<CudaStorage> {
        let KvShape { kv_heads, key_width, value_width, is_latent } = self.shape;
        let (tables, heads) = (self.batch.tables, self.q.dim(1)?);
        Call::produce(device, (self.q.dtype(), tables.tokens * heads * value_width), |call, out| {
            let [queries, tiles, pages] = self.batch.read(call)?;
            let args = abi::Attend {
                q: call.read(self.q)?,
                keys: call.read(self.keys)?,
                values: call.read_optional(self.values)?,
                sinks: call.read_optional(self.sinks)?,
                out,
                queries,
                tiles,
                pages,
                dtype: self.q.dtype().into(),
                tokens: tables.tokens as i32,
                query_count: tables.tokens as i32,
                tile_count: tables.tiles as i32,
                pool_pages: self.keys.dim(0)? as i32,
                heads: heads as i32,
                kv_heads: kv_heads as i32,
                key_width: key_width as i32,
                value_width: value_width as i32,
                window: self.window.min(i32::MAX as usize) as i32,
                scale: self.scale,
                sms: call.chip.sms as i32,
                releasing_lanes: call.tuning.lanes.unwrap_or(1) as i32,
                ..Default::default()
            };
            let fits = |keys, values| key_width <= keys && value_width <= values;
            let suits_tensor_cores = args.dtype != Type::F32
                && args.q.is_multiple_of(16)
                && (key_width | value_width).is_multiple_of(8)
                && if is_latent { fits(576, 512) } else { fits(512, 512) };
            // SAFETY: the op checked every shape, and that the batch's pages are in the pool.
            unsafe {
                if !suits_tensor_cores {
                    return call.launch(abi::fp8_attend_scalar, &args);
                }
                if is_latent {
                    return self.decode(call, args, tables.tokens);
                }
                self.decode(call, args, tables.decoding)?;
                if tables.tiles == 0 {
                    return Ok(());
                }
                let is_usual = matches!(
                    (key_width, value_width),
                    (64, 64) | (128 | 192, 128) | (256, 256) | (512, 512)
                );
                let by_wgmma = is_usual && call.chip.has_wgmma && !call.tuning.portable;
                call.launch(
                    if by_wgmma { abi::fp8_attend_flash_wgmma } else { abi::fp8_attend_flash_mma },
                    &args,
                )
            }
        })
    }

    /// Runs the decoding kernel on the first `queries` queries.
    ///
    /// # Safety
    ///
    /// `args` is valid but for the fields that are set here.
    unsafe fn decode(&self, call: &mut Call, args: abi::Attend, queries: usize) -> Result<()> {
        if queries == 0 {
            return Ok(());
        }
        let (heads, kv_heads) = (args.heads as usize, self.shape.kv_heads);
        // A latent query's partial sums are as large as 28 of its keys, so it gets fewer splits.
        let blocks = call.chip.sms * if self.shape.is_latent { 1 } else { 2 };
        let wanted = (blocks / (kv_heads * (heads / kv_heads).div_ceil(HEAD_TILE))).max(1);
        let splits = if queries <= MOST_SPLIT_QUERIES { wanted } else { 0 };
        let rows = if splits > 0 { (splits + queries) * heads } else { 0 };
        let args = abi::Attend {
            partial_sums: call.scratch(4 * rows * self.shape.value_width),
            partial_totals: call.scratch(8 * rows),
            query_count: queries as i32,
            splits: splits as i32,
            ..args
        };
        // SAFETY: there are partial sums for as many splits as the kernel can make.
        unsafe { call.launch(abi::fp8_attend_decode, &args) }
    }
}

/// Some channels of every head, and where they go.
pub(crate) struct HeadCopy<'a> {
    /// `[tokens, heads, width]`, with a last stride of 1.
    pub source: &'a Tensor,
    /// The weight and the epsilon.
    pub norm: Option<(&'a Tensor, f32)>,
    pub rotates: bool,
    /// The keys or values of the cache, or `None` for the queries.
    pub pool: Option<&'a Tensor>,
    pub first_col: usize,
}

impl HeadCopy<'_> {
    fn args(&self, call: &mut Call, q: Pointer, q_width: usize) -> Result<abi::HeadCopy> {
        let (_, heads, width) = self.source.dims3()?;
        let (source, [token_stride, head_stride]) = call.read_rows(self.source)?;
        Ok(abi::HeadCopy {
            source,
            norm: call.read_optional(self.norm.map(|(weight, _)| weight))?,
            out: self.pool.map_or(Ok(q), |pool| call.read(pool))?,
            token_stride,
            head_stride,
            heads: heads as i32,
            width: width as i32,
            out_width: self.pool.map_or(q_width, |pool| pool.dims()[3]) as i32,
            first_col: self.first_col as i32,
            eps: self.norm.map_or(0., |(_, eps)| eps),
            rotates: self.rotates.into(),
            to_cache: self.pool.is_some().into(),
        })
    }
}

/// Makes up to five copies, and returns the queries. `rope` comes with its frequencies on the device.
pub(crate) fn rope_and_cache(
    device: &CudaDevice,
    copies: &[HeadCopy],
    rope: Option<(&Rotation, &Tensor)>,
    batch: &Batch,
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
        for (index, copy) in copies.iter().enumerate() {
            args.copies[index] = copy.args(call, q, q_width)?;
        }
        // SAFETY: the op checked that each copy fits its heads, and that the pages are in the pool.
        unsafe { call.launch(abi::fp8_rope_and_cache, &args) }
    })
}
