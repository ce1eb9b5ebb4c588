//! The one way to make a CUDA graph, for a model's steps and for any other function.

use super::revision::{Revisions, awaiting_cpu_experts};
use crate::variant::Tuning;
use candle_core::{Device, Result, Tensor};
use std::fmt;
#[cfg(feature = "cuda")]
use {crate::cuda, cuda::Unrecorded};

/// Replays a function of tensors from a CUDA graph, which saves the host's time for each op.
///
/// The function may mix this crate's layers with candle's own ops, and may write to tensors in
/// place. It gets new inputs through tensors that the caller overwrites. It must depend on nothing
/// else that changes, replace no tensor that it uses, and keep none that it makes. On the CPU, and for a function that reads
/// a tensor on the host or draws random numbers, every run calls the function.
///
/// After a change to the [`Adapters`](crate::Adapters) of its layers, it records its graph again.
/// A [`KvCache`](crate::KvCache) does the same for the steps of its model.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use candle_fp8::ops::{Graph, RmsNorm};
///
/// let device = Device::Cpu;
/// let norm = RmsNorm::new(&Tensor::ones(4, DType::F32, &device)?, 1e-9)?;
/// let input = Tensor::zeros((1, 4), DType::F32, &device)?;
/// let mut graph = Graph::new(&device, || &input + input.apply(&norm)?);
/// for value in [2f32, 5.] {
///     input.slice_set(&Tensor::full(value, (1, 4), &device)?.contiguous()?, 0, 0)?;
///     assert_eq!(graph.run()?.to_vec2::<f32>()?, [[value + 1.; 4]]);
/// }
/// # Ok::<(), candle_core::Error>(())
/// ```
pub struct Graph<'a> {
    // Before the function, so that it is dropped before what the function holds.
    recording: Recording,
    memory: GraphMemory,
    device: Device,
    function: Box<dyn Fn() -> Result<Tensor> + 'a>,
}

impl<'a> Graph<'a> {
    /// Runs nothing yet.
    pub fn new(device: &Device, function: impl Fn() -> Result<Tensor> + 'a) -> Self {
        let (recording, memory) = Default::default();
        Self { recording, memory, device: device.clone(), function: Box::new(function) }
    }

    /// Does the function's work once, and returns its result. The first run also records the graph,
    /// by calling the function twice more with nothing running on the device.
    pub fn run(&mut self) -> Result<Tensor> {
        awaiting_cpu_experts(|| match self.recording.replay()? {
            Some(result) => Ok(result),
            // SAFETY: `self` holds the function, and so all that it uses.
            None => unsafe {
                self.recording.record(&self.device, &mut self.memory, &self.function)
            },
        })
    }

    /// Whether the next run is a replay.
    pub fn is_recorded(&self) -> bool {
        self.recording.is_ready()
    }

    /// The kernels and copies of one replay, once there is a graph.
    pub fn launches(&self) -> Option<usize> {
        #[cfg(feature = "cuda")]
        return self.recording.graphs.first().map(|graph| graph.launches);
        #[cfg(not(feature = "cuda"))]
        None
    }
}

impl fmt::Debug for Graph<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (is_recorded, refusal) = (self.is_recorded(), &self.recording.refusal);
        f.debug_struct("Graph")
            .field("is_recorded", &is_recorded)
            .field("refusal", refusal)
            .finish_non_exhaustive()
    }
}

/// Whether `device` has graphs, and `CANDLE_FP8_KERNEL` leaves them on.
pub(crate) fn has_graphs(device: &Device) -> Result<bool> {
    Ok(device.is_cuda() && Tuning::current()?.graph.unwrap_or(true))
}

/// Whether what this thread queues on `device` goes into a graph.
#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
pub(super) fn is_recording(device: &Device) -> bool {
    #[cfg(feature = "cuda")]
    if let Device::Cuda(device) = device {
        return cuda::Graph::is_recording(device);
    }
    false
}

/// Memory for graphs that never run at the same time.
#[derive(Debug, Default)]
pub(crate) struct GraphMemory(#[cfg(feature = "cuda")] cuda::GraphMemory);

/// The graph of one function, once it has been made.
#[derive(Debug, Default)]
pub(crate) struct Recording {
    /// Several if each suits only the thread that made it.
    #[cfg(feature = "cuda")]
    graphs: Vec<cuda::Graph>,
    /// Other threads may interrupt a try, or need a graph of their own.
    tries: usize,
    /// Why the function runs op by op for good.
    refusal: Option<String>,
    /// Of the adapters that its graphs read.
    revisions: Revisions,
}

impl Recording {
    const MOST_TRIES: usize = 32;

    pub(crate) fn is_ready(&self) -> bool {
        #[cfg(feature = "cuda")]
        return self.graphs.iter().any(cuda::Graph::suits_this_thread)
            && self.revisions.if_current(|| ()).is_some();
        #[cfg(not(feature = "cuda"))]
        false
    }

    /// The function's result, if it has a graph.
    pub(crate) fn replay(&mut self) -> Result<Option<Tensor>> {
        let launch = || {
            #[cfg(feature = "cuda")]
            if let Some(graph) = self.graphs.iter_mut().find(|graph| graph.suits_this_thread()) {
                self.revisions.offloads.values().for_each(super::revision::note_offload);
                let turns = self.revisions.offloads.values().map(|offload| offload.turn());
                let _turns = turns.collect::<Result<Vec<_>>>()?;
                let (storage, shape) = graph.launch()?;
                return Ok(Some(super::from_cuda(storage, shape)));
            }
            Ok(None)
        };
        self.revisions.if_current(launch).unwrap_or_else(|| {
            *self = Self::default();
            Ok(None)
        })
    }

    /// Runs `function` op by op, and makes its graph if it can have one.
    ///
    /// # Safety
    ///
    /// The recording is replayed only while the tensors and layers that `function` uses are alive.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub(crate) unsafe fn record(
        &mut self,
        device: &Device,
        memory: &mut GraphMemory,
        function: &dyn Fn() -> Result<Tensor>,
    ) -> Result<Tensor> {
        if self.tries == Self::MOST_TRIES {
            self.give_up("other threads interrupted its recordings, or each needed its own");
        }
        if self.refusal.is_none() && has_graphs(device)? {
            self.tries += 1;
            #[cfg(feature = "cuda")]
            {
                let (device, memory) = (device.as_cuda_device()?, &mut memory.0);
                // SAFETY: the caller vouches for it.
                let record = || unsafe { cuda::Graph::record(device, memory, function) };
                let (result, graph) = self.revisions.collect(record)?;
                match graph {
                    Ok(graph) => self.graphs.push(graph),
                    Err(Unrecorded::Interrupted) => {}
                    // The two captures may differ only because an adapter changed between them.
                    Err(_) if self.revisions.if_current(|| ()).is_none() => {}
                    Err(Unrecorded::Unsuited(reason)) => self.give_up(&reason),
                    Err(Unrecorded::KeptTensor) => candle_core::bail!(
                        "a function in a CUDA graph kept a tensor that it made; expected it to \
                         write to an older tensor in place, or its model to have \
                         `Model::is_replayable` false"
                    ),
                }
                return Ok(result);
            }
        }
        function()
    }

    /// From now on the function runs op by op.
    pub(crate) fn give_up(&mut self, reason: &str) {
        if self.refusal.is_none() {
            tracing::info!("a function runs without a CUDA graph, since {reason}");
        }
        *self = Self::default();
        self.refusal = Some(reason.into());
    }
}
