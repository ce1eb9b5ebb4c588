//! The choice and launch of attention kernels.

use super::abi::{self, Type};
use super::batch::Batch;
use super::cache::Pages;
use super::call::Call;
use super::graph::Prologue;
use crate::format::{KvShape, Side};
use candle_core::{CudaDevice, CudaStorage, Result, Tensor};

/// Query heads in a block of the decoding kernel.
const HEAD_TILE: usize = 16;
/// Every block of the decoding kernel reads the lengths of all queries to find its split. More
/// queries than this fill the chip unsplit.
const MOST_SPLIT_QUERIES: usize = 512;

pub(crate) struct Attention<'a> {
    pub q: &'a Tensor,
    pub pages: Pages<'a>,
    pub batch: &'a Batch,
    pub window: usize,
    pub scale: f32,
    pub sinks: Option<&'a Tensor>,
}

impl Attention<'_> {
    pub fn run(&self, device: &CudaDevice) -> Result<CudaStorage> {
        let KvShape { kv_heads, key_width, value_width, is_latent, .. } = self.pages.shape;
        let fp8_scale = |side| self.pages.shape.fp8_rows(side).map(|format| format.scale);
        let is_fp8 = fp8_scale(Side::Keys).is_some();
        let (tables, heads) = (self.batch.tables, self.q.dim(1)?);
        Call::produce(device, (self.q.dtype(), tables.tokens * heads * value_width), |call, out| {
            let [queries, tiles, pages] = self.batch.read(call)?;
            let args = abi::Attend {
                q: call.read(self.q)?,
                keys: call.read(self.pages.keys)?,
                values: call.read_optional(self.pages.values)?,
                sinks: call.read_optional(self.sinks)?,
                out,
                queries,
                tiles,
                pages,
                dtype: self.q.dtype().into(),
                tokens: tables.tokens as i32,
                query_count: tables.tokens as i32,
                tile_count: tables.tiles as i32,
                pool_pages: self.pages.keys.dim(0)? as i32,
                heads: heads as i32,
                kv_heads: kv_heads as i32,
                key_width: key_width as i32,
                value_width: value_width as i32,
                window: self.window.min(i32::MAX as usize) as i32,
                scale: self.scale * fp8_scale(Side::Keys).unwrap_or(1.),
                is_fp8: is_fp8.into(),
                value_scale: fp8_scale(Side::Values).unwrap_or(1.),
                sms: call.chip.sms as i32,
                releasing_lanes: call.tuning.lanes.unwrap_or(1) as i32,
                ..Default::default()
            };
            let fits = |keys, values| key_width <= keys && value_width <= values;
            let suits_tensor_cores = args.dtype != Type::F32
                && args.q.is_multiple_of(16)
                && (key_width | value_width).is_multiple_of(if is_fp8 { 16 } else { 8 })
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
                let by_wgmma = is_usual && !is_fp8 && call.chip.uses_wgmma(&call.tuning);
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
        let KvShape { kv_heads, value_width, is_latent, .. } = self.pages.shape;
        let heads = args.heads as usize;
        // A latent query's partial sums are as large as 28 of its keys, so it gets fewer splits.
        // The kernel for an FP8 cache needs three blocks on each SM, and many queries fill those
        // evenly only in two waves.
        let per_sm = match (is_latent, args.is_fp8 != 0) {
            (true, _) => 1,
            (false, false) => 2,
            (false, true) if queries > 8 => 6,
            (false, true) => 3,
        };
        let blocks_a_split = kv_heads * (heads / kv_heads).div_ceil(HEAD_TILE);
        let wanted = (call.chip.sms * per_sm / blocks_a_split).max(1);
        // Each query rounds its splits up, so queries of one length would overflow into another wave.
        let even = if wanted > queries { wanted / queries * queries } else { wanted };
        let splits = if queries <= MOST_SPLIT_QUERIES { even } else { 0 };
        let rows = if splits > 0 { (splits + queries) * heads } else { 0 };
        let args = abi::Attend {
            partial_sums: call.scratch(4 * rows * value_width),
            partial_totals: call.scratch(8 * rows),
            query_count: queries as i32,
            splits: splits as i32,
            ..args
        };
        // SAFETY: there are partial sums for as many splits as the kernel can make.
        unsafe {
            match call.offered() {
                Some(Prologue::RopeAndCache(rope)) if can_run(&rope, &args) => {
                    let both = abi::RopeAndAttend { rope: *rope, attend: args };
                    call.launch_fused(abi::fp8_rope_and_attend, &both)
                }
                _ => call.launch(abi::fp8_attend_decode, &args),
            }
        }
    }
}

/// Whether `rope` is what [`abi::RopeAndAttend`] asks for, and makes the inputs of `attend`.
fn can_run(rope: &abi::RopeAndCache, attend: &abi::Attend) -> bool {
    let whole_heads = [
        (attend.keys, attend.kv_heads, attend.key_width),
        (attend.values, attend.kv_heads, attend.value_width),
        (attend.q, attend.heads, attend.key_width),
    ];
    let copies = rope.copies[..rope.copy_count as usize].iter();
    (rope.query_count, attend.tokens) == (1, 1)
        && (rope.queries, rope.dtype) == (attend.queries, attend.dtype)
        && rope.is_vectorized != 0
        && copies.map(|copy| (copy.out, copy.heads, copy.width)).eq(whole_heads)
}
