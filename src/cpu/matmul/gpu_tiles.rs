//! One token times weights in a GPU's tiles, which `cuda/format/tiles.cuh` describes. An offloaded
//! expert is in host memory only in that layout.
//!
//! There a line of weights runs along a row, in an order that suits the tensor cores. So the token is
//! spread out in the same order, and lanes are added up at the end.

use super::decode::{Code, E2M1, E4M3, byte_scales};
use super::layout::{Scales, TILE_K};
use crate::cpu::float::power_of_two;
use crate::cpu::kernel::Kernel;
use crate::cpu::scratch::Scratch;
use crate::cpu::simd::{LANES, Lanes, Line, Simd, prefetch};
use crate::format::Format;
use crate::format::element::Element;
use bytemuck::{cast_slice, pod_read_unaligned};
use std::array::from_fn;

/// The weight rows of a tile.
pub(in crate::cpu) const PANEL_ROWS: usize = 64;
/// The tiles that one call multiplies. They lie one after the other, and threads take them in turn.
const RUN_TILES: usize = 8;
/// The prefetch distance in cache lines.
const PREFETCH_LINES: usize = 24;

/// One matrix. FP8 has a scale for each tile in `Fp8Block`, and only those of its rows in `Fp8Channel`.
#[derive(Clone, Copy)]
pub(crate) struct GpuTiles<'a> {
    pub format: Format,
    pub k_tiles: usize,
    pub codes: &'a [u8],
    pub scales: &'a [u8],
    pub row_scales: &'a [f32],
}

impl GpuTiles<'_> {
    /// The runs of tiles in each panel.
    pub(in crate::cpu) fn runs(&self) -> usize {
        self.k_tiles.div_ceil(RUN_TILES)
    }

    /// For each K tile, a vector of `token` for each vector that a line decodes to.
    pub(in crate::cpu) fn spread(&self, token: &[f32]) -> Scratch {
        let is_fp4 = self.format.element() == Element::E2M1;
        let vectors = if is_fp4 { 16 } else { 32 };
        let mut spread = Scratch::new(self.k_tiles * vectors * LANES);
        for (k_tile, out) in spread.as_chunks_mut::<LANES>().0.chunks_mut(vectors).enumerate() {
            let (mut x, own) = ([0.; TILE_K], token.chunks(TILE_K).nth(k_tile).unwrap_or_default());
            let rebias = if is_fp4 { E2M1::REBIAS } else { E4M3::<false>::REBIAS };
            x.iter_mut().zip(own).for_each(|(to, value)| *to = value * rebias);
            if is_fp4 { spread_for_e2m1(&x, out) } else { spread_for_e4m3(&x, out) }
        }
        spread
    }

    /// One run's part of the products of a panel's rows with a token from [`Self::spread`], before their
    /// row scales. Runs are counted through all panels.
    pub(in crate::cpu) fn multiply(
        &self,
        kernel: Kernel,
        run: usize,
        token: &[f32],
    ) -> [f32; PANEL_ROWS] {
        let (panel, first) = (run / self.runs(), run % self.runs() * RUN_TILES);
        let tiles = self.row_scales.len() / PANEL_ROWS * self.k_tiles;
        let (codes, scales, vectors) =
            (self.codes.len() / tiles, self.scales.len() / tiles, token.len() / self.k_tiles);
        let mut sums = [[0.; LANES]; PANEL_ROWS];
        with_simd!(kernel, |simd| {
            for k_tile in first..self.k_tiles.min(first + RUN_TILES) {
                let tile = panel * self.k_tiles + k_tile;
                let (lines, scales) = (
                    cast_slice(&self.codes[tile * codes..][..codes]),
                    &self.scales[tile * scales..][..scales],
                );
                let token = token[k_tile * vectors..][..vectors].as_chunks().0;
                match self.format {
                    Format::Nvfp4 => add_e2m1::<_, true>(simd, lines, scales, token, &mut sums),
                    Format::Mxfp4 => add_e2m1::<_, false>(simd, lines, scales, token, &mut sums),
                    Format::Mxfp8 => add_e4m3::<_, true>(simd, lines, scales, token, &mut sums),
                    Format::Fp8Tensor | Format::Fp8Channel | Format::Fp8Block { .. } => {
                        add_e4m3::<_, false>(simd, lines, scales, token, &mut sums)
                    }
                }
            }
            let mut rows = [0.; PANEL_ROWS];
            // An NVFP4 scale decodes 2^23 too large here, and its row's is stored 2^7 too large.
            let factor = if self.format == Format::Nvfp4 { power_of_two(-30) } else { 1. };
            for (row, sum) in rows.iter_mut().enumerate() {
                *sum = match self.format.element() {
                    Element::E4M3 => simd.sum(simd.load_lanes(&sums[row])),
                    Element::E2M1 => {
                        let own = simd
                            .load(&from_fn(|lane| if lane % 2 == row % 2 { u32::MAX } else { 0 }));
                        simd.sum(simd.and(simd.load_lanes(&sums[row / 2]), own)) * factor
                    }
                };
            }
            rows
        })
    }
}

/// Adds one tile to the sums of each row. A row is two lines, and of every 16 the even ones come first.
#[inline(always)]
fn add_e4m3<S: Simd, const IS_MX: bool>(
    simd: S,
    lines: &[Line],
    scales: &[u8],
    token: &[Lanes],
    sums: &mut [Lanes; PANEL_ROWS],
) {
    let (lines, token) = (&lines[..2 * PANEL_ROWS], &token[..32]);
    let by_parity: [f32; 2] =
        if scales.is_empty() { [1.; 2] } else { pod_read_unaligned(&scales[..8]) };
    for slot in 0..PANEL_ROWS {
        let (swizzle, parity) = (slot % 8, slot / 8 % 2);
        let pair = slot / 16 * 8 + swizzle;
        let mut sum = simd.load_lanes(&sums[2 * pair + parity]);
        unrolled!(for half in [0, 1] {
            let (line, first_chunk) = (&lines[2 * slot + half], (4 * half) ^ swizzle);
            prefetch(line, PREFETCH_LINES);
            let scale = if IS_MX {
                let of_chunk =
                    |chunk: usize| scales[8 * pair + chunk / 4 * 4 + 2 * parity + chunk / 2 % 2];
                let both = [of_chunk(first_chunk), of_chunk(first_chunk ^ 2)];
                mx_scales::<S, 121>(simd, from_fn(|lane| both[lane / 8]))
            } else {
                simd.splat_f32(by_parity[parity])
            };
            let (words, mut part) = (simd.load(line), simd.splat(0));
            unrolled!(for byte in [0, 1, 2, 3] {
                let x = simd.load_lanes(&token[4 * first_chunk + byte]);
                part = simd.mul_add(E4M3::<false>::column(simd, words, byte), x, part);
            });
            sum = simd.mul_add(part, scale, sum);
        });
        sums[2 * pair + parity] = simd.to_lanes(sum);
    }
}

/// The same for each pair of rows. A line has half a K tile of both, in alternate lanes.
#[inline(always)]
fn add_e2m1<S: Simd, const IS_NVFP4: bool>(
    simd: S,
    lines: &[Line],
    scales: &[u8],
    token: &[Lanes],
    sums: &mut [Lanes; PANEL_ROWS],
) {
    for (half, (lines, x)) in
        lines.as_chunks::<32>().0.iter().zip(token.as_chunks::<8>().0).enumerate()
    {
        for (pair, (line, sums)) in lines.iter().zip(&mut *sums).enumerate() {
            prefetch(line, PREFETCH_LINES);
            let (words, at) = (to_nibbles(simd, simd.load(line)), 2 * pair + half);
            // Of a lane's first 16 columns, and of its second.
            let mut parts = [simd.splat(0); 2];
            unrolled!(for nibble in [0, 1, 2, 3, 4, 5, 6, 7] {
                let part = &mut parts[PAIR_OF_NIBBLE[nibble % 4] / 2];
                *part = simd.mul_add(
                    E2M1::column(simd, words, nibble),
                    simd.load_lanes(&x[nibble]),
                    *part,
                );
            });
            let mut sum = simd.load_lanes(sums);
            if IS_NVFP4 {
                let both: [u16; 4] = pod_read_unaligned(&scales[8 * at..][..8]);
                let both = simd.load(&from_fn(|lane| both[lane % 4].into()));
                sum = simd.mul_add(parts[0], byte_scales(simd, Scales::E5M3, both), sum);
                sum = simd.mul_add(
                    parts[1],
                    byte_scales(simd, Scales::E5M3, simd.shift_right(both, 8)),
                    sum,
                );
            } else {
                let bytes: [u8; 4] = pod_read_unaligned(&scales[4 * at..][..4]);
                let scale =
                    mx_scales::<S, 127>(simd, from_fn(|lane| bytes[lane % 2 * 2 + lane / 2 % 2]));
                sum = simd.mul_add(simd.add(parts[0], parts[1]), scale, sum);
            }
            *sums = simd.to_lanes(sum);
        }
    }
}

/// A tile stores an E8M0 scale with `ADDED` added.
#[inline(always)]
fn mx_scales<S: Simd, const ADDED: u8>(simd: S, bytes: [u8; LANES]) -> S::Vector {
    let codes = from_fn(|lane| bytes[lane].wrapping_sub(ADDED).into());
    byte_scales(simd, Scales::E8M0, simd.load(&codes))
}

/// Gathers the scattered bits of four pairs of E2M1 codes. Each half of a lane gets the pairs in the
/// order of [`PAIR_OF_NIBBLE`].
#[inline(always)]
fn to_nibbles<S: Simd>(simd: S, words: S::Vector) -> S::Vector {
    let mut nibbles = simd.mask(words, 0x0007_0007);
    for (bits, mask) in [(1, 0x0070_0070), (2, 0x0700_0700), (4, 0xc000_c000)] {
        nibbles = simd.or(nibbles, simd.mask(simd.shift_left(words, bits), mask));
    }
    for (bits, mask) in [(6, 0x0008_0008), (5, 0x0080_0080), (4, 0x0800_0800), (1, 0x3000_3000)] {
        nibbles = simd.or(nibbles, simd.mask(simd.shift_right(words, bits), mask));
    }
    nibbles
}

const PAIR_OF_NIBBLE: [usize; 4] = [2, 1, 0, 3];

/// The column of the first of a pair of numbers. Of every 16 columns, thread `t` of a quad has two pairs.
fn pair_col(t: usize, pair: usize) -> usize {
    2 * t + 8 * pair
}

/// Four vectors for each chunk that a line may begin with. Its other three chunks follow from the swizzle.
fn spread_for_e4m3(x: &[f32; TILE_K], out: &mut [Lanes]) {
    let quad = |chunk, byte: usize| from_fn(|t| x[16 * chunk + pair_col(t, byte / 2) + byte % 2]);
    let quads: [[f32; 4]; 32] = from_fn(|index| quad(index / 4, index % 4));
    for (index, out) in out.iter_mut().enumerate() {
        *out = bytemuck::cast(from_fn::<_, 4, _>(|chunk| quads[index ^ (4 * chunk)]));
    }
}

/// Eight vectors for each half of the K tile.
fn spread_for_e2m1(x: &[f32; TILE_K], out: &mut [Lanes]) {
    for (index, out) in out.iter_mut().enumerate() {
        let (half, second, pair) = (index / 8, index / 4 % 2, PAIR_OF_NIBBLE[index % 4]);
        *out =
            from_fn(|lane| x[64 * half + 32 * (lane / 2 % 2) + pair_col(lane / 4, pair) + second]);
    }
}
