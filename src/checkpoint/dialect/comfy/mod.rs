//! ComfyUI, which has no config: a file's metadata or a tensor beside each weight names the format.

pub(crate) mod blocks;
pub(crate) mod headers;

use super::scheme::Input;
use crate::checkpoint::files::json::Fields;
use crate::checkpoint::files::text::parse_json;
use crate::checkpoint::layer::names::LayerNames;
use crate::checkpoint::tensors::{Reader, Role};
use crate::error::about;
use crate::format::Format;
use candle_core::{DType, Result, bail};
use serde_json::Value;

pub(crate) const MARKER: &str = "comfy_quant";
const FULL_PRECISION: &str = "full_precision_matrix_mult";
/// The names of the scales in the older files, which `scaled_fp8` marks.
const OLD_SCALE: &str = "scale_weight";
const OLD_INPUT_SCALE: &str = "scale_input";

/// What a file says of one layer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Description {
    /// NVFP4 or MXFP8. Otherwise the layer is FP8, of the kind that its dtype says.
    pub blocks: Option<Format>,
    /// The layer's input must not be rounded.
    pub is_full_precision: bool,
}

impl Description {
    fn parse(layer: &Value) -> Result<Self> {
        let blocks = match layer.required::<String>("format")?.as_str() {
            "float8_e4m3fn" | "float8_e5m2" => None,
            "mxfp8" => Some(Format::Mxfp8),
            "nvfp4" => Some(Format::Nvfp4),
            format => bail!(
                "ComfyUI's {format} is not supported; expected float8_e4m3fn, float8_e5m2, mxfp8 or nvfp4"
            ),
        };
        // Any other setting may change what the weight means, as a rotation does.
        for (key, value) in layer.as_object().into_iter().flatten() {
            let is_known = match key.as_str() {
                "format" | FULL_PRECISION | "orig_dtype" | "orig_shape" => true,
                "group_size" => blocks.is_some_and(|format| *value == format.block().1),
                _ => false,
            };
            if !(is_known || value.is_null() || *value == false) {
                bail!("ComfyUI's setting `{key}`: {value} is not supported; expected none")
            }
        }
        Ok(Self { blocks, is_full_precision: layer.flag(FULL_PRECISION)? })
    }

    /// Of the layer with this `weight`, whose other tensors begin with `start`.
    pub(crate) fn find(reader: &Reader<'_>, weight: &str, start: &str) -> Result<Option<Self>> {
        let parse = |bytes: &[u8]| Self::parse(&parse_json(&String::from_utf8_lossy(bytes))?);
        let in_headers = reader.description(weight)?.map(|json| parse(&json)).transpose()?;
        let marker = format!("{start}{MARKER}");
        if !reader.contains(&marker) {
            // Without the headers, an older file's request for full precision goes unseen.
            let is_old = reader.contains(&format!("{start}{OLD_SCALE}"));
            let unseen = is_old.then_some(Self { blocks: None, is_full_precision: true });
            return Ok(in_headers.or(unseen));
        }
        let bytes = reader.open(&marker, Role::Values)?.whole()?.to_dtype(DType::U8)?;
        let mut own =
            parse(&bytes.flatten_all()?.to_vec1()?).map_err(|error| about(&marker, error))?;
        if let Some(other) = in_headers {
            if other.blocks != own.blocks {
                bail!("{marker}: the file describes the layer in two formats; expected one")
            }
            own.is_full_precision |= other.is_full_precision;
        }
        Ok(Some(own))
    }

    /// What happens to the layer's input, if other dialects would take it for `usual`.
    pub(crate) fn input(
        self,
        reader: &Reader<'_>,
        names: &LayerNames,
        usual: Input,
    ) -> Result<Input> {
        // The older files store 1 where nothing was calibrated.
        let is_placeholder = match &names.input_scale {
            Some(name) if name.ends_with(OLD_INPUT_SCALE) => {
                let scale = reader.open(name, Role::Scales)?.whole()?.to_dtype(DType::F32)?;
                scale.flatten_all()?.to_vec1::<f32>()? == [1.]
            }
            _ => false,
        };
        // ComfyUI multiplies in FP8 all the same, under a scale of 1. A token's own is more accurate.
        let is_uncalibrated = usual == Input::Unrounded && reader.quant.scheme.rules.is_empty();
        Ok(match (self.is_full_precision, is_placeholder || is_uncalibrated) {
            (true, _) => Input::Unrounded,
            (false, true) => Input::Dynamic(Format::Fp8Channel.into()),
            (false, false) => usual,
        })
    }
}
