//! RMS norm, alone or with the sum of the residual stream.

use super::check;
use super::host::{self, Locked};
use crate::cpu;
use candle_core::{CpuStorage, CustomOp1, CustomOp2, Layout, Module, Result, Shape, Tensor, bail};
#[cfg(feature = "cuda")]
use {crate::cuda, candle_core::CudaStorage};

/// `x / sqrt(mean(x^2) + eps) * weight` over the last axis, computed in F32 and rounded once.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use candle_fp8::ops::RmsNorm;
///
/// let norm = RmsNorm::new(&Tensor::new(&[1f32, 3.], &Device::Cpu)?, 0.)?;
/// let x = Tensor::new(&[[1f32, 3.]], &Device::Cpu)?;
/// let residual = Tensor::new(&[[1f32, -5.]], &Device::Cpu)?;
/// let (normed, sum) = norm.forward_residual(&x, &residual)?;
/// assert_eq!(sum.to_vec2::<f32>()?, [[2., -2.]]);
/// assert_eq!(normed.to_vec2::<f32>()?, [[1., -3.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct RmsNorm {
    /// F32 `[width]`.
    pub(super) weight: Tensor,
    pub(super) eps: f32,
    x_scale: f32,
}

impl RmsNorm {
    /// `weight` is `[width]`, on the device of the inputs.
    pub fn new(weight: &Tensor, eps: f64) -> Result<Self> {
        if !(eps >= 0. && (eps as f32).is_finite()) {
            bail!("the norm's eps is {eps}; expected a finite number of 0 or more")
        }
        let weight = check::constant_vector("the norm's weight", weight)?;
        Ok(Self { weight, eps: eps as f32, x_scale: 1. })
    }

    /// Makes [`Self::forward_residual`] multiply `x` by `scale` before the sum, as Granite does.
    pub fn with_branch_scale(self, scale: f64) -> Self {
        Self { x_scale: scale as f32, ..self }
    }

    /// The norm of `residual + x`, and that sum. Each is rounded to its dtype once.
    pub fn forward_residual(&self, x: &Tensor, residual: &Tensor) -> Result<(Tensor, Tensor)> {
        if (residual.dims(), residual.dtype()) != (x.dims(), x.dtype()) {
            let (found, expected) = ((residual.dtype(), residual.dims()), (x.dtype(), x.dims()));
            bail!("the residual is {found:?}; expected {expected:?}, as x is")
        }
        let (width, device) = (self.width(), self.weight.device());
        let residual = check::plain_input("the residual", residual, width, device)?;
        let x = self.input(x)?;
        if x.elem_count() == 0 {
            return Ok((x, residual));
        }
        let op = Normalize { norm: self.clone(), x: x.clone(), residual: Some(residual.clone()) };
        let both = x.apply_op2(&residual, op)?;
        Ok((both.get(0)?, both.get(1)?))
    }

    pub(super) fn width(&self) -> usize {
        self.weight.elem_count()
    }

    fn input(&self, x: &Tensor) -> Result<Tensor> {
        let (width, device) = (self.width(), self.weight.device());
        // A GPU reads columns cut from a wider matrix in place, which spares a step's graph a copy.
        if device.is_cuda() && x.rank() == 2 {
            return check::strided_input("x", x, &[x.dim(0)?, width], device);
        }
        check::plain_input("x", x, width, device)
    }
}

impl Module for RmsNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let x = self.input(x)?;
        if x.elem_count() == 0 {
            return Ok(x);
        }
        x.apply_op1(Normalize { norm: self.clone(), x: x.clone(), residual: None })
    }
}

/// With a residual, the result is the norm and the sum, stacked.
struct Normalize {
    norm: RmsNorm,
    x: Tensor,
    residual: Option<Tensor>,
}

impl Normalize {
    fn shape(&self) -> Shape {
        let stacked = self.residual.iter().map(|_| 2);
        stacked.chain(self.x.dims().iter().copied()).collect::<Vec<_>>().into()
    }

    fn on_cpu(&self, x: Locked, residual: Option<Locked>) -> Result<(CpuStorage, Shape)> {
        let RmsNorm { weight, eps, x_scale } = &self.norm;
        let weight = Locked::new(weight);
        let norm = cpu::Norm { weight: weight.slice()?, eps: *eps };
        let out = match residual {
            Some(residual) => norm.run_on_sum(&x.matrices()?, *x_scale, &residual.matrices()?),
            None => norm.run(&x.matrices()?),
        };
        Ok((host::float_storage(out, self.x.dtype()), self.shape()))
    }

    #[cfg(feature = "cuda")]
    fn on_cuda(&self, x: &CudaStorage) -> Result<(CudaStorage, Shape)> {
        let RmsNorm { weight, eps, x_scale } = &self.norm;
        let residual = self.residual.as_ref().map(|residual| (residual, *x_scale));
        Ok((cuda::rms_norm(&x.device, &self.x, residual, weight, *eps)?, self.shape()))
    }
}

impl CustomOp1 for Normalize {
    fn name(&self) -> &'static str {
        "candle-fp8 rms norm"
    }

    fn cpu_fwd(&self, x: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        self.on_cpu(Locked::input(x, layout), None)
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(&self, x: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        self.on_cuda(x)
    }
}

impl CustomOp2 for Normalize {
    fn name(&self) -> &'static str {
        "candle-fp8 residual rms norm"
    }

    fn cpu_fwd(
        &self,
        x: &CpuStorage,
        x_layout: &Layout,
        residual: &CpuStorage,
        residual_layout: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        self.on_cpu(Locked::input(x, x_layout), Some(Locked::input(residual, residual_layout)))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        x: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        self.on_cuda(x)
    }
}
