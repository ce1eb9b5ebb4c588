//! A single-stream block of Flux, with candle's own BF16 linear layers and with quantized ones.
//! All else in it is candle's own ops, as in a model that has had only its linear layers swapped.

use super::data::random_bf16;
use super::{memory, timer};
use crate::Args;
use crate::report::Report;
use anyhow::{Result, ensure};
use candle_core::{D, DType, Device, Module, Tensor};
use candle_fp8::{ActivationPolicy, Format, QuantLinear, Weight, ops};
use candle_nn::ops::{layer_norm, rms_norm, softmax_last_dim};
use std::time::Instant;

const HIDDEN: usize = 3072;
const HEADS: usize = 24;
const MLP: usize = 4 * HIDDEN;
/// Outputs and inputs of the modulation, of q, k, v and the MLP's input, and of the output.
const SHAPES: [(usize, usize); 3] =
    [(3 * HIDDEN, HIDDEN), (3 * HIDDEN + MLP, HIDDEN), (HIDDEN, HIDDEN + MLP)];
/// Each format of a single file, with the error of the block's output beyond which it is wrong.
const FORMATS: [(Option<Format>, f64); 4] = [
    (None, 1e-2),
    (Some(Format::Fp8Tensor), 0.15),
    (Some(Format::Mxfp8), 0.15),
    (Some(Format::Nvfp4), 0.4),
];

pub fn run(args: &Args, device: &Device, report: &mut Report) -> Result<()> {
    // candle has no BF16 product on the CPU that is worth timing.
    let dtype = device.bf16_default_to_f32();
    let random = |dims: &[usize], size: f64| {
        anyhow::Ok((random_bf16(dims, device)? * size)?.to_dtype(dtype)?)
    };
    let parameters =
        |(n, k)| anyhow::Ok((random(&[n, k], (k as f64).sqrt().recip())?, random(&[n], 0.1)?));
    let parameters = SHAPES.into_iter().map(parameters).collect::<Result<Vec<_>>>()?;
    for tokens in args.tokens_or(&[4096]) {
        let (x, time) = (random(&[1, tokens, HIDDEN], 1.)?, random(&[1, 1, HIDDEN], 1.)?);
        let wide = random(&[1, tokens, HIDDEN + MLP], 1.)?;
        let expected = Block::new(&parameters, None)?.change(&x, &time)?.to_dtype(DType::F32)?;
        for (format, tolerance) in FORMATS {
            let name = format.map_or("candle-bf16".into(), |format| format.to_string());
            let name = format!("flux/{name}/{tokens}");
            let measure = || {
                let block = Block::new(&parameters, format)?;
                let wrong = (block.change(&x, &time)?.to_dtype(DType::F32)? - &expected)?;
                let error = f64::from((wrong.norm()? / expected.norm()?)?.to_scalar::<f32>()?);
                ensure!(error <= tolerance, "it is off by {error:.3e}; the bound is {tolerance}");
                let whole = || (&x + block.change(&x, &time)?).map(drop);
                let linears = || {
                    let mut calls = block.layers.iter().zip([&time, &x, &wide]);
                    calls.try_for_each(|(layer, x)| layer.forward(x).map(drop))
                };
                let mebibytes = |bytes: usize| bytes as f64 / f64::from(1 << 20);
                Ok(vec![
                    ("linear_us", micros(device, &linears)?),
                    ("us", micros(device, &whole)?),
                    ("weights_mib", mebibytes(block.weight_bytes)),
                    ("linear_peak_mib", mebibytes(memory::peak_bytes(device, linears)?)),
                    ("peak_mib", mebibytes(memory::peak_bytes(device, whole)?)),
                    ("error", error),
                ])
            };
            if args.wants(&name) {
                report.record(&name, measure());
            }
        }
    }
    Ok(())
}

/// The median of eager calls, as a diffusion model makes them. They keep the host far ahead.
fn micros(device: &Device, call: &dyn Fn() -> candle_core::Result<()>) -> Result<f64> {
    const ROUND: usize = 4;
    let round = |_| {
        device.synchronize()?;
        let start = Instant::now();
        (0..ROUND).try_for_each(|_| call())?;
        device.synchronize()?;
        Ok(start.elapsed().as_secs_f64() * 1e6 / ROUND as f64)
    };
    memory::keep_freed(device)?;
    Ok(timer::median((0..7).map(round).collect::<Result<_>>()?))
}

struct Block {
    layers: Vec<Box<dyn Module>>,
    weight_bytes: usize,
}

impl Block {
    /// The layers round their input as those of a ComfyUI file in `format` do.
    fn new(parameters: &[(Tensor, Tensor)], format: Option<Format>) -> Result<Self> {
        let mut block = Self { layers: Vec::new(), weight_bytes: 0 };
        for (weight, bias) in parameters {
            let Some(format) = format else {
                block.weight_bytes += weight.elem_count() * weight.dtype().size_in_bytes();
                block
                    .layers
                    .push(Box::new(candle_nn::Linear::new(weight.clone(), Some(bias.clone()))));
                continue;
            };
            let input = if format == Format::Fp8Tensor { Format::Fp8Channel } else { format };
            let values = Weight::new(ops::quantize(weight, format)?).with_dynamic_input(input);
            let layer =
                QuantLinear::new(values, Some(bias), ActivationPolicy::Auto, weight.device())?;
            block.weight_bytes += layer.weight_bytes();
            block.layers.push(Box::new(layer));
        }
        Ok(block)
    }

    /// What the block adds to `x`. It leaves out RoPE.
    fn change(&self, x: &Tensor, time: &Tensor) -> candle_core::Result<Tensor> {
        let (tokens, width) = (x.dim(1)?, HIDDEN / HEADS);
        let by = self.layers[0].forward(&time.silu()?)?.flatten_all()?.chunk(3, 0)?;
        let inner = self.layers[1].forward(&layer_norm(x, &(&by[1] + 1.)?, &by[0], 1e-6)?)?;
        let by_head = |part: usize| {
            let part = inner.narrow(D::Minus1, part * HIDDEN, HIDDEN)?;
            part.reshape((tokens, HEADS, width))?.transpose(0, 1)?.contiguous()
        };
        let ones = Tensor::ones(width, x.dtype(), x.device())?;
        let q = (rms_norm(&by_head(0)?, &ones, 1e-6)? / (width as f64).sqrt())?;
        let scores = q.matmul(&rms_norm(&by_head(1)?, &ones, 1e-6)?.t()?)?;
        let heads = softmax_last_dim(&scores)?.matmul(&by_head(2)?)?;
        let heads = heads.transpose(0, 1)?.reshape((1, tokens, HIDDEN))?;
        let mlp = inner.narrow(D::Minus1, 3 * HIDDEN, MLP)?.gelu()?;
        self.layers[2].forward(&Tensor::cat(&[heads, mlp], D::Minus1)?)?.broadcast_mul(&by[2])
    }
}
