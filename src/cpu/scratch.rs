//! Buffers that a thread keeps between calls, as page faults on a new one can cost as much as a matmul.

use super::simd::{LANES, Lanes, Line};
use std::cell::RefCell;
use std::ops::{Deref, DerefMut, Range};

/// 32 MiB of F32. A larger buffer is freed after use.
const LARGEST_KEPT: usize = (1 << 23) + LANES;

thread_local! {
    static IDLE: RefCell<Vec<Vec<f32>>> = const { RefCell::new(Vec::new()) };
}

pub(crate) struct Scratch {
    buffer: Vec<f32>,
    used: Range<usize>,
}

impl Scratch {
    /// `len` values that start on a cache line, left as the last user had them.
    pub(crate) fn new(len: usize) -> Self {
        let idle = IDLE.try_with(|idle| idle.borrow_mut().pop()).ok().flatten();
        let buffer = idle.filter(|buffer| buffer.len() >= len + LANES);
        let buffer = buffer.unwrap_or_else(|| vec![0.; len.next_power_of_two() + LANES]);
        let start = buffer.as_ptr().addr().wrapping_neg() % size_of::<Line>() / size_of::<f32>();
        Self { buffer, used: start..start + len }
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if self.buffer.len() <= LARGEST_KEPT {
            let _ = IDLE.try_with(|idle| idle.borrow_mut().push(std::mem::take(&mut self.buffer)));
        }
    }
}

impl Deref for Scratch {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.buffer[self.used.clone()]
    }
}

impl DerefMut for Scratch {
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.buffer[self.used.clone()]
    }
}

/// Several runs of vectors in one [`Scratch`].
pub(super) struct Buffers<const N: usize> {
    scratch: Scratch,
    lens: [usize; N],
}

impl<const N: usize> Buffers<N> {
    pub(super) fn new(lens: [usize; N]) -> Self {
        Self { scratch: Scratch::new(lens.iter().sum::<usize>() * LANES), lens }
    }

    pub(super) fn split(&mut self) -> [&mut [Lanes]; N] {
        let mut rest = self.scratch.as_chunks_mut().0;
        self.lens.map(|len| rest.split_off_mut(..len).unwrap_or_default())
    }
}
