//! The kinds of file in a model's folder.

use anyhow::Result;
use serde_json::Value;
use std::path::Path;

const WEIGHT_EXTENSIONS: [&str; 14] = [
    "safetensors",
    "bin",
    "pt",
    "pth",
    "ckpt",
    "gguf",
    "onnx",
    "onnx_data",
    "h5",
    "msgpack",
    "ot",
    "tflite",
    "npz",
    "nemo",
];

/// Whether a file holds weights in any framework's format, or is the index of such files.
pub fn is_weights(name: &str) -> bool {
    let name = name.strip_suffix(".index.json").unwrap_or(name);
    name.rsplit_once('.').is_some_and(|(_, extension)| WEIGHT_EXTENSIONS.contains(&extension))
}

/// `null` if there is no such file.
pub fn optional_json(path: &Path) -> Result<Value> {
    Ok(if path.exists() { candle_fp8::read_json(path)? } else { Value::Null })
}
