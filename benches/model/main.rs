//! Times a whole model: `cargo bench --bench model -- [--model M] [--quantize F] [--json FILE]`.
//!
//! On a GPU it runs the cases on which vLLM was timed, unless it is given a model or a format.
//! Otherwise, as `llama-bench` does, it feeds random tokens to an empty cache, asks for the last
//! logits only, and gives the mean rate of some runs after one to warm up.

#[path = "../../examples/common/mod.rs"]
mod common;
mod floor;
mod layer_clock;
mod layout;
#[cfg(feature = "cuda")]
mod offload_cases;
mod own;
mod peak_memory;
mod peer_cases;
mod random_model;
mod steps;

use anyhow::{Context, Result};
use candle_core::Device;
use candle_fp8::Format;
use candle_fp8::models::Decoder;
use clap::Parser;
use common::{ModelArgs, Quantize};
use fancy_regex::Regex;
use layer_clock::LayerClock;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use random_model::RandomModel;
use rayon::prelude::*;
use serde_json::{Map, Value, json};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Instant;

/// Times prompts and decoding. Without --model, the CPU runs Granite 3.1 1B-A400M, and a GPU runs
/// ten models of real size with random weights
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// Runs only the GPU's cases that match, such as `qwen3-8b-fp8/decode`
    #[arg(default_value = "")]
    filter: Regex,
    /// Gives models with random weights this many layers. On the CPU the model is the first that the
    /// filter matches, by default Qwen3-30B-A3B
    #[arg(long, value_name = "LAYERS", conflicts_with = "model")]
    random_layers: Option<NonZeroUsize>,
    /// Runs three models within --gpu-memory, by default 19 GiB, with their experts in host memory
    #[cfg(feature = "cuda")]
    #[arg(long, conflicts_with_all = ["model", "quantize", "cpu"])]
    offload: bool,
    /// Tokens in the prompt [default: 256, or 2048 with random weights]
    #[arg(long, short)]
    prompt: Option<NonZeroUsize>,
    /// Tokens to decode
    #[arg(long, short = 'n', default_value = "32")]
    decode: NonZeroUsize,
    /// Decodes after the prompt, and not from an empty cache
    #[arg(long)]
    after_prompt: bool,
    /// Saves the two prompts that measure the peak memory and the time outside the layers
    #[arg(long)]
    rates_only: bool,
    /// Timed runs of each
    #[arg(long, short, default_value = "5")]
    repeats: NonZeroUsize,
    /// Writes the results to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Passed by cargo
    #[arg(long, hide = true)]
    bench: bool,
}

struct Bench {
    args: Args,
    device: Device,
    clock: LayerClock,
    bytes_per_s: f64,
}

impl Bench {
    fn run(&self, load: impl FnOnce() -> Result<Decoder>, usual_prompt: usize) -> Result<Value> {
        let prompt = self.args.prompt.map_or(usual_prompt, NonZeroUsize::get);
        let first = if self.args.rates_only { prompt.min(64) } else { prompt };
        // One prompt counts toward the peak, and warms up. The timed ones run without the sampler.
        let (loaded, peak_bytes) = peak_memory::during(|| -> Result<_> {
            let start = Instant::now();
            let model = load()?;
            self.device.synchronize()?;
            let load_s = start.elapsed().as_secs_f64();
            let vocabulary = (0..model.config().vocab_size() as u32).cycle();
            model.sequence()?.forward_last(&vocabulary.take(first).collect::<Vec<_>>())?;
            Ok((model, load_s))
        });
        let (model, load_s) = loaded?;

        let (mut sequence, mut rng) = (model.sequence()?, SmallRng::seed_from_u64(0));
        // Seconds for `count` tokens after `past` others, in passes of `step`.
        let mut run = |past: usize, count: usize, step: usize| -> Result<f64> {
            let vocabulary = 0..model.config().vocab_size() as u32;
            let tokens: Vec<u32> =
                (0..count).map(|_| rng.random_range(vocabulary.clone())).collect();
            sequence.truncate(past)?;
            let start = Instant::now();
            for pass in tokens.chunks(step) {
                sequence.forward_last(pass)?;
                self.device.synchronize()?;
            }
            Ok(start.elapsed().as_secs_f64())
        };
        let (prefill, prefill_outside) = self.rate(prompt, || run(0, prompt, prompt))?;
        let (past, count) =
            (if self.args.after_prompt { prompt } else { 0 }, self.args.decode.get());
        run(past, count, 1)?;
        let (decode, decode_outside) = self.rate(count, || run(past, count, 1))?;
        Ok(json!({
            "device": format!("{:?}", self.device.location()),
            "load_s": load_s,
            "peak_anonymous_bytes": (first == prompt).then_some(peak_bytes),
            "weight_bytes": model.weight_bytes(),
            "weight_bytes_per_token": model.weight_bytes_per_token(),
            "prompt_tokens": prompt,
            "prefill_tokens_per_s": prefill,
            "prefill_share_outside_layers": prefill_outside,
            "decode_tokens_per_s": decode,
            "decode_share_outside_layers": decode_outside,
            "decode_tokens_per_s_at_bandwidth": self.bytes_per_s / model.weight_bytes_per_token() as f64,
            "bandwidth_bytes_per_s": self.bytes_per_s,
        }))
    }

    /// Tokens a second of a `run` of `count` tokens, and the share of its time outside this crate's
    /// layers. The share comes from a run of its own, as measuring it takes time.
    fn rate(
        &self,
        count: usize,
        mut run: impl FnMut() -> Result<f64>,
    ) -> Result<(f64, Option<f64>)> {
        let repeats = self.args.repeats.get();
        let rates = (0..repeats).map(|_| Ok(count as f64 / run()?)).sum::<Result<f64>>()?;
        let times = (!self.args.rates_only).then(|| self.clock.measure(run)).transpose()?;
        Ok((rates / repeats as f64, times.map(|(whole, inside)| 1. - inside / whole)))
    }
}

/// The best of a few passes over memory far larger than any cache.
fn bandwidth(device: &Device) -> Result<f64> {
    const BYTES: usize = 1 << 30;
    let best_of = |pass: &mut dyn FnMut() -> Result<usize>| {
        (0..5).try_fold(0f64, |best, _| {
            let start = Instant::now();
            Ok(best.max(pass()? as f64 / start.elapsed().as_secs_f64()))
        })
    };
    #[cfg(feature = "cuda")]
    if let Device::Cuda(cuda) = device {
        let from = cuda.alloc_zeros::<u8>(BYTES)?;
        let mut to = cuda.alloc_zeros::<u8>(BYTES)?;
        return best_of(&mut || {
            (0..4).try_for_each(|_| cuda.memcpy_dtod(&from, &mut to))?;
            device.synchronize()?;
            Ok(4 * 2 * BYTES)
        });
    }
    let data = vec![1u64; BYTES / 8];
    best_of(&mut || {
        let words: u64 = data.par_chunks(1 << 16).map(|run| run.iter().sum::<u64>()).sum();
        device.synchronize()?;
        Ok(8 * words as usize)
    })
}

/// One model, as `llama-bench` would time it.
fn time_one_model(args: Args, device: Device) -> Result<Value> {
    let (clock, bytes_per_s) = (LayerClock::install(&device)?, bandwidth(&device)?);
    let bench = Bench { args, device, clock, bytes_per_s };
    let Bench { args: Args { model: options, random_layers, filter, .. }, device, .. } = &bench;
    if random_layers.is_none() && (options.model.is_some() || device.is_cpu()) {
        let dir = options.folder(common::GRANITE)?;
        let config = options.config(&dir)?;
        return bench.run(|| options.load(&dir, &config, Some(Format::FP8_BLOCK), device), 256);
    }
    let formats = match options.quantize {
        Some(Quantize(format)) => vec![format.context("random weights need a format")?],
        None => vec![Format::FP8_BLOCK, Format::Nvfp4],
    };
    let run = |&format: &Format| {
        let is_wanted = |(name, ..): &(&str, _, _)| filter.is_match(name).unwrap_or(false);
        let wanted = peer_cases::MODELS.into_iter().find(is_wanted);
        let (.., text) = wanted.with_context(|| format!("no model matches `{filter}`"))?;
        let mut config = peer_cases::config(text, random_layers.map(NonZeroUsize::get))?;
        let plain = Vec::from_iter(layout::plain_layers(&config).map(String::from));
        config["quantization_config"] =
            candle_fp8::CheckpointWriter::quantization_config(format, &plain);
        let mut weights = RandomModel::new(config, format, device)?;
        let dir = weights.write()?;
        Ok((format.to_string(), bench.run(|| weights.load(&dir, options), 2048)?))
    };
    Ok(formats.iter().map(run).collect::<Result<Map<_, _>>>()?.into())
}

fn gpu_name(device: &Device) -> Result<String> {
    #[cfg(feature = "cuda")]
    if let Device::Cuda(cuda) = device {
        return Ok(cuda.cuda_stream().context().name()?);
    }
    Ok(format!("{:?}", device.location()))
}

fn main() -> Result<()> {
    let args = Args::parse();
    let (device, options, mut path) = (args.model.device(), &args.model, args.json.clone());
    #[cfg(feature = "cuda")]
    if args.offload {
        common::show_log();
        let layers = args.random_layers.map(NonZeroUsize::get);
        if args.filter.as_str().is_empty() && layers.is_none() && options.gpu_memory.is_none() {
            path.get_or_insert("benches/results/offload.json".into());
        }
        return write(&offload_cases::run(&args.filter, layers, options, &device)?, path);
    }
    let results = if device.is_cpu() || options.model.is_some() || options.quantize.is_some() {
        time_one_model(args, device).inspect(|results| println!("{results:#}"))?
    } else {
        common::show_log();
        let layers = args.random_layers.map(NonZeroUsize::get);
        if args.filter.as_str().is_empty() && layers.is_none() {
            path.get_or_insert("benches/results/models.json".into());
        }
        let [cases, loads] = peer_cases::run(&args.filter, layers, options, &device)?;
        json!({"gpu": gpu_name(&device)?, "cases": cases, "loads": loads})
    };
    write(&results, path)
}

fn write(results: &Value, path: Option<PathBuf>) -> Result<()> {
    if let Some(path) = path {
        std::fs::write(&path, format!("{results:#}\n"))
            .with_context(|| path.display().to_string())?;
    }
    Ok(())
}
