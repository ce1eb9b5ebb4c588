//! The kinds of file in a model's folder, and reading those that are text.

use anyhow::{Context, Result, ensure};
use minijinja::value::ValueKind;
use serde_json::Value;
use std::fs::File;
use std::io::Read;
use std::path::Path;

/// Far above the largest `tokenizer.json`.
const MAX_TEXT_BYTES: u64 = 1 << 28;
/// The JSON parser recurses, so deeper nesting could overflow the stack.
const MAX_DEPTH: usize = 512;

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

/// UTF-8 or, after a byte-order mark, UTF-16.
pub fn decode(source: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    let size = source.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes)? as u64;
    ensure!(size <= MAX_TEXT_BYTES, "too long; expected text of at most {MAX_TEXT_BYTES} bytes");
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed, "unknown text encoding; expected UTF-8");
    Ok(text.into_owned())
}

pub fn read_text(path: &Path) -> Result<String> {
    let read = || {
        let text = decode(File::open(path)?)?;
        ensure!(
            !text.starts_with("version https://git-lfs"),
            "this is a Git LFS pointer; expected the file itself (run `git lfs pull`)"
        );
        Ok(text)
    };
    read().with_context(|| path.display().to_string())
}

/// Unlike serde_json's, this value keeps the order of keys, and Python's `Infinity` and `NaN`.
pub fn parse_json(text: &str) -> Result<minijinja::Value> {
    let mut depths = text.bytes().scan(0usize, |depth, byte| {
        *depth += usize::from(b"[{".contains(&byte));
        *depth = depth.saturating_sub(b"]}".contains(&byte).into());
        Some(*depth)
    });
    ensure!(depths.all(|depth| depth <= MAX_DEPTH), "values are nested too deeply");
    json5::from_str(text).context("invalid JSON")
}

/// The object in a file, as [`parse_json`] gives it.
pub fn read_object(path: &Path) -> Result<minijinja::Value> {
    let object = parse_json(&read_text(path)?).with_context(|| path.display().to_string())?;
    ensure!(object.kind() == ValueKind::Map, "{}: expected a JSON object", path.display());
    Ok(object)
}

/// The object in a file. `Infinity` and `NaN` become `null`.
pub fn read_json(path: &Path) -> Result<Value> {
    // Only from text does serde_json take an integer as large as the usual `model_max_length`.
    serde_json::from_str(&serde_json::to_string(&read_object(path)?)?)
        .with_context(|| path.display().to_string())
}

/// `null` if there is no such file.
pub fn optional_json(path: &Path) -> Result<Value> {
    Ok(if path.exists() { read_json(path)? } else { Value::Null })
}
