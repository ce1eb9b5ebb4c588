//! The routed experts of a MoE layer, without a router.

use super::dense_experts::DenseExperts;
use super::expert_scales::ExpertScales;
use super::moe_weights::RoutedWeights;
use super::{MoeConfig, QuantLinear, pack};
use crate::checkpoint::QuantConfig;
use crate::error::about;
use crate::format::{Dispatch, Format, MlpActivation};
use crate::ops::offload::Offload;
use crate::ops::{self, Offloading, Routes, SharedExpert, check, partial_sum_dtype};
use crate::weight::{ActivationPolicy, MlpWeights};
use candle_core::{DType, Device, Result, Tensor, bail};
use candle_nn::VarBuilder;

/// Experts that run on the caller's ids and weights, so that any router fits.
///
/// [`SparseMoe::experts`](crate::SparseMoe::experts) lends those of a whole layer. Clones share the
/// weights.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use candle_fp8::{ActivationPolicy, Experts, Format, MlpWeights, ops};
/// use candle_nn::Activation;
///
/// let device = Device::Cpu;
/// let weight = |rows, cols| ops::quantize(&Tensor::randn(0f32, 0.1, (rows, cols), &device)?, Format::Nvfp4);
/// let expert = |_| Ok(MlpWeights::new(weight(64, 32)?, weight(64, 32)?, weight(32, 64)?));
/// let weights = (0..4).map(expert).collect::<candle_core::Result<Vec<_>>>()?;
/// let experts = Experts::new(&weights, Activation::Silu, ActivationPolicy::Auto, &device)?;
///
/// // A router of our own: a table gives each token id two experts, which count equally.
/// let table = Tensor::new(&[[0u32, 1], [2, 3], [1, 3]], &device)?;
/// let ids = table.index_select(&Tensor::new(&[2u32, 0], &device)?, 0)?;
/// let halves = Tensor::full(0.5f32, (2, 2), &device)?;
///
/// let x = Tensor::ones((2, 32), DType::F32, &device)?;
/// assert_eq!(experts.forward(&x, &ids, &halves)?.dims(), [2, 32]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Experts {
    packed: Packed,
    /// Projections into and out of the narrower space in which the experts work.
    latent: Option<[QuantLinear; 2]>,
    scales: Option<ExpertScales>,
    /// Each call sets its own `top_k`.
    dispatch: Dispatch,
    hidden_size: usize,
    width: usize,
    format: Option<Format>,
    device: Device,
}

#[derive(Clone, Debug)]
enum Packed {
    Grouped(ops::Mlp),
    Dense(DenseExperts),
}

/// How the experts of a layer are to run.
#[derive(Clone, Copy)]
pub(super) enum Mode {
    /// In grouped products, if they can share them.
    Sparse,
    /// Every expert on every token.
    Dense,
}

/// What packing needs besides the weights.
#[derive(Clone, Copy)]
pub(super) struct Settings<'a> {
    pub mode: Mode,
    pub activation: MlpActivation,
    pub policy: ActivationPolicy,
    pub device: &'a Device,
    /// For errors and warnings, and for the order of an offload's layers.
    pub name: &'a str,
    pub offload: Option<&'a Offload>,
}

impl Experts {
    /// Packs the experts for `device`. Expert `e` has the id `e`.
    pub fn new(
        experts: &[MlpWeights],
        activation: impl Into<MlpActivation>,
        policy: ActivationPolicy,
        device: &Device,
    ) -> Result<Self> {
        let activation = activation.into();
        let settings = Settings {
            mode: Mode::Sparse,
            activation,
            policy,
            device,
            name: "experts",
            offload: None,
        };
        Self::pack(&RoutedWeights::whole(experts), experts.len(), None, settings)
    }

    /// Loads this rank's routed experts of the MoE layer at `vb`, with their latent projections if
    /// `config` has any. The router and the shared experts are not read.
    pub fn load(config: &MoeConfig, quant: &QuantConfig, vb: VarBuilder) -> Result<Self> {
        let (weights, name) =
            (RoutedWeights::load(config, &config.reader(quant, &vb)?)?, &vb.prefix());
        let (activation, policy, offload) =
            (config.activation, quant.policy, quant.offload.as_ref());
        let settings =
            Settings { mode: Mode::Sparse, activation, policy, device: vb.device(), name, offload };
        let experts = Self::pack(&weights, config.experts, None, settings)?;
        Ok(experts.with_weight_on_input(config.routing.weight_on_input))
    }

    /// `total` counts the routed experts of all ranks. `shared` joins them if it can.
    pub(super) fn pack(
        weights: &RoutedWeights,
        total: usize,
        shared: Option<&MlpWeights>,
        settings: Settings,
    ) -> Result<Self> {
        let Settings { policy, device, name, .. } = settings;
        let RoutedWeights { experts, first, latent, scales } = weights;
        let named = |error| about(name, error);
        let (width, inner_size) = common_dims(experts).map_err(named)?;
        let shared = shared.filter(|_| latent.is_none());
        let (packed, shared) = Packed::new(experts, *first, shared, settings).map_err(named)?;
        let linear = |weight: &_| QuantLinear::new(Clone::clone(weight), None, policy, device);
        let latent = match latent {
            Some([down, up]) => Some([linear(down)?, linear(up)?]),
            None => None,
        };
        let (first, held) = (*first, experts.len());
        Ok(Self {
            packed,
            hidden_size: latent.as_ref().map_or(inner_size, |[down, _]| down.in_dim),
            latent,
            scales: scales.as_ref().map(|scales| ExpertScales::new(scales, device)).transpose()?,
            dispatch: Dispatch {
                top_k: 0,
                experts: total,
                first,
                held,
                shared,
                weight_on_input: false,
            },
            width,
            format: experts[0].up.values.format(),
            device: device.clone(),
        })
    }

    /// Makes a routing weight multiply its expert's input and not its output, as in Llama 4.
    pub fn with_weight_on_input(mut self, weight_on_input: bool) -> Self {
        self.dispatch.weight_on_input = weight_on_input;
        self
    }

    /// The weighted sum of each token's experts, in the shape and dtype of `x [.., hidden]`.
    ///
    /// `ids` is U32 `[.., top_k]`, and `weights` has the same shape. Their leading axes are those
    /// of `x`, unless one side has all tokens on one axis. An id that is out of range, or whose
    /// expert another rank holds, adds nothing, whatever its weight. One that a token names twice
    /// counts twice.
    pub fn forward(&self, x: &Tensor, ids: &Tensor, weights: &Tensor) -> Result<Tensor> {
        self.run(x, &Routes::given(x, ids, weights, &self.device)?, None, x.dtype())
    }

    /// The width of a token.
    pub fn hidden_size(&self) -> usize {
        self.hidden_size
    }

    /// The width of the first expert, or of this rank's share of it.
    pub fn expert_width(&self) -> usize {
        self.width
    }

    /// The ids of the experts that this rank holds.
    pub fn ids(&self) -> std::ops::Range<usize> {
        self.dispatch.first..self.dispatch.first + self.dispatch.held
    }

    /// The format of the first expert's up weight, or `None` if it is not quantized.
    pub fn format(&self) -> Option<Format> {
        self.format
    }

    /// Whether a token costs only its own experts. Otherwise every expert runs on every token.
    pub fn is_grouped(&self) -> bool {
        matches!(self.packed, Packed::Grouped(_))
    }

    /// Bytes that the weights take on the device, or in host memory if they are offloaded.
    pub fn weight_bytes(&self) -> usize {
        self.latent.iter().flatten().map(QuantLinear::weight_bytes).sum::<usize>()
            + self.packed.weight_bytes()
    }

    /// The bytes of the experts that a token does not go to, on average.
    pub(super) fn unused_bytes(&self, top_k: usize) -> usize {
        let Dispatch { experts, held, shared, .. } = self.dispatch;
        let routed = self.packed.weight_bytes() * held / (held + shared);
        routed - routed * top_k / experts
    }

    /// Whether the shared expert that `pack` got runs in the same products.
    pub(super) fn holds_shared_expert(&self) -> bool {
        self.dispatch.shared > 0
    }

    /// Whether [`Self::run`] takes a shared expert.
    pub(super) fn can_add_shared_expert(&self) -> bool {
        self.is_grouped() && self.latent.is_none()
    }

    pub(super) fn run(
        &self,
        x: &Tensor,
        routes: &Routes,
        shared: Option<SharedExpert>,
        dtype: DType,
    ) -> Result<Tensor> {
        let x = check::plain_input("x", x, self.hidden_size, &self.device)?;
        if x.elem_count() == 0 {
            return Tensor::zeros(x.dims(), dtype, &self.device);
        }
        let scaled = self.scales.as_ref().map(|scales| scales.apply(routes)).transpose()?;
        let routes = scaled.as_ref().unwrap_or(routes);
        let shared_parts = if shared.is_some() { self.dispatch.shared } else { 0 };
        let dispatch = Dispatch { top_k: routes.top_k(), shared: shared_parts, ..self.dispatch };
        let run = |x: &Tensor, dtype| match &self.packed {
            Packed::Grouped(mlp) => {
                mlp.forward_routed(x, routes, dispatch, shared.unwrap_or_default(), dtype)
            }
            Packed::Dense(experts) => experts.forward(x, routes, dispatch)?.to_dtype(dtype),
        };
        let Some([down, up]) = &self.latent else { return run(&x, dtype) };
        let inner = partial_sum_dtype(x.dtype());
        up.forward_as(&run(&down.forward_as(&x, inner)?, inner)?, dtype)
    }
}

impl Packed {
    /// Also gives the number of further experts that `shared` has become, which may be 0.
    fn new(
        experts: &[MlpWeights],
        first: usize,
        shared: Option<&MlpWeights>,
        Settings { mode, activation, policy, device, name, offload }: Settings,
    ) -> Result<(Self, usize)> {
        if let Mode::Sparse = mode {
            let group = |experts: &[MlpWeights], shared| {
                let offloading = offload.map(|offload| Offloading { offload, name, shared });
                pack::grouped(experts, activation, policy, device, offloading)
            };
            let parts = shared.map(|shared| pack::shared_parts(shared, &experts[0], policy));
            if let Some(parts) = parts.transpose()?.flatten()
                && let Ok(mlp) = group(&[experts, &parts].concat(), parts.len())?
            {
                return Ok((Self::Grouped(mlp), parts.len()));
            }
            match group(experts, 0)? {
                Ok(mlp) => return Ok((Self::Grouped(mlp), 0)),
                Err(reason) => {
                    tracing::warn!("{name} falls back to DenseMoe, which is slow: {reason}")
                }
            }
        }
        Ok((Self::Dense(DenseExperts::new(experts, first, activation, policy, device)?), 0))
    }

    fn weight_bytes(&self) -> usize {
        match self {
            Self::Grouped(mlp) => mlp.weight_bytes(),
            Self::Dense(experts) => experts.weight_bytes(),
        }
    }
}

/// The width of the first expert, and the hidden size of all.
fn common_dims(experts: &[MlpWeights]) -> Result<(usize, usize)> {
    check::expert_count("the layer", experts.len())?;
    let dims = |index: usize| {
        experts[index].checked_dims().map_err(|error| about(format_args!("expert {index}"), error))
    };
    let (width, hidden) = dims(0)?;
    for index in 1..experts.len() {
        let (_, found) = dims(index)?;
        if found != hidden {
            bail!(
                "expert {index} has a hidden size of {found}; expected {hidden}, as the first has"
            )
        }
    }
    Ok((width, hidden))
}
