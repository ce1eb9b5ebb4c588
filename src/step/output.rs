//! The end of a step: from hidden states to what the caller asked for.

use super::input::Input;
use super::model::Model;
use crate::ops;
use crate::{Sampled, Sampling};
use candle_core::{DType, Error, Result, Tensor, bail};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Output {
    HiddenStates,
    Logits,
    /// What `Sampled` would give if no sequence has options, in less time.
    Greedy,
    Sampled,
}

impl Output {
    pub fn for_sampling(inputs: &[Input]) -> Self {
        let mut options = inputs.iter().filter_map(|input| input.sampling);
        if options.all(Sampling::is_plain_greedy) { Self::Greedy } else { Self::Sampled }
    }

    /// A matrix with a row for each of `hidden`'s.
    pub fn compute(self, model: &dyn Model, hidden: &Tensor, draws: &Tensor) -> Result<Tensor> {
        if self == Self::HiddenStates {
            return Ok(hidden.clone());
        }
        let (logits, rows) = (model.logits(hidden)?, hidden.dim(0)?);
        if !matches!(*logits.dims(), [found, width] if found == rows && width > 0) {
            bail!(
                "the model's logits have shape {:?}; expected [{rows}, vocabulary]",
                logits.dims()
            )
        }
        let logits = logits.to_dtype(DType::F32)?.contiguous()?;
        match self {
            Self::Greedy => ops::argmax(&logits)?.unsqueeze(1),
            Self::Sampled => ops::sample_rows(&logits, draws),
            _ => Ok(logits),
        }
    }

    /// Brings the rows of `Greedy` or `Sampled` to the host.
    pub fn read_tokens(self, rows: &Tensor, inputs: &[Input]) -> Result<Vec<Sampled>> {
        if rows.elem_count() == 0 {
            return Ok(Vec::new());
        }
        self.tokens_in(&rows.flatten_all()?.to_vec1()?, inputs)
    }

    /// `words` are those rows, of which there are one or more.
    pub fn tokens_in(self, words: &[u32], inputs: &[Input]) -> Result<Vec<Sampled>> {
        let (rows, greedy) =
            (inputs.iter().map(|input| input.results).sum::<usize>(), Sampling::greedy());
        let owners = inputs.iter().flat_map(|input| std::iter::repeat_n(input, input.results));
        let read = |(row, input): (&[u32], &Input)| {
            let sampled = match self {
                Self::Sampled => ops::read_sampled(row, input.sampling.unwrap_or(&greedy)),
                _ => (row[0] != ops::NAN_ROW).then(|| Sampled {
                    token: row[0],
                    logprob: None,
                    likeliest: Vec::new(),
                }),
            };
            sampled.ok_or_else(|| {
                let sequence = input.sequence;
                Error::msg(format!(
                    "the logits of {sequence:?} hold NaN or infinity; expected numbers"
                ))
            })
        };
        words.chunks(words.len() / rows).zip(owners).map(read).collect()
    }
}
