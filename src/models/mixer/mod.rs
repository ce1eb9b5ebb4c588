//! What a branch of a layer computes.

mod attention;
mod beside;
mod delta_net;
mod feed_forward;
mod layer_input;
mod mamba2;

pub(super) use attention::Ropes;

use super::architecture::MixerConfig;
use super::loader::Loader;
use crate::ops::{RmsNorm, Scan};
use crate::{State, Step};
use attention::Attention;
use beside::MlpBesideExperts;
use candle_core::{DType, Result, Tensor};
use delta_net::DeltaNet;
use feed_forward::FeedForward;
use layer_input::LayerInput;
use mamba2::Mamba2;

#[derive(Debug)]
pub(super) enum Mixer {
    Attention(Box<Attention>),
    DeltaNet(Box<DeltaNet>),
    Mamba2(Box<Mamba2>),
    FeedForward(FeedForward),
    MlpBesideExperts(Box<MlpBesideExperts>),
    LayerInput(Box<LayerInput>),
}

/// What a mixer may read besides its input.
#[derive(Clone, Copy)]
pub(super) struct Place<'a> {
    pub step: &'a Step<'a>,
    pub layer: usize,
    /// The residual stream, before the branch's norm.
    pub residual: &'a Tensor,
    /// The tokens' embeddings for all layers, side by side.
    pub layer_inputs: Option<&'a Tensor>,
}

impl Mixer {
    /// `at` is the layer.
    pub fn load(config: &MixerConfig, layer: usize, ropes: &Ropes, at: &Loader) -> Result<Self> {
        let moe = at.model.moe[layer].as_ref();
        Ok(match *config {
            MixerConfig::Attention(ref config) => {
                Self::Attention(Attention::load(config, ropes, at)?.into())
            }
            MixerConfig::DeltaNet(config) => Self::DeltaNet(DeltaNet::load(config, at)?.into()),
            MixerConfig::Mamba2(config) => Self::Mamba2(Mamba2::load(config, at)?.into()),
            MixerConfig::FeedForward(mlp) => Self::FeedForward(FeedForward::load(mlp, moe, at)?),
            MixerConfig::MlpBesideExperts(mlp) => match moe {
                Some(moe) => Self::MlpBesideExperts(MlpBesideExperts::load(mlp, moe, at)?.into()),
                None => Self::FeedForward(FeedForward::load(mlp, None, at)?),
            },
            MixerConfig::LayerInput(width, activation) => {
                Self::LayerInput(LayerInput::load(width, activation, at)?.into())
            }
        })
    }

    /// The output, under `post_norm`, is this rank's part of a sum.
    pub fn forward(&self, x: &Tensor, place: Place, post_norm: Option<&RmsNorm>) -> Result<Tensor> {
        let Place { step, layer, .. } = place;
        let output = match self {
            Self::Attention(attention) => attention.forward(x, step, layer),
            Self::DeltaNet(delta_net) => delta_net.forward(x, step.recurrent(layer)?),
            Self::Mamba2(mamba) => mamba.forward(x, step.recurrent(layer)?),
            Self::FeedForward(feed_forward) => x.apply(feed_forward),
            Self::MlpBesideExperts(both) => return both.forward(x, place.residual, post_norm),
            Self::LayerInput(input) => input.forward(x, place),
        };
        output?.apply(&post_norm)
    }

    /// Whether a token's output depends on other tokens.
    pub fn mixes_tokens(&self) -> bool {
        matches!(self, Self::Attention(_)) || self.scan().is_some()
    }

    pub fn state(&self, dtype: DType) -> Option<State> {
        match self {
            Self::Attention(attention) => attention.state(dtype),
            _ => self.scan().map(|scan| State::recurrent(scan.state())),
        }
    }

    /// Of one recurrent state.
    pub fn recurrent_bytes(&self) -> usize {
        let tensors = self.scan().into_iter().flat_map(Scan::state);
        tensors.map(|(shape, dtype)| shape.elem_count() * dtype.size_in_bytes()).sum()
    }

    fn scan(&self) -> Option<&Scan> {
        match self {
            Self::DeltaNet(delta_net) => Some(&delta_net.scan),
            Self::Mamba2(mamba) => Some(&mamba.scan),
            _ => None,
        }
    }

    pub fn weight_bytes(&self) -> usize {
        match self {
            Self::Attention(attention) => attention.weight_bytes(),
            Self::DeltaNet(delta_net) => delta_net.weight_bytes(),
            Self::Mamba2(mamba) => mamba.weight_bytes(),
            Self::FeedForward(feed_forward) => feed_forward.weight_bytes(),
            Self::MlpBesideExperts(both) => both.mlp.weight_bytes() + both.moe.weight_bytes(),
            Self::LayerInput(input) => input.weight_bytes(),
        }
    }

    pub fn weight_bytes_per_token(&self) -> usize {
        match self {
            Self::Attention(attention) => attention.weight_bytes_per_token(),
            Self::FeedForward(FeedForward::Sparse(moe)) => moe.weight_bytes_per_token(),
            Self::MlpBesideExperts(both) => {
                both.mlp.weight_bytes() + both.moe.weight_bytes_per_token()
            }
            _ => self.weight_bytes(),
        }
    }
}
