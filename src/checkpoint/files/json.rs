//! Typed getters for JSON objects, in which any key may be absent or null.

use candle_core::{Result, bail};
use serde_json::Value;

/// Typed getters that give `None` for an absent or null key, and an error for a wrong type.
pub(crate) trait Fields {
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

pub(crate) fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())
}

fn integer(value: &Value) -> Option<i64> {
    number(value).filter(|number| number.fract() == 0.).map(|number| number as i64)
}
