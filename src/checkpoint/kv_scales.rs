//! The scales that a checkpoint has for an FP8 KV cache.

use super::config::QuantConfig;
use super::tensors::{Reader, Role};
use candle_core::{DType, Result, bail};
use candle_nn::VarBuilder;

/// Of keys and of values, under an attention module: compressed-tensors, ModelOpt, Quark and
/// AutoFP8, vLLM's own, and the single scale of early files.
const NAMES: [[&str; 2]; 5] = [
    ["k_scale", "v_scale"],
    ["k_proj.k_scale", "v_proj.v_scale"],
    ["k_proj.output_scale", "v_proj.output_scale"],
    ["attn.k_scale", "attn.v_scale"],
    ["kv_scale", "kv_scale"],
];

impl QuantConfig {
    /// The scales of keys and of values for [`KvShape::with_fp8`](crate::KvShape::with_fp8), of the
    /// attention module at `vb`. One that is not stored is 1, and of one for each head the largest counts.
    pub fn kv_scales(&self, vb: &VarBuilder) -> Result<[f32; 2]> {
        let reader = Reader::new(self, vb);
        let scale = |side: usize| {
            let mut names = NAMES.iter().map(|pair| reader.path(pair[side]));
            let Some(name) = names.find(|name| reader.contains(name)) else { return Ok(1.) };
            let stored = reader.open(&name, Role::Values)?;
            stored.require_float()?;
            let scales: Vec<f32> =
                stored.whole()?.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?;
            match scales.iter().find(|scale| !(scale.is_finite() && **scale > 0.)) {
                Some(scale) => bail!("{name} holds {scale}; expected a positive, finite scale"),
                None => Ok(scales.into_iter().reduce(f32::max).unwrap_or(1.)),
            }
        };
        Ok([scale(0)?, scale(1)?])
    }
}
