//! Runs a model on several GPUs: one thread and one rank for each, with sums by NCCL.

mod common;

use anyhow::{Context, Result, anyhow, ensure};
use candle_core::cuda::cudarc::driver::CudaContext;
use candle_core::cuda::cudarc::nccl::{Comm, Id};
use candle_core::{Device, Tensor};
use candle_fp8::{MoeSplit, Shard};
use clap::Parser;
use std::path::{Path, PathBuf};
use std::sync::Barrier;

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

fn run_rank(args: &Args, dir: &Path, shard: Shard, id: Id, loaded: &Barrier) -> Result<()> {
    let device = Device::new_cuda_with_stream(shard.rank())?;
    let split =
        if args.expert_parallel { MoeSplit::Experts(shard) } else { MoeSplit::Width(shard) };
    let model = args.model.load(dir, &args.model.config(dir)?.with_split(split), None, &device)?;
    eprintln!("Rank {} holds {:.1} MiB", shard.rank(), common::mebibytes(model.weight_bytes()));
    loaded.wait();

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
        println!("{:?} is followed by {generated:?}", args.token_ids);
        args.out.iter().try_for_each(|out| prompt_logits.save_safetensors("logits", out))?;
    }
    Ok(())
}

fn main() -> Result<()> {
    let args = Args::parse();
    common::show_log();
    ensure!(!args.model.cpu, "NCCL needs GPUs; leave out --cpu");
    let dir = args.model.folder(&common::shipped("deepseek_v3-fp8-block"))?;
    let gpus = CudaContext::device_count().context("cannot count the GPUs")? as usize;
    let world = args.world.unwrap_or(gpus);
    ensure!((1..=gpus).contains(&world), "{world} ranks need as many GPUs; there are {gpus}");
    let id = Id::new().map_err(|error| anyhow!("NCCL: {error:?}"))?;

    let (args, dir, loaded) = (&args, &dir, &Barrier::new(world));
    std::thread::scope(|scope| {
        for rank in 0..world {
            let shard = Shard::new(rank, world)?;
            scope.spawn(move || {
                // The other ranks would wait for this one for ever.
                if let Err(error) = run_rank(args, dir, shard, id, loaded) {
                    eprintln!("Error on rank {rank}: {error:#}");
                    std::process::exit(1);
                }
            });
        }
        Ok(())
    })
}
