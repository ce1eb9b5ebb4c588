//! Compares logits token by token.
//!
//! The reference's logits wait in a temporary file, so that memory holds neither those of a whole
//! text nor two models at once.

use anyhow::{Context, Result};
use std::fs::File;
use std::io::{Read, Seek, Write};

pub struct Reference(File);

impl Reference {
    pub fn new() -> Result<Self> {
        Ok(Self(tempfile::tempfile().with_context(no_room)?))
    }

    /// Adds the logits of the next token.
    pub fn push(&mut self, logits: &[f32]) -> Result<()> {
        self.0.write_all(bytemuck::cast_slice(logits)).with_context(no_room)
    }

    /// Starts a comparison at the first token.
    pub fn score(&mut self) -> Result<Score<'_>> {
        self.0.rewind()?;
        Ok(Score { reference: &self.0, tokens: 0, divergence: 0., same: 0 })
    }
}

fn no_room() -> String {
    let dir = std::env::temp_dir();
    format!("cannot keep the original's logits in {}; set TMPDIR to another folder", dir.display())
}

/// Sums over the tokens so far.
pub struct Score<'a> {
    reference: &'a File,
    tokens: u32,
    divergence: f64,
    same: u32,
}

impl Score<'_> {
    /// Compares the logits of the next token.
    pub fn push(&mut self, found: &[f32]) -> Result<()> {
        let mut expected = vec![0f32; found.len()];
        self.reference.read_exact(bytemuck::cast_slice_mut(&mut expected))?;
        let pairs = log_softmax(&expected).zip(log_softmax(found));
        self.divergence += pairs.map(|(p, q)| p.exp() * (p - q)).sum::<f64>();
        self.same += u32::from(top_token(&expected) == top_token(found));
        self.tokens += 1;
        Ok(())
    }

    pub fn mean_divergence(&self) -> f64 {
        self.divergence / f64::from(self.tokens)
    }

    /// The share of tokens after which both find the same token likeliest.
    pub fn same_top_token(&self) -> f64 {
        f64::from(self.same) / f64::from(self.tokens)
    }
}

fn top_token(logits: &[f32]) -> usize {
    (0..logits.len()).fold(0, |top, token| if logits[token] > logits[top] { token } else { top })
}

fn log_softmax(logits: &[f32]) -> impl Iterator<Item = f64> {
    let top = f64::from(logits[top_token(logits)]);
    let shifted = logits.iter().map(move |&logit| f64::from(logit) - top);
    let log_sum = shifted.clone().map(f64::exp).sum::<f64>().ln();
    shifted.map(move |logit| logit - log_sum)
}

#[cfg(test)]
mod tests {
    use super::*;
    use anyhow::ensure;

    #[test]
    fn every_comparison_reads_the_reference_from_its_start() -> Result<()> {
        let mut reference = Reference::new()?;
        let (three_to_one, sure) = ([3f32.ln(), 0.], [0., 1000.]);
        [three_to_one, sure].iter().try_for_each(|logits| reference.push(logits))?;
        for _ in 0..2 {
            let mut score = reference.score()?;
            [[7., 7. + 3f32.ln()], sure].iter().try_for_each(|logits| score.push(logits))?;
            // The first token has 3/4 ln 3 - 1/4 ln 3, and the second nothing.
            ensure!((score.mean_divergence() - 3f64.ln() / 4.).abs() < 1e-6);
            ensure!(score.same_top_token() == 0.5);
        }
        Ok(())
    }
}
