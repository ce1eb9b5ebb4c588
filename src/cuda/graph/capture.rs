//! One stream capture, read back as a list of nodes.

use super::Unrecorded;
use super::launches::{self, Origin};
use super::node::{Node, Nodes, query};
use crate::cuda::abi::Pointer;
use crate::cuda::call::Call;
use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::sys::{self, CUgraphNode, CUgraphNodeType, CUresult};
use candle_core::cuda::cudarc::driver::{CudaStream, DriverError, result};
use candle_core::{CudaDevice, DType, Result, Shape, Tensor, bail};
use std::collections::HashMap;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::null_mut;
use std::sync::{PoisonError, RwLock};
use std::time::Duration;

/// A wait for the whole device would break every open capture, so it takes this for writing.
static CAPTURES: RwLock<()> = RwLock::new(());

/// Waits for the work of all threads.
pub(crate) fn await_all_streams(device: &CudaDevice) -> Result<()> {
    const MOST_TRIES: usize = 1000;
    let stream = device.cuda_stream();
    if launches::is_open(&stream) {
        bail!("it changes adapters, which waits for the device")
    }
    let _no_capture = CAPTURES.write().unwrap_or_else(PoisonError::into_inner);
    // The driver refuses while the program has a capture of its own open, which takes milliseconds.
    for _ in 1..MOST_TRIES {
        match stream.context().synchronize() {
            Err(DriverError(CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)) => {
                std::thread::sleep(Duration::from_millis(1))
            }
            outcome => return outcome.w(),
        }
    }
    stream.context().synchronize().w()
}

/// A capture would swallow what other threads queue on its stream, and cannot wait for cudarc's
/// events. Turning those off is how a program says that it has the stream to itself.
pub(super) fn check_stream(device: &CudaDevice) -> std::result::Result<(), Unrecorded> {
    const PER_THREAD_STREAM: usize = 2;
    let stream = device.cuda_stream();
    let is_private = stream.cu_stream().addr() == PER_THREAD_STREAM || !device.is_event_tracking();
    if !is_private || stream.context().is_managing_stream_synchronization() {
        let reason = "its device has a stream that threads share; use `Device::new_cuda`";
        return Err(Unrecorded::Unsuited(reason.into()));
    }
    Ok(())
}

pub(super) struct Capture {
    /// The kernels, copies and fills, in their order.
    pub nodes: Vec<Node>,
    pub allocations: Vec<Range<Pointer>>,
    pub result: (Pointer, DType, Shape),
    /// While it lives, no other capture gets its addresses.
    _graph: Nodes,
}

impl Capture {
    /// `body` gives a contiguous tensor.
    pub fn of(
        device: &CudaDevice,
        body: &dyn Fn() -> Result<Tensor>,
    ) -> std::result::Result<Self, Unrecorded> {
        let stream = device.cuda_stream();
        let _capturing = CAPTURES.read().unwrap_or_else(PoisonError::into_inner);
        let open = OpenCapture::begin(&stream)?;
        // In a broken capture, candle panics when it copies something that it has uploaded.
        let result = catch_unwind(AssertUnwindSafe(|| -> Result<_> {
            let result = body()?;
            Ok((Call::new(&stream)?.read(&result)?, result.dtype(), result.shape().clone()))
        }));
        let launches = launches::end(open.id);
        let graph = match open.end() {
            Err(DriverError(CUresult::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)) => {
                return Err(Unrecorded::Interrupted);
            }
            graph => Nodes::adopt(device, graph.w()?),
        };

        let result = result.unwrap_or_else(|panic| resume_unwind(panic));
        let chain = chain_of(&graph)?;
        let origins = launches.origins(&chain);
        let (mut work, mut allocations, mut frees) = (Vec::new(), Vec::new(), 0);
        for (node, origin) in chain.into_iter().zip(origins) {
            // SAFETY: the node is one of the live graph, and is asked for what its type has.
            match unsafe { query(|kind| sys::cuGraphNodeGetType(node, kind)) }? {
                CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEM_ALLOC => {
                    // SAFETY: as above.
                    let made = unsafe { query(|to| sys::cuGraphMemAllocNodeGetParams(node, to)) }?;
                    allocations.push(made.dptr..made.dptr + made.bytesize as Pointer);
                }
                CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEM_FREE => frees += 1,
                _ if origin == Origin::Fused => {}
                kind => work.push((node, kind, origin)),
            }
        }
        if frees < allocations.len() {
            return Err(Unrecorded::KeptTensor);
        }
        // SAFETY: the nodes stay with their graph.
        let nodes =
            work.into_iter().map(|(node, kind, origin)| unsafe { Node::read(node, kind, origin) });
        let nodes = nodes.collect::<Result<_>>()?;
        Ok(Self { result: result?, nodes, allocations, _graph: graph })
    }
}

/// The nodes of a graph that is one chain, from its start.
fn chain_of(graph: &Nodes) -> Result<Vec<CUgraphNode>> {
    let (mut nodes, mut edges, mut roots, mut root) = (0, 0, 1, null_mut());
    // SAFETY: the graph is alive, and each list has room for its count.
    let next: HashMap<_, _> = unsafe {
        let (graph, none) = (graph.handle(), null_mut());
        sys::cuGraphGetNodes(graph, none, &mut nodes).result().w()?;
        sys::cuGraphGetRootNodes(graph, &mut root, &mut roots).result().w()?;
        sys::cuGraphGetEdges_v2(graph, none, none, null_mut(), &mut edges).result().w()?;
        let (mut from, mut to) = (vec![null_mut(); edges], vec![null_mut(); edges]);
        let mut kinds = vec![std::mem::zeroed(); edges];
        if edges > 0 {
            let (from, to, kinds) = (from.as_mut_ptr(), to.as_mut_ptr(), kinds.as_mut_ptr());
            sys::cuGraphGetEdges_v2(graph, from, to, kinds, &mut edges).result().w()?;
        }
        from.into_iter().zip(to).collect()
    };
    let first = (nodes > 0).then_some(root);
    let chain: Vec<_> = std::iter::successors(first, |node| next.get(node).copied()).collect();
    if chain.len() != nodes {
        bail!("it queued work on several streams")
    }
    Ok(chain)
}

/// Ends its capture even after a panic, or the stream would be of no further use.
struct OpenCapture<'a> {
    stream: &'a CudaStream,
    id: u64,
}

impl<'a> OpenCapture<'a> {
    fn begin(stream: &'a CudaStream) -> Result<Self> {
        stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED).w()?;
        Ok(Self { stream, id: launches::begin(stream) })
    }

    fn end(self) -> std::result::Result<sys::CUgraph, DriverError> {
        std::mem::ManuallyDrop::new(self).close()
    }

    fn close(&self) -> std::result::Result<sys::CUgraph, DriverError> {
        // cudarc would report the frees that failed in a broken capture to its next caller.
        let _ = self.stream.context().check_err();
        // SAFETY: this thread began the capture.
        unsafe { result::stream::end_capture(self.stream.cu_stream()) }
    }
}

impl Drop for OpenCapture<'_> {
    fn drop(&mut self) {
        launches::end(self.id);
        // SAFETY: nothing else has the graph.
        let _ = self.close().and_then(|graph| unsafe { result::graph::destroy(graph) });
    }
}
