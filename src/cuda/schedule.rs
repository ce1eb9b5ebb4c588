//! The arguments that tell a GEMM's kernel how it is cut, and when the next kernel may start.

use super::abi::{BOX_ROWS, PANEL_ROWS, Schedule, WeightPrefetch, Weights};
use super::choice::{Chooser, Gemm};
use super::problem::{GemmKernel, Partition};
use super::stream_k::Shares;
use super::weights::FP8_TILE_BYTES;

/// Blocks that run together cover this many tokens, which then stay in L2.
const SWIZZLE_ROWS: usize = 2048;
/// What memory delivers between two dense FP8 GEMMs.
const PREFETCH_BYTES: usize = 18 << 20;

impl Gemm<'_> {
    pub fn schedule(
        &self,
        partition @ Partition { width, split, stream_k }: Partition,
    ) -> Schedule {
        if self.kernel == GemmKernel::Gemv {
            return super::gemv::schedule(self.chooser, self.tiling, self.weights, self.terms);
        }
        let Chooser { chip, shape, tuning } = self.chooser;
        let blocks = self.blocks(partition);
        let k_tiles = match stream_k {
            Some(Shares { first_tile: 0, share, .. }) => share,
            _ => self.k_tiles() / split,
        };
        // Narrow FP8 tiles leave room for the kernel that rounds the next layer's tokens.
        let spare_bytes = if self.kernel == GemmKernel::A8 && width == 128 { 8 * 1024 } else { 0 };
        // Staging takes room from the ring, and pays if a next tile can start while stores drain.
        let has_more_tiles = self.tiles(width) > self.workers();
        Schedule {
            blocks: blocks as i32,
            split: split as i32,
            paired: self.tiling.paired.into(),
            shared_bytes: (chip.shared_bytes[usize::from(self.shares_sms())] - spare_bytes) as i32,
            // TMA is slow to fill in rows that do not exist.
            box_rows: self.tiling.tokens.min(BOX_ROWS).min(shape.group_rows) as i32,
            staged: tuning.staged.unwrap_or(has_more_tiles).into(),
            reads_weights_once: self.is_one_tile().into(),
            releasing_lanes: tuning.lanes.unwrap_or(1) as i32,
            pdl_delay: match self.pdl_lead(blocks).map(|lead| (lead * PANEL_ROWS).div_ceil(width)) {
                Some(0) => i32::MAX,
                Some(lead) if lead < k_tiles => (k_tiles - lead + 1) as i32,
                _ => 0,
            },
            ..self.tiled(width)
        }
    }

    /// The weights that a dense FP8 GEMM reads first. They are empty if it reads its weights more
    /// than once, since memory is then not what it waits for.
    pub fn prefetch(&self, Partition { split, stream_k, .. }: Partition) -> WeightPrefetch {
        let Weights { codes, panels, k_tiles, .. } = *self.weights;
        if !self.is_one_tile() {
            return WeightPrefetch { codes, ..WeightPrefetch::default() };
        }
        let streamed = stream_k.filter(|shares| shares.first_tile == 0);
        let parts = streamed.map_or(split, |shares| shares.tile_stride / shares.share) as i32;
        let tiles = (PREFETCH_BYTES / FP8_TILE_BYTES) as i32;
        let first_k_tiles = (tiles / (panels * parts)).min(k_tiles / parts);
        WeightPrefetch {
            codes,
            panels,
            k_tiles,
            parts,
            bytes: first_k_tiles * FP8_TILE_BYTES as i32,
        }
    }

    fn tiled(&self, width: usize) -> Schedule {
        let n_tiles = self.n_tiles(width) as u64;
        let swizzle =
            if self.is_one_tile() { 1 } else { (SWIZZLE_ROWS / self.tiling.rows()).min(16) };
        Schedule {
            tile_tokens: self.tiling.tokens as i32,
            tile_width: width as i32,
            n_tiles: n_tiles as i32,
            n_tiles_reciprocal: (1u64 << 63).div_ceil(n_tiles),
            swizzle_log2: swizzle.ilog2() as i32,
            ..Schedule::default()
        }
    }

    /// The weight tiles that a block has left to load, for its first output, when the next kernel may start;
    /// `None` for at once. Its loads should fill the gap between the two, and not hold up this one's.
    fn pdl_lead(&self, blocks: usize) -> Option<usize> {
        match (self.shares_sms(), self.chooser.shape.groups > 1) {
            // It would wait on the SMs that were to stay free.
            _ if self.limits.blocks.is_some() => Some(0),
            // The next kernel finds no room until blocks end.
            _ if blocks > self.chooser.chip.sms => None,
            (false, _) => Some(1),
            (true, true) => Some(18),
            // Decoding FP4 takes longer than loading it, so these loads have time to spare.
            (true, false) => (!self.weights.format.traits().is_decode_bound).then_some(7),
        }
    }
}
