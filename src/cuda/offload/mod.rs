//! Routed experts in host memory, with a cache of them on the GPU.
//!
//! A layer runs the GEMMs of a resident one. Between its plan and those, one kernel gives each
//! expert in use a slot, and another copies the missing ones over the bus. For a few tokens, the
//! CPU computes some of the missing ones meanwhile, at the GPU's request. A graph can hold all of it.
//!
//! All layers share the staging buffers, and every call changes a cache. So calls and graphs take
//! turns, on the host and on the GPU, whichever threads they come from.

mod balance;
mod cache;
mod division;
mod experts;
mod fetch;
mod host;
mod prefetch;
mod service;
mod table;

pub(crate) use experts::HostExperts;
pub(crate) use fetch::Fetch;
pub(crate) use table::HostTable;

use super::graph::Graph;
use super::mlp::Mlp;
use super::step_order::StepOrder;
use crate::format::{Dispatch, OffloadUsage};
use cache::{Cache, Layout};
use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::sys::CUstreamCaptureStatus;
use candle_core::{CudaDevice, CudaStorage, Result, Tensor, bail};
use host::HostMemory;
use prefetch::{Prefetched, Prefetcher};
use service::Service;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// With this many rows for the average expert, a call uses nearly all of them, and so will the next
/// layer's.
const FEWEST_PREFETCHING_ROWS: usize = 32;

#[derive(Debug)]
pub(crate) struct Offload {
    device: CudaDevice,
    order: StepOrder,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    budget: usize,
    /// `None` to measure it.
    cpu_share: Option<f32>,
    layers: Vec<Arc<HostExperts>>,
    tables: Vec<Arc<HostTable>>,
    /// Made for the first call, since only then are all layers known.
    cache: Option<Cache>,
    prefetcher: Prefetcher,
}

/// What is queued while this lives follows the last turn's work, and comes before the next one's.
pub(crate) struct Turn<'a> {
    offload: &'a Offload,
    state: MutexGuard<'a, State>,
    prefetched: Option<Prefetched>,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        // Only a broken context fails here, and it fails the next call too.
        let _ = self.offload.order.record();
    }
}

impl Offload {
    pub fn new(device: &CudaDevice, budget: usize) -> Result<Self> {
        let (layers, tables, cache) = Default::default();
        let prefetcher = Prefetcher::new(&device.cuda_stream())?;
        let state =
            Mutex::new(State { budget, cpu_share: None, layers, tables, cache, prefetcher });
        Ok(Self { device: device.clone(), order: StepOrder::new(device)?, state })
    }

    /// Gives the layer's index. No graph of the earlier layers may be launched again.
    pub fn add_layer(&self, layer: HostExperts) -> Result<usize> {
        let mut turn = self.idle_turn()?;
        turn.state.cache = None;
        turn.state.layers.push(layer.into());
        Ok(turn.state.layers.len() - 1)
    }

    pub fn add_table(&self, table: HostTable) -> Arc<HostTable> {
        let table = Arc::new(table);
        self.lock().tables.push(table.clone());
        table
    }

    /// No graph of the layers may be launched again. A budget that is too small changes nothing.
    pub fn set_budget(&self, budget: usize) -> Result<()> {
        let state = &mut *self.idle_turn()?.state;
        let layout = Layout::new(&state.layers, budget)?;
        state.cache = None;
        state.cache = Some(Cache::new(&self.device, &state.layers, layout, state.cpu_share)?);
        state.budget = budget;
        Ok(())
    }

    /// No graph of the layers may be launched again.
    pub fn set_cpu_share(&self, share: Option<f32>) -> Result<()> {
        let state = &mut *self.idle_turn()?.state;
        (state.cache, state.cpu_share) = (None, share);
        Ok(())
    }

    pub fn usage(&self) -> Result<OffloadUsage> {
        let state = &*self.turn()?.state;
        let layers = state.layers.iter().map(|layer| &layer.memory);
        let memories = layers.chain(state.tables.iter().map(|table| &table.memory));
        let mut usage = OffloadUsage {
            experts: state.layers.iter().map(|layer| layer.routed).sum(),
            host_bytes: memories.clone().map(|memory| memory.bytes.len()).sum(),
            is_pinned: memories.clone().all(|memory| memory.mapped.is_some()),
            ..Default::default()
        };
        if let Some(cache) = &state.cache {
            let counters = cache.counters(&self.device.cuda_stream())?;
            usage.cached_experts = cache.layers.iter().map(|layer| layer.cache_slots).sum();
            usage.gpu_bytes = cache.bytes;
            (usage.hits, usage.misses) = (counters.hits, counters.misses);
            usage.missed_bytes = counters.missed_bytes;
            usage.computed_by_cpu = counters.cpu_jobs;
        }
        Ok(usage)
    }

    /// Calls `run` with a layer's GEMMs, and with what brings it the experts of `tokens` tokens.
    pub fn with_layer<T>(
        &self,
        layer: usize,
        (tokens, dispatch): (usize, Dispatch),
        run: impl FnOnce(&Mlp, Option<Fetch>) -> Result<T>,
    ) -> Result<T> {
        if self.joins_recording()? {
            let state = self.lock();
            let Some(cache) = &state.cache else { bail!("the experts' cache changed meanwhile") };
            require_pinned(&state.layers[layer].memory)?;
            return run(&cache.layers[layer].mlp, cache.fetch(layer, 0, false));
        }
        let (mut turn, stream) = (self.turn()?, self.device.cuda_stream());
        let own = turn.prefetched.take().filter(|prefetched| prefetched.layer == layer);
        let State { budget, cpu_share, layers, cache, prefetcher, .. } = &mut *turn.state;
        let cache = match cache {
            Some(cache) => cache,
            None => cache.insert(Cache::new(
                &self.device,
                layers,
                Layout::new(layers, *budget)?,
                *cpu_share,
            )?),
        };
        let buffer = own.as_ref().map_or(0, |own| own.buffer);
        let (mlp, fetch) = (&cache.layers[layer].mlp, cache.fetch(layer, buffer, own.is_some()));
        let is_long = tokens * dispatch.top_k >= FEWEST_PREFETCHING_ROWS * dispatch.experts;
        let Some(next) = cache.layers[layer].next.filter(|_| is_long) else {
            return run(mlp, fetch);
        };

        let standings = own.map_or_else(|| cache.standings(&stream), |own| Ok(own.standings))?;
        let is_free = stream.record_event(None).w()?;
        let result = run(mlp, fetch)?;
        let next = Prefetched { layer: next, buffer: 1 - buffer, standings };
        // SAFETY: this call has the other buffer, and every later use of the cache takes a turn.
        unsafe { prefetcher.start(cache, &is_free, next) }?;
        Ok(result)
    }

    /// Some rows of one of its tables.
    pub fn rows(&self, table: &HostTable, ids: &Tensor) -> Result<CudaStorage> {
        if self.joins_recording()? {
            return require_pinned(&table.memory).and_then(|()| table.rows(&self.device, ids));
        }
        let _turn = self.turn()?;
        table.rows(&self.device, ids)
    }

    pub fn turn(&self) -> Result<Turn<'_>> {
        let turn = self.any_turn()?;
        let service = turn.state.cache.as_ref().and_then(|cache| cache.service.as_ref());
        service.map_or(Ok(()), Service::wake).map(|()| turn)
    }

    /// Waits for the work so far if the CPU may have a share in it, and fails if the CPU has.
    pub fn await_cpu(&self) -> Result<()> {
        if self.lock().cache.as_ref().is_some_and(|cache| cache.service.is_some()) {
            self.device.cuda_stream().synchronize().w()?;
            self.turn()?;
        }
        Ok(())
    }

    /// A turn in which the GPU has done all earlier work, so that the cache may be dropped.
    fn idle_turn(&self) -> Result<Turn<'_>> {
        let turn = self.any_turn()?;
        self.device.cuda_stream().synchronize().w().map(|()| turn)
    }

    /// Also after the CPU has failed.
    fn any_turn(&self) -> Result<Turn<'_>> {
        let mut state = self.lock();
        self.order.wait()?;
        let prefetched = state.prefetcher.join(&self.device.cuda_stream())?;
        Ok(Turn { offload: self, state, prefetched })
    }

    /// Whether this call goes into a graph, which then takes a turn for each of its launches.
    fn joins_recording(&self) -> Result<bool> {
        let stream = self.device.cuda_stream();
        let is_captured =
            stream.capture_status().w()? != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        if is_captured && !Graph::is_recording(&self.device) {
            bail!(
                "weights in host memory are in a stream capture; expected the graph of a `KvCache` \
                 or an `ops::Graph`, which take turns with the other users of the experts' cache"
            )
        }
        Ok(is_captured)
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Offload {
    /// Host memory is not freed in the order of a stream.
    fn drop(&mut self) {
        let _ = self.idle_turn();
    }
}

fn require_pinned(memory: &HostMemory) -> Result<()> {
    if memory.mapped.is_none() {
        bail!("it has weights in host memory that is not pinned, which only the host can copy")
    }
    Ok(())
}
