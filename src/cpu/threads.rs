//! Parallel loops on candle's spinning pool, whose hand-off is far cheaper than rayon's.

use candle_core::utils::barrier_pool;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

/// Below this many cycles or so, waking other threads costs more than it saves.
const WORTH_SHARING: usize = 1 << 15;

pub(super) fn count() -> usize {
    barrier_pool().n_workers() + 1
}

/// Calls `body` on every task. Threads take tasks as they become free, which balances uneven ones.
/// `cycles` is a rough estimate for all of them together. Must not be nested.
pub(super) fn for_each<T: Send>(
    tasks: impl Iterator<Item = T>,
    cycles: usize,
    body: impl Fn(T) + Sync,
) {
    if cycles < WORTH_SHARING {
        return tasks.for_each(body);
    }
    let tasks: Vec<_> = tasks.map(|task| Mutex::new(Some(task))).collect();
    share(tasks.len(), &|index| {
        tasks[index].lock().into_iter().flat_map(|mut t| t.take()).for_each(&body)
    });
}

fn share(tasks: usize, run: &(dyn Fn(usize) + Sync)) {
    if tasks == 1 {
        return run(0);
    }
    // Tiny tasks go in batches, so that the threads do not fight over the counter.
    let batch = (tasks / (64 * count())).max(1);
    let next = AtomicUsize::new(0);
    barrier_pool().execute(|_| {
        let starts = std::iter::repeat_with(|| next.fetch_add(batch, Ordering::Relaxed));
        for start in starts.take_while(|&start| start < tasks) {
            (start..tasks.min(start + batch)).for_each(run);
        }
    });
}
