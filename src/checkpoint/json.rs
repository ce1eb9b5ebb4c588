//! JSON as producers write it: any key may be absent or null, and letter case means nothing.

use super::about;
use candle_core::{Result, bail};
use serde_json::Value;
use std::path::Path;

/// Far above the index of the largest models, which is about 30 MB.
const MAX_FILE_BYTES: u64 = 1 << 28;

/// A clone made without Git LFS holds such text in place of each large file.
pub(super) fn refuse_lfs_pointer(start: &[u8]) -> Result<()> {
    if start.starts_with(b"version https://git-lfs") {
        bail!("this is a Git LFS pointer; expected the file itself (run `git lfs pull`)")
    }
    Ok(())
}

/// Reads a file that holds one JSON object, in UTF-8 or, after a byte-order mark, in UTF-16.
pub(crate) fn read_json(path: &Path) -> Result<Value> {
    let read = || {
        let size = std::fs::metadata(path)?.len();
        if size > MAX_FILE_BYTES {
            bail!("the file has {size} bytes; expected JSON of at most {MAX_FILE_BYTES}")
        }
        let bytes = std::fs::read(path)?;
        refuse_lfs_pointer(&bytes)?;
        parse_json(&decode(&bytes)?)
    };
    read().map_err(|error| about(path.display(), error))
}

/// The JSON object in `text`, which may start with a byte-order mark.
pub(crate) fn parse_json(text: &str) -> Result<Value> {
    match serde_json::from_str(text.trim_start_matches('\u{feff}')) {
        Ok(object @ Value::Object(_)) => Ok(object),
        Ok(_) => bail!("expected a JSON object"),
        Err(error) => bail!("invalid JSON: {error}"),
    }
}

fn decode(bytes: &[u8]) -> Result<String> {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16(&units).ok()
    };
    let text = match bytes {
        [0xff, 0xfe, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8(bytes.to_vec()).ok(),
    };
    let Some(text) = text else { bail!("unknown text encoding; expected UTF-8") };
    Ok(text)
}

/// Typed getters that give `None` for an absent or null key, and an error for a wrong type.
pub(super) trait Fields {
    fn field(&self, key: &str) -> Option<&Value>;

    fn typed<T>(
        &self,
        key: &str,
        expected: &str,
        convert: impl FnOnce(&Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(value) = self.field(key) else { return Ok(None) };
        match convert(value) {
            None => bail!("`{key}` is {value}; expected {expected}"),
            converted => Ok(converted),
        }
    }

    /// In lower case.
    fn text(&self, key: &str) -> Result<Option<String>> {
        self.typed(key, "a string", |value| Some(value.as_str()?.trim().to_ascii_lowercase()))
    }

    fn object(&self, key: &str) -> Result<Option<&Value>> {
        self.typed(key, "an object", |value| value.is_object().then_some(()))?;
        Ok(self.field(key))
    }

    /// The entries of an object.
    fn entries(&self, key: &str) -> Result<impl Iterator<Item = (&String, &Value)>> {
        Ok(self.object(key)?.and_then(Value::as_object).into_iter().flatten())
    }

    fn integer(&self, key: &str) -> Result<Option<i64>> {
        self.typed(key, "an integer", integer)
    }

    /// Rows and columns, from `[128, 128]` or `"128x128"`.
    fn block(&self, key: &str) -> Result<Option<(usize, usize)>> {
        self.typed(key, "two positive sizes", |value| {
            let sizes: Vec<Option<i64>> = match value {
                Value::Array(sizes) => sizes.iter().map(integer).collect(),
                Value::String(text) => {
                    text.split(['x', 'X']).map(|size| size.trim().parse().ok()).collect()
                }
                _ => return None,
            };
            match sizes[..] {
                [Some(rows @ 1..), Some(cols @ 1..)] => Some((rows as usize, cols as usize)),
                _ => None,
            }
        })
    }
}

impl Fields for Value {
    fn field(&self, key: &str) -> Option<&Value> {
        self.get(key).filter(|value| !value.is_null())
    }
}

pub(super) fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())
}

fn integer(value: &Value) -> Option<i64> {
    number(value).filter(|number| number.fract() == 0.).map(|number| number as i64)
}
