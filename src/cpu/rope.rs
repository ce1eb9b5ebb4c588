//! Normalizes and rotates heads on their way to the queries or to the KV cache.

use super::kernel::Kernel;
use super::matrices::{Float, Matrices};
use super::norm::Norm;
use super::scratch::Scratch;
use super::threads;
use crate::format::{BatchEntry, PAGE_TOKENS, Rotation};
use half::{bf16, f16};
use std::ops::Range;

/// For each token of a step, the cosines of its pairs of channels and then their sines.
pub(crate) struct Turns {
    table: Scratch,
    pairs: usize,
    interleaved: bool,
    /// Each token's factor for its queries, if they grow.
    pub growth: Option<Vec<f32>>,
}

impl Turns {
    pub(crate) fn new(rotation: &Rotation, entries: &[BatchEntry]) -> Self {
        const CYCLES_AN_ANGLE: usize = 40;
        let Rotation { frequencies, amplitude, interleaved, growth } = rotation;
        let pairs = frequencies.len();
        let angles = entries.iter().map(|entry| entry.tokens).sum::<usize>() * pairs;
        let mut table = Scratch::new(2 * angles);
        let tokens =
            entries.iter().flat_map(BatchEntry::positions).zip(table.chunks_mut(2 * pairs));
        threads::for_each(tokens, angles * CYCLES_AN_ANGLE, |(position, row)| {
            for (pair, frequency) in frequencies.iter().enumerate() {
                let (sin, cos) = (position as f32 * frequency).sin_cos();
                (row[pair], row[pairs + pair]) = (cos * amplitude, sin * amplitude);
            }
        });
        let positions = entries.iter().flat_map(BatchEntry::positions);
        let growth = growth.map(|growth| positions.map(|position| growth.at(position)).collect());
        Self { table, pairs, interleaved: *interleaved, growth }
    }

    #[inline(always)]
    fn rotate(&self, token: usize, head: &mut [f32]) {
        #[inline(always)]
        fn turn(a: &mut f32, b: &mut f32, (cos, sin): (&f32, &f32)) {
            (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
        }
        let (cosines, sines) = self.table[2 * token * self.pairs..].split_at(self.pairs);
        let angles = cosines.iter().zip(sines);
        if self.interleaved {
            for ([a, b], angle) in head.as_chunks_mut().0.iter_mut().zip(angles) {
                turn(a, b, angle);
            }
        } else {
            let (firsts, seconds) = head.split_at_mut(self.pairs);
            for ((a, b), angle) in firsts.iter_mut().zip(seconds).zip(angles) {
                turn(a, b, angle);
            }
        }
    }
}

pub(crate) enum FloatsMut<'a> {
    F32(&'a mut [f32]),
    F16(&'a mut [f16]),
    Bf16(&'a mut [bf16]),
}

/// Some channels of every head, and what happens to them.
pub(crate) struct HeadCopy<'a> {
    pub norm: Option<Norm<'a>>,
    pub turns: Option<&'a Turns>,
    /// One for each token.
    pub factors: Option<&'a [f32]>,
    /// If given, the output is a pool of these sequences' pages. Otherwise it has a row for each token.
    pub cache_of: Option<&'a [BatchEntry]>,
    pub out_width: usize,
    pub first_col: usize,
}

/// Consecutive tokens that go to one block of the output: a page, or a token's own row.
struct Run {
    block: usize,
    /// Where the first token lies in the block.
    offset: usize,
    tokens: Range<usize>,
}

impl HeadCopy<'_> {
    /// `source` is `[tokens, heads, width]`.
    pub(crate) fn run(&self, source: &Matrices, out: FloatsMut) {
        match out {
            FloatsMut::F32(out) => self.write(source, out),
            FloatsMut::F16(out) => self.write(source, out),
            FloatsMut::Bf16(out) => self.write(source, out),
        }
    }

    fn write<T: Float>(&self, source: &Matrices, out: &mut [T]) {
        let (kernel, heads) = (Kernel::current(), source.rows);
        let own_row = |token| Run { block: token, offset: 0, tokens: token..token + 1 };
        let (runs, block_tokens) = match self.cache_of {
            Some(entries) => (runs_by_page(entries), PAGE_TOKENS),
            None => ((0..source.count).map(own_row).collect(), 1),
        };
        let (mut blocks, mut next) = (out.chunks_mut(heads * block_tokens * self.out_width), 0);
        let tasks = runs.into_iter().filter_map(|run| {
            let skipped = run.block - std::mem::replace(&mut next, run.block + 1);
            Some((run, blocks.nth(skipped)?))
        });
        threads::for_each(tasks, source.total_rows() * source.cols, |(run, block)| {
            let values = &mut *Scratch::new(source.cols);
            with_simd!(kernel, |simd| for (offset, token) in (run.offset..).zip(run.tokens) {
                for head in 0..heads {
                    source.read_floats(simd, token * heads + head, values);
                    if let Some(norm) = self.norm {
                        norm.normalize(simd, values);
                    }
                    if let Some(turns) = self.turns {
                        turns.rotate(token, values);
                    }
                    if let Some(factors) = self.factors {
                        values.iter_mut().for_each(|value| *value *= factors[token]);
                    }
                    let start = (head * block_tokens + offset) * self.out_width + self.first_col;
                    T::round_all(values, &mut block[start..][..values.len()]);
                }
            })
        });
    }
}

/// The new tokens of `entries`, in the order of their pages. No page comes twice.
fn runs_by_page(entries: &[BatchEntry]) -> Vec<Run> {
    let (mut runs, mut token) = (Vec::new(), 0);
    for entry in entries {
        for index in entry.past / PAGE_TOKENS..entry.end().div_ceil(PAGE_TOKENS) {
            let start = entry.past.max(index * PAGE_TOKENS);
            let len = entry.end().min((index + 1) * PAGE_TOKENS) - start;
            let (block, offset) = (entry.pages[index] as usize, start % PAGE_TOKENS);
            runs.push(Run { block, offset, tokens: token..token + len });
            token += len;
        }
    }
    runs.sort_unstable_by_key(|run| run.block);
    runs
}
