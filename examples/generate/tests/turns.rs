//! Chats whose template rewrites the last turn, with layers that cannot go back.

use super::{continuation, generate, model, parse, write};
use crate::ModelFiles;
use crate::common::fixture::with_ascii_tokenizer;
use crate::generator::Generator;
use crate::template::{Message, Variables};
use anyhow::{Result, ensure};
use candle_core::Device;
use serde_json::json;

/// It opens the reasoning in the prompt, and leaves that out of earlier turns.
const TEMPLATE: &str = "{% for message in messages %}{{ message.role[0] }}:{{ message.content[:20] }}|{% endfor %}\
                        a:<think>";

#[test]
fn each_turn_keeps_the_chat_up_to_the_last_answer() -> Result<()> {
    for name in ["qwen3_5_text-biased", "nemotron_h-biased", "gemma4_text-sharing"] {
        let dir = with_ascii_tokenizer(&format!("tests/data/models/{name}"), json!({}))?;
        write(&dir, "tokenizer_config.json", &json!({ "chat_template": TEMPLATE }))?;
        let mut args = parse(&dir, &["--chat"])?;
        args.max_tokens = Some(40);
        let files = ModelFiles::read(dir.path(), &args, &Variables::new())?;
        let model = args.model.load(dir.path(), &files.config, None, &Device::Cpu)?;
        let new_generator = || Generator::new(&model, &Device::Cpu, &files, &args);
        let (mut generator, mut messages, mut lasting) = (new_generator()?, Vec::new(), 0);
        // More turns than the cache has recurrent states.
        for turn in 0..14 {
            let prompt = files.encode(&mut messages, &format!("Question {turn}"))?;
            let cached = generator.steps.rewind(&prompt)?;
            ensure!(cached >= lasting, "{name}: turn {turn} has {cached} of {lasting} tokens");
            lasting = files.lasting_tokens(&messages, &prompt);
            ensure!(lasting == prompt.len() - "<think>".len());
            let answer = generator.complete_turn(&prompt, lasting, &mut Vec::new())?;
            ensure!(
                answer == new_generator()?.complete(&prompt, &mut Vec::new())?,
                "{name}: turn {turn}"
            );
            messages.push(Message::answer(&answer));
        }
        ensure!(generator.steps.rewind(&[9; 20])? == 0);
    }
    Ok(())
}

#[test]
fn reasoning_that_the_prompt_opened_gets_its_tag() -> Result<()> {
    for (text, content) in [
        ("Hm</think>Yes", "<think>\nHm</think>Yes"),
        ("<think>Hm</think>Yes", "<think>Hm</think>Yes"),
        ("Yes", "Yes"),
    ] {
        ensure!(serde_json::to_value(Message::answer(text))?["content"] == content);
    }
    Ok(())
}

#[test]
fn an_empty_answer_that_the_template_refuses_is_left_out() -> Result<()> {
    const REFUSAL: &str = "{% for message in messages if not message.content %}\
                           {{ raise_exception('The message is empty') }}{% endfor %}";
    let dir = model(json!({}))?;
    // The model sees only the chat's first message, and its answer to `Hi` stops at once.
    let stop = format!("--stop={}", continuation(&dir, "Hi")?);
    for (refusal, second) in [("", String::new()), (REFUSAL, continuation(&dir, "Well?")?)] {
        let template = [refusal, "{{ messages[0].content }}"].concat();
        write(&dir, "tokenizer_config.json", &json!({ "chat_template": template }))?;
        ensure!(generate(&dir, &["--chat", &stop], b"Hi\nWell?\n")? == format!("\n{second}\n"));
    }
    Ok(())
}
