//! Sampling. Its three parts are apart so that the middle one can be in a step's graph.

use super::check;
use super::host::Locked;
use crate::cpu;
use crate::format::{Choice, Draw, Logprob, NO_TOKEN, Sampled, Sampling};
use bytemuck::{bytes_of, cast_slice};
use candle_core::{DType, Error, Result, Tensor, bail};
#[cfg(feature = "cuda")]
use {crate::cuda, candle_core::Device};

/// The width of the result of [`sample_rows`].
pub(crate) const SAMPLED_WORDS: usize = size_of::<Choice>() / size_of::<u32>();

/// Draws a token from each row of F32 `logits [rows, vocabulary]`.
///
/// Each row has its options and its context, which is all the tokens before the one that is drawn.
/// Ids of the context that are outside the vocabulary get no penalty. A row's result depends only
/// on its logits, its options and its context. A logit of minus infinity forbids its token. A row
/// with a NaN or plus infinity, or with every token forbidden, is an error.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use candle_fp8::{Sampling, ops};
///
/// let logits = Tensor::new(&[[1f32, 3., 2.5], [0., 0., -9.]], &Device::Cpu)?;
/// let penalized = Sampling::greedy().with_repetition_penalty(1.5);
/// let nucleus = Sampling::new(0.8, 42).with_top_p(0.9);
/// let drawn = ops::sample(&logits, &[(&penalized, &[0, 1]), (&nucleus, &[2])])?;
/// assert!(drawn[0].token == 2 && drawn[1].token < 2);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn sample(logits: &Tensor, draws: &[(&Sampling, &[u32])]) -> Result<Vec<Sampled>> {
    let (rows, _) = shape_of(logits)?;
    if rows != draws.len() {
        let (dims, draws) = (logits.dims(), draws.len());
        bail!("logits has shape {dims:?}; expected a row for each of the {draws} draws")
    }
    if rows == 0 {
        return Ok(Vec::new());
    }
    let mut table = Vec::new();
    write_draws(draws, rows, &mut table)?;
    let table = Tensor::new(table, logits.device())?;
    let words = sample_rows(logits, &table)?.flatten_all()?.to_vec1()?;
    let read = |(row, (words, (options, _))): (usize, (_, &(&Sampling, _)))| {
        read_sampled(words, options).ok_or_else(|| {
            let found = "holds NaN, +inf or only -inf";
            Error::msg(format!("row {row} of logits {found}; expected a finite largest value"))
        })
    };
    words.chunks(SAMPLED_WORDS).zip(draws).enumerate().map(read).collect()
}

/// Appends the table that [`sample_rows`] reads. Rows past `draws` are padding.
pub(crate) fn write_draws(
    draws: &[(&Sampling, &[u32])],
    rows: usize,
    words: &mut Vec<u32>,
) -> Result<()> {
    let start = words.len();
    words.resize(start + rows.max(draws.len()) * Draw::WORDS, 0);
    let mut last: &[u32] = &[];
    for (row, (options, context)) in draws.iter().enumerate() {
        let (draw, penalized) = options.draw(context)?;
        // The rows of one draft go on from each other, so their context is written once.
        let goes_on = penalized.as_ptr() == last.as_ptr() && penalized.len() >= last.len();
        let shared = if goes_on { last.len() } else { 0 };
        let context_start = words.len() - start - shared;
        if context_start + penalized.len() > i32::MAX as usize {
            bail!("the contexts to penalize have over 2^31 tokens in all; expected fewer")
        }
        let draw = Draw { context_start: context_start as u32, ..draw };
        words[start + row * Draw::WORDS..][..Draw::WORDS]
            .copy_from_slice(cast_slice(bytes_of(&draw)));
        words.extend(&penalized[shared..]);
        last = penalized;
    }
    Ok(())
}

/// U32 `[rows, SAMPLED_WORDS]`. `table` starts with what [`write_draws`] wrote for as many rows,
/// of which there is at least one. The launches depend only on the shape of the logits.
pub(crate) fn sample_rows(logits: &Tensor, table: &Tensor) -> Result<Tensor> {
    let (rows, cols) = shape_of(logits)?;
    check::on_device("the table of draws", table, logits.device())?;
    if table.dtype() != DType::U32 || table.elem_count() < rows * Draw::WORDS {
        bail!("the table of draws is {table:?}; expected U32 with an entry for each of {rows} rows")
    }
    let (logits, table) = (logits.contiguous()?, table.contiguous()?);
    #[cfg(feature = "cuda")]
    if let Device::Cuda(device) = logits.device() {
        return Ok(super::from_cuda(cuda::sample(device, &logits, &table)?, (rows, SAMPLED_WORDS)));
    }
    let choices = cpu::sample(Locked::new(&logits).slice()?, cols, Locked::new(&table).slice()?);
    Tensor::from_slice::<_, u32>(cast_slice(&choices), (rows, SAMPLED_WORDS), logits.device())
}

/// One row of [`sample_rows`]. `None` if its logits hold NaN or +inf, or no finite value.
pub(crate) fn read_sampled(words: &[u32], options: &Sampling) -> Option<Sampled> {
    let entries: &[Logprob] = cast_slice(words);
    let mut entries = entries.iter().take_while(|entry| entry.token != NO_TOKEN);
    let (chosen, likeliest) = (entries.next()?, options.likeliest());
    Some(Sampled {
        token: chosen.token,
        logprob: likeliest.map(|_| chosen.logprob),
        likeliest: entries.map(|entry| (entry.token, entry.logprob)).collect(),
    })
}

fn shape_of(logits: &Tensor) -> Result<(usize, usize)> {
    check::supported(logits.device())?;
    if logits.dtype() != DType::F32 || !matches!(logits.dims(), [_, (1..)]) {
        let (dtype, dims) = (logits.dtype(), logits.dims());
        bail!("logits is {dtype:?} {dims:?}; expected F32 [rows, vocabulary], of one token or more")
    }
    check::rows("logits", logits.dims())
}
