//! A product for each attention head.

use super::check;
use super::host::{self, Locked};
use crate::cpu;
use candle_core::{CpuStorage, CustomOp2, Layout, Result, Shape, Tensor, bail};
#[cfg(feature = "cuda")]
use {crate::cuda, candle_core::CudaStorage};

/// `x [tokens, heads, K]` times each head's `weight [heads, N, K]` transposed: `[tokens, heads, N]`.
///
/// It is for absorbed multi-head latent attention, which multiplies a few tokens by the two halves
/// of `kv_b_proj`. The weight is unquantized and has the dtype of `x`.
///
/// ```
/// use candle_core::{Device, Tensor};
///
/// let x = Tensor::new(&[[[1f32, 2.], [3., 4.]]], &Device::Cpu)?;
/// let weight = Tensor::new(&[[[1f32, 1.]], [[1., -1.]]], &Device::Cpu)?;
/// assert_eq!(candle_fp8::ops::head_matmul(&x, &weight)?.to_vec3::<f32>()?, [[[3.], [-1.]]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn head_matmul(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    let (device, sizes) = (weight.device(), 1..=usize::from(u16::MAX));
    let (heads, rows, cols) = match *weight.dims() {
        [heads, rows, cols] if weight.dims().iter().all(|size| sizes.contains(size)) => {
            (heads, rows, cols)
        }
        _ => bail!("weight has shape {:?}; expected three axes of 1 to 65535", weight.dims()),
    };
    check::dtype("weight", weight, x.dtype())?;
    let tokens = x.dims().first().copied().unwrap_or(0);
    let x = check::strided_input("x", x, &[tokens, heads, cols], device)?;
    let shape = Shape::from((tokens, heads, rows));
    if tokens == 0 {
        return Tensor::zeros(shape, x.dtype(), device);
    }
    let (x, weight) = (if device.is_cpu() { x.contiguous()? } else { x }, weight.contiguous()?);
    x.apply_op2(&weight, HeadMatmul { x: x.clone(), weight: weight.clone(), shape })
}

struct HeadMatmul {
    x: Tensor,
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    weight: Tensor,
    shape: Shape,
}

impl CustomOp2 for HeadMatmul {
    fn name(&self) -> &'static str {
        "candle-fp8 head matmul"
    }

    fn cpu_fwd(
        &self,
        x: &CpuStorage,
        x_layout: &Layout,
        weight: &CpuStorage,
        weight_layout: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        let (x, weight) = (Locked::input(x, x_layout), Locked::input(weight, weight_layout));
        let out = cpu::head_matmul(&x.matrices()?, &weight.matrices()?);
        Ok((host::float_storage(out, self.x.dtype()), self.shape.clone()))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        x: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        Ok((cuda::head_matmul(&x.device, &self.x, &self.weight)?, self.shape.clone()))
    }
}
