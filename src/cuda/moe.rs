//! A MoE layer: a plan that sorts the rows by expert, the MLP's two GEMMs, and each token's sum.

use super::abi::{self, Pointer};
use super::call::Call;
use super::mlp::Mlp;
use super::offload::Fetch;
use super::problem::{GemmKernel, ProblemShape};
use super::route::Router;
use crate::format::Dispatch;
use candle_core::{CudaStorage, DType, Result, Tensor};

/// From this many rows of gate and up on, a sorted copy of FP8 tokens costs less than gathering
/// them for every tile.
const ROWS_WORTH_A_COPY: usize = 4096;

/// Where tokens go.
pub(crate) enum Routes<'a> {
    Logits(Router<'a>),
    /// U32 ids and F32 weights, both `[.., top_k]`.
    Given {
        ids: &'a Tensor,
        weights: &'a Tensor,
    },
}

/// What a layer's shared expert adds to the sum, besides the groups that [`Dispatch`] counts.
pub(crate) struct SharedExpert<'a> {
    /// Its output if it ran apart: BF16 for BF16 tokens, and otherwise F32.
    pub output: Option<&'a Tensor>,
    /// The F32 weight `[hidden]` and the bias of its gate.
    pub gate: Option<(&'a Tensor, f32)>,
}

impl Mlp {
    /// Sums the weighted outputs of each token's experts, into `dtype`. `fetch` brings those that
    /// are in host memory.
    pub fn forward_routed(
        &self,
        x: &Tensor,
        routes: &Routes,
        dispatch: Dispatch,
        shared: &SharedExpert,
        dtype: DType,
        fetch: Option<Fetch>,
    ) -> Result<CudaStorage> {
        let hidden = self.down.weights.rows();
        let tokens = x.elem_count() / hidden;
        let mut shape = ProblemShape::routed(tokens, dispatch);
        if matches!(routes, Routes::Given { .. }) {
            // The caller may name an expert more than once for a token.
            shape.group_rows = tokens * dispatch.top_k;
        }
        Call::produce(&self.device, (dtype, x.elem_count()), |call, out| {
            if tokens == 1
                && fetch.is_none()
                && let Some(matvecs) = self.matvecs(call, dispatch, x.dtype())
            {
                let out = abi::Output::new(out, dtype);
                return self.run_matvecs(call, matvecs, x, (routes, dispatch, shared), out);
            }
            let mut gemms = self.gemms(call, shape, None);
            let mut plan = routes.plan(call, tokens, dispatch)?;
            let row_type = if x.dtype() == DType::BF16 { DType::BF16 } else { DType::F32 };
            let rows = call.scratch(shape.rows * hidden * row_type.size_in_bytes());
            let cpu =
                fetch.as_ref().map_or(Ok(None), |fetch| fetch.cpu_experts(call, x, &plan, rows))?;
            gemms.tiles.list_by(call, |call, tiles, tile_count, tiling| {
                (plan.tiles, plan.tile_count) = (tiles, tile_count);
                (plan.tile_rows, plan.row_step) = (tiling.rows() as i32, tiling.row_step() as i32);
                // SAFETY: each array has an entry for every slot, and the list room for any routing.
                unsafe {
                    call.launch(abi::fp8_plan, &plan)?;
                    fetch.as_ref().map_or(Ok(()), |fetch| fetch.launch(call, &plan, cpu))
                }
            })?;
            let sorted = abi::Rows { groups: plan.groups, ..abi::Rows::all(shape.rows) };
            let (input, row_weights) =
                self.routed_tokens(call, x, &plan, sorted, gemms.kernels[0])?;

            // SAFETY: the tiles name sorted rows, of which there are at most `shape.rows`.
            unsafe {
                let inner = self.first_gemm(call, &gemms, input, sorted, row_weights, x.dtype())?;
                let out = abi::Output::new(rows, row_type);
                self.down.launch(call, gemms.kernels[1], &gemms.tiles, inner, out, None)?;
                cpu.map_or(Ok(()), |cpu| call.launch(abi::fp8_collect_experts, &cpu))?;
            }
            let combine = abi::Combine {
                rows,
                slot_row: plan.slot_row,
                weights: if dispatch.weight_on_input { 0 } else { plan.route.weights },
                shared_output: call.read_optional(shared.output)?,
                shared_gate: shared.gate_args(call, x)?,
                out,
                row_type: row_type.into(),
                dtype: dtype.into(),
                tokens: tokens as i32,
                top_k: plan.route.top_k,
                shared_experts: plan.shared_experts,
                cols: hidden as i32,
            };
            // SAFETY: the plan maps each slot to one of `rows` or to none, and `out` and the shared
            // expert's output are as large as `x`.
            unsafe { call.launch(abi::fp8_combine, &combine) }
        })
    }

    /// The first GEMM's token operand, and the routing weights that its epilogue has yet to apply.
    fn routed_tokens(
        &self,
        call: &mut Call,
        x: &Tensor,
        plan: &abi::Plan,
        sorted: abi::Rows,
        kernel: GemmKernel,
    ) -> Result<(abi::Tokens, Pointer)> {
        let abi::Plan { source_row, row_weights, slot_row, route, .. } = *plan;
        let quantizer = &self.gate_up.quantizer;
        let unsorted = abi::Rows::all(route.tokens as usize);
        let input = abi::InputRows::new(call.source(&x.into())?, unsorted);
        // A scheme's own rounding applies to the token after it is weighted.
        if quantizer.depends_on_group() || (row_weights != 0 && quantizer.must_round()) {
            let input =
                abi::InputRows { rows: abi::Rows { source_row, ..sorted }, row_weights, ..input };
            return Ok((quantizer.prepare(call, input, None, kernel, x.dtype())?, 0));
        }
        let sorts = call.tuning.sort.unwrap_or(self.gate_up.weights.rows() >= ROWS_WORTH_A_COPY);
        let tokens = match quantizer.fast_quantize(&input, kernel).filter(|_| sorts) {
            Some(quantize) => {
                let slots = (route.top_k + plan.shared_experts) as usize;
                // SAFETY: the plan fills `slot_row`.
                unsafe { quantize.scattering(slot_row, slots) }.launch(call)?
            }
            // A token is rounded once, and the GEMM gathers it.
            None => abi::Tokens {
                source_row,
                ..quantizer.prepare(call, input, None, kernel, x.dtype())?
            },
        };
        Ok((tokens, row_weights))
    }
}

impl Routes<'_> {
    /// A router's arguments have no room for its results.
    pub(super) fn args(&self, call: &mut Call, tokens: usize, top_k: usize) -> Result<abi::Route> {
        match self {
            Self::Logits(router) => router.args(call, 0, 0),
            Self::Given { ids, weights } => Ok(abi::Route {
                ids: call.read(ids)?,
                weights: call.read(weights)?,
                tokens: tokens as i32,
                top_k: top_k as i32,
                ..Default::default()
            }),
        }
    }

    /// The plan's arguments, but for its list of tiles.
    fn plan(&self, call: &mut Call, tokens: usize, dispatch: Dispatch) -> Result<abi::Plan> {
        let bytes = 4 * tokens * (dispatch.top_k + dispatch.shared);
        let mut route = self.args(call, tokens, dispatch.top_k)?;
        if matches!(self, Self::Logits(_)) {
            [route.weights, route.ids] =
                [(); 2].map(|()| call.scratch(4 * tokens * dispatch.top_k));
        }
        Ok(abi::Plan {
            route,
            source_row: call.scratch(bytes),
            groups: call.scratch(bytes),
            row_weights: if dispatch.weight_on_input { call.scratch(bytes) } else { 0 },
            slot_row: call.scratch(bytes),
            first_expert: dispatch.first as i32,
            experts: dispatch.held as i32,
            shared_experts: dispatch.shared as i32,
            ..Default::default()
        })
    }
}

impl SharedExpert<'_> {
    pub(super) fn gate_args(&self, call: &mut Call, x: &Tensor) -> Result<abi::SharedGate> {
        let Some((weight, bias)) = self.gate else { return Ok(Default::default()) };
        let (weight, tokens) = (call.read(weight)?, call.read(x)?);
        Ok(abi::SharedGate { weight, tokens, dtype: x.dtype().into(), bias })
    }
}
