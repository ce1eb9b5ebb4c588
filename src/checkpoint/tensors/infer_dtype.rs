//! Stored dtypes, inferred from values.
//!
//! A stock `VarBuilder` casts by value and never tells what it cast from. Without the safetensors
//! headers, each tensor is read in a dtype that loses nothing, or in one that its values confirm.

use crate::format::element::{decode_e4m3, encode_e4m3};
use crate::ops::with_bytes;
use candle_core::{DType, Device, Result, Tensor, bail};

type Getter<'a> = &'a dyn Fn(DType) -> Result<Tensor>;

fn floats(tensor: &Tensor) -> Result<Vec<f32>> {
    tensor.flatten_all()?.to_vec1()
}

fn is_e4m3(value: f32) -> bool {
    value.is_nan() || decode_e4m3(encode_e4m3(value)) == value
}

/// A tensor without a scale, in F32.
pub(crate) fn values(get: Getter<'_>, is_quantized_checkpoint: bool) -> Result<Tensor> {
    // A quantizer puts the largest code at 224 or more; trained weights stay far below that.
    let too_large = if is_quantized_checkpoint { 32. } else { 224. };
    let tensor = get(DType::F32)?;
    if tensor.rank() < 2 {
        return Ok(tensor);
    }
    let flat = tensor.flatten_all()?;
    let start = floats(&flat.narrow(0, 0, flat.elem_count().min(1024))?)?;
    if start.into_iter().all(is_e4m3) {
        let all = floats(&flat)?;
        if all.iter().any(|value| value.abs() >= too_large) && all.into_iter().all(is_e4m3) {
            bail!(
                "the values are raw E4M3 codes, and there is no scale; expected `weight_scale` or `weight_scale_inv`"
            )
        }
    }
    Ok(tensor)
}

/// A weight that has a scale: in U8 or F8E4M3 if that is what it can be, and otherwise in F32.
pub(crate) fn codes(
    get: Getter<'_>,
    elements: usize,
    is_packed: bool,
    may_be_uncompressed: bool,
) -> Result<Tensor> {
    if is_packed {
        let bytes = get(DType::U8)?;
        if bytes.elem_count() != elements {
            return Ok(bytes);
        }
    }
    let codes = get(DType::F8E4M3)?.contiguous()?;
    if codes.elem_count() * 2 == elements {
        return get(DType::U8);
    }
    // No cast gives large negative codes: trained weights are small, and bytes have no sign.
    let most_negative = with_bytes(&codes, |bytes| bytes.iter().copied().fold(0, u8::max))?;
    if most_negative >= encode_e4m3(-64.) {
        return Ok(codes);
    }
    let exact = get(DType::F32)?;
    let are_codes = !may_be_uncompressed && floats(&exact)?.into_iter().all(is_e4m3);
    Ok(if are_codes { codes } else { exact })
}

/// Asking for E8M0 succeeds only if that is what is stored. Every other scale is exact in F32,
/// though a renaming `VarBuilder` casts on its own device, and CUDA cannot cast E4M3.
pub(crate) fn scales(get: Getter<'_>) -> Result<Tensor> {
    get(DType::F8E8M0)
        .or_else(|_| get(DType::F32))
        .or_else(|error| get(DType::F8E4M3).or(Err(error)))
}

/// Block scales in F32 as U8, if they must be exponent bytes that were cast.
pub(crate) fn exponent_bytes(scales: &Tensor, is_mx: bool) -> Result<Option<Tensor>> {
    let values = floats(scales)?;
    let bytes: Vec<u8> = values.iter().map(|&value| value as u8).collect();
    let are_bytes = bytes.iter().zip(&values).all(|(&byte, &value)| f32::from(byte) == value);
    // As numbers, these would scale every weight into the thousands.
    let are_huge = bytes.iter().all(|&byte| byte == 0 || byte >= 64);
    let are_no_mx_scales = is_mx && !bytes.iter().all(|byte| byte.is_power_of_two());
    (are_bytes && (are_huge || are_no_mx_scales))
        .then(|| Tensor::from_vec(bytes, scales.shape(), &Device::Cpu))
        .transpose()
}
