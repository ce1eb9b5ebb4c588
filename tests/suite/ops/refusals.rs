//! Bad arguments are errors that say what was expected.

use super::quantized;
use crate::layers::model::random_router;
use crate::support::{Cases, ensure_close, ensure_refused, randn};
use anyhow::Result;
use candle_core::{DType, Device, Tensor, Var};
use candle_fp8::{
    ActivationPolicy, DenseMoe, Format, MlpWeights, Recipe, Routing, ScaleRounding, SparseMoe, ops,
};
use candle_nn::Activation::Silu;

on_every_device!(
    bad_arguments_are_named,
    gradients_are_an_error,
    routes_keep_the_axes_of_their_tokens
);

fn bad_arguments_are_named(device: &Device) -> Result<()> {
    let zeros = |dims: &[usize], dtype| Tensor::zeros(dims, dtype, device);
    let (x, stack) = (zeros(&[4, 64], DType::F32)?, zeros(&[2, 4, 64], DType::F32)?);
    let (one, counts) = (Tensor::new(1f32, device)?, zeros(&[2], DType::U32)?);
    let weight = quantized(&[8, 64], Format::Mxfp8, 1, device)?;
    let weights = quantized(&[2, 8, 64], Format::Nvfp4, 1, device)?;
    let too_many = zeros(&[1, 64], DType::F32)?.broadcast_as((1 << 40, 64))?;
    let matmul = |x: &Tensor, bias: Option<&Tensor>, dtype| {
        ops::scaled_matmul(x, &weight, bias, dtype).map(drop)
    };
    let masked = |counts: &Tensor, alpha| {
        ops::masked_grouped_matmul(&stack, &weights, counts, alpha, DType::F32).map(drop)
    };
    let quantize = |x: &Tensor, recipe: Recipe| ops::quantize(x, recipe).map(drop);
    let (fp8, nvfp4) = (Recipe::new(Format::Fp8Channel), Recipe::new(Format::Nvfp4));

    let mut table = vec![
        (quantize(&zeros(&[64], DType::F32)?, fp8), "two or more axes"),
        (quantize(&zeros(&[4, 64], DType::F64)?, fp8), "x has dtype F64"),
        (quantize(&zeros(&[4, 63], DType::F32)?, nvfp4), "2 divides"),
        (quantize(&too_many, fp8), "at most 16777216 rows"),
        (quantize(&x, Format::Fp8Block { rows: 0, cols: 1 }.into()), "empty"),
        (quantize(&x, fp8.with_amax_bound(-1.)), "positive"),
        (quantize(&x, nvfp4.with_rounding(ScaleRounding::Floor)), "powers of two"),
        (ops::quantize_with_scale(&x, Format::Mxfp8, &one).map(drop), "only fp8-tensor and nvfp4"),
        (ops::quantize_with_scale(&stack, nvfp4, &x).map(drop), "one number, or [2]"),
        (ops::dequantize(&weight, DType::U8).map(drop), "the output has dtype U8"),
        (matmul(&zeros(&[4, 32], DType::F32)?, None, DType::F32), "a last axis of 64"),
        (matmul(&too_many, None, DType::F32), "at most 16777216 rows"),
        (matmul(&one, None, DType::F32), "scalar"),
        (matmul(&x, Some(&zeros(&[7], DType::F32)?), DType::F32), "bias has shape [7]"),
        (matmul(&x, None, DType::F64), "the output has dtype F64"),
        (ops::scaled_matmul(&x, &weights, None, DType::F32).map(drop), "two axes"),
        (masked(&zeros(&[3], DType::U32)?, None), "counts has shape [3]"),
        (masked(&zeros(&[2], DType::I64)?, None), "U32 or I32"),
        (masked(&counts, Some(&one)), "alpha has shape []"),
        (ops::masked_quantize(&stack, &counts, nvfp4, None).map(drop), "got no scale"),
        (ops::masked_quantize(&stack, &counts, Format::FP8_BLOCK, None).map(drop), "one row"),
        (ops::masked_quantize(&x, &counts, fp8, None).map(drop), "[experts, m, k]"),
        (ops::route(&x, &Routing::top_k(65), None).map(drop), "top-k of 65"),
        (ops::route(&x, &Routing::top_k(2).with_groups(5, 1), None).map(drop), "5 groups"),
        (ops::route(&x, &Routing::top_k(2), Some(&one)).map(drop), "correction bias"),
        (ops::swizzle_scales(&x).map(drop), "U8 or F8E4M3"),
        (ops::unswizzle_scales(weight.scales(), &[8, 2]).map(drop), "[128, 4]"),
        (ops::to_fnuz(&weight).map(drop), "no FNUZ form"),
        (ops::requantize_to_max_scale(&[]).map(drop), "one or more"),
    ];
    table.push(if device.is_cpu() {
        (ops::quantize_with_scale(&x, nvfp4, &one.zeros_like()?).map(drop), "scale is 0")
    } else {
        (matmul(&x.to_device(&Device::Cpu)?, None, DType::F32), "x is on device Cpu")
    });
    let mut cases = Cases::default();
    for (result, words) in table {
        cases.check(words, || ensure_refused(result, &[words]));
    }
    cases.finish()
}

fn gradients_are_an_error(device: &Device) -> Result<()> {
    let x = Var::ones((4, 64), DType::F32, device)?;
    let weight = quantized(&[8, 64], Format::FP8_BLOCK, 1, device)?;
    let mut results = vec![
        ("scaled_matmul", ops::scaled_matmul(x.as_tensor(), &weight, None, DType::F32)?),
        ("route", ops::route(&x, &Routing::top_k(2), None)?.0),
    ];
    results.push((
        "dequantize",
        ops::dequantize(&ops::quantize(&x, Format::Fp8Channel)?, DType::F32)?,
    ));
    let mut cases = Cases::default();
    for (name, result) in results {
        cases.check(name, || ensure_refused(result.sum_all()?.backward(), &["backward"]));
    }
    cases.check("bias", || {
        let bias = Var::ones(8, DType::F32, device)?;
        let product = ops::scaled_matmul(x.detach(), &weight, Some(&bias), DType::F32);
        ensure_refused(product, &["bias", "gradient"])
    });
    cases.finish()
}

fn routes_keep_the_axes_of_their_tokens(device: &Device) -> Result<()> {
    let weight = |seed| quantized(&[32, 32], Format::Mxfp8, seed, &Device::Cpu);
    let expert = |seed| Ok(MlpWeights::new(weight(seed)?, weight(seed + 4)?, weight(seed + 8)?));
    let experts = (0..4).map(expert).collect::<Result<Vec<_>>>()?;
    let (routing, policy) = (Routing::top_k(2), ActivationPolicy::Unquantized);
    let router = random_router(4, 32, routing, None, device)?;
    let sparse = SparseMoe::new(router.clone(), &experts, Silu, policy)?;
    let dense = DenseMoe::new(router, &experts, Silu, policy)?;
    let (x, logits) = (randn((6, 32), 1)?.to_device(device)?, randn((6, 4), 2)?.to_device(device)?);
    let run = |of_x: &[usize], of_routes: &[usize]| -> Result<_> {
        let x = x.reshape([of_x, &[32]].concat())?;
        let logits = logits.reshape([of_routes, &[4]].concat())?;
        let (weights, ids) = ops::route(&logits, &routing, None)?;
        Ok([
            sparse.experts().forward(&x, &ids, &weights),
            sparse.forward_with_routes(&x, &ids, &weights),
            sparse.forward_with_logits(&x, &logits),
            dense.forward_with_logits(&x, &logits),
        ])
    };
    for result in run(&[2, 3], &[3, 2])? {
        ensure_refused(result, &["[3, 2, ", "[2, 3, 32]", "leading axes"])?;
    }
    let expected = sparse.forward_with_logits(&x, &logits)?;
    for (of_x, of_routes) in [(&[2, 3][..], &[6][..]), (&[6], &[2, 3]), (&[2, 1, 3], &[2, 3])] {
        for result in run(of_x, of_routes)? {
            ensure_close(&result?.reshape((6, 32))?, &expected, 1e-4)?;
        }
    }
    Ok(())
}
