//! The choice of kernel for a product, from sizes and the room that the policy leaves.

use super::input::Source;
use super::kernel::Kernel;
use super::weights::{Encoding, Layout};
use crate::format::{InputRounding, Slack};
use std::ops::Range;

/// Tokens in a register tile.
pub(super) const TILE_TOKENS: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Method {
    /// A token at a time, in F32.
    Streamed,
    /// The same with a decoder of E4M3 that is quicker and not exact.
    StreamedRough,
    /// A token at a time, E2M1 times I8. Two terms of I8 carry 16 bits of an activation.
    StreamedBytes { terms: usize },
    /// Register tiles in F32.
    Tiled,
    /// Register tiles in I16.
    TiledIntegers,
}

impl Method {
    pub(super) fn new(
        kernel: Kernel,
        layout: &Layout,
        rounding: &InputRounding,
        source: Source,
        tokens: usize,
    ) -> Self {
        // Up to these counts, decoding again for each token costs less than decoding into the cache.
        const MOST_STREAMED: usize = 4;
        const MOST_STREAMED_BYTES: usize = 12;
        // From here, faster products pay for turning weights into integers.
        const FEWEST_FOR_INTEGERS: usize = 12;

        let is_lenient = matches!(rounding, InputRounding::Within(Slack::Fp8 { .. }));
        // A gate times its up has long tails, which one byte a value rounds coarsely.
        let terms = if is_lenient && !matches!(source, Source::Gated(..)) { 1 } else { 2 };
        let may_round = matches!(rounding, InputRounding::Within(_));
        match layout.encoding {
            Encoding::E2M1 if may_round && tokens <= MOST_STREAMED_BYTES / terms => {
                Self::StreamedBytes { terms }
            }
            Encoding::E4M3 if is_lenient && kernel.uses_subnormals && tokens <= MOST_STREAMED => {
                Self::StreamedRough
            }
            _ if tokens <= MOST_STREAMED => Self::Streamed,
            _ if is_lenient && kernel.has_fast_integers && tokens >= FEWEST_FOR_INTEGERS => {
                Self::TiledIntegers
            }
            _ => Self::Tiled,
        }
    }

    pub(super) fn is_tiled(self) -> bool {
        matches!(self, Self::Tiled | Self::TiledIntegers)
    }

    /// The runs of `tokens` that a kernel takes together.
    pub(super) fn tiles(self, tokens: &Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
        split_evenly(tokens.clone(), if self.is_tiled() { TILE_TOKENS } else { 1 })
    }
}

/// Splits `range` into as few runs of at most `most` as will do, as even as can be.
pub(super) fn split_evenly(range: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> {
    let runs = range.len().div_ceil(most);
    let (len, longer) = (range.len() / runs.max(1), range.len() % runs.max(1));
    let start = move |run: usize| range.start + run * len + run.min(longer);
    (0..runs).map(move |run| start(run)..start(run + 1))
}
