//! The choice of instruction set, made at run time.

use super::simd;
use std::sync::{LazyLock, Once};

#[derive(Clone, Copy, Debug)]
pub(super) enum InstructionSet {
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(simd::Avx512<true>),
    #[cfg(target_arch = "x86_64")]
    Avx512(simd::Avx512<false>),
    #[cfg(target_arch = "x86_64")]
    Avx2(simd::Avx2),
    #[cfg(target_arch = "aarch64")]
    NeonDotprod(simd::Neon<true>),
    #[cfg(target_arch = "aarch64")]
    Neon(simd::Neon<false>),
    Portable(simd::Portable),
}

/// Evaluates `$body` compiled for the kernel's instructions, with their `Simd` value as `$simd`.
macro_rules! with_simd {
    ($kernel:expr, |$simd:pat_param| $body:expr) => {{
        use $crate::cpu::kernel::InstructionSet;
        match $kernel.instructions {
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512Vnni(token) => with_simd!(@enable token, $simd, $body),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512(token) => with_simd!(@enable token, $simd, $body),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2(token) => with_simd!(@enable token, $simd, $body),
            #[cfg(target_arch = "aarch64")]
            InstructionSet::NeonDotprod(token) => with_simd!(@enable token, $simd, $body),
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
    pub has_fast_i16: bool,
    /// The same for 8-bit integers.
    pub has_fast_i8: bool,
    /// It multiplies the I8 GEMM's tiles.
    #[cfg(target_arch = "x86_64")]
    pub amx: Option<simd::Amx>,
}

/// Best first.
static AVAILABLE: LazyLock<Vec<Kernel>> = LazyLock::new(|| {
    let portable = Kernel {
        name: "portable",
        instructions: InstructionSet::Portable(simd::Portable),
        uses_subnormals: false,
        has_fast_i16: false,
        has_fast_i8: false,
        #[cfg(target_arch = "x86_64")]
        amx: None,
    };
    native_kernels().into_iter().chain([portable]).collect()
});

#[cfg(target_arch = "x86_64")]
fn native_kernels() -> Vec<Kernel> {
    let is_amd = std::arch::x86_64::__cpuid(0).ebx == u32::from_le_bytes(*b"Auth");
    let kernel = |name, instructions: Option<_>, uses_subnormals| {
        let instructions = instructions?;
        Some(Kernel {
            name,
            instructions,
            uses_subnormals,
            has_fast_i16: true,
            has_fast_i8: true,
            amx: None,
        })
    };
    let both_decoders = |names: [_; 2], instructions| {
        [is_amd, !is_amd].map(|uses| kernel(names[usize::from(uses)], instructions, uses))
    };
    let vnni = simd::Avx512::detect().map(InstructionSet::Avx512Vnni);
    let with_amx = kernel("amx", vnni, false).zip(simd::Amx::detect());
    let kernels = [
        &[with_amx.map(|(kernel, amx)| Kernel { amx: Some(amx), ..kernel })][..],
        &both_decoders(["avx512", "avx512-subnormal"], vnni),
        &[kernel("avx512bw", simd::Avx512::detect().map(InstructionSet::Avx512), false)],
        &both_decoders(["avx2", "avx2-subnormal"], simd::Avx2::detect().map(InstructionSet::Avx2)),
    ];
    kernels.concat().into_iter().flatten().collect()
}

#[cfg(target_arch = "aarch64")]
fn native_kernels() -> Vec<Kernel> {
    let kernel = |name, instructions: Option<_>, has_fast_i8| {
        let instructions = instructions?;
        Some(Kernel { name, instructions, uses_subnormals: true, has_fast_i16: false, has_fast_i8 })
    };
    let kernels = [
        kernel("neon-dotprod", simd::Neon::detect().map(InstructionSet::NeonDotprod), true),
        kernel("neon", simd::Neon::detect().map(InstructionSet::Neon), false),
    ];
    kernels.into_iter().flatten().collect()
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

    pub(super) fn has_amx(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        return self.amx.is_some();
        #[cfg(not(target_arch = "x86_64"))]
        false
    }

    /// Whether products of bytes are summed in I16, which leaves activations fewer than 8 bits.
    #[inline]
    pub(super) fn sums_bytes_in_i16(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        return matches!(self.instructions, InstructionSet::Avx512(_) | InstructionSet::Avx2(_));
        #[cfg(not(target_arch = "x86_64"))]
        false
    }
}

/// The kernels that this machine can run, best first.
pub(crate) fn kernel_names() -> Vec<&'static str> {
    AVAILABLE.iter().map(|kernel| kernel.name).collect()
}
