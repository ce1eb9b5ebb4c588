//! Parallel loops, on no more threads than the affinity mask and the CPU quota allow.

use candle_core::utils::{BarrierPool, barrier_pool, get_num_threads};
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex, PoisonError, RwLock};

/// Below this many cycles or so, waking other threads costs more than it saves.
const WORTH_SHARING: usize = 1 << 15;

/// The threads that help the calling one.
enum Pool {
    /// candle's spinning pool, whose hand-off is the cheapest. It has a thread for each physical
    /// core whatever the process may use, and each step waits for all of them.
    Spinning(&'static BarrierPool),
    /// For a process that may use fewer cores than that.
    Sleeping(rayon::ThreadPool),
    None,
}

static POOL: LazyLock<Pool> = LazyLock::new(|| {
    let (allowed, requested) = (allowed(), requested());
    if allowed == requested {
        return Pool::Spinning(barrier_pool());
    }
    tracing::info!(
        "candle-fp8 uses {allowed} of {requested} threads, as the process may use no more cores. \
         Set CANDLE_NUM_THREADS={allowed} for candle's own ops to do the same"
    );
    Pool::sleeping(allowed)
});

/// candle's own rule. Asking its pool for its size would start all of its threads.
fn requested() -> usize {
    let given = std::env::var("CANDLE_NUM_THREADS").ok().and_then(|text| text.parse().ok());
    given.filter(|&threads| threads > 0).unwrap_or_else(get_num_threads)
}

/// Those of the requested threads that the process has cores for.
pub(super) fn allowed() -> usize {
    requested().min(std::thread::available_parallelism().map_or(usize::MAX, usize::from))
}

impl Pool {
    /// `threads` counts the calling one.
    fn sleeping(threads: usize) -> Self {
        let builder = rayon::ThreadPoolBuilder::new().thread_name(|i| format!("candle-fp8-{i}"));
        let pool = (threads > 1).then(|| builder.num_threads(threads - 1).build());
        pool.and_then(Result::ok).map_or(Self::None, Self::Sleeping)
    }

    fn threads(&self) -> usize {
        1 + match self {
            Self::Spinning(pool) => pool.n_workers(),
            Self::Sleeping(pool) => pool.current_num_threads(),
            Self::None => 0,
        }
    }

    /// Calls `run` on each index under `tasks`.
    fn share(&self, tasks: usize, run: &(dyn Fn(usize) + Sync)) {
        // Tiny tasks go in batches, so that the threads do not fight over the counter.
        let batch = (tasks / (64 * self.threads())).max(1);
        let next = AtomicUsize::new(0);
        let work = || {
            let _in_task = InTask::enter();
            let starts = std::iter::repeat_with(|| next.fetch_add(batch, Ordering::Relaxed));
            for start in starts.take_while(|&start| start < tasks) {
                (start..tasks.min(start + batch)).for_each(run);
            }
        };
        match self {
            Self::Spinning(pool) if tasks > 1 => pool.execute(|_| work()),
            Self::Sleeping(pool) if tasks > 1 => {
                run_with_helpers(pool, self.threads().min(tasks) - 1, &work)
            }
            _ => work(),
        }
    }
}

/// Runs `work` here, and on those of `helpers` threads that wake before this one has finished it.
///
/// A rayon scope will not do. A caller that is itself a rayon thread would run other jobs of its
/// own pool while it waits, and those may want a lock that it holds, or start a step of their own.
fn run_with_helpers(pool: &rayon::ThreadPool, helpers: usize, work: &(dyn Fn() + Sync)) {
    type Work<'a> = &'a (dyn Fn() + Sync);
    // SAFETY: helpers use it only under the read lock, and it is taken out below, under the write
    // lock, before this function returns or unwinds.
    let lent = unsafe { std::mem::transmute::<Work, Work<'static>>(work) };
    let shared = Arc::new((RwLock::new(Some(lent)), Mutex::new(None)));
    let own = catch_unwind(AssertUnwindSafe(|| {
        for _ in 0..helpers {
            let shared = Arc::clone(&shared);
            pool.spawn(move || {
                let (work, panic) = &*shared;
                if let Ok(work) = work.try_read()
                    && let Some(Err(payload)) = work.map(|run| catch_unwind(AssertUnwindSafe(run)))
                {
                    *panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
                }
            });
        }
        work();
    }));
    *shared.0.write().unwrap_or_else(PoisonError::into_inner) = None;
    let of_helper = shared.1.lock().unwrap_or_else(PoisonError::into_inner).take();
    if let Some(payload) = own.err().or(of_helper) {
        resume_unwind(payload);
    }
}

thread_local! {
    static IS_IN_TASK: Cell<bool> = const { Cell::new(false) };
}

/// Marks its thread as running tasks, until it is dropped.
struct InTask;

impl InTask {
    fn enter() -> Self {
        IS_IN_TASK.set(true);
        Self
    }
}

impl Drop for InTask {
    fn drop(&mut self) {
        IS_IN_TASK.set(false);
    }
}

/// The threads that [`for_each`] would use.
pub(super) fn count() -> usize {
    if IS_IN_TASK.get() { 1 } else { POOL.threads() }
}

/// Calls `body` on every task. Threads take tasks as they become free, which balances uneven ones.
/// `cycles` is a rough estimate for all of them together. A loop within a task stays on its thread.
pub(super) fn for_each<T: Send>(
    tasks: impl Iterator<Item = T>,
    cycles: usize,
    body: impl Fn(T) + Sync,
) {
    if cycles < WORTH_SHARING || count() == 1 {
        return tasks.for_each(body);
    }
    let tasks: Vec<_> = tasks.map(|task| Mutex::new(Some(task))).collect();
    POOL.share(tasks.len(), &|index| {
        tasks[index].lock().into_iter().flat_map(|mut t| t.take()).for_each(&body)
    });
}

#[cfg(test)]
mod tests {
    use super::{POOL, Pool, count, for_each};
    use rayon::prelude::*;
    use std::sync::atomic::{AtomicBool, Ordering};
    use std::sync::{Barrier, Mutex};
    use std::thread;
    use std::time::Duration;

    #[test]
    fn a_loop_within_a_task_stays_on_its_thread() {
        let done = Mutex::new(0);
        for_each(0..8, usize::MAX, |_| {
            let outer = thread::current().id();
            for_each(0..8, usize::MAX, |_| {
                assert_eq!(thread::current().id(), outer);
                *done.lock().unwrap() += 1;
            });
        });
        assert_eq!((done.into_inner().unwrap(), count()), (64, POOL.threads()));
    }

    #[test]
    fn a_limited_pool_runs_each_task_once_on_all_of_its_threads() {
        for threads in [1, 3] {
            let (pool, done) = (Pool::sleeping(threads), Mutex::new(Vec::new()));
            assert_eq!(pool.threads(), threads);
            let all_arrive = Barrier::new(threads);
            pool.share(4 * threads, &|task| {
                all_arrive.wait();
                done.lock().unwrap().push(task);
            });
            let mut done = done.into_inner().unwrap();
            done.sort_unstable();
            assert_eq!(done, Vec::from_iter(0..4 * threads));
        }
    }

    /// Each step lasts until the helper has ended its task, so the caller always has to wait.
    #[test]
    fn a_rayon_thread_runs_no_other_job_within_a_step() {
        let (pool, in_step) = (Pool::sleeping(2), AtomicBool::new(false));
        let callers = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
        let step = |_| {
            assert!(!in_step.swap(true, Ordering::Relaxed), "a step began within another");
            let (caller, both_arrive) = (thread::current().id(), Barrier::new(2));
            pool.share(2, &|_| {
                both_arrive.wait();
                if thread::current().id() != caller {
                    thread::sleep(Duration::from_millis(5));
                }
            });
            in_step.store(false, Ordering::Relaxed);
        };
        callers.install(|| (0..8).into_par_iter().for_each(step));
    }

    #[test]
    #[should_panic = "on the helper"]
    fn a_helper_hands_its_panic_to_the_caller() {
        let (caller, both_arrive) = (thread::current().id(), Barrier::new(2));
        Pool::sleeping(2).share(2, &|_| {
            both_arrive.wait();
            assert!(thread::current().id() == caller, "on the helper");
        });
    }
}
