//! Chat templates, and the variables that they are given.

use super::{continuation, generate, model, write};
use crate::template::{ChatTemplate, Message, Variables};
use anyhow::{Result, ensure};
use serde_json::json;
use std::fs;

#[test]
fn templates_have_what_transformers_gives_them() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let render = || {
        let answer = Message::answer(
            "<|channel|>analysis<|message|>Hm<|end|><|channel|>final<|message|>x</think> Yes",
        );
        ChatTemplate::from_dir(dir.path(), &Variables::new())?
            .render(&[Message::new("user", " <a> "), answer])
    };
    ensure!(render().is_err_and(|error| error.to_string().contains("no chat template")));
    let named = json!([{ "name": "tool_use", "template": "" }, { "name": "default", "template": "{{ bos_token }}" }]);
    write(
        &dir,
        "tokenizer_config.json",
        &json!({ "bos_token": { "content": "<s>" }, "chat_template": named }),
    )?;
    ensure!(render()? == "<s>");

    let file = dir.path().join("chat_template.jinja");
    for (template, expected) in [
        (
            "  {% if tools is none %}\r\n{{ messages[0].content.strip() }}\r\n  {% endif %}\r\n",
            "<a>\n",
        ),
        ("{{ messages[-1]['content'].split('</think>')[-1].lstrip(' ') }}", "Yes"),
        (
            "{% for m in messages[::-1] %}{% generation %}{{ m.content[0] }}{% endgeneration %}{% break %}{% endfor %}",
            "x",
        ),
        ("{% if tools is iterable %}tools{% elif messages is iterable %}none{% endif %}", "none"),
        ("{{ strftime_now('%Y-%m-%d') | length }}", "10"),
    ] {
        fs::write(&file, template)?;
        let found = render()?;
        ensure!(found == expected, "{template} gave {found:?}");
    }
    fs::write(&file, "{{ raise_exception('Roles must alternate') }}")?;
    ensure!(render().is_err_and(|error| format!("{error:#}").contains("Roles must alternate")));
    Ok(())
}

#[test]
fn variables_reach_the_template() -> Result<()> {
    let dir = model(json!({}))?;
    let template = "{{ messages[0].content }}{% if enable_thinking is false %} at once{% endif %}";
    fs::write(dir.path().join("chat_template.jinja"), template)?;
    let answer =
        |kwargs| generate(&dir, &["--chat", "--prompt=Hi", "--chat-template-kwargs", kwargs], b"");
    let (plain, quick) = (continuation(&dir, "Hi")?, continuation(&dir, "Hi at once")?);
    ensure!(plain != quick && answer("{}")? == plain + "\n");
    ensure!(answer(r#"{"enable_thinking": false}"#)? == quick + "\n");
    for (kwargs, word) in [
        (r#"{"enable_thinkin": false}"#, "`enable_thinkin`"),
        (r#"{"enable_thinking": False}"#, "invalid JSON"),
        (r#"{"tools": []}"#, "`tools`"),
        (r#"{"messages": []}"#, "`messages`"),
        ("[]", "JSON object"),
    ] {
        ensure!(answer(kwargs).is_err_and(|error| format!("{error:#}").contains(word)), "{kwargs}");
    }
    Ok(())
}

#[test]
fn tools_are_written_as_pythons_json_dumps_does() -> Result<()> {
    let dir = model(json!({}))?;
    let file = dir.path().join("tools.json");
    fs::write(&file, "\u{feff}[{\"z\":\"<it's é>\",\r\n\"a\":[1,0.5,null],\"m\":{}}]")?;
    let args = super::parse(&dir, &["--chat", "--tools", &file.to_string_lossy()])?;
    for (arguments, expected) in [
        ("", r#"{"z": "<it's é>", "a": [1, 0.5, null], "m": {}}"#),
        (
            "(ensure_ascii=False, separators=(',', ':'))",
            r#"{"z":"<it's é>","a":[1,0.5,null],"m":{}}"#,
        ),
        (
            "(ensure_ascii=True, sort_keys=True)",
            r#"{"a": [1, 0.5, null], "m": {}, "z": "<it's \u00e9>"}"#,
        ),
        (
            "(indent=1)",
            "{\n \"z\": \"<it's é>\",\n \"a\": [\n  1,\n  0.5,\n  null\n ],\n \"m\": {}\n}",
        ),
    ] {
        let source = format!("{{{{ tools[0] | tojson{arguments} }}}}");
        let named = json!([{ "name": "default", "template": "" }, { "name": "tool_use", "template": source }]);
        write(&dir, "tokenizer_config.json", &json!({ "chat_template": named }))?;
        let found = ChatTemplate::from_dir(dir.path(), &args.template.variables()?)?.render(&[])?;
        ensure!(found == expected, "{source} gave {found}");
    }
    fs::write(&file, r#"{"name": "one"}"#)?;
    ensure!(args.template.variables().is_err_and(|error| error.to_string().contains("JSON list")));
    Ok(())
}
