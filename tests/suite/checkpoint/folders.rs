//! Folders as they are found on disk: where the config lives, and broken files.

use super::fixture::{Fixture, LAYER, Names, WAYS, ensure_layer_is, modelopt_config};
use crate::layers::model::{Matrix, NVFP4, tokens};
use crate::models::for_each_folder;
use crate::support::{Cases, ensure_refused, values};
use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device};
use candle_fp8::models::DecoderConfig;
use candle_fp8::{ActivationPolicy, QuantConfig, QuantLinear};
use serde_json::{Value, json};
use std::fs;
use std::path::Path;

type Edit<'a> = &'a dyn Fn(&Path) -> std::io::Result<()>;

const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

fn example() -> Result<(Matrix, Fixture)> {
    let matrix = Matrix::random(NVFP4, 48, 64, 0)?;
    Ok((matrix.clone(), Fixture::of_layer(modelopt_config("NVFP4"), &matrix, Names::ModelOpt)?))
}

/// An index that puts the tensors of [`example`] in the first of `files`, and one in each other.
fn write_index(dir: &Path, files: &[&str]) -> std::io::Result<()> {
    let own = ["weight", "weight_scale", "weight_scale_2", "input_scale"];
    let own = own.map(|name| (format!("{LAYER}.{name}"), json!(files[0])));
    let others = files[1..].iter().map(|file| (format!("tensor of {file}"), json!(file)));
    let map: serde_json::Map<_, _> = own.into_iter().chain(others).collect();
    fs::write(dir.join(INDEX), json!({"weight_map": map}).to_string())
}

#[test]
fn the_config_and_the_tensors_are_found_wherever_they_live() -> Result<()> {
    let (matrix, fixture) = example()?;
    // Under this config alone, the stored input scale is not used.
    let config = modelopt_config("W4A16_NVFP4");
    let matrix = Matrix::new(&matrix.operand, crate::layers::model::Input::Unrounded)?;
    let fixture = Fixture { config: config.clone(), ..fixture };
    let clean = json!({"quantization_config": config}).to_string();
    let write = |dir: &Path, file: &str, json: Value| fs::write(dir.join(file), json.to_string());
    let hf_config =
        json!({"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "W4A16_NVFP4"}});
    let table: [(&str, Edit); 10] = [
        ("text_config", &|dir| {
            write(
                dir,
                "config.json",
                json!({"quantization_config": null, "text_config": {"quantization_config": config}}),
            )
        }),
        ("compression_config", &|dir| {
            write(dir, "config.json", json!({"compression_config": config}))
        }),
        ("hf_quant_config.json", &|dir| {
            write(dir, "config.json", json!({})).and(write(
                dir,
                "hf_quant_config.json",
                hf_config.clone(),
            ))
        }),
        ("params.json", &|dir| {
            fs::remove_file(dir.join("config.json")).and(write(
                dir,
                "params.json",
                json!({"quantization": config}),
            ))
        }),
        ("a byte-order mark", &|dir| {
            fs::write(dir.join("config.json"), format!("\u{feff}{clean}\r\n"))
        }),
        ("UTF-16", &|dir| {
            fs::write(
                dir.join("config.json"),
                format!("\u{feff}{clean}")
                    .encode_utf16()
                    .flat_map(u16::to_le_bytes)
                    .collect::<Vec<_>>(),
            )
        }),
        ("another name, and a resource fork", &|dir| {
            fs::rename(dir.join(WEIGHTS), dir.join("consolidated.safetensors"))
                .and(fs::write(dir.join("._x.safetensors"), "?"))
        }),
        ("a file that the index leaves out", &|dir| {
            fs::rename(dir.join(WEIGHTS), dir.join("a.safetensors"))?;
            fs::write(dir.join("b.safetensors"), "?").and(write_index(dir, &["a.safetensors"]))
        }),
        ("a stale index", &|dir| write_index(dir, &["model-00001-of-00001.safetensors"])),
        ("symbolic links", &|dir| {
            #[cfg(unix)]
            for file in [WEIGHTS, "config.json"] {
                fs::rename(dir.join(file), dir.join(file.len().to_string()))?;
                std::os::unix::fs::symlink(file.len().to_string(), dir.join(file))?;
            }
            Ok(())
        }),
    ];
    let mut cases = Cases::default();
    for (label, edit) in table {
        let dir = fixture.write()?;
        edit(dir.path())?;
        for way in &WAYS[..2] {
            cases.check(format!("{label}, {way:?}"), || {
                let (quant, vb) = way.open(dir.path(), DType::BF16, &Device::Cpu)?;
                ensure_layer_is(&matrix, ActivationPolicy::Checkpoint, &quant, vb.pp(LAYER))
            });
        }
    }
    cases.finish()
}

#[test]
fn a_broken_file_is_named() -> Result<()> {
    let (_, fixture) = example()?;
    let bytes = fixture.safetensors()?;
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 99\n";
    let first = "model-00001-of-00002.safetensors";
    let table: [(Edit, &[&str]); 15] = [
        (
            &|dir| fs::write(dir.join(WEIGHTS), &bytes[..bytes.len() - 1]),
            &[WEIGHTS, "truncated", &bytes.len().to_string()],
        ),
        (&|dir| fs::write(dir.join(WEIGHTS), &bytes[..30]), &[WEIGHTS, "truncated"]),
        (&|dir| fs::write(dir.join(WEIGHTS), ""), &[WEIGHTS, "truncated"]),
        (&|dir| fs::write(dir.join(WEIGHTS), pointer), &[WEIGHTS, "Git LFS"]),
        (
            &|dir| fs::write(dir.join(WEIGHTS), [&bytes[..8], b"[", &bytes[9..]].concat()),
            &[WEIGHTS, "invalid safetensors header"],
        ),
        (&|dir| fs::remove_file(dir.join(WEIGHTS)), &["no weights"]),
        (&|dir| write_index(dir, &[WEIGHTS, "gone.safetensors"]), &["gone.safetensors"]),
        (
            &|dir| fs::rename(dir.join(WEIGHTS), dir.join(first)),
            &["model-00002-of-00002.safetensors", "missing"],
        ),
        (&|dir| write_index(dir, &[WEIGHTS, "../outside.safetensors"]), &[INDEX, "in this folder"]),
        (
            &|dir| {
                fs::rename(dir.join(WEIGHTS), dir.join("a.safetensors"))?;
                fs::write(dir.join("b.safetensors"), &bytes)
            },
            &["in both", "b.safetensors"],
        ),
        (
            &|dir| fs::write(dir.join(first), &bytes).and(write_index(dir, &[first])),
            &["both", WEIGHTS, first],
        ),
        (&|dir| fs::write(dir.join(INDEX), pointer), &[INDEX, "Git LFS"]),
        (&|dir| fs::write(dir.join(INDEX), "{}"), &[INDEX, "weight_map"]),
        (&|dir| fs::write(dir.join("config.json"), "{\"a\": "), &["config.json", "invalid JSON"]),
        (
            &|dir| fs::remove_file(dir.join("config.json")).and(fs::remove_file(dir.join(WEIGHTS))),
            &["no config.json", "no weights"],
        ),
    ];
    let mut cases = Cases::default();
    for (edit, words) in table {
        let dir = fixture.write()?;
        edit(dir.path())?;
        for way in &WAYS[..2] {
            cases.check(format!("{way:?}"), || {
                ensure_refused(way.open(dir.path(), DType::BF16, &Device::Cpu), words)
            });
        }
    }
    cases.finish()
}

#[test]
fn a_broken_adapter_beside_the_weights_is_refused() -> Result<()> {
    for file in ["adapter_model.safetensors", "adapter_model.bin"] {
        let dir = example()?.1.write()?;
        // A merged model may still have this, and there is nothing to apply.
        fs::write(dir.path().join("adapter_config.json"), "{}")?;
        QuantConfig::from_dir(&dir)?;
        fs::write(dir.path().join(file), "")?;
        for way in WAYS {
            ensure_refused(way.open(dir.path(), DType::BF16, &Device::Cpu), &[file, "PEFT"])?;
        }
        fs::remove_file(dir.path().join("config.json"))?;
        ensure_refused(QuantConfig::from_dir(&dir), &[file, "PEFT"])?;
    }
    Ok(())
}

/// JSON pointers to everything under `value`, with the key of each.
fn pointers(value: &Value, at: &str) -> Vec<(String, String)> {
    let under = |(key, child): (&String, &Value)| {
        [vec![(at.into(), key.clone())], pointers(child, &format!("{at}/{key}"))].concat()
    };
    value.as_object().into_iter().flatten().flat_map(under).collect()
}

/// For the configs that the producers really wrote.
#[test]
fn any_key_may_be_absent_null_or_in_capitals() -> Result<()> {
    /// Without these, a config says something else about activations, or nothing.
    const OF_ACTIVATIONS: [&str; 6] = [
        "config_groups",
        "group_0",
        "group_1",
        "weights",
        "input_activations",
        "activation_scale_ub",
    ];
    for_each_folder(|folder| {
        let config: Value = serde_json::from_slice(&fs::read(folder.dir.join("config.json"))?)?;
        let (clean, vb) = WAYS[1].open(&folder.dir, DType::F32, &Device::Cpu)?;
        let hidden = config["hidden_size"].as_u64().context("no hidden size")? as usize;
        let layer = vb.pp("model.layers.0.self_attn.o_proj");
        let inputs = match layer
            .get_unchecked("weight_packed")
            .or_else(|_| layer.get_unchecked("weight"))?
            .dim(1)?
        {
            bytes if QuantLinear::load(bytes, hidden, &clean, layer.clone()).is_ok() => bytes,
            bytes => 2 * bytes,
        };
        let x = tokens(3, inputs, DType::F32)?;
        let run = |quant: QuantConfig, policy| {
            values(&x.apply(&QuantLinear::load(
                inputs,
                hidden,
                &quant.with_policy(policy),
                layer.clone(),
            )?)?)
        };
        let (config, mut cases) = (&config["quantization_config"], Cases::default());
        let mut check = |label: String, edited: Value, policy| {
            cases.check(label, || {
                ensure!(
                    run(serde_json::from_value(edited)?, policy)? == run(clean.clone(), policy)?,
                    "the output differs"
                );
                Ok(())
            });
        };
        check("without headers".into(), config.clone(), ActivationPolicy::Checkpoint);
        for (parent, key) in pointers(config, "") {
            let (mut absent, mut null, mut capitals) =
                (config.clone(), config.clone(), config.clone());
            let pointer = format!("{parent}/{key}");
            absent
                .pointer_mut(&parent)
                .and_then(Value::as_object_mut)
                .context("no parent")?
                .remove(&key);
            null.pointer_mut(&pointer).context("no key")?.take();
            let changes_rounding = OF_ACTIVATIONS.contains(&key.as_str()) || key == "scale_fmt";
            let policy = if changes_rounding {
                ActivationPolicy::Unquantized
            } else {
                ActivationPolicy::Checkpoint
            };
            check(format!("{pointer} absent"), absent, policy);
            check(format!("{pointer} null"), null, policy);
            if let Some(Value::String(text)) = capitals.pointer_mut(&pointer) {
                text.make_ascii_uppercase();
                check(format!("{pointer} in capitals"), capitals, ActivationPolicy::Checkpoint);
            }
        }
        cases.finish()
    })
}

#[test]
fn pythons_infinity_is_read_but_is_no_value_for_a_key_in_use() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let write = |keys: &str| {
        fs::write(dir.path().join("config.json"), format!(r#"{{"model_type": "llama", {keys}}}"#))
    };
    write(r#""time_step_limit": [0.0, Infinity], "a": -Infinity, "b": NaN"#)?;
    ensure!(!QuantConfig::from_dir(&dir)?.is_quantized());
    ensure!(DecoderConfig::from_dir(&dir)?.layers() == 32);

    for key in ["rope_theta", "rms_norm_eps", "head_dim"] {
        write(&format!(r#""{key}": Infinity"#))?;
        ensure_refused(DecoderConfig::from_dir(&dir), &[key])?;
    }
    write(r#""quantization_config": {"quant_method": "fbgemm_fp8", "activation_scale_ub": NaN}"#)?;
    ensure_refused(QuantConfig::from_dir(&dir), &["activation_scale_ub", "NaN"])?;
    write(&format!(r#""deep": {}"#, "[".repeat(100_000)))?;
    ensure_refused(QuantConfig::from_dir(&dir), &["invalid JSON", "nested"])
}
