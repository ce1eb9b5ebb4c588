//! From each producer's `quantization_config` to a [`Scheme`].

mod auto_round;
pub(super) mod comfy;
mod compressed_tensors;
mod fp8;
mod modelopt;
mod quark;
pub(super) mod scheme;

use super::files::json::Fields;
use crate::error::about;
use crate::format::{Format, ScaleRounding};
use candle_core::{Result, bail};
use scheme::{Input, Rule, Scheme};
use serde_json::Value;

const METHODS: &str =
    "fp8, fbgemm_fp8, mxfp8, mxfp4, compressed-tensors, modelopt, quark or auto-round";

/// Keys that give a dialect away when `quant_method` is absent.
const IDENTIFYING_KEYS: [(&str, &str); 11] = [
    ("quant_algo", "modelopt"),
    ("producer", "modelopt"),
    ("config_groups", "compressed-tensors"),
    ("global_quant_config", "quark"),
    ("qformat_weight", "mistral"),
    ("activation_scale_ub", "fbgemm-fp8"),
    ("activation_scheme", "fp8"),
    ("weight_block_size", "fp8"),
    ("load_in_4bit", "bitsandbytes"),
    ("load_in_8bit", "bitsandbytes"),
    ("bits", "integer weights"),
];

pub(crate) fn parse(config: &Value) -> Result<Scheme> {
    let is_empty = match config {
        Value::Null => true,
        Value::Object(fields) => fields.values().all(Value::is_null),
        _ => bail!("the quantization config is {config}; expected an object"),
    };
    if is_empty {
        return Ok(Scheme::default());
    }
    // A list of the layers that are left alone says only that the others are quantized.
    let mut keys = config.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    if keys.all(|(key, _)| key == "modules_to_not_convert") {
        return Ok(Scheme::undeclared(ScaleRounding::Standard));
    }
    // `hf_quant_config.json` and Mistral's `params.json` have their settings one level down.
    let settings = config.object("quantization")?.unwrap_or(config);
    let identified =
        IDENTIFYING_KEYS.iter().find(|(key, _)| settings.get(key).or(config.get(key)).is_some());
    let Some(method) = config.text("quant_method")?.or(identified.map(|(_, name)| (*name).into()))
    else {
        bail!("the quantization config has no `quant_method`; expected {METHODS}")
    };
    let (rules, rounding) = match method.replace('_', "-").as_str() {
        "fp8" => (fp8::fp8(settings)?, ScaleRounding::Standard),
        "mxfp8" => (fp8::mxfp8(settings)?, ScaleRounding::Standard),
        "mxfp4" => (vec![Rule::new(Format::Mxfp4, Input::Unrounded)], ScaleRounding::Standard),
        "quark" => (
            quark::rules(settings).map_err(|error| about("quark", error))?,
            ScaleRounding::Standard,
        ),
        "auto-round" => (
            auto_round::rules(settings).map_err(|error| about("auto-round", error))?,
            ScaleRounding::Standard,
        ),
        "fbgemm-fp8" => (fp8::fbgemm(settings)?, ScaleRounding::Standard),
        "mistral" => (fp8::mistral(settings)?, ScaleRounding::Standard),
        "compressed-tensors" => {
            let rounding = ScaleRounding::CompressedTensors;
            (compressed_tensors::rules(settings, rounding)?, rounding)
        }
        name if name.starts_with("modelopt") => {
            (modelopt::rules(settings)?, ScaleRounding::Standard)
        }
        _ => bail!("the quantization method `{method}` is not supported; expected {METHODS}"),
    };
    // A config may speak of the KV cache alone.
    if rules.is_empty() {
        return Ok(Scheme::undeclared(rounding));
    }
    let is_uncompressed = rounding == ScaleRounding::CompressedTensors
        && compressed_tensors::is_uncompressed(settings)?;
    Ok(Scheme { rules, is_uncompressed })
}
