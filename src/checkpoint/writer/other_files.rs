//! What a model's folder holds besides its tensors.

use crate::checkpoint::files::listing::PEFT_WEIGHTS;
use candle_core::Result;
use std::path::{Path, PathBuf};

const WEIGHT_EXTENSIONS: &str =
    "safetensors bin pt pth ckpt gguf onnx onnx_data h5 msgpack ot tflite npz nemo";

/// The files of a source that hold none of its tensors, by their paths within it.
#[derive(Default)]
pub struct OtherFiles {
    pub to_copy: Vec<PathBuf>,
    /// Safetensors files that the index does not list. Other frameworks' copies go unmentioned.
    pub unused_weights: Vec<String>,
}

impl OtherFiles {
    /// Leaves out what is hidden, such as `.git`, and subfolders that hold models of their own.
    pub fn find(dir: &Path, weights: &[PathBuf]) -> Result<Self> {
        let (mut files, mut folders) = (Self::default(), vec![PathBuf::new()]);
        while let Some(folder) = folders.pop() {
            for entry in dir.join(&folder).read_dir()? {
                let entry = entry?;
                let (path, name) = (folder.join(entry.file_name()), entry.file_name());
                let name = name.to_string_lossy();
                if name.starts_with('.') || path == Path::new("config.json") {
                    continue;
                }
                if entry.path().is_dir() {
                    let is_model = entry.path().join("config.json").exists();
                    folders.extend((!is_model && !entry.file_type()?.is_symlink()).then_some(path));
                } else if !is_weights(&name) || path == Path::new(PEFT_WEIGHTS) {
                    files.to_copy.push(path);
                } else if name.ends_with(".safetensors") && !weights.contains(&entry.path()) {
                    files.unused_weights.push(path.display().to_string());
                }
            }
        }
        Ok(files)
    }
}

/// Whether a file holds weights in any framework's format, or is the index of such files.
fn is_weights(name: &str) -> bool {
    let extension = Path::new(name.trim_end_matches(".index.json")).extension();
    extension.is_some_and(|found| WEIGHT_EXTENSIONS.split(' ').any(|known| found == known))
}
