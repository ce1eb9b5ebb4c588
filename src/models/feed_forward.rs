//! The second half of a layer: a gated MLP or a mixture of experts.

use super::bias::Bias;
use super::config::DecoderConfig;
use super::family::Family;
use super::keys::Keys;
use crate::checkpoint::{QuantConfig, Reader};
use crate::format::limits::{MAX_EXPERTS, MAX_FEATURES, MAX_TOP_K};
use crate::format::{Routing, Scoring};
use crate::nn::{GatedMlp, MoeConfig, SparseMoe};
use candle_core::{Module, Result, Tensor, bail};
use candle_nn::{Activation, VarBuilder};

#[derive(Clone, Debug)]
pub(super) struct FeedForwardConfig {
    activation: Activation,
    dense_width: usize,
    /// Of dense MLPs and shared experts.
    bias: Bias,
    /// For each layer, its experts if it has any.
    moe: Vec<Option<MoeConfig>>,
    moe_name: &'static str,
}

impl FeedForwardConfig {
    pub(super) fn new(family: Family, keys: &Keys, hidden: usize, layers: usize) -> Result<Self> {
        let activation = activation(&keys.required::<String>("hidden_act")?)?;
        let dense_width = keys.size("intermediate_size", MAX_FEATURES)?;
        let sparse = sparse_layers(family, keys, layers)?;
        let moe = sparse.contains(&true).then(|| moe_config(family, keys, hidden)).transpose()?;
        let moe = moe.map(|moe| moe.with_activation(activation));
        let moe = sparse.into_iter().map(|sparse| moe.clone().filter(|_| sparse)).collect();
        let is_block = matches!(family, Family::Mixtral | Family::GraniteMoe);
        let moe_name = if is_block { "block_sparse_moe" } else { "mlp" };
        let bias = match family {
            Family::Llama | Family::DeepseekV2 => Bias::by_key(keys, "mlp_bias")?,
            _ => Bias::Never,
        };
        Ok(Self { activation, dense_width, bias, moe, moe_name })
    }
}

/// transformers' names, which differ from candle's for some functions.
fn activation(name: &str) -> Result<Activation> {
    Ok(match name {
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
        _ => bail!(
            "`hidden_act` `{name}` is not supported; expected silu, gelu, gelu_pytorch_tanh, \
             relu, relu2, relu6, leaky_relu, sigmoid, hardswish or mish"
        ),
    })
}

fn sparse_layers(family: Family, keys: &Keys, layers: usize) -> Result<Vec<bool>> {
    Ok(match family {
        Family::Llama | Family::Qwen3 => vec![false; layers],
        Family::Mixtral | Family::GraniteMoe => vec![true; layers],
        Family::DeepseekV2 | Family::DeepseekV3 => {
            let first = keys.optional("first_k_dense_replace")?.unwrap_or(0);
            (0..layers).map(|layer| layer >= first).collect()
        }
        Family::Qwen3Moe => {
            let has_experts = keys.required::<usize>(family.experts_key(keys))? > 0;
            let step = keys.size("decoder_sparse_step", usize::MAX)?;
            let dense: Vec<usize> = keys.optional("mlp_only_layers")?.unwrap_or_default();
            let is_sparse =
                |layer: usize| (layer + 1).is_multiple_of(step) && !dense.contains(&layer);
            (0..layers).map(|layer| has_experts && is_sparse(layer)).collect()
        }
    })
}

fn moe_config(family: Family, keys: &Keys, hidden: usize) -> Result<MoeConfig> {
    let experts = keys.size(family.experts_key(keys), MAX_EXPERTS)?;
    let routing = routing(family, keys, experts)?;
    routing.validate(experts)?;
    let width = match family {
        Family::Mixtral | Family::GraniteMoe => keys.size("intermediate_size", MAX_FEATURES)?,
        _ => keys.size("moe_intermediate_size", MAX_FEATURES)?,
    };
    let shared = match keys.optional("n_shared_experts")? {
        Some(1usize..) if family.is_deepseek() => {
            keys.size("n_shared_experts", MAX_FEATURES / width)?
        }
        _ => 0,
    };
    Ok(MoeConfig::new(hidden, width, experts, routing)
        .with_shared_width(shared * width)
        .with_correction_bias(family == Family::DeepseekV3))
}

fn routing(family: Family, keys: &Keys, experts: usize) -> Result<Routing> {
    let top_k = Routing::top_k(keys.size("num_experts_per_tok", experts.min(MAX_TOP_K))?);
    match family {
        Family::DeepseekV2 | Family::DeepseekV3 => deepseek_routing(family, keys, top_k),
        Family::Qwen3Moe => Ok(top_k.with_renormalize(keys.flag("norm_topk_prob")?)),
        // Granite's softmax over the chosen logits is the same thing.
        _ => Ok(top_k.with_renormalize(true)),
    }
}

fn deepseek_routing(family: Family, keys: &Keys, top_k: Routing) -> Result<Routing> {
    let is_v3 = family == Family::DeepseekV3;
    let scoring = if is_v3 { "sigmoid" } else { "softmax" };
    if let Some(other) = keys.optional::<String>("scoring_func")?.filter(|name| name != scoring) {
        bail!("config key `scoring_func` is `{other}`; expected `{scoring}` for this model type")
    }
    let routing = top_k.with_scaling_factor(keys.positive("routed_scaling_factor")? as f32);
    let grouped = || -> Result<Routing> {
        let groups = keys.size("n_group", MAX_EXPERTS)?;
        Ok(routing.with_groups(groups, keys.size("topk_group", groups)?))
    };
    let renormalize = keys.flag("norm_topk_prob")?;
    if is_v3 {
        return Ok(grouped()?.with_scoring(Scoring::Sigmoid).with_renormalize(renormalize));
    }
    if renormalize {
        tracing::warn!("deepseek_v2 ignores `norm_topk_prob`, as it does in transformers");
    }
    match keys.required::<String>("topk_method")?.as_str() {
        "greedy" => Ok(routing),
        "group_limited_greedy" => grouped(),
        other => bail!("`topk_method` is `{other}`; expected greedy or group_limited_greedy"),
    }
}

/// The output is this rank's part of a sum.
#[derive(Clone, Debug)]
pub(super) enum FeedForward {
    Dense(Box<GatedMlp>),
    Sparse(Box<SparseMoe>),
}

impl FeedForward {
    /// `vb` is at the layer.
    pub(super) fn load(
        model: &DecoderConfig,
        layer: usize,
        quant: &QuantConfig,
        vb: &VarBuilder,
    ) -> Result<Self> {
        let FeedForwardConfig { activation, dense_width, bias, ref moe, moe_name } =
            model.feed_forward;
        let reader = Reader::new(quant, vb);
        for mlp in ["mlp.", "mlp.shared_experts."] {
            if reader.has_layer(&reader.path(&format!("{mlp}down_proj"))) {
                let check = |name| bias.check(&vb.pp(format!("{mlp}{name}")));
                ["gate_proj", "up_proj", "down_proj"].into_iter().try_for_each(check)?;
            }
        }
        let Some(moe) = &moe[layer] else {
            let (hidden, shard, vb) = (model.hidden_size, model.shard(), vb.pp("mlp"));
            let mlp = GatedMlp::load_shard(hidden, dense_width, activation, shard, quant, vb)?;
            return Ok(Self::Dense(mlp.into()));
        };
        // transformers 5 can save Mixtral under the names that it uses in memory.
        let name = if vb.contains_tensor("mlp.gate.weight") { "mlp" } else { moe_name };
        let moe = SparseMoe::load(&moe.clone().with_split(model.split), quant, vb.pp(name))?;
        Ok(Self::Sparse(moe.into()))
    }

    pub(super) fn weight_bytes_per_token(&self) -> usize {
        match self {
            Self::Dense(mlp) => mlp.weight_bytes(),
            Self::Sparse(moe) => moe.weight_bytes_per_token(),
        }
    }

    pub(super) fn weight_bytes(&self) -> usize {
        match self {
            Self::Dense(mlp) => mlp.weight_bytes(),
            Self::Sparse(moe) => moe.weight_bytes(),
        }
    }
}

impl Module for FeedForward {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match self {
            Self::Dense(mlp) => mlp.forward(x),
            Self::Sparse(moe) => moe.forward(x),
        }
    }
}
