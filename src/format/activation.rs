//! What happens between an MLP's two products. `cuda/common/activation.cuh` is this file's twin.

use candle_core::{Result, bail};
use candle_nn::Activation;

/// The activation of an MLP or an expert: `function(gate) * up`, or `function(up)` without a gate.
///
/// Layers take `impl Into<MlpActivation>`, so a plain [`Activation`] will do.
///
/// ```
/// use candle_fp8::MlpActivation;
/// use candle_nn::Activation;
///
/// let deepseek_v4 = MlpActivation::new(Activation::Silu).with_limit(10.);
/// let gpt_oss = MlpActivation::new(Activation::Silu).with_limit(7.).with_alpha(1.702).with_up_offset(1.);
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct MlpActivation {
    /// Any of candle's activations that works element by element.
    pub function: Activation,
    /// Makes SiLU `x * sigmoid(alpha * x)`. With another function it must be 1.
    pub alpha: f32,
    /// Before the function, gate is capped at this and up is clamped to `-limit..=limit`.
    pub limit: f32,
    /// Added to up after the clamp.
    pub up_offset: f32,
}

impl MlpActivation {
    /// `function` as it is: an alpha of 1, an infinite limit and no offset.
    pub const fn new(function: Activation) -> Self {
        Self { function, alpha: 1., limit: f32::INFINITY, up_offset: 0. }
    }

    /// Sets [`Self::alpha`] (`swiglu_alpha`).
    pub const fn with_alpha(self, alpha: f32) -> Self {
        Self { alpha, ..self }
    }

    /// Sets [`Self::limit`] (`swiglu_limit`).
    pub const fn with_limit(self, limit: f32) -> Self {
        Self { limit, ..self }
    }

    /// Sets [`Self::up_offset`].
    pub const fn with_up_offset(self, up_offset: f32) -> Self {
        Self { up_offset, ..self }
    }
}

impl From<Activation> for MlpActivation {
    fn from(function: Activation) -> Self {
        Self::new(function)
    }
}

/// A checked [`MlpActivation`], as the backends take it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct FusedActivation {
    pub function: Function,
    /// Whether the first product gives a gate beside each up value.
    pub gated: bool,
    pub limit: f32,
    pub up_offset: f32,
}

impl FusedActivation {
    pub(crate) const SWIGLU: Self =
        Self { function: Function::Swish(1.), gated: true, limit: f32::INFINITY, up_offset: 0. };

    pub(crate) fn new(activation: MlpActivation, gated: bool) -> Result<Self> {
        let MlpActivation { function, alpha, limit, up_offset } = activation;
        if !(limit > 0. && alpha.is_finite() && up_offset.is_finite()) {
            bail!("got {activation:?}; expected a positive limit, and a finite alpha and offset")
        }
        let fused = Self { function: Function::new(function, alpha)?, gated, limit, up_offset };
        if fused.clamps_or_offsets() && !gated {
            bail!("got {activation:?} for an MLP without a gate; expected no limit and no offset")
        }
        Ok(fused)
    }

    /// Outputs of the first product for each input of the second.
    pub(crate) fn inputs(&self) -> usize {
        1 + usize::from(self.gated)
    }

    pub(crate) fn clamps_or_offsets(&self) -> bool {
        self.limit < f32::INFINITY || self.up_offset != 0.
    }

    /// A gate and an up value as the function and the multiplication get them. NaN stays NaN.
    #[inline(always)]
    pub(crate) fn clamp_and_offset(&self, gate: f32, up: f32) -> (f32, f32) {
        let cap = |x: f32| if x > self.limit { self.limit } else { x };
        (cap(gate), self.up_offset - cap(-cap(up)))
    }
}

/// candle's element-wise activations, with one name for each function.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Function {
    /// `x * sigmoid(alpha * x)`
    Swish(f32),
    GeluErf,
    GeluTanh,
    Relu,
    Relu2,
    Relu6,
    Sigmoid,
    HardSigmoid,
    HardSwish,
    Mish,
    Elu(f32),
    LeakyRelu(f32),
}

impl Function {
    fn new(activation: Activation, alpha: f32) -> Result<Self> {
        Ok(match activation {
            Activation::Silu | Activation::Swish => Self::Swish(alpha),
            _ if alpha != 1. => {
                bail!("{activation:?} got an alpha of {alpha}; only `Silu` takes one")
            }
            Activation::Gelu => Self::GeluErf,
            Activation::NewGelu | Activation::GeluPytorchTanh => Self::GeluTanh,
            Activation::Relu => Self::Relu,
            Activation::Relu2 => Self::Relu2,
            Activation::Relu6 => Self::Relu6,
            Activation::Sigmoid => Self::Sigmoid,
            Activation::HardSigmoid => Self::HardSigmoid,
            Activation::HardSwish => Self::HardSwish,
            Activation::Mish => Self::Mish,
            Activation::Elu(alpha) => Self::Elu(alpha as f32),
            Activation::LeakyRelu(slope) => Self::LeakyRelu(slope as f32),
            Activation::Swiglu => {
                bail!("experts already multiply gate by up; expected `Silu` in place of `Swiglu`")
            }
        })
    }

    /// NaN stays NaN.
    #[inline(always)]
    pub(crate) fn apply(self, x: f32) -> f32 {
        use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};
        let sigmoid = |x: f32| 1. / (1. + (-x).exp());
        let hard_sigmoid = |x: f32| ((x + 3.) / 6.).clamp(0., 1.);
        let relu = |x: f32| x.clamp(0., f32::INFINITY);
        match self {
            Self::Swish(alpha) => x * sigmoid(alpha * x),
            Self::GeluErf => 0.5 * x * (1. + libm::erff(x * FRAC_1_SQRT_2)),
            Self::GeluTanh => {
                x * sigmoid(2. * FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * x * (1. + 0.044715 * x * x))
            }
            Self::Relu => relu(x),
            Self::Relu2 => relu(x) * relu(x),
            Self::Relu6 => x.clamp(0., 6.),
            Self::Sigmoid => sigmoid(x),
            Self::HardSigmoid => hard_sigmoid(x),
            Self::HardSwish => x * hard_sigmoid(x),
            Self::Mish => x * x.exp().ln_1p().tanh(),
            Self::Elu(alpha) if x < 0. => alpha * x.exp_m1(),
            Self::LeakyRelu(slope) if x < 0. => slope * x,
            Self::Elu(_) | Self::LeakyRelu(_) => x,
        }
    }
}
