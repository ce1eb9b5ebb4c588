//! The masked MoE against F64.

use super::model::{
    Expected, Expert, Input, MAIN_SCHEMES, MXFP4, Matrix, NVFP4, POLICIES, Rounds, STATIC, patchy,
    tokens, weights_of,
};
use crate::reference::dequantize;
use crate::support::{Cases, ensure_refused, for_each_kernel, values};
use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::ops::{self, Overlap};
use candle_fp8::{
    ActivationPolicy, Format, MaskedMoe, PackedExperts, Recipe, ScaleLayout, ScaledTensor,
};
use candle_nn::Activation;

on_every_device!(
    rows_past_the_count_are_never_read,
    flashinfer_arguments_and_quantized_input,
    every_expert_signals_its_completion
);

/// `x [E, m, k]` with `filler` below each expert's count.
fn padded(x: &Tensor, counts: &[u32], filler: f64) -> Result<Tensor> {
    let (_, m, k) = x.dims3()?;
    let mut all = values(x)?;
    for (rows, &count) in all.chunks_mut(m * k).zip(counts) {
        rows[m.min(count as usize) * k..].fill(filler);
    }
    Ok(Tensor::from_vec(all, x.dims(), &Device::Cpu)?.to_dtype(x.dtype())?)
}

/// `is_quantized` says that `x` has been rounded already.
fn expected(experts: &[Expert], x: &[f64], counts: &[u32], is_quantized: bool) -> Result<Expected> {
    let (size, hidden) = (x.len() / experts.len(), experts[0].gate.cols());
    Expected::new(2, |rounds| {
        let mut outputs = Vec::new();
        for ((expert, rows), &count) in experts.iter().zip(x.chunks(size)).zip(counts) {
            let valid = &rows[..size.min(count as usize * hidden)];
            let mut output = expert.apply(
                valid,
                Activation::Silu,
                [if is_quantized { Rounds::Nothing } else { rounds }, rounds],
            )?;
            output.resize(size, 0.);
            outputs.extend(output);
        }
        Ok(outputs)
    })
}

fn judge(y: &Tensor, expected: &Expected, counts: &[u32], policy: ActivationPolicy) -> Result<()> {
    expected.judge(y, policy)?;
    ensure!(values(y)? == values(&padded(y, counts, 0.)?)?, "the padding is not zero");
    Ok(())
}

fn rows_past_the_count_are_never_read(device: &Device) -> Result<()> {
    let mut cases = Cases::default();
    for scheme in [&MAIN_SCHEMES[..], &[STATIC, MXFP4]].concat() {
        for (m, hidden, width, dtype) in
            [(4, 256, 128, DType::F32), (20, 144, 80, DType::F16), (140, 128, 256, DType::BF16)]
        {
            cases.check(
                format!("{}, {dtype:?} [5, {m}, {hidden}], width {width}", scheme.0),
                || {
                    let counts = [1, 0, m as u32, m as u32 / 2 + 1, u32::MAX];
                    let experts = Expert::many(scheme, 5, hidden, width)?;
                    let x = padded(
                        &tokens(5 * m, hidden, dtype)?.reshape((5, m, hidden))?,
                        &counts,
                        f64::NAN,
                    )?;
                    let expected = expected(&experts, &values(&x)?, &counts, false)?;
                    let (x, on_device) = (x.to_device(device)?, Tensor::new(&counts, device)?);
                    for_each_kernel(device, || {
                        let mut cases = Cases::default();
                        for policy in POLICIES {
                            let moe = MaskedMoe::new(
                                &weights_of(&experts),
                                Activation::Silu,
                                policy,
                                device,
                            )?;
                            cases.check(policy, || {
                                judge(
                                    &moe.forward(&x, &on_device, dtype)?,
                                    &expected,
                                    &counts,
                                    policy,
                                )
                            });
                        }
                        cases.finish()
                    })
                },
            );
        }
    }
    cases.finish()
}

/// The arguments of one of FlashInfer's products: for each expert, the parts of its weight.
fn pack(experts: &[Vec<&Matrix>], layout: ScaleLayout, device: &Device) -> Result<PackedExperts> {
    let (mut codes, mut scales, mut alphas, mut globals) = (vec![], vec![], vec![], vec![]);
    for part in experts.iter().flatten() {
        let (candle_fp8::Operand::Scaled(weight), Input::Calibrated(_, input_scale)) =
            (&part.operand, part.input)
        else {
            anyhow::bail!("not a W4A4 weight")
        };
        codes.push(weight.codes().clone());
        scales.push(weight.scales().clone());
        alphas.push(
            weight.global_scale().context("no global scale")?.to_scalar::<f32>()? * input_scale,
        );
        globals.push(input_scale.recip());
    }
    let (count, parts) = (experts.len(), experts[0].len());
    let stack = |all: &[Tensor]| Tensor::cat(all, 0)?.reshape((count, (), all[0].dim(1)?));
    let scales = match layout {
        ScaleLayout::RowMajor => stack(&scales)?,
        _ => ops::swizzle_scales(&stack(&scales)?)?,
    };
    let alpha = Tensor::from_vec(alphas, (count, parts), device)?;
    let global = Tensor::from_iter(globals.into_iter().step_by(parts), device)?;
    Ok(PackedExperts::new(
        &stack(&codes)?.to_device(device)?,
        &scales.to_device(device)?,
        layout,
        &alpha,
        &global,
    )?)
}

/// `x` as it may arrive: whole, packed with either layout of scales, and with the experts last.
fn spellings(
    moe: &MaskedMoe,
    x: &ScaledTensor,
    device: &Device,
) -> Result<Vec<(&'static str, ScaledTensor)>> {
    let (experts, rows, cols) = x.scales().dims3()?;
    let tiles = vec![experts, rows.div_ceil(128), cols.div_ceil(4), 32, 4, 4];
    let swizzled = ops::swizzle_scales(x.scales())?.reshape(tiles)?.to_device(device)?;
    let x = x.to_device(device)?;
    let codes_last = x.codes().permute((1, 2, 0))?;
    Ok(vec![
        ("plain", moe.packed_input(x.codes(), x.scales(), ScaleLayout::RowMajor)?),
        ("swizzled", moe.packed_input(x.codes(), &swizzled, ScaleLayout::Swizzled128x4)?),
        (
            "experts last",
            moe.expert_last_input(&codes_last.contiguous()?, &x.scales().permute((1, 2, 0))?)?,
        ),
        (
            "experts last, swizzled",
            moe.expert_last_input(&codes_last, &swizzled.permute([3, 4, 1, 5, 2, 0])?)?,
        ),
        ("whole", x),
    ])
}

fn flashinfer_arguments_and_quantized_input(device: &Device) -> Result<()> {
    let (m, hidden, counts) = (130, 208, [130, 0, 1]);
    let experts = Expert::many(NVFP4, 3, hidden, 96)?;
    let input_scales = experts.iter().map(|expert| match expert.gate.input {
        Input::Calibrated(_, scale) => scale,
        _ => f32::NAN,
    });
    let x = padded(&patchy(3 * m, hidden, 1., 0)?.reshape((3, m, hidden))?, &counts, f64::NAN)?;
    let quantized = ops::quantize_with_scale(
        &x,
        Recipe::new(Format::Nvfp4),
        &Tensor::from_iter(input_scales, &Device::Cpu)?,
    )?;
    let of_plain = expected(&experts, &values(&x)?, &counts, false)?;
    let of_quantized = expected(&experts, &dequantize(&quantized)?, &counts, true)?;

    let gate_ups: Vec<_> = experts.iter().map(|expert| vec![&expert.gate, &expert.up]).collect();
    let downs: Vec<_> = experts.iter().map(|expert| vec![&expert.down]).collect();
    let (gate_up, down) = (
        pack(&gate_ups, ScaleLayout::Swizzled128x4, device)?,
        pack(&downs, ScaleLayout::RowMajor, device)?,
    );
    ensure_refused(
        MaskedMoe::from_packed(&down, &down, ActivationPolicy::Auto, device),
        &["gate and up", "[3, 192, 208]"],
    )?;

    let (x, on_device) =
        (x.to_device(device)?, Tensor::new(&counts.map(|count| count as i32), device)?);
    for_each_kernel(device, || {
        let mut cases = Cases::default();
        for policy in POLICIES {
            let moe = MaskedMoe::from_packed(&gate_up, &down, policy, device)?;
            cases.check(policy, || {
                judge(&moe.forward(&x, &on_device, DType::F32)?, &of_plain, &counts, policy)
            });
            for (name, x) in spellings(&moe, &quantized, device)? {
                let y = || moe.forward(&x, &on_device, DType::BF16);
                cases.check(format!("{policy}, {name}"), || {
                    judge(&y()?, &of_quantized, &counts, policy)
                });
            }
        }
        cases.finish()
    })
}

fn every_expert_signals_its_completion(device: &Device) -> Result<()> {
    let (count, m, hidden) = (11, 70, 256);
    let weights = weights_of(&Expert::many(NVFP4, count, hidden, 64)?);
    let x =
        tokens(count * m, hidden, DType::BF16)?.reshape((count, m, hidden))?.to_device(device)?;
    let counts = Tensor::from_iter((0..count as u32).map(|expert| expert * 7), device)?;
    for_each_kernel(device, || {
        let moe =
            MaskedMoe::new(&weights, Activation::Silu, ActivationPolicy::Unquantized, device)?;
        let completed = Tensor::zeros(count, DType::U32, device)?;
        let mut overlap = Overlap::default();
        (overlap.sm_limit, overlap.completed) = (Some(3), Some(completed.clone()));
        for calls in 1..=2 {
            let y = moe.forward_overlapped(&x, &counts, DType::BF16, &overlap)?;
            crate::support::ensure_close(&y, &moe.forward(&x, &counts, DType::BF16)?, 5e-3)?;
            ensure!(
                completed.to_vec1::<u32>()? == vec![calls; count],
                "{completed} after {calls} calls"
            );
        }
        Ok(())
    })
}

#[cfg(feature = "cuda")]
mod the_start_event_lies_within_the_call {
    use super::*;
    use candle_core::cuda::cudarc::driver::sys::CUevent_flags;
    use std::sync::Arc;

    #[test]
    fn cuda() -> Result<()> {
        let device = &crate::support::gpu()?;
        let weights = weights_of(&Expert::many(NVFP4, 2, 256, 64)?);
        let moe = MaskedMoe::new(&weights, Activation::Silu, ActivationPolicy::Auto, device)?;
        let x = tokens(16, 256, DType::BF16)?.reshape((2, 8, 256))?.to_device(device)?;
        let counts = Tensor::new(&[8u32, 3], device)?;
        let (stream, timed) =
            (device.as_cuda_device()?.cuda_stream(), Some(CUevent_flags::CU_EVENT_DEFAULT));
        let event = Arc::new(stream.context().new_event(timed)?);
        let mut overlap = Overlap::default();
        overlap.start_event = Some(event.clone());

        let before = stream.record_event(timed)?;
        let y = moe.forward_overlapped(&x, &counts, DType::BF16, &overlap)?;
        let after = stream.record_event(timed)?;
        // Asking about an event that was never recorded is an error.
        ensure!(before.elapsed_ms(&event)? > 0. && event.elapsed_ms(&after)? > 0., "out of order");
        ensure!(values(&y)? == values(&moe.forward(&x, &counts, DType::BF16)?)?, "another output");
        Ok(())
    }
}
