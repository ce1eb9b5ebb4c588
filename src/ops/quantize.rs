//! Values to codes and scales, for whole tensors and for the masked layout.

use super::host::{self, Locked};
use super::{SideOutput, check, with_last};
use crate::cpu;
use crate::format::{Format, GlobalScale, Recipe, ScaleLayout, ScaleType};
use crate::tensor::{ScaledTensor, one_per_matrix};
use candle_core::{
    CpuStorage, CustomOp1, D, DType, Device, Layout, Result, Shape, Storage, Tensor, bail,
};
#[cfg(feature = "cuda")]
use {crate::cuda, candle_core::CudaStorage};

/// Quantizes with scales from the data. `Fp8Tensor`, and NVFP4's global scale, cover all of `x`.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use candle_fp8::{Format, ops};
///
/// let x = Tensor::new(&[[1f32, -2., 3.5], [0., 56., 448.]], &Device::Cpu)?;
/// let quantized = ops::quantize(&x, Format::Fp8Channel)?;
/// assert_eq!(quantized.scales().to_vec2::<f32>()?, [[3.5 / 448.], [1.]]);
/// assert_eq!(ops::dequantize(&quantized, DType::F32)?.to_vec2::<f32>()?, x.to_vec2::<f32>()?);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn quantize(x: &Tensor, recipe: impl Into<Recipe>) -> Result<ScaledTensor> {
    Quantize::new(x, recipe.into(), None, false)?.apply()
}

/// Quantizes to `Fp8Tensor` with the given scale, or to `Nvfp4` with the given global scale.
/// `scale` multiplies when decoding, and holds one number or one for each matrix.
///
/// Scales must be positive and finite. That is checked on the CPU only, to keep a GPU from waiting.
pub fn quantize_with_scale(
    x: &Tensor,
    recipe: impl Into<Recipe>,
    scale: &Tensor,
) -> Result<ScaledTensor> {
    Quantize::new(x, recipe.into(), Some(scale), false)?.apply()
}

/// The largest magnitude of a matrix on the CPU. NaN and infinity are errors.
pub(crate) fn largest_magnitude(x: &Tensor) -> Result<f32> {
    let x = check::plain_input("the weight", x, x.dim(D::Minus1)?, &Device::Cpu)?;
    let amax = cpu::largest_magnitude_of(&Locked::new(&x).matrices()?);
    if !amax.is_finite() {
        bail!("the weight holds {amax}; expected finite numbers")
    }
    Ok(amax)
}

/// Quantizes `x` to NVFP4 with the global scale of a larger tensor, whose largest magnitude is `amax`.
pub(crate) fn quantize_for_magnitude(
    x: &Tensor,
    recipe: Recipe,
    amax: f32,
) -> Result<ScaledTensor> {
    quantize_with_scale(x, recipe, &Tensor::new(recipe.global_scale(amax).multiplier, x.device())?)
}

/// Quantizes the first `counts[e]` rows of each matrix of `x [E, M, K]`; the other rows are not
/// read, and their codes and scales are zero. `counts` is U32 or I32 `[E]`, clamped to `0..=M`.
/// Blocks are one row high. `Fp8Tensor` and `Nvfp4` need `scale`; the others take none.
pub fn masked_quantize(
    x: &Tensor,
    counts: &Tensor,
    recipe: impl Into<Recipe>,
    scale: Option<&Tensor>,
) -> Result<ScaledTensor> {
    Quantize::new(x, recipe.into(), scale, false)?.masked(counts)?.apply()
}

/// [`masked_quantize`] of `silu(x[.., :K]) * x[.., K:]`, computed in F32 and rounded to `x`'s dtype.
/// A value that would overflow F16 stays F32.
pub fn masked_silu_mul_quantize(
    x: &Tensor,
    counts: &Tensor,
    recipe: impl Into<Recipe>,
    scale: Option<&Tensor>,
) -> Result<ScaledTensor> {
    Quantize::new(x, recipe.into(), scale, true)?.masked(counts)?.apply()
}

/// Returns the codes. What the caller did not give of the scales goes to the side outputs.
struct Quantize {
    /// The contiguous input.
    x: Tensor,
    recipe: Recipe,
    /// The scale of `Fp8Tensor` or the global scale of `Nvfp4`: F32, `[]` or one for each matrix.
    given_scale: Option<Tensor>,
    /// U32 or I32, one for each matrix.
    counts: Option<Tensor>,
    /// Whether a row of `x` is a gate and an up projection side by side.
    silu_mul: bool,
    code_shape: Vec<usize>,
    scale_shape: Vec<usize>,
    scales: SideOutput,
    global_scale: SideOutput,
}

impl Quantize {
    fn new(x: &Tensor, recipe: Recipe, scale: Option<&Tensor>, silu_mul: bool) -> Result<Self> {
        recipe.validate()?;
        let format = recipe.format;
        let [leading @ .., _, width] = x.dims() else {
            bail!("x has shape {:?}; expected two or more axes to quantize", x.dims())
        };
        let per_byte = format.element().per_byte();
        let unit = per_byte * (1 + usize::from(silu_mul));
        if !width.is_multiple_of(unit) {
            bail!(
                "x has shape {:?}; expected a last axis that {unit} divides for {format}",
                x.dims()
            )
        }
        let cols = width / unit * per_byte;
        Ok(Self {
            given_scale: scale.map(|scale| given_scale(scale, format, leading, x)).transpose()?,
            x: check::plain_input("x", x, *width, x.device())?,
            recipe,
            counts: None,
            silu_mul,
            code_shape: with_last(x.dims(), cols / per_byte),
            scale_shape: format.scale_shape(&with_last(x.dims(), cols), ScaleLayout::RowMajor)?,
            scales: SideOutput::default(),
            global_scale: SideOutput::default(),
        })
    }

    fn masked(self, counts: &Tensor) -> Result<Self> {
        let format = self.recipe.format;
        if format.has_tensor_scale() && self.given_scale.is_none() {
            bail!("masked {format} got no scale; expected one number, or one for each expert")
        }
        if !format.has_tensor_scale() && format.block().0 != 1 {
            bail!("cannot quantize masked rows to {format}; expected blocks of one row")
        }
        Ok(Self { counts: Some(check::counts(counts, self.x.dims(), self.x.device())?), ..self })
    }

    fn apply(self) -> Result<ScaledTensor> {
        // The search has no CUDA kernel.
        if self.recipe.searches() && !self.x.device().is_cpu() {
            let (device, on_cpu) =
                (self.x.device().clone(), |x: &Tensor| x.to_device(&Device::Cpu));
            let given_scale = self.given_scale.as_ref().map(on_cpu).transpose()?;
            let counts = self.counts.as_ref().map(on_cpu).transpose()?;
            return Self { x: on_cpu(&self.x)?, given_scale, counts, ..self }
                .apply()?
                .to_device(&device);
        }
        let (format, given) = (self.recipe.format, self.given_scale.clone());
        let (scales, global_scale) = (self.scales.clone(), self.global_scale.clone());
        let codes = if self.x.elem_count() == 0 {
            self.empty()?
        } else {
            self.x.clone().apply_op1(self)?
        };
        let (scales, global_scale) = match (format, given) {
            (Format::Fp8Tensor, Some(given)) => (given, None),
            (Format::Nvfp4, Some(given)) => (scales.get()?, Some(given)),
            (Format::Nvfp4, None) => (scales.get()?, Some(global_scale.get()?)),
            _ => (scales.get()?, None),
        };
        ScaledTensor::new(format, codes, scales, global_scale)
    }

    /// The results for no elements: a scale for the whole tensor is that of a tensor of zeros.
    fn empty(&self) -> Result<Tensor> {
        let (format, device) = (self.recipe.format, self.x.device());
        let scales = match format {
            Format::Fp8Tensor => {
                Tensor::new(self.recipe.block_scale(0., GlobalScale::ONE).divisor, device)?
            }
            _ => Tensor::zeros(&*self.scale_shape, format.scale_type().dtype(), device)?,
        };
        self.scales.set_tensor(scales);
        self.global_scale.set_tensor(Tensor::new(1f32, device)?);
        Tensor::zeros(&*self.code_shape, format.element().dtype(), device)
    }
}

fn given_scale(scale: &Tensor, format: Format, leading: &[usize], x: &Tensor) -> Result<Tensor> {
    if !format.has_tensor_scale() {
        bail!("{format} got a scale; only fp8-tensor and nvfp4 take one")
    }
    check::on_device("scale", scale, x.device())?;
    check::float("scale", scale.dtype())?;
    let scale = one_per_matrix("scales", scale.to_dtype(DType::F32)?.contiguous()?, leading)?;
    if scale.device().is_cpu() {
        Locked::new(&scale).slice()?.iter().try_for_each(|&s| check::positive("scale", s))?;
    }
    Ok(scale)
}

impl CustomOp1 for Quantize {
    fn name(&self) -> &'static str {
        "candle-fp8 quantize"
    }

    fn cpu_fwd(&self, x: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let x = Locked::input(x, layout);
        let x = x.matrices()?;
        let given_scale = host::floats(self.given_scale.as_ref())?;
        let counts = self.counts.as_ref().map(|counts| host::counts(counts, x.rows)).transpose()?;
        let quantizer = cpu::Quantizer {
            recipe: self.recipe,
            given_scale: given_scale.as_deref(),
            counts: counts.as_deref(),
            silu_mul: self.silu_mul,
        };
        let result = quantizer.run(&x);

        let format = self.recipe.format;
        let scales = match format.scale_type() {
            ScaleType::F32 => CpuStorage::F32(result.scales.iter().map(|s| s.divisor).collect()),
            kind => {
                host::byte_storage(result.scales.iter().map(|s| s.code).collect(), kind.dtype())
            }
        };
        self.scales.set(Storage::Cpu(scales), &*self.scale_shape);
        self.global_scale.set(Storage::Cpu(CpuStorage::F32(vec![result.global_scale])), ());
        Ok((
            host::byte_storage(result.codes, format.element().dtype()),
            self.code_shape.clone().into(),
        ))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(&self, x: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        let quantizer = cuda::Quantizer {
            recipe: self.recipe,
            given_scale: self.given_scale.as_ref(),
            counts: self.counts.as_ref(),
            silu_mul: self.silu_mul,
        };
        let [codes, scales] =
            [&self.code_shape, &self.scale_shape].map(|dims| dims.iter().product());
        let result = quantizer.run(&x.device, &self.x, codes, scales)?;
        self.scales.set(Storage::Cuda(result.scales), &*self.scale_shape);
        self.global_scale.set(Storage::Cuda(result.global_scale), ());
        Ok((result.codes, self.code_shape.clone().into()))
    }
}
