//! The CPU's cases.

use crate::Args;
use crate::report::Report;
use anyhow::Result;

pub fn run(_args: &'static Args, _report: &mut Report) -> Result<()> {
    anyhow::bail!("there is no GPU; pass --gpu-cases to run its cases on the CPU")
}
