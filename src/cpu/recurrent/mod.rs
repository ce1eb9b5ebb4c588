//! The kernels of recurrent layers. A pool has a row for each state.

mod chunk;
mod conv;
mod scan;
mod sweep;

pub(crate) use conv::Conv;
pub(crate) use scan::Scan;

use crate::format::ZERO_STATE;
use std::ops::Range;

/// One sequence's tokens in a pass.
pub(crate) struct Span {
    rows: Range<usize>,
    /// The row of the pool that it starts from.
    before: usize,
    /// Ends of its rows in ascending order, each with the row of the pool that takes the state
    /// there. Only a span with one of them may save to `before`.
    saves: Vec<(usize, usize)>,
}

impl Span {
    /// From the arrays of `ops::Spans`.
    pub(crate) fn all(starts: &[u32], before: &[u32], saves: &[u32]) -> Vec<Self> {
        let span = |(ends, &before): (&[u32], &u32)| {
            let rows = ends[0] as usize..ends[1] as usize;
            let saved = rows.clone().filter(|&row| saves[row] != ZERO_STATE);
            let saves = saved.map(|row| (row + 1, saves[row] as usize)).collect();
            Self { rows, before: before as usize, saves }
        };
        starts.windows(2).zip(before).map(span).collect()
    }
}
