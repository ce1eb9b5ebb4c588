//! hf-hub, set up by the environment variables of Python's `huggingface_hub`.

use super::listing::{Entry, Listing};
use crate::common::{note, progress_bar};
use anyhow::{Context, Result, bail};
use futures::TryStreamExt;
use hf_hub::{HFClient, HFError, HFRepository, RepoTypeModel};
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;
use tokio::runtime::Runtime;

/// The Hub counts requests over five minutes, so it never asks for a longer wait.
const LONGEST_WAIT: Duration = Duration::from_secs(300);

/// hf-hub reads some of these variables itself, but expands no `~` and has no timeout.
pub struct Settings {
    pub cache: PathBuf,
    pub is_offline: bool,
    pub http: reqwest::ClientBuilder,
    endpoint: String,
    token: Option<String>,
}

impl Settings {
    pub fn new(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let text = |name: &str| variable(name).filter(|value| !value.is_empty());
        let expand = |path: String| {
            let home = || std::env::home_dir()?.into_os_string().into_string().ok();
            PathBuf::from(&*shellexpand::full_with_context_no_errors(&path, home, &variable))
        };
        let path = |name: &str| text(name).map(expand);
        let is_on = |name| {
            text(name)
                .is_some_and(|value| matches!(&*value.to_lowercase(), "1" | "on" | "yes" | "true"))
        };
        let caches = path("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let home = path("HF_HOME").unwrap_or(caches.unwrap_or_default().join("huggingface"));
        let cache = path("HF_HUB_CACHE").or(path("HUGGINGFACE_HUB_CACHE"));
        let saved_token = fs::read_to_string(path("HF_TOKEN_PATH").unwrap_or(home.join("token")));
        let token = text("HF_TOKEN").or(saved_token.ok()).map(|token| token.trim().to_owned());

        let seconds = text("HF_HUB_DOWNLOAD_TIMEOUT").unwrap_or("15".into());
        let timeout = seconds.parse().ok().and_then(|s| Duration::try_from_secs_f32(s).ok());
        let timeout = timeout
            .with_context(|| format!("HF_HUB_DOWNLOAD_TIMEOUT is `{seconds}`; expected seconds"))?;
        Ok(Self {
            cache: cache.unwrap_or(home.join("hub")),
            is_offline: is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE"),
            http: reqwest::Client::builder()
                .user_agent(concat!("candle-fp8/", env!("CARGO_PKG_VERSION")))
                .connect_timeout(timeout)
                .read_timeout(timeout),
            endpoint: text("HF_ENDPOINT").unwrap_or("https://huggingface.co".into()),
            token: token
                .filter(|token| !token.is_empty() && !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
        })
    }
}

/// The requests for one model.
pub struct Client {
    repository: HFRepository<RepoTypeModel>,
    runtime: Runtime,
    retries: bool,
}

impl Client {
    pub fn new(id: &str, settings: Settings, retries: bool) -> Result<Self> {
        let Settings { http, endpoint, token, .. } = settings;
        let mut builder = HFClient::builder().client(http.build()?).endpoint(&endpoint);
        if let Some(token) = token {
            builder = builder.token(token);
        }
        if !retries {
            builder = builder.retry_max_attempts(0);
        }
        let client =
            builder.build().with_context(|| format!("cannot use the Hub at {endpoint}"))?;
        let (owner, name) = hf_hub::split_id(id);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(Self { repository: client.model(owner, name), runtime, retries })
    }

    /// The files of the latest commit.
    pub fn listing(&self) -> Result<Listing> {
        let info = self.request(async || self.repository.info().revision("main").send().await)?;
        let commit = info.sha.context("the Hub named no commit")?;
        let tree = self.request(async || {
            self.repository
                .list_tree()
                .revision(&commit)
                .recursive(true)
                .send()?
                .try_collect()
                .await
        })?;
        Listing::new(commit, tree)
    }

    /// Appends to `partial` what it lacks of `file`, or whatever the server sends for that.
    pub fn receive(&self, commit: &str, file: &Entry, partial: &Path) -> Result<()> {
        let mut output = File::options().create(true).append(true).open(partial)?;
        let held = output.metadata()?.len();
        if held >= file.size {
            return Ok(());
        }
        let (_, mut stream) = self.request(async || {
            let request = self.repository.download_file_stream().filename(&file.name);
            request.revision(commit).maybe_range((held > 0).then_some(held..file.size)).send().await
        })?;
        let bar = progress_bar(file.size, "{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left")?;
        let bar = bar.with_message(file.name.clone()).with_position(held);
        while bar.position() <= file.size {
            let next = self.runtime.block_on(stream.try_next());
            let next = next.context("the download broke off; the next run resumes it")?;
            let Some(bytes) = next else { break };
            output.write_all(&bytes)?;
            bar.inc(bytes.len() as u64);
        }
        Ok(output.sync_all()?)
    }

    /// hf-hub retries for a few seconds, whatever wait the server asks for.
    fn request<T>(&self, send: impl AsyncFn() -> Result<T, HFError>) -> Result<T> {
        let mut answer = self.runtime.block_on(send());
        if let Err(HFError::RateLimited { retry_after: Some(wait), .. }) = answer
            && self.retries
            && wait <= LONGEST_WAIT
        {
            note!("The Hub asks for a wait of {} s", wait.as_secs());
            std::thread::sleep(wait);
            answer = self.runtime.block_on(send());
        }
        match answer {
            Err(error @ (HFError::AuthRequired { .. } | HFError::Forbidden { .. })) => {
                bail!("the model does not exist, or needs an HF_TOKEN with access to it: {error}")
            }
            answer => Ok(answer?),
        }
    }
}
