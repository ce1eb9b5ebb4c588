//! Many tokens times a weight tile. Each [`TILE_K`] columns are decoded once into the L1 cache, and
//! a microkernel then multiplies them by six tokens at a time, with its sums in registers.
//!
//! `PER_WORD` is the number of columns in 32 bits of either operand: 1 for F32, 2 for I16, 4 for I8.

use super::algorithm::Algorithm;
#[cfg(target_arch = "x86_64")]
use super::amx_microkernel::AmxMicrokernel;
use super::decode::{Code, decode_panel, with_code};
use super::encode::{LARGEST_I8, integer_scale, k_tile_words};
use super::fit::divide_by_norms;
use super::input::PackedInput;
use super::layout::{Layout, TILE_K};
use super::microkernel::{Decoded, Microkernel, Tokens};
use super::outliers::ByKTile;
use super::output::Output;
use super::tile::{Sums, TILE_PANELS, WeightTile};
use crate::cpu::float::ROUNDING_MAGIC;
use crate::cpu::scratch::Buffers;
use crate::cpu::simd::{LANES, Lanes, Line, Simd, prefetch_l2};
use bytemuck::{cast, cast_slice_mut, from_bytes_mut};
use std::ops::Range;

/// The largest I16 weight.
const LARGEST_I16_WEIGHT: f32 = 8191.;

/// Consecutive tiles of tokens that one task multiplies by each of its weight tiles.
pub(super) struct TokenBlock<'a> {
    input: &'a PackedInput,
    tiles: &'a [Range<usize>],
    outliers: ByKTile,
    out: &'a Output<'a>,
}

impl<'a> TokenBlock<'a> {
    pub(super) fn new(
        layout: &Layout,
        input: &'a PackedInput,
        tiles: &'a [Range<usize>],
        out: &'a Output,
    ) -> Self {
        let tokens = tiles[0].start..tiles[tiles.len() - 1].end;
        let k_tiles = layout.packed_cols().div_ceil(TILE_K);
        let outliers = ByKTile::new(tokens.map(|token| input.outliers(token)), k_tiles);
        Self { input, tiles, outliers, out }
    }
}

/// Adds the products of `block` to `sums`, which has an entry a token.
pub(super) fn multiply(
    weights: &WeightTile,
    block: &TokenBlock,
    algorithm: Algorithm,
    sums: &mut [Sums],
) {
    match algorithm {
        Algorithm::GemmI8 => multiply_in::<4>(weights, block, sums),
        Algorithm::GemmI16 => multiply_in::<2>(weights, block, sums),
        _ => multiply_in::<1>(weights, block, sums),
    }
}

fn multiply_in<const PER_WORD: usize>(
    weights: &WeightTile,
    TokenBlock { input, tiles, outliers, out }: &TokenBlock,
    sums: &mut [Sums],
) {
    let (kernel, packed_cols) = (weights.kernel, weights.layout.packed_cols());
    let (k_tiles, tile_lines) = (packed_cols.div_ceil(TILE_K), TILE_PANELS * TILE_K / PER_WORD);
    #[cfg(target_arch = "x86_64")]
    let mut amx =
        kernel.amx.filter(|_| PER_WORD == 4).map(|amx| AmxMicrokernel::new(amx.configure()));
    // A tile unit outruns L2, which holds the sums. So it adds several K tiles to them at a time.
    let together = if PER_WORD == 4 && kernel.has_amx() { 3 } else { 1 };
    let mut buffers = Buffers::new([together * (tile_lines + TILE_PANELS), TILE_K]);
    let [decoded, floats] = buffers.split().map(cast_slice_mut::<_, Line>);
    for first in (0..k_tiles).step_by(together) {
        let group = first..k_tiles.min(first + together);
        for (k_tile, to) in group.clone().zip(decoded.chunks_mut(tile_lines + TILE_PANELS)) {
            decode::<PER_WORD>(
                weights,
                k_tile,
                to.split_at_mut(tile_lines),
                floats,
                (outliers, sums),
            );
        }
        let tokens_of = |tile: &Range<usize>, k_tile: usize| {
            &input.words_from(tile.start)[k_tile * k_tile_words(PER_WORD) * tile.len()..]
        };
        for (index, tile) in tiles.iter().enumerate() {
            let own = tile.start - tiles[0].start..tile.end - tiles[0].start;
            for (k_tile, decoded) in group.clone().zip(decoded.chunks(tile_lines + TILE_PANELS)) {
                // The first K tiles each fetch a line of every output, which is stored after the last.
                if let Some(panel) = weights.indices.get(k_tile) {
                    tile.clone().for_each(|token| out.prefetch(token, panel * LANES));
                }
                let upcoming = match tiles.get(index + 1) {
                    Some(next_tile) => tokens_of(next_tile, k_tile),
                    None => tokens_of(&tiles[0], (k_tile + together) % k_tiles),
                };
                let tokens = Tokens { words: tokens_of(tile, k_tile), upcoming: upcoming.as_ptr() };
                let (lines, scales) = decoded.split_at(tile_lines);
                let decoded = &Decoded { lines, scales: &scales.as_chunks().0[0] };
                #[cfg(target_arch = "x86_64")]
                if let Some(amx) = &mut amx {
                    amx.add_products(kernel, decoded, tokens, (sums, own.clone()));
                    continue;
                }
                let steps = TILE_K.min(packed_cols - k_tile * TILE_K).div_ceil(PER_WORD);
                Microkernel::<PER_WORD>::add_products(
                    weights,
                    decoded,
                    steps,
                    tokens,
                    &mut sums[own.clone()],
                );
            }
        }
    }
    #[cfg(target_arch = "x86_64")]
    amx.into_iter().for_each(|amx| amx.finish(kernel, sums));
}

/// Writes the lines and the scales of a [`Decoded`], and adds the products of the K tile's outliers.
fn decode<const PER_WORD: usize>(
    weights: &WeightTile,
    k_tile: usize,
    (lines, scales): (&mut [Line], &mut [Line]),
    floats: &mut [Line],
    (outliers, sums): (&ByKTile, &mut [Sums]),
) {
    let (kernel, layout, first) = (weights.kernel, weights.layout, k_tile * TILE_K);
    let floats: &mut [Line; TILE_K] = from_bytes_mut(cast_slice_mut(floats));
    let rebias = with_code!(kernel, layout.encoding, |C| C::REBIAS);
    let (mut multipliers, cols) = ([rebias; TILE_K], TILE_K.min(layout.packed_cols() - first));
    // After its last columns, a thread most likely goes on to the next weight tile.
    let (k_tile_lines, is_last) =
        (TILE_K / layout.encoding.per_word(), first + cols == layout.packed_cols());
    let ahead =
        if is_last { TILE_PANELS * layout.lines - k_tile * k_tile_lines } else { k_tile_lines };
    // The activations were multiplied by the norms. All columns then count alike in the output, so an
    // integer grid that is fine for the largest values is fine for all.
    if let Some(norms) = weights.norms.filter(|_| PER_WORD > 1) {
        let norms = &norms.relative[first..first + TILE_K];
        with_simd!(kernel, |_| divide_by_norms(rebias, norms, &mut multipliers));
    }
    // Scales lie apart from the codes. Each K tile fetches its share of the next weight tile's.
    let scale_lines = layout.scale_lines();
    let share = scale_lines.div_ceil(layout.packed_cols().div_ceil(TILE_K)) * TILE_PANELS;
    for line in k_tile * share..(k_tile * share + share).min(TILE_PANELS * scale_lines) {
        prefetch_l2(weights.panels[0].row_scales, TILE_PANELS * scale_lines + line);
    }
    let outs = lines.chunks_exact_mut(TILE_K / PER_WORD).zip(scales);
    for (p, (lines, scales)) in outs.enumerate().take(weights.len) {
        let columns = if PER_WORD == 1 { &mut lines[..cols] } else { &mut floats[..cols] };
        let amax =
            decode_panel(kernel, layout, &weights.panels[p], (first, ahead), &multipliers, columns);
        if PER_WORD > 1 {
            let padded = cols.next_multiple_of(PER_WORD);
            floats[cols..padded].fill([0; LANES]);
            with_simd!(kernel, |simd| {
                *scales = to_integers::<_, PER_WORD>(simd, &floats[..padded], amax, lines);
                outliers.add(simd, (k_tile, p), floats, sums);
            });
        }
    }
}

/// Rounds the rows of `columns` to integers, packed as the activations are. Returns their scales.
#[inline(always)]
fn to_integers<S: Simd, const PER_WORD: usize>(
    simd: S,
    columns: &[Line],
    amax: Lanes,
    out: &mut [Line],
) -> Line {
    let largest = if PER_WORD == 4 { LARGEST_I8 } else { LARGEST_I16_WEIGHT };
    let [mut multipliers, mut scales] = [[0.; LANES]; 2];
    for lane in 0..LANES {
        (multipliers[lane], scales[lane]) = integer_scale(largest, amax[lane]);
    }
    let multipliers = simd.load_lanes(&multipliers);
    for (out, columns) in out.iter_mut().zip(columns.chunks_exact(PER_WORD)) {
        let (low, high) = columns.split_at(PER_WORD / 2);
        let low = to_half_word(simd, low, multipliers);
        let high = simd.shift_left(to_half_word(simd, high, multipliers), 16);
        *out = simd.to_line(simd.or(simd.mask(low, 0xffff), high));
    }
    cast(scales)
}

/// One column as I16, or two as I8 plus [`Simd::BYTE_OFFSET`], in the low half of each lane.
#[inline(always)]
fn to_half_word<S: Simd>(simd: S, columns: &[Line], multipliers: S::Vector) -> S::Vector {
    let low_byte = ROUNDING_MAGIC + S::BYTE_OFFSET as f32;
    // This leaves eight bits of fraction under the integer. The half makes their loss a rounding.
    let second_byte = ROUNDING_MAGIC / 256. + S::BYTE_OFFSET as f32 + 0.5;
    let first = simd.load(&columns[0]);
    let Some(second) = columns.get(1) else {
        return simd.mul_add(first, multipliers, simd.splat_f32(ROUNDING_MAGIC));
    };
    let low = simd.mul_add(first, multipliers, simd.splat_f32(low_byte));
    let high = simd.mul_add(simd.load(second), multipliers, simd.splat_f32(second_byte));
    simd.select(0xff, low, high)
}
