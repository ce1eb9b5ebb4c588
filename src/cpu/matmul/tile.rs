//! The 64 rows of a weight that one call of a kernel multiplies.

use super::layout::{Layout, Panel};
use super::norms::ColumnNorms;
use super::weights::Weights;
use crate::cpu::kernel::Kernel;
use crate::cpu::simd::{Line, prefetch};

/// Panels in a [`WeightTile`].
pub(super) const TILE_PANELS: usize = 4;

/// One token's F32 sums for the rows of a [`WeightTile`].
pub(super) type Sums = [Line; TILE_PANELS];

/// Up to [`TILE_PANELS`] panels. Past `len` the last one repeats, and its sums are dropped.
pub(super) struct WeightTile<'a> {
    pub kernel: Kernel,
    pub layout: &'a Layout,
    pub norms: Option<&'a ColumnNorms>,
    pub panels: [Panel<'a>; TILE_PANELS],
    pub len: usize,
    /// Where each panel is in its matrix.
    pub indices: [usize; TILE_PANELS],
}

impl<'a> WeightTile<'a> {
    pub(super) fn new(
        kernel: Kernel,
        weights: &'a Weights,
        matrix: usize,
        mut panels: impl ExactSizeIterator<Item = usize>,
    ) -> Self {
        let (len, mut last) = (panels.len(), 0);
        let indices = [(); TILE_PANELS].map(|()| {
            last = panels.next().unwrap_or(last);
            last
        });
        let panels = indices.map(|index| weights.panel(matrix, index));
        // Row scales lie apart from the codes, so the epilogue would miss the cache for them.
        panels.iter().for_each(|panel| prefetch(panel.row_scales, 0));
        Self {
            kernel,
            layout: &weights.layout,
            norms: weights.norms.get(matrix),
            panels,
            len,
            indices,
        }
    }
}
