//! The CPU's threads on fewer cores than candle asks for. A pool is made once, so each test takes a
//! new process.

use crate::layers::model::{BLOCK, Expected, Matrix, tokens};
use crate::support::values;
use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device};
use candle_fp8::ActivationPolicy::Auto;
use candle_fp8::models::{Decoder, DecoderConfig};
use candle_fp8::{Checkpoint, QuantLinear};
use rayon::prelude::*;
use std::fs;
use std::process::Command;
use std::sync::Mutex;

const IN_CHILD: &str = "CANDLE_FP8_TEST_IN_CHILD";

#[test]
fn a_process_on_one_core_starts_no_threads() -> Result<()> {
    if std::env::var_os(IN_CHILD).is_some() {
        return run_a_layer_alone();
    }
    let status = fs::read_to_string("/proc/self/status")?;
    let cores = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
    let core = cores.and_then(|list| list.trim().split([',', '-']).next()).context("no cores")?;
    // As on a machine of four cores.
    run_in_child("a_process_on_one_core_starts_no_threads", &["taskset", "--cpu-list", core], 4)
}

/// A step that let its caller run other jobs would deadlock here, which `timeout` makes a failure.
#[test]
fn rayon_threads_share_a_cache_on_fewer_cores() -> Result<()> {
    if std::env::var_os(IN_CHILD).is_some() {
        return step_from_rayon_threads();
    }
    let threads = std::thread::available_parallelism()?.get() + 6;
    run_in_child("rayon_threads_share_a_cache_on_fewer_cores", &["timeout", "300"], threads)
}

/// Runs `test` under the command `wrapper`, with so many threads in candle's and rayon's pools.
fn run_in_child(test: &str, wrapper: &[&str], threads: usize) -> Result<()> {
    let child = Command::new(wrapper[0])
        .args(&wrapper[1..])
        .arg(std::env::current_exe()?)
        .args(["--exact", &format!("threads::{test}")])
        .env(IN_CHILD, "1")
        .envs(["CANDLE_NUM_THREADS", "RAYON_NUM_THREADS"].map(|name| (name, threads.to_string())))
        .output()?;
    let report = String::from_utf8_lossy(&child.stdout);
    ensure!(child.status.success() && report.contains("1 passed"), "{}: {report}", child.status);
    Ok(())
}

fn run_a_layer_alone() -> Result<()> {
    let threads = || -> Result<usize> { Ok(fs::read_dir("/proc/self/task")?.count()) };
    let before = threads()?;
    let (matrix, x) = (Matrix::random(BLOCK, 128, 384, 0)?, tokens(40, 384, DType::F32)?);
    let y = x.apply(&QuantLinear::new(matrix.weight(), None, Auto, &Device::Cpu)?)?;
    ensure!(threads()? == before, "{} threads were started", threads()? - before);
    Expected::new(1, |rounds| matrix.apply(&values(&x)?, rounds))?.judge(&y, Auto)
}

fn step_from_rayon_threads() -> Result<()> {
    let dir = "tests/data/mixtral-fp8-static";
    // SAFETY: no test writes to this folder.
    let checkpoint = unsafe { Checkpoint::open(dir)? };
    let vb = checkpoint.var_builder(DType::F32, &Device::Cpu);
    let model = Decoder::load(&DecoderConfig::from_dir(dir)?, &checkpoint.quant_config(), vb)?;
    let (cache, prompt) = (Mutex::new(model.cache(64 * 64)?), Vec::from_iter(0..40));
    let step = |_| {
        let mut cache = cache.lock().expect("another thread failed");
        let sequence = cache.add();
        values(&model.step(&mut cache, &[(sequence, &prompt)])?)
    };
    let logits = (0..64).into_par_iter().map(step).collect::<Result<Vec<_>>>()?;
    ensure!(logits.iter().all(|row| *row == logits[0]), "one prompt gave different logits");
    Ok(())
}
