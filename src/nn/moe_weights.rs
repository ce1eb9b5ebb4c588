//! Reads all that a rank holds of a MoE layer.

use super::{MoeConfig, MoeSplit, Router, expert_scales};
use crate::checkpoint::{Loaded, MlpLayout, QuantConfig, Reader, StoredLayer, WeightShape};
use crate::error::about;
use crate::shard::Shard;
use crate::weight::{MlpWeights, Weight};
use candle_core::{Result, Tensor, bail};
use candle_nn::VarBuilder;

const SHARED_EXPERTS: &str = "shared_experts";

/// A MoE layer as its checkpoint has it. Only the router is packed for a device yet.
pub(super) struct MoeWeights {
    pub router: Router,
    pub routed: RoutedWeights,
    pub shared: Option<MlpWeights>,
    /// `[1, hidden]`. The sigmoid of its output multiplies the shared expert's.
    pub shared_gate: Option<Weight>,
}

/// A rank's routed experts.
pub(super) struct RoutedWeights {
    pub experts: Vec<MlpWeights>,
    /// The router's index of the first of `experts`.
    pub first: usize,
    /// `[latent, hidden]` before the experts, and `[hidden, latent]` after them.
    pub latent: Option<[Weight; 2]>,
    /// F32, for the output of each of all ranks' experts, unless their weights have taken it in.
    pub scales: Option<Tensor>,
}

impl MoeWeights {
    pub(super) fn load(config: &MoeConfig, quant: &QuantConfig, vb: &VarBuilder) -> Result<Self> {
        let reader = config.reader(quant, vb)?;
        let router = Router::load(config, &reader.quant, vb.clone())?;
        let shared = read_shared(config, &reader)?;
        // Like the router, this gate is neither quantized on load nor rounded to the model's dtype.
        let read_gate = |name: &String| {
            read_linear(&reader.exact(), name, (1, config.hidden_size), config.biases.router)
        };
        let shared_gate = config.shared_gate_name.as_ref().map(read_gate).transpose()?;
        let routed = RoutedWeights::load(config, &reader)?;
        config.audit(&reader, Loaded::Block)?;
        Ok(Self { router, routed, shared_gate: shared_gate.filter(|_| shared.is_some()), shared })
    }
}

impl RoutedWeights {
    pub(super) fn load(config: &MoeConfig, reader: &Reader) -> Result<Self> {
        let (mut experts, first) = read_experts(config, reader)?;
        let scales = expert_scales::read(config, reader, (&mut experts, first))?;
        let Some((size, [before, after])) = &config.latent else {
            return Ok(Self { experts, first, latent: None, scales });
        };
        let (hidden, has_bias) = (config.hidden_size, config.biases.shared);
        let reader = &reader.taking_adapters();
        let before = read_linear(reader, before, (*size, hidden), has_bias)?;
        let mut after = read_linear(reader, after, (hidden, *size), has_bias)?;
        // Every rank projects its own partial sum, and the total must hold the bias once.
        let shard = config.split.shard();
        after.bias = after.bias.filter(|_| shard.rank() == 0);
        Ok(Self { experts, first, latent: Some([before, after]), scales })
    }

    /// All experts of a layer.
    pub(super) fn whole(experts: &[MlpWeights]) -> Self {
        Self { experts: experts.to_vec(), first: 0, latent: None, scales: None }
    }
}

/// This rank's routed experts, and the index of the first.
pub(super) fn read_experts(
    config: &MoeConfig,
    reader: &Reader<'_>,
) -> Result<(Vec<MlpWeights>, usize)> {
    let (of_experts, of_width) = match config.split {
        MoeSplit::Width(shard) => (Shard::WHOLE, shard),
        MoeSplit::Experts(shard) => (shard, Shard::WHOLE),
    };
    let held = of_experts
        .balanced_part(config.experts, 1, "experts")
        .map_err(|error| about(reader.path(""), error))?;
    let layout = MlpLayout {
        width: config.expert_width,
        hidden: config.latent.as_ref().map_or(config.hidden_size, |(size, _)| *size),
        is_gated: config.is_gated,
        is_interleaved: config.is_interleaved,
        has_bias: config.biases.experts,
    };
    let names = config.expert_names.as_ref();
    let experts = reader.read_experts(names, (held.clone(), config.experts), layout, of_width)?;
    config.audit(reader, Loaded::Experts)?;
    Ok((experts, held.start))
}

/// This rank's share of the shared experts.
fn read_shared(config: &MoeConfig, reader: &Reader<'_>) -> Result<Option<MlpWeights>> {
    let name = config
        .stored_name(config.shared_name.as_deref(), &[SHARED_EXPERTS], |name| reader.has_mlp(name));
    if config.shared_width == 0 {
        if reader.has_mlp(name) {
            bail!(
                "{}: shared experts are stored; expected their width in the config",
                reader.path(name)
            )
        }
        return Ok(None);
    }
    let shard = match config.split {
        // Experts can be dealt to any number of ranks, and the shared ones must not prevent that.
        // So unless they divide into blocks of every format, the first rank takes them whole.
        MoeSplit::Experts(shard)
            if shard.equal_part(config.shared_width, 32, "columns").is_err() =>
        {
            if shard.rank() > 0 {
                reader.leave_to_other_ranks(&reader.path(name));
                return Ok(None);
            }
            Shard::WHOLE
        }
        MoeSplit::Experts(shard) | MoeSplit::Width(shard) => shard,
    };
    let layout = MlpLayout {
        is_gated: config.is_gated,
        has_bias: config.biases.shared,
        ..MlpLayout::gated(config.shared_width, config.hidden_size)
    };
    reader.read_mlp(name, layout, shard).map(Some)
}

fn read_linear(
    reader: &Reader<'_>,
    name: &str,
    (rows, cols): (usize, usize),
    has_bias: Option<bool>,
) -> Result<Weight> {
    let layer = StoredLayer::open(reader, &reader.path(name), WeightShape::matrix(rows, cols))?;
    layer.require_bias(has_bias)?;
    layer.read_whole()
}
