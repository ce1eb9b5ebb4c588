//! Tells a graph that tensors which it reads have been replaced, and whose turn it must wait for.

use candle_core::Result;
use std::cell::RefCell;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};
#[cfg(feature = "cuda")]
use {crate::cuda, std::collections::BTreeMap};

thread_local! {
    /// What the function that this thread is recording has used so far. A layer's `forward` has no
    /// argument through which it could say so.
    static NOTED: RefCell<Option<Revisions>> = const { RefCell::new(None) };
}

/// Counts the replacements of a set of tensors.
#[derive(Debug, Default)]
pub(crate) struct Revision(RwLock<u64>);

impl Revision {
    /// Ties the graph that this thread may be recording to the tensors as they are now. Call it
    /// before taking them.
    pub(crate) fn note(self: &Arc<Self>) {
        NOTED.with_borrow_mut(|noted| {
            if let Some(Revisions { counts: noted, .. }) = noted
                && !noted.iter().any(|(other, _)| Arc::ptr_eq(other, self))
            {
                noted.push((self.clone(), *self.read()));
            }
        });
    }

    /// Calls `replace`. No graph that has the earlier tensors is launched from then on.
    pub(crate) fn advance<T>(&self, replace: impl FnOnce() -> T) -> T {
        let mut count = self.0.write().unwrap_or_else(PoisonError::into_inner);
        *count += 1;
        replace()
    }

    fn read(&self) -> RwLockReadGuard<'_, u64> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Makes each launch of the graph that this thread may be recording take a turn at `offload`.
#[cfg(feature = "cuda")]
pub(super) fn note_offload(offload: &Arc<cuda::Offload>) {
    NOTED.with_borrow_mut(|noted| {
        if let Some(Revisions { offloads, .. }) = noted {
            offloads.insert(Arc::as_ptr(offload).addr(), offload.clone());
        }
    });
}

/// Calls `queue`. Where the CPU computes experts for that work, it waits, so that a failure is an error.
pub(crate) fn awaiting_cpu_experts<T>(queue: impl FnOnce() -> Result<T>) -> Result<T> {
    let mut used = Revisions::default();
    let result = used.collect(queue)?;
    #[cfg(feature = "cuda")]
    used.offloads.values().try_for_each(|offload| offload.await_cpu())?;
    Ok(result)
}

/// The revisions that a graph was recorded with.
#[derive(Debug, Default)]
pub(super) struct Revisions {
    counts: Vec<(Arc<Revision>, u64)>,
    /// By address, so that all graphs take their turns in one order.
    #[cfg(feature = "cuda")]
    pub offloads: BTreeMap<usize, Arc<cuda::Offload>>,
}

impl Revisions {
    /// Calls `record`, and adds what it notes.
    pub(super) fn collect<T>(&mut self, record: impl FnOnce() -> T) -> T {
        let outer = NOTED.replace(Some(std::mem::take(self)));
        let result = record();
        *self = NOTED.replace(outer).unwrap_or_default();
        #[cfg(feature = "cuda")]
        self.offloads.values().for_each(note_offload);
        result
    }

    /// Calls `launch` unless something has been replaced. Nothing is replaced meanwhile.
    pub(super) fn if_current<T>(&self, launch: impl FnOnce() -> T) -> Option<T> {
        let held = self
            .counts
            .iter()
            .map(|(revision, noted)| Some(revision.read()).filter(|now| **now == *noted));
        held.collect::<Option<Vec<_>>>().map(|_held| launch())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_a_recording_has_used_outdates_it() {
        let (used, other) = (Arc::<Revision>::default(), Arc::<Revision>::default());
        let mut revisions = Revisions::default();
        revisions.collect(|| used.note());
        other.note();
        other.advance(|| ());
        assert!(revisions.if_current(|| ()).is_some());
        // A change between two calls of the recorded function counts too.
        revisions.collect(|| {
            used.advance(|| ());
            used.note();
        });
        assert!(revisions.if_current(|| ()).is_none());
    }
}
