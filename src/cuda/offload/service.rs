//! The CPU's side of the mailbox: a thread that computes the experts that the GPU asks for.

use super::balance::Balance;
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
use std::time::{Duration, Instant};

/// After the mailbox come the tokens, the results, and the CPU's share for each pool.
const TOKENS_OFFSET: usize = size_of::<Mailbox>().next_multiple_of(256);

/// Other programs may have had the cores when the CPU was timed, so while layers run it is timed
/// again. The pause doubles from the first of these to the second.
const PAUSES: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(16)];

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
    shares_offset: usize,
    layers: Vec<Arc<HostExperts>>,
    /// Since the CPU was last timed.
    has_run: AtomicBool,
    is_over: AtomicBool,
}

impl Service {
    /// `None` if the mailbox cannot be pinned. Each pool has `share`, or the most that its balance finds.
    pub fn start(
        context: &Arc<CudaContext>,
        layers: &[Arc<HostExperts>],
        share: f32,
        balances: Vec<Balance>,
    ) -> Result<Option<Self>> {
        let widest = layers.iter().map(|layer| layer.hidden()).max().unwrap_or(0);
        let row_bytes = (widest * size_of::<bf16>()).next_multiple_of(256);
        let results_offset = TOKENS_OFFSET + MAILBOX_TOKENS * row_bytes;
        let shares_offset = results_offset + MAILBOX_JOBS * row_bytes;
        let memory =
            HostMemory::zeros(context, shares_offset + size_of::<f32>() * layers.len(), true)?;
        let Some(mapped) = memory.mapped else { return Ok(None) };
        let shared = Arc::new(Shared {
            memory,
            results_offset,
            shares_offset,
            layers: layers.into(),
            has_run: false.into(),
            is_over: false.into(),
        });
        (0..layers.len()).for_each(|pool| shared.raise_share(pool, share));
        let mut crew = Crew::new();
        shared.rebalance(&balances, &mut crew)?;
        let (own, builder) =
            (shared.clone(), thread::Builder::new().name("candle-fp8-experts".into()));
        let thread = builder.spawn(move || own.serve(&balances, &mut crew)).map_err(Error::wrap)?;
        Ok(Some(Self { shared, mapped, thread: Some(thread) }))
    }

    /// Only its addresses are set.
    pub fn args(&self, pool: usize) -> abi::CpuExperts {
        abi::CpuExperts {
            mailbox: self.mapped,
            tokens: self.mapped + TOKENS_OFFSET as Pointer,
            results: self.mapped + self.shared.results_offset as Pointer,
            share: self.mapped + self.shared.share_offset(pool) as Pointer,
            ..Default::default()
        }
    }

    /// Says that requests will come soon. Fails if an earlier one has.
    pub fn wake(&self) -> Result<()> {
        self.shared.has_run.store(true, Ordering::Relaxed);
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

    fn share_offset(&self, pool: usize) -> usize {
        self.shares_offset + size_of::<f32>() * pool
    }

    fn raise_share(&self, pool: usize, share: f32) {
        let word = self.word(self.share_offset(pool));
        let highest = share.max(f32::from_bits(word.load(Ordering::Relaxed)));
        word.store(highest.to_bits(), Ordering::Relaxed);
    }

    fn rebalance(&self, balances: &[Balance], crew: &mut Crew) -> Result<()> {
        for balance in balances {
            self.raise_share(balance.pool, balance.cpu_share(crew)?);
        }
        Ok(())
    }

    fn serve(&self, balances: &[Balance], crew: &mut Crew) {
        let (asked, answered) =
            (self.word(offset_of!(Mailbox, asked)), self.word(offset_of!(Mailbox, answered)));
        let (mut timed, mut pause) = (Instant::now(), PAUSES[0]);
        loop {
            let (last, is_over) =
                (answered.load(Ordering::Relaxed), || self.is_over.load(Ordering::Relaxed));
            let is_due = || self.has_run.load(Ordering::Relaxed) && timed.elapsed() > pause;
            await_soon(|| asked.load(Ordering::Relaxed) != last || is_over() || is_due());
            if is_over() {
                return;
            }
            let request = asked.load(Ordering::Acquire);
            let work = || {
                if request != last {
                    self.answer(crew);
                    return Ok(());
                }
                self.has_run.store(false, Ordering::Relaxed);
                (timed, pause) = (Instant::now(), PAUSES[1].min(2 * pause));
                self.rebalance(balances, crew)
            };
            if !matches!(catch_unwind(AssertUnwindSafe(work)), Ok(Ok(()))) {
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
