//! Moves the memory that a capture allocated into one buffer.
//!
//! The driver has already let tensors that are not alive together share addresses, so its layout
//! stays, less the gaps.

use crate::cuda::abi::Pointer;
use std::ops::Range;

/// What the driver gives allocations.
const ALIGNMENT: Pointer = 512;

pub(super) struct Relocation {
    /// The spans of the first capture, each with its offset in the buffer.
    first: Vec<(Range<Pointer>, Pointer)>,
    second: Vec<(Range<Pointer>, Pointer)>,
}

impl Relocation {
    /// From the allocations of two captures of the same work.
    pub fn new(first: &[Range<Pointer>], second: &[Range<Pointer>]) -> Self {
        Self { first: packed(first), second: packed(second) }
    }

    pub fn bytes(&self) -> usize {
        self.first.last().map_or(0, |(span, offset)| offset + (span.end - span.start)) as usize
    }

    /// The value of an argument that is `first` in one capture and `second` in the other, if the
    /// buffer is at `base`. `None` if they differ and are no addresses.
    pub fn apply(&self, first: u64, second: u64, base: Pointer) -> Option<u64> {
        if first == second {
            return Some(first);
        }
        offset_in(&self.second, second).and(offset_in(&self.first, first)).map(|at| base + at)
    }
}

fn packed(allocations: &[Range<Pointer>]) -> Vec<(Range<Pointer>, Pointer)> {
    let mut sorted = allocations.to_vec();
    sorted.sort_by_key(|allocation| allocation.start);
    let mut spans = Vec::<(Range<Pointer>, Pointer)>::new();
    for Range { start, end } in sorted {
        let (start, end) = (start - start % ALIGNMENT, end.next_multiple_of(ALIGNMENT));
        match spans.last_mut() {
            Some((span, _)) if start <= span.end => span.end = span.end.max(end),
            Some(&mut (ref span, offset)) => {
                let offset = offset + (span.end - span.start);
                spans.push((start..end, offset));
            }
            None => spans.push((start..end, 0)),
        }
    }
    spans
}

/// An address may point just past its allocation.
fn offset_in(spans: &[(Range<Pointer>, Pointer)], address: Pointer) -> Option<Pointer> {
    let (span, offset) = spans.get(spans.partition_point(|(span, _)| span.end < address))?;
    Some(offset + address.checked_sub(span.start)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_addresses_move() {
        let at = |base: u64| [base..base + 100, base + 4096..base + 5000, base..base + 600];
        let (one, other, buffer) = (1 << 20, 2 << 20, 7 << 20);
        let relocation = Relocation::new(&at(one), &at(other));
        assert_eq!(relocation.bytes(), 2048);
        let moved = |offset| relocation.apply(one + offset, other + offset, buffer);
        let offsets = [0, 599, 4096, 5120].map(|offset| moved(offset).map(|at| at - buffer));
        assert_eq!(offsets, [0, 599, 1024, 2048].map(Some));
        // A size that happens to look like an address.
        assert_eq!(relocation.apply(one, one, buffer), Some(one));
        assert_eq!((moved(2000), relocation.apply(one, 5, buffer)), (None, None));
    }
}
