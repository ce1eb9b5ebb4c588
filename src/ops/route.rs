//! Router logits to experts and their weights.

use super::host::{self, Locked};
use super::{SideOutput, check, with_last};
use crate::cpu;
use crate::format::Routing;
use candle_core::{CpuStorage, CustomOp1, DType, Device, Layout, Result, Shape, Storage, Tensor};
#[cfg(feature = "cuda")]
use {crate::cuda, candle_core::CudaStorage};

/// F32 weights and U32 expert ids, both `[.., top_k]`, best first.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use candle_fp8::{Routing, ops};
///
/// let logits = Tensor::new(&[[0f32, 2., -1., 2.]], &Device::Cpu)?;
/// let (weights, ids) = ops::route(&logits, &Routing::top_k(2).with_renormalize(true), None)?;
/// assert_eq!(ids.to_vec2::<u32>()?, [[1, 3]]);
/// assert_eq!(weights.to_vec2::<f32>()?, [[0.5, 0.5]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn route(
    logits: &Tensor,
    routing: &Routing,
    bias: Option<&Tensor>,
) -> Result<(Tensor, Tensor)> {
    let device = logits.device();
    let router = RouterInput::new(logits, routing, bias, device)?;
    let shape = Shape::from(with_last(logits.dims(), routing.top_k));
    if shape.elem_count() == 0 {
        let empty = |dtype| Tensor::zeros(&shape, dtype, device);
        return Ok((empty(DType::F32)?, empty(DType::U32)?));
    }
    let ids = SideOutput::default();
    let weights = router.logits.clone().apply_op1(Route { router, shape, ids: ids.clone() })?;
    Ok((weights, ids.get()?))
}

/// All that decides where tokens go, checked.
#[derive(Clone)]
pub(crate) struct RouterInput {
    /// Contiguous `[.., experts]`.
    pub logits: Tensor,
    pub routing: Routing,
    /// F32 `[experts]`.
    pub bias: Option<Tensor>,
}

impl RouterInput {
    pub(super) fn new(
        logits: &Tensor,
        routing: &Routing,
        bias: Option<&Tensor>,
        device: &Device,
    ) -> Result<Self> {
        let (_, experts) = check::rows("the router logits", logits.dims())?;
        routing.validate(experts)?;
        let bias = bias.map(|bias| check::vector("the correction bias", bias, experts, device));
        Ok(Self {
            bias: bias.transpose()?,
            logits: check::plain_input("the router logits", logits, experts, device)?,
            routing: *routing,
        })
    }

    pub(super) fn route_on_cpu(&self, logits: &Locked) -> Result<cpu::Routes> {
        let bias = host::floats(self.bias.as_ref())?;
        Ok(cpu::route(&logits.matrices()?, &self.routing, bias.as_deref()))
    }

    #[cfg(feature = "cuda")]
    pub(super) fn on_cuda(&self) -> cuda::Router<'_> {
        let Self { logits, routing, bias } = self;
        cuda::Router {
            logits,
            experts: logits.dims()[logits.rank() - 1],
            routing: *routing,
            bias: bias.as_ref(),
        }
    }
}

/// Returns the weights.
struct Route {
    router: RouterInput,
    shape: Shape,
    ids: SideOutput,
}

impl CustomOp1 for Route {
    fn name(&self) -> &'static str {
        "candle-fp8 route"
    }

    fn cpu_fwd(&self, logits: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let routes = self.router.route_on_cpu(&Locked::input(logits, layout))?;
        self.ids.set(Storage::Cpu(CpuStorage::U32(routes.ids)), &self.shape);
        Ok((CpuStorage::F32(routes.weights), self.shape.clone()))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(&self, logits: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        let (weights, ids) = self.router.on_cuda().run(&logits.device)?;
        self.ids.set(Storage::Cuda(ids), &self.shape);
        Ok((weights, self.shape.clone()))
    }
}
