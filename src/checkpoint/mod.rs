//! Configs, tensor names, scale shapes and shards: the only place that knows dialects.
//!
//! A layer's tensors decide its format. The config supplies block sizes and the activation scheme,
//! and is a cross-check; its ignore lists are never needed.

mod backend;
mod config;
mod dense;
mod dialect;
mod experts;
mod extent;
mod folder;
mod guess;
mod json;
mod layer;
mod names;
mod packed;
mod policy;
mod quantized;
mod reader;
mod scales;
mod scheme;
mod shard;
mod table;
mod text;
mod weight;
mod width;
mod window;

pub use backend::Checkpoint;
pub use config::QuantConfig;
pub(crate) use experts::ExpertNames;
pub(crate) use extent::Extent;
pub(crate) use layer::StoredLayer;
pub use packed::PackedExperts;
pub(crate) use packed::{experts_first, nvfp4_stack};
pub use policy::ActivationPolicy;
pub(crate) use reader::Reader;
pub use shard::Shard;
pub(crate) use table::Table;
pub(crate) use text::parse_json;
pub use text::{read_json, read_text};
pub use weight::{MlpWeights, Weight};

use candle_core::Error;
use std::fmt::Display;

/// Puts the name of a file, tensor or layer in front of an error.
pub(crate) fn about(subject: impl Display, error: impl Display) -> Error {
    Error::Msg(format!("{subject}: {error}"))
}
