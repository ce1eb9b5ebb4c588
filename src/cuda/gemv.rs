//! The schedule of the GEMV, the kernel for a few tokens in each group.

use super::abi::{GEMV_WARPS, STRIP_ROWS, Schedule, Weights};
use super::choice::Chooser;
use super::problem::Tiling;

/// `terms` is the number of BF16 numbers that stand for one activation.
pub(super) fn schedule(
    Chooser { shape, tuning, .. }: &Chooser,
    tiling: Tiling,
    weights: &Weights,
    terms: usize,
) -> Schedule {
    let k_tiles = weights.k_tiles as usize * terms;
    // The shorter each warp's work, the more evenly the kernel ends. Two K tiles repay its set-up.
    let split = 1 << tuning.split.unwrap_or(k_tiles / 2).clamp(1, GEMV_WARPS).ilog2();
    let n_tiles = (weights.rows as usize).div_ceil(STRIP_ROWS * GEMV_WARPS / split);
    Schedule {
        tile_tokens: tiling.tokens as i32,
        n_tiles: n_tiles as i32,
        n_tiles_reciprocal: (1u64 << 63).div_ceil(n_tiles as u64),
        blocks: (shape.tiles(tiling.tokens) * n_tiles) as i32,
        split: split as i32,
        ..Schedule::default()
    }
}
