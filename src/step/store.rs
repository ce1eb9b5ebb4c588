//! The sequences of a cache, and who holds which page and recurrent state.

use super::error::CacheError;
use super::layers::Layers;
use super::pool::{Items, Pool};
use super::record::Record;
use super::state::{Capacity, State};
use crate::format::PAGE_TOKENS;
use crate::ops::Ledger;
use crate::ops::attention::SequenceId;
use candle_core::{Device, Error, Result, bail};
use std::collections::{HashMap, HashSet};

#[derive(Debug)]
pub(super) struct Store {
    pub layers: Layers,
    /// One for each page table, in their order, and then one if there are recurrent layers.
    pub pools: Vec<Pool>,
    pub sequences: HashMap<SequenceId, Record>,
}

impl Store {
    pub fn new(states: &[State], capacity: Capacity, device: &Device) -> Result<Self> {
        let layers = Layers::new(states, capacity, device)?;
        let pages = layers.tables.iter().enumerate();
        let pages = pages.map(|(table, of)| Items::Pages { table, window: of.window });
        let items = pages.chain((!layers.recurrent.is_empty()).then_some(Items::RecurrentStates));
        let pools = items.map(|items| Pool::new(items, 0)).collect();
        let mut store = Self { layers, pools, sequences: HashMap::new() };
        store.grow(capacity).map(|()| store)
    }

    pub fn grow(&mut self, capacity: Capacity) -> Result<()> {
        self.layers.grow(capacity)?;
        for pool in &mut self.pools {
            pool.capacity = pool.capacity.max(match pool.items {
                Items::Pages { table, .. } => self.layers.tables[table].pages(capacity),
                Items::RecurrentStates => capacity.recurrent_states,
            });
        }
        Ok(())
    }

    /// The least of `pages` over the pools of pages, in tokens.
    pub fn fewest_tokens(&self, pages: impl Fn(&Pool) -> usize) -> usize {
        let pools = self.pools.iter().take(self.layers.tables.len());
        pools.map(|pool| pages(pool) * PAGE_TOKENS).min().unwrap_or(usize::MAX)
    }

    pub fn record(&self, sequence: SequenceId) -> Result<&Record> {
        self.sequences.get(&sequence).ok_or_else(|| unknown(sequence))
    }

    pub fn record_mut(&mut self, sequence: SequenceId) -> Result<&mut Record> {
        self.sequences.get_mut(&sequence).ok_or_else(|| unknown(sequence))
    }

    pub fn add(&mut self) -> SequenceId {
        self.insert(Record {
            ids: Vec::new(),
            committed: 0,
            done: 0,
            pages: vec![Vec::new(); self.layers.tables.len()],
            snapshots: Vec::new(),
            pinned: Vec::new(),
            ledger: Ledger::new(self.layers.paged.iter().map(|_| 0)),
        })
    }

    pub fn fork(&mut self, sequence: SequenceId) -> Result<SequenceId> {
        let record = self.record(sequence)?.clone();
        // An older batch would write to pages that the two now share.
        record.ledger.end_batches();
        for pool in &mut self.pools {
            record.held(pool.items).into_iter().for_each(|item| pool.hold(item));
        }
        Ok(self.insert(Record { ledger: Ledger::new(record.ledger.written()), ..record }))
    }

    fn insert(&mut self, record: Record) -> SequenceId {
        let sequence = record.ledger.sequence;
        self.sequences.insert(sequence, record);
        sequence
    }

    pub fn truncate(&mut self, sequence: SequenceId, tokens: usize) -> Result<()> {
        let record = self.record(sequence)?;
        if tokens > record.committed {
            bail!(
                "cannot cut {sequence:?} to {tokens} tokens; expected at most its {}",
                record.committed
            )
        }
        // What one pool can go on from may be too early for another.
        let shorter = |&tokens: &usize| {
            let lengths = self.pools.iter().map(|pool| record.nearest(pool.items, tokens));
            lengths.min().filter(|&nearest| nearest < tokens)
        };
        if let Some(nearest) = std::iter::successors(shorter(&tokens), shorter).last() {
            return Err(CacheError::NotHeld { sequence, tokens, nearest }.into());
        }
        if tokens < record.committed {
            self.cut(sequence, tokens);
        }
        Ok(())
    }

    /// The sequence can go on from `tokens`.
    pub fn cut(&mut self, sequence: SequenceId, tokens: usize) {
        let Some(record) = self.sequences.get_mut(&sequence) else { return };
        for pool in &mut self.pools {
            record.cut(pool.items, tokens).into_iter().for_each(|item| pool.release(item));
        }
        record.ids.truncate(tokens);
        record.pinned.retain(|&length| length <= tokens);
        record.ledger.truncate(tokens);
        (record.committed, record.done) = (tokens, tokens);
    }

    /// What the sequences could give up of a pool, the oldest first.
    pub fn spare(&self, pool: &Pool) -> Vec<u32> {
        pool.spare(self.sequences.values().flat_map(|record| record.passed(pool.items)))
    }

    /// Takes back passed items until `wanted` are free, or none is left.
    pub fn reclaim(&mut self, pool: usize, wanted: usize) {
        let missing = wanted.saturating_sub(self.pools[pool].free());
        if missing == 0 {
            return;
        }
        let chosen: HashSet<_> = self.spare(&self.pools[pool]).into_iter().take(missing).collect();
        let (pool, mut released) = (&mut self.pools[pool], Vec::new());
        for record in self.sequences.values_mut() {
            let own = record.give_up(pool.items, &chosen);
            if !own.is_empty() {
                record.ledger.end_batches();
            }
            released.extend(own);
        }
        // So that which page a token gets does not depend on the map's order.
        released.sort_unstable();
        released.into_iter().for_each(|item| pool.release(item));
    }
}

fn unknown(sequence: SequenceId) -> Error {
    Error::msg(format!("{sequence:?} is not in this KV cache; it was freed, or is another cache's"))
}
