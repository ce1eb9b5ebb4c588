//! The branches of a layer: each is a norm, a mixer, and perhaps a second norm.

use super::architecture::{BranchConfig, MixerConfig, PostNorm};
use super::loader::Loader;
use super::mixer::{Mixer, Ropes};
use crate::ops::RmsNorm;
use candle_core::{Result, bail};

#[derive(Debug)]
pub(super) struct Branch {
    pub layer: usize,
    pub norm: Option<RmsNorm>,
    pub mixer: Mixer,
    /// Its weights include `scalar`.
    pub post_norm: Option<RmsNorm>,
    /// Multiplies the residual stream, once the branch is added to it.
    pub scalar: Option<f64>,
}

impl Branch {
    /// The branches of a layer, which must use all of its tensors.
    pub fn load_layer(layer: usize, ropes: &Ropes, body: &Loader) -> Result<Vec<Self>> {
        let at = Loader { quant: body.quant.strict(), ..body.at("layers").at(layer) };
        let configs = &at.model.architecture.layers[layer];
        let load = |config| Self::load(config, layer, ropes, &at);
        let branches = configs.iter().map(load).collect::<Result<_>>()?;
        let spare: Vec<String> =
            configs.iter().flat_map(|config| spare_modules(config, &at)).collect();
        let is_spare = |name: &String| spare.iter().any(|module| name.starts_with(module));
        if let Some(name) = at.quant.unread(&at.vb).iter().find(|name| !is_spare(name)) {
            bail!(
                "{name}: the tensor is stored, but its layer has no use for it; expected a config \
                 that describes all of the layer"
            )
        }
        Ok(branches)
    }

    fn load(config: &BranchConfig, layer: usize, ropes: &Ropes, at: &Loader) -> Result<Self> {
        let norm = config.norm.map(|name| at.norm(name)).transpose()?;
        let mixer = Mixer::load(&config.mixer, layer, ropes, at)?;
        let Some(PostNorm { name, scalar }) = config.post_norm else {
            return Ok(Self { layer, norm, mixer, post_norm: None, scalar: None });
        };
        let read = |name| at.tensor(name, 1)?.get(0)?.to_scalar::<f32>().map(f64::from);
        let (scalar, model) = (scalar.map(read).transpose()?, at.model);
        let post_norm =
            at.norm_with(model.architecture.norm, name, model.hidden_size, scalar.unwrap_or(1.))?;
        Ok(Self { layer, norm, mixer, post_norm: Some(post_norm), scalar })
    }
}

/// Published checkpoints keep these in a layer that reads another's keys and values.
fn spare_modules(config: &BranchConfig, at: &Loader) -> Vec<String> {
    match &config.mixer {
        MixerConfig::Attention(attention) if attention.shared_layer().is_some() => {
            let prefix = at.vb.pp(attention.name).prefix();
            ["k_proj", "v_proj", "k_norm", "v_norm"].map(|name| format!("{prefix}.{name}.")).into()
        }
        _ => Vec::new(),
    }
}
