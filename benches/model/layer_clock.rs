//! Adds up the time inside the crate's layers, by listening to their `tracing` spans.

use anyhow::{Result, anyhow};
use candle_core::Device;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

#[derive(Clone)]
pub struct LayerClock {
    device: Device,
    /// `None` while nothing is measured.
    log: Arc<Mutex<Option<Log>>>,
}

#[derive(Default)]
struct Log {
    depth: usize,
    /// The start and the end of each outermost span.
    marks: Vec<Result<Mark>>,
}

/// A point on the device's timeline. Making one does not wait for the device.
enum Mark {
    Host(Instant),
    #[cfg(feature = "cuda")]
    Cuda(candle_core::cuda::cudarc::driver::CudaEvent),
}

impl Mark {
    fn now(device: &Device) -> Result<Self> {
        match device {
            #[cfg(feature = "cuda")]
            Device::Cuda(device) => {
                use candle_core::cuda::cudarc::driver::sys::CUevent_flags;
                let timed = Some(CUevent_flags::CU_EVENT_DEFAULT);
                Ok(Self::Cuda(device.cuda_stream().record_event(timed)?))
            }
            _ => Ok(Self::Host(Instant::now())),
        }
    }

    fn seconds(span: &[Self]) -> Result<f64> {
        match span {
            [Self::Host(start), Self::Host(end)] => Ok((*end - *start).as_secs_f64()),
            #[cfg(feature = "cuda")]
            [Self::Cuda(start), Self::Cuda(end)] => Ok(f64::from(start.elapsed_ms(end)?) / 1e3),
            _ => Err(anyhow!("a span has no end")),
        }
    }
}

impl LayerClock {
    /// Layers make their spans as they load, so this must come first.
    pub fn install(device: &Device) -> Result<Self> {
        let clock = Self { device: device.clone(), log: Arc::default() };
        tracing::subscriber::set_global_default(clock.clone())?;
        Ok(clock)
    }

    /// What `body` returns, and the seconds that it spent in layers.
    pub fn measure<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
        *self.log() = Some(Log::default());
        let result = body();
        let marks = self.log().take().unwrap_or_default().marks;
        let marks = marks.into_iter().collect::<Result<Vec<_>>>()?;
        Ok((result?, marks.chunks(2).map(Mark::seconds).sum::<Result<_>>()?))
    }

    fn log(&self) -> MutexGuard<'_, Option<Log>> {
        self.log.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn step(&self, change: isize) {
        let Some(log) = &mut *self.log() else { return };
        let before = log.depth;
        log.depth = before.saturating_add_signed(change);
        if before == 0 || log.depth == 0 {
            log.marks.push(Mark::now(&self.device));
        }
    }
}

impl Subscriber for LayerClock {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_span() && metadata.target().starts_with("candle_fp8")
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn enter(&self, _: &Id) {
        self.step(1);
    }

    fn exit(&self, _: &Id) {
        self.step(-1);
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn event(&self, _: &Event<'_>) {}
}
