//! One pass of some tokens through the model, as the few small arrays that the device gets.

use super::input::{Input, NO_ID, Tokens};
use super::model::Model;
use super::output::Output;
use super::record::Record;
use super::store::Store;
use super::transaction::Transaction;
use crate::Sampling;
use crate::format::{ZERO_STATE, is_decoding};
use crate::ops::attention::SequenceId;
use crate::ops::{self, KvPages, MOST_ABSORBED_PROMPT_TOKENS, Spans, StatePool, TableLayout};
use candle_core::{Result, Tensor};
use std::ops::Range;

/// A graph takes this many decoding tokens, and as many of prompts. More outlast their launches.
const MOST_GRAPH_TOKENS: usize = 256;

/// Some tokens of one input.
#[derive(Clone, Debug)]
pub(super) struct Piece {
    pub input: usize,
    /// In the sequence.
    pub positions: Range<usize>,
    /// Repeats the end of the piece before it. So it touches no further experts, and changes no
    /// scale that is taken over all rows.
    pub is_padding: bool,
}

/// All that a pass's launches depend on. Passes of one shape share a graph.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct PassShape {
    pub rows: usize,
    decoding_rows: usize,
    prompt_tiles: usize,
    /// `None` if every row gives a result.
    pub result_rows: Option<usize>,
    /// Of each sequence, if the model has recurrent layers.
    lengths: Vec<usize>,
    /// Whether a sequence goes on in the recurrent state that an earlier pass of the step wrote.
    is_in_place: bool,
    pub output: Output,
    pub is_embedded: bool,
}

pub(super) struct Pass {
    pub shape: PassShape,
    pub suits_graph: bool,
    pub pieces: Vec<Piece>,
    /// The input and the position of each of the output's first rows.
    pub results: Vec<(usize, usize)>,
    /// The arrays of [`Arrays`], and then the batch's tables.
    pub words: Vec<u32>,
    pub draws: Vec<u32>,
}

/// The views of a pass's words on the device.
pub(super) struct Arrays {
    pub ids: Tensor,
    pub positions: Tensor,
    pub result_rows: Option<Tensor>,
    pub spans: Option<Spans>,
}

impl PassShape {
    pub fn arrays(&self, words: &Tensor) -> Result<Arrays> {
        let mut end = 0;
        let mut next = |len: usize| {
            end += len;
            words.narrow(0, end - len, len)
        };
        let (ids, positions) = (next(self.rows)?, next(self.rows)?);
        let (result_rows, count) =
            (self.result_rows.map(&mut next).transpose()?, self.lengths.len());
        let spans = match count {
            0 => None,
            _ => Some(Spans {
                lengths: self.lengths.clone(),
                starts: next(count + 1)?,
                before: next(count)?,
                after: next(count)?,
                saves: next(self.rows)?,
                is_in_place: self.is_in_place,
            }),
        };
        Ok(Arrays { ids, positions, result_rows, spans })
    }

    pub fn output_rows(&self) -> usize {
        self.result_rows.unwrap_or(self.rows)
    }
}

/// Few enough sizes that a serving loop soon has all their graphs.
fn graph_size(tokens: usize) -> usize {
    match tokens {
        ..=8 => tokens.next_power_of_two(),
        9..=64 => tokens.next_multiple_of(8),
        _ => tokens.next_multiple_of(32),
    }
}

/// Whether a step of these counts is small enough for a graph.
pub(super) fn suits_graph(store: &Store, counts: &[(SequenceId, usize)]) -> bool {
    let tokens = |decoding: bool| -> usize {
        counts.iter().map(|&(_, tokens)| tokens).filter(|&n| is_decoding(n) == decoding).sum()
    };
    let is_latent = store.layers.paged.iter().any(KvPages::is_latent);
    let most = if is_latent { MOST_ABSORBED_PROMPT_TOKENS } else { MOST_GRAPH_TOKENS };
    tokens(true) <= MOST_GRAPH_TOKENS && tokens(false) <= most
}

/// Fills the decoding pieces, which come first, and then the prompts up to a graph's size.
fn padded(pieces: &[Piece]) -> Vec<Piece> {
    let mut all = Vec::new();
    let decodes = |piece: &Piece| is_decoding(piece.positions.len());
    for run in pieces.chunk_by(|one, next| decodes(one) == decodes(next)) {
        let (last, tokens) = (&run[run.len() - 1], run.iter().map(|of| of.positions.len()).sum());
        let step = if decodes(last) { 1 } else { 16 };
        let mut missing = graph_size(tokens).next_multiple_of(step) - tokens;
        all.extend_from_slice(run);
        while missing > 0 {
            let (end, count) = (last.positions.end, missing.min(last.positions.len()));
            all.push(Piece { input: last.input, positions: end - count..end, is_padding: true });
            missing -= count;
        }
    }
    all
}

/// Appends the arrays of [`Spans`].
fn write_spans(sequences: &[(&Record, Range<usize>)], words: &mut Vec<u32>) {
    let row = |record: &Record, tokens| StatePool::row_of(record.slot_at(tokens));
    // All passes of a long step write the slot of its end, and the later ones go on from there.
    let after = |record: &Record| row(record, record.ids.len());
    let before = |record: &Record| {
        if record.done > record.committed { after(record) } else { row(record, record.done) }
    };
    let mut end = 0;
    words.extend((!sequences.is_empty()).then_some(0));
    for (_, positions) in sequences {
        end += positions.len() as u32;
        words.push(end);
    }
    words.extend(sequences.iter().map(|(record, _)| before(record)));
    words.extend(sequences.iter().map(|(record, _)| after(record)));
    for (record, positions) in sequences {
        let first = words.len();
        words.resize(first + positions.len() - 1, ZERO_STATE);
        words.push(after(record));
        for draft in record.drafts() {
            words[first + draft.tokens - 1 - positions.start] = StatePool::row_of(Some(draft.slot));
        }
    }
}

impl Pass {
    /// `pieces` have their pages.
    pub fn new(
        transaction: &Transaction,
        inputs: &[Input],
        pieces: &[Piece],
        (output, suits_graph): (Output, bool),
    ) -> Result<(Self, TableLayout)> {
        let store = &*transaction.store;
        let record = |input: usize| &store.sequences[&inputs[input].sequence];
        let of_piece = |piece: &Piece| (inputs[piece.input].sequence, piece.positions.len());
        let counts: Vec<_> = pieces.iter().map(of_piece).collect();
        // Recurrent layers see each sequence's length, so their graphs have exact sizes.
        let is_recurrent = !store.layers.recurrent.is_empty();
        let is_padded = suits_graph && !is_recurrent;
        let pieces = if is_padded { padded(pieces) } else { pieces.to_vec() };

        let rows: Vec<_> = pieces
            .iter()
            .flat_map(|piece| piece.positions.clone().map(move |position| (piece, position)))
            .collect();
        let id = |&(piece, position): &(&Piece, usize)| record(piece.input).ids[position];
        let mut words: Vec<_> =
            rows.iter().map(id).map(|id| if id == NO_ID { 0 } else { id }).collect();
        words.extend(rows.iter().map(|&(_, position)| position as u32));

        let wanted = (0u32..).zip(&rows).filter(|&(_, &(Piece { input, is_padding, .. }, at))| {
            !is_padding && at + inputs[*input].results >= record(*input).ids.len()
        });
        let (mut result_rows, results): (Vec<_>, Vec<_>) =
            wanted.map(|(row, &(piece, position))| (row, (piece.input, position))).unzip();
        let (tokens, last_row) =
            (counts.iter().map(|count| count.1).sum::<usize>(), result_rows.last());
        let is_every_row = results.len() == tokens && last_row == Some(&(tokens as u32 - 1));
        // A pass without results computes one, which is dropped.
        let count = if is_padded { graph_size(results.len()) } else { results.len().max(1) };
        result_rows.resize(if is_every_row { 0 } else { count }, last_row.copied().unwrap_or(0));
        words.extend(result_rows);

        let recurrent = pieces.iter().filter(|_| is_recurrent);
        let recurrent: Vec<_> =
            recurrent.map(|of| (record(of.input), of.positions.clone())).collect();
        write_spans(&recurrent, &mut words);

        let mut tables = transaction.entries(&counts);
        for table in &mut tables {
            for (index, piece) in pieces.iter().enumerate().filter(|(_, piece)| piece.is_padding) {
                let padding = table.entries[index - 1].repeated(piece.positions.len());
                table.entries.insert(index, padding);
            }
        }
        let layout = TableLayout::write(tables, &store.layers.device, &mut words);

        let decodes = |input: usize| is_decoding(inputs[input].len());
        let shape = PassShape {
            rows: rows.len(),
            decoding_rows: rows.iter().filter(|(piece, _)| decodes(piece.input)).count(),
            prompt_tiles: layout.tiles(),
            result_rows: (!is_every_row).then_some(count),
            lengths: recurrent.iter().map(|(_, positions)| positions.len()).collect(),
            is_in_place: recurrent.iter().any(|(record, _)| record.done > record.committed),
            output,
            is_embedded: pieces
                .iter()
                .any(|of| matches!(inputs[of.input].tokens, Tokens::Embeddings(_))),
        };
        let mut draws = Vec::new();
        if output == Output::Sampled {
            let greedy = Sampling::greedy();
            let draw = |&(input, position): &(usize, usize)| {
                (inputs[input].sampling.unwrap_or(&greedy), &record(input).ids[..=position])
            };
            let each: Vec<_> = results.iter().map(draw).collect();
            ops::write_draws(&each, shape.output_rows(), &mut draws)?;
        }
        Ok((Self { shape, suits_graph, pieces, results, words, draws }, layout))
    }

    /// The model's input, if any of it was given as embeddings.
    pub fn embeddings(
        &self,
        model: &dyn Model,
        store: &Store,
        inputs: &[Input],
    ) -> Result<Option<Tensor>> {
        if !self.shape.is_embedded {
            return Ok(None);
        }
        let ids = Tensor::new(&self.words[..self.shape.rows], &store.layers.device)?;
        let (of_ids, mut end) = (model.embed(&ids)?, 0);
        let rows = self.pieces.iter().map(|Piece { input, positions, .. }| {
            let (Input { sequence, tokens, .. }, count) = (inputs[*input], positions.len());
            end += count;
            let Tokens::Embeddings(given) = tokens else {
                return of_ids.narrow(0, end - count, count);
            };
            given.narrow(0, positions.start - store.sequences[&sequence].committed, count)
        });
        Tensor::cat(&rows.collect::<Result<Vec<_>>>()?, 0)?.contiguous().map(Some)
    }
}
