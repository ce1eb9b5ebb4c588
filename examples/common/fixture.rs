//! A model with a tokenizer, for the examples' tests.

use anyhow::Result;
use serde_json::{Map, Value, json};
use std::fs;
use tempfile::TempDir;

/// A copy of a shipped checkpoint, whose 128 tokens are the ASCII characters and none of which ends
/// a text. `tokenizer` holds further keys of `tokenizer.json`.
pub fn with_ascii_tokenizer(checkpoint: &str, mut tokenizer: Value) -> Result<TempDir> {
    let dir = tempfile::tempdir()?;
    for entry in fs::read_dir(checkpoint)? {
        let entry = entry?;
        if entry.path().is_file() {
            fs::copy(entry.path(), dir.path().join(entry.file_name()))?;
        }
    }
    let mut config = super::files::read_json(&dir.path().join("config.json"))?;
    config["eos_token_id"] = Value::Null;
    fs::write(dir.path().join("config.json"), config.to_string())?;

    let vocabulary: Map<_, _> = (0..128u8).map(|id| (char::from(id).into(), id.into())).collect();
    tokenizer["model"] = json!({ "type": "BPE", "vocab": vocabulary, "merges": [] });
    tokenizer["decoder"] = json!({ "type": "Fuse" });
    fs::write(dir.path().join("tokenizer.json"), tokenizer.to_string())?;
    Ok(dir)
}
