//! Runs a model on several GPUs: one process and one rank for each, with sums by NCCL.
//!
//! Threads would share the driver's locks. One that allocates or loads a kernel could then wait for
//! another's collective, which in turn waits for it.

mod common;

use anyhow::{Context, Result, anyhow, ensure};
use candle_core::cuda::cudarc::driver::CudaContext;
use candle_core::cuda::cudarc::nccl::{Comm, Id};
use candle_core::{Device, Tensor};
use candle_fp8::{MoeSplit, Shard};
use clap::Parser;
use std::ffi::c_char;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::Duration;

/// Decodes greedily with one rank for each GPU. The default model is a small FP8 DeepSeek-V3 with
/// random weights
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    model: common::ModelArgs,
    /// The number of ranks [default: one for each GPU]
    #[arg(long)]
    world: Option<usize>,
    /// Deals whole experts to the ranks, and does not split each by its width
    #[arg(long)]
    expert_parallel: bool,
    /// The prompt
    #[arg(long, value_delimiter = ',', default_value = "1,17,42,99")]
    token_ids: Vec<u32>,
    /// The tokens to generate
    #[arg(long, short = 'n', default_value_t = 16)]
    max_tokens: usize,
    /// Writes a safetensors file whose `logits` is the prompt's, as F32 [tokens, vocabulary]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

/// Set for the processes that the first one starts: a [`Job`] as JSON.
const JOB: &str = "CANDLE_FP8_NCCL_JOB";

#[derive(serde::Deserialize, serde::Serialize)]
struct Job {
    dir: PathBuf,
    rank: usize,
    world: usize,
    nccl_id: Vec<c_char>,
}

/// Stops the ranks that still run when it is dropped: they would wait for a failed one for ever.
struct Ranks(Vec<Child>);

impl Ranks {
    fn wait(&mut self) -> Result<()> {
        loop {
            let statuses = self.0.iter_mut().map(Child::try_wait).collect::<Result<Vec<_>, _>>()?;
            for (rank, status) in statuses.iter().enumerate() {
                ensure!(status.is_none_or(|status| status.success()), "rank {rank} failed");
            }
            if statuses.iter().all(Option::is_some) {
                return Ok(());
            }
            std::thread::sleep(Duration::from_millis(50));
        }
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        for child in &mut self.0 {
            child.kill().and_then(|()| child.wait()).ok();
        }
    }
}

fn run_rank(args: &Args, job: &Job) -> Result<()> {
    let (dir, shard) = (&job.dir, Shard::new(job.rank, job.world)?);
    let id = Id::uninit(job.nccl_id[..].try_into()?);
    let device = Device::new_cuda_with_stream(shard.rank())?;
    let split =
        if args.expert_parallel { MoeSplit::Experts(shard) } else { MoeSplit::Width(shard) };
    let model = args.model.load(dir, &args.model.config(dir)?.with_split(split), None, &device)?;
    common::note!("Rank {} holds {:.1} MiB", shard.rank(), common::mebibytes(model.weight_bytes()));

    let stream = device.as_cuda_device()?.cuda_stream();
    let comm = Comm::from_rank(stream, shard.rank(), shard.world(), id);
    let comm = comm.map_err(|error| anyhow!("NCCL: {error:?}"))?;
    let mut sequence = model.sequence_with_sum(|part| candle_fp8::all_reduce(part, &comm));

    // Every rank gets the same sums, and so picks the same tokens.
    let prompt_logits = sequence.forward(&args.token_ids)?;
    let mut logits: Tensor = prompt_logits.get(args.token_ids.len() - 1)?;
    let mut generated = Vec::new();
    for _ in 0..args.max_tokens {
        let token = logits.argmax(0)?.to_scalar::<u32>()?;
        generated.push(token);
        logits = sequence.forward_last(&[token])?;
    }
    device.synchronize()?;
    if shard.rank() == 0 {
        writeln!(std::io::stdout(), "{:?} is followed by {generated:?}", args.token_ids)?;
        args.out.iter().try_for_each(|out| prompt_logits.save_safetensors("logits", out))?;
    }
    Ok(())
}

fn main() -> Result<()> {
    let args = Args::parse();
    common::show_log();
    if let Ok(job) = std::env::var(JOB) {
        return run_rank(&args, &serde_json::from_str(&job)?);
    }
    ensure!(!args.model.cpu, "NCCL needs GPUs; leave out --cpu");
    let dir = args.model.folder(&common::shipped("deepseek_v3-fp8-block"))?;
    let gpus = CudaContext::device_count().context("cannot count the GPUs")? as usize;
    let world = args.world.unwrap_or(gpus);
    ensure!((1..=gpus).contains(&world), "{world} ranks need as many GPUs; there are {gpus}");
    let id = Id::new().map_err(|error| anyhow!("NCCL: {error:?}"))?;

    let mut ranks = Ranks(Vec::new());
    for rank in 0..world {
        let job = Job { dir: dir.clone(), rank, world, nccl_id: id.internal().to_vec() };
        let mut command = Command::new(std::env::current_exe()?);
        command.args(std::env::args_os().skip(1)).env(JOB, serde_json::to_string(&job)?);
        ranks.0.push(command.spawn()?);
    }
    ranks.wait()
}
