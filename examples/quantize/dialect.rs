//! How a quantized layer and its config are spelt: DeepSeek's way for `fp8-block`, and
//! compressed-tensors' way for the other formats.

use anyhow::{Context, Result, bail, ensure};
use candle_core::{D, DType, Tensor};
use candle_fp8::{Format, ops};
use serde_json::{Value, json};

/// The tensors of the layer `name`, whose plain weight is `weight`.
pub fn encode(name: &str, weight: &Tensor, format: Format) -> Result<Vec<(String, Tensor)>> {
    let (columns, group) = (weight.dim(D::Minus1)?, group_size(format).unwrap_or(1));
    ensure!(
        columns.is_multiple_of(group),
        "{name} has {columns} columns, and compressed-tensors needs a multiple of {group} for \
         {format}; leave the layer out with --skip"
    );
    // A NaN would go into the file unseen, and be refused only when it is loaded.
    let sum = (weight * 0.)?.sum_all()?.to_dtype(DType::F32)?.to_scalar::<f32>()?;
    ensure!(sum == 0., "{name} holds NaN or infinite weights");
    let weight = ops::quantize(weight, format).with_context(|| name.to_owned())?;
    let (codes, scales) = match format {
        Format::Fp8Block { .. } => ("weight", "weight_scale_inv"),
        Format::Nvfp4 | Format::Mxfp4 => ("weight_packed", "weight_scale"),
        _ => ("weight", "weight_scale"),
    };
    let mut tensors = vec![(codes, weight.codes().clone()), (scales, weight.scales().clone())];
    if let Some(global) = weight.global_scale() {
        // This is the one scale that divides.
        tensors.push(("weight_global_scale", global.recip()?.reshape(1)?));
    }
    Ok(tensors.into_iter().map(|(key, tensor)| (format!("{name}.{key}"), tensor)).collect())
}

fn group_size(format: Format) -> Option<usize> {
    match format {
        Format::Mxfp8 | Format::Mxfp4 => Some(32),
        Format::Nvfp4 => Some(16),
        _ => None,
    }
}

/// The value of `quantization_config`. `plain` lists the layers that keep their weights.
///
/// The FP8 formats declare dynamic activations. The FP4 formats are weight-only, since rounding
/// activations to four bits well takes calibration.
pub fn config(format: Format, plain: &[String]) -> Result<Value> {
    let arguments = |bits: u32, strategy: &str, dynamic: bool, scale_dtype: Option<&str>| {
        json!({
            "type": "float", "num_bits": bits, "symmetric": true, "strategy": strategy,
            "dynamic": dynamic, "group_size": group_size(format), "scale_dtype": scale_dtype,
        })
    };
    let mx = |bits, dynamic| arguments(bits, "group", dynamic, Some("torch.uint8"));
    let (name, weights, inputs) = match format {
        Format::Fp8Block { rows, cols } => {
            return Ok(json!({
                "quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic",
                "weight_block_size": [rows, cols], "modules_to_not_convert": plain,
            }));
        }
        Format::Fp8Channel => {
            let tokens = arguments(8, "token", true, None);
            ("float-quantized", arguments(8, "channel", false, None), tokens)
        }
        Format::Mxfp8 => ("mxfp8-quantized", mx(8, false), mx(8, true)),
        Format::Mxfp4 => ("mxfp4-pack-quantized", mx(4, false), Value::Null),
        Format::Nvfp4 => {
            let weights = arguments(4, "tensor_group", false, Some("torch.float8_e4m3fn"));
            ("nvfp4-pack-quantized", weights, Value::Null)
        }
        _ => bail!("cannot write {format}; expected fp8-block, fp8-channel, mxfp8, nvfp4 or mxfp4"),
    };
    Ok(json!({
        "quant_method": "compressed-tensors", "format": name, "quantization_status": "compressed",
        "ignore": plain,
        "config_groups": { "group_0": {
            "targets": ["Linear"], "format": name, "weights": weights, "input_activations": inputs,
        }},
    }))
}
