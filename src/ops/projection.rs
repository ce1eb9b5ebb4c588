//! The dense product, with weights that are packed once or for one call.

use super::host;
use super::{check, with_last};
use crate::cpu;
use crate::format::limits::MAX_FEATURES;
use crate::format::{Format, FusedActivation, InputRounding};
use crate::tensor::{Operand, ScaledTensor, WeightStack};
use candle_core::{CpuStorage, CustomOp1, D, DType, Device, Layout, Result, Shape, Tensor, bail};
use std::sync::Arc;
#[cfg(feature = "cuda")]
use {crate::cuda, candle_core::CudaStorage};

/// `x [.., K]` times `weight [N, K]` transposed, plus `bias [N]`. A plain `x` is not rounded.
/// It repacks the weight on every call; a layer does that once.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use candle_fp8::{Format, ops};
///
/// let weight = ops::quantize(&Tensor::randn(0f32, 1., (96, 256), &Device::Cpu)?, Format::FP8_BLOCK)?;
/// let x = Tensor::randn(0f32, 1., (4, 256), &Device::Cpu)?;
/// let w8a16 = ops::scaled_matmul(&x, &weight, None, DType::BF16)?;
/// let x = ops::quantize(&x, Format::Fp8Block { rows: 1, cols: 128 })?;
/// let w8a8 = ops::scaled_matmul(&x, &weight, None, DType::BF16)?;
/// assert_eq!(w8a8.dims(), [4, 96]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn scaled_matmul(
    x: impl Into<Operand>,
    weight: &ScaledTensor,
    bias: Option<&Tensor>,
    dtype: DType,
) -> Result<Tensor> {
    let (x, device) = (x.into(), weight.device());
    bias.map_or(Ok(()), |bias| check::on_device("bias", bias, device))?;
    Projection::pack(&[weight.into()], bias, InputRounding::Never, device)?.apply(&x, None, dtype)
}

/// Weights packed for one device's kernels, with the rounding of their input. Clones share them.
#[derive(Clone, Debug)]
pub(crate) struct Projection {
    packed: Arc<Packed>,
    device: Device,
    in_features: usize,
    out_features: usize,
}

#[derive(Debug)]
enum Packed {
    Cpu(cpu::Linear),
    #[cfg(feature = "cuda")]
    Cuda(Box<cuda::Linear>),
}

impl Projection {
    /// Whether two weights can share a projection: plain ones of one dtype, `Fp8Tensor` and
    /// `Fp8Channel` in any mix, and otherwise equal formats. Each keeps its own scales.
    pub(crate) fn can_join(a: &Operand, b: &Operand) -> bool {
        let by_row = |format| matches!(format, Format::Fp8Tensor | Format::Fp8Channel);
        match (a.format(), b.format()) {
            (None, None) => a.elements().dtype() == b.elements().dtype(),
            (Some(a), Some(b)) => a == b || by_row(a) && by_row(b),
            _ => false,
        }
    }

    /// `parts` are `[N_i, K]`, on any device, and their outputs lie side by side. `bias` is
    /// `[sum of N_i]`. A NaN code or scale makes the outputs of its row NaN.
    pub(crate) fn new(
        parts: &[Operand],
        bias: Option<&Tensor>,
        input: InputRounding,
        device: &Device,
    ) -> Result<Self> {
        let projection = Self::pack(parts, bias, input, device)?;
        // Each host thread has a CUDA stream of its own, and any of them may use the layer next.
        device.synchronize()?;
        Ok(projection)
    }

    fn pack(
        parts: &[Operand],
        bias: Option<&Tensor>,
        input: InputRounding,
        device: &Device,
    ) -> Result<Self> {
        check::supported(device)?;
        check::rounding(&input, 1)?;
        let parts = joinable("weight", parts.iter())?;
        let in_features = parts[0].dims()[1];
        let out_features = parts.iter().map(|part| part.dims()[0]).sum();
        if out_features > MAX_FEATURES {
            bail!("the weights have {out_features} rows in all; expected at most {MAX_FEATURES}")
        }
        let bias = bias.map(|bias| check::vector("bias", bias, out_features, bias.device()));
        let bias = bias.transpose()?;
        let packed = match device {
            #[cfg(feature = "cuda")]
            Device::Cuda(device) => {
                Packed::Cuda(Box::new(cuda::Linear::new(device, &parts, bias.as_ref(), input)?))
            }
            _ => Packed::Cpu(host::linear(WeightStack { weights: parts, bias, input }, 1)?),
        };
        Ok(Self { packed: Arc::new(packed), device: device.clone(), in_features, out_features })
    }

    /// `[.., K]` to `[.., N]` in `dtype`.
    pub(crate) fn forward(&self, x: &Tensor, dtype: DType) -> Result<Tensor> {
        self.apply(&x.into(), None, dtype)
    }

    /// The outputs of one or more projections of `x`.
    pub(crate) fn side_by_side(projections: &[Self], x: &Tensor, dtype: DType) -> Result<Tensor> {
        let run = |projection: &Self| projection.forward(x, dtype);
        let outputs = match projections {
            [only] => return run(only),
            several => several.iter().map(run).collect::<Result<Vec<_>>>()?,
        };
        if x.elem_count() == 0 {
            let width = projections.iter().map(|projection| projection.out_features).sum();
            return Tensor::zeros(with_last(x.dims(), width), dtype, x.device());
        }
        Tensor::cat(&outputs, D::Minus1)
    }

    #[cfg(feature = "cuda")]
    pub(super) fn on_cuda(&self) -> Result<&cuda::Linear> {
        self.packed.on_cuda()
    }

    /// [`Self::forward`] of the activation of `x`. A gated one takes the two halves of each row.
    pub(crate) fn forward_activated(
        &self,
        x: &Tensor,
        activation: FusedActivation,
        dtype: DType,
    ) -> Result<Tensor> {
        self.apply(&x.into(), Some(activation), dtype)
    }

    /// Bytes that the packed weights take.
    pub(crate) fn weight_bytes(&self) -> usize {
        match &*self.packed {
            Packed::Cpu(linear) => linear.weight_bytes(),
            #[cfg(feature = "cuda")]
            Packed::Cuda(linear) => linear.weight_bytes(),
        }
    }

    fn apply(
        &self,
        x: &Operand,
        activation: Option<FusedActivation>,
        dtype: DType,
    ) -> Result<Tensor> {
        check::float("the output", dtype)?;
        let width = self.in_features * activation.map_or(1, |activation| activation.inputs());
        let x = check::input("x", x, width, &self.device)?;
        let shape = Shape::from(with_last(x.dims(), self.out_features));
        if shape.elem_count() == 0 {
            return Tensor::zeros(shape, dtype, &self.device);
        }
        x.elements().clone().apply_op1(Project {
            packed: self.packed.clone(),
            x,
            activation,
            shape,
            dtype,
        })
    }
}

/// One or more checked weights of one width, any two of which can share a projection.
pub(super) fn joinable<'a>(
    name: &str,
    weights: impl Iterator<Item = &'a Operand>,
) -> Result<Vec<Operand>> {
    let weights = weights.map(|weight| check::weight(name, weight)).collect::<Result<Vec<_>>>()?;
    let Some(first) = weights.first() else { bail!("there is no {name}; expected one or more") };
    let kind = |weight: &Operand| match weight.format() {
        Some(format) => format.to_string(),
        None => format!("{:?}", weight.elements().dtype()),
    };
    for (index, weight) in weights.iter().enumerate() {
        if weight.dims()[1] != first.dims()[1] {
            let (found, cols) = (weight.dims(), first.dims()[1]);
            bail!("{name} {index} has shape {found:?}; expected {cols} columns, as the first has")
        }
        if !Projection::can_join(first, weight) {
            bail!("{name} {index} is {}; expected {}, as the first is", kind(weight), kind(first))
        }
    }
    Ok(weights)
}

struct Project {
    packed: Arc<Packed>,
    x: Operand,
    activation: Option<FusedActivation>,
    shape: Shape,
    dtype: DType,
}

impl CustomOp1 for Project {
    fn name(&self) -> &'static str {
        "candle-fp8 matmul"
    }

    fn cpu_fwd(&self, x: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let linear = self.packed.on_cpu()?;
        let out = host::with_input(&self.x, x, layout, |x| linear.forward(x, self.activation))?;
        Ok((host::float_storage(out, self.dtype), self.shape.clone()))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        Ok((
            self.packed.on_cuda()?.forward(&self.x, self.activation, None, self.dtype)?,
            self.shape.clone(),
        ))
    }
}

impl Packed {
    fn on_cpu(&self) -> Result<&cpu::Linear> {
        match self {
            Self::Cpu(linear) => Ok(linear),
            #[cfg(feature = "cuda")]
            Self::Cuda(_) => bail!("x is on the CPU; expected it on the weights' GPU"),
        }
    }

    #[cfg(feature = "cuda")]
    fn on_cuda(&self) -> Result<&cuda::Linear> {
        match self {
            Self::Cuda(linear) => Ok(linear),
            Self::Cpu(_) => bail!("x is on a GPU; expected it on the CPU, with the weights"),
        }
    }
}
