//! The sampling options, and their defaults from `generation_config.json`.

use super::text::make_recite;
use super::{generate, model, parse, write};
use crate::sampling::Sampler;
use anyhow::{Result, ensure};
use candle_fp8::Sampling;
use serde_json::{Value, json};
use std::fs;

fn sampling(file: &Value, options: &[&str]) -> Result<Sampling> {
    let dir = tempfile::tempdir()?;
    write(&dir, "generation_config.json", file)?;
    Ok(Sampler::new(&parse(&dir, options)?.sampling, dir.path())?.after(0))
}

#[test]
fn the_models_keys_are_the_defaults_and_options_override_them() -> Result<()> {
    let file = json!({
        "do_sample": true, "temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.1,
        "repetition_penalty": 1.1, "presence_penalty": 1, "num_beams": 1, "suppress_tokens": [],
    });
    let with_keys = |sampling: Sampling| {
        let cut = sampling.with_top_k(20).with_top_p(0.95).with_min_p(0.1);
        cut.with_repetition_penalty(1.1).with_presence_penalty(1., 0)
    };
    let (all, unused) = (with_keys(Sampling::new(0.6, 0)), json!({ "temperature": 0.6 }));
    for (file, options, expected) in [
        (&file, &[][..], all.clone()),
        (
            &file,
            &["--top-k=0", "--repeat-penalty=1"],
            all.with_top_k(0).with_repetition_penalty(1.),
        ),
        (&file, &["--temperature=0", "--seed=3"], with_keys(Sampling::new(0., 3))),
        (&file, &["--ignore-generation-config"], Sampling::greedy()),
        (&json!({ "do_sample": true, "top_p": null }), &[], Sampling::new(1., 0).with_top_k(50)),
        (&json!({ "do_sample": true, "top_k": -1 }), &[], Sampling::new(1., 0)),
        (&unused, &[], Sampling::greedy()),
        (&unused, &["--top-p=0.5"], Sampling::new(0.6, 0).with_top_p(0.5)),
    ] {
        let found = sampling(file, options)?;
        ensure!(found == expected, "{file} and {options:?} gave {found:?}");
    }
    Ok(())
}

#[test]
fn a_value_that_cannot_be_followed_is_named() -> Result<()> {
    for (file, options, word) in [
        (json!({ "no_repeat_ngram_size": 3 }), &[][..], "`no_repeat_ngram_size`"),
        (json!({ "suppress_tokens": [5] }), &[], "--ignore-generation-config"),
        (json!({ "top_p": "high" }), &[], "`top_p`"),
        (json!({ "repetition_penalty": 0 }), &[], "repetition penalty is 0"),
        (json!({}), &["--top-p=2"], "top-p is 2"),
        (json!({}), &["--top-k=2", "--temperature=0"], "--temperature"),
    ] {
        let found = sampling(&file, options);
        ensure!(found.is_err_and(|error| format!("{error:#}").contains(word)), "no {word}");
    }
    let dir = model(json!({}))?;
    fs::write(dir.path().join("generation_config.json"), r#"{"repetition_penalty": NaN}"#)?;
    ensure!(generate(&dir, &[], b"").is_err_and(|error| format!("{error:#}").contains("is NaN")));
    Ok(())
}

#[test]
fn the_models_repetition_penalty_ends_a_loop() -> Result<()> {
    let dir = model(json!({}))?;
    // After "1", both "1" and "2" have the same logit.
    make_recite(&dir, &b"11234567".map(usize::from))?;
    let text = |options: &[&str]| generate(&dir, &[&["--prompt=1"], options].concat(), b"");
    ensure!(text(&[])? == "1111111\n");
    write(&dir, "generation_config.json", &json!({ "repetition_penalty": 1.1 }))?;
    ensure!(text(&[])? == "1234567\n" && text(&["--repeat-penalty=1"])? == "1111111\n");
    // The presence penalty leaves the prompt alone.
    ensure!(text(&["--repeat-penalty=1", "--presence-penalty=0.1"])? == "1123456\n");
    write(&dir, "generation_config.json", &json!({ "presence_penalty": 1, "stop_strings": "4" }))?;
    ensure!(text(&[])? == "1123\n" && text(&["--stop=5"])? == "11234\n");
    Ok(())
}
