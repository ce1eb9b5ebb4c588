//! From text to tokens and back. The expected ids are those of transformers 5.27's `AutoTokenizer`.

use super::{generate, model, write};
use crate::common::{self, files};
use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use serde_json::{Map, Value, json};
use std::fs;
use tempfile::TempDir;

#[rustfmt::skip]
const LLAMA_TOKENS: [&str; 17] = [
    "<unk>", "<s>", "</s>", "▁", "H", "i", "▁H", "▁Hi", "Hi",
    "<0xF0>", "<0x9F>", "<0x98>", "<0x80>", "<0xE4>", "<0xEF>", "<0xBF>", "<0xBD>",
];

/// A model whose `tokenizer.json` has the form of Llama 2's.
fn old_llama() -> Result<TempDir> {
    let dir = model(json!({}))?;
    let ids = || LLAMA_TOKENS.into_iter().zip(0..);
    let vocabulary: Map<_, _> = ids().map(|(token, id)| (token.into(), id.into())).collect();
    let special = ids().take(3).map(|(token, id)| {
        json!({
            "id": id, "content": token, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    });
    let replace =
        |from, to| json!({ "type": "Replace", "pattern": { "String": from }, "content": to });
    let tokenizer = json!({
        "added_tokens": Vec::from_iter(special),
        "normalizer": {
            "type": "Sequence",
            "normalizers": [{ "type": "Prepend", "prepend": "▁" }, replace(" ", "▁")],
        },
        "decoder": { "type": "Sequence", "decoders": [
            replace("▁", " "), { "type": "ByteFallback" }, { "type": "Fuse" },
            { "type": "Strip", "content": " ", "start": 1, "stop": 0 },
        ] },
        "model": {
            "type": "BPE", "vocab": vocabulary, "merges": ["▁ H", "▁H i", "H i"],
            "byte_fallback": true, "unk_token": "<unk>",
        },
    });
    write(&dir, "tokenizer.json", &tokenizer)?;
    Ok(dir)
}

/// Changes the weights so that each token of `script`, all below 64, is followed by the next.
pub fn make_recite(dir: &TempDir, script: &[usize]) -> Result<()> {
    let file = dir.path().join("model.safetensors");
    let mut tensors = candle_core::safetensors::load(&file, &Device::Cpu)?;
    for (name, tensor) in &mut tensors {
        if name.contains("o_proj") || name.contains("down_proj") {
            *tensor = tensor.zeros_like()?;
        } else if name == "model.norm.weight" {
            *tensor = tensor.ones_like()?;
        }
    }
    let (mut embedding, mut head) = (vec![0f32; 128 * 64], vec![0f32; 128 * 64]);
    for pair in script.windows(2) {
        embedding[pair[0] * 64 + pair[0]] = 1.;
        head[pair[1] * 64 + pair[0]] = 1.;
    }
    for (name, values) in [("model.embed_tokens.weight", embedding), ("lm_head.weight", head)] {
        tensors.insert(name.into(), Tensor::from_vec(values, (128, 64), &Device::Cpu)?);
    }
    Ok(candle_core::safetensors::save(&tensors, &file)?)
}

/// What `generate` prints for a model that follows "Hi" with `script`.
fn recital(script: &[usize], options: &[&str]) -> Result<String> {
    let dir = old_llama()?;
    make_recite(&dir, &[&[7], script].concat())?;
    generate(&dir, &[&["--prompt", "Hi"], options].concat(), b"")
}

fn ids(dir: &TempDir, tokenizer_config: Value, text: &str) -> Result<Vec<u32>> {
    write(dir, "tokenizer_config.json", &tokenizer_config)?;
    common::encode(&common::tokenizer(dir.path())?, text)
}

#[test]
fn a_token_that_only_the_tokenizers_config_has_is_one_token() -> Result<()> {
    let dir = old_llama()?;
    let config = json!({
        "tokenizer_class": "LlamaTokenizer",
        "added_tokens_decoder": {
            "18": { "content": "<b>", "special": true },
            "17": { "content": "<turn>", "special": true, "rstrip": true },
        },
        "pad_token": "<pad>",
        "additional_special_tokens": ["<c>"],
    });
    ensure!(ids(&dir, config, "<turn> Hi<b><c><pad>")? == [17, 8, 18, 20, 19]);
    write(&dir, "added_tokens.json", &json!({ "<a>": 18, "<z>": 17 }))?;
    ensure!(ids(&dir, json!({ "tokenizer_class": "LlamaTokenizer" }), "<a><z>")? == [18, 17]);
    Ok(())
}

#[test]
fn the_config_decides_where_an_old_llama_tokenizer_puts_spaces() -> Result<()> {
    let dir = old_llama()?;
    let llama = |key: &str, value| json!({ "tokenizer_class": "LlamaTokenizer", key: value });
    for (config, expected) in [
        (llama("legacy", false), [7, 2, 8]),
        (llama("legacy", true), [7, 2, 7]),
        (llama("add_prefix_space", false), [8, 2, 8]),
        (json!({ "tokenizer_class": "PreTrainedTokenizerFast", "legacy": false }), [7, 2, 7]),
    ] {
        ensure!(ids(&dir, config.clone(), "Hi</s>Hi")? == expected, "{config}");
    }
    write(&dir, "config.json", &json!({ "model_type": "mixtral" }))?;
    ensure!(ids(&dir, llama("legacy", false), "Hi</s>Hi")? == [7, 2, 7]);
    Ok(())
}

#[test]
fn another_kind_of_vocabulary_is_named_with_the_remedy() -> Result<()> {
    let dir = model(json!({}))?;
    fs::rename(dir.path().join("tokenizer.json"), dir.path().join("tiktoken.model"))?;
    let error = generate(&dir, &[], b"").err().context("no error")?.to_string();
    ensure!(error.contains("only tiktoken.model") && error.contains("Convert"), "{error}");
    Ok(())
}

#[test]
fn a_special_token_can_be_a_stop_string() -> Result<()> {
    let script = [4, 2, 6, 5, 1, 8];
    ensure!(recital(&script, &[])? == "HiH HiHi\n");
    ensure!(recital(&script, &["--stop", "</s>"])? == "HiH\n");
    ensure!(recital(&script, &["--stop", "i<s>"])? == "HiH H\n");
    // One that only begins a stop string stays hidden.
    ensure!(recital(&script, &["--stop", "</s> Ho"])? == "HiH HiHi\n");
    Ok(())
}

#[test]
fn the_last_bytes_of_a_text_are_shown() -> Result<()> {
    ensure!(recital(&[4, 5, 8, 14, 15, 16], &[])? == "HiHiHi\u{fffd}\n");
    ensure!(recital(&[4, 5, 8, 3, 6, 13], &[])? == "HiHiHi  H\u{fffd}\n");
    Ok(())
}

#[test]
fn a_stray_byte_becomes_a_replacement_character() -> Result<()> {
    ensure!(recital(&[9, 10, 11, 12, 13, 6], &[])? == "Hi😀\u{fffd} H\n");
    Ok(())
}

#[test]
fn a_chat_goes_on_after_a_message_that_it_cannot_take() -> Result<()> {
    let dir = model(json!({}))?;
    let expected = generate(&dir, &["--chat"], b"Hi\nMore\n")?;
    for message in [&b"caf\xe9"[..], b"\0H\0i\0", &[b'a'; 1020], &[b'a'; 100_000]] {
        let stdin = [b"Hi\n", message, b"\nMore\n"].concat();
        ensure!(generate(&dir, &["--chat"], &stdin)? == expected);
    }
    Ok(())
}

#[test]
fn a_huge_prompt_is_refused_by_its_start_and_before_the_weights_are_read() -> Result<()> {
    let dir = model(json!({}))?;
    let file = dir.path().join("prompt");
    fs::write(&file, "a".repeat(1024))?;
    let run = |more: &[&str]| {
        generate(&dir, &[more, &["--prompt-file", &file.to_string_lossy()]].concat(), b"")
    };
    ensure!(run(&[])?.len() == 1024 + 2, "a prompt that fills the context gets one token");
    fs::write(&file, "A word. ".repeat(5_000_000))?;
    fs::remove_file(dir.path().join("model.safetensors"))?;
    for options in [&[][..], &["--chat"]] {
        let error = run(options).err().context("no error")?.to_string();
        ensure!(error.contains("context of 1024 tokens in its first 4096 of"), "{error}");
    }
    Ok(())
}

#[test]
fn json_is_read_as_python_and_editors_save_it() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let file = dir.path().join("tokenizer_config.json");
    let text = "\u{feff}{\r\n\"model_max_length\": 1000000000000000019884624838656,\r\n\
                \"limit\": Infinity, // A comment\r\n\"eos_token\": \"é\",\r\n}";
    for bytes in [text.into(), text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()] {
        fs::write(&file, bytes)?;
        ensure!(files::read_json(&file)?["eos_token"] == "é");
    }
    for (text, word) in [
        ("[".repeat(100_000), "nested"),
        ("[]".into(), "JSON object"),
        ("version https://git-lfs.github.com/spec/v1".into(), "git lfs pull"),
    ] {
        fs::write(&file, text)?;
        let error = format!("{:#}", files::read_json(&file).err().context("no error")?);
        ensure!(error.contains("tokenizer_config.json") && error.contains(word), "{error}");
    }
    Ok(())
}
