//! The files of a checkpoint folder: JSON, the index, and safetensors headers.

pub(super) mod folder;
pub(super) mod json;
pub(super) mod listing;
pub(super) mod text;
