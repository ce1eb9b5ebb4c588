//! A MoE layer on one token: two products, which route and sum for themselves.

use super::abi;
use super::call::Call;
use super::matvec::{Matvec, Work};
use super::mlp::Mlp;
use super::moe::{Routes, SharedExpert};
use super::problem::GemmKernel;
use super::product::Product;
use crate::format::Dispatch;
use candle_core::{DType, Result, Tensor};

impl Mlp {
    /// The two products, if the kernels can take this layer.
    pub(super) fn matvecs(
        &self,
        call: &Call,
        Dispatch { top_k, experts, shared, .. }: Dispatch,
        dtype: DType,
    ) -> Option<[Matvec; 2]> {
        let slots = top_k + shared;
        let is_possible = slots <= abi::MATVEC_STRIPS
            && experts <= abi::MATVEC_EXPERTS
            && abi::Activation::from(self.activation).is_fused()
            && self.down.weights.cols().is_multiple_of(8);
        let matvec = |product: &Product, work| {
            Matvec::new((&call.chip, &call.tuning), product.weights.tiles(), work)
                .filter(|_| is_possible && product.quantizer.is_one_term(dtype))
        };
        Some([
            matvec(&self.gate_up, Work::Up { slots })?,
            matvec(&self.down, Work::Down { slots })?,
        ])
    }

    pub(super) fn run_matvecs(
        &self,
        call: &mut Call,
        [up, down]: [Matvec; 2],
        x: &Tensor,
        (routes, dispatch, shared): (&Routes, Dispatch, &SharedExpert),
        out: abi::Output,
    ) -> Result<()> {
        let (rows, width) = (dispatch.top_k + dispatch.shared, self.down.weights.cols());
        let input = abi::InputRows::new(call.source(&x.into())?, abi::Rows::all(1));
        let input =
            self.gate_up.quantizer.prepare(call, input, None, GemmKernel::Gemv, x.dtype())?;
        let inner = abi::Tokens::new(call.scratch(2 * rows * width), rows, 2 * width, 1);
        let activated = abi::Output {
            activation: self.activation.into(),
            ..abi::Output::new(inner.data, DType::BF16)
        };
        let first = abi::ExpertMatvec {
            matvec: up.args(&input, self.gate_up.with_bias(call, activated)?),
            route: routes.args(call, 1, dispatch.top_k)?,
            slots: call.scratch(size_of::<abi::Slots>()),
            shared_output: call.read_optional(shared.output)?,
            shared_type: shared.output.map_or(DType::F32, Tensor::dtype).into(),
            shared_gate: shared.gate_args(call, x)?,
            first_expert: dispatch.first as i32,
            experts: dispatch.held as i32,
            shared_experts: dispatch.shared as i32,
            weight_on_input: dispatch.weight_on_input.into(),
        };
        let matvec = down.args(&inner, self.down.with_bias(call, out)?);
        // SAFETY: `inner` has a row for every slot, and `out` and the shared expert's output are as
        // large as `x`. The kernels skip the ids of experts that are not held here.
        unsafe {
            call.launch(abi::fp8_experts_up, &first)?;
            call.launch(abi::fp8_experts_down, &abi::ExpertMatvec { matvec, ..first })
        }
    }
}
