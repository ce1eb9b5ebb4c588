//! The output folder, which gets a whole checkpoint or nothing.

use crate::error::about;
use candle_core::{Error, Result, Tensor, bail};
use fancy_regex::Regex;
use memmap2::Mmap;
use safetensors::{SafeTensors, View};
use serde_json::Value;
use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use tempfile::TempDir;

const CONFIG: &str = "config.json";

/// Files go to a staging folder, which is deleted if the run fails.
pub struct Output {
    dir: PathBuf,
    staging: TempDir,
    /// A folder that exists is filled and never replaced: it may be a mount point, the target of a
    /// link or a shell's working directory, and has an owner and a mode.
    exists: bool,
}

impl Output {
    /// Refuses anything but a new name or an empty folder.
    pub fn check(dir: &Path) -> Result<()> {
        let name = dir.display();
        // Without the trailing slash, with which a link would be followed.
        if dir.components().as_path().symlink_metadata().is_err() {
            return Ok(());
        }
        let entries = dir
            .read_dir()
            .map_err(|error| about(format!("{name} exists, and will not be overwritten"), error))?;
        for entry in entries {
            let held = entry?.file_name();
            // A fresh ext4 volume has this one.
            if held != "lost+found" {
                bail!("{name} holds {}, and will not be overwritten", held.display())
            }
        }
        Ok(())
    }

    pub fn create(dir: &Path) -> Result<Self> {
        let (exists, dir) = (dir.is_dir(), std::path::absolute(dir)?);
        let home = if exists { &dir } else { dir.parent().unwrap_or(&dir) };
        let staging = fs::create_dir_all(home)
            .and_then(|()| tempfile::Builder::new().prefix("quantize-incomplete-").tempdir_in(home))
            .map_err(|error| about(format!("cannot write in {}", home.display()), error))?;
        Ok(Self { dir, staging, exists })
    }

    /// Copies the content of `file`, a path within `source`, but not its mode.
    pub fn copy(&self, source: &Path, file: &Path) -> Result<()> {
        let (from, to) = (source.join(file), self.staging.path().join(file));
        let copy = || {
            to.parent().map_or(Ok(()), fs::create_dir_all)?;
            io::copy(&mut File::open(&from)?, &mut File::create(&to)?)
        };
        copy().map(drop).map_err(|error| about(format!("cannot copy {}", from.display()), error))
    }

    pub fn write_tensors(&self, file: &str, tensors: Vec<(String, Tensor)>) -> Result<()> {
        save(&self.staging.path().join(file), tensors, [("format".into(), "pt".into())].into())
    }

    pub fn write_json(&self, file: &str, value: &Value) -> Result<()> {
        // Every version of transformers reads a bare `Infinity`, and only the later ones this.
        let wrapped_float =
            Regex::new(r#"\{\s*"__float__": "(-?Infinity|NaN)"\s*\}"#).map_err(Error::wrap)?;
        let text = wrapped_float.replace_all(&format!("{value:#}\n"), "$1").into_owned();
        fs::write(self.staging.path().join(file), text).map_err(|error| about(file, error))
    }

    /// Adds the config, and moves all into place.
    pub fn finish(self, config: &Value) -> Result<()> {
        self.write_json(CONFIG, config)?;
        self.move_into_place()
    }

    /// Joins the safetensors files `parts` into the one file `name`, and moves only that into place.
    pub fn finish_as_one(
        self,
        parts: &[String],
        name: &OsStr,
        metadata: HashMap<String, String>,
    ) -> Result<()> {
        let whole = Self::create(&self.dir)?;
        // SAFETY: the parts are complete, and lie in a folder of this run's own.
        let map = |part| unsafe { Mmap::map(&File::open(self.staging.path().join(part))?) };
        let (parts, mut tensors) = (parts.iter().map(map).collect::<io::Result<Vec<_>>>()?, vec![]);
        for part in &parts {
            tensors.extend(SafeTensors::deserialize(part)?.tensors());
        }
        save(&whole.staging.path().join(name), tensors, metadata)?;
        whole.move_into_place()
    }

    /// If this fails, the finished work is kept.
    fn move_into_place(self) -> Result<()> {
        let staging = self.staging.keep();
        let moved = if self.exists {
            move_files(&staging, &self.dir)
        } else {
            fs::rename(&staging, &self.dir).map_err(Into::into)
        };
        moved.map_err(|error| {
            let (dir, staging) = (self.dir.display(), staging.display());
            about(format!("cannot fill {dir}; the files are in {staging}"), error)
        })
    }
}

fn save(
    path: &Path,
    tensors: Vec<(String, impl View)>,
    metadata: HashMap<String, String>,
) -> Result<()> {
    // safetensors would leave the file readable by its owner alone.
    let usual_permissions = File::create(path)?.metadata()?.permissions();
    safetensors::serialize_to_file(tensors, Some(metadata), path)
        .map_err(|error| about(path.display(), error))?;
    fs::set_permissions(path, usual_permissions)?;
    Ok(File::options().write(true).open(path)?.sync_all()?)
}

/// The config goes last, so that nothing loads from the folder before it is whole.
fn move_files(from: &Path, to: &Path) -> Result<()> {
    let mut names =
        from.read_dir()?.map(|entry| Ok(entry?.file_name())).collect::<Result<Vec<_>>>()?;
    names.sort_by_key(|name| name == CONFIG);
    if let Some(taken) = names.iter().find(|name| to.join(name).exists()) {
        bail!("{} has appeared there meanwhile", taken.display())
    }
    names.iter().try_for_each(|name| fs::rename(from.join(name), to.join(name)))?;
    Ok(fs::remove_dir(from)?)
}
