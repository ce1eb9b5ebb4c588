//! Downloads from a mock of the Hub.

use super::mock_hub::{Fault, Hub, ID, etag};
use crate::{Args, run};
use anyhow::{Context, Result, ensure};
use clap::Parser;
use serde_json::{Value, json};
use std::fs;
use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::sync::mpsc;

const ALWAYS: usize = usize::MAX;
const WEIGHTS: [&str; 2] = ["get", "/storage/model.safetensors"];
const TOKENIZER: [&str; 2] = ["get", "/tokenizer.json"];
const OFFLINE: &[(&str, &str)] = &[("HF_HUB_OFFLINE", "1")];

fn failure(hub: &Hub, variables: &[(&str, &str)]) -> Result<String> {
    Ok(format!("{:#}", hub.snapshot(variables).err().context("no error")?))
}

#[test]
fn files_are_fetched_once_into_pythons_layout() -> Result<()> {
    let hub = Hub::start()?;
    let snapshot = hub.snapshot(&[("HF_TOKEN", "secret")])?;
    hub.ensure_whole(&snapshot)?;
    hub.ensure_sound_blobs()?;
    let commit = fs::read_to_string(hub.cache().join("refs/main"))?;
    ensure!(snapshot == hub.cache().join("snapshots").join(commit));
    ensure!(hub.requests().iter().all(|head| head.contains("bearer secret")));

    hub.state().commit = 1;
    let next = hub.snapshot(&[])?;
    ensure!(next != snapshot && hub.requests().iter().all(|head| head.starts_with("get /api/")));
    hub.ensure_whole(&next)
}

#[test]
fn a_wrong_answer_is_an_error_and_leaves_nothing_damaged() -> Result<()> {
    let statuses = [401, 403, 404].map(Fault::Status);
    for fault in statuses.into_iter().chain([Fault::Page, Fault::JsonError, Fault::FlippedBit]) {
        for (words, file) in [(TOKENIZER, "tokenizer.json"), (WEIGHTS, "model.safetensors")] {
            let hub = Hub::start()?;
            hub.fail(fault, words, ALWAYS);
            let error = failure(&hub, &[]).with_context(|| format!("{fault:?}"))?;
            ensure!(error.contains(file), "{error}");
            hub.ensure_sound_blobs()?;
            ensure!(hub.snapshot(OFFLINE).is_err());
            hub.mend();
            hub.ensure_whole(&hub.snapshot(&[])?)?;
            ensure!(!hub.requests().iter().any(|head| head.contains("range:")), "{fault:?}");
        }
    }
    let hub = Hub::start()?;
    hub.fail(Fault::JsonError, ["get", "/api/"], ALWAYS);
    ensure!(failure(&hub, &[])?.contains("download failed"));
    Ok(())
}

#[test]
fn a_broken_download_is_resumed_whatever_range_the_server_sends() -> Result<()> {
    for fault in [None, Some(Fault::WrongRange), Some(Fault::IgnoredRange)] {
        let hub = Hub::start()?;
        hub.fail(Fault::Cut, WEIGHTS, 1);
        fault.inspect(|&fault| hub.fail(fault, WEIGHTS, ALWAYS));
        hub.ensure_whole(&hub.snapshot(&[])?)?;
        hub.ensure_sound_blobs()?;
        let requests = hub.requests().into_iter().filter(|head| head.starts_with("get /storage"));
        let ranges: Vec<_> = requests.map(|head| head.contains("range:")).collect();
        ensure!(ranges == [false, true, false][..2 + usize::from(fault.is_some())], "{fault:?}");
    }
    Ok(())
}

#[test]
fn a_damaged_partial_file_is_fetched_again() -> Result<()> {
    let hub = Hub::start()?;
    hub.fail(Fault::Cut, WEIGHTS, ALWAYS);
    ensure!(failure(&hub, &[])?.contains("the next run resumes it"));
    hub.ensure_sound_blobs()?;
    let ours = hub.cache().join("candle-fp8").read_dir()?.flatten().map(|file| file.path());
    let ours = ours.filter(|file| file.extension().is_some_and(|kind| kind == "incomplete")).last();
    let hash = etag("model.safetensors", &hub.state().files["model.safetensors"]);
    let pythons = hub.cache().join(format!("blobs/{hash}.incomplete"));
    for partial in [ours.context("no partial file")?, pythons] {
        fs::write(partial, [0; 1000])?;
    }
    hub.mend();
    hub.ensure_whole(&hub.snapshot(&[])?)?;
    ensure!(hub.requests().iter().any(|head| head.contains("range: bytes=1000-")));
    hub.ensure_sound_blobs()
}

#[test]
fn a_file_that_is_damaged_in_the_cache_is_never_used() -> Result<()> {
    for (file, is_ours) in
        [("model.safetensors", true), ("model.safetensors", false), ("config.json", false)]
    {
        let hub = Hub::start()?;
        let path = hub.snapshot(&[])?.join(file);
        let damage = || {
            let mut bytes = fs::read(&path)?;
            *bytes.last_mut().context("the file is empty")? ^= 1;
            fs::write(&path, bytes)?;
            // The clock may not have moved since the download.
            fs::File::options().write(true).open(&path)?.set_modified(std::time::UNIX_EPOCH)?;
            if !is_ours {
                fs::remove_dir_all(hub.cache().join("candle-fp8"))?;
            }
            anyhow::Ok(())
        };
        damage()?;
        hub.ensure_whole(&hub.snapshot(&[])?)?;
        damage()?;
        ensure!(failure(&hub, OFFLINE)?.contains(file));
        hub.ensure_sound_blobs()?;
    }
    Ok(())
}

#[test]
fn a_busy_server_is_asked_again() -> Result<()> {
    for status in [429, 503] {
        let hub = Hub::start()?;
        for words in [["get", "/revision/"], ["get", "/tree/"], ["head", "/config.json"], WEIGHTS] {
            hub.fail(Fault::Status(status), words, 1);
        }
        hub.ensure_whole(&hub.snapshot(&[])?)?;
    }
    // This outlasts hf-hub's own retries, so `Retry-After` must be heeded.
    let hub = Hub::start()?;
    hub.fail(Fault::Status(429), WEIGHTS, 6);
    hub.ensure_whole(&hub.snapshot(&[])?)
}

#[test]
fn a_stalled_server_is_given_up() -> Result<()> {
    for (fault, words) in
        [(Fault::StallBeforeHeaders, ["get", "/api/"]), (Fault::StallInBody, WEIGHTS)]
    {
        let hub = Hub::start()?;
        hub.fail(fault, words, ALWAYS);
        let error = failure(&hub, &[("HF_HUB_DOWNLOAD_TIMEOUT", "0.3")])?;
        ensure!(error.contains("timed out"), "{error}");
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
    hub.fail(Fault::Status(503), ["", ""], ALWAYS);
    ensure!(hub.snapshot(&[])? == snapshot && hub.requests().len() == 1);
    fs::remove_file(snapshot.join("modeling.py"))?;
    ensure!(failure(&hub, &[])?.contains("503"));
    Ok(())
}

#[test]
fn another_programs_snapshot_serves_offline_if_it_has_a_tokenizer() -> Result<()> {
    let hub = Hub::start()?;
    let snapshot = hub.cache().join("snapshots/abc");
    fs::create_dir_all(&snapshot)?;
    fs::create_dir(hub.cache().join("refs"))?;
    fs::write(hub.cache().join("refs/main"), "abc")?;
    for file in ["config.json", "model.safetensors", "tokenizer.json"] {
        ensure!(hub.snapshot(OFFLINE).is_err(), "it serves without {file}");
        fs::write(snapshot.join(file), &hub.state().files[file])?;
    }
    ensure!(hub.snapshot(OFFLINE)? == snapshot);

    for file in ["adapter_config.json", "adapter_model.safetensors"] {
        fs::copy(format!("tests/data/adapters/qwen3-bf16/{file}"), snapshot.join(file))?;
    }
    ensure!(hub.snapshot(OFFLINE)? == snapshot);
    Ok(())
}

/// Set in the process that a test starts to run `generate` under environment variables of its own.
const IN_CHILD: &str = "CANDLE_FP8_TEST_CHILD";

fn generate_if_child() -> Option<Result<()>> {
    std::env::var_os(IN_CHILD)?;
    let args = Args::parse_from(["generate", "--cpu", "-n", "1", "--model", ID]);
    Some(run(&args, &mut io::empty(), &mut io::sink()))
}

/// Runs the calling test again as a child, with the hub's `home` as the user's. The inner error is
/// the output of a child that failed.
fn generate_in_child(hub: &Hub, variables: &[(&str, &str)]) -> Result<Result<(), String>> {
    let test = std::thread::current().name().context("the test has no name")?.to_owned();
    let mut command = Command::new(std::env::current_exe()?);
    for (name, _) in std::env::vars_os() {
        let lower = name.to_string_lossy().to_lowercase();
        if lower.ends_with("_proxy") || lower.contains("hub_") || lower.ends_with("_offline") {
            command.env_remove(name);
        }
    }
    let home = hub.home.path();
    command.args(["--exact", &test, "--nocapture"]).current_dir(home).env(IN_CHILD, "1");
    command.envs(["HOME", "USERPROFILE", "HF_HOME"].map(|name| (name, home)));
    let output = command.env("HF_ENDPOINT", hub.endpoint()).envs(variables.to_vec()).output()?;
    let stderr = String::from_utf8(output.stderr)?;
    Ok(if output.status.success() && stderr.contains("Generated: 1") {
        Ok(())
    } else {
        Err(stderr)
    })
}

#[test]
fn a_tilde_in_hf_home_is_the_users_home() -> Result<()> {
    generate_if_child().unwrap_or_else(|| {
        let hub = Hub::start()?;
        fs::write(hub.home.path().join("token"), "saved\n")?;
        generate_in_child(&hub, &[("HF_HOME", "~/.")])?.map_err(anyhow::Error::msg)?;
        ensure!(hub.cache().join("refs/main").exists() && !hub.home.path().join("~").exists());
        ensure!(hub.requests().iter().all(|head| head.contains("bearer saved")));
        Ok(())
    })
}

/// Serves one connection as a SOCKS 5 proxy that leads only to `hub`.
fn relay(mut client: TcpStream, hub: SocketAddr) -> io::Result<()> {
    let mut greeting = [0; 2];
    client.read_exact(&mut greeting)?;
    client.read_exact(&mut vec![0; greeting[1].into()])?;
    client.write_all(&[5, 0])?;
    client.read_exact(&mut [0; 10])?;
    client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])?;
    let server = TcpStream::connect(hub)?;
    std::thread::scope(|scope| {
        scope.spawn(|| io::copy(&mut &client, &mut &server));
        io::copy(&mut &server, &mut &client)?;
        client.shutdown(Shutdown::Both)
    })
}

#[test]
fn every_request_goes_through_a_socks_proxy() -> Result<()> {
    generate_if_child().unwrap_or_else(|| {
        let (hub, listener) = (Hub::start()?, TcpListener::bind("127.0.0.1:0")?);
        let (proxy, address) = (format!("socks5://{}", listener.local_addr()?), hub.address);
        let (count, connections) = mpsc::channel();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                count.send(()).ok();
                std::thread::spawn(move || relay(client, address));
            }
        });
        generate_in_child(&hub, &[("all_proxy", &proxy)])?.map_err(anyhow::Error::msg)?;
        ensure!(connections.try_iter().count() == hub.requests().len());
        let exempt = [("all_proxy", &*proxy), ("NO_PROXY", "127.0.0.1")];
        generate_in_child(&hub, &exempt)?.map_err(anyhow::Error::msg)?;
        ensure!(connections.try_iter().count() == 0 && !hub.requests().is_empty());
        Ok(())
    })
}

#[test]
fn a_model_is_refused_before_its_weights_are_fetched() -> Result<()> {
    generate_if_child().unwrap_or_else(|| {
        for (key, value, word) in [
            ("model_type", json!("bert"), "bert"),
            ("quantization_config", json!({ "quant_method": "bitsandbytes" }), "bitsandbytes"),
            ("tokenizer.json", Value::Null, "only tiktoken.model"),
            ("adapter_model.bin", Value::Null, "adapter_model.bin"),
        ] {
            let hub = Hub::start()?;
            let mut state = hub.state();
            if key.starts_with("adapter") {
                state.files.insert(key.into(), vec![0]);
                state.files.insert("adapter_config.json".into(), "{}".into());
            } else if state.files.remove(key).is_none() {
                let mut config: Value = serde_json::from_slice(&state.files["config.json"])?;
                config[key] = value;
                state.files.insert("config.json".into(), config.to_string().into());
            }
            drop(state);
            let error = generate_in_child(&hub, &[])?.err().context("no error")?;
            ensure!(error.contains(word), "{error}");
            ensure!(!hub.requests().iter().any(|head| head.contains(".safetensors")), "{key}");
        }
        Ok(())
    })
}
