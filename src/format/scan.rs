//! The sizes and rules of a scan, the recurrence of Gated DeltaNet and of Mamba-2.

/// The heads of a [`Scan`](crate::ops::Scan). Each value head has a state of `[key_width,
/// value_width]`, and consecutive value heads share a head of queries and keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScanHeads {
    /// Mamba-2's groups.
    pub key_heads: usize,
    /// Mamba-2's heads.
    pub value_heads: usize,
    /// Mamba-2's state size.
    pub key_width: usize,
    /// Mamba-2's head width.
    pub value_width: usize,
}

impl ScanHeads {
    pub(crate) fn keys(self) -> usize {
        self.key_heads * self.key_width
    }

    /// The channels of all values, which the scan's output and its gate have too.
    pub fn values(self) -> usize {
        self.value_heads * self.value_width
    }

    /// The channels of all queries, keys and values, which a convolution before the scan takes.
    pub fn channels(self) -> usize {
        2 * self.keys() + self.values()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ScanRule {
    Delta,
    Mamba2,
}

impl ScanRule {
    /// Where the queries, the keys and the values begin in a row. Mamba-2 calls them C, B and x.
    pub(crate) fn columns(self, heads: ScanHeads) -> [usize; 3] {
        match self {
            Self::Delta => [0, heads.keys(), 2 * heads.keys()],
            Self::Mamba2 => [heads.values() + heads.keys(), heads.values(), 0],
        }
    }
}

/// What the delta rule adds under the root of a query's or a key's length.
pub(crate) const L2_NORM_EPS: f32 = 1e-6;

/// The row of a pool of states that stays zero. Empty sequences start from it, and nothing is saved
/// to it.
pub(crate) const ZERO_STATE: u32 = 0;
