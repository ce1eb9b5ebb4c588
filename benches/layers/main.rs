//! Times whole layers: `cargo bench --bench layers -- [--json FILE] [REGEX]`.
//!
//! With a GPU it runs the cases of `benches/peers/README.md`, and otherwise the CPU's.

mod cpu;
mod gpu;
mod recurrent;
mod report;
mod variant;

use anyhow::Result;
use candle_core::Device;
use clap::Parser;
use fancy_regex::Regex;
use report::Report;
use std::path::PathBuf;

#[derive(Parser)]
#[command(about = "Times whole layers, after checking the output of each")]
struct Args {
    /// Runs the cases whose names match. The `auto`, `flux`, `lora`, `masked`, `random`, `sweep` and `variants` groups run only when it names them
    #[arg(default_value = "", value_parser = Regex::new, hide_default_value = true)]
    regex: Regex,
    /// Writes the results to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Forces a kernel variant. Given several times, it times each case once for each
    #[arg(long, value_name = "NAME")]
    kernel: Vec<String>,
    /// Replaces the token counts
    #[arg(long, value_delimiter = ',', value_parser = clap::value_parser!(u32).range(1..))]
    tokens: Vec<u32>,
    /// Draws the shapes of the `random` group
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Runs on the CPU even if there is a GPU
    #[arg(long)]
    cpu: bool,
    /// Runs the GPU's cases on whichever device is in use
    #[arg(long)]
    gpu_cases: bool,
    /// Passed by cargo
    #[arg(long, hide = true)]
    bench: bool,
}

impl Args {
    fn wants(&self, case: &str) -> bool {
        self.regex.is_match(case).unwrap_or(false)
    }

    fn tokens_or(&self, usual: &[usize]) -> Vec<usize> {
        let given: Vec<usize> = self.tokens.iter().map(|&tokens| tokens as usize).collect();
        if given.is_empty() { usual.to_vec() } else { given }
    }

    /// Runs `body` under each kernel variant that was asked for. It gets the suffix that tells the
    /// names of their results apart.
    fn for_each_kernel(&self, mut body: impl FnMut(&str)) {
        let usual = [String::new()];
        for name in if self.kernel.is_empty() { &usual[..] } else { &self.kernel } {
            let suffix = if self.kernel.len() > 1 { format!("@{name}") } else { String::new() };
            // Here a GEMM follows a GEMM, as in no model. `--kernel latency=1` gives the default.
            candle_fp8::ops::with_kernel(format!("latency=0,{name}").leak(), || body(&suffix));
        }
    }
}

fn main() -> Result<()> {
    let args = &Args::parse();
    let device = if args.cpu { Device::Cpu } else { gpu::timer::device()? };
    let mut report = Report::new(args.json.clone());
    if args.regex.as_str().starts_with("recurrent") {
        recurrent::run(args, &device, &mut report)?;
    } else if device.is_cuda() || args.gpu_cases {
        gpu::run(args, &device, &mut report)?;
    } else {
        cpu::run(args, &mut report)?;
    }
    report.finish()
}
