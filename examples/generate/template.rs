//! A model's chat template, rendered as transformers' `apply_chat_template` does.

use super::common::files::optional_json;
use super::common::with_unix_lines;
use anyhow::{Context, Result};
use fancy_regex::Regex;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind};
use serde::Serialize;
use serde_json::{Map, Value, json};
use std::path::Path;
use tokenizers::Tokenizer;

/// The name under which errors speak of the template.
const NAME: &str = "chat_template";

#[derive(Serialize)]
pub struct Message {
    role: &'static str,
    content: String,
}

impl Message {
    pub fn new(role: &'static str, content: &str) -> Self {
        Self { role, content: content.into() }
    }

    /// gpt-oss writes in channels, and its template takes back only the text of the final one.
    pub fn answer(text: &str) -> Self {
        let content = match text.rsplit_once("<|channel|>final<|message|>") {
            Some((_, last)) => last,
            None if text.starts_with("<|channel|>") => "",
            None => text,
        };
        Self::new("assistant", content)
    }
}

pub struct ChatTemplate {
    environment: Environment<'static>,
    /// `bos_token` and its like.
    special_tokens: Map<String, Value>,
}

impl ChatTemplate {
    pub fn from_dir(dir: &Path) -> Result<Self> {
        let config = optional_json(&dir.join("tokenizer_config.json"))?;
        let mut special_tokens = Map::new();
        for keys in [&optional_json(&dir.join("special_tokens_map.json"))?, &config] {
            for (name, token) in keys.as_object().into_iter().flatten() {
                let text = token.get("content").unwrap_or(token);
                if name.ends_with("_token") && text.is_string() {
                    special_tokens.insert(name.clone(), text.clone());
                }
            }
        }
        let source = find_source(dir, &config)?;
        let source = source.with_context(|| {
            format!("{} has no chat template; run it without --chat", dir.display())
        })?;
        Ok(Self { environment: environment(&source)?, special_tokens })
    }

    pub fn eos_token(&self) -> Option<&str> {
        self.special_tokens.get("eos_token")?.as_str()
    }

    /// The prompt for the assistant's next message.
    pub fn render(&self, messages: &[Message]) -> Result<String> {
        let mut variables = json!({ "messages": messages, "add_generation_prompt": true, "tools": null, "documents": null });
        for (name, token) in &self.special_tokens {
            variables[name] = token.clone();
        }
        let text = self.environment.get_template(NAME)?.render(Serde(&variables));
        text.context("the model's chat template failed")
    }

    /// The template writes all special tokens itself, so the tokenizer adds none.
    pub fn encode(&self, messages: &[Message], tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        let encoding = tokenizer.encode(self.render(messages)?, false);
        Ok(encoding.map_err(anyhow::Error::msg)?.get_ids().to_vec())
    }
}

fn find_source(dir: &Path, tokenizer_config: &Value) -> Result<Option<String>> {
    let file = dir.join("chat_template.jinja");
    if file.exists() {
        return Ok(Some(candle_fp8::read_text(&file)?));
    }
    let source = |config: &Value| {
        let source = match &config[NAME] {
            Value::Array(named) => {
                &named.iter().find(|each| each["name"] == "default")?["template"]
            }
            source => source,
        };
        source.as_str().map(String::from)
    };
    match source(tokenizer_config) {
        None => Ok(source(&optional_json(&dir.join("chat_template.json"))?)),
        found => Ok(found),
    }
}

fn environment(source: &str) -> Result<Environment<'static>> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    // Unlike Jinja, MiniJinja takes `none` for an empty list.
    environment.add_test("iterable", |value: &minijinja::Value| {
        !value.is_none() && value.try_iter().is_ok()
    });
    let failure = |message: String| Error::new(ErrorKind::InvalidOperation, message);
    environment.add_function("raise_exception", move |message| Err::<(), _>(failure(message)));
    // One time for the whole chat, so that its cached start stays valid.
    let now = jiff::ZonedDateTime::now();
    environment.add_function("strftime_now", move |format: &str| {
        jiff::fmt::strtime::format(format, &now).map_err(|error| failure(error.to_string()))
    });
    // transformers' `generation` block only marks text for training.
    let marker = Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")?;
    let source = marker.replace_all(&with_unix_lines(source), "${1}with${2}").into_owned();
    environment.add_template_owned(NAME, source).context("the model's chat template is invalid")?;
    Ok(environment)
}
