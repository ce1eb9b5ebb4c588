//! A budget of GPU memory for routed experts, which then live in host memory.

use crate::format::OffloadUsage;
use candle_core::{Device, Result, Tensor, bail};
use std::fmt;
#[cfg(feature = "cuda")]
use {
    super::revision::note_offload,
    super::{Revision, check, with_bytes},
    crate::cuda,
    crate::format::{Dispatch, FusedActivation},
    crate::tensor::WeightStack,
    std::sync::Arc,
};

/// Keeps a model's routed experts and embeddings in host memory, and as many experts on the GPU as
/// a budget allows. Those that the latest tokens used most stay there, and the others cross the bus
/// when a token needs them, or [the CPU computes them](Self::set_cpu_share).
///
/// The layers that load with [`QuantConfig::with_offload`](crate::QuantConfig::with_offload) share
/// the budget. On the CPU it does nothing. Clones share everything, and the memory is freed with the
/// last of them and of the layers.
///
/// ```
/// use candle_core::{DType, Device};
/// use candle_fp8::{Checkpoint, MoeConfig, Offload, SparseMoe};
///
/// let (dir, device) = ("tests/data/mixtral-fp8-static", Device::Cpu);
/// // SAFETY: nothing changes the files while they are mapped.
/// let checkpoint = unsafe { Checkpoint::open(dir)? };
/// let offload = Offload::new(8 << 30, &device)?;
/// let quant = checkpoint.quant_config().with_offload(&offload);
/// let vb = checkpoint.var_builder(DType::BF16, &device).pp("model.layers.0.block_sparse_moe");
/// let moe = SparseMoe::load(&MoeConfig::from_dir(dir, 0)?, &quant, vb)?;
/// assert!(offload.usage()?.gpu_bytes <= 8 << 30);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Offload {
    #[cfg(feature = "cuda")]
    gpu: Option<OnGpu>,
    may_pin: bool,
}

#[cfg(feature = "cuda")]
#[derive(Clone, Debug)]
struct OnGpu {
    device: Device,
    backend: Arc<cuda::Offload>,
    /// Of the cache's memory, which graphs point into.
    revision: Arc<Revision>,
}

#[cfg(feature = "cuda")]
impl OnGpu {
    /// The backend, for work that may go into a graph.
    fn in_use(&self) -> &cuda::Offload {
        self.revision.note();
        note_offload(&self.backend);
        &self.backend
    }
}

#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
impl Offload {
    /// `gpu_bytes` is for the routed experts of all layers together, and must hold those of one.
    /// The memory is taken when a layer first runs.
    pub fn new(gpu_bytes: usize, device: &Device) -> Result<Self> {
        Ok(Self {
            #[cfg(feature = "cuda")]
            gpu: match device {
                Device::Cuda(gpu) => Some(OnGpu {
                    device: device.clone(),
                    backend: cuda::Offload::new(gpu, gpu_bytes)?.into(),
                    revision: Arc::default(),
                }),
                _ => None,
            },
            may_pin: true,
        })
    }

    /// With `false`, the system may swap the host memory out. Steps are then slower, as they are
    /// where memory cannot be pinned.
    pub fn with_pinned_memory(mut self, may_pin: bool) -> Self {
        self.may_pin = may_pin;
        self
    }

    /// Changes the budget, and takes the memory at once. The cache starts anew, and graphs are
    /// recorded again. A budget that is too small is an error, and changes nothing.
    pub fn set_budget(&self, gpu_bytes: usize) -> Result<()> {
        #[cfg(feature = "cuda")]
        if let Some(OnGpu { backend, revision, .. }) = &self.gpu {
            return revision.advance(|| backend.set_budget(gpu_bytes));
        }
        Ok(())
    }

    /// Sets the share, from 0 to 1, of a decoding step's missing experts that the CPU computes. With
    /// `None`, the default, it follows from the measured rates of the CPU and the bus.
    ///
    /// The CPU adds in another order than the GPU does, so only with 0 are the results' last bits
    /// independent of where an expert is. The cache starts anew, and graphs are recorded again.
    pub fn set_cpu_share(&self, share: impl Into<Option<f32>>) -> Result<()> {
        let share = share.into();
        if let Some(share) = share.filter(|share| !(0. ..=1.).contains(share)) {
            bail!("the CPU's share of the missing experts is {share}; expected 0 to 1")
        }
        #[cfg(feature = "cuda")]
        if let Some(OnGpu { backend, revision, .. }) = &self.gpu {
            return revision.advance(|| backend.set_cpu_share(share));
        }
        Ok(())
    }

    /// Waits for the layers' work, since the GPU counts the hits.
    pub fn usage(&self) -> Result<OffloadUsage> {
        #[cfg(feature = "cuda")]
        if let Some(gpu) = &self.gpu {
            return gpu.backend.usage();
        }
        Ok(OffloadUsage::default())
    }

    /// Puts a contiguous matrix from the CPU into host memory that `device` reads.
    pub(crate) fn add_table(&self, table: &Tensor, device: &Device) -> Result<HostTable> {
        #[cfg(feature = "cuda")]
        if let Device::Cuda(cuda) = device {
            let (gpu, size) = (self.on(device)?, (table.dim(0)?, table.dtype()));
            check::float("the embeddings", table.dtype())?;
            if table.elem_count() == 0 {
                bail!("the embeddings have shape {:?}; expected no empty axis", table.dims())
            }
            let table =
                with_bytes(table, |bytes| cuda::HostTable::new(cuda, bytes, size, self.may_pin))??;
            let (bytes, table) = (table.bytes(), gpu.backend.add_table(table));
            return Ok(HostTable { gpu: gpu.clone(), table, bytes });
        }
        bail!("the embeddings are for {device:?}; expected a CUDA device")
    }
}

#[cfg(feature = "cuda")]
impl Offload {
    fn on(&self, device: &Device) -> Result<&OnGpu> {
        match &self.gpu {
            Some(gpu) if gpu.device.same_device(device) => Ok(gpu),
            _ => bail!("the `Offload` is for another device; expected the layer's {device:?}"),
        }
    }
}

impl fmt::Debug for Offload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Offload").field("may_pin", &self.may_pin).finish_non_exhaustive()
    }
}

/// Says that the experts of a layer are to be offloaded.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "cuda"), expect(dead_code))]
pub(crate) struct Offloading<'a> {
    pub offload: &'a Offload,
    /// The layer's path in its checkpoint, which tells its place among the others.
    pub name: &'a str,
    /// How many of the last experts are parts of a shared one.
    pub shared: usize,
}

/// One layer's experts in an [`Offload`].
#[cfg(feature = "cuda")]
#[derive(Debug)]
pub(super) struct HostExperts {
    gpu: OnGpu,
    layer: usize,
    pub bytes: usize,
}

#[cfg(feature = "cuda")]
impl HostExperts {
    pub fn new(
        Offloading { offload, name, shared }: Offloading,
        stacks: [&WeightStack; 2],
        activation: FusedActivation,
        device: &Device,
    ) -> Result<Self> {
        let (gpu, cuda) = (offload.on(device)?.clone(), device.as_cuda_device()?);
        let experts =
            cuda::HostExperts::pack(cuda, stacks, activation, (name, shared), offload.may_pin)?;
        let bytes = experts.bytes();
        let layer = gpu.revision.advance(|| gpu.backend.add_layer(experts))?;
        Ok(Self { gpu, layer, bytes })
    }

    pub fn with_layer<T>(
        &self,
        call: (usize, Dispatch),
        run: impl FnOnce(&cuda::Mlp, Option<cuda::Fetch>) -> Result<T>,
    ) -> Result<T> {
        self.gpu.in_use().with_layer(self.layer, call, run)
    }
}

/// An embedding table in an [`Offload`].
#[derive(Clone, Debug)]
pub(crate) struct HostTable {
    #[cfg(feature = "cuda")]
    gpu: OnGpu,
    #[cfg(feature = "cuda")]
    table: Arc<cuda::HostTable>,
    pub bytes: usize,
}

#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
impl HostTable {
    /// `ids` is a contiguous U32 vector.
    pub(crate) fn rows(&self, ids: &Tensor) -> Result<Tensor> {
        #[cfg(feature = "cuda")]
        {
            check::on_device("the token ids", ids, &self.gpu.device)?;
            let rows = self.gpu.in_use().rows(&self.table, ids)?;
            Ok(super::from_cuda(rows, (ids.elem_count(), self.table.cols())))
        }
        #[cfg(not(feature = "cuda"))]
        Err(candle_core::Error::NotCompiledWithCudaSupport)
    }
}
