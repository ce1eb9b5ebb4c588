//! Models that are no language models, converted by the steps of `docs/converting.md`.

mod diffusion;
mod encoder;

use crate::support::randn;
use anyhow::Result;
use candle_core::{D, DType, Device, Tensor};
use candle_nn::{VarBuilder, VarMap};
use std::collections::{BTreeMap, HashMap};

/// Random values for each parameter that `build` asks for.
fn random_parameters<T>(
    build: impl FnOnce(VarBuilder) -> candle_core::Result<T>,
) -> Result<HashMap<String, Tensor>> {
    let asked = VarMap::new();
    build(VarBuilder::from_varmap(&asked, DType::F32, &Device::Cpu))?;
    let sorted = BTreeMap::from_iter(asked.data().lock().unwrap().clone());
    let random = |(seed, (name, parameter)): (u64, (String, candle_core::Var))| {
        let size = if parameter.rank() > 1 { 0.12 } else { 0.5 };
        Ok((name, (randn(parameter.shape(), seed)? * size)?))
    };
    (0..).zip(sorted).map(random).collect()
}

/// Attention over `qkv [batch, tokens, 3 * width]`, with `scores` applied before the softmax.
fn attend(
    qkv: &Tensor,
    heads: usize,
    scores: impl FnOnce(Tensor) -> candle_core::Result<Tensor>,
) -> candle_core::Result<Tensor> {
    let (batch, tokens, _) = qkv.dims3()?;
    let parts =
        qkv.reshape((batch, tokens, 3, heads, ()))?.permute((2, 0, 3, 1, 4))?.contiguous()?;
    let weights =
        candle_nn::ops::softmax(&scores(parts.get(0)?.matmul(&parts.get(1)?.t()?)?)?, D::Minus1)?;
    weights.matmul(&parts.get(2)?)?.transpose(1, 2)?.flatten_from(2)
}
