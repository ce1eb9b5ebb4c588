//! A model's chat template, rendered as transformers' `apply_chat_template` does.

use super::common::files::{optional_json, parse_json, read_text};
use super::common::{tokens, with_unix_lines};
use super::tojson::tojson;
use anyhow::{Context, Result, ensure};
use fancy_regex::Regex;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use minijinja::{Environment, Error, ErrorKind};
use serde::Serialize;
use serde_json::Value;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// The name under which errors speak of the template.
const NAME: &str = "chat_template";

pub type Variables = BTreeMap<String, minijinja::Value>;

#[derive(clap::Args)]
pub struct TemplateArgs {
    /// Variables for the chat template, such as '{"enable_thinking": false}'
    #[arg(long, requires = "chat", value_name = "JSON")]
    chat_template_kwargs: Option<String>,
    /// A JSON file that lists the tools that the model may call
    #[arg(long, requires = "chat", value_name = "FILE")]
    tools: Option<PathBuf>,
}

impl TemplateArgs {
    pub fn variables(&self) -> Result<Variables> {
        let mut variables = Variables::new();
        if let Some(text) = &self.chat_template_kwargs {
            let object = parse_json(text).context("--chat-template-kwargs")?;
            ensure!(
                object.kind() == ValueKind::Map,
                "--chat-template-kwargs is {text}; expected a JSON object"
            );
            for name in object.try_iter()? {
                variables.insert(name.to_string(), object.get_item(&name)?);
            }
            ensure!(
                !variables.contains_key("messages"),
                "--chat-template-kwargs sets `messages`, which come from the chat"
            );
        }
        if let Some(path) = &self.tools {
            let name = path.display();
            let tools = parse_json(&read_text(path)?).with_context(|| name.to_string())?;
            let is_list = tools.kind() == ValueKind::Seq
                && tools.try_iter()?.all(|tool| tool.kind() == ValueKind::Map);
            ensure!(is_list, "{name}: expected a JSON list with an object for each tool");
            ensure!(
                variables.insert("tools".into(), tools).is_none(),
                "both --tools and --chat-template-kwargs give tools; expected one of them"
            );
        }
        Ok(variables)
    }
}

#[derive(Clone, Serialize)]
pub struct Message {
    role: &'static str,
    content: String,
}

impl Message {
    pub fn new(role: &'static str, content: &str) -> Self {
        Self { role, content: content.into() }
    }

    /// gpt-oss writes in channels, and its template takes back only the text of the final one.
    /// Other templates open the reasoning in the prompt, and drop it later only if it has both tags.
    pub fn answer(text: &str) -> Self {
        let content = match text.rsplit_once("<|channel|>final<|message|>") {
            Some((_, last)) => last,
            None if text.starts_with("<|channel|>") => "",
            None if text.contains("</think>") && !text.contains("<think>") => {
                &format!("<think>\n{text}")
            }
            None => text,
        };
        Self::new("assistant", content)
    }
}

pub struct ChatTemplate {
    environment: Environment<'static>,
    /// All but `messages`.
    variables: Variables,
}

impl ChatTemplate {
    /// The variables that are `given` override the usual ones.
    pub fn from_dir(dir: &Path, given: &Variables) -> Result<Self> {
        let config = optional_json(&dir.join("tokenizer_config.json"))?;
        let source = find_source(dir, &config, given.contains_key("tools"))?;
        let source = source.with_context(|| {
            format!("{} has no chat template; run it without --chat", dir.display())
        })?;
        for name in given.keys() {
            let mut words = source.split(|c: char| !c.is_alphanumeric() && c != '_');
            ensure!(
                words.any(|word| word == name),
                "the model's chat template does not use `{name}`, so it would have no effect"
            );
        }
        let mut variables = Variables::from([
            ("add_generation_prompt".into(), true.into()),
            ("tools".into(), ().into()),
            ("documents".into(), ().into()),
        ]);
        let named = tokens::named_tokens(dir, &config)?;
        variables.extend(named.into_iter().map(|(name, token)| (name, token.content.into())));
        variables.extend(given.clone());
        Ok(Self { environment: environment(&source)?, variables })
    }

    pub fn eos_token(&self) -> Option<&str> {
        self.variables.get("eos_token")?.as_str()
    }

    /// The prompt for the assistant's next message. It holds all special tokens, so the tokenizer
    /// must add none.
    pub fn render(&self, messages: &[Message]) -> Result<String> {
        let mut variables = self.variables.clone();
        variables.insert("messages".into(), Serde(messages).into());
        let text = self.environment.get_template(NAME)?.render(variables);
        text.context("the model's chat template failed")
    }
}

/// A model with several templates has one called `tool_use` for chats with tools.
fn find_source(dir: &Path, tokenizer_config: &Value, has_tools: bool) -> Result<Option<String>> {
    let choices = [
        ("tool_use", "additional_chat_templates/tool_use.jinja"),
        ("default", "chat_template.jinja"),
    ];
    let choices = &choices[usize::from(!has_tools)..];
    if let Some(file) = choices.iter().map(|(_, file)| dir.join(file)).find(|file| file.exists()) {
        return Ok(Some(read_text(&file)?));
    }
    let source = |config: &Value| {
        let source = match &config[NAME] {
            Value::Array(all) => {
                let find = |(name, _): &(&str, _)| all.iter().find(|each| each["name"] == *name);
                &choices.iter().find_map(find)?["template"]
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
    environment.add_filter("tojson", tojson);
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
