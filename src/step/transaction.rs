//! Lengthens some sequences, all together or not at all.

use super::error::CacheError;
use super::pool::{Items, Pool};
use super::record::{Record, Snapshot};
use super::store::Store;
use crate::format::{BatchEntry, PAGE_TOKENS};
use crate::ops::attention::SequenceId;
use crate::ops::{Claim, Entries, Lease};
use candle_core::{Error, Result, bail};
use std::collections::{HashMap, HashSet};
use std::ops::Range;

/// How many passes a step may take.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Passes {
    One,
    /// A window's pages can then serve several parts of a long prompt in turn.
    Any,
}

/// Refuses a step for which there is no room, and changes nothing.
pub(super) fn check_room(
    store: &Store,
    additions: &[(SequenceId, usize)],
    passes: Passes,
) -> Result<()> {
    let mut seen = HashSet::new();
    for &(sequence, tokens) in additions {
        store.record(sequence)?;
        if !seen.insert(sequence) {
            bail!("{sequence:?} is in the step twice; expected all its new tokens in one entry")
        }
        if tokens == 0 {
            bail!("{sequence:?} got no tokens; expected one or more")
        }
    }
    if additions.is_empty() {
        bail!("the step has no sequences; expected one or more")
    }
    for pool in &store.pools {
        let needed = match pool.items {
            Items::RecurrentStates => additions.len(),
            Items::Pages { table, window } => {
                let at_once = if passes == Passes::One { usize::MAX } else { window - 1 };
                let most = at_once.div_ceil(PAGE_TOKENS) + 1;
                let new = additions.iter().map(|&(sequence, tokens)| {
                    missing_pages(&store.sequences[&sequence], table, tokens).min(most)
                });
                new.fold(copies(store, pool, additions), usize::saturating_add)
            }
        };
        let available =
            pool.free() + if needed > pool.free() { store.spare(pool).len() } else { 0 };
        if needed > available {
            let is_recurrent = matches!(pool.items, Items::RecurrentStates);
            let capacity = pool.capacity;
            return Err(CacheError::Full { is_recurrent, needed, available, capacity }.into());
        }
    }
    Ok(())
}

fn missing_pages(record: &Record, table: usize, tokens: usize) -> usize {
    record.done.saturating_add(tokens).div_ceil(PAGE_TOKENS) - record.pages[table].len()
}

/// The page that the next token would go to, if another sequence holds it too.
fn shared_last_page(record: &Record, pool: &Pool) -> Option<u32> {
    let Items::Pages { table, .. } = pool.items else { return None };
    let last = record.pages[table].get(record.done / PAGE_TOKENS);
    last.copied().filter(|&page| pool.holders(page) > 1)
}

/// The shared pages that the step must copy before it writes. The last holder of one needs no copy.
fn copies(store: &Store, pool: &Pool, additions: &[(SequenceId, usize)]) -> usize {
    let mut writers = HashMap::<u32, usize>::new();
    let records = additions.iter().map(|(sequence, _)| &store.sequences[sequence]);
    for page in records.filter_map(|record| shared_last_page(record, pool)) {
        *writers.entry(page).or_default() += 1;
    }
    writers.into_iter().map(|(page, writers)| writers.min(pool.holders(page) - 1)).sum()
}

/// Until [`Self::commit`], dropping it leaves every sequence as long as it was.
pub(super) struct Transaction<'a> {
    pub store: &'a mut Store,
    sequences: Vec<SequenceId>,
}

impl<'a> Transaction<'a> {
    /// Gives each sequence a last page of its own, and a slot for its next recurrent state. The old
    /// state stays as it is, so that a failure can return to it.
    pub fn begin(
        store: &'a mut Store,
        additions: &[(SequenceId, usize)],
        passes: Passes,
    ) -> Result<Self> {
        check_room(store, additions, passes)?;
        let sequences = additions.iter().map(|&(sequence, _)| sequence).collect();
        let transaction = Self { store, sequences };
        let store = &mut *transaction.store;
        for index in 0..store.pools.len() {
            let items = store.pools[index].items;
            let wanted = match items {
                Items::Pages { .. } => copies(store, &store.pools[index], additions),
                Items::RecurrentStates => additions.len(),
            };
            store.reclaim(index, wanted);
            let pool = &mut store.pools[index];
            for &(sequence, tokens) in additions {
                let record = store.sequences.get_mut(&sequence).ok_or_else(miscounted)?;
                match (items, shared_last_page(record, pool)) {
                    (Items::RecurrentStates, _) => {
                        let (tokens, slot) = (record.done + tokens, pool.take());
                        let slot = slot.ok_or_else(miscounted)?;
                        record.snapshots.push(Snapshot { tokens, slot });
                    }
                    (Items::Pages { table, .. }, Some(shared)) => {
                        let own = pool.take().ok_or_else(miscounted)?;
                        let copied = store.layers.copy_page(table, shared, own);
                        pool.release(if copied.is_ok() { shared } else { own });
                        copied?;
                        record.pages[table][record.done / PAGE_TOKENS] = own;
                    }
                    (Items::Pages { .. }, None) => {}
                }
            }
        }
        Ok(transaction)
    }

    /// Takes slots for the recurrent states after each of a sequence's `lengths`, which lie within
    /// the step. If they run out, the later lengths get none.
    pub fn keep_drafts(&mut self, drafts: &[(SequenceId, Range<usize>)]) -> Result<()> {
        let store = &mut *self.store;
        let index = store.layers.tables.len();
        store.reclaim(index, drafts.iter().map(|(_, lengths)| lengths.len()).sum());
        for (sequence, lengths) in drafts {
            let record = store.sequences.get_mut(sequence).ok_or_else(miscounted)?;
            let slots = std::iter::from_fn(|| store.pools[index].take());
            let last = record.snapshots.len() - 1;
            let new = lengths.clone().zip(slots).map(|(tokens, slot)| Snapshot { tokens, slot });
            record.snapshots.splice(last..last, new);
        }
        Ok(())
    }

    /// For when a layer did not write those states.
    pub fn drop_drafts(&mut self) -> Result<()> {
        let index = self.store.layers.tables.len();
        for &sequence in &self.sequences {
            for draft in self.store.record_mut(sequence)?.take_drafts() {
                self.store.pools[index].release(draft.slot);
            }
        }
        Ok(())
    }

    /// Takes pages for the next pass, and lowers each count to the tokens that got some.
    pub fn take_pages(&mut self, counts: &mut [(SequenceId, usize)]) -> Result<()> {
        let store = &mut *self.store;
        for table in 0..store.layers.tables.len() {
            let missing = |&(sequence, tokens): &(SequenceId, usize)| {
                missing_pages(&store.sequences[&sequence], table, tokens)
            };
            store.reclaim(table, counts.iter().map(missing).sum());
        }
        for (sequence, tokens) in counts.iter_mut() {
            let record = store.sequences.get_mut(sequence).ok_or_else(miscounted)?;
            for (pages, pool) in record.pages.iter().zip(&store.pools) {
                *tokens = ((pages.len() + pool.free()) * PAGE_TOKENS - record.done).min(*tokens);
            }
            let count = (record.done + *tokens).div_ceil(PAGE_TOKENS);
            for (pages, pool) in record.pages.iter_mut().zip(&mut store.pools) {
                pages.extend(std::iter::from_fn(|| pool.take()).take(count - pages.len()));
            }
        }
        if counts.iter().all(|&(_, tokens)| tokens == 0) { Err(miscounted()) } else { Ok(()) }
    }

    /// The next pass's entries in each page table.
    pub fn entries(&self, counts: &[(SequenceId, usize)]) -> Vec<Entries> {
        let Store { layers, sequences, .. } = &*self.store;
        let tables = layers.tables.iter().enumerate().map(|(index, table)| {
            let with_claim = |&(sequence, tokens): &(SequenceId, usize)| {
                let record = &sequences[&sequence];
                let entry = BatchEntry::new(&record.pages[index][..], record.done, tokens);
                (Claim::new(&record.ledger, &entry), entry)
            };
            let (claims, entries) = counts.iter().map(with_claim).unzip();
            Entries {
                entries,
                lease: Some(Lease { table: table.id, window: table.window, claims }),
            }
        });
        tables.collect()
    }

    pub fn commit(mut self) {
        for sequence in std::mem::take(&mut self.sequences) {
            if let Some(record) = self.store.sequences.get_mut(&sequence) {
                (record.committed, record.done) = (record.ids.len(), record.ids.len());
            }
        }
    }
}

impl Drop for Transaction<'_> {
    fn drop(&mut self) {
        for &sequence in &self.sequences {
            self.store.cut(sequence, self.store.sequences[&sequence].committed);
        }
    }
}

fn miscounted() -> Error {
    Error::msg("the KV cache lacks room that it had counted on; this is a fault of candle-fp8")
}
