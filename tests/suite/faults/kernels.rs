//! Padding, strides, extreme codes and extreme sizes that kernels got wrong.

use super::{UNROUNDED, full};
use crate::layers::model::{
    BLOCK, Expected, Expert, MXFP4, MXFP8, Matrix, NVFP4, PER_TENSOR, POLICIES, Stored,
    random_router, tokens, weights_of,
};
use crate::reference::{e4m3, e8m0};
use crate::support::{
    Cases, bytes, ensure_close, for_each_kernel, from_bytes, randn, values, views,
};
use anyhow::{Result, ensure};
use candle_core::{DType, Device, Module, Tensor};
use candle_fp8::{
    ActivationPolicy, Format, MaskedMoe, QuantLinear, Routing, ScaledTensor, SparseMoe, ops,
};
use candle_nn::Activation::Silu;

on_every_device!(
    garbage_in_padding_rows_changes_nothing,
    swizzle_padding_is_zeroed,
    a_zero_activation_group_contributes_zero,
    strided_input_gives_what_a_copy_gives,
    no_tokens_and_idle_experts,
    f16_output_is_narrowed_after_the_global_scale,
    small_e4m3_block_scales_are_exact,
    e8m0_edge_codes_are_exact,
    #[ignore = "takes about 12 GB"]
    activations_past_32_bit_offsets,
    #[ignore = "takes about 25 GB"]
    weights_past_32_bit_offsets
);

const SIZE: usize = 256;

fn for_each_kernel_and_policy(
    device: &Device,
    body: impl Fn(ActivationPolicy) -> Result<()>,
) -> Result<()> {
    for_each_kernel(device, || {
        let mut cases = Cases::default();
        POLICIES.into_iter().for_each(|policy| cases.check(policy, || body(policy)));
        cases.finish()
    })
}

fn garbage_in_padding_rows_changes_nothing(device: &Device) -> Result<()> {
    let is_valid = Tensor::new(&[[1u8, 0, 0, 0], [0; 4], [1, 1, 1, 0]], &Device::Cpu)?
        .unsqueeze(2)?
        .broadcast_as((3, 4, SIZE))?;
    let padded = |filler| {
        anyhow::Ok(
            is_valid
                .where_cond(&randn((3, 4, SIZE), 0)?, &full(filler, &[3, 4, SIZE])?)?
                .to_device(device)?,
        )
    };
    let counts = Tensor::new(&[1u32, 0, 3], device)?;
    [NVFP4, BLOCK, PER_TENSOR].into_iter().try_for_each(|scheme| {
        let weights = weights_of(&Expert::many(scheme, 3, SIZE, 128)?);
        for_each_kernel_and_policy(device, |policy| {
            let moe = MaskedMoe::new(&weights, Silu, policy, device)?;
            let run = |filler| values(&moe.forward(padded(filler)?, &counts, DType::BF16)?);
            ensure!(run(f32::NAN)? == run(0.)? && run(1e30)? == run(0.)?, "{} differs", scheme.0);
            Ok(())
        })
    })
}

fn swizzle_padding_is_zeroed(device: &Device) -> Result<()> {
    let scales =
        ops::quantize(&full(3., &[1, 464])?.to_device(device)?, Format::Nvfp4)?.scales().clone();
    // Leaves dirty memory of the right size for the allocator to hand out again.
    drop(from_bytes(&[0xff; 128 * 32], DType::U8, &[128 * 32])?.to_device(device)?);
    let swizzled = bytes(&ops::swizzle_scales(&scales)?)?;
    let written = swizzled.iter().filter(|&&byte| byte != 0).count();
    ensure!(
        swizzled.len() == 128 * 32 && written == 29,
        "{written} of {} bytes are set",
        swizzled.len()
    );
    Ok(())
}

fn a_zero_activation_group_contributes_zero(device: &Device) -> Result<()> {
    for scheme in [BLOCK, MXFP8, NVFP4, MXFP4] {
        // The second half of the weight must then make no difference.
        let (first, second) = (randn((64, 128), 0)?, randn((64, 128), 1)?);
        let Stored::Scaled(format) = scheme.1 else { continue };
        let weight = |sign: f64| {
            Matrix::new(
                ops::quantize(&Tensor::cat(&[&first, &(&second * sign)?], 1)?, format)?,
                scheme.2,
            )
        };
        let (plus, minus) = (weight(1.)?, weight(-1.)?);
        for_each_kernel_and_policy(device, |policy| {
            [1, 70].into_iter().try_for_each(|count| {
                let x = tokens(count, 128, DType::BF16)?
                    .pad_with_zeros(1, 0, 128)?
                    .pad_with_zeros(0, 0, 1)?
                    .to_device(device)?;
                let run = |matrix: &Matrix| {
                    values(&x.apply(&QuantLinear::new(matrix.weight(), None, policy, device)?)?)
                };
                let y = run(&plus)?;
                ensure!(
                    y == run(&minus)? && y[count * 64..] == [0.; 64],
                    "{}, {count} tokens",
                    scheme.0
                );
                Ok(())
            })
        })?;
    }
    Ok(())
}

fn strided_input_gives_what_a_copy_gives(device: &Device) -> Result<()> {
    let (experts, x) = (Expert::many(BLOCK, 4, SIZE, 128)?, tokens(6, SIZE, DType::BF16)?);
    let views = views(&x, device)?;
    for_each_kernel_and_policy(device, |policy| {
        let linear = QuantLinear::new(experts[0].up.weight(), None, policy, device)?;
        let moe = SparseMoe::new(
            random_router(4, SIZE, Routing::top_k(2), None, device)?,
            &weights_of(&experts),
            Silu,
            policy,
        )?;
        for layer in [&linear as &dyn Module, &moe] {
            for (name, view) in &views {
                ensure!(
                    values(&layer.forward(view)?)?
                        == values(&layer.forward(&x.to_device(device)?)?)?,
                    "{name} differs"
                );
            }
        }
        Ok(())
    })
}

fn no_tokens_and_idle_experts(device: &Device) -> Result<()> {
    let mut experts = Expert::many(BLOCK, 4, SIZE, 128)?;
    let x = tokens(40, SIZE, DType::BF16)?;
    let expected = Expected::new(2, |rounds| experts[2].apply(&values(&x)?, Silu, [rounds; 2]))?;
    for idle in [0, 1, 3] {
        experts[idle].down = Matrix::new(
            ops::quantize(&full(f32::NAN, &[SIZE, 128])?, Format::FP8_BLOCK)?,
            BLOCK.2,
        )?;
    }
    let logits = Tensor::new(&[[0f32, 0., 1., 0.]; 40], device)?;
    for_each_kernel_and_policy(device, |policy| {
        let router =
            random_router(4, SIZE, Routing::top_k(1).with_renormalize(true), None, device)?;
        let moe = SparseMoe::new(router, &weights_of(&experts), Silu, policy)?;
        ensure!(Tensor::zeros((0, SIZE), DType::BF16, device)?.apply(&moe)?.dims() == [0, SIZE]);
        expected.judge(&moe.forward_with_logits(&x.to_device(device)?, &logits)?, policy)
    })
}

/// One row for each block scale, whose elements all have the code `element`.
fn rows_of_scales(format: Format, element: u8, scales: &[u8], global: f32) -> Result<ScaledTensor> {
    let (rows, is_nvfp4) = (scales.len(), format == Format::Nvfp4);
    let (dtype, width) =
        if format == Format::Mxfp8 { (DType::F8E4M3, 64) } else { (DType::U8, 32) };
    let (scale_dtype, blocks) = if is_nvfp4 { (DType::F8E4M3, 4) } else { (DType::U8, 2) };
    let scales: Vec<u8> = scales.iter().flat_map(|&scale| vec![scale; blocks]).collect();
    let codes = from_bytes(&vec![element; rows * width], dtype, &[rows, width])?;
    let global = is_nvfp4.then(|| full(global, &[])).transpose()?;
    Ok(ScaledTensor::new(
        format,
        codes,
        from_bytes(&scales, scale_dtype, &[rows, blocks])?,
        global,
    )?)
}

/// Each row of `weight`, summed by a product with ones, is `expected` within `bound`.
fn ensure_row_sums(
    weight: &ScaledTensor,
    dtype: DType,
    expected: &[f64],
    bound: f64,
    device: &Device,
) -> Result<()> {
    for_each_kernel(device, || {
        let layer = QuantLinear::new(weight, None, UNROUNDED, device)?;
        [1, 70].into_iter().try_for_each(|count| {
            let y = values(&Tensor::ones((count, 64), dtype, device)?.apply(&layer)?)?;
            for (row, (found, expected)) in y.iter().zip(expected.iter().cycle()).enumerate() {
                let is_right = (found - expected).abs() <= bound * expected.abs()
                    || found.is_nan() && expected.is_nan();
                ensure!(
                    is_right,
                    "{}, {count} tokens: output {row} is {found:e}, not {expected:e}",
                    weight.format()
                );
            }
            Ok(())
        })
    })
}

fn f16_output_is_narrowed_after_the_global_scale(device: &Device) -> Result<()> {
    ensure_row_sums(
        &rows_of_scales(Format::Nvfp4, 0x77, &[0x7e], 1e-4)?,
        DType::F16,
        &[17.2032],
        1e-3,
        device,
    )
}

fn small_e4m3_block_scales_are_exact(device: &Device) -> Result<()> {
    let codes: Vec<u8> = (0..=255).collect();
    let expected: Vec<f64> = codes.iter().map(|&code| 64. * 1.5 * e4m3(code)).collect();
    ensure_row_sums(
        &rows_of_scales(Format::Nvfp4, 0x33, &codes, 1.)?,
        DType::F32,
        &expected,
        0.,
        device,
    )
}

fn e8m0_edge_codes_are_exact(device: &Device) -> Result<()> {
    let codes = [0, 134, 255];
    // Both elements stand for 4, which makes the smallest weight a normal number.
    [(Format::Mxfp8, 0x48), (Format::Mxfp4, 0x66)].into_iter().try_for_each(|(format, element)| {
        let weight = rows_of_scales(format, element, &codes, 1.)?;
        let expected = codes.map(|code| 256. * e8m0(code));
        // On a GPU the zero terms of an F32 input would turn an infinite scale into NaN as well.
        [DType::F32, DType::BF16]
            .into_iter()
            .try_for_each(|dtype| ensure_row_sums(&weight, dtype, &expected, 0., device))
    })
}

/// `layer` gives the last of `copies` runs of 50 tokens what it gives that run alone.
fn ensure_last_rows(
    layer: &dyn Module,
    cols: usize,
    copies: usize,
    bound: f64,
    device: &Device,
) -> Result<()> {
    let last = tokens(50, cols, DType::BF16)?.to_device(device)?;
    let mut runs =
        vec![randn((50, cols), 1)?.to_dtype(DType::BF16)?.to_device(device)?; copies - 1];
    runs.push(last.clone());
    let y = layer.forward(&Tensor::cat(&runs, 0)?)?;
    ensure_close(
        &y.narrow(0, 50 * (copies - 1), 50)?.force_contiguous()?,
        &layer.forward(&last)?,
        bound,
    )
}

fn activations_past_32_bit_offsets(device: &Device) -> Result<()> {
    let mut cases = Cases::default();
    for (scheme, policy) in [(BLOCK, ActivationPolicy::Checkpoint), (NVFP4, UNROUNDED)] {
        cases.check(format!("{}: 37,500 tokens x top 8 x 7168", scheme.0), || {
            let router = random_router(8, 7168, Routing::top_k(8), None, device)?;
            let moe = SparseMoe::new(
                router,
                &weights_of(&Expert::many(scheme, 8, 7168, 128)?),
                Silu,
                policy,
            )?;
            ensure_last_rows(&moe, 7168, 750, 3e-2, device)
        });
        for (rows, cols) in [(28672, 128), (128, 28672)] {
            cases.check(format!("{}: 75,000 tokens through {rows}x{cols}", scheme.0), || {
                let layer = QuantLinear::new(
                    Matrix::random(scheme, rows, cols, 0)?.weight(),
                    None,
                    policy,
                    device,
                )?;
                ensure_last_rows(&layer, cols, 1500, 1e-2, device)
            });
        }
    }
    cases.finish()
}

/// DeepSeek-V3's 256 experts, whose gates and ups have 7.5e9 elements.
fn weights_past_32_bit_offsets(device: &Device) -> Result<()> {
    let (hidden, width) = (7168, 2048);
    let (filler, last) = (
        Expert::random(BLOCK, hidden, width, 0)?.weights(),
        Expert::random(BLOCK, hidden, width, 1)?,
    );
    let weights = [vec![filler; 255], vec![last.weights()]].concat();
    let x = tokens(4, hidden, DType::BF16)?;
    let expected = Expected::new(2, |rounds| last.apply(&values(&x)?, Silu, [rounds; 2]))?;
    let router =
        random_router(256, hidden, Routing::top_k(1).with_renormalize(true), None, device)?;
    let moe = SparseMoe::new(router, &weights, Silu, ActivationPolicy::Auto)?;
    [1, 1000].into_iter().try_for_each(|copies| {
        let logits =
            Tensor::arange(0f32, 256., &Device::Cpu)?.unsqueeze(0)?.repeat((4 * copies, 1))?;
        let y = moe.forward_with_logits(
            &x.repeat((copies, 1))?.to_device(device)?,
            &logits.to_device(device)?,
        )?;
        expected.judge(&y.narrow(0, 4 * copies - 4, 4)?, ActivationPolicy::Auto)
    })
}
