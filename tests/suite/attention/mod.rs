//! The ops between a decoder's matrices, against their twins in F64, and the KV cache.

mod attend;
mod cache;
mod fp8;
mod norm;
mod rope;

use crate::support::{randn, relative_error, values};
use anyhow::{Result, ensure};
use candle_core::{DType, Device, Shape, Tensor};

/// Standard normal values in `dtype` on `device`, and the same in F64.
fn random(
    shape: impl Into<Shape>,
    seed: u64,
    dtype: DType,
    device: &Device,
) -> Result<(Tensor, Vec<f64>)> {
    let tensor = randn(shape, seed)?.to_dtype(dtype)?;
    Ok((tensor.to_device(device)?, values(&tensor)?))
}

/// The documented error of one op.
pub fn bound(dtype: DType) -> f64 {
    match dtype {
        DType::BF16 => 5e-3,
        DType::F16 => 1e-3,
        _ => 1e-5,
    }
}

fn ensure_within(found: &[f64], expected: &[f64], bound: f64) -> Result<()> {
    let error = relative_error(found, expected);
    ensure!(error < bound, "relative error {error:.3e}, not under {bound:.1e}");
    Ok(())
}

fn rms_norm(x: &[f64], weight: &[f64], eps: f64) -> Vec<f64> {
    let mean = x.iter().map(|value| value * value).sum::<f64>() / x.len() as f64;
    x.iter().zip(weight).map(|(value, weight)| value * weight / (mean + eps).sqrt()).collect()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}
