//! How a token is drawn from a row of logits: the options, and their form for the kernels.

use bytemuck::{Pod, Zeroable};
use candle_core::{Result, bail};

/// The most tokens whose log-probabilities a draw reports, beside the chosen one's.
pub(crate) const MAX_LIKELIEST: usize = 20;

/// A token whose score, over the temperature, is this far under the best is never drawn. It is
/// 2e-12 times as likely.
pub(crate) const NEGLIGIBLE_SCORE: f32 = 27.;

/// In a [`Choice`], for a row with no distribution, and for the places that no token fills.
pub(crate) const NO_TOKEN: u32 = u32::MAX;

/// How to choose a sequence's next token. The default is the likeliest one.
///
/// The options apply in transformers' order, whatever the order of the calls: the penalties, the
/// temperature, top-k, top-p and min-p. A value out of its range is an error when it is used.
///
/// ```
/// use candle_fp8::Sampling;
///
/// let sampling = Sampling::new(0.7, 42).with_top_k(20).with_top_p(0.8).with_logprobs(5);
/// assert_ne!(sampling, Sampling::greedy());
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    temperature: f64,
    seed: u64,
    top_k: usize,
    top_p: f64,
    min_p: f64,
    repetition_penalty: f64,
    presence_penalty: f64,
    prompt_tokens: usize,
    likeliest: Option<usize>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self::greedy()
    }
}

impl Sampling {
    /// The first of the largest logits, after any penalties.
    pub fn greedy() -> Self {
        Self::new(0., 0)
    }

    /// Draws from the softmax of the logits over `temperature`, of which 0 is greedy.
    ///
    /// The random numbers depend only on `seed` and on the length of the context. So a draw can be
    /// repeated, and sequences that are to differ need different seeds.
    pub fn new(temperature: f64, seed: u64) -> Self {
        Self {
            temperature,
            seed,
            top_k: 0,
            top_p: 1.,
            min_p: 0.,
            repetition_penalty: 1.,
            presence_penalty: 0.,
            prompt_tokens: 0,
            likeliest: None,
        }
    }

    /// Keeps the `top_k` likeliest tokens, and those that tie with the last of them. 0 keeps all.
    pub fn with_top_k(self, top_k: usize) -> Self {
        Self { top_k, ..self }
    }

    /// Keeps the fewest tokens that have `top_p` of the probability that top-k left, and at least
    /// one. Among equally likely tokens the higher ids come first.
    pub fn with_top_p(self, top_p: f64) -> Self {
        Self { top_p, ..self }
    }

    /// Keeps the tokens that are at least `min_p` times as likely as the likeliest.
    pub fn with_min_p(self, min_p: f64) -> Self {
        Self { min_p, ..self }
    }

    /// Divides the logit of each token of the context by `penalty`, or multiplies a negative one.
    pub fn with_repetition_penalty(self, penalty: f64) -> Self {
        Self { repetition_penalty: penalty, ..self }
    }

    /// Subtracts `penalty` from the logit of each token that the context has after its first
    /// `prompt_tokens`. This follows the repetition penalty.
    pub fn with_presence_penalty(self, penalty: f64, prompt_tokens: usize) -> Self {
        Self { presence_penalty: penalty, prompt_tokens, ..self }
    }

    /// Also reports the log-probabilities of the chosen token and of the `likeliest` ones, up to
    /// 20. They are the model's own: no penalty, temperature or cut changes them.
    pub fn with_logprobs(self, likeliest: usize) -> Self {
        Self { likeliest: Some(likeliest), ..self }
    }

    /// Whether an argmax of the logits is all that these options ask for. Invalid ones ask for more.
    pub(crate) fn is_plain_greedy(&self) -> bool {
        self.temperature == 0.
            && !self.has_penalty()
            && self.likeliest.is_none()
            && self.check().is_ok()
    }

    /// Whether a draw depends on the ids of the earlier tokens.
    pub(crate) fn has_penalty(&self) -> bool {
        self.repetition_penalty != 1. || self.presence_penalty != 0.
    }

    pub(crate) fn likeliest(&self) -> Option<usize> {
        self.likeliest
    }

    pub(crate) fn check(&self) -> Result<()> {
        let (least, most) = (f64::from(f32::MIN_POSITIVE), f64::from(f32::MAX));
        for (name, value, range, expected) in [
            ("the temperature", self.temperature, 0.0..=most, "a finite number of 0 or more"),
            ("top-p", self.top_p, 0.0..=1., "a number from 0 to 1"),
            ("min-p", self.min_p, 0.0..=1., "a number from 0 to 1"),
            (
                "the repetition penalty",
                self.repetition_penalty,
                least..=most,
                "a finite number above 0, where 1 is none",
            ),
            ("the presence penalty", self.presence_penalty, -most..=most, "a finite number"),
        ] {
            if !range.contains(&value) {
                bail!("{name} is {value}; expected {expected}")
            }
        }
        if let Some(count) = self.likeliest.filter(|&count| count > MAX_LIKELIEST) {
            bail!(
                "log-probabilities of the {count} likeliest tokens were asked for; expected at \
                 most {MAX_LIKELIEST}"
            )
        }
        Ok(())
    }

    /// The draw of the token after `context`, and the part of the context that its penalties read.
    /// The caller places that part, and sets `context_start`.
    pub(crate) fn draw<'a>(&self, context: &'a [u32]) -> Result<(Draw, &'a [u32])> {
        self.check()?;
        let generated = match self.presence_penalty {
            0. => &[],
            _ => context.get(self.prompt_tokens..).unwrap_or_default(),
        };
        let penalized = if self.repetition_penalty == 1. { generated } else { context };
        let key = split_mix(split_mix(self.seed, 0), context.len() as u64);
        let draw = Draw {
            key: [key as u32, (key >> 32) as u32],
            inverse_temperature: match self.temperature {
                0. => 0.,
                temperature => (temperature.recip() as f32).clamp(f32::MIN_POSITIVE, f32::MAX),
            },
            top_k: self.top_k.try_into().unwrap_or(0),
            top_p: if self.top_p == 1. { 0 } else { ((self.top_p * WHOLE) as u32).max(1) },
            min_p: self.min_p as f32,
            repetition_penalty: self.repetition_penalty as f32,
            presence_penalty: self.presence_penalty as f32,
            context_start: 0,
            context_len: penalized.len() as u32,
            prompt_len: (penalized.len() - generated.len()) as u32,
            has_logprobs: self.likeliest.is_some().into(),
            likeliest: self.likeliest.unwrap_or(0) as u32,
        };
        Ok((draw, penalized))
    }
}

/// A token that was drawn.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampled {
    /// Its id.
    pub token: u32,
    /// Its log-probability, if [`Sampling::with_logprobs`] asked for it.
    pub logprob: Option<f32>,
    /// The likeliest tokens and their log-probabilities, best first, and the lower id first in a
    /// tie. A token whose logit is minus infinity is not among them.
    pub likeliest: Vec<(u32, f32)>,
}

/// A `top_p` of 1, in the units of a [`Draw`].
const WHOLE: f64 = (1u64 << 32) as f64;

/// One row's options in a table of U32 words. All zeros is a greedy draw.
///
/// Each token that is kept runs a race: its time is an exponential random number over its
/// probability, and the shortest wins. Unlike a search of the cumulative distribution, that hardly
/// ever picks another token when the last bits of the logits change, as they may with the batch.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub(crate) struct Draw {
    /// The state of the generator, low half first. Token `i` gets its output number `i`.
    pub key: [u32; 2],
    /// 0 is greedy.
    pub inverse_temperature: f32,
    /// 0 keeps all.
    pub top_k: u32,
    /// In units of 2^-32, rounded down, so that 0.1 keeps one of ten equal tokens. 0 keeps all.
    pub top_p: u32,
    pub min_p: f32,
    pub repetition_penalty: f32,
    pub presence_penalty: f32,
    /// Where the tokens to penalize lie in the table.
    pub context_start: u32,
    pub context_len: u32,
    /// So many of the first of them get no presence penalty.
    pub prompt_len: u32,
    pub has_logprobs: u32,
    pub likeliest: u32,
}

impl Draw {
    pub(crate) const WORDS: usize = size_of::<Self>() / size_of::<u32>();

    pub(crate) fn top_p(&self) -> Option<f64> {
        (self.top_p > 0).then(|| f64::from(self.top_p) / WHOLE)
    }

    /// A token's random number, from 0 to 1. Small ones decide a race, and have all their bits.
    #[inline(always)]
    pub(crate) fn uniform(&self, token: u32) -> f32 {
        let key = u64::from(self.key[1]) << 32 | u64::from(self.key[0]);
        (split_mix(key, token.into()) >> 1).cast_signed() as f32 / (1u64 << 63) as f32
    }
}

/// Output number `index` of the SplitMix64 generator that starts in `state`.
#[inline(always)]
fn split_mix(state: u64, index: u64) -> u64 {
    let bits = state.wrapping_add((index + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub(crate) struct Logprob {
    pub token: u32,
    pub logprob: f32,
}

/// One row's result: the chosen token, and then the likeliest ones.
pub(crate) type Choice = [Logprob; 1 + MAX_LIKELIEST];
