//! The index is a map: each tensor comes from the file that it names, and others do not exist.

use super::fixture::{Fixture, LAYER, Names, WAYS, Way, ensure_layer_is, fp8_block_config};
use crate::layers::model::{BLOCK, Matrix};
use crate::support::{ensure_refused, randn};
use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::{ActivationPolicy, Checkpoint, QuantConfig};
use candle_nn::VarBuilder;
use serde_json::{Map, Value, json};
use std::fs;
use tempfile::TempDir;

const SHAPE: (usize, usize) = (160, 256);
const POLICY: ActivationPolicy = ActivationPolicy::Checkpoint;
const FILES: [&str; 2] = ["a.safetensors", "b.safetensors"];

fn example(seed: u64) -> Result<(Matrix, Fixture)> {
    let matrix = Matrix::random(BLOCK, SHAPE.0, SHAPE.1, seed)?;
    Ok((matrix.clone(), Fixture::of_layer(fp8_block_config(), &matrix, Names::DeepSeek)?))
}

/// `contents` as [`FILES`], and an index that gives the file of the weight and of its scales.
fn write(contents: &[&Fixture], weight: usize, scales: usize) -> Result<TempDir> {
    let dir = contents[0].write()?;
    fs::remove_file(dir.path().join("model.safetensors"))?;
    for (fixture, file) in contents.iter().zip(FILES) {
        fs::write(dir.path().join(file), fixture.safetensors()?)?;
    }
    let entries = [("weight", weight), ("weight_scale_inv", scales)];
    let map = entries.map(|(name, file)| (format!("{LAYER}.{name}"), json!(FILES[file])));
    let index = json!({"weight_map": Map::from_iter(map)});
    fs::write(dir.path().join("model.safetensors.index.json"), index.to_string())?;
    Ok(dir)
}

fn ensure_loads(dir: &TempDir, ways: &[Way], matrix: &Matrix) -> Result<()> {
    ways.iter().try_for_each(|way| {
        let (quant, vb) = way.open(dir.path(), DType::F32, &Device::Cpu)?;
        ensure_layer_is(matrix, POLICY, &quant, vb.pp(LAYER))
    })
}

#[test]
fn a_tensor_that_the_index_leaves_out_does_not_exist() -> Result<()> {
    let (matrix, fixture) = example(0)?;
    let zeros = Tensor::zeros(SHAPE, DType::F8E4M3, &Device::Cpu)?;
    let littered = fixture.with(format!("{LAYER}.weight_packed"), &zeros);
    littered.ensure_refused(&WAYS, SHAPE, &["both", "proj.weight_packed", "proj.weight "])?;

    let dir = write(&[&littered.with(format!("{LAYER}.bias"), &randn(SHAPE.0, 1)?)], 0, 0)?;
    ensure!(Checkpoint::tensor_files(&dir)?.len() == 2, "the leftovers are listed");
    ensure_loads(&dir, &WAYS[..2], &matrix)
}

#[test]
fn a_patch_file_overrides_an_older_one_whatever_their_order() -> Result<()> {
    let ((matrix, right), (_, wrong)) = (example(0)?, example(1)?);
    let scales = format!("{LAYER}.weight_scale_inv");
    let old = right.clone().with(&scales, &wrong.tensor(&scales)?);
    let patch = right.without(".weight");
    ensure_loads(&write(&[&old, &patch], 0, 1)?, &WAYS, &matrix)?;
    let dir = write(&[&patch, &old], 1, 0)?;
    ensure_loads(&dir, &WAYS, &matrix)?;

    let sorted = FILES.map(|file| dir.path().join(file));
    // SAFETY: nothing changes the files.
    let vb = unsafe { VarBuilder::from_mmaped_safetensors(&sorted, DType::F32, &Device::Cpu)? };
    ensure_layer_is(&matrix, POLICY, &QuantConfig::from_dir(&dir)?, vb.pp(LAYER))
}

#[test]
fn files_that_override_each_other_need_the_crates_backend() -> Result<()> {
    let ((matrix, right), (_, wrong)) = (example(0)?, example(1)?);
    let scales = format!("{LAYER}.weight_scale_inv");
    let first = right.clone().with(&scales, &wrong.tensor(&scales)?);
    let dir = write(&[&first, &wrong.with(&scales, &right.tensor(&scales)?)], 0, 1)?;
    ensure_refused(Checkpoint::files(&dir), &["override", "Checkpoint::open"])?;
    ensure_loads(&dir, &[Way::OwnBackend], &matrix)
}

#[test]
fn a_tensor_in_another_file_than_the_index_says_is_refused() -> Result<()> {
    let (_, fixture) = example(0)?;
    let dir = write(&[&fixture, &Fixture::new(json!(null))], 0, 1)?;
    ensure_refused(QuantConfig::from_dir(&dir), &["weight_scale_inv", FILES[0], FILES[1]])
}

#[test]
fn an_index_may_list_a_module_that_is_gone_but_not_a_part_of_one() -> Result<()> {
    let (matrix, fixture) = example(0)?;
    let also_listing = |name: &str| {
        let dir = write(&[&fixture], 0, 0)?;
        let path = dir.path().join("model.safetensors.index.json");
        let mut index: Value = serde_json::from_slice(&fs::read(&path)?)?;
        index["weight_map"][name] = FILES[0].into();
        fs::write(path, index.to_string())?;
        anyhow::Ok(dir)
    };
    for name in ["lm_head.weight", "model.proj.k_scale", "model.proj.input_scale"] {
        ensure_loads(&also_listing(name)?, &WAYS, &matrix)?;
    }
    ensure_refused(
        QuantConfig::from_dir(also_listing("model.proj.bias")?),
        &["proj.bias", FILES[0]],
    )
}
