//! Which safetensors files a path stands for.

use super::json::Fields;
use super::text::read_json;
use crate::error::about;
use candle_core::{Result, bail};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

pub(crate) const INDEX: &str = "model.safetensors.index.json";
/// What transformers and diffusers call the files of the model that `config.json` describes.
const STEMS: [&str; 2] = ["model", "diffusion_pytorch_model"];
pub(crate) const PEFT_WEIGHTS: &str = "adapter_model.safetensors";
pub(crate) const PEFT_PICKLE: &str = "adapter_model.bin";

pub(crate) struct Index {
    pub name: String,
    /// `weight_map`: each tensor's file.
    pub files: BTreeMap<String, PathBuf>,
}

/// Unlike `Path::exists`, this counts a broken link, so that reading it gives the error.
pub(crate) fn is_listed(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// The folder whose config describes `path`. A file under a name of its own stands alone, since it
/// usually lies among other models.
pub(crate) fn config_dir(path: &Path) -> Option<&Path> {
    if !path.is_file() {
        return Some(path);
    }
    let name = file_name(path);
    path.parent().filter(|_| name.split('.').next().is_some_and(|stem| STEMS.contains(&stem)))
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// The files that hold the model's tensors, if there are any, and the index that applies. `path` is
/// a folder, an index or a safetensors file.
pub(crate) fn list_files(path: &Path) -> Result<(Vec<PathBuf>, Option<Index>)> {
    if !path.is_file() {
        return list_folder(path);
    }
    let name = file_name(path);
    if name.ends_with(".json") {
        let index = Index::read(path)?;
        return Ok((index.distinct_files(), Some(index)));
    }
    if name == PEFT_WEIGHTS {
        bail!("{} is a PEFT adapter; expected the weights of a model", path.display())
    }
    // A layer's bias may be in the next file.
    if series(&name).is_some_and(|mut names| names.any(|other| other != name)) {
        bail!("{} is one file of a series; expected its folder or its index", path.display())
    }
    Ok((vec![path.into()], None))
}

fn list_folder(dir: &Path) -> Result<(Vec<PathBuf>, Option<Index>)> {
    let usual = STEMS.map(|stem| {
        ["safetensors", "safetensors.index.json"].map(|end| dir.join(format!("{stem}.{end}")))
    });
    let Some([single, index]) = usual.iter().find(|paths| paths.iter().any(|path| is_listed(path)))
    else {
        let names = safetensors_names(dir).map_err(|error| about(dir.display(), error))?;
        return Ok((names.iter().map(|name| dir.join(name)).collect(), None));
    };
    if is_listed(index) {
        let index = Index::read(index)?;
        let files = index.distinct_files();
        if !is_listed(single) || files.contains(single) {
            return Ok((files, Some(index)));
        }
        // An index whose files are all gone is left over from an earlier save.
        if let Some(shard) = files.iter().find(|file| is_listed(file)) {
            bail!(
                "{} has both {} and {}, which {} lists; \
                 expected one set of weights, so remove the outdated one",
                dir.display(),
                file_name(single),
                file_name(shard),
                index.name
            )
        }
    }
    Ok((vec![single.clone()], None))
}

impl Index {
    fn read(path: &Path) -> Result<Self> {
        let json = read_json(path)?;
        let read = || {
            let is_inside = |name: &&str| {
                Path::new(name)
                    .components()
                    .all(|c| matches!(c, Component::Normal(_) | Component::CurDir))
            };
            let mut files = BTreeMap::new();
            for (tensor, file) in json.entries("weight_map")? {
                let Some(name) = file.as_str().filter(is_inside) else {
                    bail!("`{tensor}` is in {file}; expected the name of a file in this folder")
                };
                files.insert(tensor.clone(), path.with_file_name(name));
            }
            if files.is_empty() {
                bail!("no file is listed; expected a `weight_map`")
            }
            Ok(Self { name: file_name(path), files })
        };
        read().map_err(|error| about(path.display(), error))
    }

    fn distinct_files(&self) -> Vec<PathBuf> {
        BTreeSet::from_iter(self.files.values()).into_iter().cloned().collect()
    }
}

/// `model-00001-of-00003.safetensors` says which files there must be.
fn series(name: &str) -> Option<impl Iterator<Item = String>> {
    let (head, count) = name.strip_suffix(".safetensors")?.rsplit_once("-of-")?;
    let (stem, number) = head.rsplit_once('-')?;
    let (width, numbers) = (number.len(), 1..=count.parse::<usize>().ok()?);
    Some(numbers.map(move |number| format!("{stem}-{number:0width$}-of-{count}.safetensors")))
}

/// Those of the files in `dir`, but for PEFT's.
pub(crate) fn safetensors_names(dir: &Path) -> Result<BTreeSet<String>> {
    let mut names = BTreeSet::new();
    for entry in std::fs::read_dir(dir)? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if name.ends_with(".safetensors") && !name.starts_with('.') && name != PEFT_WEIGHTS {
            names.insert(name);
        }
    }
    let missing = |name: &String| series(name)?.find(|sibling| !names.contains(sibling));
    let counts_from_zero = names.iter().any(|name| name.contains("-00000-of-"));
    if let Some(missing) = names.iter().filter(|_| !counts_from_zero).find_map(missing) {
        bail!("{missing} is missing; expected every file of the series")
    }
    Ok(names)
}
