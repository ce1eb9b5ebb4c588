//! Where the output goes, and what goes with the weights.

use super::{QWEN3, logits, quantize, tensors, write_folder};
use anyhow::{Result, ensure};
use std::fs;
use std::path::Path;

#[cfg(unix)]
#[test]
fn a_folder_that_exists_is_filled_and_not_replaced() -> Result<()> {
    use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
    for out in ["folder", "folder/.", "link", "link/"] {
        let scratch = tempfile::tempdir()?;
        let folder = scratch.path().join("folder");
        fs::create_dir_all(folder.join("lost+found"))?;
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o710))?;
        symlink(&folder, scratch.path().join("link"))?;
        let before = folder.metadata()?;
        quantize(QWEN3, &scratch.path().join(out), "--format mxfp8")?;
        let after = folder.metadata()?;
        ensure!((before.ino(), before.mode()) == (after.ino(), after.mode()), "{out}");
        ensure!(folder.read_dir()?.count() == 3 && scratch.path().read_dir()?.count() == 2);
        logits(&folder, None)?;
    }
    Ok(())
}

#[test]
fn all_that_is_not_weights_is_copied() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let config = fs::read(Path::new(QWEN3).join("config.json"))?;
    let source = write_folder(&scratch.path().join("in"), &config, &tensors(QWEN3)?)?;
    let copied = ["modeling_x.py", "tiktoken.model", "tekken.json", "LICENSE", "more/tools.jinja"];
    let left = [
        "pytorch_model.bin",
        "pytorch_model.bin.index.json",
        ".git/HEAD",
        "old.safetensors",
        "fp8/config.json",
    ];
    for file in copied.iter().chain(&left) {
        fs::create_dir_all(source.join(file).with_file_name(""))?;
        fs::write(source.join(file), file)?;
    }
    let out = source.join("out");
    ensure!(quantize(&source, &out, "--format mxfp8")?.contains("old.safetensors"));
    for file in copied {
        ensure!(fs::read_to_string(out.join(file))? == file);
    }
    ensure!(!left.iter().chain(&["out"]).any(|file| out.join(file).exists()));
    Ok(())
}

#[test]
fn a_utf16_config_with_infinity_comes_through() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let text = fs::read_to_string(Path::new(QWEN3).join("config.json"))?;
    let text = text.replacen('{', "\u{feff}{\"time_step_limit\": [0.0, Infinity],", 1);
    let config: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let source = write_folder(&scratch.path().join("in"), &config, &tensors(QWEN3)?)?;
    let out = scratch.path().join("out");
    quantize(source, &out, "--format mxfp8")?;
    let written: String = fs::read_to_string(out.join("config.json"))?.split_whitespace().collect();
    ensure!(written.contains("\"time_step_limit\":[0.0,Infinity]"), "{written}");
    logits(&out, None).map(drop)
}
