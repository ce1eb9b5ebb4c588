//! The sequences of one step.

#[cfg(feature = "cuda")]
use crate::cuda;
use crate::format::limits::MAX_TOKENS;
use crate::format::{BatchEntry, PAGE_TOKENS};
use crate::ops::check;
use candle_core::{Device, Result, Tensor, bail};
use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

/// Says, for each token of a step, its position and the pages of its sequence. One batch serves
/// every layer. The step's activations have a row for each new token, in the order of the entries.
///
/// [`KvCache::extend`](crate::KvCache::extend) makes one, for callers who keep no pages themselves.
#[derive(Clone, Debug)]
pub struct Batch(Arc<Contents>);

#[derive(Debug)]
struct Contents {
    entries: Vec<BatchEntry>,
    /// A batch in a CUDA graph is padded, and has more than its entries.
    tokens: usize,
    last_page: u32,
    device: Device,
    #[cfg(feature = "cuda")]
    on_gpu: Option<cuda::Batch>,
    expansion: OnceLock<Expansion>,
    halves: OnceLock<[Batch; 2]>,
}

impl Batch {
    /// Entries may share pages, except those that their new tokens go to.
    pub fn new(mut entries: Vec<BatchEntry>, device: &Device) -> Result<Self> {
        check::supported(device)?;
        let tokens = entries.iter().fold(0, |sum, entry| entry.tokens.saturating_add(sum));
        if !(1..=MAX_TOKENS).contains(&tokens) {
            bail!("the batch has {tokens} new tokens; expected 1 to {MAX_TOKENS}")
        }
        let mut written = HashSet::new();
        for (index, entry) in entries.iter_mut().enumerate() {
            let (end, found) = (entry.end(), entry.pages.len());
            let needed = end.div_ceil(PAGE_TOKENS);
            if entry.tokens == 0 || end > MAX_TOKENS {
                bail!(
                    "entry {index} of the batch adds {} tokens to {}; expected one or more, and at \
                     most {MAX_TOKENS} in all",
                    entry.tokens,
                    entry.past
                )
            }
            if found < needed {
                bail!(
                    "entry {index} of the batch has {found} pages; expected {needed} for {end} tokens"
                )
            }
            entry.pages.truncate(needed);
            let new_pages = &entry.pages[entry.past / PAGE_TOKENS..];
            if let Some(page) = new_pages.iter().find(|&&page| !written.insert(page)) {
                bail!(
                    "the batch writes to page {page} twice; expected each sequence to have its own"
                )
            }
        }
        let contents = Contents::new(entries, tokens, device);
        #[cfg(feature = "cuda")]
        if device.is_cuda() {
            let on_gpu = Some(cuda::Batch::upload(&contents.entries, device)?);
            return Ok(Self(Arc::new(Contents { on_gpu, ..contents })));
        }
        Ok(Self(Arc::new(contents)))
    }

    /// A batch whose tables lie in a graph's input.
    #[cfg(feature = "cuda")]
    pub(in crate::ops) fn in_graph(
        entries: Vec<BatchEntry>,
        on_gpu: cuda::Batch,
        device: &Device,
    ) -> Self {
        let contents = Contents::new(entries, on_gpu.tokens(), device);
        Self(Arc::new(Contents { on_gpu: Some(on_gpu), ..contents }))
    }

    /// The number of new tokens, which is the number of rows of the step's activations.
    pub fn tokens(&self) -> usize {
        self.0.tokens
    }

    pub(crate) fn entries(&self) -> &[BatchEntry] {
        &self.0.entries
    }

    pub(crate) fn device(&self) -> &Device {
        &self.0.device
    }

    pub(super) fn last_page(&self) -> u32 {
        self.0.last_page
    }

    pub(super) fn expansion(&self) -> Result<&Expansion> {
        made_once(&self.0.expansion, || Expansion::new(self))
    }

    /// The decoding sequences at the front and then the others, where there are any, each with
    /// whether it is the former.
    pub(crate) fn decoding_and_prompts(&self) -> Result<Vec<(&Self, bool)>> {
        let entries = self.entries();
        let (decoding, prompts) =
            entries.split_at(entries.iter().take_while(|entry| entry.is_decoding()).count());
        if decoding.is_empty() || prompts.is_empty() {
            return Ok(vec![(self, prompts.is_empty())]);
        }
        let half = |entries: &[BatchEntry]| Self::new(entries.into(), self.device());
        let halves = made_once(&self.0.halves, || Ok([half(decoding)?, half(prompts)?]))?;
        Ok(halves.iter().zip([true, false]).collect())
    }

    #[cfg(feature = "cuda")]
    pub(super) fn on_gpu(&self) -> Result<&cuda::Batch> {
        let Some(batch) = &self.0.on_gpu else { bail!("the batch is on the CPU; expected a GPU") };
        Ok(batch)
    }
}

impl Contents {
    fn new(entries: Vec<BatchEntry>, tokens: usize, device: &Device) -> Self {
        Self {
            last_page: entries.iter().flat_map(|entry| &entry.pages).copied().max().unwrap_or(0),
            entries,
            tokens,
            device: device.clone(),
            #[cfg(feature = "cuda")]
            on_gpu: None,
            expansion: OnceLock::new(),
            halves: OnceLock::new(),
        }
    }
}

/// Makes a value for the first layer that asks, and keeps it for the others.
fn made_once<T>(cell: &OnceLock<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    cell.get().map_or_else(|| make().map(|value| cell.get_or_init(|| value)), Ok)
}

/// A batch's sequences, laid one after the other in a pool that lasts for one call of
/// `Attention::forward_expanded`.
#[derive(Debug)]
pub(super) struct Expansion {
    /// U32: the row in the latent cache of every token of every sequence.
    pub slots: Tensor,
    pub pages: usize,
    /// In the new pool: all of each sequence, and its new tokens.
    pub whole: Batch,
    pub new: Batch,
}

impl Expansion {
    fn new(batch: &Batch) -> Result<Self> {
        let (mut slots, mut whole, mut new, mut pages) = (Vec::new(), Vec::new(), Vec::new(), 0);
        for entry in batch.entries() {
            slots.extend((0..entry.end()).map(|position| entry.slot(position) as u32));
            let own: Vec<u32> = (pages as u32..).take(entry.end().div_ceil(PAGE_TOKENS)).collect();
            pages += own.len();
            whole.push(BatchEntry::new(own.clone(), 0, entry.end()));
            new.push(BatchEntry::new(own, entry.past, entry.tokens));
        }
        let device = batch.device();
        let (whole, new) = (Batch::new(whole, device)?, Batch::new(new, device)?);
        Ok(Self { slots: Tensor::new(slots, device)?, pages, whole, new })
    }
}
