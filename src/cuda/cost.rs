//! The time of a GEMM, in cycles of an SM.
//!
//! The rates of memory and of the tensor cores come from the [`Chip`]. The constants here are
//! properties of the kernels: the instructions that they issue, and the latencies that they wait for.
//! They are fitted to timings of the likely candidates for about a thousand products, so that the
//! one chosen loses least against the fastest.
//!
//! [`Chip`]: super::chip::Chip

use super::abi::{PANEL_ROWS, TILE_K, TOKEN_STEP, TileFormat, Weights};
use super::chip::SPLITS;
use super::choice::{Chooser, Gemm};
use super::problem::{GemmKernel, Partition};
use super::weights::FP8_TILE_BYTES;

/// What one SM takes from L2.
const PORT_BYTES_PER_CYCLE: f32 = 43.;
/// To decode one K tile of one panel.
const DECODE_CYCLES: f32 = 280.;
/// What a block waits for each K tile, unless another block on its SM fills the time.
const STALL_CYCLES: f32 = 84.;
/// What a small kernel before the GEMM adds to the chain of launches.
const LAUNCH_CYCLES: f32 = 1500.;
/// What a grid adds to that chain if it leaves no room in which its neighbours could overlap with it.
const FULL_GRID_CYCLES: f32 = 2500.;

/// The time of things that run side by side: the longest, and more the closer the others come to it.
fn overlapped<const N: usize>(times: [f32; N]) -> f32 {
    const NORM: f32 = 2.5;
    times.iter().map(|time| time.powf(NORM)).sum::<f32>().powf(NORM.recip())
}

/// How a partition's work falls on the chip.
struct Load {
    /// The blocks, or pairs of them, that have work.
    blocks: usize,
    /// Of those, how many an SM has.
    together: usize,
    /// The tiles of a block.
    rounds: usize,
    /// The K tiles of a block, and of the busiest SM.
    steps: usize,
    sm_steps: usize,
}

impl Gemm<'_> {
    pub fn cycles(&self, partition @ Partition { width, split, stream_k }: Partition) -> f32 {
        let (chip, load) = (&self.chooser.chip, self.load(partition));
        let epilogue = self.epilogue_cycles(width);
        let on_sms = self.main_loop_cycles(partition, &load) + (load.rounds - 1) as f32 * epilogue;
        let from_l2 = self.l2_bytes(width) / (chip.sms as f32 * PORT_BYTES_PER_CYCLE);
        let from_memory =
            (self.weight_bytes() + self.reread_bytes(partition)) / chip.bytes_per_cycle;
        let busy = overlapped([on_sms, from_l2, from_memory]);
        // At the power limit, SMs that idle through a last wave let the others run faster.
        let busy = if stream_k.is_some() { 1.02 * busy } else { busy };
        let end = self.exchange_cycles(partition) + epilogue;
        // Blocks that are not persistent start cold, once the first ones have ended.
        let room = self.room(split) * self.blocks_per_sm(width);
        let waves = self.blocks(partition).div_ceil(room.max(1));
        waves as f32 * (self.start_cycles(width, &load) + busy + end)
    }

    pub fn gemv_cycles(&self) -> f32 {
        let Chooser { chip, shape, .. } = self.chooser;
        let tokens = shape.busy_rows.min(self.tiling.tokens) as f32;
        let tile = 0.69 * self.decode_cycles()
            + 58. * tokens
            + 0.036 * self.weights.format.tile_bytes() as f32;
        let tiles =
            shape.usual_tiles(self.tiling.tokens) * self.weights.tiles_per_group() * self.terms;
        let on_sms = tiles as f32 * tile / chip.sms as f32;
        3300. + overlapped([on_sms, self.weight_bytes() / chip.bytes_per_cycle])
    }

    /// To read BF16 tokens and write them in FP8.
    pub fn rounding_cycles(&self) -> f32 {
        let values = self.chooser.shape.rows * self.weights.k_tiles as usize * TILE_K;
        LAUNCH_CYCLES + 4.2 * values as f32 / self.chooser.chip.bytes_per_cycle
    }

    /// To read the weights `stored` of all groups, and write them in FP8.
    pub fn folding_cycles(&self, stored: &Weights) -> f32 {
        let tiles = self.chooser.shape.groups * stored.tiles_per_group();
        let bytes = tiles * (stored.format.tile_bytes() + FP8_TILE_BYTES);
        20_000. + 1.2 * bytes as f32 / self.chooser.chip.bytes_per_cycle
    }

    fn load(&self, partition @ Partition { width, split, stream_k }: Partition) -> Load {
        let (tiles, k_tiles) = (self.usual_tiles(width), self.k_tiles());
        let clusters = (self.blocks(partition) / (split << usize::from(self.tiling.paired)))
            .min(self.waves(width).workers.max(1));
        let (rounds, steps) = match stream_k {
            Some(shares) => (
                shares.first_tile / clusters + 1,
                shares.first_tile / clusters * k_tiles + shares.share,
            ),
            None => (tiles.div_ceil(clusters), tiles.div_ceil(clusters) * k_tiles.div_ceil(split)),
        };
        let blocks = if stream_k.is_some() { clusters } else { clusters.min(tiles) * split };
        let together = blocks.div_ceil(self.workers()).min(self.blocks_per_sm(width));
        let sm_steps = match (stream_k, split) {
            (None, 1) => {
                (steps * together).min(tiles.div_ceil(self.workers()) * k_tiles).max(steps)
            }
            _ => steps * together,
        };
        Load { blocks, together, rounds, steps, sm_steps }
    }

    fn usual_tiles(&self, width: usize) -> usize {
        self.chooser.shape.usual_tiles(self.tiling.rows()) * self.n_tiles(width)
    }

    /// The blocks that run at once in clusters of `split`, with one on each SM.
    fn room(&self, split: usize) -> usize {
        let chip = &self.chooser.chip;
        SPLITS
            .iter()
            .position(|&size| size == split)
            .map_or(chip.sms, |at| chip.clusters[at] * split)
    }

    fn start_cycles(&self, width: usize, load: &Load) -> f32 {
        if self.kernel.is_mma() {
            return 0.;
        }
        let filled = load.blocks as f32 / (self.workers() * self.blocks_per_sm(width)) as f32;
        // Two tiles of tokens read their weights in step anyway, so a pair only holds them up.
        let pairing = if self.is_one_tile() { 2190. } else { 790. };
        FULL_GRID_CYCLES * filled.min(1.).powi(2) + pairing * f32::from(self.tiling.paired)
    }

    /// From a tile's last product to the first of the next. Only Hopper's loads go on meanwhile.
    fn epilogue_cycles(&self, width: usize) -> f32 {
        if self.kernel.is_mma() { 4900. } else { 1700. + 2.5 * self.area(width) }
    }

    fn main_loop_cycles(&self, Partition { width, split, .. }: Partition, load: &Load) -> f32 {
        let k_tile = self.k_tile_cycles(width);
        let of_sm = load.sm_steps as f32 * (1. + self.crowding(split, load)) * k_tile;
        let cycles = of_sm.max(load.steps as f32 * (k_tile + STALL_CYCLES));
        if split <= 2 {
            return cycles;
        }
        // On a nearly full chip, the last large clusters wait for the kernel before to make room.
        let filled = load.blocks as f32 / (self.room(split) * self.blocks_per_sm(width)) as f32;
        cycles * (1. + 0.19 * filled.min(1.).powi(6))
    }

    /// Blocks that could each have an SM do not always get one, unless the GEMM before them still
    /// holds half of each. Large clusters do not even then. This is the share of time that it adds.
    fn crowding(&self, split: usize, load: &Load) -> f32 {
        if !self.shares_sms() || self.kernel.is_mma() || load.together > 1 {
            return 0.;
        }
        let Chooser { chip, tuning, .. } = self.chooser;
        let (most, at_share_of_sms) = match (tuning.low_latency, split > 2) {
            (true, false) => (0.84, 1.),
            (true, true) => (0.84, 0.77),
            (false, false) => (0., 1.),
            (false, true) => (0.47, 0.77),
        };
        let filled = load.blocks as f32 / (at_share_of_sms * chip.sms as f32);
        most * filled.min(1.).powi(3) + 0.24 * f32::from(load.blocks > self.room(split))
    }

    /// To add up the sums of the blocks that share a tile.
    fn exchange_cycles(&self, Partition { width, split, stream_k }: Partition) -> f32 {
        let area = self.area(width);
        let of_blocks = match stream_k {
            Some(shares) => {
                2700. + 5.7 * area * shares.parts() as f32 + 2200. * f32::from(shares.straddles())
            }
            None if split > 1 => 9.9 * area + (180. + 1.3 * area) * split as f32,
            None => 0.,
        };
        // The two warpgroups of a single panel divide its K axis too.
        of_blocks + 130. * f32::from(width == PANEL_ROWS)
    }

    /// The tokens that a tile takes time for. Kernels skip unused ones only in steps, and only in part.
    fn paid_tokens(&self) -> f32 {
        let (shape, tokens) = (self.chooser.shape, self.tiling.tokens);
        let rows = shape
            .rows
            .div_ceil(shape.usual_tiles(self.tiling.rows()) << usize::from(self.tiling.paired));
        let step = match self.kernel {
            GemmKernel::A8 => tokens,
            _ if self.tiling.is_elastic => TOKEN_STEP,
            _ => 2 * TOKEN_STEP,
        };
        let used = rows.next_multiple_of(step).min(tokens);
        used as f32 + 0.28 * (tokens - used) as f32
    }

    /// Tokens times panels.
    fn area(&self, width: usize) -> f32 {
        self.paid_tokens() * width as f32 / PANEL_ROWS as f32
    }

    fn decode_cycles(&self) -> f32 {
        match self.weights.format {
            _ if self.kernel.takes_fp8() => 0.,
            TileFormat::Bf16 => 0.,
            format if format.traits().is_one_term => DECODE_CYCLES,
            _ => 4. * DECODE_CYCLES,
        }
    }

    /// Of an SM, for one K tile of one tile.
    fn k_tile_cycles(&self, width: usize) -> f32 {
        let (area, panels) = (self.area(width), width as f32 / PANEL_ROWS as f32);
        let in_bf16 =
            area * (PANEL_ROWS * TILE_K) as f32 / self.chooser.chip.products_per_cycle as f32;
        let products = match self.kernel {
            GemmKernel::A8 | GemmKernel::MmaA8 => 0.5 * in_bf16,
            // Its products are so short that only their latency counts.
            GemmKernel::A8SwapAb => 500.,
            // Weights cannot be decoded into registers that a product still reads.
            GemmKernel::A16 => 1.18 * in_bf16,
            GemmKernel::Mma | GemmKernel::Gemv => in_bf16,
        };
        // A narrow tile has no second product to issue while it waits for the first.
        let is_narrow = (self.tiling.tokens, width) == (128, 128) && !self.kernel.is_mma();
        let products = if is_narrow { 1.13 * products } else { products };
        let promotion = match (self.weights.format, self.kernel) {
            // Each sum has a scale of its own.
            (TileFormat::Fp8Block, GemmKernel::A8SwapAb) => 2.2 * area,
            (TileFormat::Fp8Block, _) => 0.9 * area,
            _ => 0.,
        };
        let arithmetic = products.max(panels * self.decode_cycles() + 0.59 * products) + promotion;
        let loading = self.k_tile_bytes(width) / PORT_BYTES_PER_CYCLE;
        // Without TMA, the warps that multiply also issue the loads.
        let clash = if self.kernel.is_mma() { 0.34 * arithmetic.min(loading) } else { 0. };
        arithmetic.max(loading) + clash
    }

    fn token_bytes_per_k_tile(&self) -> usize {
        TILE_K << usize::from(!self.kernel.takes_fp8())
    }

    /// What a block loads for one K tile. Tokens count half, since many blocks ask for the same ones.
    fn k_tile_bytes(&self, width: usize) -> f32 {
        let panel_bytes = self.weights.format.tile_bytes() >> usize::from(self.tiling.paired);
        (panel_bytes * width) as f32 / PANEL_ROWS as f32
            + 0.5 * self.paid_tokens() * self.token_bytes_per_k_tile() as f32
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
        0.31 * of_l2.min(1.) * streamed * (self.l2_bytes(width) - self.weight_bytes()).max(0.)
    }
}
