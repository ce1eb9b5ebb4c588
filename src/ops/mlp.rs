//! The MLP engine: two grouped products with the activation between them, as one op.
//!
//! Dense and masked input are here, and routed tokens in `moe.rs`.

use super::host::{self, Locked};
use super::projection::joinable;
use super::{Offloading, Overlap, check};
use crate::cpu;
use crate::format::FusedActivation;
use crate::tensor::{Operand, WeightStack};
use candle_core::{CpuStorage, CustomOp1, DType, Device, Layout, Result, Shape, Tensor, bail};
use std::sync::Arc;
#[cfg(feature = "cuda")]
use {super::offload::HostExperts, crate::cuda, crate::format::Dispatch, candle_core::CudaStorage};

/// The experts of one layer, packed for one device. A dense MLP is one expert. Clones share them.
#[derive(Clone, Debug)]
pub(crate) struct Mlp {
    packed: Arc<Packed>,
    pub(super) device: Device,
    experts: usize,
    pub(super) hidden: usize,
}

#[derive(Debug)]
enum Packed {
    Cpu(Box<cpu::Mlp>),
    #[cfg(feature = "cuda")]
    Cuda(Box<cuda::Mlp>),
    /// For routed tokens only.
    #[cfg(feature = "cuda")]
    Offloaded(HostExperts),
}

impl Mlp {
    /// `gate_up` has each expert's gate, if `activation` takes one, and then its up. They are
    /// `[width, hidden]`, and the weights of `down` are `[hidden, width]`.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub(crate) fn new(
        gate_up: WeightStack,
        down: WeightStack,
        activation: FusedActivation,
        device: &Device,
        offloading: Option<Offloading>,
    ) -> Result<Self> {
        let experts = down.weights.len();
        check::supported(device)?;
        let checked = |name, stack: WeightStack| -> Result<_> {
            check::rounding(&stack.input, experts)?;
            Ok(WeightStack { weights: joinable(name, stack.weights.iter())?, ..stack })
        };
        let (gate_up, down) =
            (checked("gate or up weight", gate_up)?, checked("down weight", down)?);
        let (hidden, width) = (down.weights[0].dims()[0], down.weights[0].dims()[1]);
        let all_are = |stack: &WeightStack, dims: [usize; 2]| {
            stack.weights.iter().all(|weight| weight.dims() == dims)
        };
        let has_all = gate_up.weights.len() == experts * activation.inputs();
        if !(has_all && all_are(&gate_up, [width, hidden]) && all_are(&down, [hidden, width])) {
            bail!(
                "the experts differ in shape; expected a width of {width} and a hidden size of {hidden}"
            )
        }
        let packed = match device {
            #[cfg(feature = "cuda")]
            Device::Cuda(_) if let Some(to) = offloading => {
                Packed::Offloaded(HostExperts::new(to, [&gate_up, &down], activation, device)?)
            }
            #[cfg(feature = "cuda")]
            Device::Cuda(device) => {
                Packed::Cuda(Box::new(cuda::Mlp::new(device, &gate_up, &down, activation)?))
            }
            _ => {
                let (gate_up, down) =
                    (host::linear(gate_up, experts)?, host::linear(down, experts)?);
                Packed::Cpu(Box::new(cpu::Mlp::new(gate_up, down, activation)))
            }
        };
        // Each host thread has a CUDA stream of its own, and any of them may use the layer next.
        device.synchronize()?;
        Ok(Self { packed: Arc::new(packed), device: device.clone(), experts, hidden })
    }

    /// Runs the first expert on all of `x [.., hidden]`.
    pub(crate) fn forward_dense(&self, x: &Tensor, dtype: DType) -> Result<Tensor> {
        check::float("the output", dtype)?;
        let x = check::plain_input("x", x, self.hidden, &self.device)?;
        if x.elem_count() == 0 {
            return Tensor::zeros(x.dims(), dtype, &self.device);
        }
        x.clone().apply_op1(Dense { mlp: self.clone(), x, dtype })
    }

    /// Runs expert `e` on the first `counts[e]` rows of `x [E, M, hidden]`; zeros below them.
    /// An `x` that is already quantized is not rounded again.
    pub(crate) fn forward_masked(
        &self,
        x: &Operand,
        counts: &Tensor,
        dtype: DType,
        overlap: &Overlap,
    ) -> Result<Tensor> {
        check::float("the output", dtype)?;
        if !matches!(x.dims(), &[experts, _, _] if experts == self.experts) {
            bail!("x has shape {:?}; expected [{}, m, {}]", x.dims(), self.experts, self.hidden)
        }
        let counts = check::counts(counts, x.dims(), &self.device)?;
        overlap.check(self.experts, &self.device)?;
        let x = check::input("x", x, self.hidden, &self.device)?;
        if x.dims()[1] == 0 {
            overlap.complete_all()?;
            return Tensor::zeros(x.dims(), dtype, &self.device);
        }
        let (mlp, overlap) = (self.clone(), overlap.clone());
        x.elements().clone().apply_op1(Masked { mlp, x, counts, dtype, overlap })
    }

    /// Bytes that the packed weights take.
    pub(crate) fn weight_bytes(&self) -> usize {
        match &*self.packed {
            Packed::Cpu(mlp) => mlp.weight_bytes(),
            #[cfg(feature = "cuda")]
            Packed::Cuda(mlp) => mlp.weight_bytes(),
            #[cfg(feature = "cuda")]
            Packed::Offloaded(experts) => experts.bytes,
        }
    }

    pub(super) fn on_cpu(&self) -> Result<&cpu::Mlp> {
        match &*self.packed {
            Packed::Cpu(mlp) => Ok(mlp),
            #[cfg(feature = "cuda")]
            Packed::Cuda(_) | Packed::Offloaded(_) => {
                bail!("x is on the CPU; expected it on the weights' GPU")
            }
        }
    }

    #[cfg(feature = "cuda")]
    pub(super) fn on_cuda(&self) -> Result<&cuda::Mlp> {
        match &*self.packed {
            Packed::Cuda(mlp) => Ok(mlp),
            Packed::Cpu(_) => bail!("x is on a GPU; expected it on the CPU, with the weights"),
            Packed::Offloaded(_) => bail!("the experts are in host memory; expected routed tokens"),
        }
    }

    /// [`Self::on_cuda`] for the routed tokens `x`, whose experts may have to be fetched.
    #[cfg(feature = "cuda")]
    pub(super) fn with_routed_on_cuda<T>(
        &self,
        (x, dispatch): (&Tensor, Dispatch),
        run: impl FnOnce(&cuda::Mlp, Option<cuda::Fetch>) -> Result<T>,
    ) -> Result<T> {
        match &*self.packed {
            Packed::Offloaded(experts) => {
                experts.with_layer((x.elem_count() / self.hidden, dispatch), run)
            }
            _ => run(self.on_cuda()?, None),
        }
    }
}

struct Dense {
    mlp: Mlp,
    x: Tensor,
    dtype: DType,
}

impl CustomOp1 for Dense {
    fn name(&self) -> &'static str {
        "candle-fp8 mlp"
    }

    fn cpu_fwd(&self, x: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let out = self.mlp.on_cpu()?.forward_dense(&Locked::input(x, layout).matrices()?);
        Ok((host::float_storage(out, self.dtype), self.x.shape().clone()))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        Ok((self.mlp.on_cuda()?.forward_dense(&self.x, self.dtype)?, self.x.shape().clone()))
    }
}

struct Masked {
    mlp: Mlp,
    x: Operand,
    /// U32 or I32 `[E]`.
    counts: Tensor,
    dtype: DType,
    overlap: Overlap,
}

impl CustomOp1 for Masked {
    fn name(&self) -> &'static str {
        "candle-fp8 masked experts"
    }

    fn cpu_fwd(&self, x: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let (mlp, counts) = (self.mlp.on_cpu()?, host::counts(&self.counts, self.x.dims()[1])?);
        let out = host::with_input(&self.x, x, layout, |x| mlp.forward_masked(x, &counts))?;
        self.overlap.complete_all()?;
        Ok((host::float_storage(out, self.dtype), self.x.dims().into()))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        let signals = cuda::Signals {
            sm_limit: self.overlap.sm_limit,
            completed: self.overlap.completed.as_ref(),
            start_event: self.overlap.start_event.as_deref(),
        };
        let out =
            self.mlp.on_cuda()?.forward_masked(&self.x, &self.counts, self.dtype, &signals)?;
        Ok((out, self.x.dims().into()))
    }
}
