//! The sampling options, over the defaults in the model's `generation_config.json`.

use super::common::files::read_object;
use anyhow::{Context, Result, anyhow, ensure};
use candle_core::{Device, Tensor};
use candle_fp8::{Sampling, ops};
use clap::builder::NonEmptyStringValueParser;
use minijinja::Value;
use serde::de::DeserializeOwned;
use std::path::{Path, PathBuf};

/// Keys that change what transformers generates and have no counterpart here, each with the number
/// that turns it off.
const UNSUPPORTED: [(&str, f64); 15] = [
    ("bad_words_ids", 0.),
    ("begin_suppress_tokens", 0.),
    ("encoder_repetition_penalty", 1.),
    ("epsilon_cutoff", 0.),
    ("eta_cutoff", 0.),
    ("exponential_decay_length_penalty", 0.),
    ("guidance_scale", 1.),
    ("min_length", 0.),
    ("min_new_tokens", 0.),
    ("no_repeat_ngram_size", 0.),
    ("num_beams", 1.),
    ("sequence_bias", 0.),
    ("suppress_tokens", 0.),
    ("top_h", 0.),
    ("typical_p", 1.),
];

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling, whose defaults come from generation_config.json")]
pub struct SamplingArgs {
    /// 0 always takes the likeliest token
    #[arg(long)]
    temperature: Option<f64>,
    /// Samples among this many of the likeliest tokens; 0 keeps all
    #[arg(long)]
    top_k: Option<usize>,
    /// Samples among the likeliest tokens whose probabilities add up to this
    #[arg(long)]
    top_p: Option<f64>,
    /// Samples among the tokens that have this share of the likeliest one's probability
    #[arg(long)]
    min_p: Option<f64>,
    /// Weighs down the tokens of the prompt and of the new text; 1 leaves them alone
    #[arg(long, visible_alias = "repetition-penalty")]
    repeat_penalty: Option<f64>,
    /// Subtracts this from the logits of the tokens of the new text
    #[arg(long, allow_negative_numbers = true)]
    presence_penalty: Option<f64>,
    /// Seeds the sampling
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Ends the text before this string. Can be repeated
    #[arg(long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
    stop: Vec<String>,
    /// Takes none of these defaults from the model, which leaves the likeliest token
    #[arg(long)]
    ignore_generation_config: bool,
}

/// How tokens are chosen, and which strings end a text.
pub struct Sampler {
    sampling: Sampling,
    presence_penalty: f64,
    pub stops: Vec<String>,
}

impl Sampler {
    pub fn new(args: &SamplingArgs, dir: &Path) -> Result<Self> {
        let file = Defaults::read(dir, args.ignore_generation_config)?;
        let has_cut = args.top_k.is_some() || args.top_p.is_some() || args.min_p.is_some();
        ensure!(
            !has_cut || args.temperature != Some(0.),
            "--top-k, --top-p and --min-p need a --temperature above 0"
        );
        let file_samples = file.or(None, "do_sample", false)?;
        let temperature = match args.temperature {
            None if !file_samples && !has_cut => 0.,
            given => file.or(given, "temperature", 1.)?,
        };
        // The author of a file that samples and names no top-k has seen transformers' 50. Files for
        // vLLM turn it off with -1.
        let usual_top_k = if file_samples { 50. } else { 0. };
        let top_k = file.or(args.top_k.map(|k| k as f64), "top_k", usual_top_k)?;
        ensure!(
            top_k.fract() == 0.,
            "{}: `top_k` is {top_k}; expected a whole number",
            file.path.display()
        );
        let sampler = Self {
            sampling: Sampling::new(temperature, args.seed)
                .with_top_k(top_k as usize)
                .with_top_p(file.or(args.top_p, "top_p", 1.)?)
                .with_min_p(file.or(args.min_p, "min_p", 0.)?)
                .with_repetition_penalty(file.or(args.repeat_penalty, "repetition_penalty", 1.)?),
            presence_penalty: file.or(args.presence_penalty, "presence_penalty", 0.)?,
            stops: if args.stop.is_empty() { file.stop_strings()? } else { args.stop.clone() },
        };
        // One draw finds a value that is out of its range.
        ops::sample(&Tensor::new(&[[0f32]], &Device::Cpu)?, &[(&sampler.after(0), &[])])
            .context("an option or generation_config.json has a wrong value")?;
        Ok(sampler)
    }

    /// For the text that follows a prompt of so many tokens.
    pub fn after(&self, prompt_tokens: usize) -> Sampling {
        self.sampling.clone().with_presence_penalty(self.presence_penalty, prompt_tokens)
    }
}

/// `generation_config.json`.
struct Defaults {
    path: PathBuf,
    keys: Value,
}

impl Defaults {
    fn read(dir: &Path, is_ignored: bool) -> Result<Self> {
        let path = dir.join("generation_config.json");
        let keys = if path.exists() && !is_ignored { read_object(&path)? } else { Value::from(()) };
        let file = Self { path, keys };
        for (key, off) in UNSUPPORTED {
            let Some(value) = file.get(key) else { continue };
            ensure!(
                value == Value::from(off) || value.len() == Some(0),
                "{} sets `{key}` to {value}, which this program cannot follow; pass \
                 --ignore-generation-config to sample by the options alone",
                file.path.display()
            );
        }
        Ok(file)
    }

    fn get(&self, key: &str) -> Option<Value> {
        self.keys.get_attr(key).ok().filter(|value| !value.is_undefined() && !value.is_none())
    }

    /// The option that is `given`, or else the file's `key`, or else `usual`.
    fn or<T: DeserializeOwned>(&self, given: Option<T>, key: &str, usual: T) -> Result<T> {
        match (given, self.get(key)) {
            (None, Some(value)) => T::deserialize(&value)
                .map_err(|error| anyhow!("{}: `{key}`: {error}", self.path.display())),
            (given, _) => Ok(given.unwrap_or(usual)),
        }
    }

    /// One string, or a list.
    fn stop_strings(&self) -> Result<Vec<String>> {
        let mut stops = match self.get("stop_strings").as_ref().and_then(Value::as_str) {
            Some(one) => vec![one.into()],
            None => self.or(None, "stop_strings", Vec::<String>::new())?,
        };
        stops.retain(|stop| !stop.is_empty());
        Ok(stops)
    }
}
