//! The output matrix of a matmul, which all threads write to at once.

use crate::cpu::simd::{LANES, Lanes, Simd, prefetch_l2};
use std::marker::PhantomData;

/// A thread's share is some columns of some rows, which `split_at_mut` cannot hand out.
pub(super) struct Output<'a> {
    start: *mut f32,
    len: usize,
    width: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: the only access is `write`, whose callers keep to their own elements.
unsafe impl Sync for Output<'_> {}

impl<'a> Output<'a> {
    pub(super) fn new(values: &'a mut [f32], width: usize) -> Self {
        Self { start: values.as_mut_ptr(), len: values.len(), width, borrow: PhantomData }
    }

    /// Fetches the line that a write will need.
    #[inline(always)]
    pub(super) fn prefetch(&self, row: usize, col: usize) {
        prefetch_l2(self.start.wrapping_add(row * self.width + col), 0);
    }

    /// Writes as many of `values` as the row has room for.
    ///
    /// # Safety
    /// No other thread may write these elements.
    #[inline(always)]
    pub(super) unsafe fn write<S: Simd>(&self, simd: S, row: usize, col: usize, values: S::Vector) {
        // Inlined, it merges with the usual case into one call of `memcpy`.
        #[inline(never)]
        fn write_part(out: &mut [f32], values: Lanes) {
            out.copy_from_slice(&values[..out.len()]);
        }
        let (first, len) = (row * self.width + col, LANES.min(self.width - col));
        assert!(first + len <= self.len);
        // SAFETY: the range is within the borrowed slice, and the caller has it to itself.
        let out = unsafe { std::slice::from_raw_parts_mut(self.start.add(first), len) };
        match out.first_chunk_mut() {
            Some(whole) => *whole = simd.to_lanes(values),
            None => write_part(out, simd.to_lanes(values)),
        }
    }
}
