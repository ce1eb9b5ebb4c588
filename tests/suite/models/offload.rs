//! Whole models with their experts in host memory.

use super::{Folder, for_each_folder};
use crate::support::ensure_refused;
use anyhow::{Result, ensure};
use candle_core::{DType, Device};
use candle_fp8::models::{Decoder, DecoderSize};
use candle_fp8::{Checkpoint, Format, QuantConfig};
use candle_nn::VarBuilder;

fn open(
    folder: &Folder,
    dtype: DType,
    device: &Device,
) -> Result<(QuantConfig, VarBuilder<'static>)> {
    // SAFETY: no test writes to these folders.
    let checkpoint = unsafe { Checkpoint::open(&folder.dir)? };
    Ok((checkpoint.quant_config(), checkpoint.var_builder(dtype, device)))
}

#[test]
fn the_size_is_known_before_loading() -> Result<()> {
    for_each_folder(|folder| {
        let ((quant, vb), config) = (open(folder, DType::BF16, &Device::Cpu)?, folder.config()?);
        let size = DecoderSize::of(&config, &quant, &vb);
        let files =
            Checkpoint::files(&folder.dir)?.into_iter().map(|file| Ok(file.metadata()?.len()));
        // A tied embedding counts twice, and a layer that predicts later tokens not at all.
        let share = size.total as f64 / files.sum::<Result<u64>>()? as f64;
        ensure!((0.5..1.5).contains(&share), "{size:?} is {share:.2} of the files");
        let has_experts = (0..config.layers())
            .any(|layer| candle_fp8::MoeConfig::from_dir(&folder.dir, layer).is_ok());
        ensure!((quant.footprint(&vb).experts > 0) == has_experts, "{:?}", quant.footprint(&vb));
        Ok(())
    })?;
    let (quant, vb) = open(&Folder::shipped("granitemoe-small-bf16")?, DType::BF16, &Device::Cpu)?;
    let in_fp4 = quant.clone().with_quantize_on_load(Format::Nvfp4).footprint(&vb);
    ensure!(in_fp4.experts * 32 == quant.footprint(&vb).experts * 9, "NVFP4 has 4.5 bits");
    Ok(())
}

#[test]
fn a_model_that_fits_neither_memory_is_refused() -> Result<()> {
    let folder = Folder::shipped("mixtral-fp8-static")?;
    let ((quant, vb), config) = (open(&folder, DType::F32, &Device::Cpu)?, folder.config()?);
    let mut size = DecoderSize::of(&config, &quant, &vb);
    size.check(size.least_on_gpu)?;
    ensure_refused(
        size.check(size.least_on_gpu - 1),
        &["the model takes", "GPU memory; expected at least"],
    )?;
    if cfg!(target_os = "linux") {
        size.on_host = 1 << 50;
        ensure_refused(
            size.check(24 << 30),
            &["24.0 GiB of GPU", "expected 1048576.0 GiB of host"],
        )?;
    }
    ensure!(
        Decoder::load(&config.with_gpu_budget(1), &quant, vb)?.offload().is_none(),
        "the CPU has no budget"
    );
    Ok(())
}

#[cfg(feature = "cuda")]
mod cuda {
    use super::super::batches::cuda::memory;
    use super::super::for_each_model;
    use super::super::logits::{F32_BOUND, HALF_BOUND, in_steps};
    use super::*;
    use crate::support::{least_budget, relative_error, values};
    use anyhow::Context;
    use candle_core::Tensor;
    use candle_fp8::{ActivationPolicy, Offload, ops};
    use std::sync::atomic::{AtomicU64, Ordering};

    /// Calls `check` for each MoE checkpoint with all of its experts on the host, some, and none.
    fn under_each_budget(
        (dtype, policy, cpu_share): (DType, ActivationPolicy, f32),
        check: impl Fn(&Folder, &Decoder, &Decoder, &Offload) -> Result<()>,
    ) -> Result<()> {
        let device = crate::support::gpu()?;
        let of_folder = |folder: &Folder| {
            let ((quant, vb), config) = (open(folder, dtype, &device)?, folder.config()?);
            if quant.footprint(&vb).experts == 0 {
                return Ok(());
            }
            let (quant, offload) = (quant.with_policy(policy), Offload::new(0, &device)?);
            offload.set_cpu_share(cpu_share)?;
            let resident = Decoder::load(&config, &quant, vb.clone())?;
            // A budget holds at least one layer, which may be all that these models have.
            let load = || Decoder::load(&config, &quant.clone().with_offload(&offload), vb.clone());
            let [_, model, _] = [load()?, load()?, load()?];
            let least = least_budget(&offload)?;
            offload.set_budget(usize::MAX)?;
            let all = offload.usage()?.gpu_bytes;
            for budget in [least, least + (all - least) * 3 / 4, all] {
                offload.set_budget(budget)?;
                check(folder, &model, &resident, &offload)
                    .with_context(|| format!("{budget} of {all} bytes"))?;
                let usage = offload.usage()?;
                let has = [usage.cached_experts > 0, usage.misses > 0];
                ensure!(has == [budget > least, budget < all], "{usage:?}");
            }
            Ok(())
        };
        for_each_folder(of_folder).and(for_each_model(of_folder))
    }

    /// The logits after the first tokens, as they are decoded beside two other sequences.
    fn in_a_batch(folder: &Folder, model: &Decoder) -> Result<Tensor> {
        let (mut cache, tokens) = (model.cache(1024)?, &folder.tokens);
        let [first, own, last] = [(); 3].map(|()| cache.add());
        let mut rows = Vec::new();
        for at in 0..12 {
            let step =
                [(first, at + 5), (own, at), (last, at + 9)].map(|(id, at)| (id, &tokens[at..=at]));
            rows.push(model.step(&mut cache, &step)?.get(1)?);
        }
        ensure!(cache.replayed_steps() >= 8, "{} steps were replayed", cache.replayed_steps());
        Ok(Tensor::stack(&rows, 0)?)
    }

    #[test]
    fn every_checkpoint_gives_its_logits() -> Result<()> {
        under_each_budget((DType::F32, ActivationPolicy::Unquantized, 0.), |folder, model, _, _| {
            let (tokens, logits) = (&folder.tokens[..20], &folder.logits);
            folder.compare("a prompt", &folder.one_pass(model)?, logits, F32_BOUND)?;
            folder.compare(
                "token by token",
                &in_steps(model, tokens, 1)?,
                &logits.narrow(0, 0, 20)?,
                F32_BOUND,
            )?;
            folder.compare(
                "in a batch",
                &in_a_batch(folder, model)?,
                &logits.narrow(0, 0, 12)?,
                F32_BOUND,
            )
        })
    }

    #[test]
    fn experts_on_the_cpu_keep_the_bound_of_half_precision() -> Result<()> {
        let on_cpu = AtomicU64::new(0);
        under_each_budget(
            (DType::BF16, ActivationPolicy::Unquantized, 1.),
            |folder, model, resident, offload| {
                let expected = folder.logits.narrow(0, 0, 12)?;
                for decode in [
                    |folder: &Folder, model: &Decoder| in_steps(model, &folder.tokens[..12], 1),
                    in_a_batch,
                ] {
                    // BF16 itself takes some of the recurrent models past the bound.
                    let usual =
                        relative_error(&values(&decode(folder, resident)?)?, &values(&expected)?);
                    folder.compare(
                        "on the CPU",
                        &decode(folder, model)?,
                        &expected,
                        HALF_BOUND.max(2. * usual),
                    )?;
                }
                on_cpu.fetch_add(offload.usage()?.computed_by_cpu, Ordering::Relaxed);
                Ok(())
            },
        )?;
        ensure!(on_cpu.into_inner() > 0, "the CPU computed no expert");
        Ok(())
    }

    /// With a kernel that is forced, layers on the GPU choose what offloaded ones do.
    fn gives_the_bits_of_a_resident_model(policy: ActivationPolicy) -> Result<()> {
        let logits = |folder: &Folder, model: &Decoder| {
            let long = folder.tokens.iter().cycle().take(model.config().context().min(512));
            let prompt = model.sequence()?.forward(&long.copied().collect::<Vec<_>>())?;
            let decoded = in_steps(model, &folder.tokens[..12], 1)?;
            anyhow::Ok([values(&prompt)?, values(&decoded)?, values(&in_a_batch(folder, model)?)?])
        };
        under_each_budget((DType::BF16, policy, 0.), |folder, model, resident, _| {
            ops::with_kernel("gemv=0,fold=0", || {
                let (found, expected) = (logits(folder, model)?, logits(folder, resident)?);
                let errors = [0, 1, 2].map(|part| relative_error(&found[part], &expected[part]));
                ensure!(found == expected, "prompt, steps and batch differ by {errors:?}");
                Ok(())
            })
        })
    }

    #[test]
    fn auto_gives_the_bits_of_a_resident_model() -> Result<()> {
        gives_the_bits_of_a_resident_model(ActivationPolicy::Auto)
    }

    #[test]
    fn the_checkpoints_rounding_gives_the_bits_of_a_resident_model() -> Result<()> {
        gives_the_bits_of_a_resident_model(ActivationPolicy::Checkpoint)
    }

    #[test]
    fn a_model_runs_without_pinned_memory() -> Result<()> {
        let (folder, device) = (Folder::shipped("mixtral-sliding-bf16")?, crate::support::gpu()?);
        let (quant, vb) = open(&folder, DType::F32, &device)?;
        let offload = Offload::new(0, &device)?.with_pinned_memory(false);
        let quant = quant.with_policy(ActivationPolicy::Unquantized).with_offload(&offload);
        let load = || anyhow::Ok(Decoder::load(&folder.config()?, &quant, vb.clone())?);
        let [model, _] = [load()?, load()?];
        offload.set_budget(least_budget(&offload)?)?;
        folder.compare(
            "token by token",
            &in_steps(&model, &folder.tokens, 1)?,
            &folder.logits,
            F32_BOUND,
        )?;
        ensure!(offload.usage().is_ok_and(|usage| usage.misses > 0 && !usage.is_pinned));
        Ok(())
    }

    #[test]
    #[ignore = "measures the whole device, so nothing else may run"]
    fn alone_10_000_steps_stay_within_the_budget() -> Result<()> {
        let (folder, device) = (Folder::shipped("granitemoe-small-bf16")?, crate::support::gpu()?);
        let ((quant, vb), config) = (open(&folder, DType::BF16, &device)?, folder.config()?);
        let load =
            |budget| Decoder::load(&config.clone().with_gpu_budget(budget), &quant, vb.clone());
        let usage = |model: &Decoder| anyhow::Ok(model.offload().context("no offload")?.usage()?);
        ensure_refused(load(1000), &["the model takes", "expected at least"])?;
        let whole = load(usize::MAX)?;
        let budget =
            whole.weight_bytes() - usage(&whole)?.host_bytes + usage(&whole)?.gpu_bytes * 4 / 5;
        drop(whole);

        // Norms and RoPE are no matrices, and so are outside the budget.
        let empty = memory(&device)?.0;
        let resident = Decoder::load(&config, &quant, vb.clone())?;
        let outside = (memory(&device)?.0 - empty) as usize - resident.weight_bytes();
        drop(resident);
        let model = load(budget)?;
        let taken = (memory(&device)?.0 - empty) as usize - outside;
        ensure!(taken <= budget, "the weights take {taken} of {budget} bytes");

        let mut cache = model.cache(1024)?;
        let mut run = |rounds: u32| -> Result<_> {
            for round in 0..rounds {
                let sequence = cache.add();
                model.step_greedy(&mut cache, &[(sequence, &[round % 100; 300])])?;
                for step in 0..100 {
                    model.step_greedy(&mut cache, &[(sequence, &[(round + step * step) % 100])])?;
                }
                cache.free(sequence)?;
            }
            Ok(memory(&device)?.0)
        };
        let (warm, last) = (run(3)?, run(100)?);
        ensure!(
            last == warm && usage(&model)?.misses > 1000,
            "from {warm} to {last} bytes; {:?}",
            usage(&model)?
        );
        Ok(())
    }
}
