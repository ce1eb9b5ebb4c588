//! Turns a sequence of this crate's ops into a CUDA graph of their kernels alone.
//!
//! The ops run twice. The first pass is an ordinary one, which also notes how long each result is
//! needed. In the second a launch adds a node to the graph, and results that are not needed at the
//! same time share memory that the graph keeps.
//!
//! No stream is captured. So this works on any candle device, with event tracking on and whatever
//! other threads do, and the graph has no allocations to stand between two kernels.

use super::abi::{self, Pointer};
use super::call::{Buffer, Call};
use super::pass::{Pass, Placement};
use crate::variant::Tuning;
use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::{CudaStream, result, sys};
use candle_core::{CudaDevice, DType, Result, Tensor};
use std::sync::Arc;

#[derive(Debug)]
pub(crate) struct Graph {
    executable: sys::CUgraphExec,
    stream: Arc<CudaStream>,
    results: Vec<Tensor>,
    _inputs: Vec<Tensor>,
    _memory: Buffer,
}

// SAFETY: a graph may be used from any thread, by one at a time, and `launch` takes it mutably.
unsafe impl Send for Graph {}
// SAFETY: as above.
unsafe impl Sync for Graph {}

impl Graph {
    /// False if `CANDLE_FP8_KERNEL` turns graphs off.
    pub fn is_wanted() -> Result<bool> {
        Ok(Tuning::current()?.graph.unwrap_or(true))
    }

    /// Runs `ops`, and returns their results with a graph that computes them again from the same
    /// tensors. There is no graph if any of the ops is candle's own.
    ///
    /// # Safety
    ///
    /// The graph is launched only while the layers that `ops` runs are alive.
    pub unsafe fn record(
        device: &CudaDevice,
        ops: impl Fn() -> Result<Vec<Tensor>>,
    ) -> Result<(Vec<Tensor>, Option<Self>)> {
        let stream = device.cuda_stream();
        let (results, mut first) = Pass::default().run(&ops)?;
        let mut call = Call::new(&stream)?;
        let starts = results.iter().map(|result| call.read(result)).collect::<Result<Vec<_>>>()?;
        let finals: Option<Vec<_>> =
            starts.iter().map(|start| first.by_address.get(start).copied()).collect();
        let layout =
            finals.filter(|_| !first.is_incomplete).and_then(|finals| first.lay_out(&finals));
        let Some((offsets, bytes)) = layout else { return Ok((results, None)) };
        first.inputs.retain(|start, _| !first.by_address.contains_key(start));

        let (memory, nodes) = (Buffer::new(device, DType::U8, bytes)?, Nodes::new()?);
        let placement = Placement {
            builder: Box::new(abi::GraphBuilder {
                graph: nodes.0,
                last_node: std::ptr::null_mut(),
            }),
            scratch: memory.pointer(),
            outputs: offsets
                .iter()
                .map(|offset| Some(memory.pointer() + (*offset)? as Pointer))
                .collect(),
        };
        let (kept, second) = Pass::placed(placement).run(&ops)?;
        if !second.repeats(&first) {
            return Ok((results, None));
        }
        let mut executable = std::ptr::null_mut();
        // SAFETY: the nodes are a live graph.
        unsafe { sys::cuGraphInstantiateWithFlags(&mut executable, nodes.0, 0) }.result().w()?;
        let _inputs = first.inputs.into_values().collect();
        Ok((results, Some(Self { executable, stream, results: kept, _inputs, _memory: memory })))
    }

    /// The results are the same tensors every time.
    pub fn launch(&mut self) -> Result<Vec<Tensor>> {
        self.stream.context().bind_to_thread().w()?;
        // SAFETY: `self` holds the tensors that the kernels use, and `record`'s caller the weights.
        unsafe { result::graph::launch(self.executable, self.stream.cu_stream()) }.w()?;
        Ok(self.results.clone())
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let context = self.stream.context();
        context.record_err(context.bind_to_thread());
        // SAFETY: the driver lets a launch that is in flight finish.
        context.record_err(unsafe { result::graph::exec_destroy(self.executable) });
    }
}

/// A graph before it is made executable.
struct Nodes(sys::CUgraph);

impl Nodes {
    fn new() -> Result<Self> {
        let mut graph = std::ptr::null_mut();
        // SAFETY: the call only writes the handle.
        unsafe { sys::cuGraphCreate(&mut graph, 0) }.result().w().map(|()| Self(graph))
    }
}

impl Drop for Nodes {
    fn drop(&mut self) {
        // SAFETY: an executable graph is a copy, and does not need this one.
        let _ = unsafe { result::graph::destroy(self.0) };
    }
}
