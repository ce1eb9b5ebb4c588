//! Stands in for this crate's fused norm with two of candle's own ops.

#[path = "../../../examples/converted/model.rs"]
pub mod model;

use candle_core::{Module, Result, Tensor};

pub struct ResidualNorm(candle_nn::RmsNorm);

impl ResidualNorm {
    pub fn new(weight: &Tensor, eps: f64) -> Result<Self> {
        Ok(Self(candle_nn::RmsNorm::new(weight.clone(), eps)))
    }

    pub fn forward_residual(&self, x: &Tensor, residual: &Tensor) -> Result<(Tensor, Tensor)> {
        let sum = (x + residual)?;
        Ok((self.forward(&sum)?, sum))
    }
}

impl Module for ResidualNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.0.forward(x)
    }
}
