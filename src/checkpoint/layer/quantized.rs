//! A stored quantized weight: which format its tensors have, and any rectangle of it.

use super::names;
use super::names::LayerNames;
use super::scales::{
    TensorScales, expected_dims, fits, refuse_reciprocals, slice_grid, split_double_blocks,
};
use super::shape::WeightShape;
use crate::checkpoint::dialect::comfy::blocks;
use crate::checkpoint::dialect::scheme::{Input, Rule, Scheme};
use crate::checkpoint::tensors::{Reader, Role, Stored, infer_dtype};
use crate::error::about;
use crate::format::element::{E4M3_NAN, Element};
use crate::format::{Format, ScaleRounding, ScaleType};
use crate::ops::{self, with_bytes};
use crate::tensor::ScaledTensor;
use candle_core::{DType, Device, Result, Tensor, bail};
use std::ops::Range;

pub(crate) struct Quantized<'a> {
    pub format: Format,
    shape: WeightShape,
    /// In an uncompressed checkpoint, the values that are still to be rounded.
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
        (mut codes, mut scales): (Stored<'a>, Stored<'a>),
        shape: WeightShape,
    ) -> Result<(Self, Input)> {
        let element = match codes.dtype {
            DType::F8E4M3 => Some(Element::E4M3),
            DType::U8 => Some(Element::E2M1),
            _ if codes.is_float() && reader.quant.scheme.is_uncompressed => None,
            dtype => bail!(
                "{}: the dtype is {dtype:?}, yet there is a scale; expected F8E4M3, or FP4 packed in U8",
                codes.name
            ),
        };
        if let (Some(global), Some(Element::E4M3)) = (&names.global_scale, element) {
            bail!("{global}: the weight is FP8; expected a global scale only with NVFP4")
        }
        let rule;
        if let Some(format) = names.comfy.and_then(|description| description.blocks) {
            (rule, codes, scales) = blocks::decode(format, names, (&codes, &scales), shape)?;
        } else {
            shape.require_fit(&codes)?;
            blocks::refuse_lookalike(reader, names, (&codes, &scales), shape)?;
            rule = choose_rule(reader, layer, names, &scales, element, shape)?;
        }
        let Rule { weights: format, mut input, .. } = rule;
        if let Some(description) = names.comfy {
            input = description.input(reader, names, input)?;
        }
        if rule.has_double_blocks {
            scales = split_double_blocks(&scales, shape)?;
        }

        let is_mx = format.scale_type() == ScaleType::E8M0;
        let is_block = matches!(format, Format::Fp8Block { .. });
        if scales.is_inferred
            && (is_mx || is_block)
            && let Some(bytes) = infer_dtype::exponent_bytes(&scales.whole()?, is_mx)?
        {
            scales = Stored::loaded(&scales.name, bytes)?;
        }
        if format.scale_type() == ScaleType::F32 && !reader.quant.allows_large_scales {
            refuse_reciprocals(&scales)?;
        }
        if let Some(wanted) =
            reader.quant.on_load.map(|recipe| recipe.format).filter(|&wanted| wanted != format)
        {
            reader.quant.warn(format_args!(
                "{layer} is stored in {format}, and is not requantized to {wanted}"
            ));
        }
        let global_scale = names.global_scale.as_ref().map(|name| reader.open(name, Role::Scales));
        let weight = Self::new(format, shape, codes, scales, global_scale.transpose()?)?;
        Ok((weight, input))
    }

    /// E4M3 values that were simply cast, under a scale of 1.
    pub(crate) fn from_cast(codes: Stored<'a>, shape: WeightShape) -> Result<Self> {
        shape.require_fit(&codes)?;
        let one = Stored::loaded(&codes.name, Tensor::new(1f32, &Device::Cpu)?)?;
        Self::new(Format::Fp8Tensor, shape, codes, one, None)
    }

    /// A matrix that was quantized on load.
    pub(crate) fn from_tensor(
        name: &str,
        tensor: &ScaledTensor,
        shape: WeightShape,
    ) -> Result<Self> {
        let stored = |part: &Tensor| Stored::loaded(name, part.clone());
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
            Format::Fp8Channel
            | Format::Fp8Block { .. }
            | Format::Mxfp8
            | Format::Nvfp4
            | Format::Mxfp4 => Scales::Grid(scales),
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
        let (format, scales) = match &self.scales {
            Scales::PerMatrix(scale) => (self.format, scale.weight_scale(shape, matrix, rows)?),
            Scales::Grid(grid) => slice_grid(self.format, grid, shape, matrix, (rows, cols))?,
        };
        let global_scale =
            self.global_scale.as_ref().map(|scale| scale.weight_scale(shape, matrix, rows));
        let global_scale = global_scale.transpose()?;
        let with_codes =
            |codes| ScaledTensor::new(format, codes, scales.clone(), global_scale.clone());

        let per_byte = if self.codes.is_float() { 1 } else { format.element().per_byte() };
        let (size, bytes) =
            ((shape.rows, shape.cols / per_byte), cols.start / per_byte..cols.end / per_byte);
        let mut codes = shape.read(&self.codes, matrix, size, rows.clone(), bytes)?;
        if self.codes.is_float() {
            codes = compress(&codes, format.element(), with_codes)
                .map_err(|error| about(&self.codes.name, error))?;
        }
        // A maximum has no early exit, so it vectorises.
        let largest_magnitude =
            |codes: &[u8]| codes.iter().fold(0, |max, code| max.max(code & 0x7f));
        if self.format.element() == Element::E4M3
            && with_bytes(&codes, largest_magnitude)? == E4M3_NAN
        {
            bail!("{}: a weight is NaN; expected finite values", self.codes.name)
        }
        with_codes(codes)
    }
}

/// The codes of `values` under given scales, which `with_codes` adds to any codes.
fn compress(
    values: &Tensor,
    element: Element,
    with_codes: impl Fn(Tensor) -> Result<ScaledTensor>,
) -> Result<Tensor> {
    // An observer that minimizes the error clips a little, but never by this factor.
    const MOST_CLIPPED: f32 = 8.;
    let (rows, cols) = values.dims2()?;
    if !cols.is_multiple_of(element.per_byte()) {
        bail!("FP4 with {cols} columns; expected an even number")
    }
    let pack = |codes: &[u8]| {
        let byte = |codes: &[u8]| codes.iter().rev().fold(0, |byte, code| byte << 4 | code);
        let bytes: Vec<u8> = codes.chunks(element.per_byte()).map(byte).collect();
        Tensor::from_raw_buffer(&bytes, element.dtype(), &[rows, bytes.len() / rows], &Device::Cpu)
    };
    let ones = with_codes(pack(&vec![element.encode(1., 1.); rows * cols])?)?;
    let scales = ops::dequantize(&ones, DType::F32)?.flatten_all()?.to_vec1::<f32>()?;
    let values = values.to_dtype(DType::F32)?.flatten_all()?.to_vec1::<f32>()?;
    let encode = |(value, scale): (f32, f32)| match value.abs() {
        0. => Ok(0),
        size if size <= MOST_CLIPPED * element.max() * scale => Ok(element.encode(value, scale)),
        _ => bail!("a weight is {value:e} and its scale {scale:e}; expected the scale to cover it"),
    };
    pack(&values.into_iter().zip(scales).map(encode).collect::<Result<Vec<_>>>()?)
}

/// The likeliest rule whose format fits the tensors. An uncompressed weight has no `element`.
fn choose_rule(
    reader: &Reader<'_>,
    layer: &str,
    names: &LayerNames,
    scales: &Stored<'_>,
    element: Option<Element>,
    shape: WeightShape,
) -> Result<Rule> {
    let has_global = names.global_scale.is_some();
    let candidates_of = |scheme: &Scheme| {
        let mut candidates = scheme.candidates(layer, names.input_scale.is_some());
        candidates.retain(|Rule { weights, .. }| {
            element.is_none_or(|element| weights.element() == element)
                && (*weights == Format::Nvfp4) == has_global
        });
        candidates
    };
    let mut candidates = candidates_of(&reader.quant.scheme);
    if candidates.is_empty() && element.is_some() {
        let is_compressed_tensors = names.global_scale.as_deref().is_some_and(names::divides);
        let rounding = if is_compressed_tensors {
            ScaleRounding::CompressedTensors
        } else {
            ScaleRounding::Standard
        };
        candidates = candidates_of(&Scheme::undeclared(rounding));
    }
    if let Some(found) = candidates.iter().find(|rule| fits(rule.stored_blocks(), scales, shape)) {
        return Ok(found.clone());
    }
    if element != Some(Element::E4M3) && !has_global && fits(Format::Nvfp4, scales, shape) {
        bail!(
            "{layer}: the NVFP4 weight has no global scale; expected `weight_global_scale` or `weight_scale_2`"
        )
    }
    let mut expected = Vec::new();
    for rule in candidates {
        let dims = format!("{:?} for {}", expected_dims(rule.stored_blocks(), shape), rule.weights);
        if !expected.contains(&dims) {
            expected.push(dims);
        }
    }
    if expected.is_empty() {
        expected.push("the scales of a format in the config".into());
    }
    bail!("{}: the shape is {:?}; expected {}", scales.name, scales.dims, expected.join(" or "))
}
