//! Owns a model and its graphs, and takes a step's tokens through it.

use super::input::{Input, NO_ID, Tokens};
use super::layers::Layers;
use super::model::{Model, Step, Sum};
use super::output::Output;
use super::pass::{self, Arrays, Pass, PassShape, Piece};
use super::store::Store;
use super::transaction::{Passes, Transaction};
use crate::format::is_decoding;
use crate::format::limits::MAX_TOKENS;
use crate::ops::attention::SequenceId;
use crate::ops::{self, Batch, GraphMemory, Recording, TableLayout, Written};
use candle_core::{DType, Device, Result, Tensor, bail};
use std::cell::Cell;
use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

/// A longer step takes several passes, which bounds its scratch memory.
const MOST_PASS_TOKENS: usize = 8192;
/// Beyond this many shapes, the one that has gone unused the longest loses its graph.
const MOST_GRAPHS: usize = 256;

pub(super) struct Runner {
    // Before the model, so that they are dropped before its weights.
    graphs: HashMap<PassShape, ShapeGraph>,
    memory: GraphMemory,
    /// Where all graphs read their words and their draws.
    staging: [Tensor; 2],
    passes: u64,
    /// Whether there are recurrent layers, and all have so far saved every state that was asked for.
    saves_drafts: bool,
    pub replays: u64,
    pub model: Arc<dyn Model>,
}

/// What a step does, besides its inputs.
#[derive(Clone, Copy)]
pub(super) struct Options<'a> {
    pub output: Output,
    pub sum: Option<Sum<'a>>,
    /// Replaces the inputs' ids. They are single tokens, and few enough for a graph.
    #[cfg(feature = "cuda")]
    pub drawn: Option<&'a ops::Drawn>,
}

impl From<Output> for Options<'_> {
    fn from(output: Output) -> Self {
        Self {
            output,
            sum: None,
            #[cfg(feature = "cuda")]
            drawn: None,
        }
    }
}

#[derive(Default)]
struct ShapeGraph {
    recording: Recording,
    /// Where it reads its embeddings, if it takes any.
    embeddings: Option<Tensor>,
    /// The number of the last pass of this shape.
    last_use: Option<u64>,
}

impl Runner {
    pub fn new(model: Arc<dyn Model>, layers: &Layers) -> Result<Self> {
        let (device, saves_drafts) = (&layers.device, !layers.recurrent.is_empty());
        let (graphs, memory) = Default::default();
        let staging = || Tensor::zeros(1 << 14, DType::U32, device);
        Ok(Self {
            graphs,
            memory,
            staging: [staging()?, staging()?],
            passes: 0,
            saves_drafts,
            replays: 0,
            model,
        })
    }

    /// For when the memory that they refer to moves.
    pub fn forget_graphs(&mut self) {
        self.graphs.clear();
    }

    /// The new tokens of each input, once it is checked.
    pub fn additions(&self, store: &Store, inputs: &[Input]) -> Result<Vec<(SequenceId, usize)>> {
        let (vocab_size, context) = (self.model.vocab_size(), self.model.context().min(MAX_TOKENS));
        let check = |input: &Input| {
            let record = store.record(input.sequence)?;
            input.check(record.committed, vocab_size, context)?;
            if let Tokens::Embeddings(given) = input.tokens {
                self.check_embeddings(input.sequence, given, &store.layers.device)?;
            }
            if let Some(layer) = record.ledger.written().position(|n| n < record.committed) {
                record.ledger.require(layer, record.committed)?;
            }
            Ok((input.sequence, input.len()))
        };
        inputs.iter().map(check).collect()
    }

    fn check_embeddings(
        &self,
        sequence: SequenceId,
        given: &Tensor,
        device: &Device,
    ) -> Result<()> {
        let kind = |x: &Tensor| (x.dims().last().copied(), x.dtype(), x.device().location());
        let expected = kind(&self.model.embed(&Tensor::zeros(1, DType::U32, device)?)?);
        if kind(given) != expected {
            bail!(
                "the embeddings of {sequence:?} have the width, dtype and device {:?}; expected the \
                 model's {expected:?}",
                kind(given)
            )
        }
        Ok(())
    }

    /// Runs a step, and commits it if `finish` accepts its results. Those are in the inputs' order.
    pub fn step<T>(
        &mut self,
        store: &mut Store,
        inputs: &[Input],
        options @ Options { output, sum, .. }: Options,
        finish: impl FnOnce(Tensor) -> Result<T>,
    ) -> Result<T> {
        let additions = self.additions(store, inputs)?;
        let is_small = store.layers.device.is_cuda() && pass::suits_graph(store, &additions);
        let may_replay = is_small && sum.is_none() && self.model.is_replayable();
        let mut transaction = Transaction::begin(store, &additions, Passes::Any)?;
        for input in inputs {
            let ids = &mut transaction.store.record_mut(input.sequence)?.ids;
            match input.tokens {
                Tokens::Ids(new) => ids.extend(new),
                Tokens::Embeddings(_) => ids.resize(ids.len() + input.len(), NO_ID),
            }
        }
        // Attention treats short and long inputs apart, so each kind is kept together.
        let mut waiting: Vec<usize> = (0..inputs.len()).collect();
        waiting.sort_by_key(|&input| inputs[input].len());
        let (mut outputs, mut results) = (Vec::new(), Vec::new());
        while !waiting.is_empty() {
            let pieces = next_pieces(&mut transaction, inputs, &waiting)?;
            let is_whole = |piece: &Piece| piece.positions.len() == inputs[piece.input].len();
            let is_only_pass = pieces.len() == inputs.len() && pieces.iter().all(is_whole);
            let kind = (output, may_replay && is_only_pass);
            let has_drafts = self.saves_drafts && is_only_pass;
            if has_drafts {
                transaction.keep_drafts(&drafts(inputs, &pieces))?;
            }
            let (pass, layout) = Pass::new(&transaction, inputs, &pieces, kind)?;
            let run = || self.run(transaction.store, inputs, &pass, layout, options);
            // Tokens are checked as they reach the host, and the next step may start before that.
            let is_drawn = matches!(output, Output::Greedy | Output::Sampled);
            let rows = if is_drawn { run() } else { ops::awaiting_cpu_experts(run) }?;
            if has_drafts && !self.saves_drafts {
                transaction.drop_drafts()?;
            }
            outputs.push(rows.narrow(0, 0, pass.results.len())?);
            results.extend(pass.results);
            for piece in pieces {
                let record = transaction.store.record_mut(inputs[piece.input].sequence)?;
                record.done = piece.positions.end;
                record.ledger.note_all_written(record.done);
                record.ledger.end_batches();
            }
            let records = &transaction.store.sequences;
            waiting.retain(|&input| {
                let record = &records[&inputs[input].sequence];
                record.done < record.ids.len()
            });
        }
        let result = finish(in_order(outputs, &results)?)?;
        transaction.commit();
        Ok(result)
    }

    fn run(
        &mut self,
        store: &Store,
        inputs: &[Input],
        pass: &Pass,
        layout: TableLayout,
        options: Options,
    ) -> Result<Tensor> {
        let (layers, shape) = (&store.layers, &pass.shape);
        let mut embeddings = pass.embeddings(&*self.model, store, inputs)?;
        let has_graph = pass.suits_graph && ops::has_graphs(&layers.device)?;
        let [words, draws] = if has_graph {
            self.stage([&pass.words, &pass.draws], shape)?
        } else {
            let upload = |words: &[u32]| Tensor::new(words, &layers.device);
            [upload(&pass.words)?, upload(&pass.draws)?]
        };
        #[cfg(feature = "cuda")]
        if let Some(drawn) = options.drawn {
            drawn.feed(&shape.arrays(&words)?.ids, self.model.vocab_size())?;
        }
        let mut graph = self.graphs.get_mut(shape).filter(|_| has_graph);
        if let Some(graph) = &mut graph {
            match (&graph.embeddings, &embeddings) {
                (Some(to), Some(new)) => to.slice_set(new, 0, 0)?,
                _ => {
                    graph.embeddings =
                        embeddings.as_ref().map(Tensor::force_contiguous).transpose()?
                }
            }
            embeddings.clone_from(&graph.embeddings);
            if let Some(rows) = graph.recording.replay()? {
                graph.last_use = Some(self.passes);
                self.replays += 1;
                return Ok(rows);
            }
        }

        let batch = Batch::in_tensor(layout, shape.rows, &words, pass.suits_graph);
        let arrays = shape.arrays(&words)?;
        let (model, saves_drafts) = (&*self.model, Cell::from_mut(&mut self.saves_drafts));
        let compute = || {
            let x = embeddings.clone().map_or_else(|| model.embed(&arrays.ids), Ok)?;
            let (hidden, wrote_all) =
                forward(model, (layers, &batch, options.sum), shape, &arrays, &x)?;
            saves_drafts.set(saves_drafts.get() && wrote_all);
            check_pages_written(store, inputs, &pass.pieces)?;
            shape.output.compute(model, &hidden, &draws)
        };
        let Some(graph) = graph else { return compute() };
        // Recording takes as long as several steps, which a shape that never returns would waste.
        let rows = match graph.last_use.replace(self.passes) {
            None => compute(),
            // SAFETY: `self` holds the staged input and the model, which by `Model`'s rules keeps its
            // tensors. It forgets its graphs when that input or the store's memory moves.
            Some(_) => unsafe {
                graph.recording.record(&layers.device, &mut self.memory, &compute)
            },
        };
        if batch.has_told_lengths() {
            graph.recording.give_up("it expands latents, which depends on the sequences' lengths");
        }
        rows
    }

    /// Copies a pass's words and draws to where graphs read them, and makes room for its graph.
    fn stage(&mut self, arrays: [&[u32]; 2], shape: &PassShape) -> Result<[Tensor; 2]> {
        for (to, words) in self.staging.iter_mut().zip(arrays).filter(|(_, new)| !new.is_empty()) {
            if words.len() > to.elem_count() {
                self.graphs.clear();
                *to = Tensor::zeros(4 * words.len(), DType::U32, to.device())?;
            }
            ops::overwrite(to, words)?;
        }
        self.passes += 1;
        if !self.graphs.contains_key(shape) {
            if self.graphs.len() >= MOST_GRAPHS {
                let oldest = self.graphs.values().map(|graph| graph.last_use).min();
                self.graphs.retain(|_, graph| Some(graph.last_use) != oldest);
            }
            self.graphs.insert(shape.clone(), ShapeGraph::default());
        }
        Ok(self.staging.clone())
    }
}

/// Takes pages for as many of the waiting inputs' tokens as one pass has room for.
fn next_pieces(
    transaction: &mut Transaction,
    inputs: &[Input],
    waiting: &[usize],
) -> Result<Vec<Piece>> {
    let (mut counts, mut room) = (Vec::new(), MOST_PASS_TOKENS);
    for sequence in waiting.iter().map(|&input| inputs[input].sequence) {
        let record = transaction.store.record(sequence)?;
        let tokens = room.min(record.ids.len() - record.done);
        counts.extend((tokens > 0).then_some((sequence, tokens)));
        room -= tokens;
    }
    transaction.take_pages(&mut counts)?;
    let granted = waiting.iter().zip(counts).filter(|&(_, (_, tokens))| tokens > 0);
    let piece = |(&input, (sequence, tokens))| {
        let done = transaction.store.record(sequence)?.done;
        Ok(Piece { input, positions: done..done + tokens, is_padding: false })
    };
    granted.map(piece).collect()
}

/// The lengths within a step to which a caller may cut back: those after a short input's results.
fn drafts(inputs: &[Input], pieces: &[Piece]) -> Vec<(SequenceId, Range<usize>)> {
    let short = pieces.iter().filter(|piece| is_decoding(piece.positions.len()));
    let lengths = |piece: &Piece| {
        let (input, end) = (&inputs[piece.input], piece.positions.end);
        (input.results > 1).then(|| (input.sequence, end + 1 - input.results..end))
    };
    short.filter_map(lengths).collect()
}

/// The hidden states of the rows whose results are wanted, and whether the recurrent layers wrote
/// all states that the pass saves.
fn forward(
    model: &dyn Model,
    (layers, batch, sum): (&Layers, &Batch, Option<Sum>),
    shape: &PassShape,
    arrays: &Arrays,
    x: &Tensor,
) -> Result<(Tensor, bool)> {
    let step = Step {
        layers,
        batch,
        ids: &arrays.ids,
        positions: &arrays.positions,
        result_rows: arrays.result_rows.as_ref(),
        has_selected: Cell::new(false),
        spans: arrays.spans.as_ref(),
        written: vec![Cell::new(Written::Nothing); layers.recurrent.len()],
        sum,
    };
    let hidden = model.forward(&step, x)?;
    step.check_states_written()?;
    let hidden = if step.has_selected.get() { hidden } else { step.select(&hidden)? };
    if hidden.rank() != 2 || hidden.dims()[0] != shape.output_rows() {
        bail!(
            "the model's hidden states have shape {:?}; expected the {} rows of `Step::select`",
            hidden.dims(),
            shape.output_rows()
        )
    }
    Ok((hidden, step.written.iter().all(|layer| layer.get() == Written::AllStates)))
}

fn check_pages_written(store: &Store, inputs: &[Input], pieces: &[Piece]) -> Result<()> {
    // An op writes all of a batch, or each of its parts in turn, so the last piece stands for all.
    let Some(Piece { input, positions, .. }) = pieces.last() else { return Ok(()) };
    let ledger = &store.record(inputs[*input].sequence)?.ledger;
    (0..store.layers.paged.len()).try_for_each(|layer| ledger.require(layer, positions.end))
}

/// Joins the passes' outputs, whose rows are the `results`, and sorts them by input and position.
fn in_order(mut outputs: Vec<Tensor>, results: &[(usize, usize)]) -> Result<Tensor> {
    if results.is_empty() {
        return Ok(outputs.remove(0));
    }
    outputs.retain(|rows| rows.dims()[0] > 0);
    let rows = Tensor::cat(&outputs, 0)?;
    if results.is_sorted() {
        return Ok(rows);
    }
    let mut order: Vec<u32> = (0..results.len() as u32).collect();
    order.sort_by_key(|&row| results[row as usize]);
    rows.contiguous()?.index_select(&Tensor::new(order, rows.device())?, 0)
}

impl fmt::Debug for Runner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runner").field("replays", &self.replays).finish_non_exhaustive()
    }
}
