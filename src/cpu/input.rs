//! Activations, gathered, rounded and laid out as the kernels read them.

use super::decode::{Code, with_code};
use super::kernel::Kernel;
use super::matrices::Matrices;
use super::method::Method;
use super::product::Group;
use super::quantize::{Scaler, largest_magnitude};
use super::scratch::Scratch;
use super::token::{self, CHUNK, CHUNK_WORDS, TERM_COLS, Term};
use super::weights::Layout;
use super::{gate, threads};
use crate::format::{Gate, InputRounding};
use bytemuck::{cast_ref, cast_slice, cast_slice_mut};
use std::ops::Range;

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

/// Tokens in tiles. A tile's tokens take turns by the chunk, so one token alone is a plain row.
pub(super) struct Input {
    words: Scratch,
    token_words: usize,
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
        let cols = layout.packed_cols();
        let token_words = match method {
            Method::Streamed | Method::StreamedRough => cols + 1,
            Method::StreamedBytes { terms } => cols / TERM_COLS * terms * size_of::<Term>() / 4,
            Method::Tiled => cols.next_multiple_of(CHUNK),
            Method::TiledIntegers => cols.div_ceil(CHUNK) * CHUNK_WORDS,
        };
        let tokens = groups.last().map_or(0, |group| group.tokens.end);
        let mut words = Scratch::new(tokens * token_words);
        let mut rest = cast_slice_mut::<f32, u32>(&mut words);
        let mut tasks = Vec::new();
        for group in groups {
            let scaler = scaler(kernel, source, layout.cols, rounding, group);
            for tile in method.tiles(&group.tokens) {
                let words = rest.split_off_mut(..tile.len() * token_words).unwrap_or_default();
                tasks.push((tile, scaler, words));
            }
        }
        let unit = with_code!(kernel, layout.encoding, |C| C::UNIT);
        threads::for_each(tasks.into_iter(), tokens * layout.cols, |(tile, scaler, words)| {
            let row = &mut *Scratch::new(cols.next_multiple_of(CHUNK));
            with_simd!(kernel, |_| {
                for (lane, token) in tile.clone().enumerate() {
                    source.read(token, &mut row[..layout.cols]);
                    if let Some(scaler) = &scaler {
                        scaler.round(&mut row[..layout.cols]);
                    }
                    pad(layout, row);
                    match method {
                        Method::Streamed | Method::StreamedRough => {
                            token::boosted(&row[..cols], unit, words)
                        }
                        Method::StreamedBytes { terms } => token::bytes(row, terms, words),
                        Method::Tiled => {
                            for (values, words) in chunks::<CHUNK>(row, words, lane, tile.len()) {
                                *words = *cast_ref(values);
                            }
                        }
                        Method::TiledIntegers => {
                            for (values, words) in chunks(row, words, lane, tile.len()) {
                                token::integers(values, words);
                            }
                        }
                    }
                }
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

/// Each chunk of `row`, and its place in a tile of `lanes` tokens.
#[inline(always)]
fn chunks<'a, const WORDS: usize>(
    row: &'a [f32],
    tile: &'a mut [u32],
    lane: usize,
    lanes: usize,
) -> impl Iterator<Item = (&'a [f32; CHUNK], &'a mut [u32; WORDS])> {
    row.as_chunks().0.iter().zip(tile.as_chunks_mut().0[lane..].iter_mut().step_by(lanes))
}
