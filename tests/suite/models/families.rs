//! The families with recurrent layers, Gemma 4 and their peers, in every way to step them.

use super::logits::{F32_BOUND, HALF_BOUND, in_steps};
use super::{Folder, SHIPPED, for_each_model};
use crate::support::{ensure_refused, relative_error, values};
use anyhow::{Result, ensure};
use candle_core::{DType, Device, Error, Tensor};
use candle_fp8::ActivationPolicy::Unquantized;
use candle_fp8::models::DecoderConfig;
use candle_fp8::{Capacity, Checkpoint, CheckpointWriter, Format, Input, MoeSplit, Recipe, Shard};
use std::collections::HashMap;
use std::path::Path;

on_every_device!(
    a_prompt_gives_the_logits_however_it_is_cut,
    decoding_gives_the_logits,
    a_batch_gives_the_logits,
    forks_snapshots_and_drafts_give_the_logits,
    half_precision_stays_close,
    quantized_copies_match_their_values,
);

impl Folder {
    fn rows(&self, first: usize, count: usize) -> Result<Tensor> {
        Ok(self.logits.narrow(0, first, count)?)
    }
}

fn a_prompt_gives_the_logits_however_it_is_cut(device: &Device) -> Result<()> {
    for_each_model(|folder| {
        let model = folder.load(DType::F32, Unquantized, device)?;
        for step in [folder.tokens.len(), 65, 7] {
            let found = in_steps(&model, &folder.tokens, step)?;
            folder.compare(&format!("{step} tokens a step"), &found, &folder.logits, F32_BOUND)?;
        }
        let last = model.sequence()?.forward_last(&folder.tokens)?;
        folder.compare("the last", &last, &folder.logits.get(folder.tokens.len() - 1)?, F32_BOUND)
    })
}

fn decoding_gives_the_logits(device: &Device) -> Result<()> {
    for_each_model(|folder| {
        let model = folder.load_exact(&folder.config()?, device)?;
        let mut cache = model.cache(folder.tokens.len())?;
        let sequence = cache.add();
        let steps =
            folder.tokens.chunks(1).map(|token| model.step(&mut cache, &[(sequence, token)]));
        let found = Tensor::cat(&steps.collect::<Result<Vec<_>, _>>()?, 0)?;
        let replays = cache.replayed_steps() as usize;
        ensure!(device.is_cpu() || replays > folder.tokens.len() / 2, "{replays} replays");
        folder.compare("token by token", &found, &folder.logits, F32_BOUND)
    })
}

/// Six sequences take the same tokens at their own paces, one of them as embeddings. A further one
/// begins and ends in every third step.
fn a_batch_gives_the_logits(device: &Device) -> Result<()> {
    for_each_model(|folder| {
        let (model, tokens) = (folder.load_exact(&folder.config()?, device)?, &folder.tokens);
        let mut cache = model.cache(2048)?;
        let sequences = [1, 5, 1, 2, 9, 3].map(|pace| (cache.add(), pace));
        let (mut found, mut expected) = (Vec::new(), Vec::new());
        for step in 0..tokens.len() / 9 {
            let (new, embeddings) = (cache.add(), model.embed(&tokens[3 * step..3 * step + 3])?);
            let mut parts = sequences.map(|(id, pace)| (id, step * pace, pace)).to_vec();
            if step % 3 == 1 {
                parts.insert(2, (new, 0, 20 + step));
            }
            let input = |&(id, first, count): &(_, usize, usize)| match count {
                3 => Input::embedded(id, &embeddings),
                _ => Input::new(id, &tokens[first..first + count]),
            };
            found.push(cache.logits(&parts.iter().map(input).collect::<Vec<_>>())?);
            for (_, first, count) in parts {
                expected.push(folder.rows(first + count - 1, 1)?);
            }
            cache.free(new)?;
        }
        folder.compare("a batch", &Tensor::cat(&found, 0)?, &Tensor::cat(&expected, 0)?, F32_BOUND)
    })
}

fn forks_snapshots_and_drafts_give_the_logits(device: &Device) -> Result<()> {
    for_each_model(|folder| {
        let (model, tokens) = (folder.load_exact(&folder.config()?, device)?, &folder.tokens);
        let mut cache = model.cache_with(Capacity::new(512).with_recurrent_states(10))?;
        let first = cache.add();
        model.step(&mut cache, &[(first, &tokens[..30])])?;
        cache.snapshot(first)?;
        let fork = cache.fork(first)?;
        for _ in 0..12 {
            model.step(&mut cache, &[(first, &[7])])?;
        }
        cache.truncate(first, 30)?;
        // The last two tokens of this draft are wrong.
        let draft = [&tokens[30..33], &[9, 9]].concat();
        let checked = cache.logits(&[Input::new(first, &draft).with_results(5)])?;
        folder.compare("a draft", &checked.narrow(0, 0, 3)?, &folder.rows(30, 3)?, F32_BOUND)?;
        cache.truncate(first, 33)?;
        let found = model.step(&mut cache, &[(fork, &tokens[30..33]), (first, &tokens[33..34])])?;
        folder.compare("a fork and a cut", &found, &folder.rows(32, 2)?, F32_BOUND)?;

        let mut sequence = model.sequence()?;
        sequence.forward(&tokens[..4])?;
        sequence.forward(&[&tokens[4..16], &[9; 20]].concat())?;
        sequence.truncate(16)?;
        let found = sequence.forward(&tokens[16..20])?;
        folder.compare("a cut within a step", &found, &folder.rows(16, 4)?, F32_BOUND)
    })
}

/// Only the shipped prompts are chosen to stay clear of routing ties.
fn half_precision_stays_close(device: &Device) -> Result<()> {
    for_each_model(|folder| {
        for dtype in
            [DType::F16, DType::BF16].into_iter().filter(|_| folder.dir.starts_with(SHIPPED))
        {
            let model = folder.load(dtype, Unquantized, device)?;
            for step in [folder.tokens.len(), 1] {
                let found = in_steps(&model, &folder.tokens, step)?;
                folder.compare(
                    &format!("{dtype:?}, {step} a step"),
                    &found,
                    &folder.logits,
                    HALF_BOUND,
                )?;
            }
        }
        Ok(())
    })
}

/// A copy of the quantized folder `dir` in which each weight has its decoded values.
pub(super) fn dequantized(dir: &Path, out: &Path) -> Result<()> {
    // SAFETY: nothing writes to the folder any more.
    let checkpoint = unsafe { Checkpoint::open(dir)? };
    let (vb, mut tensors) = (checkpoint.var_builder(DType::F32, &Device::Cpu), HashMap::new());
    let is_scale = |name: &String| {
        [
            "weight_scale",
            "weight_global_scale",
            "input_scale",
            "activation_scale",
            "k_scale",
            "v_scale",
        ]
        .iter()
        .any(|word| name.contains(word))
    };
    for name in Checkpoint::tensor_files(dir)?.into_keys().filter(|name| !is_scale(name)) {
        let name = name.replace("weight_packed", "weight");
        tensors.insert(name.clone(), vb.get_unchecked(&name)?);
    }
    std::fs::create_dir_all(out)?;
    Ok(candle_core::safetensors::save(&tensors, out.join("model.safetensors"))?)
}

fn quantized_copies_match_their_values(device: &Device) -> Result<()> {
    for_each_model(|folder| {
        let (config, scratch) = (folder.config()?, tempfile::tempdir()?);
        let layers =
            candle_core::safetensors::load(folder.dir.join("model.safetensors"), &Device::Cpu)?;
        // NVFP4's dialect has no short blocks.
        let is_ragged =
            |weight: &Tensor| weight.rank() == 2 && !weight.dims()[1].is_multiple_of(16);
        let has_fp4 =
            layers.iter().any(|(name, weight)| name.contains("up_proj") && !is_ragged(weight));
        for format in [Format::FP8_BLOCK].into_iter().chain(has_fp4.then_some(Format::Nvfp4)) {
            let [written, plain] =
                ["written", "plain"].map(|name| scratch.path().join(format!("{name}-{format}")));
            let mut writer = CheckpointWriter::new(&written, Recipe::for_weights(format))?;
            for (name, _) in
                layers.iter().filter(|(_, weight)| format == Format::Nvfp4 && is_ragged(weight))
            {
                writer = writer.with_skipped(&format!("^{}$", name.trim_end_matches(".weight")))?;
            }
            writer.write(&folder.dir, |_| ())?;
            dequantized(&written, &plain)?;
            let logits =
                |dir: &Path| folder.one_pass(&folder.moved_to(dir).load_exact(&config, device)?);
            let (found, expected) = (logits(&written)?, logits(&plain)?);
            let loss = relative_error(&values(&expected)?, &values(&folder.logits)?);
            ensure!(loss > 10. * F32_BOUND, "{format} changes the logits by only {loss:.1e}");
            folder.compare(&format.to_string(), &found, &expected, F32_BOUND)?;
        }
        Ok(())
    })
}

#[test]
fn quantizing_on_load_picks_the_layers_that_the_writer_does() -> Result<()> {
    for_each_model(|folder| {
        let (config, scratch) = (folder.config()?, tempfile::tempdir()?);
        let recipe = Recipe::for_weights(Format::Fp8Channel);
        CheckpointWriter::new(scratch.path(), recipe)?.write(&folder.dir, |_| ())?;
        let written = folder.moved_to(scratch.path()).load_exact(&config, &Device::Cpu)?;
        // SAFETY: no test writes to these folders.
        let checkpoint = unsafe { Checkpoint::open(&folder.dir)? };
        let quant = checkpoint.quant_config().with_policy(Unquantized).with_recipe_on_load(recipe);
        let vb = checkpoint.var_builder(DType::F32, &Device::Cpu);
        let loaded = candle_fp8::models::Decoder::load(&config, &quant, vb)?;
        folder.compare(
            "on load",
            &folder.one_pass(&loaded)?,
            &folder.one_pass(&written)?,
            F32_BOUND,
        )
    })
}

#[test]
fn ranks_are_refused_where_a_branch_cannot_be_split() -> Result<()> {
    let split =
        |config: DecoderConfig| anyhow::Ok(config.with_split(MoeSplit::Width(Shard::new(0, 2)?)));
    for (name, family) in [
        ("models/qwen3_next-mixed", "qwen3_next"),
        ("models/gemma4_text-experts", "gemma4_text"),
        ("models/nemotron_h-biased", "nemotron_h"),
    ] {
        let folder = Folder::shipped(name)?;
        let model = folder.load_exact(&split(folder.config()?)?, &Device::Cpu);
        ensure_refused(model.map_err(Error::msg), &[family, "cannot be sharded"])?;
    }
    Ok(())
}
