mod downloads;
mod mock_hub;
mod sampling;
mod speculation;
mod templates;
mod text;
mod turns;

use super::generator::Generator;
use super::stop::StopFilter;
use super::template::Variables;
use super::{Args, ModelFiles, common, run};
use anyhow::{Context, Result, ensure};
use candle_core::Device;
use candle_fp8::models::{DecoderConfig, DecoderSize};
use clap::Parser;
use serde_json::{Value, json};
use std::fs;
use std::io::Write;
use tempfile::TempDir;

const TEMPLATE: &str = "{% for message in messages %}{{ message.role[0] }}:{{ message.content }}|{% endfor %}\
                        {% if add_generation_prompt %}a:{% endif %}";

fn model(tokenizer_keys: Value) -> Result<TempDir> {
    let dir = common::fixture::with_ascii_tokenizer("tests/data/qwen3-bf16", tokenizer_keys)?;
    write(&dir, "tokenizer_config.json", &json!({ "chat_template": TEMPLATE }))?;
    Ok(dir)
}

fn write(dir: &TempDir, file: &str, value: &Value) -> Result<()> {
    Ok(fs::write(dir.path().join(file), value.to_string())?)
}

fn parse(dir: &TempDir, options: &[&str]) -> Result<Args> {
    let fixed = ["generate", "--cpu", "--activations", "unquantized", "-n", "6", "--model"];
    let dir = dir.path().to_str().context("the path is not text")?;
    Ok(Args::try_parse_from([&fixed[..], &[dir], options].concat())?)
}

fn generate(dir: &TempDir, options: &[&str], mut stdin: &[u8]) -> Result<String> {
    let mut stdout = Vec::new();
    run(&parse(dir, options)?, &mut stdin, &mut stdout)?;
    Ok(String::from_utf8(stdout)?)
}

/// The six characters that follow `prompt`.
fn continuation(dir: &TempDir, prompt: &str) -> Result<String> {
    let text = generate(dir, &["--prompt", prompt], b"")?;
    let new = text.strip_prefix(prompt).and_then(|rest| rest.strip_suffix('\n'));
    Ok(new
        .filter(|new| new.len() == 6)
        .with_context(|| format!("{text:?} after {prompt:?}"))?
        .into())
}

#[test]
fn the_tokenizers_truncation_and_padding_are_ignored() -> Result<()> {
    let expected = continuation(&model(json!({}))?, "A long prompt")?;
    let truncation =
        json!({ "max_length": 4, "strategy": "LongestFirst", "stride": 0, "direction": "Right" });
    let padding = json!({
        "strategy": { "Fixed": 20 }, "direction": "Right", "pad_id": 35, "pad_type_id": 0, "pad_token": "#",
    });
    for keys in [json!({ "truncation": truncation }), json!({ "padding": padding })] {
        ensure!(continuation(&model(keys)?, "A long prompt")? == expected);
    }
    Ok(())
}

#[test]
fn logits_that_are_not_finite_are_an_error() -> Result<()> {
    let dir = model(json!({}))?;
    let file = dir.path().join("model.safetensors");
    let mut tensors = candle_core::safetensors::load(&file, &Device::Cpu)?;
    // These weights are finite, and overflow F16 activations.
    let norm = tensors.get_mut("model.norm.weight").context("no norm")?;
    *norm = (norm.ones_like()? * 6e4)?;
    candle_core::safetensors::save(&tensors, &file)?;
    let error = generate(&dir, &["--dtype", "f16"], b"").err().context("no error")?;
    ensure!(error.to_string().contains("NaN"), "{error}");
    Ok(())
}

#[test]
fn a_model_gets_a_budget_only_if_it_is_larger_than_the_gpu() -> Result<()> {
    let dir = std::path::Path::new("tests/data/mixtral-fp8-static");
    let checkpoint = common::open(dir)?;
    let vb = checkpoint.var_builder(candle_core::DType::BF16, &Device::Cpu);
    let mut size = DecoderSize::of(&DecoderConfig::from_dir(dir)?, &checkpoint.quant_config(), &vb);
    // In GiB, on a card of 24.
    let mut budget = |total: usize, least: usize, given: Option<usize>| {
        (size.total, size.least_on_gpu) = (total << 30, least << 30);
        common::fit::budget(size, given.map(|given| given << 30), 24 << 30).map(|bytes| bytes >> 30)
    };
    ensure!(
        [budget(20, 3, None), budget(22, 3, None), budget(60, 3, None)]
            == [None, Some(21), Some(21)]
    );
    ensure!([budget(23, 22, None), budget(60, 30, None)] == [None, Some(24)]);
    ensure!([budget(20, 3, Some(8)), budget(20, 3, Some(22))] == [Some(8), None]);
    Ok(())
}

#[test]
fn a_closed_stdout_ends_the_run_quietly() -> Result<()> {
    let (dir, (reader, mut stdout)) = (model(json!({}))?, std::io::pipe()?);
    drop(reader);
    ensure!(stdout.write_all(b"x").is_err());
    let result = run(&parse(&dir, &[])?, &mut &b""[..], &mut stdout);
    ensure!(result.is_err());
    common::unless_stdout_closed(result)
}

#[test]
fn a_prompt_is_the_same_from_a_file_and_from_stdin() -> Result<()> {
    let dir = model(json!({}))?;
    let (expected, file) =
        (generate(&dir, &["--prompt", "one\ntwo"], b"")?, dir.path().join("prompt"));
    let utf16 = "\u{feff}one\r\ntwo\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [b"one\ntwo\n".to_vec(), "\u{feff}one\r\ntwo".into(), utf16] {
        fs::write(&file, &bytes)?;
        ensure!(generate(&dir, &["--prompt-file", &file.to_string_lossy()], b"")? == expected);
        ensure!(generate(&dir, &["--prompt-file", "-"], &bytes)? == expected);
    }
    Ok(())
}

#[test]
fn text_ends_before_a_stop_string() -> Result<()> {
    let stops = ["é!?".into(), "END".into()];
    let mut filter = StopFilter::new(&stops);
    for (piece, released) in [("aé", "a"), ("!", ""), ("E", "é!"), ("NEN", "EN"), ("D, more", "")]
    {
        ensure!(!filter.has_stopped() && filter.push(piece) == released, "at {piece}");
    }
    ensure!(filter.has_stopped() && filter.into_text() == "aé!EN");

    let dir = model(json!({}))?;
    let whole = continuation(&dir, "Hello")?;
    let (kept, _) = whole.split_once(&whole[3..5]).context("no stop")?;
    let stop = format!("--stop={}", &whole[3..5]);
    ensure!(
        generate(&dir, &["--prompt", "Hello", &stop, "--stop", "Hello"], b"")?
            == format!("Hello{kept}\n")
    );
    // What only began like a stop string is printed in the end.
    let stop = format!("--stop={}never", &whole[4..]);
    ensure!(generate(&dir, &["--prompt", "Hello", &stop], b"")? == format!("Hello{whole}\n"));
    Ok(())
}

#[test]
fn each_answer_continues_the_whole_conversation() -> Result<()> {
    let dir = model(json!({}))?;
    let (mut prompt, mut expected) = ("s:Be brief|".to_owned(), String::new());
    for question in ["Hi", "{{ 1 + 1 }}", "{% if"] {
        prompt += &format!("u:{question}|a:");
        let answer = continuation(&dir, &prompt)?;
        prompt += &format!("{answer}|");
        expected += &format!("{answer}\n");
    }
    let options = ["--chat", "--system", "Be brief"];
    ensure!(generate(&dir, &options, b"Hi\r\n\n{{ 1 + 1 }}\n{% if")? == expected);
    ensure!(
        generate(&dir, &[&options[..], &["--prompt", "Hi"]].concat(), b"unread\n")?
            == expected[..7]
    );
    Ok(())
}

#[test]
fn the_cache_keeps_what_the_next_prompt_begins_with() -> Result<()> {
    let dir = model(json!({}))?;
    let args = parse(&dir, &["--chat"])?;
    let files = ModelFiles::read(dir.path(), &args, &Variables::new())?;
    let model = args.model.load(dir.path(), &files.config, None, &Device::Cpu)?;
    let new_generator = || Generator::new(&model, &Device::Cpu, &files, &args);
    let mut generator = new_generator()?;
    let answer = generator.complete(&[1, 2, 3], &mut Vec::new())?;
    let next = [&[1, 2, 3], &*common::encode(&files.tokenizer, &answer)?, &[4]].concat();
    // The last token of the answer was never fed.
    ensure!(generator.steps.rewind(&next)? == 3 + 5);
    // A prompt that leaves the cached tokens gets the answer that it would get first.
    let (edited, fresh) = ([1, 2, 7, 8], &mut new_generator()?);
    ensure!(generator.steps.rewind(&edited)? == 2);
    ensure!(
        generator.complete(&edited, &mut Vec::new())?
            == fresh.complete(&edited, &mut Vec::new())?
    );
    ensure!(generator.steps.rewind(&edited)? == 4);
    ensure!(generator.steps.rewind(&[9; 20])? == 0);
    Ok(())
}
