//! Downloads a model into the Hugging Face cache that Python's tools use too.
//!
//! The hf-hub crate does not serve: 1.0 doubles the first build, and 0.5 has no timeouts and does
//! not trust the system's certificates.

use super::files::is_weights;
use super::note;
use anyhow::{Context, Result, bail, ensure};
use candle_fp8::Checkpoint;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use std::fs::{self, File};
use std::io::{self, Seek};
use std::path::{Component, Path, PathBuf};
use std::time::Duration;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, Proxy, RequestBuilder};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

/// `model` if it is a folder, and otherwise the cached copy of the Hub's model of that id.
pub fn folder(model: &str) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        return Ok(model.into());
    }
    let is_name = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let is_id = model.splitn(2, '/').all(is_name) && !Path::new(model).exists();
    ensure!(is_id, "`{model}` is neither a folder nor a Hub id");
    Repository::new(model, |name| std::env::var(name).ok(), Proxy::try_from_env())?.snapshot()
}

/// The same, and what `read` makes of it.
pub fn folder_with<T>(model: &str, read: impl Fn(&Path) -> Result<T>) -> Result<(PathBuf, T)> {
    let dir = folder(model)?;
    read(&dir).map(|found| (dir, found))
}

/// One model, on the Hub and in the cache.
pub struct Repository {
    id: String,
    endpoint: String,
    token: Option<String>,
    is_offline: bool,
    agent: Agent,
    dir: PathBuf,
    locks: PathBuf,
}

/// The Hub's description of a model's latest commit.
#[derive(Deserialize)]
struct Revision {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

impl Repository {
    /// `variable` looks up the environment variables of Python's `huggingface_hub`.
    pub fn new(
        id: &str,
        variable: impl Fn(&str) -> Option<String>,
        proxy: Option<Proxy>,
    ) -> Result<Self> {
        let text = |name: &str| variable(name).filter(|value| !value.is_empty());
        let path = |name: &str| text(name).map(PathBuf::from);
        let is_on = |name| {
            text(name)
                .is_some_and(|value| matches!(&*value.to_lowercase(), "1" | "on" | "yes" | "true"))
        };
        let caches = path("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let home = path("HF_HOME").unwrap_or(caches.unwrap_or_default().join("huggingface"));
        let cache = path("HF_HUB_CACHE").or(path("HUGGINGFACE_HUB_CACHE"));
        let cache = cache.unwrap_or(home.join("hub"));
        let saved_token = fs::read_to_string(path("HF_TOKEN_PATH").unwrap_or(home.join("token")));
        let token = text("HF_TOKEN").or(saved_token.ok()).map(|token| token.trim().to_owned());

        let seconds = text("HF_HUB_DOWNLOAD_TIMEOUT").unwrap_or("15".into());
        let timeout = seconds.parse().ok().and_then(|s| Duration::try_from_secs_f32(s).ok());
        ensure!(timeout.is_some(), "HF_HUB_DOWNLOAD_TIMEOUT is `{seconds}`; expected seconds");
        #[allow(
            deprecated,
            reason = "ring lacks post-quantum keys, but aws-lc takes minutes to build"
        )]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(provider.into());
        let agent = Agent::config_builder()
            .tls_config(tls.build())
            .proxy(proxy)
            .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost)
            .timeout_resolve(timeout)
            .timeout_connect(timeout)
            .timeout_per_read(timeout);

        let name = format!("models--{}", id.replace('/', "--"));
        let endpoint = text("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        Ok(Self {
            id: id.into(),
            endpoint: endpoint.trim_end_matches('/').into(),
            token: token
                .filter(|token| !token.is_empty() && !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
            is_offline: is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE"),
            agent: agent.build().into(),
            locks: cache.join(".locks").join(&name),
            dir: cache.join(name),
        })
    }

    /// A folder with all of the model's files. If the Hub fails, an earlier download will do,
    /// provided that it is whole.
    pub fn snapshot(&self) -> Result<PathBuf> {
        let id = &self.id;
        if self.is_offline {
            let context = || format!("`{id}` is not wholly cached, and HF_HUB_OFFLINE is set");
            return self.cached().with_context(context);
        }
        self.download().or_else(|error| match self.cached() {
            Ok(snapshot) => {
                note!("Using the cached copy of `{id}`, since the Hub failed: {error:#}");
                Ok(snapshot)
            }
            Err(_) => {
                Err(error.context(format!("`{id}` is not a folder, and its download failed")))
            }
        })
    }

    fn cached(&self) -> Result<PathBuf> {
        let commit = fs::read_to_string(self.dir.join("refs/main")).context("no download ended")?;
        let snapshot = self.dir.join("snapshots").join(commit.trim());
        let needed = match fs::read_to_string(self.listing(commit.trim())) {
            Ok(listing) => listing.lines().map(|file| snapshot.join(file)).collect(),
            // Another program made this snapshot, and may have fetched only what it needed.
            Err(_) => {
                let mut files = Checkpoint::files(&snapshot)?;
                files.extend(["config.json", "tokenizer.json"].map(|file| snapshot.join(file)));
                files
            }
        };
        match needed.iter().find(|file| !file.exists()) {
            Some(missing) => bail!("{} is missing", missing.display()),
            None => Ok(snapshot),
        }
    }

    /// The file that lists what a whole snapshot of `commit` holds.
    fn listing(&self, commit: &str) -> PathBuf {
        self.dir.join("candle-fp8").join(commit)
    }

    fn download(&self) -> Result<PathBuf> {
        let url = format!("{}/api/models/{}/revision/main", self.endpoint, self.id);
        let answer = self.send(self.agent.get(&url))?.into_body().read_to_vec()?;
        let Revision { sha: commit, siblings } = serde_json::from_slice(&answer)
            .with_context(|| format!("{url} gave no list of files"))?;
        let files: Vec<_> =
            siblings.iter().map(|file| &*file.rfilename).filter(is_wanted).collect();
        ensure!(
            files.iter().any(|file| file.ends_with(".safetensors")),
            "it has no safetensors files"
        );

        let snapshot = self.dir.join("snapshots").join(relative(&commit)?);
        write_whole(&self.listing(&commit), &files.join("\n"))?;
        for file in files {
            let link = snapshot.join(relative(file)?);
            if !link.exists() {
                self.fetch(&commit, file, &link).with_context(|| file.to_owned())?;
            }
        }
        write_whole(&self.dir.join("refs/main"), &commit)?;
        Ok(snapshot)
    }

    /// Makes `link` point to the content of `file`, which commits share under the name of its ETag.
    fn fetch(&self, commit: &str, file: &str, link: &Path) -> Result<()> {
        let path = utf8_percent_encode(file, ESCAPED);
        let url = format!("{}/{}/resolve/{commit}/{path}", self.endpoint, self.id);
        let (etag, size) = self.etag_and_size(&url)?;
        let blob = self.dir.join("blobs").join(relative(&etag)?);
        let lock = File::create(with_parent(&self.locks.join(format!("{etag}.lock")))?)?;
        lock.lock()?;
        if !blob.exists() {
            let partial = self.dir.join(format!("blobs/{etag}.incomplete"));
            self.receive(&url, file, size, with_parent(&partial)?)?;
            fs::rename(partial, &blob)?;
        }
        if !with_parent(link)?.exists() {
            // What is there, if anything, is a link whose blob was deleted.
            fs::remove_file(link).ok();
            #[cfg(unix)]
            std::os::unix::fs::symlink(
                "../".repeat(2 + file.matches('/').count()) + "blobs/" + &etag,
                link,
            )?;
            #[cfg(not(unix))]
            fs::hard_link(blob, link)?;
        }
        Ok(())
    }

    /// The Hub states these itself before it sends the client on to a storage server.
    fn etag_and_size(&self, url: &str) -> Result<(String, u64)> {
        let mut head = self.send(self.agent.head(url).config().max_redirects(0).build())?;
        if head.status().is_redirection() && !head.headers().contains_key("x-linked-size") {
            head = self.send(self.agent.head(url))?;
        }
        let header = |names: [&str; 2]| {
            let value = names.iter().find_map(|&name| head.headers().get(name)?.to_str().ok());
            value.with_context(|| format!("the Hub's answer has no `{}`", names[1]))
        };
        let etag = header(["x-linked-etag", "etag"])?.trim_start_matches("W/").trim_matches('"');
        Ok((etag.into(), header(["x-linked-size", "content-length"])?.parse()?))
    }

    /// Completes `partial`, which may hold the start of the file from an earlier run.
    fn receive(&self, url: &str, name: &str, size: u64, partial: &Path) -> Result<()> {
        let mut file = File::options().create(true).write(true).truncate(false).open(partial)?;
        let mut request = self.agent.get(url);
        let held = file.metadata()?.len();
        if (1..size).contains(&held) {
            request = request.header("Range", format!("bytes={held}-"));
        }
        let response = self.send(request)?;
        let start = if response.status() == StatusCode::PARTIAL_CONTENT { held } else { 0 };
        let mut body = response.into_body();
        let fits = body.content_length().is_none_or(|length| start + length == size);
        let is_page = body.mime_type() == Some("text/html") && !name.ends_with(".html");
        ensure!(fits && !is_page, "the server sent something else than this file of {size} bytes");

        file.set_len(start)?;
        file.seek(io::SeekFrom::End(0))?;
        let bar = super::progress_bar(size, "{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left")?;
        let bar = bar.with_message(name.to_owned()).with_position(start);
        let copied = io::copy(&mut bar.wrap_read(body.as_reader()), &mut file);
        let received = start + copied.context("the download broke off; the next run resumes it")?;
        ensure!(received == size, "the server sent {received} bytes; expected {size}");
        Ok(file.sync_all()?)
    }

    fn send(&self, mut request: RequestBuilder<WithoutBody>) -> Result<Response<Body>> {
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        match request.call() {
            Err(ureq::Error::StatusCode(status @ (401 | 403))) => bail!(
                "HTTP status {status}: the model does not exist, or needs an HF_TOKEN with access to it"
            ),
            response => Ok(response?),
        }
    }
}

/// One copy of the weights, all else at the top, and the code and templates of subfolders.
fn is_wanted(file: &&str) -> bool {
    if file.contains('/') {
        return file.ends_with(".py") || file.ends_with(".jinja");
    }
    let is_the_copy = file.contains(".safetensors") && !file.starts_with("consolidated");
    !file.starts_with('.') && (is_the_copy || !is_weights(file))
}

/// Refuses a name from the server that would lead out of the cache.
fn relative(name: &str) -> Result<&Path> {
    let is_inside = Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
    ensure!(
        is_inside && !name.is_empty(),
        "the Hub gave the name `{name}`; expected a relative path"
    );
    Ok(Path::new(name))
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
