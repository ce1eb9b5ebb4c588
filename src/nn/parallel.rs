//! Loads a GPU's layers on several threads.

use candle_core::{Device, Result};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::thread;

/// Each thread holds one layer's weights on the host.
const MOST_THREADS: usize = 8;

/// Calls `load` for each of a model's `count` layers. For a GPU it loads up to eight at a time, so
/// that reading, copying and packing overlap.
///
/// `done` is called on this thread after each layer. An error is that of the first layer that fails.
pub fn load_layers<T: Send>(
    count: usize,
    device: &Device,
    load: impl Fn(usize) -> Result<T> + Sync,
    mut done: impl FnMut(),
) -> Result<Vec<T>> {
    // The CPU packs each layer on all threads already, and its peak memory would grow.
    if device.is_cpu() {
        return (0..count).map(|index| load(index).inspect(|_| done())).collect();
    }
    // The other threads' streams do not wait for what this one has queued.
    device.synchronize()?;
    let threads =
        thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS).min(count);
    let (next, (sender, receiver)) = (AtomicUsize::new(0), mpsc::channel());
    let subscriber = tracing::dispatcher::get_default(Clone::clone);
    let work = |sender: mpsc::Sender<_>| {
        let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        for index in indices.take_while(|&index| index < count) {
            // A thread's stream is its own, and any thread may use the layer next. After a failure
            // too, since the driver can hang if a thread ends with work queued.
            let (layer, drained) = (load(index), device.synchronize());
            let layer = layer.and_then(|layer| drained.map(|()| layer));
            if layer.is_err() {
                next.store(count, Ordering::Relaxed);
            }
            let _ = sender.send((index, layer));
        }
    };
    let mut layers: Vec<(usize, Result<T>)> = thread::scope(|scope| {
        for sender in vec![sender; threads] {
            scope.spawn(|| tracing::dispatcher::with_default(&subscriber, || work(sender)));
        }
        receiver.iter().inspect(|(_, layer)| layer.iter().for_each(|_| done())).collect()
    });
    layers.sort_by_key(|&(index, _)| index);
    layers.into_iter().map(|(_, layer)| layer).collect()
}
