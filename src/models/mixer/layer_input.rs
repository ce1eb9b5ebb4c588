//! Gemma 4's branch that brings in the token's embedding for this layer.

use super::Place;
use crate::QuantLinear;
use crate::models::architecture::Bias;
use crate::models::loader::Loader;
use candle_core::{Context, Result, Tensor};
use candle_nn::Activation;

#[derive(Debug)]
pub(crate) struct LayerInput {
    gate: QuantLinear,
    activation: Activation,
    projection: QuantLinear,
}

impl LayerInput {
    pub fn load(width: usize, activation: Activation, layer: &Loader) -> Result<Self> {
        let (at, hidden) = (layer.without_quantizing(), layer.model.hidden_size);
        Ok(Self {
            gate: at.linear(hidden, &[("per_layer_input_gate", width)], Bias::Never)?,
            activation,
            projection: at.linear(width, &[("per_layer_projection", hidden)], Bias::Never)?,
        })
    }

    pub fn forward(&self, x: &Tensor, place: Place) -> Result<Tensor> {
        let all = place.layer_inputs.context("the model has no embeddings for its layers")?;
        let width = self.gate.out_dim();
        let gate = x.apply(&self.gate)?.apply(&self.activation)?;
        (gate * all.narrow(1, place.layer * width, width)?)?.apply(&self.projection)
    }

    pub fn weight_bytes(&self) -> usize {
        self.gate.weight_bytes() + self.projection.weight_bytes()
    }
}
