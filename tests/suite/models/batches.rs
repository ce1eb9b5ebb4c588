//! Several sequences in one step, and the graphs that replay a step on a GPU.

use super::logits::{F32_BOUND, HALF_BOUND};
use super::{Folder, for_each_folder};
use crate::support::{ensure_refused, relative_error, values};
use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::ActivationPolicy::{Auto, Checkpoint, Unquantized};
use candle_fp8::models::Decoder;
use candle_fp8::{Capacity, Input, KvCache, ops};

on_every_device!(
    a_sequence_keeps_its_logits_beside_others,
    forks_and_cuts_continue_alike,
    greedy_steps_pick_the_largest_logit,
    a_prompt_longer_than_a_chunk_agrees,
    a_refused_step_changes_no_sequence,
    a_cache_moves_between_threads,
    a_cache_serves_only_its_decoder,
    a_sliding_window_outlasts_the_pool,
    embeddings_stand_for_their_tokens,
    both_ways_of_latent_attention_mix_in_a_step,
);

/// The logits after each of the folder's tokens. They arrive `pace` at a time, while other
/// sequences start, decode and end around them.
fn beside_others(folder: &Folder, model: &Decoder, pace: usize) -> Result<(Tensor, Vec<u32>)> {
    let mut cache = model.cache(64 * 16)?;
    let (own, mut others) = (cache.add(), Vec::new());
    let (mut logits, mut rows, mut end) = (Vec::new(), Vec::new(), 0);
    for (index, tokens) in folder.tokens.chunks(pace).enumerate() {
        let mut step: Vec<_> =
            others.iter().map(|&other| (other, &folder.tokens[index..=index])).collect();
        if index % 3 == 0 {
            others.push(cache.add());
            step.insert(0, (others[others.len() - 1], &folder.tokens[index / 2..]));
        }
        let place = step.len() / 2;
        step.insert(place, (own, tokens));
        logits.push(model.step(&mut cache, &step)?.get(place)?);
        end += tokens.len() as u32;
        rows.push(end - 1);
        if index % 10 == 9 {
            cache.free(others.remove(0))?;
        }
    }
    Ok((Tensor::stack(&logits, 0)?, rows))
}

fn a_sequence_keeps_its_logits_beside_others(device: &Device) -> Result<()> {
    for_each_folder(|folder| {
        let gap = folder
            .rounded
            .as_ref()
            .map(|rounded| anyhow::Ok(relative_error(&values(rounded)?, &values(&folder.logits)?)));
        let rounding_bound = gap.transpose()?.map_or(HALF_BOUND, |gap| 1.5 * gap);
        let usual = device.bf16_default_to_f32();
        for (dtype, policy, bound) in [
            (DType::F32, Unquantized, F32_BOUND),
            (DType::BF16, Unquantized, HALF_BOUND),
            (usual, Auto, rounding_bound),
            (usual, Checkpoint, rounding_bound),
        ] {
            let model = folder.load(dtype, policy, device)?;
            // The bounds of rounding policies are for all of a prompt's logits together.
            for pace in if policy == Unquantized { &[1, 3, 10][..] } else { &[1] } {
                let (found, rows) = beside_others(folder, &model, *pace)?;
                let expected = folder.logits.index_select(&Tensor::new(rows, &Device::Cpu)?, 0)?;
                folder.compare(
                    &format!("{dtype:?} {policy}, {pace} at a time in a batch"),
                    &found,
                    &expected,
                    bound,
                )?;
            }
        }
        Ok(())
    })
}

fn forks_and_cuts_continue_alike(device: &Device) -> Result<()> {
    for name in ["qwen3-bf16", "deepseek_v3-fp8-block"] {
        let folder = Folder::shipped(name)?;
        let (model, tokens) = (folder.load(DType::F32, Unquantized, device)?, &folder.tokens);
        let mut cache = model.cache(192)?;
        let first = cache.add();
        model.step(&mut cache, &[(first, &tokens[..10])])?;
        let (second, third) = (cache.fork(first)?, cache.fork(first)?);
        cache.truncate(third, 4)?;
        model.step(
            &mut cache,
            &[(first, &[7, 7, 7]), (second, &tokens[10..12]), (third, &tokens[4..5])],
        )?;
        cache.truncate(first, 10)?;
        let step = [(first, &tokens[10..11]), (second, &tokens[12..13]), (third, &tokens[5..6])];
        let expected =
            folder.logits.index_select(&Tensor::new(&[10u32, 12, 5], &Device::Cpu)?, 0)?;
        folder.compare("forks", &model.step(&mut cache, &step)?, &expected, F32_BOUND)?;

        let mut sequence = model.sequence()?;
        sequence.forward(&[&tokens[..6], &[9; 20]].concat())?;
        sequence.truncate(6)?;
        folder.compare(
            "a cut",
            &sequence.forward_last(&tokens[6..9])?,
            &folder.logits.get(8)?,
            F32_BOUND,
        )?;
    }
    Ok(())
}

/// With batch sizes on both sides of the graphs' sizes.
fn greedy_steps_pick_the_largest_logit(device: &Device) -> Result<()> {
    let model =
        Folder::shipped("mixtral-fp8-static")?.load(device.bf16_default_to_f32(), Auto, device)?;
    let mut cache = model.cache(64 * 260)?;
    for count in [1, 3, 8, 9, 65, 257] {
        let sequences: Vec<_> = (0..count).map(|_| cache.add()).collect();
        let mut tokens: Vec<[u32; 1]> = (0..count).map(|index| [index % 128]).collect();
        for length in 0..3 {
            let step: Vec<_> = sequences
                .iter()
                .zip(&tokens)
                .map(|(&sequence, token)| (sequence, &token[..]))
                .collect();
            let logits = model.step(&mut cache, &step)?;
            sequences.iter().try_for_each(|&sequence| cache.truncate(sequence, length))?;
            let picked = model.step_greedy(&mut cache, &step)?;
            ensure!(
                picked == logits.to_device(&Device::Cpu)?.argmax(1)?.to_vec1::<u32>()?,
                "{count} sequences"
            );
            tokens = picked.into_iter().map(|token| [token]).collect();
        }
        sequences.into_iter().try_for_each(|sequence| cache.free(sequence))?;
    }
    Ok(())
}

fn a_prompt_longer_than_a_chunk_agrees(device: &Device) -> Result<()> {
    let folder = Folder::shipped("qwen3-bf16")?;
    let model = folder.load(DType::F32, Unquantized, device)?;
    let tokens: Vec<u32> = (0..700).map(|i| i * i % 127).collect();
    let expected = model.sequence()?.forward(&tokens)?;
    // 8192 tokens are a chunk, so the last of these sequences is cut in two.
    let lengths = (0..13).map(|index| 700 - index);
    let mut cache = model.cache(13 * 704)?;
    let step: Vec<_> =
        lengths.clone().map(|length| (cache.add(), &tokens[..length as usize])).collect();
    let rows = Tensor::from_iter(lengths.map(|length: u32| length - 1), device)?;
    folder.compare(
        "chunks",
        &model.step(&mut cache, &step)?,
        &expected.index_select(&rows, 0)?,
        F32_BOUND,
    )
}

fn a_refused_step_changes_no_sequence(device: &Device) -> Result<()> {
    let folder = Folder::shipped("mixtral-fp8-static")?;
    let (model, tokens) = (folder.load(DType::F32, Unquantized, device)?, &folder.tokens);
    let mut cache = model.cache(128)?;
    let (first, second) = (cache.add(), cache.add());
    model.step(&mut cache, &[(first, &tokens[..5])])?;
    ensure_refused(model.step(&mut cache, &[(first, &[1]), (second, &[1; 65])]), &["full"])?;
    ensure_refused(model.step(&mut cache, &[(first, &[1]), (second, &[128])]), &["token id 128"])?;
    ensure_refused(model.step(&mut cache, &[]), &["no sequences"])?;
    let failing = |_: &Tensor| Err(candle_core::Error::msg("a rank is gone"));
    ensure_refused(
        model.step_with_sum(&mut cache, &[(first, &[1]), (second, &[1])], failing),
        &["a rank is gone"],
    )?;
    let other = Folder::shipped("deepseek_v3-fp8-block")?.load(DType::F32, Unquantized, device)?;
    ensure_refused(other.step(&mut cache, &[(first, &[1])]), &["KV cache"])?;

    ensure!((cache.tokens(first)?, cache.tokens(second)?, cache.free_tokens()) == (5, 0, 64));
    let found = model.step(&mut cache, &[(first, &tokens[5..6])])?;
    folder.compare("after refusals", &found.get(0)?, &folder.logits.get(5)?, F32_BOUND)?;

    cache.layers()[0].keys().slice_set(&(cache.layers()[0].keys() * f64::NAN)?, 0, 0)?;
    ensure_refused(
        model.step_greedy(&mut cache, &[(first, &[1])]),
        &["NaN", &format!("{first:?}")],
    )?;
    ensure!(cache.tokens(first)? == 6);
    Ok(())
}

fn a_cache_moves_between_threads(device: &Device) -> Result<()> {
    let folder = Folder::shipped("deepseek_v3-fp8-block")?;
    let mut model = folder.load(DType::F32, Unquantized, device)?;
    let mut cache = model.cache(64)?;
    let sequence = cache.add();
    for token in folder.tokens[..23].iter().copied() {
        let step = move || -> Result<(Decoder, KvCache)> {
            model.step(&mut cache, &[(sequence, &[token])])?;
            Ok((model, cache))
        };
        (model, cache) = std::thread::spawn(step).join().expect("a step panicked")?;
    }
    let found = model.step(&mut cache, &[(sequence, &folder.tokens[23..24])])?;
    folder.compare("a thread for each token", &found.get(0)?, &folder.logits.get(23)?, F32_BOUND)
}

fn a_cache_serves_only_its_decoder(device: &Device) -> Result<()> {
    let folder = Folder::shipped("mixtral-fp8-static")?;
    let [model, twin] =
        [Unquantized, Checkpoint].map(|policy| folder.load(DType::F32, policy, device));
    let (model, twin) = (model?, twin?);
    let mut cache = model.cache(128)?;
    let sequence = cache.add();
    model.clone().step(&mut cache, &[(sequence, &[1, 2, 3])])?;
    ensure_refused(twin.step(&mut cache, &[(sequence, &[4])]), &["not this decoder's"])?;
    cache.extend(&[(sequence, 2)])?;
    ensure_refused(model.step(&mut cache, &[(sequence, &[4])]), &["tokens 3 to 4", "never written"])
}

fn a_sliding_window_outlasts_the_pool(device: &Device) -> Result<()> {
    let folder = Folder::shipped("gpt_oss-mxfp4")?;
    let model = folder.load(DType::F32, Unquantized, device)?;
    let tokens: Vec<u32> = (0..500).map(|i| i * i % 127).collect();
    let mut cache = model.cache_with(Capacity::new(512).with_window_tokens(192))?;
    let sequence = cache.add();
    let steps = [&tokens[..300]].into_iter().chain(tokens[300..].chunks(5));
    let logits =
        steps.map(|new| cache.logits(&[Input::new(sequence, new).with_results(new.len())]));
    let found = Tensor::cat(&logits.collect::<Result<Vec<_>, _>>()?, 0)?;
    folder.compare("a small pool", &found, &model.sequence()?.forward(&tokens)?, F32_BOUND)
}

fn embeddings_stand_for_their_tokens(device: &Device) -> Result<()> {
    for_each_folder(|folder| {
        let model = folder.load(DType::F32, Unquantized, device)?;
        let (embeddings, mut cache) = (model.embed(&folder.tokens)?, model.cache(128)?);
        let (first, second, count) = (cache.add(), cache.add(), folder.tokens.len());
        let inputs = [Input::embedded(first, &embeddings), Input::new(second, &folder.tokens)];
        let found = cache.logits(&inputs.map(|input| input.with_results(count)))?;
        folder.compare("embeddings", &found, &Tensor::cat(&[&folder.logits; 2], 0)?, F32_BOUND)
    })
}

/// A new prompt is expanded, and a few tokens after a long one are absorbed.
fn both_ways_of_latent_attention_mix_in_a_step(device: &Device) -> Result<()> {
    let folder = Folder::shipped("deepseek_v3-fp8-block")?;
    let model = folder.load(DType::F32, Unquantized, device)?;
    let tokens: Vec<u32> = (0..420).map(|i| i * i % 127).collect();
    let expected = ops::with_kernel("expand=0", || model.sequence()?.forward(&tokens))?;
    for setting in ["default", "expand=1"] {
        let mut cache = model.cache(1024)?;
        let long = cache.add();
        model.step(&mut cache, &[(long, &tokens[..300])])?;
        // The later steps suit a graph, but for the expansion.
        for (round, fresh) in [200, 12, 12, 12, 12].into_iter().enumerate() {
            let (start, new) = (300 + 9 * round, cache.add());
            let step = [(new, &tokens[..fresh]), (long, &tokens[start..start + 9])];
            let found = ops::with_kernel(setting, || model.step(&mut cache, &step))?;
            let rows = Tensor::new(&[fresh as u32 - 1, start as u32 + 8], device)?;
            folder.compare(setting, &found, &expected.index_select(&rows, 0)?, F32_BOUND)?;
            cache.free(new)?;
        }
    }
    Ok(())
}

#[cfg(feature = "cuda")]
pub(super) mod cuda {
    use super::*;
    use candle_core::cuda::cudarc::driver::sys;
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    #[test]
    fn a_replayed_graph_gives_the_bits_of_single_ops() -> Result<()> {
        let device = crate::support::gpu()?;
        for_each_folder(|folder| {
            for policy in [Unquantized, Auto, Checkpoint] {
                let model = folder.load(DType::BF16, policy, &device)?;
                // Each token by itself, and then beside a draft and a prompt, which are padded.
                let decode = || {
                    let (mut cache, mut logits) = (model.cache(256)?, Vec::new());
                    let sequence = cache.add();
                    for (index, token) in folder.tokens.chunks(1).enumerate() {
                        let others = [3, 20].map(|count| (cache.add(), &folder.tokens[..count]));
                        let beside =
                            if index < folder.tokens.len() / 2 { &[] } else { &others[..] };
                        logits.push(
                            model.step(&mut cache, &[&[(sequence, token)], beside].concat())?,
                        );
                        others.into_iter().try_for_each(|(other, _)| cache.free(other))?;
                    }
                    anyhow::Ok((values(&Tensor::cat(&logits, 0)?)?, cache.replayed_steps()))
                };
                let ((replayed, replays), single) =
                    (decode()?, ops::with_kernel("graph=0", decode)?);
                ensure!(replays as usize > folder.tokens.len() / 2, "{policy}: {replays} replays");
                ensure!((replayed, 0) == single, "{policy}: the logits differ");
            }
            Ok(())
        })
    }

    /// The bytes that this process holds in the device's pool, and that the device has free.
    pub fn memory(device: &Device) -> Result<(u64, usize)> {
        device.synchronize()?;
        let (stream, mut used) = (device.as_cuda_device()?.cuda_stream(), 0u64);
        let (mut pool, attribute) =
            (std::ptr::null_mut(), sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT);
        // SAFETY: both calls write a value of the type that they are given.
        unsafe {
            sys::cuDeviceGetMemPool(&mut pool, stream.context().cu_device()).result()?;
            sys::cuMemPoolGetAttribute(pool, attribute, (&raw mut used).cast()).result()?;
        }
        Ok((used, stream.context().mem_get_info()?.0))
    }

    #[test]
    #[ignore = "measures the whole device, so nothing else may run"]
    fn alone_100_000_steps_leave_device_memory_where_it_was() -> Result<()> {
        let device = crate::support::gpu()?;
        let model = Folder::shipped("deepseek_v3-fp8-block")?.load(DType::BF16, Auto, &device)?;
        let mut cache = model.cache(64 * 24)?;
        let mut run = || -> Result<()> {
            let (mut sequences, mut rng) = (vec![cache.add()], SmallRng::seed_from_u64(0));
            for _ in 0..2000 {
                let (index, mut first_tokens) = (rng.random_range(0..sequences.len()), 1);
                match rng.random_range(0..40) {
                    0 if sequences.len() < 8 => {
                        sequences.insert(0, cache.add());
                        first_tokens = rng.random_range(1..40);
                    }
                    1..4 if sequences.len() < 8 => sequences.push(cache.fork(sequences[index])?),
                    4..8 if sequences.len() > 1 => cache.free(sequences.swap_remove(index))?,
                    _ => {}
                }
                for &sequence in &sequences {
                    if cache.tokens(sequence)? > 100 {
                        cache.truncate(sequence, rng.random_range(0..100))?;
                    }
                }
                let tokens = [rng.random_range(0..128); 40];
                let counts = [first_tokens].into_iter().chain(std::iter::repeat(1));
                let step: Vec<_> = sequences
                    .iter()
                    .zip(counts)
                    .map(|(&sequence, count)| (sequence, &tokens[..count]))
                    .collect();
                model.step_greedy(&mut cache, &step)?;
            }
            Ok(sequences.into_iter().try_for_each(|sequence| cache.free(sequence))?)
        };
        // The second step of each shape makes its graph.
        run().and(run())?;
        let before = memory(&device)?;
        (0..50).try_for_each(|_| run())?;
        let after = memory(&device)?;
        ensure!(after == before, "used and free bytes went from {before:?} to {after:?}");
        ensure!(cache.free_tokens() == 64 * 24, "pages were lost");
        Ok(())
    }
}
