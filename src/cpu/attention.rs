//! Causal attention for the decoder, on the same threads and instructions as the layers.
//!
//! Each lane of a vector is one query. Keys and values are then only broadcast, as they lie in the
//! cache, and the softmax needs no sum across lanes.

use super::float::exp;
use super::kernel::Kernel;
use super::scratch::Scratch;
use super::simd::{LANES, Simd};
use super::threads;
use bytemuck::{cast, cast_ref};
use std::ops::Range;

type Lanes = [f32; LANES];

/// Sums in flight, enough to hide the latency of a multiply-add.
const TILE: usize = 4;
/// A score this far under the best adds nothing in F32, and would lead to slow subnormals.
const NEGLIGIBLE: f32 = -60.;

/// The keys or values of all heads: `[heads, room for tokens, width]`.
#[derive(Clone, Copy)]
pub(crate) struct Cached<'a> {
    pub data: &'a [f32],
    pub width: usize,
}

pub(crate) struct Attention<'a> {
    /// `[tokens, kv_heads, group, width]`: a group of query heads shares each key head.
    pub queries: &'a [f32],
    pub keys: Cached<'a>,
    pub values: Cached<'a>,
    pub kv_heads: usize,
    pub group: usize,
    /// The queries' places in the cache.
    pub positions: Range<usize>,
    /// Token `i` sees `j` when `0 <= i - j < window`.
    pub window: usize,
    pub scale: f32,
}

impl Attention<'_> {
    /// `[kv_heads, tokens, group, value width]`.
    pub(crate) fn run(&self) -> Vec<f32> {
        let (rows, width) = (self.positions.len() * self.group, self.values.width);
        let mut out = vec![0.; self.kv_heads * rows * width];
        let tasks = out.chunks_mut(rows * width).enumerate().flat_map(|(head, out)| {
            out.chunks_mut(LANES * width).enumerate().map(move |(i, out)| (head, i * LANES, out))
        });
        let seen = self.positions.end.min(self.window);
        let cycles = self.kv_heads * rows.div_ceil(LANES) * seen * (self.keys.width + width);
        let kernel = Kernel::current();
        threads::for_each(tasks, cycles, |(head, first_row, out)| {
            with_simd!(kernel, |simd| self.attend(simd, head, first_row, out))
        });
        out
    }

    /// Fills `out` with up to `LANES` rows of one key head.
    #[inline(always)]
    fn attend(&self, simd: impl Simd, head: usize, first_row: usize, out: &mut [f32]) {
        let Self { kv_heads, group, window, .. } = *self;
        let (key_width, value_width) = (self.keys.width, self.values.width);
        // Spare lanes repeat the last row.
        let last_lane = out.len() / value_width - 1;
        let rows: [usize; LANES] = std::array::from_fn(|lane| first_row + lane.min(last_lane));
        let positions = rows.map(|row| self.positions.start + row / group);
        let seen = (positions[0] + 1).saturating_sub(window)..positions[last_lane] + 1;

        let mut scratch = Scratch::new((key_width + seen.len() + value_width) * LANES);
        let (queries, rest) = scratch.as_chunks_mut::<LANES>().0.split_at_mut(key_width);
        let (scores, mixed) = rest.split_at_mut(seen.len());
        for (lane, row) in rows.into_iter().enumerate() {
            let start = ((row / group * kv_heads + head) * group + row % group) * key_width;
            for (channel, value) in queries.iter_mut().zip(&self.queries[start..]) {
                channel[lane] = value * self.scale;
            }
        }

        let [keys, values] = [self.keys, self.values].map(|Cached { data, width }| {
            &data[data.len() / kv_heads * head + seen.start * width..][..seen.len() * width]
        });
        multiply(simd, keys, (key_width, 1), queries, scores);
        for (lane, position) in positions.into_iter().enumerate() {
            let first = (position + 1).saturating_sub(window) - seen.start;
            for key in (0..first).chain(position + 1 - seen.start..seen.len()) {
                scores[key][lane] = f32::NEG_INFINITY;
            }
        }
        let totals = exponentiate(scores);
        multiply(simd, values, (1, value_width), scores, mixed);

        for (lane, row) in out.chunks_exact_mut(value_width).enumerate() {
            let factor = totals[lane].recip();
            for (value, channel) in row.iter_mut().zip(&*mixed) {
                *value = channel[lane] * factor;
            }
        }
    }
}

/// `out[i]` is the sum over `j` of `matrix[i, j] * vectors[j]`, for a matrix with these strides.
#[inline(always)]
fn multiply(
    simd: impl Simd,
    matrix: &[f32],
    (i_stride, j_stride): (usize, usize),
    vectors: &[Lanes],
    out: &mut [Lanes],
) {
    for (index, out) in out.chunks_mut(TILE).enumerate() {
        let row = |i: usize| &matrix[(index * TILE + i.min(out.len() - 1)) * i_stride..];
        let rows: [&[f32]; TILE] = std::array::from_fn(row);
        let mut sums = [simd.splat(0); TILE];
        for (j, vector) in vectors.iter().enumerate() {
            let vector = simd.load(cast_ref(vector));
            for i in 0..TILE {
                sums[i] = simd.mul_add(simd.splat_f32(rows[i][j * j_stride]), vector, sums[i]);
            }
        }
        for (out, sum) in out.iter_mut().zip(sums) {
            *out = cast(simd.to_line(sum));
        }
    }
}

/// The softmax of each lane, short of dividing by the totals that it returns.
#[inline(always)]
fn exponentiate(scores: &mut [Lanes]) -> Lanes {
    let (mut best, mut totals) = ([f32::NEG_INFINITY; LANES], [0.; LANES]);
    for key in &*scores {
        for lane in 0..LANES {
            best[lane] = if key[lane] > best[lane] { key[lane] } else { best[lane] };
        }
    }
    for key in scores {
        for lane in 0..LANES {
            let below = key[lane] - best[lane];
            key[lane] = if below < NEGLIGIBLE { 0. } else { exp(below) };
            totals[lane] += key[lane];
        }
    }
    totals
}
