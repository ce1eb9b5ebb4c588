//! Overrides the choice of kernel, so that one machine can test every variant that it can run.

use std::cell::Cell;
use std::sync::LazyLock;

static FROM_ENVIRONMENT: LazyLock<Option<String>> =
    LazyLock::new(|| std::env::var("CANDLE_FP8_KERNEL").ok().filter(|name| !name.is_empty()));

thread_local! {
    static ON_THIS_THREAD: Cell<Option<&'static str>> = const { Cell::new(None) };
}

/// The variant that the caller asked for. A backend ignores the names of the other backend.
pub(crate) fn forced() -> Option<&'static str> {
    ON_THIS_THREAD.get().or(FROM_ENVIRONMENT.as_deref())
}

/// This thread's settings and then the environment's, for a backend whose settings add up.
#[cfg(feature = "cuda")]
pub(crate) fn all_forced() -> impl Iterator<Item = &'static str> {
    ON_THIS_THREAD.get().into_iter().chain(FROM_ENVIRONMENT.as_deref())
}

/// Runs `body` with the kernel variant `name` wherever that variant applies.
pub fn with_kernel<T>(name: &'static str, body: impl FnOnce() -> T) -> T {
    struct Restore(Option<&'static str>);
    impl Drop for Restore {
        fn drop(&mut self) {
            ON_THIS_THREAD.set(self.0);
        }
    }
    let _restore = Restore(ON_THIS_THREAD.replace(Some(name)));
    body()
}
