//! The argument checks that ops share. `name` is how an error refers to the argument.

use crate::format::InputRounding;
use crate::format::limits::{MAX_EXPERTS, MAX_FEATURES, MAX_TOKENS};
use crate::tensor::Operand;
use candle_core::{DType, Device, Result, Tensor, bail};

pub(crate) fn supported(device: &Device) -> Result<()> {
    if device.is_metal() {
        bail!("Metal is not supported by candle-fp8; expected the CPU or a CUDA device")
    }
    crate::variant::check(crate::cpu::kernel_names)
}

pub(crate) fn on_device(name: &str, tensor: &Tensor, device: &Device) -> Result<()> {
    supported(tensor.device())?;
    if !tensor.device().same_device(device) {
        let (found, expected) = (tensor.device().location(), device.location());
        bail!("{name} is on device {found:?}; expected {expected:?}, with the other operands")
    }
    Ok(())
}

pub(crate) fn float(name: &str, dtype: DType) -> Result<()> {
    if !matches!(dtype, DType::F32 | DType::F16 | DType::BF16) {
        bail!("{name} has dtype {dtype:?}; expected F32, F16 or BF16")
    }
    Ok(())
}

/// The rows of an input of shape `dims`, and their width.
pub(super) fn rows(name: &str, dims: &[usize]) -> Result<(usize, usize)> {
    let [leading @ .., width] = dims else {
        bail!("{name} is a scalar; expected one or more axes")
    };
    let rows = leading.iter().fold(1, |rows: usize, &size| rows.saturating_mul(size));
    if rows > MAX_TOKENS || *width > MAX_FEATURES {
        bail!(
            "{name} has shape {dims:?}; expected at most {MAX_TOKENS} rows of {MAX_FEATURES} columns"
        )
    }
    Ok((rows, *width))
}

/// A contiguous operand on `device`, whose rows are `width` wide.
pub(super) fn input(name: &str, x: &Operand, width: usize, device: &Device) -> Result<Operand> {
    on_device(name, x.elements(), device)?;
    if rows(name, x.dims())?.1 != width {
        bail!("{name} has shape {:?}; expected a last axis of {width}", x.dims())
    }
    contiguous(name, x)
}

/// [`input`] for values that are not quantized.
pub(crate) fn plain_input(name: &str, x: &Tensor, width: usize, device: &Device) -> Result<Tensor> {
    Ok(input(name, &x.into(), width, device)?.elements().clone())
}

/// A contiguous matrix of a size that the kernels take, on any device.
pub(super) fn weight(name: &str, weight: &Operand) -> Result<Operand> {
    supported(weight.device())?;
    let sizes = 1..=MAX_FEATURES;
    if !matches!(weight.dims(), [rows, cols] if sizes.contains(rows) && sizes.contains(cols)) {
        bail!("{name} has shape {:?}; expected two axes of 1 to {MAX_FEATURES}", weight.dims())
    }
    contiguous(name, weight)
}

fn contiguous(name: &str, operand: &Operand) -> Result<Operand> {
    match operand {
        Operand::Plain(values) => {
            float(name, values.dtype())?;
            Ok(values.contiguous()?.into())
        }
        Operand::Scaled(_) => Ok(operand.clone()),
    }
}

/// Contiguous F32 `[len]` on `device`.
pub(crate) fn vector(name: &str, values: &Tensor, len: usize, device: &Device) -> Result<Tensor> {
    on_device(name, values, device)?;
    float(name, values.dtype())?;
    if values.dims() != [len] {
        bail!("{name} has shape {:?}; expected [{len}]", values.dims())
    }
    detached(name, values)?;
    values.to_dtype(DType::F32)?.contiguous()
}

/// For what is no input of an op in candle's graph, which a backward pass would pass by in silence.
pub(super) fn detached(name: &str, values: &Tensor) -> Result<()> {
    if values.track_op() {
        bail!("{name} is a variable, and would get no gradient; expected a detached tensor")
    }
    Ok(())
}

/// An F32 copy of a vector that is complete on its device, so that a kernel on any stream may read
/// it without waiting for the kernel before.
pub(super) fn constant_vector(name: &str, values: &Tensor) -> Result<Tensor> {
    let &[len @ 1..=MAX_FEATURES] = values.dims() else {
        bail!("{name} has shape {:?}; expected one axis of 1 to {MAX_FEATURES}", values.dims())
    };
    let copy = vector(name, values, len, values.device())?.force_contiguous()?;
    values.device().synchronize()?;
    Ok(copy)
}

pub(super) fn dtype(name: &str, tensor: &Tensor, expected: DType) -> Result<()> {
    if tensor.dtype() != expected {
        bail!("{name} has dtype {:?}; expected {expected:?}, as the other operands", tensor.dtype())
    }
    Ok(())
}

/// Floats of shape `dims` on `device`. Each row is contiguous, and the rows may lie anywhere.
pub(super) fn strided_input(
    name: &str,
    x: &Tensor,
    dims: &[usize],
    device: &Device,
) -> Result<Tensor> {
    on_device(name, x, device)?;
    float(name, x.dtype())?;
    rows(name, &dims[..2])?;
    if x.dims() != dims {
        bail!("{name} has shape {:?}; expected {dims:?}", x.dims())
    }
    if x.stride().last() == Some(&1) { Ok(x.clone()) } else { x.contiguous() }
}

pub(crate) fn expert_count(name: &str, experts: usize) -> Result<()> {
    if !(1..=MAX_EXPERTS).contains(&experts) {
        bail!("{name} has {experts} experts; expected 1 to {MAX_EXPERTS}")
    }
    Ok(())
}

/// Contiguous U32 or I32 row counts, one for each matrix of an `x` of shape `dims`.
pub(super) fn counts(counts: &Tensor, dims: &[usize], device: &Device) -> Result<Tensor> {
    let &[experts, _, _] = dims else { bail!("x has shape {dims:?}; expected [experts, m, k]") };
    expert_count("x", experts)?;
    on_device("counts", counts, device)?;
    if !matches!(counts.dtype(), DType::U32 | DType::I32) {
        bail!("counts has dtype {:?}; expected U32 or I32", counts.dtype())
    }
    if counts.dims() != [experts] {
        bail!("counts has shape {:?}; expected [{experts}], one for each expert", counts.dims())
    }
    counts.contiguous()
}

pub(super) fn rounding(rounding: &InputRounding, groups: usize) -> Result<()> {
    let (recipe, scales) = match rounding {
        InputRounding::Never | InputRounding::Within(_) => return Ok(()),
        InputRounding::Dynamic(recipe) => (recipe, None),
        InputRounding::Calibrated(recipe, scales) => (recipe, Some(scales)),
    };
    recipe.validate()?;
    let format = recipe.format;
    if recipe.searches() {
        bail!("activations are to be rounded with searched scales; expected those for weights only")
    }
    if format.block().0 != 1 && !format.has_tensor_scale() {
        bail!("activations are to be rounded to {format}; expected blocks of one row")
    }
    let Some(scales) = scales else { return Ok(()) };
    if !format.has_tensor_scale() {
        bail!("{format} activations got a calibrated scale; only fp8-tensor and nvfp4 take one")
    }
    if scales.len() != groups {
        bail!("there are {} input scales; expected {groups}", scales.len())
    }
    scales.iter().flatten().try_for_each(|&scale| positive("the input scale", scale))
}

pub(super) fn positive(name: &str, scale: f32) -> Result<()> {
    if !(scale.is_finite() && scale > 0.) {
        bail!("{name} is {scale}; expected a positive, finite number")
    }
    Ok(())
}
