//! What a cache holds of one sequence.

use super::pool::Items;
use crate::format::{PAGE_TOKENS, first_visible_page};
use crate::ops::Ledger;
use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

/// Stands for a page that the sequence gave up.
pub(super) const GONE: u32 = u32::MAX;

#[derive(Clone, Debug)]
pub(super) struct Record {
    /// During a step, with all of its new tokens.
    pub ids: Vec<u32>,
    /// The length when the step began, to which a failure returns.
    pub committed: usize,
    /// The length after the step's passes so far. Between steps, all three lengths are the same.
    pub done: usize,
    /// For each page table, the page of every 64 tokens.
    pub pages: Vec<Vec<u32>>,
    /// The shortest first.
    pub snapshots: Vec<Snapshot>,
    /// The lengths to which a cut must stay possible.
    pub pinned: Vec<usize>,
    pub ledger: Arc<Ledger>,
}

/// The recurrent layers' states after some tokens. Every step leaves one.
#[derive(Clone, Copy, Debug)]
pub(super) struct Snapshot {
    pub tokens: usize,
    pub slot: u32,
}

/// The pages that a sequence of `tokens` tokens needs to go on.
fn needed(tokens: usize, window: usize) -> Range<usize> {
    first_visible_page(tokens, window)..tokens.div_ceil(PAGE_TOKENS)
}

impl Record {
    /// All that the sequence holds of a pool.
    pub fn held(&self, items: Items) -> Vec<u32> {
        match items {
            Items::Pages { table, .. } => {
                self.pages[table].iter().copied().filter(|&page| page != GONE).collect()
            }
            Items::RecurrentStates => self.snapshots.iter().map(|kept| kept.slot).collect(),
        }
    }

    /// What only a cut would need, each with the tokens that have followed it.
    pub fn passed(&self, items: Items) -> Vec<(u32, usize)> {
        match items {
            Items::Pages { table, window } => {
                let lengths = self.pinned.iter().chain([&self.committed]);
                let kept: Vec<_> = lengths.map(|&tokens| needed(tokens, window)).collect();
                let behind = self.pages[table][..needed(self.done, window).start].iter().zip(0..);
                behind
                    .filter(|&(&page, at)| {
                        page != GONE && !kept.iter().any(|run| run.contains(&at))
                    })
                    .map(|(&page, at)| (page, self.done - at * PAGE_TOKENS))
                    .collect()
            }
            Items::RecurrentStates => {
                let older = |kept: &&Snapshot| {
                    kept.tokens < self.committed && !self.pinned.contains(&kept.tokens)
                };
                let aged = |kept: &Snapshot| (kept.slot, self.committed - kept.tokens);
                self.snapshots.iter().filter(older).map(aged).collect()
            }
        }
    }

    /// Lets go of those of `chosen` that it holds, and returns them.
    pub fn give_up(&mut self, items: Items, chosen: &HashSet<u32>) -> Vec<u32> {
        match items {
            Items::Pages { table, .. } => {
                let own = self.pages[table].iter_mut().filter(|page| chosen.contains(page));
                own.map(|page| std::mem::replace(page, GONE)).collect()
            }
            Items::RecurrentStates => {
                let own = self.snapshots.extract_if(.., |kept| chosen.contains(&kept.slot));
                own.map(|kept| kept.slot).collect()
            }
        }
    }

    /// Lets go of what lies past `tokens`, and returns it, the last first.
    pub fn cut(&mut self, items: Items, tokens: usize) -> Vec<u32> {
        match items {
            Items::Pages { table, .. } => {
                let cut = self.pages[table].drain(tokens.div_ceil(PAGE_TOKENS)..);
                cut.rev().filter(|&page| page != GONE).collect()
            }
            Items::RecurrentStates => {
                let cut = self.snapshots.extract_if(.., |kept| kept.tokens > tokens);
                cut.map(|kept| kept.slot).collect()
            }
        }
    }

    /// The longest length up to `tokens` from which the layers of a pool can go on.
    pub fn nearest(&self, items: Items, tokens: usize) -> usize {
        match items {
            Items::Pages { table, window } => {
                let mut tokens = tokens;
                let is_gone = |&index: &usize| self.pages[table][index] == GONE;
                while let Some(gap) = needed(tokens, window).find(is_gone) {
                    tokens = gap * PAGE_TOKENS;
                }
                tokens
            }
            Items::RecurrentStates => {
                let mut lengths = self.snapshots.iter().map(|kept| kept.tokens);
                lengths.rfind(|&length| length <= tokens).unwrap_or(0)
            }
        }
    }

    /// The snapshots in the middle of the running step.
    pub fn drafts(&self) -> &[Snapshot] {
        &self.snapshots[self.draft_range()]
    }

    /// Lets go of those, and returns them.
    pub fn take_drafts(&mut self) -> Vec<Snapshot> {
        self.snapshots.drain(self.draft_range()).collect()
    }

    fn draft_range(&self) -> Range<usize> {
        let up_to = |tokens| self.snapshots.partition_point(|kept| kept.tokens <= tokens);
        up_to(self.committed)..up_to(self.ids.len() - 1)
    }

    /// The slot of the recurrent states after `tokens`. An empty sequence has none.
    pub fn slot_at(&self, tokens: usize) -> Option<u32> {
        self.snapshots.iter().rfind(|kept| kept.tokens == tokens).map(|kept| kept.slot)
    }
}
