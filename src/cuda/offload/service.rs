//! The CPU's side of the mailbox: a thread that computes the experts that the GPU asks for.

use super::experts::HostExperts;
use super::host::HostMemory;
use crate::cpu::{self, Crew, await_soon};
use crate::cuda::abi::{self, MAILBOX_JOBS, MAILBOX_TOKENS, Mailbox, Pointer};
use candle_core::cuda::cudarc::driver::CudaContext;
use candle_core::{Error, Result, bail};
use half::bf16;
use std::mem::offset_of;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::thread::{self, JoinHandle};

/// The tokens follow the mailbox, and the results follow those.
const TOKENS_OFFSET: usize = size_of::<Mailbox>().next_multiple_of(256);

/// It must outlive the GPU's requests.
#[derive(Debug)]
pub(super) struct Service {
    shared: Arc<Shared>,
    /// The mailbox's address on the GPU.
    mapped: Pointer,
    thread: Option<JoinHandle<()>>,
}

#[derive(Debug)]
struct Shared {
    memory: HostMemory,
    results_offset: usize,
    layers: Vec<Arc<HostExperts>>,
    is_over: AtomicBool,
}

impl Service {
    /// `None` if the mailbox cannot be pinned.
    pub fn start(
        context: &Arc<CudaContext>,
        layers: &[Arc<HostExperts>],
        mut crew: Crew,
    ) -> Result<Option<Self>> {
        let widest = layers.iter().map(|layer| layer.hidden()).max().unwrap_or(0);
        let row_bytes = (widest * size_of::<bf16>()).next_multiple_of(256);
        let results_offset = TOKENS_OFFSET + MAILBOX_TOKENS * row_bytes;
        let memory = HostMemory::zeros(context, results_offset + MAILBOX_JOBS * row_bytes, true)?;
        let Some(mapped) = memory.mapped else { return Ok(None) };
        let shared = Arc::new(Shared {
            memory,
            results_offset,
            layers: layers.into(),
            is_over: false.into(),
        });
        let (own, builder) =
            (shared.clone(), thread::Builder::new().name("candle-fp8-experts".into()));
        let thread = builder.spawn(move || own.serve(&mut crew)).map_err(Error::wrap)?;
        Ok(Some(Self { shared, mapped, thread: Some(thread) }))
    }

    /// Only its addresses are set.
    pub fn args(&self) -> abi::CpuExperts {
        abi::CpuExperts {
            mailbox: self.mapped,
            tokens: self.mapped + TOKENS_OFFSET as Pointer,
            results: self.mapped + self.shared.results_offset as Pointer,
            ..Default::default()
        }
    }

    /// Says that requests will come soon. Fails if an earlier one has.
    pub fn wake(&self) -> Result<()> {
        self.thread.iter().for_each(|thread| thread.thread().unpark());
        if self.shared.word(offset_of!(Mailbox, has_failed)).load(Ordering::Relaxed) != 0 {
            bail!(
                "the CPU failed to compute an expert, or did not answer for ten seconds; \
                 `Offload::set_budget` starts it anew"
            )
        }
        Ok(())
    }
}

impl Shared {
    fn at<T>(&self, offset: usize) -> *mut T {
        self.memory.bytes.as_ptr().wrapping_add(offset).cast_mut().cast()
    }

    fn word(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: these words of the mailbox are only ever accessed whole, and atomically.
        unsafe { AtomicU32::from_ptr(self.at(offset)) }
    }

    fn serve(&self, crew: &mut Crew) {
        let (asked, answered) =
            (self.word(offset_of!(Mailbox, asked)), self.word(offset_of!(Mailbox, answered)));
        loop {
            let (last, is_over) =
                (answered.load(Ordering::Relaxed), || self.is_over.load(Ordering::Relaxed));
            await_soon(|| asked.load(Ordering::Relaxed) != last || is_over());
            if is_over() {
                return;
            }
            let request = asked.load(Ordering::Acquire);
            if catch_unwind(AssertUnwindSafe(|| self.answer(crew))).is_err() {
                self.word(offset_of!(Mailbox, has_failed)).store(1, Ordering::Relaxed);
            }
            answered.store(request, Ordering::Release);
        }
    }

    fn answer(&self, crew: &mut Crew) {
        // SAFETY: the memory has room for these rows of the widest layer, and the GPU leaves all of
        // it alone until it has the answer.
        let (Mailbox { job_count, jobs, .. }, layer, tokens, results) = unsafe {
            let mailbox = self.at::<Mailbox>(0).read_volatile();
            let layer = &self.layers[mailbox.layer as usize];
            let tokens =
                std::slice::from_raw_parts(self.at(TOKENS_OFFSET), MAILBOX_TOKENS * layer.hidden());
            let results = std::slice::from_raw_parts_mut(
                self.at(self.results_offset),
                MAILBOX_JOBS * layer.hidden(),
            );
            (mailbox, layer, tokens, results)
        };
        let jobs = jobs[..job_count as usize].iter().zip(results.chunks_mut(layer.hidden()));
        let jobs = jobs.map(|(job, out)| {
            let token = &tokens[job.token as usize * layer.hidden()..][..layer.hidden()];
            layer.cpu_job(job.expert as usize, (token, job.factor), out)
        });
        cpu::run_experts(
            crew,
            &mut jobs.collect::<Option<Vec<_>>>().expect("the layer suits the CPU"),
        );
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.shared.is_over.store(true, Ordering::Relaxed);
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}
