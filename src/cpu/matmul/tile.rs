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
        let (len, mut indices) = (panels.len(), [0; TILE_PANELS]);
        for p in 0..TILE_PANELS {
            indices[p] = panels.next().unwrap_or(indices[p.saturating_sub(1)]);
        }
        let [a, b, c, d] = indices;
        let panels = [
            weights.panel(matrix, a),
            weights.panel(matrix, b),
            weights.panel(matrix, c),
            weights.panel(matrix, d),
        ];
        for panel in &panels {
            // Scales lie apart from the codes. Those of the next panel come in time for the next tile.
            prefetch(panel.row_scales, 0);
            prefetch(panel.row_scales, 1 + panel.scales.len());
            prefetch(panel.row_scales, 2 + panel.scales.len());
        }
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
