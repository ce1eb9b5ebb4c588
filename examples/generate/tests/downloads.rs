//! The Hub client, against a server on loopback that each test starts.

use crate::common::hub::Repository;
use anyhow::{Context, Result, ensure};
use serde_json::json;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use tempfile::TempDir;

const WANTED: [&str; 6] = [
    "config.json",
    "model.safetensors",
    "modeling.py",
    "my notes.txt",
    "tokenizer.json",
    "tiktoken.model",
];
const UNWANTED: [&str; 4] =
    ["consolidated.safetensors", "model.gguf", "onnx/config.json", "pytorch_model.bin"];

#[derive(Clone, Copy, Debug)]
enum Fault {
    Status(u16),
    /// A proxy's page, with the status 200.
    Page,
    /// The connection closes after half of the file.
    Cut,
    StallInBody,
    StallBeforeHeaders,
}

#[derive(Default)]
struct State {
    commit: u8,
    /// It applies to the requests whose first line holds all of these words.
    fault: Option<(Fault, [&'static str; 2])>,
    /// The head of each request so far.
    requests: Vec<String>,
}

/// A server, and a cache for its client.
struct Hub {
    endpoint: String,
    state: Arc<Mutex<State>>,
    home: TempDir,
}

fn content(file: &str) -> String {
    file.repeat(100)
}

/// Weights are behind a redirection, as on the real Hub.
fn serve(mut stream: TcpStream, state: &Mutex<State>) -> std::io::Result<()> {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let head =
        lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n").to_lowercase();
    let first_line = head.lines().next().unwrap_or_default();
    let path = first_line.split(' ').nth(1).unwrap_or_default();
    let file = path.rsplit('/').next().unwrap_or_default().replace("%20", " ");
    let (commit, fault) = {
        let mut state = state.lock().unwrap();
        state.requests.push(head.clone());
        let applies =
            |(_, words): &(_, [&str; 2])| words.iter().all(|word| first_line.contains(word));
        (format!("{:040}", state.commit), state.fault.filter(applies).map(|(fault, _)| fault))
    };
    let (mut status, mut body) = (200, content(&file));
    let mut headers = format!("ETag: \"{}\"\r\n", file.replace(' ', ""));
    let range =
        head.split_once("range: bytes=").and_then(|(_, rest)| rest.split('-').next()?.parse().ok());
    if path.starts_with("/api/models/owner/model/") {
        let siblings = WANTED.iter().chain(&UNWANTED).map(|file| json!({ "rfilename": file }));
        body = json!({ "sha": commit, "siblings": Vec::from_iter(siblings) }).to_string();
    } else if path.contains("/resolve/") && file.ends_with(".safetensors") {
        headers = format!(
            "Location: /storage/{file}\r\nX-Linked-{headers}X-Linked-Size: {}\r\n",
            body.len()
        );
        (status, body) = (302, String::new());
    } else if let Some(start) = range {
        (status, body) = (206, body.split_off(start));
    }
    match fault {
        Some(Fault::Status(code)) => (status, body) = (code, "<html>Error</html>".into()),
        Some(Fault::Page) => (status, body) = (200, "<html>Log in</html>".into()),
        Some(Fault::StallBeforeHeaders) => return stream.read(&mut [0]).map(drop),
        _ => {}
    }
    write!(
        stream,
        "HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {}\r\n{headers}\r\n",
        body.len()
    )?;
    if !first_line.starts_with("head") {
        let is_cut = matches!(fault, Some(Fault::Cut | Fault::StallInBody));
        stream.write_all(&body.as_bytes()[..body.len() / (1 + usize::from(is_cut))])?;
    }
    if let Some(Fault::StallInBody) = fault {
        // This returns when the client gives up.
        stream.read(&mut [0]).map(drop)?;
    }
    Ok(())
}

impl Hub {
    fn start() -> Result<Self> {
        let (listener, state) = (TcpListener::bind("127.0.0.1:0")?, Arc::<Mutex<State>>::default());
        let (endpoint, shared) = (format!("http://{}", listener.local_addr()?), state.clone());
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                serve(stream, &shared).ok();
            }
        });
        Ok(Self { endpoint, state, home: tempfile::tempdir()? })
    }

    fn snapshot(&self, variables: &[(&str, &str)]) -> Result<PathBuf> {
        let home = self.home.path().to_string_lossy();
        let variables =
            [variables, &[("HF_ENDPOINT", &self.endpoint), ("HF_HOME", &home)]].concat();
        let variable = |name: &str| Some(variables.iter().find(|pair| pair.0 == name)?.1.into());
        Repository::new("owner/model", variable, None)?.snapshot()
    }

    fn set_fault(&self, fault: Option<(Fault, [&'static str; 2])>) {
        self.state.lock().unwrap().fault = fault;
    }

    /// The requests since the last call.
    fn requests(&self) -> Vec<String> {
        std::mem::take(&mut self.state.lock().unwrap().requests)
    }
}

fn ensure_whole(snapshot: &Path) -> Result<()> {
    for file in WANTED {
        ensure!(
            fs::read_to_string(snapshot.join(file)).context(file)? == content(file),
            "{file} differs"
        );
    }
    ensure!(snapshot.read_dir()?.count() == WANTED.len());
    Ok(())
}

#[test]
fn files_are_fetched_once_into_pythons_layout() -> Result<()> {
    let hub = Hub::start()?;
    let snapshot = hub.snapshot(&[("HF_TOKEN", "secret")])?;
    ensure_whole(&snapshot)?;
    let repository = hub.home.path().join("hub/models--owner--model");
    ensure!(
        snapshot
            == repository.join("snapshots").join(fs::read_to_string(repository.join("refs/main"))?)
    );
    ensure!(hub.requests().iter().all(|head| head.contains("bearer secret")));

    hub.state.lock().unwrap().commit = 1;
    let next = hub.snapshot(&[])?;
    ensure!(
        next != snapshot
            && hub.requests().iter().filter(|head| head.starts_with("get")).count() == 1
    );
    ensure_whole(&next)
}

#[test]
fn a_failed_download_is_an_error_and_spoils_no_later_run() -> Result<()> {
    let statuses = [401, 403, 404, 500, 503].map(Fault::Status);
    for fault in statuses.into_iter().chain([Fault::Page, Fault::Cut]) {
        for file in ["tokenizer.json", "storage/model.safetensors"] {
            let hub = Hub::start()?;
            hub.set_fault(Some((fault, ["get", file])));
            let error =
                hub.snapshot(&[]).err().with_context(|| format!("{fault:?} was no error"))?;
            ensure!(
                format!("{error:#}").contains(file.trim_start_matches("storage/")),
                "{error:#}"
            );
            // What has come is no model, offline or when the Hub is down.
            ensure!(hub.snapshot(&[("HF_HUB_OFFLINE", "1")]).is_err());
            hub.set_fault(Some((Fault::Status(503), ["", ""])));
            ensure!(hub.snapshot(&[]).is_err());
            hub.set_fault(None);
            ensure_whole(&hub.snapshot(&[])?)?;
            let has_resumed = hub.requests().iter().any(|head| head.contains("range:"));
            ensure!(has_resumed == matches!(fault, Fault::Cut), "{fault:?}");
        }
    }
    Ok(())
}

#[test]
fn a_stalled_server_is_given_up() -> Result<()> {
    for fault in
        [(Fault::StallBeforeHeaders, ["get", "/api/"]), (Fault::StallInBody, ["get", "/storage/"])]
    {
        let hub = Hub::start()?;
        hub.set_fault(Some(fault));
        let error =
            hub.snapshot(&[("HF_HUB_DOWNLOAD_TIMEOUT", "0.3")]).err().context("no error")?;
        ensure!(format!("{error:#}").contains("timeout"), "{error:#}");
    }
    Ok(())
}

#[test]
fn a_whole_snapshot_serves_offline_and_when_the_hub_is_down() -> Result<()> {
    let hub = Hub::start()?;
    ensure!(hub.snapshot(&[("HF_HUB_OFFLINE", "true")]).is_err() && hub.requests().is_empty());
    let snapshot = hub.snapshot(&[("HF_HUB_OFFLINE", "0")])?;
    hub.requests();
    for value in ["1", "true", "True", "YES", "on"] {
        ensure!(
            hub.snapshot(&[("HF_HUB_OFFLINE", value)])? == snapshot && hub.requests().is_empty()
        );
    }
    hub.set_fault(Some((Fault::Status(503), ["", ""])));
    ensure!(hub.snapshot(&[])? == snapshot);
    fs::remove_file(snapshot.join("modeling.py"))?;
    ensure!(hub.snapshot(&[]).is_err());
    Ok(())
}

#[test]
fn another_programs_snapshot_serves_offline_if_it_has_a_tokenizer() -> Result<()> {
    let hub = Hub::start()?;
    let repository = hub.home.path().join("hub/models--owner--model");
    let snapshot = repository.join("snapshots/abc");
    fs::create_dir_all(&snapshot)?;
    fs::create_dir(repository.join("refs"))?;
    fs::write(repository.join("refs/main"), "abc")?;
    for file in ["config.json", "model.safetensors", "tokenizer.json"] {
        ensure!(hub.snapshot(&[("HF_HUB_OFFLINE", "1")]).is_err(), "it serves without {file}");
        fs::write(snapshot.join(file), "{}")?;
    }
    ensure!(hub.snapshot(&[("HF_HUB_OFFLINE", "1")])? == snapshot);
    Ok(())
}
