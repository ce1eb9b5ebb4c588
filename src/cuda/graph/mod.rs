//! Records what a function queues, candle's own ops included, as a CUDA graph with no allocations.
//!
//! A stream capture has a node for every allocation and free. Those stand between the kernels, and
//! keep each from starting before the last has ended. So the capture is never launched. Its kernels
//! and copies go into a new graph, chained by dependent launch, with their addresses moved into
//! memory that the graph keeps.
//!
//! The function is captured twice to find those addresses. Two captures never share memory, so an
//! argument that points into the allocations of each is an address. Any other difference between
//! the two is state on the host, such as the offset of a random generator, which a graph would freeze.

mod capture;
mod launches;
mod node;
mod relocation;

pub(crate) use capture::await_all_streams;
pub(super) use launches::{
    Prologue, invite_matvec, is_matvec_invited, note_fusion, note_own_launches, offer, offered,
};

use super::abi::Pointer;
use super::call::Buffer;
use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::{result, sys};
use candle_core::{CudaDevice, CudaStorage, DType, Result, Shape, Tensor};
use capture::Capture;
use node::Nodes;
use relocation::Relocation;
use std::sync::Arc;
use std::thread::{self, ThreadId};

/// Why a function has no graph.
#[derive(Debug)]
pub(crate) enum Unrecorded {
    /// Another thread synchronized the device, so a later try may succeed.
    Interrupted,
    Unsuited(String),
    /// The function kept a tensor that it made. Its memory will never exist.
    KeptTensor,
}

impl From<candle_core::Error> for Unrecorded {
    fn from(error: candle_core::Error) -> Self {
        // cudarc hands the error of a failed free to the next caller, on whichever thread.
        let reason = error.to_string();
        if reason.contains("CAPTURE_INVALIDATED") {
            Self::Interrupted
        } else {
            Self::Unsuited(reason)
        }
    }
}

/// Memory for graphs that never run at the same time.
#[derive(Debug, Default)]
pub(crate) struct GraphMemory(Option<(Arc<Buffer>, usize)>);

impl GraphMemory {
    /// Older graphs keep the buffers that they have. Doubling bounds those by the newest.
    fn reserve(&mut self, device: &CudaDevice, bytes: usize) -> Result<Arc<Buffer>> {
        let room = match &self.0 {
            Some((buffer, room)) if *room >= bytes => return Ok(buffer.clone()),
            Some((_, room)) => bytes.max(2 * room),
            None => bytes,
        };
        let buffer = Arc::new(Buffer::new(device, DType::U8, room)?);
        Ok(self.0.insert((buffer, room)).0.clone())
    }
}

#[derive(Debug)]
pub(crate) struct Graph {
    executable: sys::CUgraphExec,
    device: CudaDevice,
    pub launches: usize,
    result: (Pointer, DType, Shape),
    /// candle keeps what a function uploads with the thread, and the graph may copy from that.
    only_on: Option<ThreadId>,
    _memory: Arc<Buffer>,
}

// SAFETY: a graph may be used from any thread, by one at a time, and `launch` takes it mutably.
unsafe impl Send for Graph {}
// SAFETY: as above.
unsafe impl Sync for Graph {}

impl Graph {
    /// Runs `body` once, and returns its result with a graph that does the same again. The further
    /// calls of `body` run nothing on the device.
    ///
    /// # Safety
    ///
    /// The graph is launched only while the tensors and layers that `body` uses are alive.
    pub unsafe fn record(
        device: &CudaDevice,
        memory: &mut GraphMemory,
        body: &dyn Fn() -> Result<Tensor>,
    ) -> Result<(Tensor, std::result::Result<Self, Unrecorded>)> {
        if let Err(reason) = capture::check_stream(device) {
            return Ok((body()?, Err(reason)));
        }
        // A capture cannot upload, so candle keeps the strides and constants of the first run.
        let _uploads = device.enable_cuda_graph_htod_cache();
        let body = || body()?.contiguous();
        Ok((body()?, Self::from_captures(device, memory, &body)))
    }

    fn from_captures(
        device: &CudaDevice,
        memory: &mut GraphMemory,
        body: &dyn Fn() -> Result<Tensor>,
    ) -> std::result::Result<Self, Unrecorded> {
        let (mut first, second) = (Capture::of(device, body)?, Capture::of(device, body)?);
        let relocation = Relocation::new(&first.allocations, &second.allocations);
        let memory = memory.reserve(device, relocation.bytes())?;
        let relocate = |one, other| relocation.apply(one, other, memory.pointer());
        let differs =
            |what: &str| Unrecorded::Unsuited(format!("two calls of it differ in {what}"));
        if first.nodes.len() != second.nodes.len() {
            return Err(differs("their number of launches"));
        }
        let (mut nodes, mut only_on) = (Nodes::new(device)?, None);
        for (node, twin) in first.nodes.iter_mut().zip(&second.nodes) {
            only_on = only_on.or(node.copies_outside_memory(twin).then(|| thread::current().id()));
            node.relocate(twin, relocate).ok_or_else(|| differs(&node.name()))?;
            nodes.append(node)?;
        }
        let (start, dtype, shape) = first.result.clone();
        let start = relocate(start, second.result.0).ok_or_else(|| differs("their result"))?;
        let (executable, device) = (nodes.instantiate()?, device.clone());
        let (launches, result) = (first.nodes.len(), (start, dtype, shape));
        Ok(Self { executable, device, launches, result, only_on, _memory: memory })
    }

    pub fn is_recording(device: &CudaDevice) -> bool {
        launches::is_open(&device.cuda_stream())
    }

    pub fn suits_this_thread(&self) -> bool {
        self.only_on.is_none_or(|only| only == thread::current().id())
    }

    /// Returns a copy of the result, since the next launch overwrites the graph's memory.
    pub fn launch(&mut self) -> Result<(CudaStorage, Shape)> {
        let (stream, (start, dtype, shape)) = (self.device.cuda_stream(), &self.result);
        stream.context().bind_to_thread().w()?;
        // SAFETY: `self` holds the graph's own memory, and `record`'s caller all the rest.
        unsafe { result::graph::launch(self.executable, stream.cu_stream()) }.w()?;
        let copy = Buffer::new(&self.device, *dtype, shape.elem_count())?;
        let bytes = shape.elem_count() * dtype.size_in_bytes();
        if bytes > 0 {
            // SAFETY: the result was contiguous, and the copy has its size.
            unsafe { result::memcpy_dtod_async(copy.pointer(), *start, bytes, stream.cu_stream()) }
                .w()?;
        }
        Ok((copy.finish()?, shape.clone()))
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let stream = self.device.cuda_stream();
        let context = stream.context();
        context.record_err(context.bind_to_thread());
        // SAFETY: the driver lets a launch that is in flight finish.
        context.record_err(unsafe { result::graph::exec_destroy(self.executable) });
    }
}
