//! The GPU's side of offloaded experts: each layer's cache, and the staging buffers that they share.

use super::balance::Balance;
use super::division::{Demand, Division};
use super::experts::{ARRAYS, CODE_ARRAYS, HostExperts};
use super::fetch::Fetch;
use super::service::Service;
use crate::cuda::abi::{self, Pointer};
use crate::cuda::call::{Buffer, Call};
use crate::cuda::mlp::Mlp;
use crate::cuda::side_stream::download;
use crate::cuda::weights::WIDEST_TILE;
use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::{CudaStream, result};
use candle_core::{CudaDevice, DType, Device, Result, Tensor, bail};
use std::sync::Arc;

/// After each array. A GEMM's last tile reads row scales and biases for all of its width.
const PADDING: usize = size_of::<f32>() * WIDEST_TILE;

#[derive(Debug)]
pub(super) struct Cache {
    pub layers: Vec<CachedLayer>,
    pub bytes: usize,
    /// Those of all layers, in their order.
    pub standings: Buffer,
    pub counters: Buffer,
    /// `None` if the CPU computes no experts.
    pub service: Option<Service>,
}

/// A layer's slots are counted from its first. Its cache comes first, and then its shared experts.
#[derive(Debug)]
pub(super) struct CachedLayer {
    pub host: Arc<HostExperts>,
    pub mlp: Mlp,
    pub cache_slots: usize,
    /// The layer whose experts can be fetched while this one runs.
    pub next: Option<usize>,
    /// The first slot of each staging buffer.
    pub staging: Vec<usize>,
    /// Each array's address in the first slot.
    pub slots: [Pointer; ARRAYS],
    /// The routed experts of the layers before it.
    pub first_standing: usize,
    /// The pool whose share of the misses goes to the CPU, if that takes any of this layer's.
    pub cpu_pool: Option<usize>,
    _memory: [Tensor; ARRAYS],
}

/// How a budget is spent on some layers, before any memory is taken.
pub(super) struct Layout {
    demands: Vec<Demand>,
    division: Division,
    bytes: usize,
}

impl Layout {
    pub fn new(layers: &[Arc<HostExperts>], budget: usize) -> Result<Self> {
        let demand = |layer: &Arc<HostExperts>| Demand {
            pool: layers.iter().take_while(|other| other.array_bytes != layer.array_bytes).count(),
            routed: layer.routed,
            shared: layer.shared,
            expert_bytes: layer.expert_bytes(),
        };
        let demands: Vec<_> = layers.iter().map(demand).collect();
        let tables = |(index, layer): (usize, &Demand)| {
            // Besides its standing, an expert may have a calibrated scale for each GEMM.
            let each = size_of::<abi::Standing>() + 2 * size_of::<f32>();
            each * (layer.routed + layer.shared)
                + usize::from(layer.pool == index) * ARRAYS * PADDING
        };
        let tables: usize = demands.iter().enumerate().map(tables).sum();
        match Division::new(&demands, budget.saturating_sub(tables)) {
            Ok(division) => {
                Ok(Self { bytes: tables + division.bytes(&demands), demands, division })
            }
            Err(least) => bail!(
                "the experts have {budget} bytes of GPU memory; expected at least {}, which hold \
                 those of one layer",
                least + tables
            ),
        }
    }
}

impl Cache {
    /// Each layer begins with its first experts in its cache. Without a `cpu_share`, that is measured.
    pub fn new(
        device: &CudaDevice,
        hosts: &[Arc<HostExperts>],
        layout: Layout,
        cpu_share: Option<f32>,
    ) -> Result<Self> {
        let (stream, Layout { demands, division, bytes }) = (device.cuda_stream(), layout);
        let own_slots = |pool: usize, end: usize| -> usize {
            let of_pool = (0..end).filter(|&layer| demands[layer].pool == pool);
            of_pool.map(|layer| division.cache_slots[layer] + demands[layer].shared).sum()
        };
        let (mut pools, mut layers, mut standings) = (Vec::new(), Vec::new(), Vec::new());
        for (index, host) in hosts.iter().enumerate() {
            // A pool is named after its first layer, and has its staging buffers at its end.
            let (pool, cache_slots) = (demands[index].pool, division.cache_slots[index]);
            let staging_slots = division.staging_slots(&demands, pool);
            let buffer_start = |buffer| own_slots(pool, hosts.len()) + buffer * staging_slots;
            let allocate = |array: usize| match pools.get(pool) {
                Some::<&[Tensor; ARRAYS]>(arrays) => Ok(arrays[array].clone()),
                None => {
                    let bytes = buffer_start(division.buffers) * host.array_bytes[array] + PADDING;
                    Tensor::zeros(bytes, DType::U8, &Device::Cuda(device.clone()))
                }
            };
            pools.push(for_each_array(allocate)?);

            let first = own_slots(pool, index);
            let memory = for_each_array(|array| {
                let (whole, start) = (&pools[pool][array], first * host.array_bytes[array]);
                whole.narrow(0, start, whole.elem_count() - start)
            })?;
            let slots = for_each_array(|array| Call::new(&stream)?.read(&memory[array]))?;
            let shared = host.routed..host.routed + host.shared;
            for expert_and_slot in (0..cache_slots).chain(shared).zip(0..) {
                // SAFETY: the pool has these slots, and the offload waits before it frees either end.
                unsafe { host.upload(&stream, &slots, 0..ARRAYS, expert_and_slot) }?;
            }
            layers.push(CachedLayer {
                host: host.clone(),
                mlp: host.mlp_over(device, &memory)?,
                cache_slots,
                next: next_by_name(hosts, index).filter(|&next| {
                    division.buffers > 1 && division.cache_slots[next] < hosts[next].routed
                }),
                staging: (0..division.buffers).map(|buffer| buffer_start(buffer) - first).collect(),
                slots,
                first_standing: standings.len(),
                cpu_pool: None,
                _memory: memory,
            });
            standings.extend((0..host.routed as i32).map(|seat| abi::Standing { seat, score: 0. }));
        }
        let counters = Buffer::zeros(device, DType::U8, size_of::<abi::CacheCounters>())?;
        let buffer = Buffer::new(device, DType::U8, size_of_val(&*standings).max(1))?;
        // SAFETY: the buffer has room, and the driver has staged pageable memory when it returns.
        unsafe { result::memcpy_htod_async(buffer.pointer(), &standings, stream.cu_stream()) }
            .w()?;
        let mut cache = Self { layers, bytes, standings: buffer, counters, service: None };
        if cpu_share != Some(0.) && cache.layers.iter().any(CachedLayer::suits_cpu) {
            let mut balances = Vec::<Balance>::new();
            let layers = cache.layers.iter_mut().zip(&demands);
            for (layer, &Demand { pool, .. }) in layers.filter(|(layer, _)| layer.suits_cpu()) {
                layer.cpu_pool = Some(pool);
                if cpu_share.is_none() && balances.iter().all(|other| other.pool != pool) {
                    balances.push(Balance::new(pool, layer, &stream)?);
                }
            }
            cache.service =
                Service::start(stream.context(), hosts, cpu_share.unwrap_or(0.), balances)?;
        }
        Ok(cache)
    }

    /// Waits for `stream`.
    pub fn counters(&self, stream: &CudaStream) -> Result<abi::CacheCounters> {
        let mut counters = [abi::CacheCounters::default()];
        // SAFETY: that is what the buffer holds.
        unsafe { download(stream, self.counters.pointer(), &mut counters) }?;
        Ok(counters[0])
    }

    /// Those of all layers. Waits for `stream`.
    pub fn standings(&self, stream: &CudaStream) -> Result<Vec<abi::Standing>> {
        let count = self.layers.iter().map(|layer| layer.host.routed).sum();
        let mut standings = vec![abi::Standing::default(); count];
        // SAFETY: that is what the buffer holds.
        unsafe { download(stream, self.standings.pointer(), &mut standings) }?;
        Ok(standings)
    }

    /// `None` if all of the layer's experts are in its cache, where each has the slot of its index.
    pub fn fetch(&self, layer: usize, buffer: usize, has_codes: bool) -> Option<Fetch<'_>> {
        self.layers[layer].can_miss().then_some(Fetch { cache: self, layer, buffer, has_codes })
    }
}

impl CachedLayer {
    fn can_miss(&self) -> bool {
        self.cache_slots < self.host.routed
    }

    fn suits_cpu(&self) -> bool {
        let has_kernel = self.host.cpu_job(0, (&[], 1.), &mut []).is_some();
        self.can_miss() && has_kernel && self.host.memory.mapped.is_some()
    }

    /// Queues copies of the codes of all experts that are not in the cache into a staging buffer.
    /// The other arrays are too small for a copy each, and are left to [`Fetch`].
    ///
    /// # Safety
    ///
    /// The cache lives until the copies are done, and nothing else uses the buffer meanwhile.
    pub unsafe fn prefetch(
        &self,
        stream: &CudaStream,
        standings: &[abi::Standing],
        buffer: usize,
    ) -> Result<()> {
        for (expert, own) in standings[self.first_standing..][..self.host.routed].iter().enumerate()
        {
            if let Some(seat) = (own.seat as usize).checked_sub(self.cache_slots) {
                let slot = self.staging[buffer] + seat;
                // SAFETY: a buffer has a slot for each seat past the cache's.
                unsafe { self.host.upload(stream, &self.slots, 0..CODE_ARRAYS, (expert, slot)) }?;
            }
        }
        Ok(())
    }
}

/// Layers load in any order, but run in that of the numbers in their names.
fn next_by_name(layers: &[Arc<HostExperts>], layer: usize) -> Option<usize> {
    let key = |layer: usize| -> Vec<std::result::Result<usize, &str>> {
        layers[layer].name.split('.').map(|part| part.parse().map_err(|_| part)).collect()
    };
    (0..layers.len()).filter(|&other| key(other) > key(layer)).min_by_key(|&other| key(other))
}

fn for_each_array<T>(make: impl FnMut(usize) -> Result<T>) -> Result<[T; ARRAYS]> {
    let all = (0..ARRAYS).map(make).collect::<Result<Vec<_>>>()?;
    all.try_into().map_err(|_| candle_core::Error::msg("an expert has lost an array"))
}
