//! What a model implements, and what it is given in each step.

use super::layers::{Layers, Place};
use super::state::State;
use crate::ops::{self, Batch, KvPages, Recurrent, Spans, Written};
use candle_core::{Result, Tensor, bail};
use std::cell::Cell;
use std::fmt;

/// Adds up the partial results of all ranks.
pub(super) type Sum<'a> = &'a dyn Fn(&Tensor) -> Result<Tensor>;

/// A causal model that a [`KvCache`](super::KvCache) can run, in batches and from CUDA graphs.
///
/// The methods are ordinary candle code, of this crate's layers and candle's own ops. Activations
/// have one row for each token of the step, whichever sequence it belongs to. A GPU may add rows
/// that repeat others.
///
/// A step is one pass through the model, or several if it is long. For a replayed pass `forward` is
/// not called, and to record one it is called three times, of which the device runs only the first.
/// So the methods' work must depend on nothing that changes but the contents of tensors. Writing to
/// a tensor in place is fine, and happens once in every pass. A model that does more says so in
/// [`Self::is_replayable`]. One that replaces a tensor between steps needs
/// [`KvCache::forget_graphs`](super::KvCache::forget_graphs), or its graphs read freed memory.
///
/// ```
/// use candle_core::{DType, Device, Result, Tensor};
/// use candle_fp8::ops::{Attention, Qkv, Rope, rope_and_cache};
/// use candle_fp8::{Input, KvCache, KvShape, Model, State, Step};
/// use std::sync::Arc;
///
/// struct OneHead {
///     table: Tensor,
///     rope: Rope,
/// }
///
/// impl Model for OneHead {
///     fn states(&self) -> Vec<State> {
///         vec![State::paged(KvShape::new(1, 8, 8), DType::F32)]
///     }
///
///     fn vocab_size(&self) -> usize {
///         100
///     }
///
///     fn embed(&self, ids: &Tensor) -> Result<Tensor> {
///         self.table.index_select(ids, 0)
///     }
///
///     fn forward(&self, step: &Step, x: &Tensor) -> Result<Tensor> {
///         let (head, pages) = (x.unsqueeze(1)?, step.pages(0)?);
///         let q = rope_and_cache(Qkv::new(&head, &head, &head), &self.rope, pages, step.batch())?;
///         x + Attention::new(0.35).forward(&q, pages, step.batch())?.squeeze(1)?
///     }
///
///     fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
///         hidden.matmul(&self.table.t()?)
///     }
/// }
///
/// let device = Device::Cpu;
/// let table = Tensor::randn(0f32, 1., (100, 8), &device)?;
/// let model = OneHead { table, rope: Rope::new(&[1., 0.1], &device)? };
/// let mut cache = KvCache::for_model(Arc::new(model), 1024, &device)?;
/// let (first, second) = (cache.add(), cache.add());
/// let next = cache.sample(&[Input::new(first, &[1, 2, 3])])?[0].token;
/// let logits = cache.logits(&[Input::new(first, &[next]), Input::new(second, &[4, 5])])?;
/// assert_eq!(logits.dims(), [2, 100]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub trait Model: Send + Sync {
    /// What each layer remembers of a sequence.
    fn states(&self) -> Vec<State>;

    /// Token ids are below this. A step refuses others.
    fn vocab_size(&self) -> usize;

    /// From U32 `ids [rows]` to `[rows, hidden]`.
    fn embed(&self, ids: &Tensor) -> Result<Tensor>;

    /// From embeddings to the last hidden states, both `[rows, hidden]`. Each layer with a state
    /// must write it.
    fn forward(&self, step: &Step, x: &Tensor) -> Result<Tensor>;

    /// From some rows of those hidden states to `[rows, vocabulary]`.
    fn logits(&self, hidden: &Tensor) -> Result<Tensor>;

    /// The most tokens that a sequence may hold.
    fn context(&self) -> usize {
        usize::MAX
    }

    /// False if the methods must be called exactly once in each pass, for instance because they
    /// change the model or talk to another process. Steps then have no CUDA graphs.
    fn is_replayable(&self) -> bool {
        true
    }
}

/// What [`Model::forward`] knows of the step that it runs.
pub struct Step<'a> {
    pub(super) layers: &'a Layers,
    pub(super) batch: &'a Batch,
    pub(super) ids: &'a Tensor,
    pub(super) positions: &'a Tensor,
    /// `None` if the results are of all rows.
    pub(super) result_rows: Option<&'a Tensor>,
    pub(super) has_selected: Cell<bool>,
    /// `None` if there are no recurrent layers.
    pub(super) spans: Option<&'a Spans>,
    /// For each recurrent layer.
    pub(super) written: Vec<Cell<Written>>,
    pub(super) sum: Option<Sum<'a>>,
}

impl Step<'_> {
    /// For the attention ops of every layer.
    pub fn batch(&self) -> &Batch {
        self.batch
    }

    /// The pages of a layer, by its index in [`Model::states`].
    pub fn pages(&self, layer: usize) -> Result<&KvPages> {
        match self.layers.places.get(layer) {
            Some(&Place::Paged(index)) => Ok(&self.layers.paged[index]),
            _ => bail!("layer {layer} has no pages; expected `State::paged` at that index"),
        }
    }

    /// The recurrent state of a layer, by its index in [`Model::states`].
    pub fn recurrent(&self, layer: usize) -> Result<Recurrent<'_>> {
        match self.layers.places.get(layer).zip(self.spans) {
            Some((&Place::Recurrent(index), spans)) => {
                let (pools, written) = (&self.layers.recurrent[index], &self.written[index]);
                Ok(Recurrent { layer, pools, spans, written })
            }
            _ => bail!("layer {layer} is not recurrent; expected `State::recurrent` at that index"),
        }
    }

    /// Each row's token id, U32 `[rows]`. It is 0 for a row that was given as an embedding.
    pub fn ids(&self) -> &Tensor {
        self.ids
    }

    /// Each row's position in its sequence, U32 `[rows]`.
    pub fn positions(&self) -> &Tensor {
        self.positions
    }

    /// Keeps the rows of `x [rows, width]` whose results are wanted. After its last layer with a
    /// state, a model may do that to save work on a prompt, and must then return only those rows.
    pub fn select(&self, x: &Tensor) -> Result<Tensor> {
        let rows = self.batch.tokens();
        if x.rank() != 2 || x.dims()[0] != rows {
            bail!("the step's activations have shape {:?}; expected [{rows}, width]", x.dims())
        }
        ops::check::float("the step's activations", x.dtype())?;
        ops::check::on_device("the step's activations", x, &self.layers.device)?;
        self.has_selected.set(true);
        self.result_rows.map_or(Ok(x.clone()), |rows| ops::gather_rows(&x.contiguous()?, rows, 1.))
    }

    /// In [`KvCache::logits_with_sum`](super::KvCache::logits_with_sum), the function that adds up
    /// the partial results of all ranks.
    pub fn sum(&self) -> Option<impl Fn(&Tensor) -> Result<Tensor>> {
        self.sum
    }

    /// The slot for a new state holds another sequence's until it is written.
    pub(super) fn check_states_written(&self) -> Result<()> {
        for (layer, place) in self.layers.places.iter().enumerate() {
            if matches!(*place, Place::Recurrent(index) if self.written[index].get() == Written::Nothing)
            {
                bail!(
                    "layer {layer} did not write its state; expected an op that takes it, or `Recurrent::write`"
                )
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Step<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Step").field("rows", &self.batch.tokens()).finish_non_exhaustive()
    }
}
