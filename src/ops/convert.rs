//! Conversions between FP8 conventions, for use at load time.

use super::host::{self, Locked};
use super::{check, dequantize, quantize_with_scale};
use crate::format::element::E4M3_NAN;
use crate::format::{Format, ScaleType};
use crate::tensor::ScaledTensor;
use candle_core::op::BackpropOp;
use candle_core::{DType, Device, Result, Storage, Tensor, bail};

/// FNUZ has no negative zero, and uses that code for NaN.
const FNUZ_NAN: u8 = 0x80;

/// Joins `Fp8Tensor` parts along their rows under the largest of their scales.
///
/// This rounds a second time. The layers have no need of it, as they keep each part's scale.
pub fn requantize_to_max_scale(parts: &[ScaledTensor]) -> Result<ScaledTensor> {
    let Some(first) = parts.first() else { bail!("there are no parts; expected one or more") };
    let rows_axis = first.dims().len() - 2;
    let other_axes = |dims: &[usize]| [&dims[..dims.len() - 2], &dims[dims.len() - 1..]].concat();
    let mut largest = first.scales().clone();
    let mut values = Vec::new();
    for (index, part) in parts.iter().enumerate() {
        if part.format() != Format::Fp8Tensor {
            bail!("part {index} is {}; expected fp8-tensor", part.format())
        }
        if other_axes(part.dims()) != other_axes(first.dims()) {
            let (found, expected) = (part.dims(), first.dims());
            bail!("part {index} has shape {found:?}; expected {expected:?} but for its rows")
        }
        check::on_device(&format!("part {index}"), part.codes(), first.device())?;
        largest = largest.broadcast_maximum(part.scales())?;
        values.push(dequantize(part, DType::F32)?);
    }
    quantize_with_scale(&Tensor::cat(&values, rows_axis)?, Format::Fp8Tensor, &largest)
}

/// E4M3FNUZ bytes (U8) and the F32 scales that go with them.
pub fn to_fnuz(x: &ScaledTensor) -> Result<(Tensor, Tensor)> {
    check_float_scales(x.format())?;
    let bytes = map_bytes(x.codes(), DType::U8, |code| match code {
        FNUZ_NAN => Ok(0),
        _ if code & 0x7f == E4M3_NAN => Ok(FNUZ_NAN),
        _ => Ok(code),
    })?;
    // The same bits mean half as much in FNUZ.
    Ok((bytes, (x.scales() * 2.)?))
}

/// The inverse of [`to_fnuz`]. FNUZ's ±240 has no E4M3FN code under the halved scale: an error.
pub fn from_fnuz(format: Format, bytes: &Tensor, scales: &Tensor) -> Result<ScaledTensor> {
    check_float_scales(format)?;
    check::float("scales", scales.dtype())?;
    if bytes.dtype() != DType::U8 {
        bail!("the FNUZ bytes have dtype {:?}; expected U8", bytes.dtype())
    }
    let codes = map_bytes(bytes, DType::F8E4M3, |byte| match byte {
        FNUZ_NAN => Ok(E4M3_NAN),
        _ if byte & 0x7f == E4M3_NAN => {
            bail!("the FNUZ bytes hold ±240, which E4M3FN lacks; expected at most ±224")
        }
        _ => Ok(byte),
    })?;
    ScaledTensor::new(format, codes, (scales.to_dtype(DType::F32)? * 0.5)?, None)
}

fn check_float_scales(format: Format) -> Result<()> {
    if format.scale_type() != ScaleType::F32 {
        bail!("{format} has no FNUZ form; expected fp8-tensor, fp8-channel or fp8-block")
    }
    Ok(())
}

/// Goes by the host, which has to see the bytes to refuse one.
fn map_bytes(bytes: &Tensor, dtype: DType, map: impl Fn(u8) -> Result<u8>) -> Result<Tensor> {
    check::supported(bytes.device())?;
    let on_host = bytes.to_device(&Device::Cpu)?.contiguous()?;
    let mapped = Locked::new(&on_host).slice()?.iter().copied().map(map).collect::<Result<_>>()?;
    let storage = Storage::Cpu(host::byte_storage(mapped, dtype));
    Tensor::from_storage(storage, bytes.shape(), BackpropOp::none(), false)
        .to_device(bytes.device())
}
