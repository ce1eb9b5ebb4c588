//! Routing, alone or as the first half of a MoE layer's plan.

use super::abi::{self, Pointer};
use super::call::{Buffer, Call};
use crate::format::{Routing, Scoring};
use candle_core::{CudaDevice, CudaStorage, DType, Result, Tensor};

pub(crate) struct Router<'a> {
    /// `[.., experts]`
    pub logits: &'a Tensor,
    pub experts: usize,
    pub routing: Routing,
    pub bias: Option<&'a Tensor>,
}

impl Router<'_> {
    /// The weights and the ids.
    pub fn run(&self, device: &CudaDevice) -> Result<(CudaStorage, CudaStorage)> {
        let weights = Buffer::new(device, DType::F32, self.slots())?;
        let ids = Buffer::new(device, DType::U32, self.slots())?;
        Call::run(device, |call| {
            let args = self.args(call, weights.pointer(), ids.pointer())?;
            // SAFETY: both results have an entry for each slot.
            unsafe { call.launch(abi::fp8_route, &args) }
        })?;
        Ok((weights.finish()?, ids.finish()?))
    }

    fn tokens(&self) -> usize {
        self.logits.elem_count() / self.experts
    }

    /// One for each choice of each token.
    fn slots(&self) -> usize {
        self.tokens() * self.routing.top_k
    }

    pub(super) fn args(
        &self,
        call: &mut Call,
        weights: Pointer,
        ids: Pointer,
    ) -> Result<abi::Route> {
        Ok(abi::Route {
            logits: call.read(self.logits)?,
            bias: call.read_optional(self.bias)?,
            weights,
            ids,
            dtype: self.logits.dtype().into(),
            tokens: self.tokens() as i32,
            experts: self.experts as i32,
            top_k: self.routing.top_k as i32,
            groups: self.routing.groups as i32,
            kept_groups: self.routing.kept_groups as i32,
            scoring: match self.routing.scoring {
                Scoring::Softmax => abi::Scoring::Softmax,
                Scoring::Sigmoid => abi::Scoring::Sigmoid,
                Scoring::SqrtSoftplus => abi::Scoring::SqrtSoftplus,
            },
            renormalize: self.routing.renormalize.into(),
            scaling_factor: self.routing.scaling_factor,
        })
    }
}
