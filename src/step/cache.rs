//! A pool of pages, and the sequences that hold them.

use crate::format::{BatchEntry, KvShape, PAGE_TOKENS};
use crate::ops::{Batch, KvPages, StepRunner};
use candle_core::{DType, Device, Result, bail};
use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicU64, Ordering};

/// Names a sequence of a [`KvCache`]. No two sequences of a process have the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SequenceId(u64);

/// The keys and values of any number of sequences, in a pool of pages of 64 tokens.
///
/// The pool is allocated at once and never grows. Forks share their pages until one of them writes.
/// [`Decoder::cache`](crate::models::Decoder::cache) makes one for the bundled decoder, and
/// [`ops::Attention`](crate::ops::Attention) shows one in another model.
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
    pub(crate) runner: StepRunner,
    pub(crate) layers: Vec<KvPages>,
    sequences: HashMap<SequenceId, PageList>,
    /// For each page, the sequences that hold it.
    holders: Vec<usize>,
    free: Vec<u32>,
}

#[derive(Clone, Debug, Default)]
struct PageList {
    pages: Vec<u32>,
    tokens: usize,
}

impl KvCache {
    /// Room for `tokens` tokens in each of `layers` layers, rounded up to whole pages.
    pub fn new(
        shape: KvShape,
        layers: usize,
        tokens: usize,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        if layers == 0 {
            bail!("the KV cache has no layers; expected one or more")
        }
        let pages = tokens.div_ceil(PAGE_TOKENS);
        let layers = (0..layers).map(|_| KvPages::new(shape, pages, dtype, device));
        let layers = layers.collect::<Result<_>>()?;
        let (holders, free) = (vec![0; pages], (0..pages as u32).rev().collect());
        Ok(Self {
            runner: StepRunner::new(device)?,
            layers,
            sequences: HashMap::new(),
            holders,
            free,
        })
    }

    /// The pages of each layer.
    pub fn layers(&self) -> &[KvPages] {
        &self.layers
    }

    /// Starts an empty sequence.
    pub fn add(&mut self) -> SequenceId {
        self.insert(PageList::default())
    }

    /// Starts a sequence with the tokens of `sequence`. It takes no pages of its own yet.
    pub fn fork(&mut self, sequence: SequenceId) -> Result<SequenceId> {
        let list = self.list(sequence)?.clone();
        list.pages.iter().for_each(|&page| self.holders[page as usize] += 1);
        Ok(self.insert(list))
    }

    /// Cuts `sequence` back to its first `tokens` tokens.
    pub fn truncate(&mut self, sequence: SequenceId, tokens: usize) -> Result<()> {
        let list = self.list_mut(sequence)?;
        if tokens > list.tokens {
            bail!(
                "cannot cut {sequence:?} to {tokens} tokens; expected at most its {}",
                list.tokens
            )
        }
        list.tokens = tokens;
        for page in list.pages.split_off(tokens.div_ceil(PAGE_TOKENS)).into_iter().rev() {
            self.release(page);
        }
        Ok(())
    }

    /// Ends `sequence`, and frees the pages that no other holds.
    pub fn free(&mut self, sequence: SequenceId) -> Result<()> {
        self.truncate(sequence, 0)?;
        self.sequences.remove(&sequence);
        Ok(())
    }

    /// The number of tokens in `sequence`.
    pub fn tokens(&self, sequence: SequenceId) -> Result<usize> {
        Ok(self.list(sequence)?.tokens)
    }

    /// The tokens that the free pages have room for.
    pub fn free_tokens(&self) -> usize {
        self.free.len() * PAGE_TOKENS
    }

    /// Lengthens each sequence by a number of tokens, and returns the batch with which every layer
    /// must now write and attend to them. After an error every sequence is as it was.
    pub fn extend(&mut self, additions: &[(SequenceId, usize)]) -> Result<Batch> {
        let device = self.layers[0].keys().device().clone();
        self.with_extended(additions, |_, entries| Batch::new(entries, &device))
    }

    /// Lengthens the sequences and calls `step`. If that fails, it cuts them back.
    pub(crate) fn with_extended<T>(
        &mut self,
        additions: &[(SequenceId, usize)],
        step: impl FnOnce(&mut Self, Vec<BatchEntry>) -> Result<T>,
    ) -> Result<T> {
        self.check_room(additions)?;
        let lengths = additions.iter().map(|&(sequence, _)| Ok((sequence, self.tokens(sequence)?)));
        let lengths = lengths.collect::<Result<Vec<_>>>()?;
        self.runner.enter()?;
        let entries = additions.iter().map(|&(sequence, tokens)| self.lengthen(sequence, tokens));
        let outcome = entries.collect::<Result<_>>().and_then(|entries| step(self, entries));
        if outcome.is_err() {
            lengths
                .into_iter()
                .try_for_each(|(sequence, tokens)| self.truncate(sequence, tokens))?;
        }
        self.runner.leave()?;
        outcome
    }

    pub(crate) fn capacity(&self) -> usize {
        self.holders.len() * PAGE_TOKENS
    }

    /// Copies the pool into one with room for `tokens`, a layer at a time.
    pub(crate) fn grow(&mut self, tokens: usize) -> Result<()> {
        let (old, new) = (self.holders.len(), tokens.div_ceil(PAGE_TOKENS));
        self.runner.enter()?;
        self.runner.forget_graphs();
        // A layer that grew before a failure is only larger than it need be.
        for layer in self.layers.iter_mut().filter(|layer| layer.page_count() < new) {
            *layer = layer.grown(new)?;
        }
        self.holders.resize(new, 0);
        self.free.splice(0..0, (old as u32..new as u32).rev());
        self.runner.leave()
    }

    fn check_room(&self, additions: &[(SequenceId, usize)]) -> Result<()> {
        let (mut seen, mut needed) = (HashSet::new(), 0usize);
        // For each shared page, the sequences that write to it. The last holder needs no copy.
        let mut writers = HashMap::<u32, usize>::new();
        for &(sequence, tokens) in additions {
            let list = self.list(sequence)?;
            if !seen.insert(sequence) {
                bail!("{sequence:?} is in the step twice; expected all its new tokens in one entry")
            }
            if tokens == 0 {
                bail!("{sequence:?} got no tokens; expected one or more")
            }
            let pages = list.tokens.saturating_add(tokens).div_ceil(PAGE_TOKENS);
            needed = needed.saturating_add(pages - list.pages.len());
            if let Some(page) = self.shared_last_page(list) {
                let writers = writers.entry(page).and_modify(|count| *count += 1).or_insert(1);
                needed = needed.saturating_add(usize::from(*writers < self.holders[page as usize]));
            }
        }
        if needed > self.free.len() {
            bail!(
                "the KV cache is full: the step needs {needed} more pages of {PAGE_TOKENS} tokens, \
                 and {} of its {} are free",
                self.free.len(),
                self.holders.len()
            )
        }
        Ok(())
    }

    /// The page that the next token would go to, if another sequence holds it too.
    fn shared_last_page(&self, list: &PageList) -> Option<u32> {
        list.pages
            .get(list.tokens / PAGE_TOKENS)
            .copied()
            .filter(|&page| self.holders[page as usize] > 1)
    }

    /// [`Self::check_room`] has found that there are enough pages.
    fn lengthen(&mut self, sequence: SequenceId, tokens: usize) -> Result<BatchEntry> {
        let mut list = self.list(sequence)?.clone();
        if let Some(shared) = self.shared_last_page(&list) {
            let own = self.free[self.free.len() - 1];
            self.layers.iter().try_for_each(|layer| layer.copy_page(shared, own))?;
            self.release(shared);
            list.pages.pop();
        }
        let missing = (list.tokens + tokens).div_ceil(PAGE_TOKENS) - list.pages.len();
        for page in self.free.drain(self.free.len() - missing..).rev() {
            self.holders[page as usize] = 1;
            list.pages.push(page);
        }
        let entry = BatchEntry::new(list.pages.clone(), list.tokens, tokens);
        self.sequences.insert(sequence, PageList { tokens: entry.end(), ..list });
        Ok(entry)
    }

    fn release(&mut self, page: u32) {
        self.holders[page as usize] -= 1;
        if self.holders[page as usize] == 0 {
            self.free.push(page);
        }
    }

    fn insert(&mut self, list: PageList) -> SequenceId {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let sequence = SequenceId(NEXT.fetch_add(1, Ordering::Relaxed));
        self.sequences.insert(sequence, list);
        sequence
    }

    fn list(&self, sequence: SequenceId) -> Result<&PageList> {
        self.sequences.get(&sequence).ok_or_else(|| unknown(sequence))
    }

    fn list_mut(&mut self, sequence: SequenceId) -> Result<&mut PageList> {
        self.sequences.get_mut(&sequence).ok_or_else(|| unknown(sequence))
    }
}

fn unknown(sequence: SequenceId) -> candle_core::Error {
    candle_core::Error::msg(format!(
        "{sequence:?} is not in this KV cache; it was freed, or is another cache's"
    ))
}
