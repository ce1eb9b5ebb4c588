//! Turns a sequence of this crate's ops into a CUDA graph of their kernels alone.
//!
//! The ops run twice. The first pass is an ordinary one, which also notes how long each result is
//! needed. In the second a launch adds a node to the graph, and results that are not needed at the
//! same time share memory that the graph keeps.
//!
//! No stream is captured. So this works on any candle device, with event tracking on and whatever
//! other threads do, and the graph has no allocations to stand between two kernels.

use super::abi::{self, Pointer};
use super::call::{ALIGNMENT, Buffer, Call};
use crate::variant::Tuning;
use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::{CudaStream, result, sys};
use candle_core::{CudaDevice, DType, Result, Tensor};
use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

thread_local! {
    static PASS: RefCell<Option<Pass>> = const { RefCell::new(None) };
}

/// What one pass over the ops has seen.
#[derive(Default)]
pub(super) struct Pass {
    outputs: Vec<Output>,
    /// The index of the output at an address.
    by_address: HashMap<Pointer, usize>,
    /// Every tensor that a kernel read, by the address of its memory. While they are held, no other
    /// tensor can get one of these addresses.
    inputs: HashMap<Pointer, Tensor>,
    scratch_bytes: usize,
    /// Something happened that a graph of kernels would leave out.
    is_incomplete: bool,
    /// Only in the second pass.
    placement: Option<Placement>,
}

/// The result of one op.
struct Output {
    bytes: usize,
    /// The last op that reads it.
    last_use: Option<usize>,
}

struct Placement {
    builder: Box<abi::GraphBuilder>,
    scratch: Pointer,
    /// Where each op's result lies. The ops' final results stay where they are allocated.
    outputs: Vec<Option<Pointer>>,
}

/// Calls `body` if this thread is making a graph.
pub(super) fn with_pass<T>(body: impl FnOnce(&mut Pass) -> T) -> Option<T> {
    PASS.with_borrow_mut(|pass| pass.as_mut().map(body))
}

impl Pass {
    fn run(self, ops: impl Fn() -> Result<Vec<Tensor>>) -> Result<(Vec<Tensor>, Self)> {
        struct End;
        impl Drop for End {
            fn drop(&mut self) {
                PASS.take();
            }
        }
        PASS.set(Some(self));
        let _also_on_errors = End;
        Ok((ops()?, PASS.take().unwrap_or_default()))
    }

    /// Where kernels are to find the tensor whose memory begins at `start`.
    pub fn input(&mut self, tensor: &Tensor, start: Pointer) -> Pointer {
        self.inputs.entry(start).or_insert_with(|| tensor.clone());
        let Some(&index) = self.by_address.get(&start) else { return start };
        self.outputs[index].last_use = Some(self.outputs.len() - 1);
        self.address_of(index).unwrap_or(start)
    }

    /// Where kernels are to write the result that was allocated at `start`.
    pub fn output(&mut self, start: Pointer, bytes: usize) -> Pointer {
        self.by_address.insert(start, self.outputs.len());
        self.outputs.push(Output { bytes, last_use: None });
        self.address_of(self.outputs.len() - 1).unwrap_or(start)
    }

    /// Scratch memory that the graph keeps, in the second pass.
    pub fn scratch(&mut self, bytes: usize) -> Option<Pointer> {
        self.scratch_bytes = self.scratch_bytes.max(bytes);
        self.placement.as_ref().map(|placement| placement.scratch)
    }

    /// The host address of what launches add their nodes to, in the second pass.
    pub fn builder(&mut self) -> Pointer {
        self.placement.as_mut().map_or(0, |placement| &raw mut *placement.builder as Pointer)
    }

    pub fn mark_incomplete(&mut self) {
        self.is_incomplete = true;
    }

    fn address_of(&self, output: usize) -> Option<Pointer> {
        *self.placement.as_ref()?.outputs.get(output)?
    }

    /// The offset of each output but the `finals`, and the bytes that they and the scratch take.
    /// `None` if no kernel read an output, for then one of candle's own ops did.
    fn lay_out(&self, finals: &[usize]) -> Option<(Vec<Option<usize>>, usize)> {
        let scratch = self.scratch_bytes.next_multiple_of(ALIGNMENT);
        let (mut offsets, mut total) = (Vec::new(), scratch);
        // The start, the end and the last use of each, in the order of their starts.
        let mut live: Vec<(usize, usize, usize)> = Vec::new();
        for (index, output) in self.outputs.iter().enumerate() {
            if finals.contains(&index) {
                offsets.push(None);
                continue;
            }
            live.retain(|&(.., last_use)| last_use >= index);
            let (bytes, mut start) = (output.bytes.next_multiple_of(ALIGNMENT), scratch);
            let mut place = 0;
            while live.get(place).is_some_and(|&(next, ..)| next < start + bytes) {
                (start, place) = (live[place].1, place + 1);
            }
            live.insert(place, (start, start + bytes, output.last_use?));
            offsets.push(Some(start));
            total = total.max(start + bytes);
        }
        Some((offsets, total))
    }

    /// Whether this pass did what `first` did. A tensor that candle's own ops made between two of
    /// ours is new in each pass.
    fn repeats(&self, first: &Self) -> bool {
        let sizes = |pass: &Self| {
            pass.outputs.iter().map(|out| (out.bytes, out.last_use)).collect::<Vec<_>>()
        };
        let is_known =
            |start| self.by_address.contains_key(start) || first.inputs.contains_key(start);
        !self.is_incomplete
            && (sizes(self), self.scratch_bytes) == (sizes(first), first.scratch_bytes)
            && self.inputs.keys().all(is_known)
    }
}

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
        let (kept, second) = Pass { placement: Some(placement), ..Pass::default() }.run(&ops)?;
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
