//! A few tokens of one head, and all that they do to one another apart from the state.

use crate::cpu::float::dot;
use crate::cpu::simd::Simd;
use crate::format::limits::MAX_SCAN_KEY_WIDTH;
use crate::format::{L2_NORM_EPS, ScanRule};

/// A query or a key. With a fixed length, one pointer reaches those of a whole chunk.
pub(super) type Key = [f32; MAX_SCAN_KEY_WIDTH];

#[derive(Clone, Copy, Default)]
pub(super) struct Gates {
    /// The decay less 1, which keeps its digits near 1.
    pub shrink: f32,
    pub strength: f32,
}

/// What `N` tokens do to the state `S` before them, with the scales of `q` and `k` folded in:
///
/// ```text
/// u[t] = write[t] * (v[t] - recall[t] * k[t] S - sum(recalls[t][j] * u[j] for j < t))
/// out[t] = read[t] * q[t] S + sum(reads[t][j] * u[j] for j <= t) + skip * v[t]
/// S = S + shrink * S + sum(kept[t] * outer(k[t], u[t]))
/// ```
///
/// Mamba-2 recalls nothing.
pub(super) struct Chunk<'a, const N: usize> {
    pub q: &'a [Key; N],
    pub k: &'a [Key; N],
    pub write: [f32; N],
    pub recall: [f32; N],
    pub recalls: [[f32; N]; N],
    pub read: [f32; N],
    pub reads: [[f32; N]; N],
    pub kept: [f32; N],
    pub shrink: f32,
}

impl<'a, const N: usize> Chunk<'a, N> {
    #[inline(always)]
    pub(super) fn new(
        simd: impl Simd,
        (rule, width): (ScanRule, usize),
        [q, k]: [&'a [Key; N]; 2],
        gates: &[Gates; N],
    ) -> Self {
        let ([write, recall, read], [recalls, reads]) = ([[0.; N]; 3], [[[0.; N]; N]; 2]);
        let mut chunk =
            Self { q, k, write, recall, recalls, read, reads, kept: [1.; N], shrink: 0. };
        for t in 0..N {
            let (query, key, Gates { shrink, strength }) =
                (&q[t][..width], &k[t][..width], gates[t]);
            let (q_scale, k_scale) = match rule {
                ScanRule::Delta => (
                    ((dot(simd, query, query) + L2_NORM_EPS) * width as f32).sqrt().recip(),
                    (dot(simd, key, key) + L2_NORM_EPS).sqrt().recip(),
                ),
                ScanRule::Mamba2 => (1., 1.),
            };
            chunk.shrink += shrink * (1. + chunk.shrink);
            chunk.write[t] = strength * k_scale;
            chunk.recall[t] = (1. + chunk.shrink) * k_scale;
            chunk.read[t] = (1. + chunk.shrink) * q_scale;
            chunk.reads[t][t] = dot(simd, query, key) * q_scale;
            for (j, earlier) in k[..t].iter().enumerate() {
                chunk.kept[j] = decayed(chunk.kept[j], shrink);
                chunk.reads[t][j] = dot(simd, query, &earlier[..width]) * q_scale * chunk.kept[j];
                if rule == ScanRule::Delta {
                    chunk.recalls[t][j] =
                        dot(simd, key, &earlier[..width]) * k_scale * chunk.kept[j];
                }
            }
        }
        chunk
    }
}

/// What is far below F32's precision becomes 0, since subnormal numbers are slow.
#[inline(always)]
fn decayed(share: f32, shrink: f32) -> f32 {
    let left = share + shrink * share;
    if left < 1e-15 { 0. } else { left }
}
