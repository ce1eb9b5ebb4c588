//! Intel's tile unit (AMX), which multiplies 16 x 64 bytes by 64 x 16 in one instruction.

use super::{LANES, Line};
use std::arch::asm;
use std::arch::x86_64::__cpuid_count;
use std::marker::PhantomData;

/// The rows of a tile register. Each is a [`Line`].
pub(in crate::cpu) const TILE_ROWS: usize = 16;

/// A value of this type proves that this process may use the unit.
#[derive(Clone, Copy, Debug)]
pub(in crate::cpu) struct Amx(());

impl Amx {
    pub(in crate::cpu) fn detect() -> Option<Self> {
        const TILE_AND_INT8: u32 = 0b11 << 24;
        let has_unit = is_x86_feature_detected!("avx512f")
            && __cpuid_count(7, 0).edx & TILE_AND_INT8 == TILE_AND_INT8;
        (has_unit && is_permitted()).then_some(Self(()))
    }

    /// Gives all eight registers their full size, until the result is dropped.
    pub(in crate::cpu) fn configure(self) -> Tiles {
        #[repr(C, align(64))]
        struct Config {
            palette: [u8; 16],
            row_bytes: [u16; 16],
            rows: [u8; 16],
        }
        let mut config = Config { palette: [0; 16], row_bytes: [0; 16], rows: [0; 16] };
        config.palette[0] = 1;
        config.row_bytes[..8].fill(size_of::<Line>() as u16);
        config.rows[..8].fill(TILE_ROWS as u8);
        // SAFETY: `self` proves the instruction, and this is a valid configuration.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &raw const config, options(nostack, readonly)) };
        Tiles(PhantomData)
    }
}

/// Linux saves the tile registers only for a process that has asked for them.
#[cfg(target_os = "linux")]
fn is_permitted() -> bool {
    const REQUEST_PERMISSION: libc::c_long = 0x1023;
    const TILE_DATA: libc::c_long = 18;
    // SAFETY: this request takes no pointer.
    unsafe { libc::syscall(libc::SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0 }
}

#[cfg(not(target_os = "linux"))]
fn is_permitted() -> bool {
    false
}

/// This thread's tile registers. The compiler never uses them, so they keep their values between calls.
pub(in crate::cpu) struct Tiles(PhantomData<*const ()>);

impl Tiles {
    /// Loads 16 rows of 128 I8 into the registers 4 and 5. The rows begin `stride` words apart.
    #[inline(always)]
    pub(in crate::cpu) fn load_rows(&self, words: &[u32], stride: usize) {
        assert!(words.len() >= (TILE_ROWS - 1) * stride + 2 * LANES);
        // SAFETY: the registers are configured, and `words` has all rows.
        unsafe {
            asm!(
                "tileloadd tmm4, [{rows} + {stride}]",
                "tileloadd tmm5, [{rows} + {stride} + 64]",
                rows = in(reg) words.as_ptr(),
                stride = in(reg) 4 * stride,
                options(nostack, readonly, preserves_flags),
            )
        }
    }

    /// Starts the I32 products of those rows with each lane of `lines`, which is 128 U8.
    #[inline(always)]
    pub(in crate::cpu) fn multiply<const SUMS: usize>(&self, lines: &[Line; 2 * TILE_ROWS]) {
        const { assert!(SUMS < 4) };
        // SAFETY: the registers are configured, and `lines` fills two.
        unsafe {
            asm!(
                "tilezero tmm{sums}",
                "tileloadd tmm6, [{lines} + {stride}]",
                "tileloadd tmm7, [{lines} + {stride} + 1024]",
                "tdpbsud tmm{sums}, tmm4, tmm6",
                "tdpbsud tmm{sums}, tmm5, tmm7",
                sums = const SUMS,
                lines = in(reg) lines,
                stride = in(reg) size_of::<Line>(),
                options(nostack, readonly, preserves_flags),
            )
        }
    }

    /// Waits for those products, and stores a line for each row.
    #[inline(always)]
    pub(in crate::cpu) fn store<const SUMS: usize>(&self, sums: &mut [Line; TILE_ROWS]) {
        const { assert!(SUMS < 4) };
        // SAFETY: the registers are configured, and `sums` is as large as one.
        unsafe {
            asm!(
                "tilestored [{to} + {stride}], tmm{sums}",
                sums = const SUMS,
                to = in(reg) sums,
                stride = in(reg) size_of::<Line>(),
                options(nostack, preserves_flags),
            )
        }
    }
}

impl Drop for Tiles {
    fn drop(&mut self) {
        // SAFETY: `self` proves the instruction.
        unsafe { asm!("tilerelease", options(nostack, nomem, preserves_flags)) }
    }
}
