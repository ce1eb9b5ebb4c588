//! The one owner of sequences, of the model that steps them, and of that model's graphs.

use super::error::CacheError;
use super::input::{Input, NO_ID};
use super::layers::check_layer_count;
use super::model::Model;
use super::output::Output;
use super::pool::Pool;
use super::runner::{Options, Runner};
use super::state::{Capacity, State};
use super::store::Store;
use super::transaction::{Passes, Transaction, check_room};
use crate::Sampled;
use crate::format::KvShape;
use crate::format::limits::MAX_TOKENS;
use crate::ops::attention::SequenceId;
use crate::ops::{Batch, KvPages, StreamOrder, check};
use candle_core::{DType, Device, Error, Result, Tensor, bail};
use std::sync::Arc;

/// What a model remembers of any number of sequences: keys and values in pages of 64 tokens, and
/// recurrent states.
///
/// A cache from [`Self::for_model`] or [`Decoder::cache`](crate::models::Decoder::cache) holds its
/// [`Model`], and runs steps of it: [`Self::sample`], [`Self::logits`] and [`Self::hidden_states`].
/// A step takes any mix of prompts and single tokens. If it fails, every sequence is as long as
/// it was.
///
/// The memory is allocated at once. Forks share it until one of them writes.
///
/// ```
/// use candle_core::{DType, Device};
/// use candle_fp8::{KvCache, KvShape};
///
/// let mut cache = KvCache::new(KvShape::new(2, 64, 64), 4, 256, DType::BF16, &Device::Cpu)?;
/// let first = cache.add();
/// cache.extend(&[(first, 130)])?;
/// let second = cache.fork(first)?;
/// cache.truncate(second, 64)?;
/// assert_eq!(cache.free_tokens(), 64);
/// assert!(cache.extend(&[(first, 100), (second, 1)]).is_err());
/// assert_eq!((cache.tokens(first)?, cache.tokens(second)?), (130, 64));
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Debug)]
pub struct KvCache {
    // First, so that it is dropped first: it waits for the last step.
    order: StreamOrder,
    runner: Option<Runner>,
    pub(super) store: Store,
}

impl KvCache {
    /// A cache that runs `model`, whose weights are on `device`. `capacity` is a number of tokens,
    /// or a [`Capacity`]. Any number of caches may share a model.
    pub fn for_model(
        model: Arc<dyn Model>,
        capacity: impl Into<Capacity>,
        device: &Device,
    ) -> Result<Self> {
        Self::with_states(&model.states(), capacity.into(), Some(model), device)
    }

    /// A cache without a model, for a caller who runs the layers itself after [`Self::extend`]. It has
    /// room for `tokens` tokens in each of `layers` layers, rounded up to whole pages.
    pub fn new(
        shape: KvShape,
        layers: usize,
        tokens: usize,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        check_layer_count(layers)?;
        Self::with_states(&vec![State::paged(shape, dtype); layers], tokens.into(), None, device)
    }

    fn with_states(
        states: &[State],
        capacity: Capacity,
        model: Option<Arc<dyn Model>>,
        device: &Device,
    ) -> Result<Self> {
        check::supported(device)?;
        let store = Store::new(states, capacity, device)?;
        let runner = model.map(|model| Runner::new(model, &store.layers)).transpose()?;
        Ok(Self { order: StreamOrder::new(device)?, runner, store })
    }

    /// Runs a step, and draws a token for each result on the device. They are in the order of the
    /// inputs. Logits that hold NaN are an error that names their sequence.
    pub fn sample(&mut self, inputs: &[Input]) -> Result<Vec<Sampled>> {
        let output = Output::for_sampling(inputs);
        self.step(inputs, output.into(), |rows| output.read_tokens(&rows, inputs))
    }

    /// Runs a step, and gives F32 `[results, vocabulary]`, in the order of the inputs.
    pub fn logits(&mut self, inputs: &[Input]) -> Result<Tensor> {
        self.step(inputs, Output::Logits.into(), Ok)
    }

    /// Runs a step, and gives `[results, hidden]` from [`Model::forward`], in the order of the inputs.
    pub fn hidden_states(&mut self, inputs: &[Input]) -> Result<Tensor> {
        self.step(inputs, Output::HiddenStates.into(), Ok)
    }

    /// [`Self::logits`] on one rank of several. The model finds `sum` in
    /// [`Step::sum`](super::Step::sum). A graph cannot hold it, so the step runs op by op.
    pub fn logits_with_sum(
        &mut self,
        inputs: &[Input],
        sum: impl Fn(&Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        self.step(inputs, Options { sum: Some(&sum), ..Output::Logits.into() }, Ok)
    }

    pub(super) fn step<T>(
        &mut self,
        inputs: &[Input],
        options: Options,
        finish: impl FnOnce(Tensor) -> Result<T>,
    ) -> Result<T> {
        let runner = self.runner.as_mut().ok_or_else(no_model)?;
        self.order.after_the_last(|| runner.step(&mut self.store, inputs, options, finish))
    }

    /// Whether there is room for a step. Any other fault in `inputs` is an error.
    pub fn fits(&self, inputs: &[Input]) -> Result<bool> {
        let additions =
            self.runner.as_ref().ok_or_else(no_model)?.additions(&self.store, inputs)?;
        match check_room(&self.store, &additions, Passes::Any) {
            Err(error) if CacheError::of(&error).is_some() => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// Whether this cache was made for `model`.
    pub fn runs<M: Model + ?Sized>(&self, model: &Arc<M>) -> bool {
        let is_same = |own: &Runner| std::ptr::addr_eq(Arc::as_ptr(&own.model), Arc::as_ptr(model));
        self.runner.as_ref().is_some_and(is_same)
    }

    /// How many steps were one launch of a CUDA graph.
    pub fn replayed_steps(&self) -> u64 {
        self.runner.as_ref().map_or(0, |runner| runner.replays)
    }

    /// Makes later steps record their graphs again. Call it when the model has replaced a tensor or a
    /// layer: an older graph would read the memory that it had. [`Adapters`](crate::Adapters) need no call.
    pub fn forget_graphs(&mut self) -> Result<()> {
        self.order.after_the_last(|| {
            self.runner.iter_mut().for_each(Runner::forget_graphs);
            Ok(())
        })
    }

    /// Starts an empty sequence.
    pub fn add(&mut self) -> SequenceId {
        self.store.add()
    }

    /// Starts a sequence with the tokens and snapshots of `sequence`. It takes no room of its own yet.
    pub fn fork(&mut self, sequence: SequenceId) -> Result<SequenceId> {
        self.store.fork(sequence)
    }

    /// Cuts `sequence` back to its first `tokens` tokens.
    ///
    /// Recurrent layers can return to the end of an earlier step. Those of this crate's ops can also
    /// return to each result of a step of up to 8 tokens, if the cache had room for those states.
    /// A full cache takes back such states, and the pages that a window has passed, the oldest
    /// first. A cut that needs what is gone is [`CacheError::NotHeld`].
    pub fn truncate(&mut self, sequence: SequenceId, tokens: usize) -> Result<()> {
        self.store.truncate(sequence, tokens)
    }

    /// Keeps what a cut to the sequence's present length needs, however full the cache gets, until
    /// the sequence is cut shorter or freed.
    pub fn snapshot(&mut self, sequence: SequenceId) -> Result<()> {
        let record = self.store.record_mut(sequence)?;
        record.pinned.push(record.committed);
        record.pinned.dedup();
        Ok(())
    }

    /// Ends `sequence`, and frees what no other holds.
    pub fn free(&mut self, sequence: SequenceId) -> Result<()> {
        self.store.truncate(sequence, 0)?;
        self.store.sequences.remove(&sequence);
        Ok(())
    }

    /// The number of tokens in `sequence`.
    pub fn tokens(&self, sequence: SequenceId) -> Result<usize> {
        Ok(self.ids(sequence)?.len())
    }

    /// The ids of those tokens. One that was not given by its id is `u32::MAX`.
    pub fn ids(&self, sequence: SequenceId) -> Result<&[u32]> {
        Ok(&self.store.record(sequence)?.ids)
    }

    /// The tokens that the free pages have room for in every layer.
    pub fn free_tokens(&self) -> usize {
        self.store.fewest_tokens(Pool::free)
    }

    /// The tokens that all pages have room for in every layer.
    pub fn capacity(&self) -> usize {
        self.store.fewest_tokens(|pool| pool.capacity)
    }

    /// Copies the cache into a larger one, a layer at a time. It never shrinks. Older batches and
    /// clones of [`Self::layers`] are refused afterwards.
    pub fn grow(&mut self, capacity: impl Into<Capacity>) -> Result<()> {
        self.forget_graphs()?;
        self.store.sequences.values().for_each(|record| record.ledger.end_batches());
        self.order.after_the_last(|| self.store.grow(capacity.into()))
    }

    /// The pages of each layer that has any.
    pub fn layers(&self) -> &[KvPages] {
        &self.store.layers.paged
    }

    /// Lengthens each sequence by a number of tokens, and returns the batch with which every layer
    /// must now write and attend to them. After an error every sequence is as it was.
    ///
    /// The ops refuse a sequence with tokens that their layer never wrote. So if one of them fails,
    /// use the same batch again, or [`Self::truncate`] the sequences.
    pub fn extend(&mut self, additions: &[(SequenceId, usize)]) -> Result<Batch> {
        if !self.store.layers.recurrent.is_empty() {
            bail!("the KV cache has recurrent layers, which only a step of its model can extend")
        }
        self.order.after_the_last(|| {
            let mut transaction = Transaction::begin(&mut self.store, additions, Passes::One)?;
            let rows: usize = additions.iter().map(|&(_, tokens)| tokens).sum();
            for &(sequence, tokens) in additions {
                let ids = &mut transaction.store.record_mut(sequence)?.ids;
                if rows.max(ids.len() + tokens) > MAX_TOKENS {
                    bail!("the batch or {sequence:?} is too long; expected at most {MAX_TOKENS} tokens")
                }
                ids.resize(ids.len() + tokens, NO_ID);
            }
            transaction.take_pages(&mut additions.to_vec())?;
            let device = &transaction.store.layers.device;
            let batch = Batch::upload(transaction.entries(additions), rows, device)?;
            transaction.commit();
            Ok(batch)
        })
    }
}

fn no_model() -> Error {
    Error::msg("the KV cache has no model to step; expected one from `KvCache::for_model`")
}
