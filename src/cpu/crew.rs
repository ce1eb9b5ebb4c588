//! Threads that work for a GPU, in steps of a few microseconds.
//!
//! candle's pool has a thread for every core and waits for all of them. But the thread that waits for
//! the GPU spins on one of those cores.

use super::threads;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

type Work<'a> = &'a (dyn Fn() + Sync);

pub(crate) struct Crew {
    shared: Arc<Shared>,
    helpers: Vec<JoinHandle<()>>,
}

#[derive(Default)]
struct Shared {
    work: RwLock<Option<Work<'static>>>,
    round: AtomicUsize,
    is_over: AtomicBool,
}

/// Spins until `is_ready`, and looks ever more seldom as time passes. An `unpark` makes it spin again.
pub(crate) fn await_soon(is_ready: impl Fn() -> bool) {
    const SPIN: Duration = Duration::from_millis(5);
    let mut start = Instant::now();
    while !is_ready() {
        if start.elapsed() < SPIN {
            thread::yield_now();
            continue;
        }
        let (nap, before) =
            ((start.elapsed() / 16).min(Duration::from_millis(100)), Instant::now());
        thread::park_timeout(nap);
        if before.elapsed() < nap {
            start = Instant::now();
        }
    }
}

impl Crew {
    /// With the thread that calls [`Self::for_each`], it takes all cores but one.
    pub(crate) fn new() -> Self {
        let shared = Arc::<Shared>::default();
        let spawn = |index| {
            let (shared, name) = (shared.clone(), format!("candle-fp8-experts-{index}"));
            thread::Builder::new().name(name).spawn(move || shared.help()).ok()
        };
        Self { helpers: (2..threads::allowed()).map_while(spawn).collect(), shared }
    }

    /// Calls `body` on every task. It panics if a task did.
    pub(super) fn for_each<T: Send>(
        &mut self,
        tasks: impl Iterator<Item = T>,
        body: impl Fn(T) + Sync,
    ) {
        let tasks: Vec<_> = tasks.map(|task| Mutex::new(Some(task))).collect();
        let (next, has_panicked) = (AtomicUsize::new(0), AtomicBool::new(false));
        let work = || {
            while let Some(task) = tasks.get(next.fetch_add(1, Ordering::Relaxed)) {
                let run = || task.lock().into_iter().flat_map(|mut own| own.take()).for_each(&body);
                if catch_unwind(AssertUnwindSafe(run)).is_err() {
                    has_panicked.store(true, Ordering::Relaxed);
                }
            }
        };
        // SAFETY: helpers use it only under the read lock, and nothing unwinds before it is taken out.
        self.shared.set(Some(unsafe { std::mem::transmute::<Work, Work<'static>>(&work) }));
        self.start_round();
        work();
        self.shared.set(None);
        assert!(!has_panicked.into_inner(), "a task has panicked");
    }

    fn start_round(&self) {
        self.shared.round.fetch_add(1, Ordering::Release);
        self.helpers.iter().for_each(|helper| helper.thread().unpark());
    }
}

impl Shared {
    /// Spins, since to wake from a lock takes longer than the helpers' last tasks do.
    fn set(&self, work: Option<Work<'static>>) {
        loop {
            if let Ok(mut place) = self.work.try_write() {
                return *place = work;
            }
            thread::yield_now();
        }
    }

    fn help(&self) {
        while !self.is_over.load(Ordering::Acquire) {
            let round = self.round.load(Ordering::Acquire);
            self.work.read().unwrap_or_else(PoisonError::into_inner).inspect(|work| work());
            await_soon(|| {
                self.round.load(Ordering::Acquire) != round || self.is_over.load(Ordering::Acquire)
            });
        }
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        self.shared.is_over.store(true, Ordering::Release);
        self.start_round();
        self.helpers.drain(..).for_each(|helper| drop(helper.join()));
    }
}
