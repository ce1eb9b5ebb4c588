//! Buffers that a thread keeps between calls. Fresh pages can cost as much as the product itself.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};

/// 32 MiB of F32. A larger buffer is freed after use.
const LARGEST_KEPT: usize = 1 << 23;

thread_local! {
    static IDLE: RefCell<Vec<Vec<f32>>> = const { RefCell::new(Vec::new()) };
}

pub(super) struct Scratch {
    buffer: Vec<f32>,
    len: usize,
}

impl Scratch {
    /// `len` values, left as the last user had them.
    pub(super) fn new(len: usize) -> Self {
        let idle = IDLE.try_with(|idle| idle.borrow_mut().pop()).ok().flatten();
        let buffer = idle.filter(|buffer| buffer.len() >= len);
        Self { buffer: buffer.unwrap_or_else(|| vec![0.; len.next_power_of_two()]), len }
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
        &self.buffer[..self.len]
    }
}

impl DerefMut for Scratch {
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.buffer[..self.len]
    }
}
