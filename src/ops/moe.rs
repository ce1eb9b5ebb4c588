//! The MLP engine on routed tokens: routing, the experts and their weighted sum, as one op.

use super::host::{self, Locked};
use super::route::RouterInput;
use super::{Mlp, check};
use crate::cpu;
use crate::format::limits::MAX_TOP_K;
use crate::format::{Dispatch, Routing};
use crate::tensor::squeezed;
use candle_core::{CpuStorage, CustomOp2, DType, Device, Layout, Result, Shape, Tensor, bail};
#[cfg(feature = "cuda")]
use {crate::cuda, candle_core::CudaStorage};

/// Where the tokens of one call go, checked against their shape.
#[derive(Clone)]
pub(crate) enum Routes {
    Logits(RouterInput),
    /// Contiguous U32 ids and F32 weights, both `[.., top_k]`.
    Given {
        ids: Tensor,
        weights: Tensor,
    },
}

impl Routes {
    pub(crate) fn from_logits(
        x: &Tensor,
        logits: &Tensor,
        routing: &Routing,
        bias: Option<&Tensor>,
        device: &Device,
    ) -> Result<Self> {
        one_row_each("the router logits", logits, x)?;
        RouterInput::new(logits, routing, bias, device).map(Self::Logits)
    }

    pub(crate) fn given(
        x: &Tensor,
        ids: &Tensor,
        weights: &Tensor,
        device: &Device,
    ) -> Result<Self> {
        let top_k = one_row_each("the expert ids", ids, x)?;
        check::on_device("the expert ids", ids, device)?;
        if ids.dtype() != DType::U32 {
            bail!("the expert ids have dtype {:?}; expected U32", ids.dtype())
        }
        if !(1..=MAX_TOP_K).contains(&top_k) {
            bail!("the expert ids have shape {:?}; expected 1 to {MAX_TOP_K} a token", ids.dims())
        }
        if weights.dims() != ids.dims() {
            let (found, ids) = (weights.dims(), ids.dims());
            bail!("the routing weights have shape {found:?}; expected {ids:?}, as the ids have")
        }
        let weights = check::plain_input("the routing weights", weights, top_k, device)?;
        let weights = match weights.elem_count() {
            0 => weights,
            _ => weights.to_dtype(DType::F32)?,
        };
        Ok(Self::Given { ids: ids.contiguous()?, weights })
    }

    pub(crate) fn top_k(&self) -> usize {
        match self {
            Self::Logits(router) => router.routing.top_k,
            Self::Given { ids, .. } => ids.dims()[ids.rank() - 1],
        }
    }

    /// F32 weights and U32 ids, both `[.., top_k]`, for one or more tokens.
    pub(crate) fn weights_and_ids(&self) -> Result<(Tensor, Tensor)> {
        match self {
            Self::Logits(RouterInput { logits, routing, bias, .. }) => {
                super::route(logits, routing, bias.as_ref())
            }
            Self::Given { ids, weights } => Ok((weights.clone(), ids.clone())),
        }
    }
}

/// The width of `rows`, if it has a row for each token of `x`. Either may have its tokens on one
/// axis, but axes that differ otherwise are likely swapped, and would pair the wrong rows.
fn one_row_each(name: &str, rows: &Tensor, x: &Tensor) -> Result<usize> {
    let (count, width) = check::rows(name, rows.dims())?;
    let tokens = check::rows("x", x.dims())?.0;
    let [own, of_x] = [rows, x].map(|tensor| squeezed(&tensor.dims()[..tensor.rank() - 1]));
    if count != tokens || own != of_x && own.len().min(of_x.len()) > 1 {
        bail!(
            "{name} have shape {:?}; expected a row for each token of {:?}, on the same leading \
             axes or on one",
            rows.dims(),
            x.dims()
        )
    }
    Ok(width)
}

/// Weights a shared expert's output by `sigmoid(token . weight + bias)`.
#[derive(Clone, Debug)]
pub(crate) struct SharedGate {
    /// F32 `[hidden]`, on the layer's device.
    pub weight: Tensor,
    pub bias: f32,
}

/// What a layer's shared expert adds to the sum, besides the groups that [`Dispatch`] counts.
#[derive(Default)]
pub(crate) struct SharedExpert {
    /// The result of [`Mlp::forward_dense`] in [`partial_sum_dtype`], if it runs apart.
    pub output: Option<Tensor>,
    pub gate: Option<SharedGate>,
}

/// The dtype of values that are yet to be summed. F16 could overflow where the sum does not.
pub(crate) fn partial_sum_dtype(dtype: DType) -> DType {
    if dtype == DType::BF16 { dtype } else { DType::F32 }
}

impl Mlp {
    /// Sums the weighted outputs of the experts that `routes` names for each token of `x [.., H]`.
    pub(crate) fn forward_routed(
        &self,
        x: &Tensor,
        routes: &Routes,
        dispatch: Dispatch,
        shared: SharedExpert,
        dtype: DType,
    ) -> Result<Tensor> {
        let x = check::plain_input("x", x, self.hidden, &self.device)?;
        if x.elem_count() == 0 {
            return Tensor::zeros(x.dims(), dtype, &self.device);
        }
        let second = match routes {
            Routes::Logits(router) => &router.logits,
            Routes::Given { weights, .. } => weights,
        };
        let (mlp, routes) = (self.clone(), routes.clone());
        x.apply_op2(second, Routed { mlp, x: x.clone(), routes, dispatch, shared, dtype })
    }
}

/// Its inputs are the tokens, and the logits or the routing weights.
struct Routed {
    mlp: Mlp,
    x: Tensor,
    routes: Routes,
    dispatch: Dispatch,
    shared: SharedExpert,
    dtype: DType,
}

impl CustomOp2 for Routed {
    fn name(&self) -> &'static str {
        "candle-fp8 experts"
    }

    fn cpu_fwd(
        &self,
        x: &CpuStorage,
        x_layout: &Layout,
        second: &CpuStorage,
        second_layout: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        let (x, second) = (Locked::input(x, x_layout), Locked::input(second, second_layout));
        let routes = match &self.routes {
            Routes::Logits(router) => router.route_on_cpu(&second)?,
            Routes::Given { ids, .. } => {
                cpu::Routes { ids: host::words(ids)?, weights: second.slice()?.to_vec() }
            }
        };
        let SharedExpert { output, gate } = &self.shared;
        let weight = host::floats(gate.as_ref().map(|gate| &gate.weight))?;
        // Only this op has the shared expert's output, so no writer can be waiting for it.
        let output = output.as_ref().map(Locked::new);
        let shared = cpu::SharedExpert {
            output: output.as_ref().map(Locked::matrices).transpose()?,
            gate: weight.as_deref().zip(gate.as_ref().map(|gate| gate.bias)),
        };
        let out =
            self.mlp.on_cpu()?.forward_routed(&x.matrices()?, &routes, self.dispatch, &shared);
        Ok((host::float_storage(out, self.dtype), self.x.shape().clone()))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        let Self { mlp, x, routes, dispatch, shared, dtype } = self;
        let routes = match routes {
            Routes::Logits(router) => cuda::Routes::Logits(router.on_cuda()),
            Routes::Given { ids, weights } => cuda::Routes::Given { ids, weights },
        };
        let shared = cuda::SharedExpert {
            output: shared.output.as_ref(),
            gate: shared.gate.as_ref().map(|gate| (&gate.weight, gate.bias)),
        };
        let out = mlp.with_routed_on_cuda((x, *dispatch), |mlp, fetch| {
            mlp.forward_routed(x, &routes, *dispatch, &shared, *dtype, fetch)
        })?;
        Ok((out, x.shape().clone()))
    }
}
