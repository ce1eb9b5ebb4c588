//! What the machine can do at best: read memory, and multiply and add in F32.

use candle_core::utils::barrier_pool;
use std::hint::black_box;

pub fn threads() -> usize {
    barrier_pool().n_workers() + 1
}

/// Defines `$name`, which runs `$body::<N>` compiled for the widest vectors at hand, with `N` as
/// the number of F32 lanes in them.
macro_rules! with_widest_vectors {
    (fn $name:ident($($arg:ident: $type:ty),*) -> $result:ty = $body:ident) => {
        fn $name($($arg: $type),*) -> $result {
            #[cfg(target_arch = "x86_64")]
            {
                #[target_feature(enable = "avx512f")]
                fn avx512($($arg: $type),*) -> $result {
                    $body::<16>($($arg),*)
                }
                #[target_feature(enable = "avx2,fma")]
                fn avx2($($arg: $type),*) -> $result {
                    $body::<8>($($arg),*)
                }
                if is_x86_feature_detected!("avx512f") {
                    // SAFETY: the CPU has the feature.
                    return unsafe { avx512($($arg),*) };
                }
                if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
                    // SAFETY: the CPU has the features.
                    return unsafe { avx2($($arg),*) };
                }
            }
            $body::<4>($($arg),*)
        }
    };
}

with_widest_vectors!(fn read(streams: &[&[[u32; 64]]]) -> u32 = read_in_turn);
with_widest_vectors!(fn multiply(factor: f32) -> usize = multiply_in_registers);

#[inline(always)]
fn read_in_turn<const LANES: usize>(streams: &[&[[u32; 64]]]) -> u32 {
    let mut sums = [0; LANES];
    for index in 0..streams[streams.len() - 1].len() {
        for stream in streams {
            for vector in stream[index].as_chunks::<LANES>().0 {
                for lane in 0..LANES {
                    sums[lane] ^= vector[lane];
                }
            }
        }
    }
    black_box(sums)[0]
}

/// Returns the number of operations.
#[inline(always)]
fn multiply_in_registers<const LANES: usize>(factor: f32) -> usize {
    const STEPS: usize = 1 << 20;
    const REGISTERS: usize = 12;
    let mut sums = black_box([[1f32; LANES]; REGISTERS]);
    for _ in 0..STEPS {
        for register in &mut sums {
            for sum in register {
                *sum = sum.mul_add(factor, factor);
            }
        }
    }
    black_box(sums);
    2 * STEPS * REGISTERS * LANES
}

/// Runs on every thread, and returns the number of operations of all.
pub fn run_multiplications() -> usize {
    let operations = std::sync::atomic::AtomicUsize::new(0);
    barrier_pool().execute(|_| {
        operations.fetch_add(multiply(black_box(0.5)), std::sync::atomic::Ordering::Relaxed);
    });
    operations.into_inner()
}

/// Memory to read, on huge pages as the layers' weights are.
pub struct Memory(memmap2::MmapMut);

impl Memory {
    pub fn new(bytes: usize) -> std::io::Result<Self> {
        let mut memory = memmap2::MmapMut::map_anon(bytes)?;
        #[cfg(target_os = "linux")]
        let _ = memory.advise(memmap2::Advice::HugePage);
        memory.fill(1);
        Ok(Self(memory))
    }

    /// Reads part `part` of `parts`, with each thread at `streams` places at once.
    pub fn read(&self, part: usize, parts: usize, streams: usize) {
        let all: &[[u32; 64]] = bytemuck::cast_slice(&self.0);
        let len = all.len() / parts / threads() / streams;
        barrier_pool().execute(|thread| {
            let mine = all.chunks(len).skip((part * threads() + thread) * streams).take(streams);
            black_box(read(&mine.collect::<Vec<_>>()));
        });
    }
}
