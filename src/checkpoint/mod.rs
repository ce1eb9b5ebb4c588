//! Configs, tensor names, scale shapes and shards: the only place that knows dialects.
//!
//! A layer's tensors decide its format. The config supplies block sizes and the activation scheme,
//! and is a cross-check; its ignore lists are never needed.

mod adapter;
mod audit;
mod backend;
mod config;
mod dialect;
mod files;
mod footprint;
mod kv_scales;
mod layer;
mod mlp;
mod packed;
mod read_log;
mod tensors;
mod writer;

pub(crate) use audit::Loaded;
pub use backend::Checkpoint;
pub use config::QuantConfig;
pub(crate) use files::json::{Fields, non_finite, with_defaults};
pub(crate) use files::text::{parse_json, read_json};
pub use footprint::Footprint;
pub(crate) use layer::StoredLayer;
pub(crate) use layer::embedding::EmbeddingTable;
pub(crate) use layer::shape::WeightShape;
pub(crate) use mlp::{ExpertNames, MlpLayout};
pub use packed::PackedExperts;
pub(crate) use packed::{experts_first, nvfp4_stack};
pub(crate) use tensors::Reader;
pub use writer::{CheckpointWriter, WriteEvent, WriteReport};
