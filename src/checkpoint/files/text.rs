//! Text and JSON files, as Python and editors save them.

use crate::error::about;
use candle_core::{Result, bail};
use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value, json};
use std::fmt;
use std::path::Path;

/// Far above the index of the largest models, which is about 30 MB.
const MAX_FILE_BYTES: u64 = 1 << 28;
/// Deeper nesting could overflow the stack.
const MAX_DEPTH: usize = 128;

/// A clone made without Git LFS holds such text in place of each large file.
pub(crate) fn refuse_lfs_pointer(start: &[u8]) -> Result<()> {
    if start.starts_with(b"version https://git-lfs") {
        bail!("this is a Git LFS pointer; expected the file itself (run `git lfs pull`)")
    }
    Ok(())
}

/// Reads a file in UTF-8 or, after a byte-order mark, in UTF-16. Errors name the file.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let read = || {
        let size = std::fs::metadata(path)?.len();
        if size > MAX_FILE_BYTES {
            bail!("the file has {size} bytes; expected text of at most {MAX_FILE_BYTES}")
        }
        let bytes = std::fs::read(path)?;
        refuse_lfs_pointer(&bytes)?;
        match encoding_rs::UTF_8.decode(&bytes) {
            (text, _, false) => Ok(text.into_owned()),
            (_, _, true) => bail!("unknown text encoding; expected UTF-8"),
        }
    };
    read().map_err(|error| about(path.display(), error))
}

/// Reads a file that holds one JSON object. Errors name the file.
///
/// Python's `Infinity` and `NaN` become `{"__float__": "Infinity"}` and so on, which is how
/// transformers 5 saves them. No getter takes that for a number, or for an absent key.
pub(crate) fn read_json(path: &Path) -> Result<Value> {
    parse_json(&read_text(path)?).map_err(|error| about(path.display(), error))
}

/// [`read_json`] for text that is already in memory.
pub(crate) fn parse_json(text: &str) -> Result<Value> {
    match json5::from_str(text) {
        Ok(Document(object @ Value::Object(_))) => Ok(object),
        Ok(_) => bail!("expected a JSON object"),
        Err(error) => bail!("invalid JSON: {error}"),
    }
}

struct Document(Value);

impl<'de> de::Deserialize<'de> for Document {
    fn deserialize<D: Deserializer<'de>>(parser: D) -> std::result::Result<Self, D::Error> {
        ValueAt { depth: 0 }.deserialize(parser).map(Self)
    }
}

/// Builds a `Value`. Its own visitor would roll `Infinity` into null, and so into a default.
#[derive(Clone, Copy)]
struct ValueAt {
    depth: usize,
}

impl<'de> DeserializeSeed<'de> for ValueAt {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> std::result::Result<Value, D::Error> {
        if self.depth == MAX_DEPTH {
            return Err(de::Error::custom("values are nested too deeply"));
        }
        parser.deserialize_any(Self { depth: self.depth + 1 })
    }
}

macro_rules! visit_scalars {
    ($($method:ident($($name:ident: $type:ty)?) => $value:expr,)*) => {$(
        fn $method<E>(self, $($name: $type)?) -> std::result::Result<Value, E> {
            Ok($value)
        }
    )*};
}

impl<'de> Visitor<'de> for ValueAt {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON value")
    }

    visit_scalars! {
        visit_unit() => Value::Null,
        visit_bool(flag: bool) => flag.into(),
        visit_str(text: &str) => text.into(),
        visit_i64(number: i64) => number.into(),
        visit_u64(number: u64) => number.into(),
        visit_i128(number: i128) => float(number as f64),
        visit_u128(number: u128) => float(number as f64),
        visit_f64(number: f64) => float(number),
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> std::result::Result<Value, A::Error> {
        std::iter::from_fn(|| list.next_element_seed(self).transpose()).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> std::result::Result<Value, A::Error> {
        let mut entries = Map::new();
        while let Some(key) = object.next_key()? {
            entries.insert(key, object.next_value_seed(self)?);
        }
        Ok(entries.into())
    }
}

fn float(number: f64) -> Value {
    if number.is_finite() {
        return number.into();
    }
    json!({"__float__": number.to_string().replace("inf", "Infinity")})
}
