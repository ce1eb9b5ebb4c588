//! The time of a GEMM, in cycles of an SM.
//!
//! The rates of memory and of the tensor cores come from the [`Chip`]. The constants here are
//! properties of the kernels: the instructions that they issue, and the latencies that they wait for.
//! They are fitted to timings of the likely candidates for about 1,500 products, so that the one
//! chosen loses least against the fastest.
//!
//! [`Chip`]: super::chip::Chip

mod grid;
mod tile;

use super::abi::{TILE_K, Weights};
use super::choice::{Chooser, Gemm};
use super::problem::Partition;
use super::weights::FP8_TILE_BYTES;
use grid::Grid;

/// What one SM takes from L2.
const PORT_BYTES_PER_CYCLE: f32 = 45.;
/// What a block waits for each K tile, unless another block on its SM fills the time.
const STALL_CYCLES: f32 = 80.;

/// The time of things that run side by side: the longest, and more the closer the others come to it.
fn overlapped<const N: usize>(times: [f32; N]) -> f32 {
    const NORM: f32 = 2.5;
    times.iter().map(|time| time.powf(NORM)).sum::<f32>().powf(NORM.recip())
}

impl Gemm<'_> {
    pub fn cycles(&self, partition @ Partition { width, stream_k, .. }: Partition) -> f32 {
        let (chip, grid) = (&self.chooser.chip, Grid::new(self, partition));
        let (k_tile, epilogue) = (self.k_tile_cycles(width), self.epilogue_cycles(width));
        let of_sm = grid.sm_steps as f32 * k_tile * grid.crowding();
        let of_block = grid.steps as f32 * (k_tile + STALL_CYCLES);
        let on_sms =
            of_sm.max(of_block) * grid.cluster_delay() + (grid.rounds - 1) as f32 * epilogue;

        let from_l2 = self.l2_bytes(width) / (chip.sms as f32 * PORT_BYTES_PER_CYCLE);
        let bytes = self.weight_bytes() + self.reread_bytes(partition);
        let from_memory = bytes / chip.bytes_per_cycle * grid.imbalance();

        // At the power limit, SMs that idle through a last wave let the others run faster.
        let power = if stream_k.is_some() { 1.026 } else { 1. };
        let busy = power * overlapped([on_sms, from_l2, from_memory]);
        let end = self.exchange_cycles(partition) + epilogue;
        grid.waves() as f32 * (grid.start_cycles() + busy + end)
    }

    pub fn gemv_cycles(&self) -> f32 {
        let Chooser { chip, shape, .. } = self.chooser;
        let tokens = shape.busy_rows.min(self.tiling.tokens) as f32;
        let tile = 0.57 * self.decode_cycles()
            + 62. * tokens
            + 0.042 * self.weights.format.tile_bytes() as f32;
        let tiles =
            shape.usual_tiles(self.tiling.tokens) * self.weights.tiles_per_group() * self.terms;
        let on_sms = tiles as f32 * tile / chip.sms as f32;
        2700. + overlapped([on_sms, self.weight_bytes() / chip.bytes_per_cycle])
    }

    /// To read BF16 tokens and write them in FP8. The GEMM's start hides most of that kernel's launch.
    pub fn rounding_cycles(&self) -> f32 {
        let values = self.chooser.shape.rows * self.weights.k_tiles as usize * TILE_K;
        700. + 4.1 * values as f32 / self.chooser.chip.bytes_per_cycle
    }

    /// To read the weights `stored` of all groups, and write them in FP8.
    pub fn folding_cycles(&self, stored: &Weights) -> f32 {
        let tiles = self.chooser.shape.groups * stored.tiles_per_group();
        let bytes = tiles * (stored.format.tile_bytes() + FP8_TILE_BYTES);
        19_000. + 1.1 * bytes as f32 / self.chooser.chip.bytes_per_cycle
    }

    fn usual_tiles(&self, width: usize) -> usize {
        self.chooser.shape.usual_tiles(self.tiling.rows()) * self.n_tiles(width)
    }

    fn l2_bytes(&self, width: usize) -> f32 {
        let steps = (self.usual_tiles(width) * self.k_tiles()) << usize::from(self.tiling.paired);
        steps as f32 * self.k_tile_bytes(width)
    }

    /// The weights that come from memory.
    fn weight_bytes(&self) -> f32 {
        let (shape, rows) = (self.chooser.shape, self.tiling.rows());
        let bytes = self.weights.tiles_per_group() * self.weights.format.tile_bytes();
        // An expert's short second tile falls out of step with its first, so L2 cannot serve it.
        let overflows = shape.is_routed() && (9 * rows / 8..=2 * rows).contains(&shape.busy_rows);
        let reads = if overflows { shape.usual_tiles(rows) as f32 } else { shape.busy_groups() };
        reads * bytes as f32
    }

    /// Tiles that stream-K cuts unalike reach the same operands at different times. The more of L2
    /// those take, the more often it has lost them by then.
    fn reread_bytes(&self, Partition { width, stream_k, .. }: Partition) -> f32 {
        let Some(shares) = stream_k.filter(|shares| shares.straddles() && !self.is_one_tile())
        else {
            return 0.;
        };
        let Chooser { chip, shape, .. } = self.chooser;
        let token_bytes = shape.rows * self.k_tiles() * self.token_bytes_per_k_tile();
        let of_l2 = (self.weight_bytes() + token_bytes as f32) / chip.l2_bytes as f32;
        let streamed = 1. - shares.first_tile as f32 / self.usual_tiles(width) as f32;
        0.35 * of_l2.min(1.) * streamed * (self.l2_bytes(width) - self.weight_bytes()).max(0.)
    }
}
