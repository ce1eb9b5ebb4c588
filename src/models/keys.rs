//! Reads the keys of a `config.json`, with errors that name the key.

use candle_core::{Result, bail};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// A JSON object. A key that is null reads as absent, and also hides its default.
pub(crate) struct Keys(Map<String, Value>);

impl Keys {
    pub(super) fn new(name: &str, value: Value) -> Result<Self> {
        match value {
            Value::Object(map) => Ok(Self(map)),
            other => bail!("{name} is {other}; expected a JSON object"),
        }
    }

    /// Adds the entries of `defaults` that this object lacks.
    pub(super) fn with_defaults(mut self, defaults: Value) -> Result<Self> {
        for (key, value) in Self::new("the defaults", defaults)?.0 {
            self.0.entry(key).or_insert(value);
        }
        Ok(self)
    }

    pub(super) fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.0.get(key).filter(|value| !value.is_null()) else { return Ok(None) };
        match T::deserialize(usual_spelling(value)) {
            Ok(parsed) => Ok(Some(parsed)),
            Err(error) => bail!("config key `{key}`: {error}"),
        }
    }

    pub(super) fn required<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        match self.optional(key)? {
            Some(value) => Ok(value),
            None => bail!("config key `{key}` is missing or null; expected a value"),
        }
    }

    /// False unless it is given.
    pub(super) fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.optional(key)?.unwrap_or(false))
    }

    /// A whole number from 1 to `most`.
    pub(super) fn size(&self, key: &str, most: usize) -> Result<usize> {
        match self.required(key)? {
            size if (1..=most).contains(&size) => Ok(size),
            size => bail!("config key `{key}` is {size}; expected 1 to {most}"),
        }
    }

    pub(super) fn optional_size(&self, key: &str, most: usize) -> Result<Option<usize>> {
        self.has(key).then(|| self.size(key, most)).transpose()
    }

    /// A number above zero, also after rounding to F32.
    pub(super) fn positive(&self, key: &str) -> Result<f64> {
        match self.required::<f64>(key)? {
            number if number > 0. && (number as f32).is_normal() => Ok(number),
            number => bail!("config key `{key}` is {number:e}; expected a positive F32 number"),
        }
    }

    pub(super) fn optional_positive(&self, key: &str) -> Result<Option<f64>> {
        self.has(key).then(|| self.positive(key)).transpose()
    }

    pub(super) fn has(&self, key: &str) -> bool {
        self.0.get(key).is_some_and(|value| !value.is_null())
    }
}

/// Names in lower case, as the loader takes them, and `256.0` as `256`.
fn usual_spelling(value: &Value) -> Value {
    match (value.as_str(), value.as_f64()) {
        (Some(name), _) => name.trim().to_ascii_lowercase().into(),
        (_, Some(number)) if number == f64::from(number as u32) => (number as u32).into(),
        _ => value.clone(),
    }
}
