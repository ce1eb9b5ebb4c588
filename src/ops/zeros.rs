//! Tensors whose size a caller chooses freely.

use candle_core::{DType, Device, Error, Result, Tensor, WithDType};
use half::{bf16, f16};

/// `Tensor::zeros` for a float dtype or for U8. Where that would abort for lack of host memory, this is an
/// error, and host memory is touched only once it is used.
pub(crate) fn zeros(name: &str, dims: &[usize], dtype: DType, device: &Device) -> Result<Tensor> {
    fn on_host<T: WithDType + bytemuck::Zeroable>(dims: &[usize]) -> Option<Result<Tensor>> {
        let values = bytemuck::allocation::try_zeroed_vec::<T>(dims.iter().product()).ok()?;
        Some(Tensor::from_vec(values, dims, &Device::Cpu))
    }
    let bytes = dims.iter().try_fold(dtype.size_in_bytes(), |bytes, &size| bytes.checked_mul(size));
    let tensor = bytes.and_then(|_| match dtype {
        _ if !device.is_cpu() => Some(Tensor::zeros(dims, dtype, device)),
        DType::BF16 => on_host::<bf16>(dims),
        DType::U8 => on_host::<u8>(dims),
        DType::F16 => on_host::<f16>(dims),
        _ => on_host::<f32>(dims),
    });
    tensor.unwrap_or_else(|| Err(Error::msg("out of memory"))).map_err(|error| {
        let size = format!("{dtype:?} {dims:?}");
        Error::msg(format!("{name} has no room for {size}; expected a smaller size: {error}"))
    })
}
