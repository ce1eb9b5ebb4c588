//! The description of a MoE layer, and the weights that it makes a rank read.

use crate::checkpoint::{ExpertNames, Loaded, Reader, WeightShape};
use crate::error::about;
use crate::format::{MlpActivation, Routing};
use crate::shard::Shard;
use crate::weight::MlpWeights;
use candle_core::{Result, bail};
use candle_nn::Activation;

const SHARED_EXPERTS: &str = "shared_experts.";

/// How ranks share a MoE layer. Either way the output is a partial sum, shared experts included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MoeSplit {
    /// Tensor parallel: a share of every expert's width.
    Width(Shard),
    /// Expert parallel: a run of consecutive experts. Runs differ in length by one at most.
    Experts(Shard),
}

/// The sizes and rules of a MoE layer. The tensor names of Mixtral, Qwen, DeepSeek and Granite,
/// per expert or stacked, are found without being told.
///
/// ```
/// use candle_fp8::{MoeConfig, Routing, Scoring};
///
/// let mixtral = MoeConfig::new(4096, 14336, 8, Routing::top_k(2).with_renormalize(true));
///
/// let routing = Routing::top_k(8)
///     .with_scoring(Scoring::Sigmoid)
///     .with_groups(8, 4)
///     .with_renormalize(true)
///     .with_scaling_factor(2.5);
/// let deepseek_v3 =
///     MoeConfig::new(7168, 2048, 256, routing).with_shared_width(2048).with_correction_bias(true);
/// ```
#[derive(Clone, Debug)]
pub struct MoeConfig {
    pub(super) hidden_size: usize,
    expert_width: usize,
    pub(super) experts: usize,
    pub(super) routing: Routing,
    pub(super) activation: MlpActivation,
    shared_width: usize,
    pub(super) needs_correction_bias: bool,
    split: MoeSplit,
    pub(super) router_name: Option<String>,
    expert_names: Option<ExpertNames>,
}

impl MoeConfig {
    /// SiLU experts, no shared expert, and no split.
    pub fn new(hidden_size: usize, expert_width: usize, experts: usize, routing: Routing) -> Self {
        Self {
            hidden_size,
            expert_width,
            experts,
            routing,
            activation: Activation::Silu.into(),
            shared_width: 0,
            needs_correction_bias: false,
            split: MoeSplit::Width(Shard::WHOLE),
            router_name: None,
            expert_names: None,
        }
    }

    /// Sets the experts' activation: any of candle's that works element by element, or an
    /// [`MlpActivation`] with clamps.
    pub fn with_activation(self, activation: impl Into<MlpActivation>) -> Self {
        Self { activation: activation.into(), ..self }
    }

    /// Sets the total width of `shared_experts`; 0 for none.
    pub fn with_shared_width(self, width: usize) -> Self {
        Self { shared_width: width, ..self }
    }

    /// Makes a missing `e_score_correction_bias` an error. A stored one is always used.
    pub fn with_correction_bias(self, required: bool) -> Self {
        Self { needs_correction_bias: required, ..self }
    }

    /// Sets the share of this rank.
    pub fn with_split(self, split: MoeSplit) -> Self {
        Self { split, ..self }
    }

    /// Names the router's linear layer, if it is not `gate`, `router` or `router.layer`.
    pub fn with_router_name(self, name: &str) -> Self {
        Self { router_name: Some(name.into()), ..self }
    }

    /// Names the experts' layers, as in `experts.{}.w1`, where `{}` is an expert's index.
    ///
    /// A name without `{}` is a 3-D stack of all experts. Where `gate` and `up` are the same, the
    /// gate is the first half of its rows.
    pub fn with_expert_names(self, gate: &str, up: &str, down: &str) -> Self {
        Self { expert_names: Some([gate, up, down].map(String::from)), ..self }
    }

    /// Checks a config that a model's own `config.json` gave.
    pub(crate) fn completed(self) -> Result<Self> {
        self.routing.validate(self.experts)?;
        Ok(self)
    }

    pub(super) fn validate(&self, reader: &Reader<'_>) -> Result<()> {
        self.routing.validate(self.experts).map_err(|error| about(reader.path(""), error))
    }

    /// This rank's routed experts, and the index of the first.
    pub(super) fn read_experts(&self, reader: &Reader<'_>) -> Result<(Vec<MlpWeights>, usize)> {
        self.validate(reader)?;
        let (of_experts, of_width) = match self.split {
            MoeSplit::Width(shard) => (Shard::WHOLE, shard),
            MoeSplit::Experts(shard) => (shard, Shard::WHOLE),
        };
        let held = of_experts
            .balanced_part(self.experts, 1, "experts")
            .map_err(|error| about(reader.path(""), error))?;
        let shape = WeightShape::matrix(self.expert_width, self.hidden_size);
        let experts = reader.read_experts(
            self.expert_names.as_ref(),
            (held.clone(), self.experts),
            shape,
            of_width,
        )?;
        reader.audit(&reader.path(""), Loaded::Experts)?;
        Ok((experts, held.start))
    }

    /// This rank's share of the shared experts.
    pub(super) fn read_shared(&self, reader: &Reader<'_>) -> Result<Option<MlpWeights>> {
        if self.shared_width == 0 {
            if reader.has_mlp(SHARED_EXPERTS) {
                bail!(
                    "{}: shared experts are stored; expected their width in the config",
                    reader.path("shared_experts")
                )
            }
            return Ok(None);
        }
        let shard = match self.split {
            // Dealing experts works for any number of ranks, so the shared ones must not stand in
            // its way: unless they divide into blocks of every format, the first rank takes them.
            MoeSplit::Experts(shard)
                if shard.equal_part(self.shared_width, 32, "columns").is_err() =>
            {
                if shard.rank() > 0 {
                    reader.leave_to_other_ranks(&reader.path("shared_experts"));
                    return Ok(None);
                }
                Shard::WHOLE
            }
            MoeSplit::Experts(shard) | MoeSplit::Width(shard) => shard,
        };
        reader
            .read_mlp(
                SHARED_EXPERTS,
                WeightShape::matrix(self.shared_width, self.hidden_size),
                shard,
            )
            .map(Some)
    }
}
