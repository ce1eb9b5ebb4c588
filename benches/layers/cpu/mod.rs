//! The CPU's cases, beside candle's own layers and the limits of the machine.
//!
//! A time is the best of many calls, since other work on a CPU only ever adds time.

mod layers;
mod limits;

use crate::report::Report;
use crate::{Args, variant};
use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use candle_fp8::Format;
use layers::{Layer, Scheme};
use std::collections::HashMap;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// Weights come round again only after this much other memory.
const COLD_BYTES: usize = 512 << 20;
const TOKENS: [usize; 5] = [1, 4, 16, 64, 256];
const SIDE: usize = 7168;
/// Experts, top-k, hidden size and width.
const GRANITE: [usize; 4] = [32, 8, 1024, 512];

const SCHEMES: [Scheme; 9] = [
    Scheme::Auto(Format::FP8_BLOCK),
    Scheme::Auto(Format::Fp8Channel),
    Scheme::Auto(Format::Mxfp8),
    Scheme::Auto(Format::Nvfp4),
    Scheme::Auto(Format::Mxfp4),
    Scheme::WeightOnly(Format::Nvfp4),
    Scheme::Unquantized(Format::FP8_BLOCK),
    Scheme::Unquantized(Format::Nvfp4),
    Scheme::Bf16,
];

/// The shortest of at least three calls that take half a second in all.
fn best_seconds(mut call: impl FnMut(usize) -> Result<()>) -> Result<f64> {
    let (start, mut best) = (Instant::now(), Duration::MAX);
    for index in (1..).take_while(|&index| index <= 3 || start.elapsed().as_millis() < 500) {
        let before = Instant::now();
        call(index)?;
        best = best.min(before.elapsed());
    }
    Ok(best.as_secs_f64())
}

/// The median of the samples that half a second gives, and at least five.
fn median(mut sample: impl FnMut(usize) -> Result<f64>) -> Result<f64> {
    let start = Instant::now();
    let indices = (1..).take_while(|&index| index <= 5 || start.elapsed().as_millis() < 500);
    let mut samples = indices.map(&mut sample).collect::<Result<Vec<_>>>()?;
    samples.sort_by(f64::total_cmp);
    Ok(samples[samples.len() / 2])
}

/// Operations a second.
fn fma_peak() -> Result<f64> {
    let mut operations = 0;
    let seconds = best_seconds(|_| {
        operations = limits::run_multiplications();
        Ok(())
    })?;
    Ok(operations as f64 / seconds)
}

struct Run<'a> {
    args: &'a Args,
    report: &'a mut Report,
    memory: limits::Memory,
    peak: f64,
    /// Seconds, by the name of the case.
    times: HashMap<String, f64>,
}

pub fn run(args: &Args, report: &mut Report) -> Result<()> {
    let (memory, peak) = (limits::Memory::new(COLD_BYTES)?, fma_peak()?);
    let bandwidth = median(|_| Ok(memory.bandwidth()))?;
    report.note("kernel", candle_fp8::ops::kernel_variants(&Device::Cpu)?[0]);
    report.note("threads", limits::threads());
    report.note("read_gb_per_s", (bandwidth / 1e8).round() / 10.);
    report.note("fma_gflops", (peak / 1e9).round());
    let mut run = Run { args, report, memory, peak, times: HashMap::new() };

    let values = std::cell::LazyCell::new(|| layers::random(SIDE, SIDE));
    let values = || -> Result<&Tensor> { values.as_ref().ok().context("cannot make the weight") };
    let linear = format!("linear/{SIDE}x{SIDE}");
    let square = (SIDE * SIDE, 1.);
    run.layer(&linear, "candle-f32", square, || Layer::candle_f32(values()?))?;
    run.layer(&linear, "candle-q8_0", square, || Layer::candle_q8_0(values()?))?;
    for scheme in SCHEMES {
        run.layer(&linear, &scheme.name(), square, || Layer::linear(values()?, scheme))?;
    }

    let [experts, top_k, hidden, width] = GRANITE;
    let active = (top_k * 3 * hidden * width, top_k as f64 / experts as f64);
    for scheme in [Format::FP8_BLOCK, Format::Nvfp4].map(Scheme::Auto) {
        run.layer("moe/granite", &scheme.name(), active, || {
            Layer::moe(GRANITE, variant::PLAIN, scheme)
        })?;
        if args.regex.as_str().contains("variants") {
            run.variants(scheme)?;
        }
    }

    for case in [format!("{linear}/fp8-block/256"), "moe/granite/fp8-block/256".into()] {
        let name = format!("scaling/{case}");
        if let Some(&all) =
            run.times.get(&case).filter(|_| args.wants(&name) && limits::threads() > 1)
        {
            run.report.record(&name, scaling(&case, all, peak));
        }
    }
    Ok(())
}

impl Run<'_> {
    /// One token meets `weights` of a layer's weights, which is `share` of them.
    fn layer(
        &mut self,
        group: &str,
        name: &str,
        (weights, share): (usize, f64),
        build: impl FnOnce() -> Result<Layer>,
    ) -> Result<()> {
        let case = |name: &str, tokens| format!("{group}/{name}/{tokens}");
        let mut wanted = self.args.tokens_or(&TOKENS);
        wanted.retain(|&tokens| self.args.wants(&case(name, tokens)));
        if wanted.is_empty() {
            return Ok(());
        }
        let layer = build()?;
        for tokens in wanted {
            self.args.for_each_kernel(|suffix| {
                let name = case(name, tokens) + suffix;
                let figures = layer.seconds(tokens).and_then(|seconds| {
                    let mut figures = vec![("us", seconds * 1e6)];
                    figures.push(match tokens {
                        1 => ("of_bandwidth", share * layer.share_of_bandwidth(&self.memory)?),
                        _ => ("of_fma_peak", (2 * tokens * weights) as f64 / seconds / self.peak),
                    });
                    for (figure, peer) in [("vs_f32", "candle-f32"), ("vs_q8_0", "candle-q8_0")] {
                        figures.extend(
                            self.times
                                .get(&case(peer, tokens))
                                .map(|peer| (figure, peer / seconds)),
                        );
                    }
                    self.times.insert(name.clone(), seconds);
                    Ok(figures)
                });
                self.report.record(&name, figures);
            });
        }
        Ok(())
    }

    /// Each kind of expert beside a plain SiLU block.
    fn variants(&mut self, scheme: Scheme) -> Result<()> {
        let plain = Layer::moe(GRANITE, variant::PLAIN, scheme)?;
        for variant in variant::ALL {
            let layer = Layer::moe(GRANITE, variant, scheme)?;
            for tokens in self.args.tokens_or(&TOKENS) {
                let name =
                    format!("variants/moe/granite{}/{}/{tokens}", variant.suffix, scheme.name());
                let figures = || {
                    let seconds = layer.seconds(tokens)?;
                    Ok(vec![
                        ("us", seconds * 1e6),
                        ("over_plain", layer.time_over(&plain, tokens)?),
                    ])
                };
                if self.args.wants(&name) {
                    self.report.record(&name, figures());
                }
            }
        }
        Ok(())
    }
}

/// Runs `case` again on one thread. That takes another process, as candle sizes its pool once.
fn scaling(case: &str, seconds: f64, peak: f64) -> Result<Vec<(&'static str, f64)>> {
    let file = tempfile::NamedTempFile::new()?;
    let status = Command::new(std::env::current_exe()?)
        .args(["--cpu", &format!("^{case}$"), "--json"])
        .arg(file.path())
        .env("CANDLE_NUM_THREADS", "1")
        .stdout(Stdio::null())
        .status()?;
    ensure!(status.success(), "the run on one thread failed");
    let alone: serde_json::Value = serde_json::from_reader(file)?;
    let figure = |value: &serde_json::Value| value.as_f64().context("a figure is missing");
    Ok(vec![
        ("speedup", figure(&alone["cases"][case]["us"])? / 1e6 / seconds),
        ("fma_speedup", peak / 1e9 / figure(&alone["fma_gflops"])?),
    ])
}
