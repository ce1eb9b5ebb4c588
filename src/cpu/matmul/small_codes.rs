//! Whether an E4M3 weight has too many small codes for the approximate decoders.
//!
//! The one with subnormals reads a zero as up to 6.5e-5. The other reads every code under 2^-6 as up
//! to 2^-7 too large in magnitude.

use super::decode::block_scales;
use super::fit::add_squares;
use super::layout::{Encoding, Layout, Panel};
use crate::cpu::kernel::Kernel;
use crate::cpu::simd::{LANES, Line};
use bytemuck::cast_ref;

#[derive(Clone, Copy, Debug)]
pub(super) struct SmallCodes {
    /// The RMS of the codes of the smallest column.
    smallest_rms: f64,
    /// The most codes under 2^-6 that a row has in one K tile. Errors of one sign would add up.
    most_in_a_row: usize,
}

impl SmallCodes {
    /// What must be assumed of a weight that was not measured.
    pub(super) const ANY: Self = Self { smallest_rms: 0., most_in_a_row: usize::MAX };

    /// For the K tile from column `first`, whose columns have these squared norms.
    pub(super) fn measure(
        kernel: Kernel,
        layout: &Layout,
        panels: &[Panel],
        first: usize,
        squares: &[f64],
    ) -> Self {
        if layout.encoding != Encoding::E4M3 {
            return Self::ANY;
        }
        let (cols, width) = (first..first + squares.len(), layout.packed_block_cols());
        let (mut smallest_rms, mut padding) = (f64::INFINITY, cols.len());
        for block in first / width..cols.end.div_ceil(width) {
            let mut sums = [0.; LANES];
            with_simd!(kernel, |simd| for panel in panels {
                let scales = block_scales(simd, layout.scales, panel, block);
                add_squares(simd, scales, panel, &mut sums);
            });
            // Past this are columns of padding, whose activations are zero.
            let used = layout.block_cols.min(layout.cols - block * layout.block_cols);
            for col in cols.start.max(block * width)..cols.end.min(block * width + used) {
                let rms = (squares[col - first] / sums.iter().sum::<f64>()).sqrt();
                (smallest_rms, padding) = (smallest_rms.min(rms), padding - 1);
            }
        }
        let counts = panels.iter().map(|p| count_by_row(&p.codes[cols.start / 4..cols.end / 4]));
        let most = counts.flatten().take(layout.rows).max().unwrap_or(padding);
        Self { smallest_rms, most_in_a_row: most - padding }
    }

    pub(super) fn worst(tiles: impl Iterator<Item = Self>) -> Self {
        let worse = |a: Self, b: Self| Self {
            smallest_rms: a.smallest_rms.min(b.smallest_rms),
            most_in_a_row: a.most_in_a_row.max(b.most_in_a_row),
        };
        tiles.reduce(worse).unwrap_or(Self::ANY)
    }

    /// Whether they are negligible under the approximate decoder of `kernel`.
    pub(super) fn are_negligible(self, kernel: Kernel) -> bool {
        if kernel.uses_subnormals {
            self.smallest_rms >= 0.25
        } else {
            self.smallest_rms >= 2. && self.most_in_a_row <= 4
        }
    }
}

/// Of the lines of one K tile.
fn count_by_row(codes: &[Line]) -> [usize; LANES] {
    const EXPONENT: u8 = 0x78;
    let mut counts = [0u8; 4 * LANES];
    for line in codes {
        for (count, code) in counts.iter_mut().zip(cast_ref::<_, [u8; 4 * LANES]>(line)) {
            *count += u8::from(code & EXPONENT == 0);
        }
    }
    std::array::from_fn(|row| counts[4 * row..][..4].iter().copied().map(usize::from).sum())
}
