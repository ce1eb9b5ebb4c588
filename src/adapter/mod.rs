//! LoRA adapters in no dialect, and how they reach the layers that are loaded.
//!
//! A loaded weight has a `Target`, which says what part of which stored layer it is. A layer turns
//! its weights' targets into a `Slot`, and `Adapters` fills the slots of one model.

mod names;
mod set;
mod slot;

pub use set::Adapters;
pub(crate) use slot::{Slot, Target};

use candle_core::{DType, Result, Tensor, bail};
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

/// Factors by the name of their layer.
pub(crate) type ByLayer = BTreeMap<String, Factors>;

/// What an adapter adds to one weight: `scale * up * down`.
#[derive(Clone, Debug)]
pub(crate) struct Factors {
    /// For errors: the name of `down` in its file.
    pub name: String,
    /// `[rank, inputs]`, on the CPU and in its stored dtype.
    pub down: Tensor,
    /// `[outputs, rank]`, likewise.
    pub up: Tensor,
    pub scale: f64,
}

impl Factors {
    fn require_fit(&self, layer: &str, dims: &[usize]) -> Result<()> {
        let own = [self.up.dim(0)?, self.down.dim(1)?];
        if dims != own {
            bail!("{}: the adapter is for a weight {own:?}; expected {layer}'s {dims:?}", self.name)
        }
        Ok(())
    }

    /// The F32 `weight` of `layer` with these added, on the CPU.
    pub(crate) fn merge(&self, layer: &str, weight: &Tensor) -> Result<Tensor> {
        self.require_fit(layer, weight.dims())?;
        let up = (self.up.to_dtype(DType::F32)? * self.scale)?;
        weight + up.matmul(&self.down.to_dtype(DType::F32)?)?
    }
}

/// A LoRA adapter on the host, for [`Adapters::add`]. Clones share its tensors.
#[derive(Clone)]
pub struct Adapter {
    pub(crate) layers: Arc<ByLayer>,
}

impl Adapter {
    /// The part for the layers whose names begin with `prefix`, without that prefix.
    ///
    /// It is for a file that adapts several models, such as `lora_unet_` and `lora_te1_`, or
    /// `transformer.` and `text_encoder.`.
    pub fn under(&self, prefix: &str) -> Result<Self> {
        let stripped = |(name, factors): (&String, &Factors)| {
            Some((name.strip_prefix(prefix)?.to_owned(), factors.clone()))
        };
        let layers: ByLayer = self.layers.iter().filter_map(stripped).collect();
        if layers.is_empty() {
            let example = self.layers().next().unwrap_or_default();
            bail!(
                "the adapter has no layer under `{prefix}`; expected the start of one like {example}"
            )
        }
        Ok(Self { layers: layers.into() })
    }

    /// The names of the layers that it adapts, as its file spells them.
    pub fn layers(&self) -> impl Iterator<Item = &str> {
        self.layers.keys().map(String::as_str)
    }
}

impl fmt::Debug for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Adapter").field("layers", &self.layers.len()).finish()
    }
}
