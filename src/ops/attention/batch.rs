//! The sequences of one step.

use super::table::{Entries, Table, TableLayout};
use crate::format::limits::MAX_TOKENS;
use crate::format::{BatchEntry, PAGE_TOKENS};
use crate::ops::check;
use candle_core::{Device, Result, Tensor, bail};
use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;

/// Says, for each token of a step, its position and the pages of its sequence. One batch serves
/// every layer. The step's activations have a row for each new token, in the order of the entries.
///
/// A [`Model`](crate::Model) gets one from its [`Step`](crate::Step). Other callers get one from
/// [`KvCache::extend`](crate::KvCache::extend) or, if they keep pages themselves, from [`Self::new`].
#[derive(Clone, Debug)]
pub struct Batch {
    /// One for each window that the layers have.
    pub(super) tables: Vec<Arc<Table>>,
    tokens: usize,
}

impl Batch {
    /// For pages from [`KvPages::new`](super::KvPages::new). Entries may share pages, except those
    /// that their new tokens go to.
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
        for (index, entry) in entries.iter().enumerate() {
            let old_pages = &entry.pages[..entry.past / PAGE_TOKENS];
            if let Some(page) = old_pages.iter().find(|page| written.contains(page)) {
                bail!(
                    "entry {index} of the batch reads page {page}, which the batch also writes to; \
                     expected new tokens to go to pages that hold no other part of a sequence"
                )
            }
        }
        Self::upload(vec![Entries { entries, lease: None }], tokens, device)
    }

    pub(crate) fn upload(tables: Vec<Entries>, tokens: usize, device: &Device) -> Result<Self> {
        Ok(Self { tables: TableLayout::upload(tables, device)?, tokens })
    }

    /// A batch whose tables lie in `words`, a step's input.
    pub(crate) fn in_tensor(
        layout: TableLayout,
        tokens: usize,
        words: &Tensor,
        is_for_graph: bool,
    ) -> Self {
        Self { tables: layout.in_tensor(words, is_for_graph), tokens }
    }

    pub(super) fn of_table(table: Arc<Table>) -> Self {
        Self { tokens: table.tokens, tables: vec![table] }
    }

    /// The number of rows of the step's activations.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// Whether an op has launched work that suits only these lengths of the sequences.
    pub(crate) fn has_told_lengths(&self) -> bool {
        self.tables.iter().any(|table| table.has_told_lengths.load(Ordering::Relaxed))
    }
}
