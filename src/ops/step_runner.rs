//! Runs a decoder's steps on one KV cache: from a CUDA graph where it can, and else op by op.

use super::Batch;
use crate::format::BatchEntry;
use candle_core::{Device, Result, Tensor};
#[cfg(feature = "cuda")]
use {crate::cuda, std::collections::HashMap};

/// What a step computes from its token ids, U32 `[tokens]`, and its batch. The results have a row
/// for each token.
pub(crate) trait Step<const N: usize>: Fn(&Tensor, &Batch) -> Result<[Tensor; N]> {}

impl<const N: usize, F: Fn(&Tensor, &Batch) -> Result<[Tensor; N]>> Step<N> for F {}

#[derive(Debug)]
pub(crate) struct StepRunner {
    device: Device,
    #[cfg(feature = "cuda")]
    on_gpu: Option<OnGpu>,
}

#[cfg(feature = "cuda")]
#[derive(Debug)]
struct OnGpu {
    /// First, so that it is dropped first.
    order: cuda::StepOrder,
    /// By model and number of tokens. `None` marks a step that a graph cannot hold.
    graphs: HashMap<(u64, usize), Option<(Tensor, cuda::Graph)>>,
}

impl StepRunner {
    pub(crate) fn new(device: &Device) -> Result<Self> {
        #[cfg(feature = "cuda")]
        let on_gpu = match device {
            Device::Cuda(device) => {
                Some(OnGpu { order: cuda::StepOrder::new(device)?, graphs: HashMap::new() })
            }
            _ => None,
        };
        Ok(Self {
            device: device.clone(),
            #[cfg(feature = "cuda")]
            on_gpu,
        })
    }

    /// What this thread queues next follows all work on the cache up to the last [`Self::leave`].
    pub(crate) fn enter(&self) -> Result<()> {
        #[cfg(feature = "cuda")]
        self.on_gpu.iter().try_for_each(|gpu| gpu.order.wait())?;
        Ok(())
    }

    pub(crate) fn leave(&self) -> Result<()> {
        #[cfg(feature = "cuda")]
        self.on_gpu.iter().try_for_each(|gpu| gpu.order.record())?;
        Ok(())
    }

    /// For when the memory that they refer to moves.
    pub(crate) fn forget_graphs(&mut self) {
        #[cfg(feature = "cuda")]
        self.on_gpu.iter_mut().for_each(|gpu| gpu.graphs.clear());
    }

    /// Runs `step` on one new token of each sequence, none of which can have over `most_pages`.
    ///
    /// On a GPU the results may lie in a graph's memory, which its next launch overwrites. `model`
    /// names the weights that `step` uses and all that it does, for as long as the process runs.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub(crate) fn decode<const N: usize>(
        &mut self,
        (model, most_pages): (u64, usize),
        ids: &[u32],
        entries: Vec<BatchEntry>,
        step: impl Step<N>,
    ) -> Result<[Tensor; N]> {
        #[cfg(feature = "cuda")]
        if let (Some(gpu), Some(tokens)) = (&mut self.on_gpu, graph_tokens(ids.len())?) {
            let results =
                gpu.decode((model, tokens), most_pages, ids, entries, &self.device, step)?;
            let results = results.iter().map(|padded| padded.narrow(0, 0, ids.len()));
            let results = results.collect::<Result<Vec<_>>>()?;
            return Ok(std::array::from_fn(|index| results[index].clone()));
        }
        step(&Tensor::new(ids, &self.device)?, &Batch::new(entries, &self.device)?)
    }
}

/// The size of the graph that takes this many tokens. Larger steps outlast their launches.
#[cfg(feature = "cuda")]
fn graph_tokens(tokens: usize) -> Result<Option<usize>> {
    Ok(match tokens {
        _ if !cuda::Graph::is_wanted()? => None,
        ..=8 => Some(tokens.next_power_of_two()),
        9..=64 => Some(tokens.next_multiple_of(8)),
        65..=256 => Some(tokens.next_multiple_of(32)),
        _ => None,
    })
}

#[cfg(feature = "cuda")]
impl OnGpu {
    fn decode<const N: usize>(
        &mut self,
        key @ (_, tokens): (u64, usize),
        most_pages: usize,
        ids: &[u32],
        entries: Vec<BatchEntry>,
        device: &Device,
        step: impl Step<N>,
    ) -> Result<Vec<Tensor>> {
        // Padding repeats the last token, so that it touches no further experts.
        let padding = std::iter::repeat_n(ids[ids.len() - 1], tokens - ids.len());
        let mut words: Vec<u32> = ids.iter().copied().chain(padding).collect();
        let tables = cuda::BatchTables::write(&entries, tokens, &mut words);
        if let Some(Some((input, graph))) = self.graphs.get_mut(&key) {
            cuda::upload(&words, input)?;
            return graph.launch();
        }

        let is_new = !self.graphs.contains_key(&key);
        let room = if is_new { words.len() + tokens * most_pages } else { words.len() };
        let input = Tensor::zeros(room, candle_core::DType::U32, device)?;
        cuda::upload(&words, &input)?;
        let batch = Batch::in_graph(entries, tables.in_tensor(&input)?, device);
        let ids = input.narrow(0, 0, tokens)?;
        let run = || step(&ids, &batch).map(Vec::from);
        if !is_new {
            return run();
        }
        // SAFETY: the graph is launched only for a caller with this model's name, who holds its weights.
        let (results, graph) = unsafe { cuda::Graph::record(device.as_cuda_device()?, run) }?;
        if graph.is_none() {
            tracing::info!(
                "a layer of this model uses candle's own ops, so its steps run without a CUDA graph"
            );
        }
        self.graphs.insert(key, graph.map(|graph| (input, graph)));
        Ok(results)
    }
}
