//! The activation of an expert, `gate(g) * up`. `cuda/gate.cuh` is this file's twin.

use candle_core::{Result, bail};
use candle_nn::Activation;

/// candle's element-wise activations, with one name for each function.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Gate {
    Silu,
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

impl Gate {
    pub(crate) fn new(activation: Activation) -> Result<Self> {
        Ok(match activation {
            Activation::Silu | Activation::Swish => Self::Silu,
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
            Self::Silu => x * sigmoid(x),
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
