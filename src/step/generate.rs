//! Steps that each go on with the tokens of the last.

use super::cache::KvCache;
use super::input::Input;
use crate::Sampled;
use candle_core::{Result, bail};
use std::ops::ControlFlow;

impl KvCache {
    /// Runs `inputs`, and then step after step on the tokens that were drawn, until `take` breaks off.
    /// `take` gets what [`Self::sample`] would give for each step: one token for each input.
    ///
    /// A GPU starts each step before the host has the last one's tokens, so it is never idle while
    /// `take` runs. The step that was started too many is taken back, and the sequences then hold all
    /// tokens but the last that `take` got. A repetition or presence penalty makes each step wait.
    pub fn generate(
        &mut self,
        inputs: &[Input],
        mut take: impl FnMut(&[Sampled]) -> ControlFlow<()>,
    ) -> Result<()> {
        if let Some(Input { sequence, results, .. }) = inputs.iter().find(|of| of.results != 1) {
            bail!("{sequence:?} asks for {results} results; expected 1, the token to go on with")
        }
        let mut sampled = self.sample(inputs)?;
        while take(&sampled).is_continue() {
            let ids: Vec<u32> = sampled.iter().map(|sampled| sampled.token).collect();
            let inputs = going_on(inputs, &ids);
            #[cfg(feature = "cuda")]
            if self.can_run_ahead(&inputs) {
                return self.run_ahead(&inputs, take);
            }
            sampled = self.sample(&inputs)?;
        }
        Ok(())
    }
}

/// The sequences of `inputs`, each with one of `ids`.
pub(super) fn going_on<'a>(inputs: &[Input<'a>], ids: &'a [u32]) -> Vec<Input<'a>> {
    let with_id = |(input, id): (&Input<'a>, _)| Input {
        sampling: input.sampling,
        ..Input::new(input.sequence, id)
    };
    inputs.iter().zip(ids.chunks(1)).map(with_id).collect()
}
