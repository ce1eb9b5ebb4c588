//! The peak of the process's anonymous memory. The kernel's own peak counts mapped files too, so
//! this one is sampled.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

const INTERVAL: Duration = Duration::from_millis(2);

/// What `body` returns, and the most bytes seen while it ran. Only Linux tells them.
pub fn during<T>(body: impl FnOnce() -> T) -> (T, Option<usize>) {
    let (running, finished) = channel::<()>();
    let sampler = std::thread::spawn(move || {
        let mut peak = anonymous_bytes()?;
        while finished.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
            peak = peak.max(anonymous_bytes()?);
        }
        Some(peak.max(anonymous_bytes()?))
    });
    let result = body();
    drop(running);
    (result, sampler.join().ok().flatten())
}

fn anonymous_bytes() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.split_once("RssAnon:")?.1.split_whitespace().next()?;
    Some(kibibytes.parse::<usize>().ok()? << 10)
}
