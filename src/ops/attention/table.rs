//! Where a step's tokens lie in the pages of the layers that share a page table.

use super::ledger::Claim;
#[cfg(feature = "cuda")]
use crate::cuda;
use crate::format::{BatchEntry, PAGE_TOKENS};
use candle_core::{Device, Result, Tensor};
use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

/// A table on the host.
#[derive(Debug)]
pub(crate) struct Entries {
    pub entries: Vec<BatchEntry>,
    /// `None` if the caller keeps the pages itself.
    pub lease: Option<Lease>,
}

/// What ties a table to the cache that made it.
#[derive(Clone, Debug)]
pub(crate) struct Lease {
    /// No two page tables of a process have the same.
    pub table: u64,
    /// The pages before it may be gone.
    pub window: usize,
    /// One for each entry that is no padding.
    pub claims: Vec<Claim>,
}

/// The tables of a batch, and where they are among the words that a GPU gets.
pub(crate) struct TableLayout {
    tables: Vec<Entries>,
    #[cfg(feature = "cuda")]
    on_gpu: Option<(Vec<cuda::BatchTables>, usize)>,
}

impl TableLayout {
    /// Appends to `words`. For batches of one shape every table begins at the same word.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables, clippy::ptr_arg))]
    pub fn write(tables: Vec<Entries>, device: &Device, words: &mut Vec<u32>) -> Self {
        #[cfg(feature = "cuda")]
        let on_gpu = device.is_cuda().then(|| {
            let mut pages = Vec::new();
            let places = tables.iter().map(|Entries { entries, lease }| {
                let window = lease.as_ref().map_or(usize::MAX, |lease| lease.window);
                cuda::BatchTables::write(entries, window, words, &mut pages)
            });
            let (places, first_page) = (places.collect(), words.len());
            words.extend(pages);
            (places, first_page)
        });
        Self {
            tables,
            #[cfg(feature = "cuda")]
            on_gpu,
        }
    }

    /// The tiles of prompt tokens, on whose number a GPU's launches depend.
    pub fn tiles(&self) -> usize {
        #[cfg(feature = "cuda")]
        if let Some((places, _)) = &self.on_gpu {
            return places.first().map_or(0, |place| place.tiles);
        }
        0
    }

    /// `words` holds on the device what [`Self::write`] appended to.
    pub(super) fn in_tensor(self, words: &Tensor, is_for_graph: bool) -> Vec<Arc<Table>> {
        #[cfg(feature = "cuda")]
        let mut on_gpu = self.on_gpu.into_iter().flat_map(|(places, first_page)| {
            places.into_iter().map(move |place| place.in_tensor(words, first_page))
        });
        let table = |Entries { entries, lease }| Table {
            tokens: entries.iter().map(|entry| entry.tokens).sum(),
            entries,
            lease,
            device: words.device().clone(),
            is_for_graph,
            #[cfg(feature = "cuda")]
            on_gpu: on_gpu.next(),
            has_told_lengths: false.into(),
            expansion: OnceLock::new(),
            parts: Mutex::default(),
        };
        self.tables.into_iter().map(table).map(Arc::new).collect()
    }

    pub(super) fn upload(tables: Vec<Entries>, device: &Device) -> Result<Vec<Arc<Table>>> {
        let mut words = Vec::new();
        let layout = Self::write(tables, device, &mut words);
        Ok(layout.in_tensor(&Tensor::new(words, device)?, false))
    }
}

#[derive(Debug)]
pub(super) struct Table {
    pub entries: Vec<BatchEntry>,
    pub lease: Option<Lease>,
    pub tokens: usize,
    pub device: Device,
    /// Later steps of the same shape may replay what the ops launch for this one.
    pub is_for_graph: bool,
    #[cfg(feature = "cuda")]
    on_gpu: Option<cuda::Batch>,
    /// An op's launches depend on the sequences' lengths, so they cannot be replayed.
    pub has_told_lengths: AtomicBool,
    expansion: OnceLock<Expansion>,
    parts: Mutex<HashMap<Range<usize>, Arc<Table>>>,
}

impl Table {
    fn upload(
        entries: Vec<BatchEntry>,
        lease: Option<Lease>,
        device: &Device,
    ) -> Result<Arc<Self>> {
        Ok(TableLayout::upload(vec![Entries { entries, lease }], device)?.remove(0))
    }

    pub fn claims(&self) -> &[Claim] {
        self.lease.as_ref().map_or(&[], |lease| &lease.claims)
    }

    #[cfg(feature = "cuda")]
    pub fn on_gpu(&self) -> Result<&cuda::Batch> {
        let on_cpu = || candle_core::Error::msg("the batch is on the CPU; expected a GPU");
        self.on_gpu.as_ref().ok_or_else(on_cpu)
    }

    /// Some of the entries of a table without padding. The first layer that asks makes it for all.
    pub fn part(&self, range: Range<usize>) -> Result<Arc<Self>> {
        self.has_told_lengths.store(true, Ordering::Relaxed);
        let mut parts = self.parts.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(part) = parts.get(&range) {
            return Ok(part.clone());
        }
        let lease = |lease: &Lease| Lease { claims: lease.claims[range.clone()].into(), ..*lease };
        let (entries, lease) = (self.entries[range.clone()].into(), self.lease.as_ref().map(lease));
        let part = Self::upload(entries, lease, &self.device)?;
        Ok(parts.entry(range).or_insert(part).clone())
    }

    /// The first layer that asks makes it for all.
    pub fn expansion(&self) -> Result<&Expansion> {
        self.has_told_lengths.store(true, Ordering::Relaxed);
        let make = || Expansion::new(self).map(|made| self.expansion.get_or_init(|| made));
        self.expansion.get().map_or_else(make, Ok)
    }
}

/// A table's sequences, laid one after the other in a pool that lasts for one call of
/// `Attention::forward_expanded`.
#[derive(Debug)]
pub(super) struct Expansion {
    /// U32: the row in the latent cache of every token that the new ones may see.
    pub slots: Tensor,
    pub pages: usize,
    /// In the new pool: all of those tokens, and the new ones.
    pub whole: Arc<Table>,
    pub new: Arc<Table>,
}

impl Expansion {
    fn new(table: &Table) -> Result<Self> {
        let (mut slots, mut whole, mut new, mut pages) = (Vec::new(), Vec::new(), Vec::new(), 0);
        let window = table.lease.as_ref().map_or(usize::MAX, |lease| lease.window);
        for entry in &table.entries {
            let first = (entry.past + 1).saturating_sub(window);
            slots.extend((first..entry.end()).map(|position| entry.slot(position) as u32));
            let tokens = entry.end() - first;
            let own: Vec<u32> = (pages as u32..).take(tokens.div_ceil(PAGE_TOKENS)).collect();
            pages += own.len();
            whole.push(BatchEntry::new(own.clone(), 0, tokens));
            new.push(BatchEntry::new(own, entry.past - first, entry.tokens));
        }
        let device = &table.device;
        let (whole, new) = (Table::upload(whole, None, device)?, Table::upload(new, None, device)?);
        Ok(Self { slots: Tensor::new(slots, device)?, pages, whole, new })
    }
}
