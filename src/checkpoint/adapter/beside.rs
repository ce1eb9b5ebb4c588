//! A PEFT adapter in the folder of the weights. transformers applies it, so it is part of the model.

use crate::adapter::{Adapter, ByLayer};
use crate::checkpoint::config::QuantConfig;
use crate::checkpoint::files::folder::Folder;
use crate::checkpoint::files::listing::{PEFT_PICKLE, PEFT_WEIGHTS, config_dir, is_listed};
use crate::checkpoint::layer::dense::layer_of;
use crate::error::about;
use candle_core::{DType, Result, Tensor, bail};
use std::path::{Path, PathBuf};

fn find(checkpoint: &Path) -> Option<PathBuf> {
    let dir = config_dir(checkpoint)?;
    [PEFT_WEIGHTS, PEFT_PICKLE].map(|name| dir.join(name)).into_iter().find(|path| is_listed(path))
}

/// Its factors by the names of the checkpoint's layers. Whoever reads such a layer applies them, or
/// fails.
pub(crate) fn read(checkpoint: &Path, folder: &Folder) -> Result<ByLayer> {
    let Some(file) = find(checkpoint) else { return Ok(ByLayer::new()) };
    let read = || {
        let adapter = Adapter::open(file.with_file_name("."))?;
        if folder.files.is_empty() {
            return Ok(ByLayer::new());
        }
        let names = folder.headers.keys().map(|name| name.trim_end_matches("_packed"));
        adapter.place(names.filter_map(|name| name.strip_suffix(".weight")))
    };
    read().map_err(|error| about(format!("the PEFT adapter {}", file.display()), error))
}

/// For callers that would go on without it. They `expected` something else.
pub(crate) fn refuse(checkpoint: &Path, expected: &str) -> Result<()> {
    match find(checkpoint) {
        Some(file) => {
            bail!("{}: this PEFT adapter would be left out; expected {expected}", file.display())
        }
        None => Ok(()),
    }
}

impl QuantConfig {
    /// The values of the tensor `name` in `dtype`, for code that knows nothing of adapters. `read`
    /// gives them without the adapter, on the CPU.
    pub(crate) fn merged(
        &self,
        name: &str,
        dtype: DType,
        read: impl FnOnce(DType) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let layer = layer_of(name);
        let wants_values = matches!(dtype, DType::BF16 | DType::F16 | DType::F32 | DType::F64);
        match self.own_adapter.get(layer).filter(|_| wants_values) {
            Some(factors) => factors.merge(layer, &read(DType::F32)?)?.to_dtype(dtype),
            None => read(dtype),
        }
    }
}
