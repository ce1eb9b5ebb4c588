//! Whole models against transformers' logits. `--nocapture` prints the errors.

mod batches;
mod blocks;
mod families;
mod fp8_cache;
mod layouts;
mod logits;
mod offload;
mod published;
mod refusals;
mod sharded;
mod wrappers;

use crate::support::{Cases, relative_error, values};
use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::models::{Decoder, DecoderConfig};
use candle_fp8::{ActivationPolicy, Checkpoint, QuantConfig};
use candle_nn::VarBuilder;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

const SHIPPED: &str = "tests/data";

/// A checkpoint, and what transformers computes from it.
#[derive(Clone)]
pub struct Folder {
    pub dir: PathBuf,
    pub name: String,
    pub tokens: Vec<u32>,
    pub logits: Tensor,
    /// The logits with activations rounded, where the scheme does that.
    rounded: Option<Tensor>,
}

impl Folder {
    fn open(dir: &Path) -> Result<Self> {
        let file = dir.join("expected/logits.safetensors");
        let mut expected = candle_core::safetensors::load(file, &Device::Cpu)?;
        let ids = expected.get("input_ids").context("no input_ids")?;
        Ok(Self {
            dir: dir.into(),
            name: dir.file_name().context("no name")?.to_string_lossy().into(),
            tokens: ids.to_dtype(DType::U32)?.to_vec1()?,
            logits: expected.remove("logits").context("no logits")?,
            rounded: expected.remove("logits_quantized_activations"),
        })
    }

    fn shipped(name: &str) -> Result<Self> {
        Self::open(&Path::new(SHIPPED).join(name))
    }

    /// With its weights in another folder.
    fn moved_to(&self, dir: &Path) -> Self {
        Self { dir: dir.into(), ..self.clone() }
    }

    fn config(&self) -> Result<DecoderConfig> {
        Ok(DecoderConfig::from_dir(&self.dir)?)
    }

    /// Through a stock `VarBuilder`.
    fn load(&self, dtype: DType, policy: ActivationPolicy, device: &Device) -> Result<Decoder> {
        let quant = QuantConfig::from_dir(&self.dir)?.with_policy(policy);
        let files = Checkpoint::files(&self.dir)?;
        // SAFETY: no test writes to these folders.
        let vb = unsafe { VarBuilder::from_mmaped_safetensors(&files, dtype, device)? };
        Ok(Decoder::load(&self.config()?, &quant, vb)?)
    }

    /// Through the crate's backend, in F32 with unrounded activations.
    fn load_exact(&self, config: &DecoderConfig, device: &Device) -> Result<Decoder> {
        // SAFETY: no test writes to these folders.
        let checkpoint = unsafe { Checkpoint::open(&self.dir)? };
        let quant = checkpoint.quant_config().with_policy(ActivationPolicy::Unquantized);
        Ok(Decoder::load(config, &quant, checkpoint.var_builder(DType::F32, device))?)
    }

    fn one_pass(&self, model: &Decoder) -> Result<Tensor> {
        Ok(model.sequence()?.forward(&self.tokens)?)
    }

    pub fn compare(&self, what: &str, found: &Tensor, expected: &Tensor, bound: f64) -> Result<()> {
        ensure!(found.dims() == expected.dims(), "{what}: the shape is {:?}", found.dims());
        let error = relative_error(&values(found)?, &values(expected)?);
        let line = format!("{what}: error {error:.2e}, bound {bound:.2e}");
        println!("{:?} {}: {line}", found.device().location(), self.name);
        // A token that has changed experts stands out from the rest.
        let of_token =
            |row| Ok(relative_error(&values(&found.get(row)?)?, &values(&expected.get(row)?)?));
        let by_token = || (0..found.dim(0)?.min(32)).map(of_token).collect::<Result<Vec<_>>>();
        ensure!(error < bound, "{line}; by token {:.2?}", by_token()?);
        Ok(())
    }
}

/// Runs `body` on the shipped checkpoints, and on those in `CANDLE_FP8_CHECKPOINTS`.
pub fn for_each_folder(body: impl Fn(&Folder) -> Result<()>) -> Result<()> {
    for_each_dir(SHIPPED, "CANDLE_FP8_CHECKPOINTS", |dir| body(&Folder::open(dir)?))
}

/// Runs `body` on the shipped models with longer prompts, and on those in `CANDLE_FP8_MODELS`.
fn for_each_model(body: impl Fn(&Folder) -> Result<()>) -> Result<()> {
    for_each_dir("tests/data/models", "CANDLE_FP8_MODELS", |dir| body(&Folder::open(dir)?))
}

/// Runs `body` on the folders in `shipped`, and in the folder that `variable` names.
fn for_each_dir(shipped: &str, variable: &str, body: impl Fn(&Path) -> Result<()>) -> Result<()> {
    let more = std::env::var_os(variable).filter(|root| !root.is_empty());
    let mut dirs = BTreeMap::new();
    for root in [PathBuf::from(shipped)].into_iter().chain(more.map(PathBuf::from)) {
        let entries = root.read_dir().with_context(|| root.display().to_string())?;
        let mut entries = entries.collect::<Result<Vec<_>, _>>()?;
        entries.retain(|entry| entry.path().join("expected").is_dir());
        ensure!(!entries.is_empty(), "{} holds no checkpoint folders", root.display());
        dirs.extend(entries.iter().map(|entry| (entry.file_name(), entry.path())));
    }
    let mut cases = Cases::default();
    for dir in dirs.values() {
        cases.check(dir.display(), || body(dir));
    }
    cases.finish()
}
