//! Pairs the layers of an adapter with those of a model.

use super::{Adapter, ByLayer};
use crate::error::about;
use candle_core::{Result, bail};
use std::collections::{BTreeSet, HashMap};

/// What trainers and wrappers put in front of the main model's names. A text encoder's prefix is not
/// among them, so its layers never pass for the main model's.
const WRAPPERS: [&str; 10] = [
    "base_model.",
    "model.",
    "language_model.",
    "backbone.",
    "diffusion_model.",
    "transformer.",
    "unet.",
    "lora_unet_",
    "lora_transformer_",
    "lycoris_",
];

/// `name`, and then what is left of it after each wrapper.
fn unwrapped(name: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(name), |name| WRAPPERS.iter().find_map(|w| name.strip_prefix(w)))
}

/// kohya writes an underscore for each dot.
fn flat(name: &str) -> String {
    name.replace('.', "_")
}

/// A model's layers by their flat names, with and without each prefix that names no numbered block.
struct Index<'a>(HashMap<String, BTreeSet<&'a str>>);

impl<'a> Index<'a> {
    fn new(layers: impl Iterator<Item = &'a str>) -> Self {
        let shorter = |name: &&'a str| {
            let (_, rest) =
                name.split_once('.').filter(|(first, _)| first.parse::<u32>().is_err())?;
            Some(rest)
        };
        let mut index = HashMap::<_, BTreeSet<_>>::new();
        for layer in layers {
            for end in std::iter::successors(Some(layer), shorter) {
                index.entry(flat(end)).or_default().insert(layer);
            }
        }
        Self(index)
    }

    fn find(&self, name: &str) -> Result<&'a str> {
        let Some((key, layers)) =
            unwrapped(name).find_map(|name| self.0.get_key_value(&flat(name)))
        else {
            bail!(
                "the model has no such layer that takes adapters; expected a linear layer or dense \
                 MLP that is loaded under this name, and no router or routed expert"
            )
        };
        // Of several, one that only wrappers set apart from the name is the main model's.
        let distance = |layer: &str| {
            unwrapped(layer).position(|rest| flat(rest) == *key).unwrap_or(usize::MAX)
        };
        let nearest = layers.iter().map(|layer| distance(layer)).min();
        let nearest = layers.iter().copied().filter(|layer| Some(distance(layer)) == nearest);
        match nearest.collect::<Vec<_>>()[..] {
            [layer] => Ok(layer),
            ref several => bail!("this may be any of {}; expected one layer", several.join(", ")),
        }
    }
}

impl Adapter {
    /// All of its factors, each under the one of `layers` that it is for.
    pub(crate) fn place<'a>(&self, layers: impl Iterator<Item = &'a str>) -> Result<ByLayer> {
        let (index, mut placed) = (Index::new(layers), ByLayer::new());
        for (name, factors) in &*self.layers {
            let layer = index.find(name).map_err(|error| about(&factors.name, error))?;
            if let Some(other) = placed.insert(layer.into(), factors.clone()) {
                bail!(
                    "both {} and {} adapt {layer}; expected one of them",
                    other.name,
                    factors.name
                )
            }
        }
        Ok(placed)
    }
}
