//! What one tile costs the SM that computes it.

use super::PORT_BYTES_PER_CYCLE;
use crate::cuda::abi::{PANEL_ROWS, TILE_K, TOKEN_STEP, TileFormat};
use crate::cuda::choice::Gemm;
use crate::cuda::problem::{GemmKernel, Partition};

/// To decode one K tile of one panel.
const DECODE_CYCLES: f32 = 270.;

impl Gemm<'_> {
    pub(super) fn k_tile_cycles(&self, width: usize) -> f32 {
        let (area, panels) = (self.area(width), width as f32 / PANEL_ROWS as f32);
        let in_bf16 =
            area * (PANEL_ROWS * TILE_K) as f32 / self.chooser.chip.products_per_cycle as f32;
        let products = match self.kernel {
            GemmKernel::A8 | GemmKernel::MmaA8 => 0.5 * in_bf16,
            // Its products are so short that only their latency counts.
            GemmKernel::A8SwapAb => 510.,
            // Weights cannot be decoded into registers that a product still reads.
            GemmKernel::A16 => 1.11 * in_bf16,
            GemmKernel::Mma | GemmKernel::Gemv => in_bf16,
        };
        // A narrow tile has less to issue while it waits for a product.
        let is_narrow = (self.tiling.tokens, width) == (128, 128) && !self.kernel.is_mma();
        let products = if is_narrow { 1.13 * products } else { products };
        let promotion = 0.73 * area * f32::from(self.weights.format == TileFormat::Fp8Block);
        let arithmetic = products.max(panels * self.decode_cycles() + 0.58 * products) + promotion;
        let loading = self.k_tile_bytes(width) / PORT_BYTES_PER_CYCLE;
        // Without TMA, the warps that multiply also issue the loads.
        let clash = if self.kernel.is_mma() { 0.34 * arithmetic.min(loading) } else { 0. };
        arithmetic.max(loading) + clash
    }

    pub(super) fn decode_cycles(&self) -> f32 {
        match self.weights.format {
            _ if self.kernel.takes_fp8() => 0.,
            TileFormat::Bf16 => 0.,
            format if format.traits().is_one_term => DECODE_CYCLES,
            _ => 4. * DECODE_CYCLES,
        }
    }

    /// What a block loads for one K tile. Tokens count half, since many blocks ask for the same ones.
    pub(super) fn k_tile_bytes(&self, width: usize) -> f32 {
        let panel_bytes = self.weights.format.tile_bytes() >> usize::from(self.tiling.paired);
        (panel_bytes * width) as f32 / PANEL_ROWS as f32
            + 0.5 * self.paid_tokens() * self.token_bytes_per_k_tile() as f32
    }

    pub(super) fn token_bytes_per_k_tile(&self) -> usize {
        TILE_K << usize::from(!self.kernel.takes_fp8())
    }

    /// From a tile's last product to the first of the next. Only Hopper's loads go on meanwhile.
    pub(super) fn epilogue_cycles(&self, width: usize) -> f32 {
        if self.kernel.is_mma() { 4900. } else { 2100. + 2.7 * self.area(width) }
    }

    /// To add up the sums of the blocks that share a tile.
    pub(super) fn exchange_cycles(&self, Partition { width, split, stream_k }: Partition) -> f32 {
        let area = self.area(width);
        match stream_k {
            Some(shares) => {
                let flags = if self.shares_sms() { 2760. } else { 2000. };
                flags + 5.9 * area * shares.parts() as f32 + 2500. * f32::from(shares.straddles())
            }
            None if split > 1 => 9.9 * area + (150. + 1.2 * area) * split as f32,
            None => 0.,
        }
    }

    /// Tokens times panels.
    fn area(&self, width: usize) -> f32 {
        self.paid_tokens() * width as f32 / PANEL_ROWS as f32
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
        used as f32 + 0.31 * (tokens - used) as f32
    }
}
