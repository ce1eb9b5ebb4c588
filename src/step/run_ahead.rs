//! On a GPU, a step can start on tokens that the host has not yet read.

use super::cache::KvCache;
use super::generate::going_on;
use super::input::Input;
use super::output::Output;
use super::pass;
use super::runner::Options;
use crate::ops::Drawn;
use crate::{Sampled, Sampling};
use candle_core::Result;
use std::ops::ControlFlow;

impl KvCache {
    pub(super) fn can_run_ahead(&self, inputs: &[Input]) -> bool {
        let counts: Vec<_> = inputs.iter().map(|input| (input.sequence, 1)).collect();
        self.store.layers.device.is_cuda()
            && pass::suits_graph(&self.store, &counts)
            && !inputs.iter().filter_map(|input| input.sampling).any(Sampling::has_penalty)
    }

    pub(super) fn run_ahead(
        &mut self,
        inputs: &[Input],
        mut take: impl FnMut(&[Sampled]) -> ControlFlow<()>,
    ) -> Result<()> {
        let (output, unknown) = (Output::for_sampling(inputs), vec![0; inputs.len()]);
        let mut drawn = self.step(inputs, output.into(), |rows| Drawn::new(&rows, None))?;
        let inputs = &going_on(inputs, &unknown);
        loop {
            let options = Options { drawn: Some(&drawn), ..output.into() };
            let ahead = self.step(inputs, options, |rows| Drawn::new(&rows, Some(&drawn)));
            let sampled = drawn.read().and_then(|words| output.tokens_in(&words, inputs));
            let started = if ahead.is_ok() { &inputs[..] } else { &[] };
            for (input, sampled) in started.iter().zip(sampled.iter().flatten()) {
                let ids = &mut self.store.record_mut(input.sequence)?.ids;
                ids.last_mut().into_iter().for_each(|id| *id = sampled.token);
            }
            if !sampled.as_ref().is_ok_and(|sampled| take(sampled).is_continue()) {
                for &Input { sequence, .. } in started {
                    self.truncate(sequence, self.tokens(sequence)? - 1)?;
                }
                return sampled.map(drop);
            }
            drawn = ahead?;
        }
    }
}
