//! Normalizes and rotates heads on their way to the queries or to the KV cache.

use super::matrices::Matrices;
use super::norm::Norm;
use crate::format::{BatchEntry, PAGE_TOKENS, Rotation};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// The sine and cosine of each pair of channels, for each token of a step.
pub(crate) struct Turns {
    table: Vec<(f32, f32)>,
    pairs: usize,
    interleaved: bool,
}

impl Turns {
    pub(crate) fn new(rotation: &Rotation, entries: &[BatchEntry]) -> Self {
        let Rotation { frequencies, amplitude, interleaved } = rotation;
        let positions = entries.iter().flat_map(BatchEntry::positions);
        let angles =
            positions.flat_map(|position| frequencies.iter().map(move |f| position as f32 * f));
        let table = angles.map(f32::sin_cos).map(|(sin, cos)| (sin * amplitude, cos * amplitude));
        Self { table: table.collect(), pairs: frequencies.len(), interleaved: *interleaved }
    }

    fn rotate(&self, token: usize, head: &mut [f32]) {
        for (pair, (sin, cos)) in self.table[token * self.pairs..][..self.pairs].iter().enumerate()
        {
            let (i, j) =
                if self.interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pair + self.pairs) };
            (head[i], head[j]) = (head[i] * cos - head[j] * sin, head[j] * cos + head[i] * sin);
        }
    }
}

pub(crate) enum FloatsMut<'a> {
    F32(&'a mut [f32]),
    F16(&'a mut [f16]),
    Bf16(&'a mut [bf16]),
}

impl FloatsMut<'_> {
    fn write(&mut self, start: usize, values: &[f32]) {
        let range = start..start + values.len();
        match self {
            Self::F32(out) => out[range].copy_from_slice(values),
            Self::F16(out) => out[range].convert_from_f32_slice(values),
            Self::Bf16(out) => out[range].convert_from_f32_slice(values),
        }
    }
}

/// Some channels of every head, and what happens to them.
pub(crate) struct HeadCopy<'a> {
    pub norm: Option<Norm<'a>>,
    pub turns: Option<&'a Turns>,
    /// If given, the output is a pool of these sequences' pages. Otherwise it has a row for each token.
    pub cache_of: Option<&'a [BatchEntry]>,
    pub out_width: usize,
    pub first_col: usize,
}

impl HeadCopy<'_> {
    /// `source` is `[tokens, heads, width]`.
    pub(crate) fn run(&self, source: &Matrices, mut out: FloatsMut) {
        let entries = self.cache_of.into_iter().flatten();
        let mut slots =
            entries.flat_map(|entry| entry.positions().map(|position| entry.slot(position)));
        let (heads, mut values) = (source.rows, vec![0.; source.cols]);
        for token in 0..source.count {
            let slot = slots.next();
            for head in 0..heads {
                source.read_row(token * heads + head, &mut values);
                self.norm.inspect(|norm| norm.normalize(&mut values));
                self.turns.inspect(|turns| turns.rotate(token, &mut values));
                let row = slot.map_or(token * heads + head, |slot| {
                    (slot / PAGE_TOKENS * heads + head) * PAGE_TOKENS + slot % PAGE_TOKENS
                });
                out.write(row * self.out_width + self.first_col, &values);
            }
        }
    }
}
