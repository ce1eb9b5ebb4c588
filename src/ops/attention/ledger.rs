//! Which rows of a cached sequence have been written. The others hold what another sequence left.

use crate::format::BatchEntry;
use candle_core::{Result, bail};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

/// Names a sequence of a [`KvCache`](crate::KvCache). No two sequences of a process have the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SequenceId(u64);

/// A cache and its batches share one for each sequence.
#[derive(Debug)]
pub(crate) struct Ledger {
    pub sequence: SequenceId,
    /// Grows whenever the batches that were made so far stop describing the sequence's pages.
    epoch: AtomicU64,
    /// For each layer with pages, how many of the first tokens it has.
    written: Box<[AtomicUsize]>,
}

impl Ledger {
    /// Of a new sequence.
    pub fn new(written: impl Iterator<Item = usize>) -> Arc<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let sequence = SequenceId(NEXT.fetch_add(1, Relaxed));
        Arc::new(Self { sequence, epoch: 0.into(), written: written.map(Into::into).collect() })
    }

    pub fn written(&self) -> impl Iterator<Item = usize> {
        self.written.iter().map(|tokens| tokens.load(Relaxed))
    }

    pub fn end_batches(&self) {
        self.epoch.fetch_add(1, Relaxed);
    }

    /// For a replayed graph, whose ops do not run on the host.
    pub fn note_all_written(&self, tokens: usize) {
        self.written.iter().for_each(|written| written.store(tokens, Relaxed));
    }

    pub fn truncate(&self, tokens: usize) {
        self.end_batches();
        self.written.iter().for_each(|written| _ = written.fetch_min(tokens, Relaxed));
    }

    /// Refuses a sequence whose first `tokens` tokens are not all in `layer`.
    pub fn require(&self, layer: usize, tokens: usize) -> Result<()> {
        let written = self.written[layer].load(Relaxed);
        if written < tokens {
            bail!(
                "tokens {written} to {} of {:?} were never written to `layers()[{layer}]` of the KV \
                 cache; expected `rope_and_cache` to write them, or `truncate` to take them back",
                tokens - 1,
                self.sequence
            )
        }
        Ok(())
    }
}

/// A batch's hold on one sequence.
#[derive(Clone)]
pub(crate) struct Claim {
    ledger: Arc<Ledger>,
    epoch: u64,
    past: usize,
    end: usize,
}

impl Claim {
    pub fn new(ledger: &Arc<Ledger>, entry: &BatchEntry) -> Self {
        let epoch = ledger.epoch.load(Relaxed);
        Self { ledger: ledger.clone(), epoch, past: entry.past, end: entry.end() }
    }

    pub(super) fn check(&self, layer: usize, access: Access) -> Result<()> {
        if self.epoch != self.ledger.epoch.load(Relaxed) {
            bail!(
                "{:?} was freed, cut, forked or stepped after this batch was made; expected a new \
                 batch from `KvCache::extend`",
                self.ledger.sequence
            )
        }
        self.ledger.require(layer, if access == Access::Write { self.past } else { self.end })
    }

    pub(super) fn note_written(&self, layer: usize) {
        self.ledger.written[layer].fetch_max(self.end, Relaxed);
    }
}

impl fmt::Debug for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.ledger.sequence.fmt(f)
    }
}

/// What an op does with the rows of a batch's new tokens.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    Write,
    Read,
}
