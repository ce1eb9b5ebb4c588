//! Experts that each run on every token, and so may differ in format and width.

use super::GatedMlp;
use crate::format::{Dispatch, MlpActivation};
use crate::ops::Routes;
use crate::weight::{ActivationPolicy, MlpWeights};
use candle_core::{DType, Device, Result, Tensor};
use std::sync::Arc;

/// Each expert with its id, as a U32 scalar on the device.
#[derive(Clone, Debug)]
pub(super) struct DenseExperts(Arc<[(Tensor, GatedMlp)]>);

impl DenseExperts {
    /// `first` is the id of the first expert.
    pub(super) fn new(
        experts: &[MlpWeights],
        first: usize,
        activation: MlpActivation,
        policy: ActivationPolicy,
        device: &Device,
    ) -> Result<Self> {
        let pack = |(id, weights)| {
            Ok((Tensor::new(id, device)?, GatedMlp::new(weights, activation, policy, device)?))
        };
        (first as u32..).zip(experts).map(pack).collect::<Result<_>>().map(Self)
    }

    /// F32, in the shape of `x`, which has one or more tokens.
    pub(super) fn forward(
        &self,
        x: &Tensor,
        routes: &Routes,
        dispatch: Dispatch,
    ) -> Result<Tensor> {
        let (top_k, hidden) = (dispatch.top_k, x.dims()[x.rank() - 1]);
        let (weights, ids) = routes.weights_and_ids()?;
        let (weights, ids) = (weights.reshape(((), top_k))?, ids.reshape(((), top_k))?);
        let tokens = x.reshape(((), hidden))?;
        if !dispatch.weight_on_input {
            return self.weighted_sum(&tokens, &ids, &weights)?.reshape(x.shape());
        }
        // Each choice has an input of its own, and so counts as a token with one expert.
        let inputs =
            tokens.to_dtype(DType::F32)?.unsqueeze(1)?.broadcast_mul(&weights.unsqueeze(2)?)?;
        let (ids, ones) = (ids.reshape(((), 1))?, weights.ones_like()?.reshape(((), 1))?);
        let outputs = self.weighted_sum(&inputs.flatten_to(1)?, &ids, &ones)?;
        outputs.reshape(inputs.shape())?.sum(1)?.reshape(x.shape())
    }

    fn weighted_sum(&self, x: &Tensor, ids: &Tensor, weights: &Tensor) -> Result<Tensor> {
        let (zero_rows, zero_weights) = (x.zeros_like()?, weights.zeros_like()?);
        let zero_outputs = Tensor::zeros(x.shape(), DType::F32, x.device())?;
        let mut sum = zero_outputs.clone();
        for (id, expert) in self.0.iter() {
            let is_choice = ids.broadcast_eq(id)?;
            let weight = is_choice.where_cond(weights, &zero_weights)?.sum_keepdim(1)?;
            let is_routed = is_choice.max_keepdim(1)?.broadcast_as(x.shape())?;
            // Other rows would move a scale for the whole tensor, and 0 times their Inf is NaN.
            let output = expert.forward_as(&is_routed.where_cond(x, &zero_rows)?, DType::F32)?;
            sum = (sum + is_routed.where_cond(&output.broadcast_mul(&weight)?, &zero_outputs)?)?;
        }
        Ok(sum)
    }

    pub(super) fn weight_bytes(&self) -> usize {
        self.0.iter().map(|(_, expert)| expert.weight_bytes()).sum()
    }
}
