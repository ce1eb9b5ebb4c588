//! The safetensors files of a folder, and their headers.

use super::json::Fields;
use super::text::{read_json, refuse_lfs_pointer};
use crate::error::about;
use candle_core::{Result, bail};
use safetensors::tensor::{Dtype, Metadata};
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Component, Path, PathBuf};

const SINGLE_FILE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// The limit of the safetensors format.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// Where and how one tensor is stored.
#[derive(Clone, Debug)]
pub(crate) struct Header {
    pub dtype: Dtype,
    pub dims: Vec<usize>,
    pub file: usize,
    pub bytes: Range<usize>,
}

pub(crate) type Headers = BTreeMap<String, Header>;

/// Unlike `Path::exists`, this counts a broken link, so that reading it gives the error.
pub(crate) fn is_listed(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// The files that hold the model's tensors; none if the folder has none.
pub(crate) fn tensor_files(dir: &Path) -> Result<Vec<PathBuf>> {
    let index = dir.join(INDEX);
    let indexed = is_listed(&index).then(|| indexed_names(&index)).transpose()?;
    let has_single = is_listed(&dir.join(SINGLE_FILE));
    let names = match indexed {
        // An index beside a single file that it does not list is left over from an earlier save.
        Some(names) if !has_single || names.contains(SINGLE_FILE) => names,
        _ if has_single => [SINGLE_FILE.to_owned()].into(),
        _ => listed_names(dir).map_err(|error| about(dir.display(), error))?,
    };
    Ok(names.iter().map(|name| dir.join(name)).collect())
}

fn indexed_names(index: &Path) -> Result<BTreeSet<String>> {
    let json = read_json(index)?;
    let names = || {
        let is_inside = |name: &&str| {
            Path::new(name)
                .components()
                .all(|c| matches!(c, Component::Normal(_) | Component::CurDir))
        };
        let mut names = BTreeSet::new();
        for (tensor, file) in json.entries("weight_map")? {
            let Some(name) = file.as_str().filter(is_inside) else {
                bail!("`{tensor}` is in {file}; expected the name of a file in this folder")
            };
            names.insert(name.to_owned());
        }
        if names.is_empty() {
            bail!("no file is listed; expected a `weight_map`")
        }
        Ok(names)
    };
    names().map_err(|error| about(index.display(), error))
}

fn listed_names(dir: &Path) -> Result<BTreeSet<String>> {
    let mut names = BTreeSet::new();
    for entry in std::fs::read_dir(dir)? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if name.ends_with(".safetensors") && !name.starts_with('.') {
            names.insert(name);
        }
    }
    // `model-00001-of-00003.safetensors` says which other files there must be.
    let series = |name: &String| {
        let (head, count) = name.strip_suffix(".safetensors")?.rsplit_once("-of-")?;
        let (stem, number) = head.rsplit_once('-')?;
        let width = number.len();
        (1..=count.parse::<usize>().ok()?)
            .map(|number| format!("{stem}-{number:0width$}-of-{count}.safetensors"))
            .find(|sibling| !names.contains(sibling))
    };
    let counts_from_zero = names.iter().any(|name| name.contains("-00000-of-"));
    if let Some(missing) = names.iter().filter(|_| !counts_from_zero).find_map(series) {
        bail!("{missing} is missing; expected every file of the series")
    }
    Ok(names)
}

/// Checks each file against its header, without reading any tensor.
pub(crate) fn read_headers(files: &[PathBuf]) -> Result<Headers> {
    let mut headers = Headers::new();
    for (file, path) in files.iter().enumerate() {
        let (start, metadata) =
            read_metadata(path).map_err(|error| about(path.display(), error))?;
        for (name, info) in metadata.tensors() {
            if let Some(earlier) = headers.get(&name) {
                let (first, second) = (files[earlier.file].display(), path.display());
                bail!("`{name}` is in both {first} and {second}; expected it in one file")
            }
            let bytes = start + info.data_offsets.0..start + info.data_offsets.1;
            headers
                .insert(name, Header { dtype: info.dtype, dims: info.shape.clone(), file, bytes });
        }
    }
    Ok(headers)
}

/// The header, and the offset at which the data starts.
fn read_metadata(path: &Path) -> Result<(usize, Metadata)> {
    let mut file = File::open(path)?;
    let size = file.metadata()?.len();
    let mut start = Vec::new();
    file.by_ref().take(64).read_to_end(&mut start)?;
    refuse_lfs_pointer(&start)?;
    let length = start.first_chunk().map(|bytes| u64::from_le_bytes(*bytes));
    let Some(length) = length.filter(|&length| length <= MAX_HEADER_BYTES && 8 + length <= size)
    else {
        bail!("the file is truncated or of another format; expected a safetensors header")
    };
    let mut header = vec![0; length as usize];
    file.seek(SeekFrom::Start(8))?;
    file.read_exact(&mut header)?;
    let metadata: Metadata = serde_json::from_slice(&header)
        .map_err(|error| about("invalid safetensors header", error))?;
    let expected = (8 + length).saturating_add(metadata.data_len() as u64);
    if size != expected {
        let fault = if size < expected { "truncated" } else { "too long" };
        bail!("the file is {fault}: it has {size} bytes; expected {expected} by its header")
    }
    Ok((8 + header.len(), metadata))
}
