//! What the headers of ComfyUI's files say of their layers.

use super::{Description, FULL_PRECISION, MARKER, OLD_SCALE};
use crate::checkpoint::files::folder::Header;
use crate::checkpoint::files::json::Fields;
use crate::checkpoint::files::text::parse_json;
use crate::error::about;
use candle_core::{Result, bail};
use safetensors::tensor::Metadata;
use serde_json::{Value, json};
use std::collections::BTreeMap;

pub(crate) const METADATA_KEY: &str = "_quantization_metadata";
/// Marks the older files. With two elements, it asks for full precision under its prefix.
const OLD_MARKER: &str = "scaled_fp8";

/// The descriptions that are not in a tensor beside their weight.
#[derive(Debug, Default)]
pub(crate) struct Descriptions {
    /// JSON as in a marker, by the name of the weight.
    pub by_weight: BTreeMap<String, Value>,
    /// The checkpoint has ComfyUI's metadata, or a marker of either kind.
    pub is_declared: bool,
}

/// The checked description of each layer in the metadata of a file, by the name that it has there.
pub(crate) fn described_layers(file: &Metadata) -> Result<BTreeMap<String, Value>> {
    let Some(text) = file.metadata().as_ref().and_then(|notes| notes.get(METADATA_KEY)) else {
        return Ok(BTreeMap::new());
    };
    let metadata = parse_json(text).map_err(|error| about(METADATA_KEY, error))?;
    if !metadata.has("layers") {
        bail!("{METADATA_KEY} has no `layers`; expected ComfyUI's format of each layer")
    }
    let checked = |(name, layer): (&String, &Value)| {
        let layer = if layer.is_string() { json!({"format": layer}) } else { layer.clone() };
        Description::parse(&layer).map_err(|error| about(name, error))?;
        Ok((name.clone(), layer))
    };
    metadata.entries("layers")?.map(checked).collect()
}

/// `name`, and then what is left of it after each dot.
fn suffixes(name: &str) -> impl Iterator<Item = &str> {
    [name].into_iter().chain(name.match_indices('.').map(|(dot, _)| &name[dot + 1..]))
}

impl Descriptions {
    /// Pairs the [`described_layers`] with their weights. Tools add and strip prefixes such as
    /// `model.diffusion_model.` without rewriting the metadata.
    pub(crate) fn new(layers: BTreeMap<String, Value>, headers: &BTreeMap<String, Header>) -> Self {
        let is_marker = |name: &String| name.ends_with(MARKER) || name.ends_with(OLD_MARKER);
        let is_declared = !layers.is_empty() || headers.keys().any(is_marker);
        let (mut by_weight, unmatched): (BTreeMap<_, _>, BTreeMap<_, _>) = layers
            .into_iter()
            .map(|(name, layer)| (format!("{name}.weight"), layer))
            .partition(|(weight, _)| headers.contains_key(weight));
        let is_codes = |name: &str| headers.get(name).is_some_and(|h| h.dtype.bitsize() == 8);
        let under_a_prefix = headers.keys().filter(|name| is_codes(name)).filter_map(|name| {
            Some((name.as_str(), suffixes(name).find_map(|end| unmatched.get(end))?))
        });
        let stripped = unmatched
            .iter()
            .filter_map(|(name, layer)| Some((suffixes(name).find(|end| is_codes(end))?, layer)));
        for (weight, layer) in under_a_prefix.chain(stripped) {
            by_weight.entry(weight.into()).or_insert_with(|| layer.clone());
        }

        for start in headers.keys().filter_map(|name| name.strip_suffix(OLD_SCALE)) {
            let mut prefixes = start.rmatch_indices('.').map(|(dot, _)| &start[..=dot]).chain([""]);
            let marker = prefixes.find_map(|prefix| headers.get(&format!("{prefix}{OLD_MARKER}")));
            let is_full_precision = marker.is_some_and(|marker| marker.dims == [2]);
            by_weight
                .entry(format!("{start}weight"))
                .or_insert(json!({"format": "float8_e4m3fn", FULL_PRECISION: is_full_precision}));
        }
        Self { by_weight, is_declared }
    }
}
