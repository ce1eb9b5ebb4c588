//! Which files of a model are taken, and how each is checked against what the Hub lists.

use crate::common::files::is_weights;
use anyhow::{Result, ensure};
use hf_hub::repository::RepoTreeEntry;
use serde::{Deserialize, Serialize};
use sha1::Sha1;
use sha2::{Digest, Sha256};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Component, Path};

/// The wanted files of one commit.
#[derive(Deserialize, Serialize)]
pub struct Listing {
    pub commit: String,
    pub files: Vec<Entry>,
}

#[derive(Deserialize, Serialize)]
pub struct Entry {
    pub name: String,
    pub size: u64,
    /// Git's hash of the file or, for a file in Git LFS, of the pointer that holds its SHA-256.
    pub oid: String,
    /// Whether the file is in Git LFS, and so goes by its SHA-256.
    pub is_large: bool,
}

impl Listing {
    pub fn new(commit: String, tree: Vec<RepoTreeEntry>) -> Result<Self> {
        let files = tree.into_iter().filter_map(|entry| match entry {
            RepoTreeEntry::File { path: name, size, oid, lfs, .. } if is_wanted(&name) => {
                Some(Entry { name, size, oid, is_large: lfs.is_some() })
            }
            _ => None,
        });
        let files: Vec<_> = files.collect();
        // These become paths, and must not lead out of the cache.
        for hash in files.iter().map(|file| &file.oid).chain([&commit]) {
            ensure!(is_hash(hash), "the Hub gave the hash `{hash}`; expected hexadecimal digits");
        }
        for Entry { name, .. } in &files {
            let is_inside =
                Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
            ensure!(is_inside, "the Hub gave the name `{name}`; expected a relative path");
        }
        let has_weights = files.iter().any(|file| file.name.ends_with(".safetensors"));
        ensure!(has_weights, "it has no safetensors files");
        Ok(Self { commit, files })
    }
}

/// One copy of the weights, all else at the top, and the code and templates of subfolders.
fn is_wanted(file: &str) -> bool {
    if file.contains('/') {
        return file.ends_with(".py") || file.ends_with(".jinja");
    }
    let is_the_copy = file.contains(".safetensors") && !file.starts_with("consolidated");
    !file.starts_with('.') && (is_the_copy || !is_model_weights(file))
}

/// A PEFT adapter does not count: it comes with the small files, so that the library sees it.
pub fn is_model_weights(file: &str) -> bool {
    is_weights(file) && !file.starts_with("adapter_model.")
}

pub fn is_hash(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

impl Entry {
    /// Whether this file's content has `hash`, the name of a blob in the cache.
    ///
    /// hf-hub drops the SHA-256 from the Hub's list, so it is checked through the pointer.
    pub fn has_hash(&self, hash: &str) -> bool {
        let size = self.size;
        let pointer =
            format!("version https://git-lfs.github.com/spec/v1\noid sha256:{hash}\nsize {size}\n");
        let pointer_oid =
            || hex(&git_hasher(pointer.len() as u64).chain_update(&pointer).finalize());
        hash == self.oid || self.is_large && pointer_oid() == self.oid
    }

    /// The hash of the file at `path` if it is this one, and otherwise how it differs.
    pub fn check(&self, path: &Path) -> Result<Result<String, String>> {
        let file = File::open(path)?;
        let size = file.metadata()?.len();
        if size != self.size {
            return Ok(Err(format!("{size} bytes where the Hub lists {}", self.size)));
        }
        let (kind, hash) = match self.is_large {
            true => ("SHA-256", self.digest(Sha256::new(), file)?),
            false => ("Git hash", self.digest(git_hasher(size), file)?),
        };
        let damage = || format!("another {kind} than the Hub lists");
        Ok(self.has_hash(&hash).then_some(hash).ok_or_else(damage))
    }

    fn digest(&self, mut hasher: impl Digest, file: File) -> Result<String> {
        let bar = crate::common::progress_bar(self.size, "Checking {msg} {wide_bar}")?;
        let bar = bar.with_message(self.name.clone());
        let mut reader = BufReader::with_capacity(1 << 20, bar.wrap_read(file));
        while let bytes @ [_, ..] = reader.fill_buf()? {
            hasher.update(bytes);
            let length = bytes.len();
            reader.consume(length);
        }
        Ok(hex(&hasher.finalize()))
    }
}

fn git_hasher(size: u64) -> Sha1 {
    Sha1::new_with_prefix(format!("blob {size}\0"))
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
