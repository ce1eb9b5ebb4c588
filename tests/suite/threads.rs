//! The CPU's threads under an affinity mask. The pool is made once, so this takes a new process.

use crate::layers::model::{BLOCK, Expected, Matrix, tokens};
use crate::support::values;
use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device};
use candle_fp8::ActivationPolicy::Auto;
use candle_fp8::QuantLinear;
use std::fs;
use std::process::Command;

const IN_CHILD: &str = "CANDLE_FP8_TEST_ON_ONE_CORE";

#[test]
fn a_process_on_one_core_starts_no_threads() -> Result<()> {
    if std::env::var_os(IN_CHILD).is_some() {
        return run_a_layer_alone();
    }
    let status = fs::read_to_string("/proc/self/status")?;
    let cores = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
    let core = cores.and_then(|list| list.trim().split([',', '-']).next()).context("no cores")?;
    let child = Command::new("taskset")
        .args(["--cpu-list", core])
        .arg(std::env::current_exe()?)
        .args(["--exact", "threads::a_process_on_one_core_starts_no_threads"])
        // As on a machine of four cores.
        .envs([(IN_CHILD, "1"), ("CANDLE_NUM_THREADS", "4")])
        .output()?;
    let report = String::from_utf8_lossy(&child.stdout);
    ensure!(child.status.success() && report.contains("1 passed"), "{report}");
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
