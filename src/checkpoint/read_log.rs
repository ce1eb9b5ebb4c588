//! The record of read tensors, from which `audit.rs` finds the unused ones.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicBool;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// The tensors that one layer, with the layers inside it, has read so far.
#[derive(Debug, Default)]
pub(crate) struct ReadLog {
    names: Mutex<BTreeSet<String>>,
    /// The `VarBuilder` gave a tensor that the headers lack, so it renames or has other files.
    pub is_renamed: AtomicBool,
    /// The description of the layer is complete, so its caller loads nothing else under it.
    pub is_strict: bool,
}

impl ReadLog {
    pub(super) fn strict() -> Self {
        Self { is_strict: true, ..Self::default() }
    }

    pub(super) fn names(&self) -> MutexGuard<'_, BTreeSet<String>> {
        self.names.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
