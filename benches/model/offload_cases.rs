//! Models that are larger than a card of 24 GB, with their experts in host memory.

use crate::common::ModelArgs;
use crate::peer_cases::{MODELS, config};
use crate::random_model::RandomModel;
use anyhow::{Context, Result, ensure};
use candle_core::Device;
use candle_core::cuda::cudarc::driver::sys::{self, CUmemPool_attribute as Attribute};
use candle_fp8::models::Decoder;
use candle_fp8::{Format, Input, KvCache, Offload, SequenceId};
use fancy_regex::Regex;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde_json::{Map, Value, json};
use std::time::Instant;

const NAMES: [&str; 3] = ["qwen3.5-35b-a3b-fp8", "mixtral-8x7b-fp8", "gpt-oss-120b-mxfp4"];
/// Leaves the rest of the card to the KV cache, the activations and the driver.
const USUAL_BUDGET: usize = 19 << 30;
const PROMPT: usize = 8192;
const HELD: usize = 1024;

/// Runs the models whose names match `filter`.
pub fn run(
    filter: &Regex,
    layers: Option<usize>,
    options: &ModelArgs,
    device: &Device,
) -> Result<Value> {
    let budget = options.gpu_memory.unwrap_or(USUAL_BUDGET);
    let (mut cases, mut loads) = (Map::new(), Map::new());
    for name in NAMES.into_iter().filter(|name| filter.is_match(name).unwrap_or(false)) {
        let (format, text) = model_named(name)?;
        let mut weights = RandomModel::new(config(&text, layers)?, format, device)?;
        let dir = weights.write()?;
        let (quant, vb) = weights.open(&dir, options)?;
        take_peak_bytes(device)?;
        let start = Instant::now();
        let model =
            Decoder::load(&options.config(dir.path())?.with_gpu_budget(budget), &quant, vb)?;
        let (seconds, bytes) = (start.elapsed().as_secs_f64(), model.weight_bytes());

        eprintln!("{name} has loaded");
        let offload = model.offload().context("the model has no offload")?;
        let mut bench =
            Bench { cache: model.cache(PROMPT)?, offload, rng: SmallRng::seed_from_u64(0) };
        let (prompt, step, usage) = (bench.prompt()?, bench.decode()?, offload.usage()?);
        let peak_bytes = take_peak_bytes(device)?;
        let (bus, host) = (bus_bandwidth(device)?, crate::bandwidth(&Device::Cpu)?);
        let load = json!({
            "seconds": seconds,
            "weight_bytes": bytes,
            "bytes_per_s": bytes as f64 / seconds,
            "host_bytes": usage.host_bytes,
            "peak_pool_bytes": peak_bytes,
            "bus_bytes_per_s": bus,
            "host_bytes_per_s": host,
            "share_of_experts_cached": usage.cached_experts as f64 / usage.experts as f64,
        });
        println!("{name}/load {load}");
        loads.insert(name.into(), load);

        // With all of its experts cached, a layer runs as a resident one does.
        offload.set_budget(usize::MAX)?;
        let (resident_prompt, resident_step) = (bench.prompt()?.seconds, bench.decode()?.seconds);
        let prompt_floor = resident_prompt.max(prompt.missed_bytes / bus);
        let step_floor = resident_step + step.missed_bytes / bus.max(host);
        for (case, tokens, timed, resident, floor) in [
            (format!("prompt/{PROMPT}"), PROMPT, prompt, resident_prompt, prompt_floor),
            (format!("decode/1x{HELD}"), 1, step, resident_step, step_floor),
        ] {
            let result = json!({
                "tokens_per_s": tokens as f64 / timed.seconds,
                "step_ms": 1e3 * timed.seconds,
                "resident_step_ms": 1e3 * resident,
                "missed_bytes": timed.missed_bytes,
                "hit_rate": timed.hit_rate,
                "share_of_misses_on_cpu": timed.cpu_share,
                "share_of_floor": floor / timed.seconds,
            });
            println!("{name}/{case} {result}");
            cases.insert(format!("{name}/{case}"), result);
        }
    }
    ensure!(!cases.is_empty(), "no model matches `{filter}`");
    Ok(json!({
        "gpu": crate::gpu_name(device)?,
        "budget_bytes": budget,
        "cases": cases,
        "loads": loads,
    }))
}

/// The format and the config. gpt-oss-120b is gpt-oss-20b with more layers and experts.
fn model_named(name: &str) -> Result<(Format, String)> {
    let known = MODELS.into_iter().find(|(known, ..)| *known == name.replace("120b", "20b"));
    let (known, format, text) = known.with_context(|| format!("{name} has no config"))?;
    let mut config: Value = serde_json::from_str(text)?;
    if known != name {
        (config["num_hidden_layers"], config["num_local_experts"]) = (36.into(), 128.into());
        config["layer_types"] = ["sliding_attention", "full_attention"].repeat(18).into();
    }
    Ok((format, config.to_string()))
}

/// The means of some steps.
struct Timed {
    seconds: f64,
    missed_bytes: f64,
    hit_rate: f64,
    cpu_share: f64,
}

struct Bench<'a> {
    cache: KvCache,
    offload: &'a Offload,
    rng: SmallRng,
}

impl Bench<'_> {
    fn prompt(&mut self) -> Result<Timed> {
        self.time((1, 2), |bench| {
            let sequence = bench.cache.add();
            bench.step(sequence, PROMPT)?;
            Ok(bench.cache.free(sequence)?)
        })
    }

    fn decode(&mut self) -> Result<Timed> {
        let (sequence, replays) = (self.cache.add(), self.cache.replayed_steps());
        self.step(sequence, HELD)?;
        let timed = self.time((4, 32), |bench| bench.step(sequence, 1))?;
        ensure!(self.cache.replayed_steps() >= replays + 32, "the steps were not replayed");
        self.cache.free(sequence)?;
        Ok(timed)
    }

    /// The tokens are random, and so is their routing: a text that repeats would hit more often.
    fn step(&mut self, sequence: SequenceId, tokens: usize) -> Result<()> {
        let ids: Vec<u32> = (0..tokens).map(|_| self.rng.random_range(100..30_000)).collect();
        Ok(self.cache.sample(&[Input::new(sequence, &ids)]).map(drop)?)
    }

    fn time(
        &mut self,
        (warm, steps): (u32, u32),
        step: impl Fn(&mut Self) -> Result<()>,
    ) -> Result<Timed> {
        (0..warm).try_for_each(|_| step(self))?;
        let (before, start) = (self.offload.usage()?, Instant::now());
        (0..steps).try_for_each(|_| step(self))?;
        let (seconds, after) = (start.elapsed().as_secs_f64(), self.offload.usage()?);
        let (hits, misses) = (after.hits - before.hits, after.misses - before.misses);
        Ok(Timed {
            seconds: seconds / f64::from(steps),
            missed_bytes: (after.missed_bytes - before.missed_bytes) as f64 / f64::from(steps),
            hit_rate: hits as f64 / (hits + misses) as f64,
            cpu_share: (after.computed_by_cpu - before.computed_by_cpu) as f64 / misses as f64,
        })
    }
}

/// The best of a few copies from pinned memory.
fn bus_bandwidth(device: &Device) -> Result<f64> {
    const BYTES: usize = 1 << 29;
    let stream = device.as_cuda_device()?.cuda_stream();
    // SAFETY: any byte is a `u8`.
    let from = unsafe { stream.context().alloc_pinned::<u8>(BYTES) }?;
    let mut to = stream.alloc_zeros::<u8>(BYTES)?;
    (0..5).try_fold(0f64, |best, _| {
        let start = Instant::now();
        stream.memcpy_htod(&from, &mut to)?;
        stream.synchronize()?;
        Ok(best.max(BYTES as f64 / start.elapsed().as_secs_f64()))
    })
}

/// The most that the memory pool has held since the last call: weights, caches and activations.
fn take_peak_bytes(device: &Device) -> Result<u64> {
    device.synchronize()?;
    let (stream, mut pool) = (device.as_cuda_device()?.cuda_stream(), std::ptr::null_mut());
    let (high, [mut peak, mut zero]) = (Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, [0u64; 2]);
    // SAFETY: each call takes a value of the type that it is given.
    unsafe {
        sys::cuDeviceGetMemPool(&mut pool, stream.context().cu_device()).result()?;
        sys::cuMemPoolGetAttribute(pool, high, (&raw mut peak).cast()).result()?;
        sys::cuMemPoolSetAttribute(pool, high, (&raw mut zero).cast()).result()?;
    }
    Ok(peak)
}
