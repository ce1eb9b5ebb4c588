//! The time of a GEMM, in cycles of an SM.
//!
//! The rates of memory and of the tensor cores come from the [`Chip`]. The constants here are
//! properties of the kernels: the instructions that they issue, and the latencies that they wait for.
//! They are a least-squares fit to timings of every candidate over many shapes.
//!
//! [`Chip`]: super::chip::Chip

use super::abi::{PANEL_ROWS, TILE_K, TOKEN_STEP, TileFormat, Weights};
use super::chip::SPLITS;
use super::choice::{Chooser, Gemm};
use super::problem::{GemmKernel, Partition};
use super::weights::FP8_TILE_BYTES;

/// What one SM takes from L2.
const PORT_BYTES_PER_CYCLE: f32 = 56.;
/// To decode one K tile of one panel.
const DECODE_CYCLES: f32 = 222.;
/// From a tile's last product to the first of the next.
const EPILOGUE_CYCLES: f32 = 4900.;
/// What a small kernel before the GEMM adds to the chain of launches.
const LAUNCH_CYCLES: f32 = 2000.;

/// The time of two things that run side by side, but for `clash` of the shorter.
fn overlapped(one: f32, other: f32, clash: f32) -> f32 {
    one.max(other) + clash * one.min(other)
}

impl Gemm<'_> {
    pub fn cycles(&self, partition @ Partition { width, split, stream_k }: Partition) -> f32 {
        let Chooser { chip, shape, tuning } = self.chooser;
        let (tiles, k_tiles) =
            (shape.usual_tiles(self.tiling.rows()) * self.n_tiles(width), self.k_tiles());
        let clusters = (self.blocks(partition) / (split << usize::from(self.tiling.paired)))
            .min(self.waves(width).workers.max(1));
        // A block's tiles, and their K tiles.
        let (rounds, steps) = match stream_k {
            Some(shares) => (
                shares.first_tile / clusters + 1,
                shares.first_tile / clusters * k_tiles + shares.share,
            ),
            None => (tiles.div_ceil(clusters), tiles.div_ceil(clusters) * k_tiles.div_ceil(split)),
        };
        let blocks = if stream_k.is_some() { clusters } else { clusters.min(tiles) * split };
        let together = blocks.div_ceil(self.workers()).min(self.blocks_per_sm(width));
        let of_sm = match (stream_k, split) {
            (None, 1) => {
                (steps * together).min(tiles.div_ceil(self.workers()) * k_tiles).max(steps)
            }
            _ => steps * together,
        };
        // Blocks that could each have an SM do not always get one, unless the GEMM before them still
        // holds half of each. Larger clusters do not even then.
        let may_crowd =
            self.shares_sms() && (tuning.low_latency || split > 2) && !self.kernel.is_mma();
        let crowding = match may_crowd && together == 1 {
            true => {
                0.77 * (blocks as f32 / chip.sms as f32).powi(3) + if split > 2 { 0.28 } else { 0. }
            }
            false => 0.,
        };
        let k_tile = self.k_tile_cycles(width);
        let main_loop =
            (of_sm as f32 * (1. + crowding) * k_tile).max(steps as f32 * (k_tile + 30.));
        let busy = overlapped(
            main_loop + (rounds - 1) as f32 * EPILOGUE_CYCLES,
            self.memory_cycles(),
            0.57,
        );
        // Two tiles of tokens read their weights in step anyway, so a pair only holds them up.
        let pairing = if self.is_one_tile() { 2400. } else { 930. };
        let start = pairing * f32::from(self.tiling.paired) + 1030. * (together - 1) as f32;
        let end = self.exchange_cycles(partition) + EPILOGUE_CYCLES;
        self.waves_of_clusters(partition) * (start + busy + end)
    }

    /// To add up the sums of the blocks that share a tile.
    fn exchange_cycles(&self, Partition { width, split, stream_k }: Partition) -> f32 {
        let area = self.area(width);
        let Some(shares) = stream_k else {
            return if split == 1 { 0. } else { 580. + 16. * area + 226. * split as f32 };
        };
        // Narrow BF16 tiles hand their sums over much sooner if no block has a second tile.
        let is_one_each = shares.first_tile == 0 && !shares.straddles();
        let each = if is_one_each && self.tiling.is_elastic && width == 128 { 2. } else { 8.5 };
        6400. + each * area * shares.parts() as f32
    }

    pub fn gemv_cycles(&self) -> f32 {
        let Chooser { chip, shape, .. } = self.chooser;
        let tokens = shape.busy_rows.min(self.tiling.tokens) as f32;
        let tile = 0.48 * self.decode_cycles()
            + 72. * tokens
            + self.weights.format.tile_bytes() as f32 / 35.;
        let tiles =
            shape.usual_tiles(self.tiling.tokens) * self.weights.tiles_per_group() * self.terms;
        5900.
            + 27. * self.k_tiles() as f32
            + overlapped(self.memory_cycles(), tiles as f32 * tile / chip.sms as f32, 0.57)
    }

    /// To read BF16 tokens and write them in FP8.
    pub fn rounding_cycles(&self) -> f32 {
        let values = self.chooser.shape.rows * self.weights.k_tiles as usize * TILE_K;
        LAUNCH_CYCLES + 3. * values as f32 / self.chooser.chip.bytes_per_cycle
    }

    /// To read the weights `stored` of all groups, and write them in FP8.
    pub fn folding_cycles(&self, stored: &Weights) -> f32 {
        let tiles = self.chooser.shape.groups * stored.tiles_per_group();
        let bytes = tiles * (stored.format.tile_bytes() + FP8_TILE_BYTES);
        2. * LAUNCH_CYCLES + 1.15 * bytes as f32 / self.chooser.chip.bytes_per_cycle
    }

    /// The tokens of a tile that are multiplied. Kernels skip the unused ones only in steps.
    fn used_tokens(&self) -> usize {
        let (shape, tokens) = (self.chooser.shape, self.tiling.tokens);
        let rows = shape
            .rows
            .div_ceil(shape.usual_tiles(self.tiling.rows()) << usize::from(self.tiling.paired));
        let step = match self.kernel {
            GemmKernel::A8 => tokens,
            _ if self.tiling.is_elastic => TOKEN_STEP,
            _ => 2 * TOKEN_STEP,
        };
        rows.next_multiple_of(step).min(tokens)
    }

    /// Tokens times panels.
    fn area(&self, width: usize) -> f32 {
        (self.used_tokens() * width) as f32 / PANEL_ROWS as f32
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
        let (format, area, panels) =
            (self.weights.format, self.area(width), width as f32 / PANEL_ROWS as f32);
        let in_bf16 =
            area * (PANEL_ROWS * TILE_K) as f32 / self.chooser.chip.products_per_cycle as f32;
        let products = in_bf16
            * match self.kernel {
                GemmKernel::A8 | GemmKernel::MmaA8 => 0.5,
                // Its short products wait for shared memory, and each sum has a scale of its own.
                GemmKernel::A8SwapAb => 1.12,
                // Weights cannot be decoded into registers that a product still reads.
                GemmKernel::A16 => 1.15,
                GemmKernel::Mma | GemmKernel::Gemv => 1.,
            };
        let promotion = match (format, self.kernel) {
            (TileFormat::Fp8Block, GemmKernel::A8SwapAb) => 0.36 * area,
            (TileFormat::Fp8Block, _) => 0.18 * area,
            _ => 0.,
        };
        let arithmetic = products.max(panels * self.decode_cycles() + 0.52 * products) + promotion;
        let weight_bytes = panels * (format.tile_bytes() >> usize::from(self.tiling.paired)) as f32;
        let token_bytes = (self.used_tokens() * TILE_K) << usize::from(!self.kernel.takes_fp8());
        overlapped(arithmetic, (weight_bytes + token_bytes as f32) / PORT_BYTES_PER_CYCLE, 0.34)
    }

    /// To read the weights.
    fn memory_cycles(&self) -> f32 {
        let Chooser { chip, shape, .. } = self.chooser;
        let bytes = self.weights.tiles_per_group() * self.weights.format.tile_bytes();
        // An expert's short second tile falls out of step with its first, so L2 cannot serve it.
        let rows = self.tiling.rows();
        let overflows = shape.is_routed() && (9 * rows / 8..=2 * rows).contains(&shape.busy_rows);
        let reads = if overflows { shape.usual_tiles(rows) as f32 } else { shape.busy_groups() };
        reads * bytes as f32 / chip.bytes_per_cycle
    }

    /// Blocks that are not persistent start cold, once the first ones have ended.
    fn waves_of_clusters(&self, partition @ Partition { width, split, .. }: Partition) -> f32 {
        let chip = &self.chooser.chip;
        let clusters =
            SPLITS.iter().position(|&size| size == split).map_or(chip.sms, |at| chip.clusters[at]);
        let room = (clusters * split * self.blocks_per_sm(width)).max(1);
        self.blocks(partition).div_ceil(room) as f32
    }
}
