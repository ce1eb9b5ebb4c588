//! What an offload reports.

/// Where the weights of an [`Offload`](crate::Offload) are, and how well its cache has served since
/// its budget was set. The GPU's figures are zero until then, or until a layer first runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct OffloadUsage {
    /// The routed experts of all layers.
    pub experts: usize,
    /// How many of them the GPU keeps from one call to the next.
    pub cached_experts: usize,
    /// Of all experts and embeddings.
    pub host_bytes: usize,
    /// Of the cache, and of the buffers through which the other experts pass.
    pub gpu_bytes: usize,
    /// Whether all host memory is pinned. Otherwise copies are slower, and steps have no graphs.
    pub is_pinned: bool,
    /// Experts that a call used and found on the GPU. A layer that is there whole counts none.
    pub hits: u64,
    /// Experts that a call used, and that were only in host memory.
    pub misses: u64,
    /// The bytes of those.
    pub missed_bytes: u64,
    /// The misses that the CPU computed. The others came over the bus.
    pub computed_by_cpu: u64,
}
