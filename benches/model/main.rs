//! Times a whole model: `cargo bench --bench model -- [--model M] [--quantize F] [--json FILE]`.
//!
//! As `llama-bench` does, it feeds random tokens to an empty cache, asks for the last logits only,
//! and gives the mean rate of some runs after one to warm up.

#[path = "../../examples/common/mod.rs"]
mod common;
#[path = "../../examples/quantize/dialect.rs"]
mod dialect;
mod layer_clock;
mod peak_memory;
mod random_qwen3;

use anyhow::{Context, Result};
use candle_core::Device;
use candle_fp8::Format;
use candle_fp8::models::Decoder;
use clap::Parser;
use common::{ModelArgs, Quantize};
use layer_clock::LayerClock;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rayon::prelude::*;
use serde_json::{Map, Value, json};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Instant;

/// Times a prompt and decoding. Without --model, the CPU runs Granite 3.1 1B-A400M, and a GPU runs
/// Qwen3-30B-A3B with random weights, in fp8-block and in nvfp4
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// Runs Qwen3-30B-A3B with random weights and this many layers. The real one has 48
    #[arg(long, value_name = "LAYERS", conflicts_with = "model")]
    random_layers: Option<NonZeroUsize>,
    /// Tokens in the prompt [default: 256, or 2048 with random weights]
    #[arg(long, short)]
    prompt: Option<NonZeroUsize>,
    /// Tokens to decode
    #[arg(long, short = 'n', default_value = "32")]
    decode: NonZeroUsize,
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
        // One prompt counts toward the peak. The timed ones run without the sampler.
        let (loaded, peak_bytes) = peak_memory::during(|| -> Result<_> {
            let start = Instant::now();
            let model = load()?;
            self.device.synchronize()?;
            let load_s = start.elapsed().as_secs_f64();
            let vocabulary = (0..model.config().vocab_size() as u32).cycle();
            model.sequence()?.forward_last(&vocabulary.take(prompt).collect::<Vec<_>>())?;
            Ok((model, load_s))
        });
        let (model, load_s) = loaded?;

        let (prefill, prefill_outside) = self.time(&model, prompt, prompt)?;
        let (decode, decode_outside) = self.time(&model, self.args.decode.get(), 1)?;
        Ok(json!({
            "device": format!("{:?}", self.device.location()),
            "load_s": load_s,
            "peak_anonymous_bytes": peak_bytes,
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

    /// Tokens a second for `count` tokens in passes of `step`, and the share of that time outside
    /// this crate's layers. The share comes from a run of its own, as measuring it takes time.
    fn time(&self, model: &Decoder, count: usize, step: usize) -> Result<(f64, f64)> {
        let mut rng = SmallRng::seed_from_u64(0);
        let mut run = || -> Result<f64> {
            let vocabulary = 0..model.config().vocab_size() as u32;
            let tokens: Vec<u32> =
                (0..count).map(|_| rng.random_range(vocabulary.clone())).collect();
            let (start, mut sequence) = (Instant::now(), model.sequence()?);
            for pass in tokens.chunks(step) {
                sequence.forward_last(pass)?;
                self.device.synchronize()?;
            }
            Ok(start.elapsed().as_secs_f64())
        };
        run()?;
        let repeats = self.args.repeats.get();
        let rates = (0..repeats).map(|_| Ok(count as f64 / run()?)).sum::<Result<f64>>()?;
        let (whole, inside) = self.clock.measure(run)?;
        Ok((rates / repeats as f64, 1. - inside / whole))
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

fn main() -> Result<()> {
    let args = Args::parse();
    let device = args.model.device();
    let (clock, bytes_per_s) = (LayerClock::install(&device)?, bandwidth(&device)?);
    let bench = Bench { args, device, clock, bytes_per_s };
    let Bench { args: Args { model: options, random_layers, json, .. }, device, .. } = &bench;

    let is_random = random_layers.is_some() || (options.model.is_none() && !device.is_cpu());
    let results = if is_random {
        let layers = random_layers.map_or(random_qwen3::LAYERS, NonZeroUsize::get);
        let formats = match options.quantize {
            Some(Quantize(format)) => vec![format.context("random weights need a format")?],
            None => vec![Format::FP8_BLOCK, Format::Nvfp4],
        };
        let run = |format: &Format| {
            let load = || random_qwen3::load(layers, *format, options, device);
            Ok((format.to_string(), bench.run(load, 2048)?))
        };
        formats.iter().map(run).collect::<Result<Map<_, _>>>()?.into()
    } else {
        let dir = options.folder(common::GRANITE)?;
        let config = options.config(&dir)?;
        bench.run(|| options.load(&dir, &config, Some(Format::FP8_BLOCK), device), 256)?
    };
    println!("{results:#}");
    if let Some(path) = json {
        std::fs::write(path, format!("{results:#}\n"))
            .with_context(|| path.display().to_string())?;
    }
    Ok(())
}
