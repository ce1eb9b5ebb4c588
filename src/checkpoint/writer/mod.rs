//! Writes a quantized copy of a checkpoint.
//!
//! `source` lists the tensors, `plan` picks the layers and the files, `weights` quantizes them,
//! `dialect` spells them, and `output` puts the folder in place. `comfy` writes a single file.

mod comfy;
mod dialect;
mod other_files;
mod output;
mod plan;
mod readers;
mod source;
mod weights;

use super::QuantConfig;
use super::backend::require_weights;
use super::files::listing::is_listed;
use super::files::text::read_json;
use crate::error::about;
use crate::format::{Format, Recipe};
use crate::tensor::ScaledTensor;
use candle_core::{Result, Tensor, bail};
use fancy_regex::Regex;
use other_files::OtherFiles;
use output::Output;
use serde_json::{Value, json};
use std::path::{Path, PathBuf};

/// Writes a quantized copy of a BF16, F16 or F32 checkpoint, on the CPU.
///
/// In a folder, `fp8-block` is written in DeepSeek's dialect, and the other formats in
/// compressed-tensors'. A single file is written in ComfyUI's, as `fp8-tensor`, `mxfp8` or `nvfp4`.
/// Routers, norms, embeddings, vision towers and the output layer stay as they are.
///
/// ```
/// use candle_fp8::{CheckpointWriter, Format, QuantConfig, Recipe, WriteEvent};
///
/// # let scratch = tempfile::tempdir()?;
/// # let out = scratch.path().join("out");
/// let writer = CheckpointWriter::new(&out, Recipe::for_weights(Format::Nvfp4))?;
/// let report = writer.with_skipped("self_attn")?.write("tests/data/qwen3-bf16", |event| {
///     if let WriteEvent::Warning(warning) = event {
///         eprintln!("{warning}");
///     }
/// })?;
/// assert!(report.written_bytes < report.source_bytes);
/// assert!(QuantConfig::from_dir(&out)?.is_quantized());
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct CheckpointWriter {
    out: PathBuf,
    recipe: Recipe,
    skipped: Vec<Regex>,
    measures_error: bool,
}

/// What [`CheckpointWriter::write`] tells while it works.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum WriteEvent<'a> {
    /// A limit of the copy, such as a library that cannot read it. All come before any progress.
    Warning(&'a str),
    /// One more tensor is converted.
    Progress {
        /// Bytes of the source so far.
        done: usize,
        /// Bytes of all the source's tensors.
        total: usize,
    },
    /// One more safetensors file is written.
    File {
        /// From 1.
        number: usize,
        /// How many there will be.
        count: usize,
    },
}

/// What [`CheckpointWriter::write`] has written.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct WriteReport {
    /// The layers that are quantized. Each projection of each expert counts.
    pub layers: usize,
    /// Bytes of the source's tensors.
    pub source_bytes: usize,
    /// Bytes of the copy's tensors.
    pub written_bytes: usize,
    /// The relative L2 error of all quantized weights, if it was asked for.
    pub relative_error: Option<f64>,
}

impl CheckpointWriter {
    /// `out` must be a new name or an empty folder. [`Recipe::for_weights`] gives the weights of
    /// [`QuantConfig::with_quantize_on_load`].
    pub fn new(out: impl Into<PathBuf>, recipe: Recipe) -> Result<Self> {
        let out = out.into();
        Output::check(&out)?;
        Ok(Self { out, recipe, skipped: Vec::new(), measures_error: false })
    }

    /// Also keeps the layers whose names contain a match of the regex `pattern` as they are.
    /// Writing fails if there is no such layer.
    pub fn with_skipped(mut self, pattern: &str) -> Result<Self> {
        self.skipped.push(Regex::new(pattern).map_err(|error| about(pattern, error))?);
        Ok(self)
    }

    /// Measures [`WriteReport::relative_error`], which takes longer.
    pub fn with_error_measured(self, measures_error: bool) -> Self {
        Self { measures_error, ..self }
    }

    /// Copies the folder `source`, with its tokenizer and other files. The output gets a whole
    /// checkpoint or nothing.
    ///
    /// If `source` is a file, its copy is the output itself if that is named `*.safetensors`, and
    /// otherwise a file of the same name in the output folder.
    pub fn write(
        &self,
        source: impl AsRef<Path>,
        mut notify: impl FnMut(WriteEvent),
    ) -> Result<WriteReport> {
        let (dir, format) = (source.as_ref(), self.recipe.format);
        Output::check(&self.out)?;
        let quant = QuantConfig::from_dir(dir)?;
        if quant.is_quantized() {
            bail!("{} is already quantized", dir.display())
        }
        require_weights(dir, &quant.folder.files)?;
        if dir.is_file() {
            return self.write_file((dir, &quant.folder), notify);
        }
        let config = dir.join("config.json");
        let mut config = if is_listed(&config) { read_json(&config)? } else { json!({}) };
        let mut items = source::items(&quant.folder, &config)?;
        plan::choose(&mut items, &self.skipped)?;
        items.iter().try_for_each(|item| plan::check_columns(item, format))?;
        config["quantization_config"] = dialect::config(format, &plan::plain_layers(&items));

        let others = OtherFiles::find(dir, &quant.folder.files)?;
        let mut warnings = readers::warnings(&items, format);
        if config.get("_diffusers_version").is_some() {
            warnings
                .push("the copy has transformers' file names and dialect, not diffusers'".into());
        }
        if !others.unused_weights.is_empty() {
            let files = others.unused_weights.join(", ");
            warnings
                .push(format!("these weights are no part of the model, and are left out: {files}"));
        }
        warnings.iter().for_each(|warning| notify(WriteEvent::Warning(warning)));

        let items = source::restack(&quant.folder, &items, &plan::plain_blocks(&items))?;
        let output = Output::create(&self.out)?;
        others.to_copy.iter().try_for_each(|file| output.copy(dir, file))?;
        let report = weights::write(&items, self, dialect::tensors, &output, notify)?;
        output.finish(&config)?;
        Ok(report)
    }

    /// The tensors that are written for the layer `name`, by their full names. With
    /// [`Self::quantization_config`], this serves a program that saves its weights itself.
    pub fn layer_tensors(name: &str, weight: &ScaledTensor) -> Result<Vec<(String, Tensor)>> {
        dialect::tensors(name, weight)
    }

    /// The `quantization_config` that is written for `format`. `plain` names the linear layers
    /// that are not quantized.
    pub fn quantization_config(format: Format, plain: &[String]) -> Value {
        dialect::config(format, plain)
    }
}
