//! Activations, gathered, rounded and laid out as the kernels read them.

use super::decode::{Code, power_of_two, with_code};
use super::gate::{self, ROUNDER};
use super::kernel::Kernel;
use super::matrices::Matrices;
use super::product::{Group, Method};
use super::quantize::{Scaler, amax, largest_magnitude};
use super::scratch::Scratch;
use super::threads;
use super::weights::Layout;
use crate::format::{Gate, InputRounding};
use bytemuck::{cast_slice, cast_slice_mut};
use std::ops::Range;

/// The columns that a tile takes at a time, and that share a scale once they are integers.
pub(super) const CHUNK: usize = 128;
/// A chunk of one token as integers: an F32 scale, and then pairs of I16. Of each eight columns,
/// the first four pair with the last four, as they do in a word of E2M1.
pub(super) const INTEGER_CHUNK_WORDS: usize = 1 + CHUNK / 2;
/// The largest integer activation. A chunk of its products with 14-bit weights just fits in I32.
pub(super) const LARGEST_INPUT: f32 = 2047.;

/// What turns values of at most `amax` into integers of at most `largest`.
#[inline(always)]
pub(super) fn integer_multiplier(largest: f32, amax: f32) -> f32 {
    largest / amax.max(1e-34)
}

/// Where the tokens of a product come from.
#[derive(Clone, Copy)]
pub(super) enum Source<'a> {
    Rows(&'a Matrices<'a>),
    /// The rows with these indices.
    Gathered(&'a Matrices<'a>, &'a [usize]),
    /// `gate(first half) * second half` of each row.
    Gated(Gate, &'a [f32]),
}

impl Source<'_> {
    #[inline(always)]
    fn read(&self, token: usize, out: &mut [f32]) {
        match *self {
            Self::Rows(x) => x.read_row(token, out),
            Self::Gathered(x, rows) => x.read_row(rows[token], out),
            Self::Gated(gate, rows) => {
                let (gates, ups) = rows[token * 2 * out.len()..].split_at(out.len());
                out.copy_from_slice(gates);
                gate::multiply(gate, out, ups);
            }
        }
    }
}

/// Tokens in tiles. A tile interleaves the words of its tokens, so one token alone is a plain row.
///
/// A token's words are chunks of integers, or else its F32 values and a last word that
/// [`boost`] explains.
pub(super) struct Input {
    words: Scratch,
    token_words: usize,
}

/// Splits `tokens` into as few runs of at most `most` as will do, as even as can be.
pub(super) fn split_evenly(
    tokens: Range<usize>,
    most: usize,
) -> impl Iterator<Item = Range<usize>> + Clone {
    let runs = tokens.len().div_ceil(most);
    let (len, longer) = (tokens.len() / runs.max(1), tokens.len() % runs.max(1));
    let start = move |run: usize| tokens.start + run * len + run.min(longer);
    (0..runs).map(move |run| start(run)..start(run + 1))
}

impl Input {
    /// `groups` cover the tokens in order.
    pub(super) fn prepare(
        kernel: Kernel,
        method: Method,
        layout: &Layout,
        source: Source,
        rounding: &InputRounding,
        groups: &[Group],
    ) -> Self {
        let token_words = match method.is_integer {
            true => layout.packed_cols().div_ceil(CHUNK) * INTEGER_CHUNK_WORDS,
            false => layout.packed_cols() + 1,
        };
        let tokens = groups.last().map_or(0, |group| group.tokens.end);
        let mut words = Scratch::new(tokens * token_words);
        let mut rest = cast_slice_mut::<f32, u32>(&mut words);
        let mut tasks = Vec::new();
        for group in groups {
            let scaler = scaler(kernel, source, layout.cols, rounding, group);
            for tile in method.tiles(group) {
                let words = rest.split_off_mut(..tile.len() * token_words).unwrap_or_default();
                tasks.push((tile, scaler, words));
            }
        }
        let unit = with_code!(kernel, layout.encoding, |C| C::UNIT);
        threads::for_each(tasks.into_iter(), tokens * layout.cols, |(tile, scaler, words)| {
            let mut row = Scratch::new(layout.packed_cols().next_multiple_of(CHUNK) + 1);
            with_simd!(kernel, |_| for (lane, token) in tile.clone().enumerate() {
                source.read(token, &mut row[..layout.cols]);
                if let Some(scaler) = &scaler {
                    scaler.round(&mut row[..layout.cols]);
                }
                pad(layout, &mut row);
                if method.is_integer {
                    to_integers(&mut row);
                } else if !method.is_tiled {
                    boost(&mut row[..token_words], unit);
                }
                interleave(cast_slice(&row[..token_words]), words, lane, tile.len());
            });
        });
        Self { words, token_words }
    }

    pub(super) fn tile(&self, tokens: &Range<usize>) -> &[u32] {
        cast_slice(&self.words[tokens.start * self.token_words..tokens.end * self.token_words])
    }
}

fn scaler(
    kernel: Kernel,
    source: Source,
    cols: usize,
    rounding: &InputRounding,
    group: &Group,
) -> Option<Scaler> {
    match rounding {
        InputRounding::Never | InputRounding::Within(_) => None,
        InputRounding::Dynamic(recipe) => Some(Scaler::dynamic(*recipe, || {
            let read = |token, row: &mut [f32]| with_simd!(kernel, |_| source.read(token, row));
            largest_magnitude(group.tokens.clone(), cols, read)
        })),
        InputRounding::Calibrated(recipe, scales) => {
            scales[group.matrix].map(|scale| Scaler::given(*recipe, scale))
        }
    }
}

/// Moves the columns to where the weights have them, with zeros between and after.
#[inline(always)]
fn pad(layout: &Layout, row: &mut [f32]) {
    row[layout.cols..].fill(0.);
    let (width, padded) = (layout.block_cols, layout.packed_block_cols());
    if width != padded {
        for block in (0..layout.cols.div_ceil(width)).rev() {
            let len = width.min(layout.cols - block * width);
            row.copy_within(block * width..block * width + len, block * padded);
            row[block * padded + len..block * padded + len.next_multiple_of(4)].fill(0.);
        }
    }
}

/// Streamed weights come `unit` times too small. This scales the values up by a power of two so
/// that no product underflows, and stores what is left of `unit` in the last word.
#[inline(always)]
fn boost(row: &mut [f32], unit: f32) {
    let Some((last, values)) = row.split_last_mut() else { return };
    let exponent = |value: f32| (value.to_bits() >> 23).cast_signed() - 127;
    let boost = power_of_two((exponent(unit) - exponent(amax(values)).max(-64)).clamp(0, 127));
    for value in values {
        *value *= boost;
    }
    *last = unit / boost;
}

/// In place: the words of a chunk take less room than its values did.
#[inline(always)]
fn to_integers(row: &mut [f32]) {
    for chunk in 0..row.len() / CHUNK {
        let values = &row[chunk * CHUNK..][..CHUNK];
        let amax = amax(values);
        let multiplier = integer_multiplier(LARGEST_INPUT, amax);
        let integer = |value: f32| (value * multiplier + ROUNDER).to_bits() & 0xffff;
        let mut pairs = [[0; 4]; CHUNK / 8];
        for (pairs, values) in pairs.iter_mut().zip(values.as_chunks::<8>().0) {
            for col in 0..4 {
                pairs[col] = integer(values[col]) | integer(values[col + 4]) << 16;
            }
        }
        let words = &mut row[chunk * INTEGER_CHUNK_WORDS..][..INTEGER_CHUNK_WORDS];
        words[0] = amax / LARGEST_INPUT;
        words[1..].copy_from_slice(cast_slice(pairs.as_flattened()));
    }
}

#[inline(always)]
fn interleave(words: &[u32], tile: &mut [u32], lane: usize, lanes: usize) {
    if lanes == 1 {
        return tile.copy_from_slice(words);
    }
    for (slot, word) in tile[lane..].iter_mut().step_by(lanes).zip(words) {
        *slot = *word;
    }
}
