//! Configs, tensor names, scale shapes and shards: the only place that knows dialects.

// CONTRACT: these signatures are fixed. Each item moves to a file of its own with its body.
#![allow(unused)]

use crate::format::{Format, Recipe};
use crate::tensor::Operand;
use candle_core::{DType, Device, Error, Result, Shape, Tensor};
use candle_nn::VarBuilder;
use std::path::{Path, PathBuf};

/// Whether layers round their input. Parses from and prints as its lower-case name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ActivationPolicy {
    /// The fastest path that is at least as accurate as `Checkpoint`.
    #[default]
    Auto,
    /// Exactly as the checkpoint's scheme says.
    Checkpoint,
    /// Never.
    Unquantized,
}

impl std::str::FromStr for ActivationPolicy {
    type Err = Error;
    fn from_str(text: &str) -> Result<Self> {
        todo!()
    }
}

impl std::fmt::Display for ActivationPolicy {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        todo!()
    }
}

/// A checkpoint's scheme, a format to quantize to on load, and a policy. Cheap to clone.
/// Deserializes from the value of `quantization_config`.
#[derive(Clone, Debug, Default, serde::Deserialize)]
pub struct QuantConfig {}

impl QuantConfig {
    /// Reads the config files and checks the safetensors headers.
    pub fn from_dir(dir: impl AsRef<Path>) -> Result<Self> {
        todo!()
    }
    /// Plain weights are quantized as they load; routers and quantized weights never are.
    /// A head loads with `None` or `Format::Fp8Channel`; a tied one from the embedding's prefix.
    pub fn with_quantize_on_load(self, format: impl Into<Option<Format>>) -> Self {
        todo!()
    }
    /// Sets the activation policy.
    pub fn with_policy(self, policy: ActivationPolicy) -> Self {
        todo!()
    }
    /// Whether the checkpoint declares a quantization scheme.
    pub fn is_quantized(&self) -> bool {
        todo!()
    }
    /// `vb.get(shape, name)` for norms and embeddings: a quantized tensor is an error.
    pub fn get_plain(
        &self,
        shape: impl Into<Shape>,
        name: &str,
        vb: &VarBuilder,
    ) -> Result<Tensor> {
        todo!()
    }
}

/// A checkpoint folder, mapped into memory.
#[derive(Clone, Debug)]
pub struct Checkpoint {}

impl Checkpoint {
    /// The safetensors files of a folder: those of its index, if it has one.
    pub fn files(dir: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
        todo!()
    }
    /// Opens and checks the folder.
    ///
    /// # Safety
    /// The files must not change while they are mapped.
    pub unsafe fn open(dir: impl AsRef<Path>) -> Result<Self> {
        todo!()
    }
    /// The same as [`QuantConfig::from_dir`].
    pub fn quant_config(&self) -> QuantConfig {
        todo!()
    }
    /// Gives this crate's layers raw tensors, and anyone else scaled values.
    pub fn var_builder(&self, dtype: DType, device: &Device) -> VarBuilder<'static> {
        todo!()
    }
}

/// One of `world` equal shares. The default is the whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {}

impl Default for Shard {
    fn default() -> Self {
        Self::WHOLE
    }
}

impl Shard {
    /// The only share of one.
    pub const WHOLE: Self = Self {};
    /// Share `rank` of `world`.
    pub fn new(rank: usize, world: usize) -> Result<Self> {
        todo!()
    }
    /// Which share this is.
    pub fn rank(self) -> usize {
        todo!()
    }
    /// How many shares there are.
    pub fn world(self) -> usize {
        todo!()
    }
}

/// A weight `[N, K]` and the scheme of its input. A bare tensor converts to a weight-only one.
#[derive(Clone, Debug)]
pub struct Weight {}

impl Weight {
    /// A weight whose input is not quantized.
    pub fn new(values: impl Into<Operand>) -> Self {
        todo!()
    }
    /// The input is quantized with scales from the data.
    pub fn with_dynamic_input(self, recipe: impl Into<Recipe>) -> Self {
        todo!()
    }
    /// The input is quantized to `Fp8Tensor` or `Nvfp4` with this (global) scale, which multiplies.
    pub fn with_calibrated_input(self, recipe: impl Into<Recipe>, scale: f32) -> Self {
        todo!()
    }
}

impl<T: Into<Operand>> From<T> for Weight {
    fn from(values: T) -> Self {
        Self::new(values)
    }
}
