//! The description of a dense MLP, and transformers' names of activations.

use super::Bias;
use crate::checkpoint::Fields;
use crate::format::limits::MAX_FEATURES;
use candle_core::{Result, bail};
use candle_nn::Activation;
use serde_json::Value;

/// An MLP, and the name of the MoE block that takes its place in the layers with experts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MlpConfig {
    pub name: &'static str,
    pub moe_name: &'static str,
    pub width: usize,
    pub activation: Activation,
    /// Otherwise it is `down(activation(up x))`.
    pub is_gated: bool,
    /// Of the MLP, and of shared experts.
    pub bias: Bias,
}

impl MlpConfig {
    /// A gated MLP of `intermediate_size` with `hidden_act` and no biases, named `mlp`.
    pub(crate) fn new(config: &Value) -> Result<Self> {
        Self::with_activation(config, "hidden_act")
    }

    /// [`Self::new`] where the activation is under `key`.
    pub(crate) fn with_activation(config: &Value, key: &str) -> Result<Self> {
        Ok(Self {
            name: "mlp",
            moe_name: "mlp",
            width: config.size("intermediate_size", MAX_FEATURES)?,
            activation: activation(config, key)?,
            is_gated: true,
            bias: Bias::Never,
        })
    }

    /// `mlp_bias` decides.
    pub(crate) fn with_mlp_bias(self, config: &Value) -> Result<Self> {
        Ok(Self { bias: Bias::by_key(config, "mlp_bias")?, ..self })
    }

    pub(crate) fn with_moe_name(self, moe_name: &'static str) -> Self {
        Self { moe_name, ..self }
    }
}

/// Reads transformers' names, which differ from candle's for some functions.
pub(crate) fn activation(config: &Value, key: &str) -> Result<Activation> {
    Ok(match config.required::<String>(key)?.as_str() {
        "silu" | "swish" => Activation::Silu,
        "gelu" | "gelu_python" => Activation::Gelu,
        "gelu_new" | "gelu_fast" | "gelu_accurate" | "gelu_pytorch_tanh" | "gelu_python_tanh" => {
            Activation::GeluPytorchTanh
        }
        "relu" => Activation::Relu,
        "relu2" => Activation::Relu2,
        "relu6" => Activation::Relu6,
        "leaky_relu" => Activation::LeakyRelu(0.01),
        "sigmoid" => Activation::Sigmoid,
        "hardswish" => Activation::HardSwish,
        "mish" => Activation::Mish,
        name => bail!(
            "`{key}` `{name}` is not supported; expected silu, gelu, gelu_pytorch_tanh, \
             relu, relu2, relu6, leaky_relu, sigmoid, hardswish or mish"
        ),
    })
}
