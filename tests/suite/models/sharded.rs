//! The ranks of a model run as threads, and trade their partial sums through channels.

use super::{Folder, for_each_folder};
use crate::support::ensure_refused;
use anyhow::{Result, ensure};
use candle_core::{Device, Error, Tensor};
use candle_fp8::models::Decoder;
use candle_fp8::{MoeSplit, Shard};
use std::sync::mpsc::{Receiver, Sender, channel};

on_every_device!(ranks_give_the_unsharded_logits);

/// One channel to every rank, and one from each. A rank that fails hangs up, so none waits for ever.
#[derive(Default)]
struct Links {
    to: Vec<Sender<Tensor>>,
    from: Vec<Receiver<Tensor>>,
}

impl Links {
    fn between(world: usize) -> Vec<Self> {
        let mut links: Vec<Self> = (0..world).map(|_| Self::default()).collect();
        for pair in 0..world * world {
            let (sender, receiver) = channel();
            links[pair / world].to.push(sender);
            links[pair % world].from.push(receiver);
        }
        links
    }

    fn sum(&self, part: &Tensor) -> candle_core::Result<Tensor> {
        let mine = part.to_device(&Device::Cpu)?;
        self.to.iter().try_for_each(|rank| rank.send(mine.clone())).map_err(Error::msg)?;
        let parts = self.from.iter().map(Receiver::recv).collect::<Result<Vec<_>, _>>();
        Tensor::stack(&parts.map_err(Error::msg)?, 0)?.sum(0)?.to_device(part.device())
    }
}

/// The prompt's last token is decoded on its own, so that the ranks' caches are read too.
fn run_rank(model: &Decoder, tokens: &[u32], links: Links) -> Result<Tensor> {
    let mut sequence = model.sequence_with_sum(|part| links.sum(part));
    let (prompt, last) = tokens.split_at(tokens.len() - 1);
    let logits = Tensor::cat(&[sequence.forward(prompt)?, sequence.forward(last)?], 0)?;
    Ok(logits.to_device(&Device::Cpu)?)
}

fn ranks_give_the_unsharded_logits(device: &Device) -> Result<()> {
    let splits: [fn(Shard) -> MoeSplit; 2] = [MoeSplit::Width, MoeSplit::Experts];
    for_each_folder(|folder| {
        let whole = folder.load_exact(&folder.config()?, device)?;
        let expected = folder.one_pass(&whole)?;
        for (world, split) in [2, 4].into_iter().flat_map(|world| splits.map(|s| (world, s))) {
            let config =
                |rank| anyhow::Ok(folder.config()?.with_split(split(Shard::new(rank, world)?)));
            let models = (0..world).map(|rank| folder.load_exact(&config(rank)?, device));
            let models = models.collect::<Result<Vec<_>>>()?;
            // A GPU pads each matrix to whole tiles, and none of this model's is larger than one.
            let is_padding = device.is_cuda() && folder.name == "minimax_m2-bf16";
            let is_smaller =
                |model: &Decoder| is_padding || model.weight_bytes() < whole.weight_bytes();
            ensure!(models.iter().all(is_smaller), "a rank of {world} holds the whole model");
            device.synchronize()?;

            let outputs = std::thread::scope(|scope| {
                let ranks = models.iter().zip(Links::between(world));
                let spawn =
                    |(model, links)| scope.spawn(move || run_rank(model, &folder.tokens, links));
                let threads: Vec<_> = ranks.map(spawn).collect();
                threads.into_iter().map(|rank| rank.join().expect("no panic")).collect::<Vec<_>>()
            });
            for (rank, logits) in outputs.into_iter().enumerate() {
                let what = format!("{:?}", split(Shard::new(rank, world)?));
                folder.compare(&what, &logits?, &expected, 1e-4)?;
            }
        }
        Ok(())
    })
}

#[test]
fn one_rank_of_several_does_not_run_alone() -> Result<()> {
    let folder = Folder::shipped("mixtral-fp8-static")?;
    let config = folder.config()?.with_split(MoeSplit::Width(Shard::new(1, 2)?));
    ensure_refused(folder.load_exact(&config, &Device::Cpu)?.sequence(), &["sequence_with_sum"])
}

#[test]
fn an_impossible_rank_count_names_those_that_work() -> Result<()> {
    let folder = Folder::shipped("mixtral-fp8-static")?;
    let config = folder.config()?.with_split(MoeSplit::Width(Shard::new(0, 3)?));
    ensure_refused(folder.load_exact(&config, &Device::Cpu).map_err(Error::msg), &["[1, 2, 4]"])
}

#[test]
fn a_failed_pass_leaves_the_sequence_as_it_was() -> Result<()> {
    let folder = Folder::shipped("mixtral-fp8-static")?;
    let model = folder.load_exact(&folder.config()?, &Device::Cpu)?;
    let sums = std::cell::Cell::new(0);
    // By its second sum the pass has written to the cache.
    let mut sequence = model.sequence_with_sum(|part| match sums.replace(sums.get() + 1) {
        1 => Err(Error::msg("the link is down")),
        _ => Ok(part.clone()),
    });
    ensure_refused(sequence.forward(&[1, 2]), &["the link is down"])?;
    ensure!(sequence.position() == 0, "the sequence has {} tokens", sequence.position());
    folder.compare("after a failure", &sequence.forward(&folder.tokens)?, &folder.logits, 1e-4)
}

#[cfg(feature = "nccl")]
#[test]
fn cuda_nccl_sums_for_one_rank() -> Result<()> {
    use candle_core::cuda::cudarc::nccl::{Comm, Id};
    let (folder, device) = (Folder::shipped("deepseek_v3-fp8-block")?, crate::support::gpu()?);
    let stream = device.as_cuda_device()?.cuda_stream();
    let comm = Id::new().and_then(|id| Comm::from_rank(stream, 0, 1, id));
    let comm = comm.map_err(|error| anyhow::anyhow!("{error:?}"))?;
    let model = folder.load_exact(&folder.config()?, &device)?;
    let mut sequence = model.sequence_with_sum(|part| candle_fp8::all_reduce(part, &comm));
    folder.compare("NCCL", &sequence.forward(&folder.tokens)?, &folder.logits, 1e-4)
}
