//! How a GEMM's blocks fall on the chip, and what a poor fit costs.

use crate::cuda::chip::SPLITS;
use crate::cuda::choice::{Chooser, Gemm};
use crate::cuda::problem::{GemmKernel, Partition};

pub(super) struct Grid<'a> {
    gemm: &'a Gemm<'a>,
    partition: Partition,
    /// The blocks, or pairs of them, that have work.
    blocks: usize,
    /// Of those, how many an SM has.
    together: usize,
    /// The tiles of a block.
    pub rounds: usize,
    /// The K tiles of a block, and of the busiest SM.
    pub steps: usize,
    pub sm_steps: usize,
}

impl<'a> Grid<'a> {
    pub fn new(
        gemm: &'a Gemm,
        partition @ Partition { width, split, stream_k }: Partition,
    ) -> Self {
        let (tiles, k_tiles) = (gemm.usual_tiles(width), gemm.k_tiles());
        let clusters = (gemm.blocks(partition) / (split << usize::from(gemm.tiling.paired)))
            .min(gemm.waves(width).workers.max(1));
        let (rounds, steps) = match stream_k {
            Some(shares) => (
                shares.first_tile / clusters + 1,
                shares.first_tile / clusters * k_tiles + shares.share,
            ),
            None => (tiles.div_ceil(clusters), tiles.div_ceil(clusters) * k_tiles.div_ceil(split)),
        };
        let blocks = if stream_k.is_some() { clusters } else { clusters.min(tiles) * split };
        let together = blocks.div_ceil(gemm.workers()).min(gemm.blocks_per_sm(width));
        let sm_steps = match (stream_k, split) {
            (None, 1) => {
                (steps * together).min(tiles.div_ceil(gemm.workers()) * k_tiles).max(steps)
            }
            _ => steps * together,
        };
        // Hopper's kernels skip the empty half of a wide tile at the end of the weights.
        let is_half_empty = width == 256
            && !gemm.kernel.is_mma()
            && (gemm.weights.rows as usize).div_ceil(128) % 2 == 1;
        let skipped = match stream_k {
            None if is_half_empty => rounds / gemm.n_tiles(width) * k_tiles / 2,
            _ => 0,
        };
        let (steps, sm_steps) = (steps - skipped, sm_steps - skipped);
        Self { gemm, partition, blocks, together, rounds, steps, sm_steps }
    }

    /// Blocks that are not persistent start cold, once the first ones have ended.
    pub fn waves(&self) -> usize {
        self.gemm.blocks(self.partition).div_ceil(self.room().max(1))
    }

    /// What Hopper's kernels lose at their start, where they cannot overlap with the kernel before.
    pub fn start_cycles(&self) -> f32 {
        let gemm = self.gemm;
        if gemm.kernel.is_mma() {
            return 0.;
        }
        let filled = self.share_of(gemm.waves(self.partition.width).workers as f32);
        let shuts_out_next_gemm = self.together > 1 && !gemm.chooser.tuning.low_latency;
        // Two tiles of tokens read their weights in step anyway, so a pair only holds them up.
        let pairing = if gemm.is_one_tile() { 2410. } else { 810. };
        2000. * filled.powi(2)
            + 550. * f32::from(shuts_out_next_gemm)
            + pairing * f32::from(gemm.tiling.paired)
            + 1200. * f32::from(gemm.kernel == GemmKernel::A8SwapAb)
    }

    /// A factor on an SM's time. Blocks that could each have an SM do not always get one, unless the
    /// GEMM before them still holds half of each. Large clusters do not even then.
    pub fn crowding(&self) -> f32 {
        if !self.has_half_blocks() || self.together > 1 {
            return 1.;
        }
        let Chooser { chip, tuning, .. } = self.gemm.chooser;
        let is_large = self.partition.split > 2;
        let most = if tuning.low_latency { 0.71 } else { 0.31 * f32::from(is_large) };
        let filled = self.share_of(chip.sms as f32 * if is_large { 0.74 } else { 1. });
        1. + most * filled.powi(3) + 0.37 * f32::from(self.blocks > self.clustered_sms())
    }

    /// A factor on the main loop. On a nearly full chip, the last large clusters wait for room.
    pub fn cluster_delay(&self) -> f32 {
        let is_large = self.partition.split > 2;
        1. + 0.13 * f32::from(is_large) * self.share_of(self.room() as f32).powi(6)
    }

    /// A factor on memory's time. SMs get like shares of it, so those with two blocks end last.
    pub fn imbalance(&self) -> f32 {
        let (gemm, sms) = (self.gemm, self.gemm.chooser.chip.sms as f32);
        match (self.has_half_blocks(), self.together) {
            (false, _) => 1.,
            // With hardly an SM to spare, some get two by chance.
            (true, 1) => 1. + 0.1 * self.share_of(sms).powi(8),
            (true, _) => {
                let mean = (gemm.usual_tiles(self.partition.width) * gemm.k_tiles()) as f32 / sms;
                1. + 0.094 * (1. - mean / self.sm_steps as f32).max(0.)
            }
        }
    }

    fn has_half_blocks(&self) -> bool {
        self.gemm.shares_sms() && !self.gemm.kernel.is_mma()
    }

    /// The share of so many places that the blocks take.
    fn share_of(&self, places: f32) -> f32 {
        (self.blocks as f32 / places).min(1.)
    }

    /// The SMs that clusters of this size can cover.
    fn clustered_sms(&self) -> usize {
        let (chip, split) = (&self.gemm.chooser.chip, self.partition.split);
        SPLITS
            .iter()
            .position(|&size| size == split)
            .map_or(chip.sms, |at| chip.clusters[at] * split)
    }

    /// The blocks that run at once.
    fn room(&self) -> usize {
        self.clustered_sms() * self.gemm.blocks_per_sm(self.partition.width)
    }
}
