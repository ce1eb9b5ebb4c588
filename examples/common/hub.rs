//! Downloads into the Hugging Face cache that Python's tools use too.

use anyhow::{Context, Result, ensure};
use hf_hub::HFClientSync;
use hf_hub::progress::{DownloadEvent, Progress, ProgressEvent, ProgressHandler};
use indicatif::ProgressBar;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

const WANTED: [&str; 5] = ["*.json", "*.safetensors", "*.jinja", "merges.txt", "tokenizer.model"];
/// Second copies of the weights.
const UNWANTED: [&str; 2] = ["consolidated*", "*/*"];

/// `model` if it is a folder, and otherwise the cached copy of the Hub's model of that id.
pub fn folder(model: &str) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        return Ok(model.into());
    }
    let (owner, name) = hf_hub::split_id(model);
    let is_id = !model.starts_with(['.', '/', '~']) && !name.is_empty() && !name.contains('/');
    ensure!(is_id && !Path::new(model).exists(), "`{model}` is neither a folder nor a Hub id");

    let repository = HFClientSync::new()?.model(owner, name);
    let request = || {
        repository
            .snapshot_download()
            .allow_patterns(WANTED.map(String::from).into())
            .ignore_patterns(UNWANTED.map(String::from).into())
    };
    let cached = || request().local_files_only(true).send();
    if std::env::var("HF_HUB_OFFLINE").is_ok_and(|value| value == "1") {
        return cached()
            .with_context(|| format!("`{model}` is not cached, and HF_HUB_OFFLINE is set"));
    }
    let bar = super::progress_bar(0, "Downloading {wide_bar} {bytes}/{total_bytes}, {eta} left")?;
    let progress = Progress::new(DownloadBar { bar, files: Mutex::default() });
    let downloaded = request().progress(progress).send();
    // Without a network, an earlier download will do.
    downloaded.or_else(|error| cached().map_err(|_| error)).with_context(|| {
        format!("`{model}` is not a folder, and downloading it from the Hub failed")
    })
}

struct DownloadBar {
    bar: ProgressBar,
    /// The bytes done and the bytes in all, for each file.
    files: Mutex<HashMap<String, (u64, u64)>>,
}

impl ProgressHandler for DownloadBar {
    fn on_progress(&self, event: &ProgressEvent) {
        let (ProgressEvent::Download(event), Ok(mut known)) = (event, self.files.lock()) else {
            return;
        };
        let (done, total) = match event {
            DownloadEvent::Start { total_bytes, .. } => (0, *total_bytes),
            DownloadEvent::Progress { files } => {
                let sizes = files.iter().map(|file| (file.bytes_completed, file.total_bytes));
                known.extend(files.iter().map(|file| file.filename.clone()).zip(sizes));
                known.values().fold((0, 0), |sum, file| (sum.0 + file.0, sum.1 + file.1))
            }
            DownloadEvent::AggregateProgress { bytes_completed, total_bytes, .. } => {
                (*bytes_completed, *total_bytes)
            }
            DownloadEvent::Complete => return self.bar.finish_and_clear(),
        };
        self.bar.set_length(total.max(self.bar.length().unwrap_or(0)));
        self.bar.set_position(done.max(self.bar.position()));
    }
}
