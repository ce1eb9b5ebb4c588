//! The description of a MoE layer.

use crate::checkpoint::{ExpertNames, Loaded, QuantConfig, Reader};
use crate::error::about;
use crate::format::{MlpActivation, Routing};
use crate::shard::Shard;
use candle_core::Result;
use candle_nn::{Activation, VarBuilder};

/// How ranks share a MoE layer. Either way the output is a partial sum, shared experts included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MoeSplit {
    /// Tensor parallel: a share of every expert's width.
    Width(Shard),
    /// Expert parallel: a run of consecutive experts. Runs differ in length by one at most.
    Experts(Shard),
}

impl MoeSplit {
    /// The rank, and the number of ranks.
    pub fn shard(self) -> Shard {
        let (Self::Width(shard) | Self::Experts(shard)) = self;
        shard
    }
}

/// The sizes and rules of a MoE layer.
///
/// [`Self::from_dir`] reads them from a model's `config.json`. For a family that it does not know,
/// set them by hand. Tensor names are relative to the layer, and those of Mixtral, Qwen, DeepSeek
/// and Granite, per expert or stacked, are found without being told.
///
/// ```
/// use candle_fp8::{MlpActivation, MoeConfig, Routing, Scoring};
/// use candle_nn::Activation;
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
///
/// let swiglu = MlpActivation::new(Activation::Silu).with_alpha(1.702).with_limit(7.).with_up_offset(1.);
/// let gpt_oss = MoeConfig::new(2880, 2880, 32, Routing::top_k(4).with_renormalize(true))
///     .with_activation(swiglu)
///     .with_interleaved_gate_up(true)
///     .with_expert_bias(true);
/// ```
#[derive(Clone, Debug)]
pub struct MoeConfig {
    pub(super) hidden_size: usize,
    pub(super) expert_width: usize,
    pub(super) experts: usize,
    pub(super) routing: Routing,
    pub(super) activation: MlpActivation,
    pub(super) is_gated: bool,
    pub(super) is_interleaved: bool,
    pub(super) biases: Biases,
    pub(super) correction_bias: CorrectionBias,
    pub(super) shared_width: usize,
    pub(super) shared_name: Option<String>,
    pub(super) shared_gate_name: Option<String>,
    /// The latent size, and the names of the projections into and out of it.
    pub(super) latent: Option<(usize, [String; 2])>,
    pub(super) split: MoeSplit,
    pub(super) router_name: Option<String>,
    /// The name of the norm's weight, and its epsilon.
    pub(super) router_norm: Option<(String, f64)>,
    pub(super) expert_scales_name: Option<String>,
    pub(super) expert_names: Option<ExpertNames>,
    /// The block's own modules, if they lie among others.
    pub(super) modules: Option<Vec<String>>,
    /// It comes from the model's own config, so the layer has nothing that it leaves out.
    pub(super) is_complete: bool,
}

/// Whether linear layers must have a bias, or must not. `None` takes those that are stored.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Biases {
    pub router: Option<bool>,
    pub experts: Option<bool>,
    /// Of the shared experts and the latent projections.
    pub shared: Option<bool>,
}

/// The bias that moves the choice of experts.
#[derive(Clone, Debug)]
pub(super) enum CorrectionBias {
    IfStored,
    /// Under this name, or else under the usual one.
    Required(Option<String>),
    /// It moves nothing, but with any bias a group of experts scores the sum of its best two.
    Zeros,
    None,
}

impl MoeConfig {
    /// Gated SiLU experts, no shared expert, and no split.
    pub fn new(hidden_size: usize, expert_width: usize, experts: usize, routing: Routing) -> Self {
        Self {
            hidden_size,
            expert_width,
            experts,
            routing,
            activation: Activation::Silu.into(),
            is_gated: true,
            is_interleaved: false,
            biases: Biases::default(),
            correction_bias: CorrectionBias::IfStored,
            shared_width: 0,
            shared_name: None,
            shared_gate_name: None,
            latent: None,
            split: MoeSplit::Width(Shard::WHOLE),
            router_name: None,
            router_norm: None,
            expert_scales_name: None,
            expert_names: None,
            modules: None,
            is_complete: false,
        }
    }

    /// Sets the experts' activation: any of candle's that works element by element, or an
    /// [`MlpActivation`] with clamps.
    pub fn with_activation(self, activation: impl Into<MlpActivation>) -> Self {
        Self { activation: activation.into(), ..self }
    }

    /// With `false`, routed and shared experts are `down(activation(up x))`, as in Nemotron.
    pub fn with_gate_projection(self, is_gated: bool) -> Self {
        Self { is_gated, ..self }
    }

    /// Says that in a routed expert's `gate_up_proj`, even rows are the gate and odd rows are up,
    /// as in gpt-oss. By default the gate is the first half.
    pub fn with_interleaved_gate_up(self, is_interleaved: bool) -> Self {
        Self { is_interleaved, ..self }
    }

    /// Says whether each projection of each routed expert has a bias; the tensors must agree. By
    /// default the biases of separate experts are used if stored, and those of a stack are refused.
    pub fn with_expert_bias(self, has_bias: bool) -> Self {
        Self { biases: Biases { experts: Some(has_bias), ..self.biases }, ..self }
    }

    /// Runs the routed experts on `size` channels, between the linear layers `before` and `after`.
    /// The router and the shared experts still see the whole token.
    pub fn with_latent_projections(self, size: usize, before: &str, after: &str) -> Self {
        Self { latent: Some((size, [before, after].map(String::from))), ..self }
    }

    /// Sets the total width of the shared experts; 0 for none.
    pub fn with_shared_width(self, width: usize) -> Self {
        Self { shared_width: width, ..self }
    }

    /// Names the shared experts, if they are not `shared_experts`.
    pub fn with_shared_name(self, name: &str) -> Self {
        Self { shared_name: Some(name.into()), ..self }
    }

    /// Multiplies the shared experts' output by the sigmoid of the linear layer `name`, which has
    /// one output. Qwen calls it `shared_expert_gate`.
    pub fn with_shared_gate(self, name: &str) -> Self {
        Self { shared_gate_name: Some(name.into()), ..self }
    }

    /// Makes a missing `e_score_correction_bias` an error. A stored one is always used.
    pub fn with_correction_bias(self, required: bool) -> Self {
        let correction_bias = match self.correction_bias {
            named @ CorrectionBias::Required(Some(_)) if required => named,
            _ if required => CorrectionBias::Required(None),
            _ => CorrectionBias::IfStored,
        };
        Self { correction_bias, ..self }
    }

    /// Takes the correction bias from the tensor `name`, such as `expert_bias`. If that is the
    /// router's own `bias`, it is not added to the logits.
    pub fn with_correction_bias_name(self, name: &str) -> Self {
        Self { correction_bias: CorrectionBias::Required(Some(name.into())), ..self }
    }

    /// Sets the share of this rank.
    pub fn with_split(self, split: MoeSplit) -> Self {
        Self { split, ..self }
    }

    /// Names the router's linear layer, if it is not `gate`, `router` or `router.layer`.
    pub fn with_router_name(self, name: &str) -> Self {
        Self { router_name: Some(name.into()), ..self }
    }

    /// Makes the router begin with an RMS norm whose weight is the tensor `name` over the root of
    /// the hidden size, as Gemma 4's does. The experts see the token as it is given.
    pub fn with_router_norm(self, name: &str, eps: f64) -> Self {
        Self { router_norm: Some((name.into(), eps)), ..self }
    }

    /// Multiplies each routed expert's output by its entry of the tensor `name`, such as Gemma 4's
    /// `router.per_expert_scale`. The experts apply it, so routing weights must not.
    pub fn with_expert_scales(self, name: &str) -> Self {
        Self { expert_scales_name: Some(name.into()), ..self }
    }

    /// Says that the block has no module of its own, as in Gemma 4. It is these `modules` of a
    /// layer, and leaves the layer's others to the caller.
    pub fn with_modules(self, modules: &[&str]) -> Self {
        Self { modules: Some(modules.iter().map(|&name| name.into()).collect()), ..self }
    }

    /// Names the experts' layers, as in `experts.{}.w1`, where `{}` is an expert's index.
    ///
    /// A name without `{}` is a 3-D stack of all experts. Where `gate` and `up` are the same, the
    /// tensor holds both. Experts without a gate projection ignore `gate`.
    pub fn with_expert_names(self, gate: &str, up: &str, down: &str) -> Self {
        Self { expert_names: Some([gate, up, down].map(String::from)), ..self }
    }

    /// The width of a token.
    pub fn hidden_size(&self) -> usize {
        self.hidden_size
    }

    /// The width of one routed expert, over all ranks.
    pub fn expert_width(&self) -> usize {
        self.expert_width
    }

    /// The number of routed experts, over all ranks.
    pub fn experts(&self) -> usize {
        self.experts
    }

    /// How a token picks its experts.
    pub fn routing(&self) -> Routing {
        self.routing
    }

    /// Says whether the router has a `bias`. Without this, a stored one is used.
    pub fn with_router_bias(self, has_bias: bool) -> Self {
        Self { biases: Biases { router: Some(has_bias), ..self.biases }, ..self }
    }

    /// Says whether the shared experts and latent projections have biases. Without this, stored
    /// ones are used.
    pub fn with_shared_bias(self, has_bias: bool) -> Self {
        Self { biases: Biases { shared: Some(has_bias), ..self.biases }, ..self }
    }

    /// Scores a group of experts by the sum of its best two, though there is no correction bias.
    pub fn with_groups_scored_by_two(self) -> Self {
        Self { correction_bias: CorrectionBias::Zeros, ..self }
    }

    /// Says that the description is whole, as [`Self::from_dir`]'s is: a bias or a module that it
    /// does not mention is an error. This also checks the routing.
    pub fn completed(self) -> Result<Self> {
        self.routing.validate(self.experts)?;
        let Biases { router, experts, shared } = self.biases;
        let [router, experts, shared] = [router, experts, shared].map(|bias| bias.or(Some(false)));
        let correction_bias = match self.correction_bias {
            CorrectionBias::IfStored => CorrectionBias::None,
            other => other,
        };
        Ok(Self {
            biases: Biases { router, experts, shared },
            correction_bias,
            is_complete: true,
            ..self
        })
    }

    /// The name that is `given`, or else the first of the `usual` ones that is stored. A family's
    /// own name may give way too, since transformers can save its models under the usual ones.
    pub(super) fn stored_name<'a>(
        &self,
        given: Option<&'a str>,
        usual: &[&'a str],
        is_stored: impl Fn(&str) -> bool,
    ) -> &'a str {
        let fallbacks = if given.is_none() || self.is_complete { usual } else { &[] };
        let stored = given.iter().chain(fallbacks).find(|name| is_stored(name));
        stored.copied().or(given).unwrap_or(usual[0])
    }

    /// Refuses the tensors that the part which is `loaded` should have read.
    pub(super) fn audit(&self, reader: &Reader<'_>, loaded: Loaded) -> Result<()> {
        match (&self.modules, loaded) {
            (None, _) => reader.audit(&reader.path(""), loaded),
            (Some(modules), Loaded::Block) => {
                modules.iter().try_for_each(|name| reader.audit(&reader.path(name), loaded))
            }
            // Alone, the router and the experts cannot tell their tensors from each other's.
            (Some(_), _) => Ok(()),
        }
    }

    /// Opens the layer at `vb`.
    pub(super) fn reader<'a>(
        &self,
        quant: &QuantConfig,
        vb: &VarBuilder<'a>,
    ) -> Result<Reader<'a>> {
        self.routing.validate(self.experts).map_err(|error| about(vb.prefix(), error))?;
        let starts_strict = self.is_complete && !quant.is_strict();
        Ok(Reader::new(&if starts_strict { quant.strict() } else { quant.clone() }, vb))
    }
}
