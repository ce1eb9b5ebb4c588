//! The weights of a decoder, how they load, and its forward pass.

use super::architecture::BranchConfig;
use super::branch::Branch;
use super::config::DecoderConfig;
use super::layer_inputs::LayerInputs;
use super::loader::Loader;
use super::mixer::{Mixer, Place, Ropes};
use super::prefixes::Prefixes;
use super::residual::{Residual, scaled};
use crate::ops::RmsNorm;
use crate::{Embedding, Model, QuantConfig, QuantLinear, State, Step, load_layers};
use candle_core::{DType, Device, Result, Tensor, bail};
use candle_nn::VarBuilder;

#[derive(Debug)]
pub(super) struct Transformer {
    pub config: DecoderConfig,
    embedding: Embedding,
    layer_inputs: Option<LayerInputs>,
    /// Of all layers, in order.
    branches: Vec<Branch>,
    norm: RmsNorm,
    head: QuantLinear,
    dtype: DType,
    pub device: Device,
}

impl Model for Transformer {
    fn states(&self) -> Vec<State> {
        let state = |layer: &[Branch]| layer.iter().find_map(|of| of.mixer.state(self.dtype));
        let layers = self.branches.chunk_by(|one, next| one.layer == next.layer);
        layers.map(|layer| state(layer).unwrap_or_else(State::none)).collect()
    }

    fn vocab_size(&self) -> usize {
        self.config.vocab_size
    }

    fn context(&self) -> usize {
        self.config.context
    }

    fn embed(&self, ids: &Tensor) -> Result<Tensor> {
        let factor = self.config.architecture.multipliers.embedding;
        let embeddings = scaled(ids.apply(&self.embedding)?, factor)?;
        match &self.layer_inputs {
            Some(inputs) => inputs.append(ids, embeddings),
            None => Ok(embeddings),
        }
    }

    fn forward(&self, step: &Step, embeddings: &Tensor) -> Result<Tensor> {
        let (sum, world) = (step.sum(), self.config.shard().world());
        if sum.is_none() && world > 1 {
            bail!("this decoder is one rank of {world}; use `step_with_sum`")
        }
        let total = |part: Tensor| sum.as_ref().map_or_else(|| Ok(part.clone()), |sum| sum(&part));
        let (embeddings, mut layer_inputs) = match &self.layer_inputs {
            Some(inputs) => inputs.split(embeddings).map(|(own, inputs)| (own, Some(inputs)))?,
            None => (embeddings.clone(), None),
        };
        let mut residual = Residual::new(embeddings, self.config.architecture.multipliers.residual);
        let last_to_mix = self.branches.iter().rposition(|branch| branch.mixer.mixes_tokens());
        for (index, branch) in self.branches.iter().enumerate() {
            let x = residual.read(branch.norm.as_ref())?;
            let place = Place {
                step,
                layer: branch.layer,
                residual: residual.sum(),
                layer_inputs: layer_inputs.as_ref(),
            };
            let output = branch.mixer.forward(&x, place, branch.post_norm.as_ref())?;
            residual.add(total(output)?, branch.scalar);
            if Some(index) == last_to_mix {
                // No later branch reads the other rows.
                residual.select(step)?;
                layer_inputs = layer_inputs.map(|inputs| step.select(&inputs)).transpose()?;
            }
        }
        residual.read(Some(&self.norm))
    }

    fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
        let architecture = &self.config.architecture;
        let (logits, factor) =
            (self.head.forward_as(hidden, DType::F32)?, architecture.multipliers.logits);
        match architecture.logit_cap {
            Some(cap) => (logits * (factor / cap))?.tanh()? * cap,
            None => scaled(logits, factor),
        }
    }
}

impl Transformer {
    pub fn load(
        config: &DecoderConfig,
        quant: &QuantConfig,
        vb: VarBuilder<'static>,
        layer_done: impl FnMut(),
    ) -> Result<Self> {
        let (dtype, device) = (vb.dtype(), vb.device().clone());
        if !matches!(dtype, DType::F32 | DType::F16 | DType::BF16) {
            bail!("the decoder's VarBuilder has dtype {dtype:?}; expected F32, F16 or BF16")
        }
        let (architecture, world) = (&config.architecture, config.shard().world());
        if world > 1 && !architecture.branches().all(BranchConfig::can_be_split) {
            let name = &config.model_type;
            bail!("model_type `{name}` cannot be sharded over {world} ranks; expected one rank")
        }
        let quant = &quant.strict();
        let prefixes = Prefixes::find(config, quant, &vb);
        // The head goes first: its staging copy is the largest, and nothing else is held yet.
        let head_quant = quant.clone().with_quantize_on_load(config.head_format());
        let (vocab_size, hidden_size) = (config.vocab_size, config.hidden_size);
        let head = QuantLinear::load(hidden_size, vocab_size, &head_quant, vb.pp(&prefixes.head))?;
        let embedding =
            Embedding::load(vocab_size, hidden_size, quant, vb.pp(&prefixes.embedding))?;
        let body = Loader { model: config, quant: quant.clone(), vb: vb.pp(prefixes.body) };
        let layer_inputs = architecture.layer_inputs.map(|sizes| LayerInputs::load(sizes, &body));
        let (layer_inputs, norm) =
            (layer_inputs.transpose()?, body.norm(architecture.final_norm_name)?);
        prefixes.audit(config, quant, &vb)?;
        let ropes = Ropes::default();
        let load_layer = |layer| Branch::load_layer(layer, &ropes, &body);
        let layers = load_layers(config.layers, &device, load_layer, layer_done)?;
        let (config, branches) = (config.clone(), layers.into_iter().flatten().collect());
        Ok(Self { config, embedding, layer_inputs, branches, norm, head, dtype, device })
    }

    pub fn weight_bytes(&self) -> usize {
        let table = self.layer_inputs.as_ref().map_or(0, |inputs| inputs.table.weight_bytes());
        self.embedding.weight_bytes() + table + self.bytes_with(Mixer::weight_bytes)
    }

    pub fn weight_bytes_per_token(&self) -> usize {
        self.bytes_with(Mixer::weight_bytes_per_token)
    }

    /// Of one state in every recurrent layer.
    pub fn recurrent_bytes(&self) -> usize {
        self.branches.iter().map(|branch| branch.mixer.recurrent_bytes()).sum()
    }

    fn bytes_with(&self, of_mixer: impl Fn(&Mixer) -> usize) -> usize {
        self.branches.iter().map(|branch| of_mixer(&branch.mixer)).sum::<usize>()
            + self.layer_inputs.as_ref().map_or(0, |inputs| inputs.projection.weight_bytes())
            + self.head.weight_bytes()
    }
}
