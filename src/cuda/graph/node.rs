//! Reads the nodes of one graph, and appends them to another.

use super::launches::Origin;
use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::result;
use candle_core::cuda::cudarc::driver::sys::{self, CUgraphNode, CUgraphNodeType, CUresult};
use candle_core::{CudaDevice, Result, bail};
use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::ptr::{null, null_mut, without_provenance_mut};

/// The value that a call of the driver writes.
///
/// # Safety
///
/// If `call` succeeds, it has written a `T` over the zeros that it was given.
pub(super) unsafe fn query<T>(call: impl FnOnce(*mut T) -> CUresult) -> Result<T> {
    let mut value = MaybeUninit::zeroed();
    call(value.as_mut_ptr()).result().w()?;
    // SAFETY: the caller vouches for it.
    Ok(unsafe { value.assume_init() })
}

pub(super) struct Node {
    kind: Kind,
    /// All that may be an address: a kernel's arguments, or the ends of a copy or a fill.
    words: Vec<u64>,
}

enum Kind {
    Kernel(Kernel),
    Copy(sys::CUDA_MEMCPY3D),
    Fill(sys::CUDA_MEMSET_NODE_PARAMS),
}

struct Kernel {
    /// Has the launch's attributes, such as its cluster.
    captured: CUgraphNode,
    launch: sys::CUDA_KERNEL_NODE_PARAMS,
    /// Where each argument begins. cuBLAS passes one buffer, and has none.
    offsets: Vec<usize>,
    bytes: usize,
    origin: Origin,
}

impl Node {
    /// # Safety
    ///
    /// `node` has the type `kind`, and its graph outlives the result.
    pub unsafe fn read(node: CUgraphNode, kind: CUgraphNodeType, origin: Origin) -> Result<Self> {
        // SAFETY: each call suits the type of the node.
        unsafe {
            Ok(match kind {
                CUgraphNodeType::CU_GRAPH_NODE_TYPE_KERNEL => Self::read_kernel(node, origin)?,
                CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEMCPY => {
                    let copy = query(|to| sys::cuGraphMemcpyNodeGetParams(node, to))?;
                    let device = sys::CUmemorytype::CU_MEMORYTYPE_DEVICE;
                    if [copy.srcMemoryType, copy.dstMemoryType] != [device; 2] {
                        bail!("it copies to or from the host")
                    }
                    Self { words: vec![copy.srcDevice, copy.dstDevice], kind: Kind::Copy(copy) }
                }
                CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEMSET => {
                    let fill = query(|to| sys::cuGraphMemsetNodeGetParams(node, to))?;
                    Self { words: vec![fill.dst], kind: Kind::Fill(fill) }
                }
                _ => bail!("it queued a {kind:?}"),
            })
        }
    }

    /// # Safety
    ///
    /// As for [`Self::read`].
    unsafe fn read_kernel(captured: CUgraphNode, origin: Origin) -> Result<Self> {
        let (mut arguments, mut offsets) = (Vec::<u8>::new(), Vec::new());
        // SAFETY: the node has a pointer to each argument, or a list of keys and values that ends.
        let launch = unsafe {
            let launch = query(|to| sys::cuGraphKernelNodeGetParams_v2(captured, to))?;
            let mut append = |offset, start: *mut c_void, bytes| {
                arguments.resize(offset, 0);
                arguments.extend(std::slice::from_raw_parts(start.cast::<u8>(), bytes));
            };
            if launch.extra.is_null() {
                let (mut offset, mut bytes) = (0, 0);
                while sys::cuFuncGetParamInfo(launch.func, offsets.len(), &mut offset, &mut bytes)
                    == CUresult::CUDA_SUCCESS
                {
                    append(offset, *launch.kernelParams.add(offsets.len()), bytes);
                    offsets.push(offset);
                }
            } else {
                let pairs = (0..).map(|pair| launch.extra.add(2 * pair));
                let pairs = pairs.take_while(|&key| !(*key).is_null());
                let values: Vec<_> = pairs.map(|key| ((*key).addr() as u32, *key.add(1))).collect();
                match values[..] {
                    [(BUFFER, buffer), (SIZE, size)] | [(SIZE, size), (BUFFER, buffer)] => {
                        append(0, buffer, *size.cast::<usize>())
                    }
                    _ => bail!("a kernel has arguments of an unknown form"),
                }
            }
            launch
        };
        let kind =
            Kind::Kernel(Kernel { captured, launch, offsets, bytes: arguments.len(), origin });
        Ok(Self { kind, words: bytemuck::pod_collect_to_vec(&arguments) })
    }

    pub fn name(&self) -> String {
        let Kind::Kernel(Kernel { launch, .. }) = &self.kind else {
            return "a copy or fill".into();
        };
        // SAFETY: the function is loaded, and its name is a C string.
        let name =
            unsafe { query(|to| sys::cuFuncGetName(to, launch.func)).map(|at| CStr::from_ptr(at)) };
        format!("the kernel {}", name.unwrap_or_default().to_string_lossy())
    }

    /// All that is no address.
    fn extent(&self) -> Vec<usize> {
        match &self.kind {
            Kind::Kernel(Kernel { launch: on, bytes, .. }) => {
                let grid = [on.gridDimX, on.gridDimY, on.gridDimZ, on.sharedMemBytes];
                let sizes = grid.into_iter().chain([on.blockDimX, on.blockDimY, on.blockDimZ]);
                sizes.map(|size| size as usize).chain([on.func.addr(), *bytes]).collect()
            }
            Kind::Copy(copy) => vec![copy.WidthInBytes, copy.Height, copy.Depth],
            Kind::Fill(fill) => vec![fill.width, fill.height, fill.pitch, fill.value as usize],
        }
    }

    /// Whether this is a copy from memory that was allocated before the captures.
    pub fn copies_outside_memory(&self, twin: &Self) -> bool {
        matches!(self.kind, Kind::Copy(_)) && self.words.first() == twin.words.first()
    }

    /// Moves the addresses. `twin` is the node of the other capture. `None` if it does other work.
    pub fn relocate(&mut self, twin: &Self, to: impl Fn(u64, u64) -> Option<u64>) -> Option<()> {
        (self.extent() == twin.extent()).then_some(())?;
        // The structs of this crate's kernels have padding, which may hold anything.
        let has_padding =
            matches!(self.kind, Kind::Kernel(Kernel { origin: Origin::Own { .. }, .. }));
        for (word, &other) in self.words.iter_mut().zip(&twin.words) {
            *word = to(*word, other).or(has_padding.then_some(*word))?;
        }
        Some(())
    }
}

const BUFFER: u32 = sys::CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT;
const SIZE: u32 = sys::CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT;

/// A graph before it is made executable.
pub(super) struct Nodes {
    graph: sys::CUgraph,
    context: sys::CUcontext,
    /// The end of the chain, and whether it is a kernel.
    last: Option<(CUgraphNode, bool)>,
}

impl Nodes {
    pub fn new(device: &CudaDevice) -> Result<Self> {
        // SAFETY: the call only writes the handle.
        Ok(Self::adopt(device, unsafe { query(|graph| sys::cuGraphCreate(graph, 0)) }?))
    }

    pub fn adopt(device: &CudaDevice, graph: sys::CUgraph) -> Self {
        Self { graph, context: device.cuda_stream().context().cu_ctx(), last: None }
    }

    pub fn handle(&self) -> sys::CUgraph {
        self.graph
    }

    pub fn append(&mut self, Node { kind, words }: &mut Node) -> Result<()> {
        let Self { graph, context, last } = *self;
        // SAFETY: the driver copies what it is given, and each node is as it was captured but for
        // its addresses.
        let added = unsafe {
            match *kind {
                Kind::Kernel(ref kernel) => kernel.add_to(graph, words)?,
                Kind::Copy(mut copy) => {
                    (copy.srcDevice, copy.dstDevice) = (words[0], words[1]);
                    query(|to| sys::cuGraphAddMemcpyNode(to, graph, null(), 0, &copy, context))?
                }
                Kind::Fill(mut fill) => {
                    fill.dst = words[0];
                    query(|to| sys::cuGraphAddMemsetNode(to, graph, null(), 0, &fill, context))?
                }
            }
        };
        self.last = Some((added, matches!(kind, Kind::Kernel(_))));
        let Some((previous, follows_kernel)) = last else { return Ok(()) };
        let mut edge =
            sys::CUgraphEdgeData { from_port: 0, to_port: 0, type_: 0, reserved: [0; 5] };
        if follows_kernel
            && matches!(
                kind,
                Kind::Kernel(Kernel { origin: Origin::Own { is_dependent: true }, .. })
            )
        {
            edge.from_port = sys::CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC as u8;
            edge.type_ = sys::CUgraphDependencyType::CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC as u8;
        }
        // SAFETY: both nodes are in the graph.
        unsafe { sys::cuGraphAddDependencies_v2(graph, &previous, &added, &edge, 1) }.result().w()
    }

    pub fn instantiate(&self) -> Result<sys::CUgraphExec> {
        // SAFETY: the graph is alive.
        unsafe { query(|executable| sys::cuGraphInstantiateWithFlags(executable, self.graph, 0)) }
    }
}

impl Drop for Nodes {
    fn drop(&mut self) {
        // SAFETY: an executable graph is a copy, and does not need this one.
        let _ = unsafe { result::graph::destroy(self.graph) };
    }
}

impl Kernel {
    /// # Safety
    ///
    /// `words` are this kernel's arguments, and its capture is alive.
    unsafe fn add_to(&self, graph: sys::CUgraph, words: &mut [u64]) -> Result<CUgraphNode> {
        let (start, mut bytes) = (words.as_mut_ptr().cast::<c_void>(), self.bytes);
        let mut each: Vec<_> = self.offsets.iter().map(|&at| start.wrapping_byte_add(at)).collect();
        let key = |key: u32| without_provenance_mut(key as usize);
        let mut whole = [key(BUFFER), start, key(SIZE), (&raw mut bytes).cast(), null_mut()];
        let mut launch = self.launch;
        if launch.extra.is_null() {
            launch.kernelParams = each.as_mut_ptr();
        } else {
            launch.extra = whole.as_mut_ptr();
        }
        // SAFETY: the driver copies the arguments.
        unsafe {
            let node = query(|to| sys::cuGraphAddKernelNode_v2(to, graph, null(), 0, &launch))?;
            sys::cuGraphKernelNodeCopyAttributes(node, self.captured).result().w()?;
            Ok(node)
        }
    }
}
