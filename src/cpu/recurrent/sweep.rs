//! The inner loops of a scan. Each column of a head's state evolves by itself, so a strip of columns
//! stays in L1 for two sweeps: one reads it for all of a chunk's tokens, and one writes them.

use super::chunk::{Chunk, Key};
use crate::cpu::scratch::Scratch;
use crate::cpu::simd::{LANES, Lanes, Simd, prefetch_l2};
use crate::format::limits::MAX_SCAN_KEY_WIDTH;

/// Of a strip's row.
const MOST_VECTORS: usize = 2;

/// The hardware stops fetching ahead at the end of each page.
const LINES_AHEAD: usize = 64;

type Row<S> = [<S as Simd>::Vector; MOST_VECTORS];

#[inline(always)]
pub(super) fn vectors<S: Simd>() -> usize {
    S::TILE_VECTORS.min(MOST_VECTORS)
}

/// `[strips, key_width, strip's columns]`, padded with zeros.
pub(super) struct HeadState {
    strips: Scratch,
    key_width: usize,
    value_width: usize,
}

impl HeadState {
    /// Also fetches `target`, the rows that it will be saved to.
    #[inline(always)]
    pub(super) fn new<S: Simd>(
        [rows, target]: [&[f32]; 2],
        (key_width, value_width): (usize, usize),
    ) -> Self {
        let cols = vectors::<S>() * LANES;
        let mut strips = Scratch::new(key_width * value_width.next_multiple_of(cols));
        if !value_width.is_multiple_of(cols) {
            strips.fill(0.);
        }
        for (key, row) in rows.chunks_exact(value_width).enumerate() {
            for line in 0..value_width.div_ceil(LANES) {
                prefetch_l2(row.as_ptr(), LINES_AHEAD + line);
                prefetch_l2(target[key * value_width..].as_ptr(), line);
            }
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

    /// `outs` holds each token's values, and gets its outputs. `between` runs before each strip.
    #[inline(always)]
    pub(super) fn advance<S: Simd, const N: usize, const RECALLS: bool>(
        &mut self,
        simd: S,
        (chunk, skip): (&Chunk<N>, f32),
        outs: &mut [&mut [f32]; N],
        mut between: impl FnMut(usize),
    ) {
        let (cols, splat) = (vectors::<S>() * LANES, |value| simd.splat_f32(value));
        for (index, strip) in self.strips.chunks_exact_mut(self.key_width * cols).enumerate() {
            between(index);
            let (strip, own) =
                (strip.as_chunks_mut().0, index * cols..self.value_width.min((index + 1) * cols));
            let [by_q, by_k] = read::<S, N, RECALLS>(simd, strip, chunk);
            let mut updates = [[simd.splat(0); MOST_VECTORS]; N];
            for t in 0..N {
                let mut lanes = [[0.; LANES]; MOST_VECTORS];
                copy(&outs[t][own.clone()], lanes.as_flattened_mut(), cols);
                for vector in 0..vectors::<S>() {
                    let v = simd.load_lanes(&lanes[vector]);
                    let mut new = v;
                    if RECALLS {
                        new = simd.mul_add(splat(-chunk.recall[t]), by_k[t][vector], new);
                        for (&factor, update) in chunk.recalls[t].iter().zip(&updates[..t]) {
                            new = simd.mul_add(splat(-factor), update[vector], new);
                        }
                    }
                    updates[t][vector] = simd.mul(splat(chunk.write[t]), new);
                    let mut sum = simd.mul(splat(chunk.read[t]), by_q[t][vector]);
                    for (&factor, update) in chunk.reads[t].iter().zip(&updates[..=t]) {
                        sum = simd.mul_add(splat(factor), update[vector], sum);
                    }
                    lanes[vector] = simd.to_lanes(simd.mul_add(splat(skip), v, sum));
                }
                copy(&lanes.as_flattened()[..own.len()], &mut outs[t][own.clone()], cols);
            }
            for (update, &kept) in updates.iter_mut().zip(&chunk.kept) {
                for vector in &mut update[..vectors::<S>()] {
                    *vector = simd.mul(splat(kept), *vector);
                }
            }
            write(simd, strip, (chunk.shrink, chunk.k), updates);
        }
    }
}

/// `q S` and `k S` for each token.
#[inline(always)]
fn read<S: Simd, const N: usize, const RECALLS: bool>(
    simd: S,
    strip: &[Lanes],
    Chunk { q, k, .. }: &Chunk<N>,
) -> [[Row<S>; N]; 2] {
    let [mut by_q, mut by_k] = [[[simd.splat(0); MOST_VECTORS]; N]; 2];
    for (key, row) in (0..MAX_SCAN_KEY_WIDTH).zip(strip.chunks_exact(vectors::<S>())) {
        for t in 0..N {
            for (vector, lanes) in row.iter().enumerate() {
                let s = simd.load_lanes(lanes);
                by_q[t][vector] = simd.mul_add(simd.splat_f32(q[t][key]), s, by_q[t][vector]);
                if RECALLS {
                    by_k[t][vector] = simd.mul_add(simd.splat_f32(k[t][key]), s, by_k[t][vector]);
                }
            }
        }
    }
    [by_q, by_k]
}

#[inline(always)]
fn write<S: Simd, const N: usize>(
    simd: S,
    strip: &mut [Lanes],
    (shrink, k): (f32, &[Key; N]),
    updates: [Row<S>; N],
) {
    let shrink = simd.splat_f32(shrink);
    for (key, row) in (0..MAX_SCAN_KEY_WIDTH).zip(strip.chunks_exact_mut(vectors::<S>())) {
        let mut new = [simd.splat(0); MOST_VECTORS];
        for (new, lanes) in new.iter_mut().zip(&*row) {
            let old = simd.load_lanes(lanes);
            *new = simd.mul_add(shrink, old, old);
        }
        for t in 0..N {
            for vector in 0..vectors::<S>() {
                new[vector] =
                    simd.mul_add(simd.splat_f32(k[t][key]), updates[t][vector], new[vector]);
            }
        }
        for (lanes, new) in row.iter_mut().zip(new) {
            *lanes = simd.to_lanes(new);
        }
    }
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
