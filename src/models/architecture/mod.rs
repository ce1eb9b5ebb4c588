//! A plain description of a decoder's layers. Each family fills it in, and the decoder follows it.

mod attention;
mod bias;
mod rope;

pub(super) use attention::{AttentionConfig, GroupedSizes, Kind, LatentSizes, QkNorm};
pub(super) use bias::Bias;
pub(super) use rope::Rope;

use crate::checkpoint::Fields;
use crate::format::limits::MAX_FEATURES;
use candle_core::{Result, bail};
use candle_nn::Activation;
use serde_json::Value;

const MAX_LAYERS: usize = 4096;

/// A layer is an RMS norm and attention, then an RMS norm and an MLP or a MoE block.
#[derive(Clone, Debug)]
pub(super) struct Architecture {
    pub attention: AttentionConfig,
    /// Of the layers that have no experts.
    pub mlp_width: usize,
    pub mlp_activation: Activation,
    /// Of those MLPs, and of shared experts.
    pub mlp_bias: Bias,
    /// The name of the MoE block in a layer.
    pub moe_name: &'static str,
    pub multipliers: Multipliers,
}

/// Scalars on the embeddings, on what each half of a layer adds to the residual, and on the logits.
#[derive(Clone, Copy, Debug)]
pub(super) struct Multipliers {
    pub embedding: f64,
    pub residual: f64,
    pub logits: f64,
}

impl Architecture {
    /// MLPs of `intermediate_size` without biases, MoE blocks named `mlp`, and no multipliers.
    pub(super) fn new(config: &Value, attention: AttentionConfig) -> Result<Self> {
        Ok(Self {
            attention,
            mlp_width: config.size("intermediate_size", MAX_FEATURES)?,
            mlp_activation: activation(config, "hidden_act")?,
            mlp_bias: Bias::Never,
            moe_name: "mlp",
            multipliers: Multipliers { embedding: 1., residual: 1., logits: 1. },
        })
    }
}

pub(super) fn hidden_size(config: &Value) -> Result<usize> {
    config.size("hidden_size", MAX_FEATURES)
}

pub(super) fn layer_count(config: &Value) -> Result<usize> {
    config.size("num_hidden_layers", MAX_LAYERS)
}

/// Reads transformers' names, which differ from candle's for some functions.
pub(super) fn activation(config: &Value, key: &str) -> Result<Activation> {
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
