//! One model's part of the cache.
//!
//! As in Python's, `snapshots/COMMIT/NAME` links to `blobs/HASH`. `candle-fp8/` holds what is only
//! ours: each commit's listing, unfinished downloads, and which files have been checked.

use super::listing::{Entry, Listing, is_hash};
use crate::common::{note, open};
use anyhow::{Context, Result, ensure};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

pub struct Cache {
    dir: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn new(root: &Path, id: &str) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        Self { locks: root.join(".locks").join(&name), dir: root.join(name) }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.dir.join("snapshots").join(commit)
    }

    /// The snapshot of the last download, if no file of it is missing or damaged.
    pub fn whole_snapshot(&self) -> Result<PathBuf> {
        let commit = fs::read_to_string(self.dir.join("refs/main")).context("no download ended")?;
        let (commit, snapshot) = (commit.trim(), self.snapshot(commit.trim()));
        let listing = fs::read(self.ours(commit, "json"));
        let files = match &listing {
            Ok(listing) => serde_json::from_slice::<Listing>(listing)?.files,
            Err(_) => unlisted_files(&snapshot)?,
        };
        for file in &files {
            ensure!(self.holds(commit, file)?, "{} is missing or damaged", file.name);
        }
        if listing.is_err() {
            // Only the checkpoint itself can then tell whether all of its weights are there.
            open(&snapshot)?;
        }
        Ok(snapshot)
    }

    pub fn save_listing(&self, listing: &Listing) -> Result<()> {
        write_whole(&self.ours(&listing.commit, "json"), &serde_json::to_string(listing)?)
    }

    pub fn set_main(&self, commit: &str) -> Result<()> {
        write_whole(&self.dir.join("refs/main"), commit)
    }

    /// Whether the snapshot has `file` unharmed. A damaged copy is removed.
    pub fn holds(&self, commit: &str, file: &Entry) -> Result<bool> {
        let path = self.snapshot(commit).join(&file.name);
        let Ok(stamp) = stamp(&path) else { return Ok(false) };
        let checked = self.ours(&file.oid, "checked");
        if fs::read_to_string(&checked).is_ok_and(|old| old == stamp) {
            return Ok(true);
        }
        let Err(damage) = file.check(&path)? else {
            // A cache that is read-only is checked on every run.
            write_whole(&checked, &stamp).ok();
            return Ok(true);
        };
        note!("{} has {damage}, and is removed from the cache", path.display());
        if let Some(hash) = linked_hash(&path).filter(|hash| file.has_hash(hash)) {
            fs::remove_file(self.dir.join("blobs").join(hash))?;
        }
        fs::remove_file(path)?;
        Ok(false)
    }

    /// Where `file` is downloaded to, and a lock that keeps other processes from it.
    pub fn partial(&self, file: &Entry) -> Result<(PathBuf, File)> {
        let partial = self.ours(&file.oid, "incomplete");
        with_parent(&partial)?;
        Ok((partial, self.lock(&format!("candle-fp8-{}", file.oid))?))
    }

    /// Makes the checked file at `partial` the blob `hash`, and part of the snapshot.
    pub fn publish(&self, commit: &str, file: &Entry, partial: &Path, hash: &str) -> Result<()> {
        let (blob, _lock) = (self.dir.join("blobs").join(hash), self.lock(hash)?);
        fs::rename(partial, with_parent(&blob)?)?;
        // Another program's unfinished download is of no more use.
        fs::remove_file(blob.with_extension("incomplete")).ok();
        write_whole(&self.ours(&file.oid, "checked"), &stamp(&blob)?)?;
        self.link(commit, file, hash)
    }

    /// Links `file` to a blob that is there already, as from another commit, if there is one.
    pub fn link_blob(&self, commit: &str, file: &Entry) -> Result<bool> {
        let blobs = fs::read_dir(self.dir.join("blobs")).into_iter().flatten().flatten();
        let mut hashes = blobs.filter_map(|blob| blob.file_name().into_string().ok());
        let Some(hash) = hashes.find(|hash| file.has_hash(hash)) else { return Ok(false) };
        self.link(commit, file, &hash).map(|()| true)
    }

    fn link(&self, commit: &str, file: &Entry, hash: &str) -> Result<()> {
        let link = self.snapshot(commit).join(&file.name);
        if !with_parent(&link)?.exists() {
            // What is there, if anything, is a link whose blob was deleted.
            fs::remove_file(&link).ok();
            #[cfg(unix)]
            std::os::unix::fs::symlink(
                "../".repeat(2 + file.name.matches('/').count()) + "blobs/" + hash,
                link,
            )?;
            #[cfg(not(unix))]
            fs::hard_link(self.dir.join("blobs").join(hash), link)?;
        }
        Ok(())
    }

    fn lock(&self, name: &str) -> Result<File> {
        let lock = File::create(with_parent(&self.locks.join(format!("{name}.lock")))?)?;
        lock.lock()?;
        Ok(lock)
    }

    fn ours(&self, hash: &str, kind: &str) -> PathBuf {
        self.dir.join(format!("candle-fp8/{hash}.{kind}"))
    }
}

/// Another program made this snapshot, and may have fetched only what it needed. Gives the files
/// that can be checked against the names of their blobs.
fn unlisted_files(snapshot: &Path) -> Result<Vec<Entry>> {
    for file in ["config.json", "tokenizer.json"].map(|file| snapshot.join(file)) {
        ensure!(file.exists(), "{} is missing", file.display());
    }
    let files = snapshot.read_dir()?.flatten().filter_map(|file| {
        let (oid, size) = (linked_hash(&file.path())?, file.path().metadata().ok()?.len());
        Some(Entry {
            name: file.file_name().into_string().ok()?,
            size,
            is_large: oid.len() == 64,
            oid,
        })
    });
    Ok(files.collect())
}

fn linked_hash(link: &Path) -> Option<String> {
    let blob = link.read_link().ok()?;
    Some(blob.file_name()?.to_str().filter(|name| is_hash(name))?.into())
}

/// This changes when a file is written to.
fn stamp(path: &Path) -> Result<String> {
    let metadata = path.metadata()?;
    let time = metadata.modified()?.duration_since(std::time::UNIX_EPOCH).unwrap_or_default();
    Ok(format!("{} {}", metadata.len(), time.as_nanos()))
}

fn with_parent(path: &Path) -> Result<&Path> {
    let parent = path.parent().unwrap_or(path);
    fs::create_dir_all(parent).with_context(|| format!("cannot make {}", parent.display()))?;
    Ok(path)
}

/// Other processes see the old text or the new, and never a part.
fn write_whole(path: &Path, text: &str) -> Result<()> {
    if fs::read_to_string(path).ok().as_deref() != Some(text) {
        let draft = with_parent(path)?.with_extension(std::process::id().to_string());
        fs::write(&draft, text)?;
        fs::rename(draft, path)?;
    }
    Ok(())
}
