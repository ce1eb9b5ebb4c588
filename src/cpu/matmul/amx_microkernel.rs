//! The I8 microkernel on Intel's tile unit: 16 tokens times [`TILE_K`] columns of a weight tile.

use super::encode::k_tile_words;
use super::layout::TILE_K;
use super::microkernel::{Decoded, Tokens};
use super::tile::{Sums, TILE_PANELS};
use crate::cpu::kernel::Kernel;
use crate::cpu::simd::{Line, Simd, TILE_ROWS, Tiles, prefetch_l2};
use std::ops::Range;

const STEPS: usize = TILE_K / 4;
const WORDS: usize = k_tile_words(4);

/// Holds each call's products until those of the next have been started, since the unit and the vector
/// ports then work at once.
#[repr(C, align(64))]
pub(super) struct AmxMicrokernel<'a> {
    products: [[Line; TILE_ROWS]; TILE_PANELS],
    row_scales: [Line; TILE_PANELS],
    tokens: &'a [u32],
    /// The sums that the products are to be added to.
    own: Range<usize>,
    tiles: Tiles,
}

impl<'a> AmxMicrokernel<'a> {
    pub(super) fn new(tiles: Tiles) -> Self {
        let (products, row_scales) = bytemuck::Zeroable::zeroed();
        Self { products, row_scales, tokens: &[], own: 0..0, tiles }
    }

    /// Adds the products to the sums `own`, by the time of [`Self::finish`]. The words of `tokens` go
    /// on for 16 tokens, however few there are.
    pub(super) fn add_products(
        &mut self,
        kernel: Kernel,
        decoded: &Decoded,
        tokens: Tokens<'a>,
        (sums, own): (&mut [Sums], Range<usize>),
    ) {
        let Self { products, row_scales, tiles, .. } = self;
        let (lines, sums) =
            (decoded.lines.as_chunks().0, &mut sums[std::mem::replace(&mut self.own, own)]);
        let last = std::mem::replace(&mut self.tokens, tokens.words);
        with_simd!(kernel, |simd| {
            tiles.load_rows(tokens.words, WORDS);
            macro_rules! for_panels {
                ($($p:literal),*) => {
                    $(
                        tiles.multiply::<$p>(&lines[$p]);
                        for line in ($p..WORDS).step_by(TILE_PANELS) {
                            prefetch_l2(tokens.upcoming, line);
                        }
                        add_scaled(simd, &products[$p], (last, &row_scales[$p]), $p, sums);
                    )*
                    $(tiles.store::<$p>(&mut products[$p]);)*
                };
            }
            for_panels!(0, 1, 2, 3);
            *row_scales = *decoded.scales;
        });
    }

    pub(super) fn finish(self, kernel: Kernel, sums: &mut [Sums]) {
        with_simd!(kernel, |simd| {
            for (p, (products, scales)) in self.products.iter().zip(&self.row_scales).enumerate() {
                add_scaled(simd, products, (self.tokens, scales), p, &mut sums[self.own.clone()]);
            }
        });
    }
}

/// Adds a line of `products` to panel `p` of each token's sums.
#[inline(always)]
fn add_scaled<S: Simd>(
    simd: S,
    products: &[Line; TILE_ROWS],
    (tokens, row_scales): (&[u32], &Line),
    p: usize,
    sums: &mut [Sums],
) {
    let row_scales = simd.load(row_scales);
    for ((products, token), sums) in products.iter().zip(tokens.as_chunks::<WORDS>().0).zip(sums) {
        let exact = simd.finish_bytes(simd.load(products), simd.splat(token[STEPS + 1]));
        let part = simd.mul(simd.i32_to_f32(exact), simd.splat(token[STEPS]));
        sums[p] = simd.to_line(simd.mul_add(part, row_scales, simd.load(&sums[p])));
    }
}
