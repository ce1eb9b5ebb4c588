//! Gemma 4's MoE block, which runs beside the layer's MLP.

use super::feed_forward::FeedForward;
use crate::models::architecture::MlpConfig;
use crate::models::loader::Loader;
use crate::ops::RmsNorm;
use crate::{MoeConfig, SparseMoe};
use candle_core::{Result, Tensor};

#[derive(Debug)]
pub(crate) struct MlpBesideExperts {
    pub mlp: FeedForward,
    after_mlp: RmsNorm,
    before_moe: RmsNorm,
    pub moe: SparseMoe,
    after_moe: RmsNorm,
}

impl MlpBesideExperts {
    pub fn load(mlp: MlpConfig, moe: &MoeConfig, layer: &Loader) -> Result<Self> {
        Ok(Self {
            mlp: FeedForward::load(mlp, None, layer)?,
            after_mlp: layer.norm("post_feedforward_layernorm_1")?,
            before_moe: layer.norm("pre_feedforward_layernorm_2")?,
            moe: SparseMoe::load(moe, &layer.quant, layer.vb.clone())?,
            after_moe: layer.norm("post_feedforward_layernorm_2")?,
        })
    }

    /// The MLP reads `x`. The router and the experts each normalize `residual` in their own way.
    /// `norm` takes the sum of the two outputs, which saves the launch that would add them.
    pub fn forward(&self, x: &Tensor, residual: &Tensor, norm: Option<&RmsNorm>) -> Result<Tensor> {
        let dense = x.apply(&self.mlp)?.apply(&self.after_mlp)?;
        let (tokens, logits) =
            (residual.apply(&self.before_moe)?, residual.apply(self.moe.router())?);
        let routed = self.moe.forward_with_logits(&tokens, &logits)?.apply(&self.after_moe)?;
        match norm {
            Some(norm) => Ok(norm.forward_residual(&routed, &dense)?.0),
            None => dense + routed,
        }
    }
}
