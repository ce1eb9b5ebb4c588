//! The inner loop of a scan. Each column of a head's state evolves by itself, so a strip of columns
//! stays in L1 for a run of tokens. One sweep over it writes a token and reads for the next.

use crate::cpu::scratch::Scratch;
use crate::cpu::simd::{LANES, Lanes, Simd};

/// What one token does to a head's state `S`, with the scales of its `q` and `k` folded in:
///
/// ```text
/// u = write * (v - recall * k S)        Mamba-2 recalls nothing
/// out = read * q S + overlap * u + skip * v
/// S = S + shrink * S + outer(k, u)
/// ```
#[derive(Clone, Copy, Default)]
pub(super) struct Gates {
    /// The decay less 1, which keeps its digits near 1 and makes no subnormals near 0.
    pub shrink: f32,
    pub recall: f32,
    pub write: f32,
    pub read: f32,
    pub overlap: f32,
}

pub(super) struct Tokens<'a> {
    /// Each token's q, k and v.
    pub inputs: &'a [f32],
    pub stride: usize,
    pub gates: &'a [Gates],
    pub skip: f32,
}

/// Of a strip's row. Two hide the latency of the sums, where there are registers for them.
const MOST_VECTORS: usize = 2;

#[inline(always)]
fn vectors<S: Simd>() -> usize {
    S::TILE_VECTORS.min(MOST_VECTORS)
}

/// `[strips, key_width, strip's columns]`, padded with zeros.
pub(super) struct HeadState {
    strips: Scratch,
    key_width: usize,
    value_width: usize,
}

impl HeadState {
    #[inline(always)]
    pub(super) fn new<S: Simd>(rows: &[f32], (key_width, value_width): (usize, usize)) -> Self {
        let cols = vectors::<S>() * LANES;
        let mut strips = Scratch::new(key_width * value_width.next_multiple_of(cols));
        if !value_width.is_multiple_of(cols) {
            strips.fill(0.);
        }
        for (key, row) in rows.chunks_exact(value_width).enumerate() {
            for (strip, from) in row.chunks(cols).enumerate() {
                copy(from, &mut strips[(strip * key_width + key) * cols..], cols);
            }
        }
        Self { strips, key_width, value_width }
    }

    #[inline(always)]
    pub(super) fn save<S: Simd>(&self, rows: &mut [f32]) {
        let cols = vectors::<S>() * LANES;
        for (key, row) in rows.chunks_exact_mut(self.value_width).enumerate() {
            for (strip, to) in row.chunks_mut(cols).enumerate() {
                copy(&self.strips[(strip * self.key_width + key) * cols..][..to.len()], to, cols);
            }
        }
    }

    #[inline(always)]
    pub(super) fn advance<S: Simd, const RECALLS: bool>(
        &mut self,
        simd: S,
        tokens: &Tokens,
        outs: &mut [&mut [f32]],
    ) {
        let (width, cols) = (self.key_width, vectors::<S>() * LANES);
        let input = |token: usize| &tokens.inputs[token * tokens.stride..][..tokens.stride];
        let splat = |value| simd.splat_f32(value);
        for (index, strip) in self.strips.chunks_exact_mut(width * cols).enumerate() {
            let (strip, own) =
                (strip.as_chunks_mut().0, index * cols..self.value_width.min((index + 1) * cols));
            let mut reads = Reads::new(simd);
            let (q, k) = input(0).split_at(width);
            for ((row, &q), &k) in strip.chunks_exact(vectors::<S>()).zip(q).zip(k) {
                for (vector, lanes) in row.iter().enumerate() {
                    reads.add::<RECALLS>(simd, vector, simd.load_lanes(lanes), [q, k]);
                }
            }
            for (token, (gates, out)) in tokens.gates.iter().zip(&mut *outs).enumerate() {
                let mut lanes = [[0.; LANES]; MOST_VECTORS];
                copy(&input(token)[2 * width..][own.clone()], lanes.as_flattened_mut(), cols);
                let mut updates = [simd.splat(0); MOST_VECTORS];
                for vector in 0..vectors::<S>() {
                    let v = simd.load_lanes(&lanes[vector]);
                    let new = if RECALLS {
                        simd.mul_add(splat(-gates.recall), reads.by_k[vector], v)
                    } else {
                        v
                    };
                    updates[vector] = simd.mul(splat(gates.write), new);
                    let mut sum = simd.mul(splat(gates.read), reads.by_q[vector]);
                    sum = simd.mul_add(splat(gates.overlap), updates[vector], sum);
                    lanes[vector] = simd.to_lanes(simd.mul_add(splat(tokens.skip), v, sum));
                }
                copy(&lanes.as_flattened()[..own.len()], &mut out[own.clone()], cols);
                // The last token's reads are dropped.
                let next = input((token + 1).min(tokens.gates.len() - 1)).split_at(width);
                reads = sweep::<S, RECALLS>(
                    simd,
                    strip,
                    (gates.shrink, &input(token)[width..], updates),
                    next,
                );
            }
        }
    }
}

/// `q S` and `k S` for a strip.
struct Reads<S: Simd> {
    by_q: [S::Vector; MOST_VECTORS],
    by_k: [S::Vector; MOST_VECTORS],
}

impl<S: Simd> Reads<S> {
    #[inline(always)]
    fn new(simd: S) -> Self {
        Self { by_q: [simd.splat(0); MOST_VECTORS], by_k: [simd.splat(0); MOST_VECTORS] }
    }

    #[inline(always)]
    fn add<const RECALLS: bool>(&mut self, simd: S, vector: usize, s: S::Vector, [q, k]: [f32; 2]) {
        self.by_q[vector] = simd.mul_add(simd.splat_f32(q), s, self.by_q[vector]);
        if RECALLS {
            self.by_k[vector] = simd.mul_add(simd.splat_f32(k), s, self.by_k[vector]);
        }
    }
}

#[inline(always)]
fn sweep<S: Simd, const RECALLS: bool>(
    simd: S,
    strip: &mut [Lanes],
    (shrink, k, updates): (f32, &[f32], [S::Vector; MOST_VECTORS]),
    (next_q, next_k): (&[f32], &[f32]),
) -> Reads<S> {
    let (mut reads, shrink) = (Reads::new(simd), simd.splat_f32(shrink));
    let rows = strip.chunks_exact_mut(vectors::<S>());
    for (((row, &k), &next_q), &next_k) in rows.zip(k).zip(next_q).zip(next_k) {
        for (vector, lanes) in row.iter_mut().enumerate() {
            let old = simd.load_lanes(lanes);
            let new =
                simd.mul_add(simd.splat_f32(k), updates[vector], simd.mul_add(shrink, old, old));
            *lanes = simd.to_lanes(new);
            reads.add::<RECALLS>(simd, vector, new, [next_q, next_k]);
        }
    }
    reads
}

/// Copies `from` to the start of `to`. The usual length is a constant, which saves a call.
#[inline(always)]
fn copy(from: &[f32], to: &mut [f32], usual: usize) {
    if from.len() == usual {
        to[..usual].copy_from_slice(&from[..usual]);
    } else {
        to[..from.len()].copy_from_slice(from);
    }
}
