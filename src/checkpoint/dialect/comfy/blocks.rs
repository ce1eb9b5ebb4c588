//! ComfyUI's NVFP4 and MXFP8 have ModelOpt's names, and often its shapes. But their scales are
//! swizzled and the first FP4 element is the high nibble, so they must never be read as ModelOpt's.

use super::Description;
use super::headers::described_layers;
use crate::checkpoint::dialect::scheme::{Input, Rule};
use crate::checkpoint::layer::names::LayerNames;
use crate::checkpoint::layer::shape::WeightShape;
use crate::checkpoint::tensors::{Reader, Stored};
use crate::error::about;
use crate::format::element::Element;
use crate::format::{Format, Recipe, ScaleRounding, swizzled_shape};
use crate::ops::{self, with_bytes};
use candle_core::{DType, Device, Result, Tensor, bail};
use safetensors::tensor::Metadata;

const TRANSFORMERS_ROOTS: [&str; 4] = ["model.", "language_model.", "backbone.", "lm_head."];

/// The rule of a layer in `format`, with its codes and scales as every other dialect has them.
pub(crate) fn decode<'a>(
    format: Format,
    names: &LayerNames,
    (codes, scales): (&Stored<'_>, &Stored<'_>),
    shape: WeightShape,
) -> Result<(Rule, Stored<'a>, Stored<'a>)> {
    let dtype = format.element().dtype();
    if codes.dtype != dtype || shape.matrices.is_some() {
        bail!(
            "{}: the tensor is {:?} {:?}; expected one matrix of {dtype:?} for ComfyUI's {format}",
            codes.name,
            codes.dtype,
            codes.dims
        )
    }
    let input = match (format == Format::Nvfp4, &names.global_scale, &names.input_scale) {
        (true, None, _) => {
            bail!("{}: the NVFP4 weight has no global scale; expected `weight_scale_2`", codes.name)
        }
        (true, _, Some(_)) => Input::Calibrated(Recipe::new(format)),
        _ => Input::dynamic_like(format, ScaleRounding::Standard),
    };
    Ok((
        Rule::new(format, input),
        Stored::loaded(&codes.name, plain_codes(format, codes, shape)?)?,
        Stored::loaded(&scales.name, plain_scales(format, scales, shape)?)?,
    ))
}

/// Without the zeros that pad both sides to whole blocks, and with the low nibble first.
fn plain_codes(format: Format, codes: &Stored<'_>, shape: WeightShape) -> Result<Tensor> {
    let (element, block) = (format.element(), format.block().1);
    let padded =
        WeightShape::matrix(shape.rows.next_multiple_of(block), shape.cols.next_multiple_of(block));
    if padded.require_fit(codes).is_err() || !shape.cols.is_multiple_of(element.per_byte()) {
        shape.require_fit(codes)?;
    }
    let (stride, width) = (codes.dims[1], shape.cols / element.per_byte());
    let magnitudes = if element == Element::E2M1 { 0x77 } else { 0x7f };
    let (mut plain, mut padding) = (Vec::with_capacity(shape.rows * width), 0);
    with_bytes(&codes.whole()?, |bytes| {
        for (index, row) in bytes.chunks(stride).enumerate() {
            let (kept, rest) = row.split_at(if index < shape.rows { width } else { 0 });
            plain.extend_from_slice(kept);
            padding = rest.iter().fold(padding, |all, code| all | code & magnitudes);
        }
    })?;
    // What is not zero is no padding: the caller has the layer's size wrong.
    if padding != 0 {
        shape.require_fit(codes)?;
    }
    if element == Element::E2M1 {
        plain.iter_mut().for_each(|byte| *byte = byte.rotate_left(4));
    }
    Tensor::from_raw_buffer(&plain, codes.dtype, &[shape.rows, width], &Device::Cpu)
}

fn plain_scales(format: Format, scales: &Stored<'_>, shape: WeightShape) -> Result<Tensor> {
    let (rows, cols) = format.scale_grid(shape.rows, shape.cols);
    scales.require_dims(&<[usize; 2]>::from(swizzled_shape(rows, cols)?))?;
    let (mut stored, dtype) = (scales.whole()?, format.scale_type().dtype());
    if scales.is_inferred {
        let numbers = |tensor: &Tensor| tensor.to_dtype(DType::F32)?.to_vec2::<f32>();
        let narrow = stored.to_dtype(dtype)?;
        if numbers(&narrow)? == numbers(&stored)? {
            stored = narrow;
        }
    }
    let plain = ops::unswizzle_scales(&stored, &[rows, cols]);
    // E4M3 scales may be stored as their bytes.
    with_bytes(&plain.map_err(|error| about(&scales.name, error))?, |bytes| {
        Tensor::from_raw_buffer(bytes, dtype, &[rows, cols], &Device::Cpu)
    })?
}

/// Without the headers, such a layer is taken for ModelOpt's, which often leaves `config.json`
/// without a scheme.
fn is_of_transformers(name: &str) -> bool {
    !name.contains("diffusion_model")
        && TRANSFORMERS_ROOTS.iter().any(|root| name.starts_with(root))
}

/// Refuses a layer that no description was found for, if it may be in one of these formats.
pub(crate) fn refuse_lookalike(
    reader: &Reader<'_>,
    names: &LayerNames,
    (codes, scales): (&Stored<'_>, &Stored<'_>),
    shape: WeightShape,
) -> Result<()> {
    let format = match (codes.dtype, &names.global_scale) {
        (DType::U8, Some(global)) if global.ends_with("weight_scale_2") => Format::Nvfp4,
        (DType::F8E4M3, None) => Format::Mxfp8,
        _ => return Ok(()),
    };
    let (rows, cols) = format.scale_grid(shape.rows, shape.cols);
    let swizzled = <[usize; 2]>::from(swizzled_shape(rows, cols)?);
    if !scales.name.ends_with("weight_scale") || scales.dims != swizzled {
        return Ok(());
    }
    let (quant, name) = (&reader.quant, &codes.name);
    if quant.folder.comfy.is_declared || names.comfy.is_some() {
        bail!(
            "{name}: this looks like ComfyUI's {format}; expected `comfy_quant` or \
             `_quantization_metadata` to say so, under the name that the layer is loaded by"
        )
    }
    if !(quant.is_quantized()
        || quant.folder.headers.contains_key(name)
        || is_of_transformers(name))
    {
        bail!(
            "{name}: this may be ComfyUI's {format} or ModelOpt's, which has the same names and \
             shapes; expected a `QuantConfig` that tells, from `Checkpoint`, \
             `QuantConfig::from_dir` or the model's `quantization_config`"
        )
    }
    Ok(())
}

/// Checks a file that is to go to a stock `VarBuilder`, whose user may never read its headers. It
/// must have no layer that [`refuse_lookalike`] would then let pass.
pub(crate) fn check_for_stock_builder(file: &Metadata, has_scheme: bool) -> Result<()> {
    let layers = described_layers(file)?;
    let mut formats = layers.values().filter_map(|layer| Description::parse(layer).ok()?.blocks);
    let Some(format) = formats.next() else { return Ok(()) };
    let would_pass = |name: &String| {
        name.ends_with("weight_scale")
            && (has_scheme || is_of_transformers(name))
            && file.info(name).is_some_and(|scales| scales.shape.len() == 2)
    };
    match file.offset_keys().into_iter().find(would_pass) {
        Some(name) => bail!(
            "{name}: through a stock VarBuilder, ComfyUI's {format} could pass for ModelOpt's; \
             expected `Checkpoint::open`"
        ),
        None => Ok(()),
    }
}
