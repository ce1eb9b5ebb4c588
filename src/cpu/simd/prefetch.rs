//! Hints that fetch memory before it is needed.

use super::Line;

/// Prefetches the cache line that lies `lines` past the start of `place`. Any address is safe.
#[inline(always)]
pub(in crate::cpu) fn prefetch<T>(place: *const T, lines: usize) {
    hint::<true>(place.cast::<Line>().wrapping_add(lines));
}

/// [`prefetch`] into the L2 cache only, so that it evicts nothing from L1.
#[inline(always)]
pub(in crate::cpu) fn prefetch_l2<T>(place: *const T, lines: usize) {
    hint::<false>(place.cast::<Line>().wrapping_add(lines));
}

#[inline(always)]
fn hint<const L1: bool>(address: *const Line) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has the instruction, and it faults on no address.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        match L1 {
            true => _mm_prefetch::<_MM_HINT_T0>(address.cast()),
            false => _mm_prefetch::<_MM_HINT_T1>(address.cast()),
        }
    }
    let _ = address;
}

/// Memory that is fetched a little at a time, between pieces of other work. A core has room for only
/// so many fetches, so all at once would stall it.
pub(in crate::cpu) struct Upcoming<'a> {
    bytes: &'a [u8],
    lines_a_step: usize,
}

impl<'a> Upcoming<'a> {
    #[inline(always)]
    pub(in crate::cpu) fn new(bytes: &'a [u8], steps: usize) -> Self {
        Self { bytes, lines_a_step: bytes.len().div_ceil(steps * size_of::<Line>()) }
    }

    #[inline(always)]
    pub(in crate::cpu) fn fetch_some(&mut self) {
        for _ in 0..self.lines_a_step {
            prefetch_l2(self.bytes.as_ptr(), 0);
            self.bytes = self.bytes.get(size_of::<Line>()..).unwrap_or(self.bytes);
        }
    }
}
