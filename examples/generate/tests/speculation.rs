//! Drafts, and the cuts of the cache that follow them.

use super::{generate, model};
use crate::common::fixture::with_ascii_tokenizer;
use crate::draft::look_up;
use crate::generator::{Drafts, Generator};
use crate::steps::Steps;
use crate::template::Variables;
use crate::{Args, ModelFiles};
use anyhow::{Result, ensure};
use candle_core::Device;
use candle_fp8::Sampling;
use clap::Parser;
use serde_json::json;
use std::path::Path;

#[test]
fn a_draft_is_what_followed_the_longest_repetition() -> Result<()> {
    for (text, most, expected) in [
        ("", 7, ""),
        ("abc-123 abc", 7, ""),
        ("abcd-123 abcd", 7, "-"),
        ("abcdef-123 abcdef", 7, "-12"),
        ("abcdef-123 abcdef", 2, "-1"),
        ("abcdef-123 abcdef", 0, ""),
        ("abcde12,bcde34;abcde", 7, "12"),
        ("abcd1,abcd2;abcd", 7, "2"),
        ("abababababab", 7, "ab"),
    ] {
        let [tokens, expected] =
            [text, expected].map(|text| Vec::from_iter(text.bytes().map(u32::from)));
        ensure!(look_up(&tokens, most) == expected, "{text}");
    }
    Ok(())
}

fn complete(
    dir: &Path,
    options: &str,
    prompt: &[u32],
    device: &Device,
) -> Result<(String, Drafts)> {
    let args = Args::try_parse_from(format!("generate -n 300 {options}").split_whitespace())?;
    let files = ModelFiles::read(dir, &args, &Variables::new())?;
    let model = args.model.load(dir, &files.config, None, device)?;
    let mut generator = Generator::new(&model, device, &files, &args)?;
    Ok((generator.complete(prompt, &mut Vec::new())?, generator.drafts))
}

#[test]
fn speculation_changes_no_token() -> Result<()> {
    check_speculation(&[("auto", ""), ("unquantized", "--draft-tokens 7")], &Device::Cpu)
}

/// In F32, since a GPU adds in another order for several tokens, and BF16 can then break a near tie.
#[cfg(feature = "cuda")]
#[test]
fn speculation_changes_no_token_on_cuda() -> Result<()> {
    check_speculation(&[("unquantized --dtype f32", "")], &Device::new_cuda(0)?)
}

fn check_speculation(settings: &[(&str, &str)], device: &Device) -> Result<()> {
    let prompt = Vec::from_iter(b"abcde, abcdf, abcde, abcd".map(u32::from));
    for options in [
        "",
        "--temperature 0.05 --top-p 0.9 --seed 1",
        "--temperature 0.3 --top-k 2 --seed 2 --repeat-penalty 1.02 --presence-penalty 0.02",
    ] {
        let (mut right, mut wrong) = (0, 0);
        let paged = ["qwen3-bf16", "mistral-bf16", "gpt_oss-mxfp4", "deepseek_v3-fp8-block"];
        for name in
            paged.into_iter().chain(["models/qwen3_5_text-biased", "models/nemotron_h-biased"])
        {
            let dir = with_ascii_tokenizer(&format!("tests/data/{name}"), json!({}))?;
            let run =
                |more: &str| complete(dir.path(), &format!("{options} {more}"), &prompt, device);
            for (policy, length) in settings {
                let (plain, none) = run(&format!("--activations {policy} --draft-tokens 0"))?;
                let (text, drafts) = run(&format!("--activations {policy} {length}"))?;
                ensure!(none.tokens == 0 && text == plain, "{name} {policy} {options}");
                (right, wrong) = (right + drafts.right, wrong + drafts.tokens - drafts.right);
            }
        }
        ensure!(right > 10 && wrong > 3, "{options}: {right} right and {wrong} wrong");
    }
    Ok(())
}

#[test]
fn a_draft_ends_at_the_context_and_at_the_most_tokens() -> Result<()> {
    let dir = model(json!({}))?;
    super::text::make_recite(&dir, &b"1234567891".map(usize::from))?;
    let text = "123456789".repeat(120);
    for (prompt, new) in [(100, 6), (1021, 4)] {
        ensure!(
            generate(&dir, &["--prompt", &text[..prompt]], b"")?.trim_end()
                == &text[..prompt + new]
        );
    }
    Ok(())
}

#[test]
fn a_cut_past_what_a_window_holds_is_recomputed() -> Result<()> {
    let dir = Path::new("tests/data/mistral-bf16");
    let args = Args::try_parse_from(["generate", "--activations=unquantized"])?;
    let model = args.model.load(dir, &args.model.config(dir)?, None, &Device::Cpu)?;
    let (mut steps, sampling) = (Steps::new(&model)?, Sampling::new(1., 5));
    let mut tokens = vec![1];
    while tokens.len() < 600 {
        tokens.extend(steps.draw(&tokens, 1, &sampling)?);
    }
    ensure!(steps.rewind(&tokens[..100])? < 100, "the cache has kept the pages");
    ensure!(steps.draw(&tokens[..108], 8, &sampling)? == tokens[101..109]);
    Ok(())
}
