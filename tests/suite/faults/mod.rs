//! Faults that users of other libraries have reported, most of them silent. Each test keeps the
//! small input of one kind.

mod formats;
mod kernels;
mod routing;
mod scales;

use crate::checkpoint::fixture::{Fixture, LAYER};
use crate::support::{ensure_close, from_bytes};
use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_fp8::{ActivationPolicy, QuantLinear};

const UNROUNDED: ActivationPolicy = ActivationPolicy::Unquantized;

/// E4M3 codes that all stand for 1.
fn ones(rows: usize, cols: usize) -> Result<Tensor> {
    from_bytes(&vec![0x38; rows * cols], DType::F8E4M3, &[rows, cols])
}

fn full(value: f32, dims: &[usize]) -> Result<Tensor> {
    Ok(Tensor::full(value, dims, &Device::Cpu)?.contiguous()?)
}

/// The weight that a layer multiplies by, read back through the identity.
fn weight_of(layer: &QuantLinear, cols: usize, device: &Device) -> Result<Tensor> {
    Ok(Tensor::eye(cols, DType::F32, &Device::Cpu)?
        .to_device(device)?
        .apply(layer)?
        .to_device(&Device::Cpu)?
        .t()?)
}

/// However the checkpoint is opened, its one layer has the weight `expected`.
fn ensure_weight(fixture: &Fixture, expected: &Tensor, device: &Device) -> Result<()> {
    let (rows, cols) = expected.dims2()?;
    fixture.for_each_way(UNROUNDED, device, |quant, vb| {
        ensure_close(
            &weight_of(&QuantLinear::load(cols, rows, quant, vb.pp(LAYER))?, cols, device)?,
            expected,
            5e-5,
        )
    })
}
