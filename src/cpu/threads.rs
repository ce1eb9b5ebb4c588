//! Parallel loops on candle's spinning pool, whose hand-off is far cheaper than rayon's.

use std::sync::Mutex;

/// Below this many elementary steps, waking other threads costs more than it saves.
const WORTH_SHARING: usize = 1 << 16;

/// Calls `body` on every task. `steps` estimates the work of all of them. Must not be nested.
pub(super) fn for_each<T>(
    tasks: impl Iterator<Item = T> + Send,
    steps: usize,
    body: impl Fn(T) + Sync,
) {
    if steps < WORTH_SHARING {
        return tasks.for_each(body);
    }
    let tasks = Mutex::new(tasks);
    let next = || tasks.lock().ok()?.next();
    candle_core::utils::barrier_pool().execute(|_| std::iter::from_fn(next).for_each(&body));
}
