//! A whole layer of experts as one op, for routed tokens and for the masked layout.

use super::host::{self, Locked, LockedOperand};
use super::projection::joinable;
use super::route::RouterInput;
use super::{Overlap, check};
use crate::cpu;
use crate::format::{Gate, InputRounding, Routing};
use crate::tensor::Operand;
use candle_core::{
    CpuStorage, CustomOp1, CustomOp2, DType, Device, Layout, Result, Shape, Tensor, bail,
};
use std::sync::Arc;
#[cfg(feature = "cuda")]
use {crate::cuda, candle_core::CudaStorage};

/// One expert: `down(gate(gate x) * up x)`. `gate` and `up` are `[I, H]` and `down` is `[H, I]`.
#[derive(Clone, Debug)]
pub(crate) struct ExpertWeights {
    pub gate: Operand,
    pub up: Operand,
    pub down: Operand,
}

/// The experts of one layer, packed for one device. Clones share them.
#[derive(Clone, Debug)]
pub(crate) struct Experts {
    packed: Arc<Packed>,
    device: Device,
    count: usize,
    hidden: usize,
}

#[derive(Debug)]
enum Packed {
    Cpu(Box<cpu::Experts>),
    #[cfg(feature = "cuda")]
    Cuda(Box<cuda::Experts>),
}

impl Packed {
    fn on_cpu(&self) -> Result<&cpu::Experts> {
        match self {
            Self::Cpu(experts) => Ok(experts),
            #[cfg(feature = "cuda")]
            Self::Cuda(_) => bail!("x is on the CPU; expected it on the weights' GPU"),
        }
    }

    #[cfg(feature = "cuda")]
    fn on_cuda(&self) -> Result<&cuda::Experts> {
        match self {
            Self::Cuda(experts) => Ok(experts),
            Self::Cpu(_) => bail!("x is on a GPU; expected it on the CPU, with the weights"),
        }
    }
}

impl Experts {
    /// All gates and ups must satisfy [`super::Projection::can_join`], and so must all downs.
    pub(crate) fn new(
        experts: &[ExpertWeights],
        gate: Gate,
        gate_up_input: InputRounding,
        down_input: InputRounding,
        device: &Device,
    ) -> Result<Self> {
        let count = experts.len();
        check::supported(device)?;
        check::expert_count("the layer", count)?;
        check::rounding(&gate_up_input, count)?;
        check::rounding(&down_input, count)?;
        // Gate and up of expert 0, then of expert 1, and so on.
        let gate_ups = experts.iter().flat_map(|expert| [&expert.gate, &expert.up]);
        let gate_ups = joinable("gate or up weight", gate_ups)?;
        let downs = joinable("down weight", experts.iter().map(|expert| &expert.down))?;
        let (width, hidden) = (gate_ups[0].dims()[0], gate_ups[0].dims()[1]);
        let expected = [[width, hidden], [width, hidden], [hidden, width]];
        for (index, ExpertWeights { gate, up, down }) in experts.iter().enumerate() {
            let found = [gate, up, down].map(Operand::dims);
            if found != expected {
                bail!("expert {index} has gate, up and down of {found:?}; expected {expected:?}")
            }
        }
        let packed = match device {
            #[cfg(feature = "cuda")]
            Device::Cuda(device) => Packed::Cuda(Box::new(cuda::Experts::new(
                device,
                (&gate_ups, gate_up_input),
                (&downs, down_input),
                gate,
            )?)),
            _ => host::with_matrices(&[gate_ups, downs].concat(), |all| {
                let (gate_ups, downs) = all.split_at(2 * count);
                let experts = cpu::Experts::new(gate_ups, downs, gate, gate_up_input, down_input);
                Packed::Cpu(Box::new(experts))
            })?,
        };
        // Each host thread has a CUDA stream of its own, and any of them may use the layer next.
        device.synchronize()?;
        Ok(Self { packed: Arc::new(packed), device: device.clone(), count, hidden })
    }

    /// Routes `x [.., H]` by `logits [.., all experts]` and sums the weighted outputs, in `x`'s
    /// dtype. These are experts `first..` of the router's; the others add nothing.
    pub(crate) fn forward(
        &self,
        x: &Tensor,
        logits: &Tensor,
        routing: &Routing,
        bias: Option<&Tensor>,
        first: usize,
    ) -> Result<Tensor> {
        let x = check::plain_input("x", x, self.hidden, &self.device)?;
        let router = RouterInput::new(logits, routing, bias, &self.device)?;
        let tokens = x.elem_count() / self.hidden;
        if logits.elem_count() != tokens * router.experts {
            let (found, x) = (logits.dims(), x.dims());
            bail!("the router logits have shape {found:?}; expected a row for each token of {x:?}")
        }
        let needed = first.saturating_add(self.count);
        if router.experts < needed {
            bail!("the router logits cover {} experts; expected at least {needed}", router.experts)
        }
        if tokens == 0 {
            return x.zeros_like();
        }
        let logits = router.logits.clone();
        x.apply_op2(&logits, Routed { packed: self.packed.clone(), x: x.clone(), router, first })
    }

    /// Runs expert `e` on the first `counts[e]` rows of `x [E, M, H]`; zeros below them.
    /// An `x` that is already quantized is not rounded again.
    pub(crate) fn forward_masked(
        &self,
        x: &Operand,
        counts: &Tensor,
        dtype: DType,
        overlap: &Overlap,
    ) -> Result<Tensor> {
        check::float("the output", dtype)?;
        if !matches!(x.dims(), &[experts, _, _] if experts == self.count) {
            bail!("x has shape {:?}; expected [{}, m, {}]", x.dims(), self.count, self.hidden)
        }
        let counts = check::counts(counts, x.dims(), &self.device)?;
        overlap.check(self.count, &self.device)?;
        let x = check::input("x", x, self.hidden, &self.device)?;
        if x.dims()[1] == 0 {
            overlap.complete_all()?;
            return Tensor::zeros(x.dims(), dtype, &self.device);
        }
        let (packed, overlap) = (self.packed.clone(), overlap.clone());
        x.elements().clone().apply_op1(Masked { packed, x, counts, dtype, overlap })
    }

    /// Bytes that the packed weights take.
    pub(crate) fn weight_bytes(&self) -> usize {
        match &*self.packed {
            Packed::Cpu(experts) => experts.weight_bytes(),
            #[cfg(feature = "cuda")]
            Packed::Cuda(experts) => experts.weight_bytes(),
        }
    }
}

struct Routed {
    packed: Arc<Packed>,
    x: Tensor,
    router: RouterInput,
    /// The router's index of the first expert held here.
    first: usize,
}

impl CustomOp2 for Routed {
    fn name(&self) -> &'static str {
        "candle-fp8 experts"
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        let (x, routes) = (Locked::new(&self.x), self.router.route_on_cpu()?);
        let out = self.packed.on_cpu()?.forward(&x.matrices()?, &routes, self.first);
        Ok((host::float_storage(out, self.x.dtype()), self.x.shape().clone()))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        let out = self.packed.on_cuda()?.forward(&self.x, &self.router.on_cuda(), self.first)?;
        Ok((out, self.x.shape().clone()))
    }
}

struct Masked {
    packed: Arc<Packed>,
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

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        let (x, counts) =
            (LockedOperand::new(&self.x), host::counts(&self.counts, self.x.dims()[1])?);
        let out = self.packed.on_cpu()?.forward_masked(&x.matrices()?, &counts);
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
            self.packed.on_cuda()?.forward_masked(&self.x, &self.counts, self.dtype, &signals)?;
        Ok((out, self.x.dims().into()))
    }
}
