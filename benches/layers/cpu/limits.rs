//! What the machine can do at best: read memory, and multiply and add in F32.

use candle_core::utils::barrier_pool;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
use std::cell::Cell;
use std::hint::black_box;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

type Line = [u64; 8];

pub fn threads() -> usize {
    barrier_pool().n_workers() + 1
}

/// Runs on every thread, and returns the number of operations of all.
pub fn run_multiplications() -> usize {
    let operations = AtomicUsize::new(0);
    barrier_pool().execute(|_| {
        operations.fetch_add(multiply(black_box(0.5)), Ordering::Relaxed);
    });
    operations.into_inner()
}

/// In the widest vectors at hand. Intrinsics, since the compiler does not reliably find them.
fn multiply(factor: f32) -> usize {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512f")]
        fn avx512(factor: f32) -> usize {
            in_registers(_mm512_set1_ps(factor), |a, b| _mm512_fmadd_ps(a, b, b))
        }
        #[target_feature(enable = "avx,fma")]
        fn avx2(factor: f32) -> usize {
            in_registers(_mm256_set1_ps(factor), |a, b| _mm256_fmadd_ps(a, b, b))
        }
        if is_x86_feature_detected!("avx512f") {
            // SAFETY: the CPU has the feature.
            return unsafe { avx512(factor) };
        }
        if is_x86_feature_detected!("avx") && is_x86_feature_detected!("fma") {
            // SAFETY: the CPU has the features.
            return unsafe { avx2(factor) };
        }
    }
    #[cfg(target_arch = "aarch64")]
    if std::arch::is_aarch64_feature_detected!("neon") {
        use std::arch::aarch64::{vdupq_n_f32, vfmaq_f32};
        // SAFETY: the CPU has the feature.
        return unsafe { in_registers(vdupq_n_f32(factor), |a, b| vfmaq_f32(a, b, b)) };
    }
    in_registers([factor; 4], |a, b| std::array::from_fn(|lane| a[lane] * b[lane] + b[lane]))
}

/// Returns the number of operations.
#[inline(always)]
fn in_registers<V: Copy>(factor: V, mul_add: impl Fn(V, V) -> V) -> usize {
    const STEPS: usize = 1 << 20;
    const REGISTERS: usize = 12;
    let mut sums = [(); REGISTERS].map(|()| black_box(factor));
    for _ in 0..STEPS {
        for sum in &mut sums {
            *sum = mul_add(*sum, factor);
        }
    }
    black_box(sums.into_iter().reduce(mul_add));
    2 * STEPS * REGISTERS * size_of::<V>() / size_of::<f32>()
}

/// Memory to read, on huge pages as the layers' weights are.
pub struct Memory {
    bytes: memmap2::MmapMut,
    next_part: Cell<usize>,
}

impl Memory {
    const PARTS: usize = 8;

    pub fn new(bytes: usize) -> std::io::Result<Self> {
        let mut bytes = memmap2::MmapMut::map_anon(bytes)?;
        #[cfg(target_os = "linux")]
        let _ = bytes.advise(memmap2::Advice::HugePage);
        bytes.fill(1);
        Ok(Self { bytes, next_part: Cell::new(0) })
    }

    /// Bytes a second just now, with whichever number of streams a thread does best.
    pub fn bandwidth(&self) -> f64 {
        self.rate::<1>().max(self.rate::<2>()).max(self.rate::<4>())
    }

    fn rate<const STREAMS: usize>(&self) -> f64 {
        let part = self.next_part.replace((self.next_part.get() + 1) % Self::PARTS);
        let all: &[Line] = bytemuck::cast_slice(&self.bytes);
        // Odd, or the streams would meet in the same sets of the cache.
        let len = (all.len() / Self::PARTS / threads() / STREAMS - 100) | 1;
        let start = Instant::now();
        barrier_pool().execute(|thread| {
            let first = (part * threads() + thread) * STREAMS;
            read::<STREAMS>(std::array::from_fn(|stream| &all[(first + stream) * len..][..len]));
        });
        (threads() * STREAMS * len * size_of::<Line>()) as f64 / start.elapsed().as_secs_f64()
    }
}

/// One word brings in its whole line, so the width of the vectors plays no part.
fn read<const STREAMS: usize>(streams: [&[Line]; STREAMS]) {
    let mut sum = 0;
    for index in 0..streams[0].len() {
        for stream in streams {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: every x86-64 CPU has the instruction, and it faults on no address.
            unsafe {
                _mm_prefetch::<_MM_HINT_T0>(stream.as_ptr().wrapping_add(index + 64).cast());
            }
            sum ^= stream[index][0];
        }
    }
    black_box(sum);
}
