//! One stream capture, read back as a list of nodes.

use super::Unrecorded;
use super::node::{Node, Nodes, query};
use crate::cuda::abi::Pointer;
use crate::cuda::call::Call;
use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::sys::{self, CUgraphNode, CUgraphNodeType, CUresult};
use candle_core::cuda::cudarc::driver::{CudaStream, DriverError, result};
use candle_core::{CudaDevice, DType, Result, Shape, Tensor, bail};
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::ptr::{null, null_mut};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// The kernels that one of this crate's launchers queued. A capture forgets that a launch was
/// dependent if an allocation comes before it.
struct OwnLaunch {
    /// The last node of the capture before and after, by address.
    ends: [usize; 2],
    is_dependent: bool,
}

/// For each open capture of this module, by the driver's id.
fn own_launches() -> MutexGuard<'static, BTreeMap<u64, Vec<OwnLaunch>>> {
    static LAUNCHES: Mutex<BTreeMap<u64, Vec<OwnLaunch>>> = Mutex::new(BTreeMap::new());
    LAUNCHES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Calls `launch`, which queues only this crate's kernels.
pub(in crate::cuda) fn note_own_launches<T>(
    stream: &CudaStream,
    is_dependent: bool,
    launch: impl FnOnce() -> T,
) -> T {
    let (before, outcome) = (open_capture(stream), launch());
    if let Some((id, before)) = before
        && let (Some(launches), Some((_, after))) =
            (own_launches().get_mut(&id), open_capture(stream))
    {
        launches.push(OwnLaunch { ends: [before, after], is_dependent });
    }
    outcome
}

/// Whether this module is capturing the stream.
pub(super) fn is_open(stream: &CudaStream) -> bool {
    open_capture(stream).is_some_and(|(id, _)| own_launches().contains_key(&id))
}

/// The id of the stream's capture, and the address of its last node.
fn open_capture(stream: &CudaStream) -> Option<(u64, usize)> {
    let (mut id, mut last, mut edges, mut count) = (0, null(), null(), 0);
    // SAFETY: the call only writes its answers, and `last` then has `count` nodes.
    unsafe {
        let status = query(|status| {
            let (stream, graph) = (stream.cu_stream(), null_mut());
            sys::cuStreamGetCaptureInfo_v3(
                stream, status, &mut id, graph, &mut last, &mut edges, &mut count,
            )
        });
        (status.ok()? == sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE)
            .then(|| (id, if count == 0 { 0 } else { (*last).addr() }))
    }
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
        let open = OpenCapture::begin(&stream)?;
        let result = body().and_then(|result| {
            Ok((Call::new(&stream)?.read(&result)?, result.dtype(), result.shape().clone()))
        });
        let launches = own_launches().remove(&open.id).unwrap_or_default();
        let graph = match open.end() {
            Err(DriverError(CUresult::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)) => {
                return Err(Unrecorded::Interrupted);
            }
            graph => Nodes::adopt(device, graph.w()?),
        };

        let chain = chain_of(&graph)?;
        let own = own_nodes(&chain, &launches);
        let (mut work, mut allocations, mut frees) = (Vec::new(), Vec::new(), 0);
        for (node, own) in chain.into_iter().zip(own) {
            // SAFETY: the node is one of the live graph, and is asked for what its type has.
            match unsafe { query(|kind| sys::cuGraphNodeGetType(node, kind)) }? {
                CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEM_ALLOC => {
                    // SAFETY: as above.
                    let made = unsafe { query(|to| sys::cuGraphMemAllocNodeGetParams(node, to)) }?;
                    allocations.push(made.dptr..made.dptr + made.bytesize as Pointer);
                }
                CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEM_FREE => frees += 1,
                kind => work.push((node, kind, own)),
            }
        }
        if frees < allocations.len() {
            return Err(Unrecorded::KeptTensor);
        }
        // SAFETY: the nodes stay with their graph.
        let nodes =
            work.into_iter().map(|(node, kind, own)| unsafe { Node::read(node, kind, own) });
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

/// For each node that this crate launched, whether that launch was dependent.
fn own_nodes(chain: &[CUgraphNode], launches: &[OwnLaunch]) -> Vec<Option<bool>> {
    let count_through: HashMap<_, _> = chain.iter().map(|node| node.addr()).zip(1..).collect();
    let mut own = vec![None; chain.len()];
    for launch in launches {
        let [start, end] = launch.ends.map(|node| count_through.get(&node).copied().unwrap_or(0));
        own[start..end].fill(Some(launch.is_dependent));
    }
    own
}

/// Ends its capture even after a panic, or the stream would be of no further use.
struct OpenCapture<'a> {
    stream: &'a CudaStream,
    id: u64,
}

impl<'a> OpenCapture<'a> {
    fn begin(stream: &'a CudaStream) -> Result<Self> {
        stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED).w()?;
        let id = open_capture(stream).map_or(0, |(id, _)| id);
        own_launches().insert(id, Vec::new());
        Ok(Self { stream, id })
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
        own_launches().remove(&self.id);
        // SAFETY: nothing else has the graph.
        let _ = self.close().and_then(|graph| unsafe { result::graph::destroy(graph) });
    }
}
