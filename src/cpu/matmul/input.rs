//! Packs the activations of a matmul: gathers their rows, rounds them, and lays them out in tiles.

use super::algorithm::{AMX_TOKENS, Algorithm};
use super::decode::{Code, with_code};
use super::encode::{self, k_tile_words};
use super::layout::{Layout, TILE_K};
use super::outliers::{self, Outlier};
use super::terms::{Residual, TERM_COLS, Term, quantize_i8};
use super::weights::Weights;
use crate::cpu::kernel::Kernel;
use crate::cpu::matrices::Matrices;
use crate::cpu::quantize::{Scaler, largest_magnitude};
use crate::cpu::scratch::Scratch;
use crate::cpu::{activation, threads};
use crate::format::{FusedActivation, InputRounding};
use bytemuck::{cast_ref, cast_slice, cast_slice_mut};
use std::ops::Range;

/// The most error of the approximate decoder and of I16, as a share of [`ColumnNorms::of_output`].
///
/// [`ColumnNorms::of_output`]: super::norms::ColumnNorms::of_output
const FINE_ERROR: f32 = 2e-3;

/// By chance, the error of a few hundred outputs can exceed its estimate by this factor.
const ESTIMATE_MARGIN: f32 = 1.1;

/// A tile unit reads all of its rows, also past the last token.
const PADDING_WORDS: usize = AMX_TOKENS * k_tile_words(4);

/// Consecutive tokens that are multiplied by the same matrix. A linear layer has one group.
#[derive(Clone)]
pub(in crate::cpu) struct Group {
    pub matrix: usize,
    pub tokens: Range<usize>,
}

/// Where the tokens of a product come from.
#[derive(Clone, Copy)]
pub(in crate::cpu) enum Source<'a> {
    Rows(&'a Matrices<'a>),
    /// The rows with these indices, each times its weight. `weights` is empty for ones.
    Gathered {
        x: &'a Matrices<'a>,
        rows: &'a [usize],
        weights: &'a [f32],
    },
    /// The activation of each row. With a gate, that is the first half of the row.
    Activated(FusedActivation, &'a [f32]),
}

impl Source<'_> {
    #[inline(always)]
    pub(super) fn read(&self, token: usize, out: &mut [f32]) {
        match *self {
            Self::Rows(x) => x.read_row(token, out),
            Self::Gathered { x, rows, weights } => {
                rows.get(token + 1).inspect(|&&next| x.upcoming(next..next + 1, 1).fetch_some());
                x.read_row(rows[token], out);
                if let Some(weight) = weights.get(token) {
                    out.iter_mut().for_each(|value| *value *= weight);
                }
            }
            Self::Activated(function, rows) => {
                let (first, ups) =
                    rows[token * function.inputs() * out.len()..].split_at(out.len());
                out.copy_from_slice(first);
                activation::apply(function, out, ups);
            }
        }
    }
}

/// Tokens in tiles, each laid out `[K tiles, tokens, TILE_K]`. A tile of one token is a plain row.
pub(super) struct PackedInput {
    words: Scratch,
    token_words: usize,
    extras: Vec<Extras>,
}

/// What a token has apart from its words.
#[derive(Default)]
struct Extras {
    /// The power of two that it was divided by.
    scale: f32,
    /// The norm under which its output would have too much relative error. 0 if nothing is rounded.
    least_output: f64,
    residuals: Vec<Residual>,
    outliers: Vec<Outlier>,
}

/// The input of a GEMV.
#[derive(Clone, Copy)]
pub(super) struct Token<'a> {
    pub words: &'a [u32],
    pub residuals: &'a [Residual],
}

impl PackedInput {
    /// `groups` cover the tokens in order.
    pub(super) fn new(
        kernel: Kernel,
        algorithm: Algorithm,
        weights: &Weights,
        source: Source,
        rounding: &InputRounding,
        groups: &[Group],
    ) -> Self {
        let layout = &weights.layout;
        let cols = layout.packed_cols();
        let words_of =
            |group: &Group| match algorithm.for_matrix(kernel, weights.norms.get(group.matrix)) {
                Algorithm::GemvF32 | Algorithm::GemvApproximate => cols + 1,
                Algorithm::GemvI8 { terms } => cols / TERM_COLS * terms * size_of::<Term>() / 4,
                Algorithm::GemmF32 => cols.next_multiple_of(TILE_K),
                Algorithm::GemmI16 => cols.div_ceil(TILE_K) * k_tile_words(2),
                Algorithm::GemmI8 => cols.div_ceil(TILE_K) * k_tile_words(4),
            };
        let token_words = groups.iter().map(words_of).max().unwrap_or(0);
        let tokens = groups.last().map_or(0, |group| group.tokens.end);
        let mut words = Scratch::new(tokens * token_words + PADDING_WORDS);
        let mut rest = cast_slice_mut::<f32, u32>(&mut words);
        let mut extras: Vec<_> = (0..tokens).map(|_| Extras::default()).collect();
        let mut other_extras = &mut *extras;
        let mut tasks = Vec::new();
        for group in groups {
            let scaler = scaler(kernel, source, layout.cols, rounding, group);
            for tile in algorithm.tiles(kernel, &group.tokens) {
                let words = rest.split_off_mut(..tile.len() * token_words).unwrap_or_default();
                let extras = other_extras.split_off_mut(..tile.len()).unwrap_or_default();
                tasks.push((group.matrix, tile, scaler, words, extras));
            }
        }
        let rebias = with_code!(kernel, layout.encoding, |C| C::REBIAS);
        let cycles_a_value = if matches!(algorithm, Algorithm::GemvI8 { .. }) { 8 } else { 1 };
        threads::for_each(tasks.into_iter(), tokens * layout.cols * cycles_a_value, |task| {
            let (matrix, tile, scaler, words, extras) = task;
            let (algorithm, norms) =
                (algorithm.for_matrix(kernel, weights.norms.get(matrix)), || {
                    &weights.norms[matrix]
                });
            let row = &mut *Scratch::new(cols.next_multiple_of(TILE_K));
            with_simd!(kernel, |simd| {
                for (lane, token) in tile.clone().enumerate() {
                    source.read(token, &mut row[..layout.cols]);
                    if let Some(scaler) = &scaler {
                        scaler.round(&mut row[..layout.cols]);
                    }
                    pad(layout, row);
                    extras[lane].scale = encode::limit_range(row);
                    let mut error = match algorithm {
                        Algorithm::GemvApproximate | Algorithm::GemmI16 => {
                            FINE_ERROR * norms().of_output(row)
                        }
                        _ => 0.,
                    };
                    match algorithm {
                        Algorithm::GemvF32 | Algorithm::GemvApproximate => {
                            encode::prescaled_f32(&row[..cols], rebias, words)
                        }
                        Algorithm::GemvI8 { terms } => {
                            (extras[lane].residuals, error) =
                                quantize_i8(simd, row, &norms().relative, terms, words);
                        }
                        Algorithm::GemmF32 => {
                            for (values, words) in k_tiles::<TILE_K>(row, words, lane, tile.len()) {
                                *words = *cast_ref(values);
                            }
                        }
                        Algorithm::GemmI16 => {
                            for (value, norm) in row.iter_mut().zip(&norms().relative) {
                                *value *= norm;
                            }
                            for (values, words) in k_tiles(row, words, lane, tile.len()) {
                                encode::quantize_i16(values, words);
                            }
                        }
                        Algorithm::GemmI8 => {
                            let slots = (&mut words.as_chunks_mut().0[lane..], tile.len());
                            (extras[lane].outliers, error) =
                                outliers::quantize(simd, row, norms(), rounding, slots);
                        }
                    }
                    if let Some(bound) = algorithm.error_bound() {
                        extras[lane].least_output = f64::from(error * ESTIMATE_MARGIN / bound)
                            * f64::from(extras[lane].scale)
                            * norms().unit;
                    }
                }
            });
        });
        Self { words, token_words, extras }
    }

    pub(super) fn token(&self, token: usize) -> Token<'_> {
        Token {
            words: &self.words_from(token)[..self.token_words],
            residuals: &self.extras[token].residuals,
        }
    }

    pub(super) fn outliers(&self, token: usize) -> &[Outlier] {
        &self.extras[token].outliers
    }

    /// What a token's sums are to be multiplied by.
    pub(super) fn scale(&self, token: usize) -> f32 {
        self.extras[token].scale
    }

    pub(super) fn least_output(&self, token: usize) -> f64 {
        self.extras[token].least_output
    }

    /// Those of the tile that begins with `token`, and all later ones.
    pub(super) fn words_from(&self, token: usize) -> &[u32] {
        cast_slice(&self.words[token * self.token_words..])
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

/// Each K tile of `row`, and its place in a tile of `lanes` tokens.
#[inline(always)]
fn k_tiles<'a, const WORDS: usize>(
    row: &'a [f32],
    tile: &'a mut [u32],
    lane: usize,
    lanes: usize,
) -> impl Iterator<Item = (&'a [f32; TILE_K], &'a mut [u32; WORDS])> {
    row.as_chunks().0.iter().zip(tile.as_chunks_mut().0[lane..].iter_mut().step_by(lanes))
}
