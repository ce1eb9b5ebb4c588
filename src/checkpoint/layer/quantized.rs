//! A stored quantized weight: which format its tensors have, and any rectangle of it.

use super::names;
use super::names::LayerNames;
use super::scales::{TensorScales, expected_dims, fits, slice_grid, smallest_of_first};
use super::shape::WeightShape;
use crate::checkpoint::dialect::scheme::{Input, Scheme};
use crate::checkpoint::tensors::{Reader, Role, Stored, infer_dtype};
use crate::format::element::{E4M3_NAN, Element};
use crate::format::{Format, ScaleRounding, ScaleType};
use crate::ops::with_bytes;
use crate::tensor::ScaledTensor;
use candle_core::{DType, Result, bail};
use std::ops::Range;

pub(crate) struct Quantized<'a> {
    pub format: Format,
    shape: WeightShape,
    codes: Stored<'a>,
    scales: Scales<'a>,
    global_scale: Option<TensorScales>,
}

enum Scales<'a> {
    PerMatrix(TensorScales),
    Grid(Stored<'a>),
}

impl<'a> Quantized<'a> {
    /// Takes the likeliest format of the config that fits the tensors, with its input.
    pub(crate) fn resolve(
        reader: &Reader<'a>,
        layer: &str,
        names: &LayerNames,
        (codes, mut scales): (Stored<'a>, Stored<'a>),
        shape: WeightShape,
    ) -> Result<(Self, Input)> {
        let element = match codes.dtype {
            DType::F8E4M3 => Element::E4M3,
            DType::U8 => Element::E2M1,
            dtype => bail!(
                "{}: the dtype is {dtype:?}, yet there is a scale; expected F8E4M3, or FP4 packed in U8",
                codes.name
            ),
        };
        shape.require_fit(&codes)?;
        if let (Some(global), Element::E4M3) = (&names.global_scale, element) {
            bail!("{global}: the weight is FP8; expected a global scale only with NVFP4")
        }
        let (format, input) = choose_format(reader, layer, names, &scales, element, shape)?;

        let is_mx = format.scale_type() == ScaleType::E8M0;
        let is_block = matches!(format, Format::Fp8Block { .. });
        if scales.is_inferred
            && (is_mx || is_block)
            && let Some(bytes) = infer_dtype::exponent_bytes(&scales.whole()?, is_mx)?
        {
            scales = Stored::loaded(&scales.name, bytes)?;
        }
        if is_block && smallest_of_first(&scales)? > 32. {
            reader.quant.warn(format_args!(
                "{}: the scales are far above 1; they multiply, but may be reciprocals",
                scales.name
            ));
        }
        if let Some(wanted) = reader.quant.on_load.filter(|&wanted| wanted != format) {
            reader.quant.warn(format_args!(
                "{layer} is stored in {format}, and is not requantized to {wanted}"
            ));
        }
        let global_scale = names.global_scale.as_ref().map(|name| reader.open(name, Role::Scales));
        let weight = Self::new(format, shape, codes, scales, global_scale.transpose()?)?;
        Ok((weight, input))
    }

    /// A matrix that was quantized on load.
    pub(crate) fn from_tensor(
        name: &str,
        tensor: &ScaledTensor,
        shape: WeightShape,
    ) -> Result<Self> {
        let stored = |part: &candle_core::Tensor| Stored::loaded(name, part.clone());
        let global_scale = tensor.global_scale().map(stored).transpose()?;
        Self::new(
            tensor.format(),
            shape,
            stored(tensor.codes())?,
            stored(tensor.scales())?,
            global_scale,
        )
    }

    fn new(
        format: Format,
        shape: WeightShape,
        codes: Stored<'a>,
        scales: Stored<'a>,
        global_scale: Option<Stored<'a>>,
    ) -> Result<Self> {
        let scales = match format {
            Format::Fp8Tensor => Scales::PerMatrix(TensorScales::read(&scales, shape)?),
            _ => Scales::Grid(scales),
        };
        let global_scale =
            global_scale.map(|scale| TensorScales::read(&scale, shape)).transpose()?;
        Ok(Self { format, shape, codes, scales, global_scale })
    }

    /// For FP4, `cols` must start on a block.
    pub(crate) fn read(
        &self,
        matrix: usize,
        rows: &Range<usize>,
        cols: &Range<usize>,
    ) -> Result<ScaledTensor> {
        let shape = self.shape;
        let per_byte = self.format.element().per_byte();
        let (size, bytes) =
            ((shape.rows, shape.cols / per_byte), cols.start / per_byte..cols.end / per_byte);
        let codes = shape.read(&self.codes, matrix, size, rows.clone(), bytes)?;
        // A maximum has no early exit, so it vectorises.
        let largest_magnitude =
            |codes: &[u8]| codes.iter().fold(0, |max, code| max.max(code & 0x7f));
        if self.format.element() == Element::E4M3
            && with_bytes(&codes, largest_magnitude)? == E4M3_NAN
        {
            bail!("{}: a weight is NaN; expected finite values", self.codes.name)
        }
        let (format, scales) = match &self.scales {
            Scales::PerMatrix(scale) => (self.format, scale.weight_scale(shape, matrix, rows)?),
            Scales::Grid(grid) => slice_grid(self.format, grid, shape, matrix, (rows, cols))?,
        };
        let global_scale =
            self.global_scale.as_ref().map(|scale| scale.weight_scale(shape, matrix, rows));
        ScaledTensor::new(format, codes, scales, global_scale.transpose()?)
    }
}

fn choose_format(
    reader: &Reader<'_>,
    layer: &str,
    names: &LayerNames,
    scales: &Stored<'_>,
    element: Element,
    shape: WeightShape,
) -> Result<(Format, Input)> {
    let has_global = names.global_scale.is_some();
    let candidates_of = |scheme: &Scheme| {
        let mut candidates = scheme.candidates(layer, names.input_scale.is_some());
        candidates.retain(|&(format, _)| {
            format.element() == element && (format == Format::Nvfp4) == has_global
        });
        candidates
    };
    let mut candidates = candidates_of(&reader.quant.scheme);
    if candidates.is_empty() {
        let is_compressed_tensors = names.global_scale.as_deref().is_some_and(names::divides);
        let rounding = if is_compressed_tensors {
            ScaleRounding::CompressedTensors
        } else {
            ScaleRounding::Standard
        };
        candidates = candidates_of(&Scheme::undeclared(rounding));
    }
    if let Some(&found) = candidates.iter().find(|(format, _)| fits(*format, scales, shape)) {
        return Ok(found);
    }
    if element == Element::E2M1 && !has_global && fits(Format::Nvfp4, scales, shape) {
        bail!(
            "{layer}: the NVFP4 weight has no global scale; expected `weight_global_scale` or `weight_scale_2`"
        )
    }
    let mut expected = Vec::new();
    for (format, _) in candidates {
        let shape = format!("{:?} for {format}", expected_dims(format, shape));
        if !expected.contains(&shape) {
            expected.push(shape);
        }
    }
    bail!("{}: the shape is {:?}; expected {}", scales.name, scales.dims, expected.join(" or "))
}
