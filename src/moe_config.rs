//! The MoE block of one layer, from a model's `config.json`.

use crate::checkpoint::read_json;
use crate::error::about;
use crate::models::ModelConfig;
use crate::nn::MoeConfig;
use candle_core::{Result, bail};
use std::path::Path;

impl MoeConfig {
    /// Reads all that the MoE block of `layer` needs from `config.json` in a checkpoint folder.
    ///
    /// A layer without experts, or a `model_type` that the crate does not know, is an error. A
    /// block that is loaded with this config refuses every tensor that it does not use.
    ///
    /// ```
    /// use candle_core::{DType, Device};
    /// use candle_fp8::{Checkpoint, MoeConfig, SparseMoe};
    ///
    /// let dir = "tests/data/gpt_oss-mxfp4";
    /// // SAFETY: nothing changes the files while they are mapped.
    /// let checkpoint = unsafe { Checkpoint::open(dir)? };
    /// let vb = checkpoint.var_builder(DType::F32, &Device::Cpu).pp("model.layers.1.mlp");
    /// let moe = SparseMoe::load(&MoeConfig::from_dir(dir, 1)?, &checkpoint.quant_config(), vb)?;
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn from_dir(dir: impl AsRef<Path>, layer: usize) -> Result<Self> {
        let path = dir.as_ref().join("config.json");
        let describe = |config| match ModelConfig::new(config)?.moe(layer)? {
            Some(moe) => Ok(moe),
            None => bail!("layer {layer} is dense; expected a layer with experts"),
        };
        describe(read_json(&path)?).map_err(|error| about(path.display(), error))
    }
}
