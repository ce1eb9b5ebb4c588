//! How a quantized layer and its config are spelt: DeepSeek's way for `fp8-block`, and
//! compressed-tensors' way for the other formats.

use crate::format::Format;
use crate::tensor::ScaledTensor;
use candle_core::{Result, Tensor};
use serde_json::{Value, json};

/// The tensors of the layer `name`.
pub fn tensors(name: &str, weight: &ScaledTensor) -> Result<Vec<(String, Tensor)>> {
    let (codes, scales) = match weight.format() {
        Format::Fp8Block { .. } => ("weight", "weight_scale_inv"),
        Format::Nvfp4 | Format::Mxfp4 => ("weight_packed", "weight_scale"),
        Format::Fp8Tensor | Format::Fp8Channel | Format::Mxfp8 => ("weight", "weight_scale"),
    };
    // compressed-tensors keeps a single scale in a vector.
    let scale_values = if weight.scales().rank() == 0 {
        weight.scales().reshape(1)?
    } else {
        weight.scales().clone()
    };
    let mut tensors = vec![(codes, weight.codes().clone()), (scales, scale_values)];
    if let Some(global) = weight.global_scale() {
        // This is the one scale that divides.
        tensors.push(("weight_global_scale", global.recip()?.reshape(1)?));
    }
    Ok(tensors.into_iter().map(|(key, tensor)| (format!("{name}.{key}"), tensor)).collect())
}

pub fn group_size(format: Format) -> Option<usize> {
    match format {
        Format::Mxfp8 | Format::Mxfp4 | Format::Nvfp4 => Some(format.block().1),
        Format::Fp8Tensor | Format::Fp8Channel | Format::Fp8Block { .. } => None,
    }
}

/// The value of `quantization_config`. `plain` lists the layers that keep their weights.
///
/// The FP8 formats declare dynamic activations. The FP4 formats are weight-only, since rounding
/// activations to four bits well takes calibration.
pub fn config(format: Format, plain: &[String]) -> Value {
    let arguments = |bits: u32, strategy: &str, dynamic: bool, scale_dtype: Option<&str>| {
        json!({
            "type": "float", "num_bits": bits, "symmetric": true, "strategy": strategy,
            "dynamic": dynamic, "group_size": group_size(format), "scale_dtype": scale_dtype,
        })
    };
    let mx = |bits, dynamic| arguments(bits, "group", dynamic, Some("torch.uint8"));
    let fp8 = |strategy| {
        ("float-quantized", arguments(8, strategy, false, None), arguments(8, "token", true, None))
    };
    let (name, weights, inputs) = match format {
        Format::Fp8Block { rows, cols } => {
            return json!({
                "quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic",
                "weight_block_size": [rows, cols], "modules_to_not_convert": plain,
            });
        }
        Format::Fp8Tensor => fp8("tensor"),
        Format::Fp8Channel => fp8("channel"),
        Format::Mxfp8 => ("mxfp8-quantized", mx(8, false), mx(8, true)),
        Format::Mxfp4 => ("mxfp4-pack-quantized", mx(4, false), Value::Null),
        Format::Nvfp4 => {
            let weights = arguments(4, "tensor_group", false, Some("torch.float8_e4m3fn"));
            ("nvfp4-pack-quantized", weights, Value::Null)
        }
    };
    json!({
        "quant_method": "compressed-tensors", "format": name, "quantization_status": "compressed",
        "ignore": plain,
        "config_groups": { "group_0": {
            "targets": ["Linear"], "format": name, "weights": weights, "input_activations": inputs,
        }},
    })
}
