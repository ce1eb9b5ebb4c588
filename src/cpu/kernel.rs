//! The choice of instruction set, made at run time.

use super::simd;
use std::sync::{LazyLock, Once};

#[derive(Clone, Copy, Debug)]
pub(super) enum InstructionSet {
    #[cfg(target_arch = "x86_64")]
    Avx512(simd::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(simd::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(simd::Neon),
    Portable(simd::Portable),
}

/// Evaluates `$body` compiled for the kernel's instructions, with their `Simd` value as `$simd`.
macro_rules! with_simd {
    ($kernel:expr, |$simd:pat_param| $body:expr) => {{
        use $crate::cpu::kernel::InstructionSet;
        match $kernel.instructions {
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512(token) => with_simd!(@enable token, $simd, $body),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2(token) => with_simd!(@enable token, $simd, $body),
            #[cfg(target_arch = "aarch64")]
            InstructionSet::Neon(token) => with_simd!(@enable token, $simd, $body),
            InstructionSet::Portable(token) => with_simd!(@enable token, $simd, $body),
        }
    }};
    (@enable $token:ident, $simd:pat_param, $body:expr) => {
        $crate::cpu::simd::Simd::enable($token, #[inline(always)] || {
            let $simd = $token;
            $body
        })
    };
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Kernel {
    name: &'static str,
    pub instructions: InstructionSet,
    /// Whether E4M3 is decoded by moving its bits into an F32, which makes its smallest values
    /// subnormal. That is twice as fast as going through F16, but Intel's cores stall on them.
    pub uses_subnormals: bool,
    /// Whether 16-bit integers multiply faster than F32.
    pub has_fast_integers: bool,
}

/// Best first.
static AVAILABLE: LazyLock<Vec<Kernel>> = LazyLock::new(|| {
    let portable = Kernel {
        name: "portable",
        instructions: InstructionSet::Portable(simd::Portable),
        uses_subnormals: false,
        has_fast_integers: false,
    };
    native_kernels().into_iter().chain([portable]).collect()
});

#[cfg(target_arch = "x86_64")]
fn native_kernels() -> Vec<Kernel> {
    let is_amd = std::arch::x86_64::__cpuid(0).ebx == u32::from_le_bytes(*b"Auth");
    let sets = [
        (simd::Avx512::detect().map(InstructionSet::Avx512), ["avx512", "avx512-subnormal"]),
        (simd::Avx2::detect().map(InstructionSet::Avx2), ["avx2", "avx2-subnormal"]),
    ];
    let both_decoders = |(instructions, names): (Option<_>, [_; 2])| {
        let instructions = instructions?;
        Some([is_amd, !is_amd].map(|uses_subnormals| {
            let name = names[usize::from(uses_subnormals)];
            Kernel { name, instructions, uses_subnormals, has_fast_integers: true }
        }))
    };
    sets.into_iter().filter_map(both_decoders).flatten().collect()
}

#[cfg(target_arch = "aarch64")]
fn native_kernels() -> Vec<Kernel> {
    Vec::from_iter(simd::Neon::detect().map(|neon| Kernel {
        name: "neon",
        instructions: InstructionSet::Neon(neon),
        uses_subnormals: true,
        has_fast_integers: false,
    }))
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn native_kernels() -> Vec<Kernel> {
    Vec::new()
}

impl Kernel {
    /// The kernel that the calling thread asked for, or else the best.
    pub(super) fn current() -> Self {
        static LOGGED: Once = Once::new();
        let forced = crate::variant::forced();
        let kernel = *AVAILABLE.iter().find(|k| Some(k.name) == forced).unwrap_or(&AVAILABLE[0]);
        LOGGED
            .call_once(|| tracing::info!("candle-fp8 uses its {} kernels on the CPU", kernel.name));
        kernel
    }

    /// Whether 8-bit integers multiply faster than 16-bit ones.
    pub(super) fn has_vnni(self) -> bool {
        fn of<S: simd::Simd>(_: S) -> bool {
            S::HAS_VNNI
        }
        with_simd!(self, |simd| of(simd))
    }
}

/// The kernels that this machine can run, best first.
pub(crate) fn kernel_names() -> Vec<&'static str> {
    AVAILABLE.iter().map(|kernel| kernel.name).collect()
}
