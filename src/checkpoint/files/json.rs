//! Getters for the keys of a config, with errors that name the key.

use candle_core::{Result, bail};
use serde::de::DeserializeOwned;
use serde_json::Value;

/// A key that is null reads as absent, and the letter case of a string means nothing.
pub(crate) trait Fields {
    fn field(&self, key: &str) -> Option<&Value>;

    fn has(&self, key: &str) -> bool {
        self.field(key).is_some()
    }

    /// Refuses Python's `NaN` and `Infinity`, alone or in a list.
    fn finite_field(&self, key: &str) -> Result<Option<&Value>> {
        let Some(value) = self.field(key) else { return Ok(None) };
        let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        match values.iter().find_map(non_finite) {
            Some(number) => bail!("`{key}` holds {number}; expected a finite value"),
            None => Ok(Some(value)),
        }
    }

    /// The name under which a setting is given: `alias` overrides `usual`, as in transformers.
    fn key_or_alias<'a>(&self, usual: &'a str, alias: &'a str) -> &'a str {
        if self.has(alias) { alias } else { usual }
    }

    /// The value as `convert` reads it, which gives `None` unless it is as `expected`.
    fn typed<T>(
        &self,
        key: &str,
        expected: &str,
        convert: impl FnOnce(&Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(value) = self.finite_field(key)? else { return Ok(None) };
        match convert(value) {
            None => bail!("`{key}` is {value}; expected {expected}"),
            converted => Ok(converted),
        }
    }

    fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.finite_field(key)? else { return Ok(None) };
        match T::deserialize(usual_spelling(value)) {
            Ok(parsed) => Ok(Some(parsed)),
            Err(error) => bail!("`{key}` is {value}: {error}"),
        }
    }

    fn required<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        match self.optional(key)? {
            Some(value) => Ok(value),
            None => bail!("`{key}` is missing or null; expected a value"),
        }
    }

    /// In lower case.
    fn text(&self, key: &str) -> Result<Option<String>> {
        self.optional(key)
    }

    /// False unless it is given.
    fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.optional(key)?.unwrap_or(false))
    }

    /// A whole number from 1 to `most`.
    fn size(&self, key: &str, most: usize) -> Result<usize> {
        match self.required(key)? {
            size if (1..=most).contains(&size) => Ok(size),
            size => bail!("`{key}` is {size}; expected 1 to {most}"),
        }
    }

    fn optional_size(&self, key: &str, most: usize) -> Result<Option<usize>> {
        self.has(key).then(|| self.size(key, most)).transpose()
    }

    /// A number above zero, also after rounding to F32.
    fn positive(&self, key: &str) -> Result<f64> {
        match self.required::<f64>(key)? {
            number if number > 0. && (number as f32).is_normal() => Ok(number),
            number => bail!("`{key}` is {number:e}; expected a positive F32 number"),
        }
    }

    fn optional_positive(&self, key: &str) -> Result<Option<f64>> {
        self.has(key).then(|| self.positive(key)).transpose()
    }

    /// A whole number of either sign, which quantization configs sometimes put in quotes.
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

    fn object(&self, key: &str) -> Result<Option<&Value>> {
        self.typed(key, "an object", |value| value.is_object().then_some(()))?;
        Ok(self.field(key))
    }

    /// The entries of an object.
    fn entries(&self, key: &str) -> Result<impl Iterator<Item = (&String, &Value)>> {
        Ok(self.object(key)?.and_then(Value::as_object).into_iter().flatten())
    }
}

impl Fields for Value {
    fn field(&self, key: &str) -> Option<&Value> {
        self.get(key).filter(|value| !value.is_null())
    }
}

/// `NaN`, `Infinity` or `-Infinity`, if `value` stands for one. JSON has no such numbers, so they
/// are held as transformers 5 saves them.
pub(crate) fn non_finite(value: &Value) -> Option<&str> {
    value.get("__float__")?.as_str()
}

/// Adds the entries of `defaults` that `object` lacks. A key that is null hides its default.
pub(crate) fn with_defaults(mut object: Value, defaults: Value) -> Value {
    if let (Value::Object(given), Value::Object(defaults)) = (&mut object, defaults) {
        for (key, value) in defaults {
            given.entry(key).or_insert(value);
        }
    }
    object
}

/// Names in lower case, and `256.0` as `256`.
fn usual_spelling(value: &Value) -> Value {
    match (value.as_str(), value.as_f64()) {
        (Some(name), _) => name.trim().to_ascii_lowercase().into(),
        (_, Some(number)) if number == f64::from(number as u32) => (number as u32).into(),
        _ => value.clone(),
    }
}

pub(crate) fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())
}

fn integer(value: &Value) -> Option<i64> {
    number(value).filter(|number| number.fract() == 0.).map(|number| number as i64)
}
