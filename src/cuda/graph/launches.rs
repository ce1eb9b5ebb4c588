//! What this crate's ops have launched into an open capture, and the fusion of two such launches.
//!
//! A small kernel, such as a norm, is *offered* to the op that comes next. If that op has a kernel
//! that does both jobs, it launches that one, and the graph leaves the small one out. The fused
//! kernel writes all that the two would, with the same bits, so no other op can tell.

use super::node::query;
use crate::cuda::abi;
use candle_core::Tensor;
use candle_core::cuda::cudarc::driver::CudaStream;
use candle_core::cuda::cudarc::driver::sys::{self, CUgraphNode, CUgraphNodeType};
use std::collections::{BTreeMap, HashMap};
use std::ptr::{null, null_mut};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Who queued a node.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    Foreign,
    /// A capture forgets that a launch was dependent if an allocation comes before it.
    Own {
        is_dependent: bool,
    },
    /// The next kernel does its work.
    Fused,
}

/// The arguments of a kernel that the next one may run as its prologue.
#[derive(Clone)]
pub(in crate::cuda) enum Prologue {
    Norm(abi::Norm),
    RopeAndCache(Box<abi::RopeAndCache>),
}

/// The kernels that one launcher queued.
struct Launch {
    /// The last node of the capture before and after, by address.
    ends: [usize; 2],
    origin: Origin,
    /// A product of one token that comes next should start beside it.
    invites_matvec: bool,
}

#[derive(Default)]
pub(super) struct Launches {
    all: Vec<Launch>,
    /// The last launch, with its inputs. Those are kept until after the next launch, which must not
    /// get their memory for its results.
    offer: Option<(Prologue, Vec<Tensor>)>,
}

impl Launches {
    /// Of each node of the capture.
    pub fn origins(&self, chain: &[CUgraphNode]) -> Vec<Origin> {
        let count_through: HashMap<_, _> = chain.iter().map(|node| node.addr()).zip(1..).collect();
        let mut origins = vec![Origin::Foreign; chain.len()];
        for Launch { ends, origin, .. } in &self.all {
            let [start, end] = ends.map(|node| count_through.get(&node).copied().unwrap_or(0));
            origins[start..end].fill(*origin);
        }
        origins
    }

    /// The last launch, unless other work lies between it and `node`.
    fn right_before(&self, mut node: CUgraphNode) -> Option<&Launch> {
        let launch = self.all.last()?;
        while node.addr() != launch.ends[1] {
            node = before_memory_node(node)?;
        }
        Some(launch)
    }
}

/// For each open capture of this module, by the driver's id.
fn by_capture() -> MutexGuard<'static, BTreeMap<u64, Launches>> {
    static LAUNCHES: Mutex<BTreeMap<u64, Launches>> = Mutex::new(BTreeMap::new());
    LAUNCHES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Gives the id of the capture that has just begun.
pub(super) fn begin(stream: &CudaStream) -> u64 {
    let id = open_capture(stream).map_or(0, |(id, _)| id);
    by_capture().insert(id, Launches::default());
    id
}

/// Comes before the capture's end, since it frees tensors.
pub(super) fn end(id: u64) -> Launches {
    let Launches { all, .. } = by_capture().remove(&id).unwrap_or_default();
    Launches { all, offer: None }
}

/// Calls `body` with the stream's launches and its last node, if this module is capturing it.
fn with_open<T>(
    stream: &CudaStream,
    body: impl FnOnce(&mut Launches, CUgraphNode) -> T,
) -> Option<T> {
    let (id, last) = open_capture(stream)?;
    by_capture().get_mut(&id).map(|launches| body(launches, last))
}

pub(super) fn is_open(stream: &CudaStream) -> bool {
    with_open(stream, |_, _| ()).is_some()
}

/// Calls `launch`, which queues only this crate's kernels.
pub(in crate::cuda) fn note_own_launches<T>(
    stream: &CudaStream,
    is_dependent: bool,
    launch: impl FnOnce() -> T,
) -> T {
    let (before, outcome) = (open_capture(stream), launch());
    if let Some((_, before)) = before {
        with_open(stream, |launches, after| {
            let (ends, origin) = ([before.addr(), after.addr()], Origin::Own { is_dependent });
            launches.all.push(Launch { ends, origin, invites_matvec: false });
            launches.offer.take()
        });
    }
    outcome
}

/// Offers the last launch, which is one kernel, to the next. `make` gives it and all that it reads.
pub(in crate::cuda) fn offer(stream: &CudaStream, make: impl FnOnce() -> (Prologue, Vec<Tensor>)) {
    with_open(stream, |launches, _| launches.offer.replace(make()));
}

/// The offer, unless other work has been queued since.
pub(in crate::cuda) fn offered(stream: &CudaStream) -> Option<Prologue> {
    with_open(stream, |launches, node| {
        let (prologue, _) = launches.offer.as_ref()?;
        launches.right_before(node).map(|_| prologue.clone())
    })?
}

/// The last launch does the work of the one before it too.
pub(in crate::cuda) fn note_fusion(stream: &CudaStream) {
    with_open(stream, |launches, _| {
        if let [.., offered, _] = &mut launches.all[..] {
            offered.origin = Origin::Fused;
        }
    });
}

pub(in crate::cuda) fn invite_matvec(stream: &CudaStream) {
    with_open(stream, |launches, _| {
        if let Some(last) = launches.all.last_mut() {
            last.invites_matvec = true;
        }
    });
}

pub(in crate::cuda) fn is_matvec_invited(stream: &CudaStream) -> bool {
    with_open(stream, |launches, node| Some(launches.right_before(node)?.invites_matvec))
        .flatten()
        .unwrap_or(false)
}

/// The one node before `node`, if that only allocates or frees.
fn before_memory_node(node: CUgraphNode) -> Option<CUgraphNode> {
    use CUgraphNodeType::{CU_GRAPH_NODE_TYPE_MEM_ALLOC, CU_GRAPH_NODE_TYPE_MEM_FREE};
    let (mut before, mut count) = ([null_mut(); 2], 2);
    // SAFETY: the node is one of an open capture, and each list has room for `count`.
    let kind = unsafe {
        let mut edges = [std::mem::zeroed(); 2];
        let (before, edges) = (before.as_mut_ptr(), edges.as_mut_ptr());
        sys::cuGraphNodeGetDependencies_v2(node, before, edges, &mut count).result().ok()?;
        query(|kind| sys::cuGraphNodeGetType(node, kind)).ok()?
    };
    let is_memory = matches!(kind, CU_GRAPH_NODE_TYPE_MEM_ALLOC | CU_GRAPH_NODE_TYPE_MEM_FREE);
    (is_memory && count == 1).then_some(before[0])
}

/// The id of the stream's capture, and its last node.
fn open_capture(stream: &CudaStream) -> Option<(u64, CUgraphNode)> {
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
            .then(|| (id, if count == 0 { null_mut() } else { *last }))
    }
}
