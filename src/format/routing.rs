//! The rule by which a token picks its experts.

use super::limits::{MAX_EXPERTS, MAX_TOP_K};
use candle_core::{Result, bail};

/// How router logits become scores.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scoring {
    /// A softmax over all experts.
    #[default]
    Softmax,
    /// A sigmoid of each logit.
    Sigmoid,
    /// The square root of the softplus of each logit, as in DeepSeek-V4.
    SqrtSoftplus,
}

/// Top-k routing, optionally within the best groups of experts.
///
/// A correction bias moves the choice and never the weights. A group scores the sum of its best
/// two experts when there is a bias, and its best one otherwise. The lower index wins a tie. A token
/// with any NaN score gets distinct experts, and NaN for all of their weights.
///
/// ```
/// use candle_fp8::{Routing, Scoring};
///
/// let mixtral = Routing::top_k(2).with_renormalize(true);
/// let deepseek_v3 = Routing::top_k(8)
///     .with_scoring(Scoring::Sigmoid)
///     .with_groups(8, 4)
///     .with_renormalize(true)
///     .with_scaling_factor(2.5);
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Routing {
    /// Experts that each token goes to.
    pub top_k: usize,
    /// How logits become scores.
    pub scoring: Scoring,
    /// Equal runs of consecutive experts (`n_group`); 1 for plain top-k.
    pub groups: usize,
    /// The best groups, which alone may supply experts (`topk_group`).
    pub kept_groups: usize,
    /// Divides the chosen weights by their sum, if that is positive (`norm_topk_prob`).
    pub renormalize: bool,
    /// Multiplies the weights last (`routed_scaling_factor`).
    pub scaling_factor: f32,
    /// A weight multiplies its expert's input and not its output, as in Llama 4.
    pub weight_on_input: bool,
}

impl Routing {
    /// The best `top_k` of a softmax, with their probabilities as weights.
    pub const fn top_k(top_k: usize) -> Self {
        Self {
            top_k,
            scoring: Scoring::Softmax,
            groups: 1,
            kept_groups: 1,
            renormalize: false,
            scaling_factor: 1.,
            weight_on_input: false,
        }
    }

    /// Sets [`Self::scoring`].
    pub const fn with_scoring(self, scoring: Scoring) -> Self {
        Self { scoring, ..self }
    }

    /// Sets [`Self::groups`] and [`Self::kept_groups`].
    pub const fn with_groups(self, groups: usize, kept_groups: usize) -> Self {
        Self { groups, kept_groups, ..self }
    }

    /// Sets [`Self::renormalize`].
    pub const fn with_renormalize(self, renormalize: bool) -> Self {
        Self { renormalize, ..self }
    }

    /// Sets [`Self::scaling_factor`].
    pub const fn with_scaling_factor(self, scaling_factor: f32) -> Self {
        Self { scaling_factor, ..self }
    }

    /// Sets [`Self::weight_on_input`].
    pub const fn with_weight_on_input(self, weight_on_input: bool) -> Self {
        Self { weight_on_input, ..self }
    }

    pub(crate) fn validate(&self, experts: usize) -> Result<()> {
        let Self { top_k, groups, kept_groups, scaling_factor, .. } = *self;
        if !(1..=MAX_EXPERTS).contains(&experts) {
            bail!("routing over {experts} experts; expected 1 to {MAX_EXPERTS}")
        }
        if groups == 0 || !experts.is_multiple_of(groups) {
            bail!("routing has {groups} groups; expected a divisor of the {experts} experts")
        }
        if !(1..=groups).contains(&kept_groups) {
            bail!("routing keeps {kept_groups} groups; expected 1 to {groups}")
        }
        let most = (experts / groups * kept_groups).min(MAX_TOP_K);
        if !(1..=most).contains(&top_k) {
            bail!("routing has a top-k of {top_k}; expected 1 to {most} with {experts} experts")
        }
        if !scaling_factor.is_finite() {
            bail!("routing has a scaling factor of {scaling_factor}; expected a finite number")
        }
        Ok(())
    }
}

/// How one call deals its tokens to the packed experts of a layer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Dispatch {
    pub top_k: usize,
    /// The routed experts on all ranks.
    pub experts: usize,
    /// Ids `first..first + held` are the first packed experts. Any other id adds nothing.
    pub first: usize,
    pub held: usize,
    /// Packed experts after those, to which every token goes: the parts of a shared expert.
    pub shared: usize,
    pub weight_on_input: bool,
}
