//! ComfyUI, which has no config: a file's metadata or a tensor beside each weight names the format.
//!
//! Its NVFP4 and MXFP8 have ModelOpt's names, and often its shapes. But their scales are swizzled
//! and the first FP4 element is the high nibble, so they must never be read as ModelOpt's.

use crate::checkpoint::files::json::Fields;
use crate::checkpoint::files::text::parse_json;
use crate::checkpoint::layer::names::LayerNames;
use crate::checkpoint::layer::shape::WeightShape;
use crate::checkpoint::tensors::{Reader, Role, Stored};
use crate::error::about;
use crate::format::Format;
use candle_core::{DType, Result, bail};
use safetensors::tensor::Metadata;
use serde_json::{Value, json};

const METADATA_KEY: &str = "_quantization_metadata";
const MARKER: &str = "comfy_quant";
const TRANSFORMERS_ROOTS: [&str; 4] = ["model.", "language_model.", "backbone.", "lm_head."];

/// Checks the layers that the metadata of a safetensors file describes.
pub(crate) fn check_metadata(file: &Metadata) -> Result<()> {
    let Some(text) = file.metadata().as_ref().and_then(|notes| notes.get(METADATA_KEY)) else {
        return Ok(());
    };
    let description = parse_json(text).map_err(|error| about(METADATA_KEY, error))?;
    for (name, layer) in description.entries("layers")? {
        let layer = if layer.is_string() { &json!({"format": layer}) } else { layer };
        require_plain_fp8(layer).map_err(|error| about(name, error))?;
    }
    Ok(())
}

/// Checks the marker, if there is one, of the layer whose tensors begin with `start`.
pub(crate) fn check_marker(reader: &Reader<'_>, start: &str) -> Result<()> {
    let name = format!("{start}{MARKER}");
    if !reader.contains(&name) {
        return Ok(());
    }
    let bytes = reader.open(&name, Role::Values)?.whole()?.to_dtype(DType::U8)?.flatten_all()?;
    parse_json(&String::from_utf8_lossy(&bytes.to_vec1()?))
        .and_then(|layer| require_plain_fp8(&layer))
        .map_err(|error| about(name, error))
}

/// E4M3 under one scale is stored as in every other dialect.
fn require_plain_fp8(layer: &Value) -> Result<()> {
    let format = layer.required::<String>("format")?;
    if format != "float8_e4m3fn" {
        bail!(
            "ComfyUI's {format} is not supported; expected its float8_e4m3fn, or the model's \
             unquantized weights to quantize on load"
        )
    }
    // The second only chooses a kernel.
    let is_known = |key: &str| ["format", "full_precision_matrix_mult"].contains(&key);
    let mut settings = layer.as_object().into_iter().flatten();
    match settings.find(|(key, value)| !(is_known(key) || value.is_null() || **value == false)) {
        Some((key, _)) => bail!("ComfyUI's setting `{key}` is not supported; expected none"),
        None => Ok(()),
    }
}

/// With neither a config nor the file's metadata, refuses a layer that may be ComfyUI's. One of a
/// transformers model is taken for ModelOpt's, which often leaves `config.json` without a scheme.
pub(crate) fn refuse_lookalike(
    reader: &Reader<'_>,
    names: &LayerNames,
    (codes, scales): (&Stored<'_>, &Stored<'_>),
    shape: WeightShape,
) -> Result<()> {
    let quant = &reader.quant;
    let is_of_transformers = !codes.name.contains("diffusion_model")
        && TRANSFORMERS_ROOTS.iter().any(|root| codes.name.starts_with(root));
    if quant.is_quantized() || quant.folder.headers.contains_key(&codes.name) || is_of_transformers
    {
        return Ok(());
    }
    let format = match (codes.dtype, &names.global_scale) {
        (DType::U8, Some(global)) if global.ends_with("weight_scale_2") => Format::Nvfp4,
        (DType::F8E4M3, None) => Format::Mxfp8,
        _ => return Ok(()),
    };
    let (rows, cols) = format.scale_grid(shape.rows, shape.cols);
    let swizzled = [rows.next_multiple_of(128), cols.next_multiple_of(4)];
    if scales.name.ends_with("weight_scale") && scales.dims == swizzled {
        bail!(
            "{}: this may be ComfyUI's {format}, which is not supported, or ModelOpt's, which has \
             the same names and shapes; expected a `QuantConfig` that tells, from `Checkpoint`, \
             `QuantConfig::from_dir` or the model's `quantization_config`",
            codes.name
        )
    }
    Ok(())
}
