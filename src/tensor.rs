//! A quantized tensor: codes, scales and a format, checked against each other once.

use crate::format::{Format, InputRounding, ScaleLayout, ScaleType};
use candle_core::{CpuStorage, DType, Device, Result, Shape, Storage, Tensor, bail};

/// A quantized tensor of two or more axes. An element's value is its code times its block's scale,
/// times the global scale if there is one: every scale multiplies.
///
/// | Format | Codes | Scales of `[.., N, K]` |
/// |---|---|---|
/// | `Fp8Tensor` | `F8E4M3` | `F32` `[]`, or `[..]` for one scale a matrix |
/// | `Fp8Channel` | `F8E4M3` | `F32` `[.., N, 1]` |
/// | `Fp8Block` | `F8E4M3` | `F32` `[.., ceil(N / rows), ceil(K / cols)]` |
/// | `Mxfp8` | `F8E4M3` | `U8` `[.., N, ceil(K / 32)]` |
/// | `Nvfp4` | `U8` `[.., N, K / 2]` | `F8E4M3` `[.., N, ceil(K / 16)]`; global `F32` `[]` or `[..]` |
/// | `Mxfp4` | `U8` `[.., N, K / 2]` | `U8` `[.., N, ceil(K / 32)]` |
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use candle_fp8::{Format, ScaledTensor};
///
/// let codes = Tensor::zeros((192, 256), DType::F8E4M3, &Device::Cpu)?;
/// let scales = Tensor::ones((2, 2), DType::F32, &Device::Cpu)?;
/// let weight = ScaledTensor::new(Format::FP8_BLOCK, codes, scales, None)?;
/// assert_eq!(weight.dims(), [192, 256]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ScaledTensor {
    format: Format,
    shape: Shape,
    codes: Tensor,
    scales: Tensor,
    global_scale: Option<Tensor>,
}

impl ScaledTensor {
    /// Checks dtypes, shapes and devices. NVFP4 needs `global_scale`, and no other format takes it.
    ///
    /// F16 and BF16 scales are widened. One scale for the tensor, each matrix or each row may come
    /// with or without axes of size 1. Strided parts are copied.
    pub fn new(
        format: Format,
        codes: Tensor,
        scales: Tensor,
        global_scale: Option<Tensor>,
    ) -> Result<Self> {
        let element = format.element();
        if codes.dtype() != element.dtype() {
            bail!("{format} codes are {:?}; expected {:?}", codes.dtype(), element.dtype())
        }
        let [leading @ .., rows, bytes] = codes.dims() else {
            bail!("{format} codes have shape {:?}; expected two or more axes", codes.dims())
        };
        let dims = [leading, &[*rows, bytes.saturating_mul(element.per_byte())]].concat();
        let grid = format.scale_shape(&dims, ScaleLayout::RowMajor)?;

        let scales = checked_part("scales", scales, format.scale_type(), &codes)?;
        let scales = match format {
            Format::Fp8Tensor => one_per_matrix("scales", scales, leading)?,
            _ if scales.dims() == grid => scales,
            Format::Fp8Channel if squeezed(scales.dims()) == squeezed(&grid) => {
                scales.reshape(grid)?
            }
            _ => bail!(
                "{format} scales have shape {:?}; expected {grid:?} for a tensor of {dims:?}",
                scales.dims()
            ),
        };
        let global_scale = match (global_scale, format == Format::Nvfp4) {
            (Some(global), true) => {
                let global = checked_part("global scales", global, ScaleType::F32, &codes)?;
                Some(one_per_matrix("global scales", global, leading)?)
            }
            (None, false) => None,
            (None, true) => bail!("nvfp4 has no global scale; expected one in F32"),
            (Some(_), false) => bail!("{format} got a global scale; only nvfp4 has one"),
        };
        Ok(Self { format, shape: dims.into(), codes: contiguous(codes)?, scales, global_scale })
    }

    /// How the tensor is quantized.
    pub fn format(&self) -> Format {
        self.format
    }

    /// The shape in elements, which for FP4 is twice as wide as the codes.
    pub fn dims(&self) -> &[usize] {
        self.shape.dims()
    }

    /// The device of all parts.
    pub fn device(&self) -> &Device {
        self.codes.device()
    }

    /// The elements, contiguous.
    pub fn codes(&self) -> &Tensor {
        &self.codes
    }

    /// The block scales, contiguous and in plain rows.
    pub fn scales(&self) -> &Tensor {
        &self.scales
    }

    /// NVFP4's second-level scale.
    pub fn global_scale(&self) -> Option<&Tensor> {
        self.global_scale.as_ref()
    }

    /// The same tensor on `device`.
    pub fn to_device(&self, device: &Device) -> Result<Self> {
        let global_scale = self.global_scale.as_ref().map(|scale| moved(scale, device));
        Ok(Self {
            format: self.format,
            shape: self.shape.clone(),
            codes: moved(&self.codes, device)?,
            scales: moved(&self.scales, device)?,
            global_scale: global_scale.transpose()?,
        })
    }

    /// `len` rows (`axis` 0) or columns (`axis` 1) of a matrix, if they begin with a scale block.
    pub(crate) fn narrow(&self, axis: usize, start: usize, len: usize) -> Result<Option<Self>> {
        let (block, per_byte) = match axis {
            0 => (self.format.block().0, 1),
            _ => (self.format.block().1, self.format.element().per_byte()),
        };
        let scales = match block {
            usize::MAX => self.scales.clone(),
            _ if !start.is_multiple_of(block) => return Ok(None),
            _ => self.scales.narrow(axis, start / block, len.div_ceil(block))?,
        };
        let codes = self.codes.narrow(axis, start / per_byte, len / per_byte)?;
        Self::new(self.format, codes, scales, self.global_scale.clone()).map(Some)
    }

    /// Entry `index` of the first axis of a stack of matrices, without a copy.
    pub fn get(&self, index: usize) -> Result<Self> {
        if self.dims().len() < 3 {
            bail!("cannot index a scaled tensor of {:?}; expected a stack", self.dims())
        }
        let entry =
            |part: &Tensor| if part.rank() == 0 { Ok(part.clone()) } else { part.get(index) };
        let global_scale = self.global_scale.as_ref().map(entry).transpose()?;
        Self::new(self.format, entry(&self.codes)?, entry(&self.scales)?, global_scale)
    }
}

fn checked_part(name: &str, part: Tensor, kind: ScaleType, codes: &Tensor) -> Result<Tensor> {
    if !part.device().same_device(codes.device()) {
        let (found, expected) = (part.device().location(), codes.device().location());
        bail!("the {name} are on {found:?}; expected {expected:?}, where the codes are")
    }
    match (part.dtype(), kind) {
        (DType::F16 | DType::BF16, ScaleType::F32) => contiguous(part.to_dtype(DType::F32)?),
        (dtype, _) if dtype == kind.dtype() => contiguous(part),
        (dtype, _) => bail!("the {name} are {dtype:?}; expected {:?}", kind.dtype()),
    }
}

/// `scales` shaped `[]`, or as the `leading` axes of a stack of matrices.
pub(crate) fn one_per_matrix(name: &str, scales: Tensor, leading: &[usize]) -> Result<Tensor> {
    match scales.dims() {
        _ if scales.elem_count() == 1 => scales.reshape(()),
        dims if squeezed(dims) == squeezed(leading) => scales.reshape(leading),
        dims => bail!("the {name} have shape {dims:?}; expected one number, or {leading:?}"),
    }
}

pub(crate) fn squeezed(dims: &[usize]) -> Vec<usize> {
    dims.iter().copied().filter(|&size| size != 1).collect()
}

/// candle uploads all of the storage behind a view, so one expert of a stack is copied out first.
fn moved(tensor: &Tensor, device: &Device) -> Result<Tensor> {
    let stored = match &*tensor.storage_and_layout().0 {
        Storage::Cpu(CpuStorage::U8(values)) => values.len(),
        Storage::Cpu(CpuStorage::F8E4M3(values)) => values.len(),
        Storage::Cpu(CpuStorage::BF16(values)) => values.len(),
        Storage::Cpu(CpuStorage::F16(values)) => values.len(),
        Storage::Cpu(CpuStorage::F32(values)) => values.len(),
        _ => 0,
    };
    if stored > tensor.elem_count() && !device.is_cpu() {
        return tensor.force_contiguous()?.to_device(device);
    }
    tensor.to_device(device)
}

/// candle has no CUDA kernel that copies a strided `F8E4M3` view, so that goes by the host.
pub(crate) fn contiguous(tensor: Tensor) -> Result<Tensor> {
    if tensor.dtype() == DType::F8E4M3 && !tensor.is_contiguous() {
        return tensor.to_device(&Device::Cpu)?.contiguous()?.to_device(tensor.device());
    }
    tensor.contiguous()
}

/// A weight or an activation, quantized or not. Functions take `impl Into<Operand>`, so pass a
/// [`Tensor`] or a [`ScaledTensor`], or a reference to one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Operand {
    /// F32, F16 or BF16 values.
    Plain(Tensor),
    /// Codes and scales.
    Scaled(ScaledTensor),
}

impl Operand {
    /// The shape in elements.
    pub fn dims(&self) -> &[usize] {
        match self {
            Self::Plain(tensor) => tensor.dims(),
            Self::Scaled(tensor) => tensor.dims(),
        }
    }

    /// The format, if the operand is quantized.
    pub fn format(&self) -> Option<Format> {
        match self {
            Self::Plain(_) => None,
            Self::Scaled(tensor) => Some(tensor.format()),
        }
    }

    /// The device that holds the operand.
    pub fn device(&self) -> &Device {
        self.elements().device()
    }

    /// The values, or the codes.
    pub(crate) fn elements(&self) -> &Tensor {
        match self {
            Self::Plain(tensor) => tensor,
            Self::Scaled(tensor) => tensor.codes(),
        }
    }

    pub(crate) fn to_device(&self, device: &Device) -> Result<Self> {
        Ok(match self {
            Self::Plain(tensor) => moved(tensor, device)?.into(),
            Self::Scaled(tensor) => tensor.to_device(device)?.into(),
        })
    }
}

impl From<Tensor> for Operand {
    fn from(tensor: Tensor) -> Self {
        Self::Plain(tensor)
    }
}

impl From<ScaledTensor> for Operand {
    fn from(tensor: ScaledTensor) -> Self {
        Self::Scaled(tensor)
    }
}

impl<T: Clone + Into<Operand>> From<&T> for Operand {
    fn from(operand: &T) -> Self {
        operand.clone().into()
    }
}

/// The weights of one grouped product, before they are packed.
pub(crate) struct WeightStack {
    /// The parts of the first group's matrix, one below the other, then of the second, and so on.
    pub weights: Vec<Operand>,
    /// F32, with a number for every row of `weights` in the same order.
    pub bias: Option<Tensor>,
    pub input: InputRounding,
}
