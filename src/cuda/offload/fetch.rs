//! The launches that an offloaded layer adds to those of a resident one.

use super::cache::{Cache, CachedLayer};
use super::experts::{ARRAYS, CODE_ARRAYS};
use crate::cuda::abi::{self, MAILBOX_JOBS, MAILBOX_TILES, MAILBOX_TOKENS, Pointer};
use crate::cuda::call::Call;
use crate::cuda::side_stream::download;
use candle_core::{DType, Result, Tensor};

/// Brings the experts of one call to the GPU.
pub(crate) struct Fetch<'a> {
    pub(super) cache: &'a Cache,
    pub(super) layer: usize,
    pub(super) buffer: usize,
    /// [`CachedLayer::prefetch`] has filled the buffer, so every expert must keep its seat.
    pub(super) has_codes: bool,
}

impl Fetch<'_> {
    /// The CPU's part, if it may take some of the experts that `plan` sends the tokens `x` to. `rows` is
    /// the second GEMM's output.
    pub(in crate::cuda) fn cpu_experts(
        &self,
        call: &mut Call,
        x: &Tensor,
        plan: &abi::Plan,
        rows: Pointer,
    ) -> Result<Option<abi::CpuExperts>> {
        let CachedLayer { host, mlp, cpu_pool, .. } = &self.cache.layers[self.layer];
        let (tokens, start) = (plan.route.tokens as usize, call.read(x)?);
        let suits = tokens <= MAILBOX_TOKENS
            && tokens * (plan.route.top_k + plan.shared_experts) as usize <= MAILBOX_TILES
            && x.dtype() == DType::BF16
            && start.is_multiple_of(16)
            && host.hidden().is_multiple_of(8)
            && [&mlp.gate_up, &mlp.down].iter().all(|of| of.quantizer.is_one_term(x.dtype()));
        let service = self.cache.service.as_ref().filter(|_| suits && !self.has_codes);
        Ok(service.zip(*cpu_pool).map(|(service, pool)| abi::CpuExperts {
            x: start,
            source_row: plan.source_row,
            row_weights: plan.row_weights,
            job_rows: call.scratch(size_of::<i32>() * MAILBOX_JOBS),
            rows,
            counters: self.cache.counters.pointer(),
            layer: self.layer as i32,
            token_count: tokens as i32,
            row_bytes: 2 * host.hidden() as i32,
            ..service.args(pool)
        }))
    }

    /// Makes the tiles name slots in place of experts, and fills those slots.
    ///
    /// # Safety
    ///
    /// `plan` is for this layer, and has been launched. `fp8_collect_experts` follows for any `cpu`.
    pub(in crate::cuda) unsafe fn launch(
        &self,
        call: &mut Call,
        &abi::Plan { tiles, tile_count, .. }: &abi::Plan,
        cpu: Option<abi::CpuExperts>,
    ) -> Result<()> {
        let CachedLayer { host, cache_slots, staging, slots, first_standing, .. } =
            &self.cache.layers[self.layer];
        let (misses, miss_count) =
            (call.scratch(size_of::<abi::Miss>() * host.routed), call.scratch(size_of::<i32>()));
        let standings = (size_of::<abi::Standing>() * first_standing) as Pointer;
        let place = abi::PlaceExperts {
            tiles,
            tile_count,
            standings: self.cache.standings.pointer() + standings,
            misses,
            miss_count,
            counters: self.cache.counters.pointer(),
            cpu: cpu.unwrap_or_default(),
            expert_bytes: host.expert_bytes() as i64,
            experts: host.routed as i32,
            cache_slots: *cache_slots as i32,
            first_staging_slot: staging[self.buffer] as i32,
            may_evict: (!self.has_codes).into(),
        };
        // SAFETY: the caller vouches for the tiles, and the lists have room for every expert.
        unsafe { call.launch(abi::fp8_place_experts, &place) }?;

        let first_array = if self.has_codes { CODE_ARRAYS } else { 0 };
        if let Some(mapped) = host.memory.mapped {
            let fetch = abi::FetchExperts {
                host: mapped,
                misses,
                miss_count,
                arrays: std::array::from_fn(|array| abi::ExpertArray {
                    slots: slots[array],
                    offset: host.offset(array) as i64,
                    bytes: host.array_bytes[array] as i64,
                }),
                stride: host.stride() as i64,
                first_byte: host.offset(first_array) as i64,
                blocks: call.chip.sms as i32,
            };
            // SAFETY: each miss names one of the layer's experts, and a slot of its pool.
            unsafe { call.launch(abi::fp8_fetch_experts, &fetch) }?;
        } else {
            // SAFETY: as above, and the kernel has written the count and as many misses.
            call.on_stream(|stream| unsafe {
                let mut count = [0i32];
                download(stream, miss_count, &mut count)?;
                let mut list = vec![abi::Miss::default(); count[0] as usize];
                download(stream, misses, &mut list)?;
                list.iter().try_for_each(|miss| {
                    let expert_and_slot = (miss.expert as usize, miss.slot as usize);
                    host.upload(stream, slots, first_array..ARRAYS, expert_and_slot)
                })
            })?;
        }
        // A GEMM starts to load its weights without waiting for the kernel before it.
        call.hold_next_launch();
        Ok(())
    }
}
