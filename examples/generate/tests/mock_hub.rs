//! A Hub on loopback that serves one small model, with the faults that a test asks for.

use crate::common::hub::{self, Settings};
use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use sha2::Digest;
use std::collections::BTreeMap;
use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use tempfile::TempDir;

pub const ID: &str = "owner/model";
const UNWANTED: [&str; 4] =
    ["consolidated.safetensors", "model.gguf", "onnx/config.json", "pytorch_model.bin"];

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Status(u16),
    /// A proxy's page, with the status 200.
    Page,
    /// An error in JSON, with the status 200 and the file's length.
    JsonError,
    FlippedBit,
    /// The answer to a request for a range begins at the file's start, and has the right length.
    WrongRange,
    IgnoredRange,
    /// The connection closes after half of the answer.
    Cut,
    StallInBody,
    StallBeforeHeaders,
}

#[derive(Default)]
pub struct State {
    pub commit: u8,
    pub files: BTreeMap<String, Vec<u8>>,
    /// Each applies, so many times, to the requests whose first line holds all of the words.
    faults: Vec<(Fault, [&'static str; 2], usize)>,
    /// The head of each request so far.
    requests: Vec<String>,
}

/// A server, and a cache for its client.
pub struct Hub {
    pub address: SocketAddr,
    pub home: TempDir,
    state: Arc<Mutex<State>>,
}

impl Hub {
    pub fn start() -> Result<Self> {
        let (model, mut state) = (super::model(json!({}))?, State::default());
        for name in ["config.json", "model.safetensors", "tokenizer.json"] {
            state.files.insert(name.into(), fs::read(model.path().join(name))?);
        }
        for name in ["modeling.py", "my notes.txt", "tiktoken.model"].into_iter().chain(UNWANTED) {
            state.files.insert(name.into(), name.repeat(100).into());
        }
        state.files.insert("__init__.py".into(), Vec::new());
        let (listener, state) = (TcpListener::bind("127.0.0.1:0")?, Arc::new(Mutex::new(state)));
        let (address, shared) = (listener.local_addr()?, state.clone());
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let state = shared.clone();
                std::thread::spawn(move || serve(stream, &state));
            }
        });
        Ok(Self { address, state, home: tempfile::tempdir()? })
    }

    pub fn snapshot(&self, variables: &[(&str, &str)]) -> Result<PathBuf> {
        let (home, endpoint) = (self.home.path().to_string_lossy(), self.endpoint());
        let variables = [variables, &[("HF_ENDPOINT", &endpoint), ("HF_HOME", &home)]].concat();
        let variable = |name: &str| Some(variables.iter().find(|pair| pair.0 == name)?.1.into());
        let mut settings = Settings::new(variable)?;
        settings.http = settings.http.no_proxy();
        Ok(hub::snapshot(ID, settings, |_| Ok(()))?.0)
    }

    pub fn endpoint(&self) -> String {
        format!("http://{}", self.address)
    }

    /// The model's folder in the cache.
    pub fn cache(&self) -> PathBuf {
        self.home.path().join("hub/models--owner--model")
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn fail(&self, fault: Fault, words: [&'static str; 2], times: usize) {
        self.state().faults.push((fault, words, times));
    }

    pub fn mend(&self) {
        self.state().faults.clear();
    }

    /// The requests since the last call.
    pub fn requests(&self) -> Vec<String> {
        std::mem::take(&mut self.state().requests)
    }

    /// `snapshot` must hold the wanted files and no others.
    pub fn ensure_whole(&self, snapshot: &Path) -> Result<()> {
        let files = &self.state().files;
        for (name, content) in files.iter().filter(|(name, _)| !UNWANTED.contains(&name.as_str())) {
            ensure!(
                fs::read(snapshot.join(name)).context(name.clone())? == *content,
                "{name} differs"
            );
        }
        ensure!(snapshot.read_dir()?.count() == files.len() - UNWANTED.len());
        Ok(())
    }

    /// Each blob must be a file of the model, under the name that Python gives it.
    pub fn ensure_sound_blobs(&self) -> Result<()> {
        for blob in self.cache().join("blobs").read_dir()? {
            let (blob, files) = (blob?, &self.state().files);
            let file =
                files.iter().find(|(name, content)| blob.file_name() == *etag(name, content));
            let content = fs::read(blob.path())?;
            ensure!(file.is_some_and(|file| *file.1 == content), "{blob:?} is damaged");
        }
        Ok(())
    }
}

fn hex(digest: &[u8]) -> String {
    digest.iter().fold(String::new(), |text, byte| format!("{text}{byte:02x}"))
}

fn git_oid(content: &[u8]) -> String {
    hex(&sha1::Sha1::digest([format!("blob {}\0", content.len()).as_bytes(), content].concat()))
}

fn is_large(name: &str) -> bool {
    name.ends_with(".safetensors")
}

pub fn etag(name: &str, content: &[u8]) -> String {
    if is_large(name) { hex(&sha2::Sha256::digest(content)) } else { git_oid(content) }
}

fn tree_entry((name, content): (&String, &Vec<u8>)) -> Value {
    let (hash, size) = (etag(name, content), content.len());
    let mut entry = json!({ "type": "file", "path": name, "size": size, "oid": hash });
    if is_large(name) {
        let pointer =
            format!("version https://git-lfs.github.com/spec/v1\noid sha256:{hash}\nsize {size}\n");
        entry["oid"] = git_oid(pointer.as_bytes()).into();
        entry["lfs"] = json!({ "oid": hash, "size": size, "pointerSize": pointer.len() });
    }
    entry
}

/// The status, the further headers and the body. Weights are behind a redirection, as on the Hub.
fn answer(state: &State, path: &str) -> (u16, String, Vec<u8>) {
    let name = path.rsplit('/').next().unwrap_or_default().replace("%20", " ");
    let ok = |body: Value| (200, String::new(), body.to_string().into());
    match state.files.get(&name) {
        _ if path == "/api/models/owner/model/revision/main" => {
            ok(json!({ "id": ID, "sha": format!("{:040}", state.commit) }))
        }
        _ if path.starts_with("/api/models/owner/model/tree/") => {
            ok(state.files.iter().map(tree_entry).collect())
        }
        Some(_) if is_large(&name) && path.contains("/resolve/") => {
            (302, format!("Location: /storage/{name}\r\n"), Vec::new())
        }
        Some(content) => (200, String::new(), content.clone()),
        None => (404, String::new(), Vec::new()),
    }
}

fn serve(mut stream: TcpStream, state: &Mutex<State>) -> io::Result<()> {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let head =
        lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n").to_lowercase();
    let first_line = head.lines().next().unwrap_or_default();
    let ((mut status, mut headers, mut body), fault) = {
        let mut state = state.lock().unwrap();
        state.requests.push(head.clone());
        let fault = state.faults.iter_mut().find_map(|(fault, words, times)| {
            let applies = *times > 0 && words.iter().all(|word| first_line.contains(word));
            *times -= usize::from(applies);
            applies.then_some(*fault)
        });
        (answer(&state, first_line.split(' ').nth(1).unwrap_or_default()), fault)
    };
    let range =
        head.split_once("range: bytes=").and_then(|(_, rest)| rest.split('-').next()?.parse().ok());
    if let (Some(asked), 200, false) = (range, status, matches!(fault, Some(Fault::IgnoredRange))) {
        let (size, start) =
            (body.len(), if let Some(Fault::WrongRange) = fault { 0 } else { asked });
        let end = start + size - asked;
        headers += &format!("Content-Range: bytes {start}-{}/{size}\r\n", end - 1);
        (status, body) = (206, body[start..end].into());
    }
    match fault {
        Some(Fault::Status(code)) => {
            (status, headers, body) =
                (code, "Retry-After: 1\r\n".into(), "<html>Error</html>".into())
        }
        Some(Fault::Page) => (status, body) = (200, "<html>Log in</html>".into()),
        Some(Fault::JsonError) => {
            let length = body.len();
            (status, body) = (200, r#"{"error": "Busy"}"#.into());
            body.resize(length, b' ');
        }
        Some(Fault::FlippedBit) => *body.last_mut().unwrap() ^= 1,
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
        stream.write_all(&body[..body.len() / (1 + usize::from(is_cut))])?;
    }
    if let Some(Fault::StallInBody) = fault {
        // This returns when the client gives up.
        stream.read(&mut [0]).map(drop)?;
    }
    Ok(())
}
