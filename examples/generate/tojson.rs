//! The `tojson` filter of transformers, which is Python's `json.dumps`. MiniJinja's own escapes
//! HTML and lacks the arguments, so a model would see its tools in a form that it was not taught.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, Value};

struct Style {
    indent: Option<usize>,
    comma: String,
    colon: String,
    sort_keys: bool,
}

pub fn tojson(value: &Value, arguments: Kwargs) -> Result<String, Error> {
    let flag = |name| arguments.get::<Option<bool>>(name).map(Option::unwrap_or_default);
    let indent: Option<usize> = arguments.get("indent")?;
    let (comma, colon) = match arguments.get::<Option<Value>>("separators")? {
        Some(pair) => {
            (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string())
        }
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let text = Style { indent, comma, colon, sort_keys: flag("sort_keys")? }.dump(value, 0)?;
    let ensure_ascii = flag("ensure_ascii")?;
    arguments.assert_all_used()?;
    if !ensure_ascii {
        return Ok(text);
    }
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ ..0x7f) => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    Ok(text.encode_utf16().map(escape).collect())
}

impl Style {
    fn dump(&self, value: &Value, depth: usize) -> Result<String, Error> {
        let (open, items, close) = match value.kind() {
            ValueKind::Map => {
                let mut keys: Vec<_> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                let entry = |key: &Value| {
                    let name = self.dump(&key.to_string().into(), 0)?;
                    Ok(name + &self.colon + &self.dump(&value.get_item(key)?, depth + 1)?)
                };
                ('{', keys.iter().map(entry).collect::<Result<Vec<_>, Error>>()?, '}')
            }
            ValueKind::Seq | ValueKind::Iterable => {
                let items = value.try_iter()?.map(|item| self.dump(&item, depth + 1));
                ('[', items.collect::<Result<_, _>>()?, ']')
            }
            _ => {
                return serde_json::to_string(value)
                    .map_err(|error| Error::new(ErrorKind::BadSerialization, error.to_string()));
            }
        };
        let line = |depth: usize| match self.indent {
            Some(indent) if !items.is_empty() => format!("\n{}", " ".repeat(indent * depth)),
            _ => String::new(),
        };
        let (inner, outer) = (line(depth + 1), line(depth));
        Ok(format!("{open}{inner}{}{outer}{close}", items.join(&(self.comma.clone() + &inner))))
    }
}
