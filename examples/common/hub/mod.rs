//! Downloads a model into the Hugging Face cache that Python's tools use too.
//!
//! hf-hub makes the requests. Its own cache functions are not used, since they put a file in place
//! unchecked, and start a broken download afresh.

mod cache;
mod client;
mod listing;

use super::note;
use anyhow::{Context, Result, ensure};
use cache::Cache;
use candle_fp8::QuantConfig;
use client::Client;
pub use client::Settings;
use listing::{Entry, Listing, is_model_weights};
use std::fs;
use std::path::{Path, PathBuf};

/// How often one run takes up a download that broke off.
const RESUMPTIONS: usize = 4;

/// `model` if it is a folder, and otherwise the cached copy of the Hub's model of that id, with
/// what `read` makes of it. If `read` fails, no weights are downloaded.
pub fn folder_with<T>(model: &str, read: impl Fn(&Path) -> Result<T>) -> Result<(PathBuf, T)> {
    if Path::new(model).is_dir() {
        return Ok((model.into(), read(model.as_ref())?));
    }
    let is_name = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let is_id = model.splitn(2, '/').all(is_name) && !Path::new(model).exists();
    ensure!(is_id, "`{model}` is neither a folder nor a Hub id");
    snapshot(model, Settings::new(|name| std::env::var(name).ok())?, read)
}

/// A folder with all files of the model `id`. If the Hub fails, an earlier download will do,
/// provided that it is whole.
pub fn snapshot<T>(
    id: &str,
    settings: Settings,
    read: impl Fn(&Path) -> Result<T>,
) -> Result<(PathBuf, T)> {
    let cache = Cache::new(&settings.cache, id);
    let with_read = |dir: PathBuf| read(&dir).map(|found| (dir, found));
    let cached = cache.whole_snapshot();
    if settings.is_offline {
        let context = || format!("`{id}` is not wholly cached, and HF_HUB_OFFLINE is set");
        return with_read(cached.with_context(context)?);
    }
    // Nobody should wait for retries while there is a copy to use.
    let client = Client::new(id, settings, cached.is_err())?;
    download(&client, &cache, &read).unwrap_or_else(|error| match cached {
        Ok(snapshot) => {
            note!("Using the cached copy of `{id}`, since the Hub failed: {error:#}");
            with_read(snapshot)
        }
        Err(_) => Err(error.context(format!("`{id}` is not a folder, and its download failed"))),
    })
}

/// The outer error is a failed download, and the inner one a refused model.
fn download<T>(
    client: &Client,
    cache: &Cache,
    read: impl Fn(&Path) -> Result<T>,
) -> Result<Result<(PathBuf, T)>> {
    let listing = client.listing()?;
    let dir = cache.snapshot(&listing.commit);
    let fetch_all = |files: &[&Entry]| {
        files.iter().try_for_each(|file| {
            fetch(client, cache, &listing, file).with_context(|| file.name.clone())
        })
    };
    let (weights, others): (Vec<_>, Vec<_>) =
        listing.files.iter().partition(|file| is_model_weights(&file.name));
    cache.save_listing(&listing)?;
    fetch_all(&others)?;
    // With some weights and not all, the folder would look damaged.
    let mut found = None;
    if !weights.iter().any(|file| dir.join(&file.name).exists()) {
        match read(&dir).and_then(|found| Ok((found, QuantConfig::from_dir(&dir)?))) {
            Ok((early, _)) => found = Some(early),
            Err(refusal) => return Ok(Err(refusal)),
        }
    }
    fetch_all(&weights)?;
    cache.set_main(&listing.commit)?;
    Ok(found.map_or_else(|| read(&dir), Ok).map(|found| (dir, found)))
}

/// Puts `file` into its snapshot. Only bytes that have passed the check get where Python looks.
fn fetch(client: &Client, cache: &Cache, listing: &Listing, file: &Entry) -> Result<()> {
    let commit = &listing.commit;
    if cache.holds(commit, file)? {
        return Ok(());
    }
    let (partial, _lock) = cache.partial(file)?;
    if cache.link_blob(commit, file)? && cache.holds(commit, file)? {
        return Ok(());
    }
    let length = || fs::metadata(&partial).map_or(0, |metadata| metadata.len());
    let mut resumptions = 0;
    loop {
        let held = length();
        match client.receive(commit, file, &partial) {
            Err(_) if length() > held && resumptions < RESUMPTIONS => resumptions += 1,
            Err(error) => return Err(error),
            Ok(()) => match file.check(&partial)? {
                Ok(hash) => return cache.publish(commit, file, &partial, &hash),
                Err(damage) => {
                    fs::remove_file(&partial)?;
                    // After a resumption, the fault may lie in the old part or in the seam.
                    ensure!(held > 0, "the server sent a file with {damage}, which is discarded");
                }
            },
        }
    }
}
