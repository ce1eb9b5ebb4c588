//! `scaled_matmul` against an F64 product of the same operands.

use super::Input::{self, Plain, Scaled};
use super::{GROUP_128, ensure_near, ensure_same, product_bound, quantized, uneven, width_for};
use crate::reference::{self, Decoded};
use crate::support::{Cases, DTYPES, FORMATS, for_each_kernel, randn, values, views};
use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::{Format, Operand, ScaledTensor, ops};

on_every_device!(
    every_pair_of_layouts,
    token_counts_from_one_to_a_thousand,
    ragged_weights,
    odd_block_sizes,
    real_sizes,
    strides_offsets_and_leading_axes,
    bad_values_stay_in_their_token,
    a_second_run_gives_the_same_bits,
);

pub(super) const INPUTS: [Input; 9] = [
    Plain(DType::F32),
    Plain(DType::F16),
    Plain(DType::BF16),
    Scaled(Format::Fp8Tensor),
    Scaled(Format::Fp8Channel),
    Scaled(GROUP_128),
    Scaled(Format::Mxfp8),
    Scaled(Format::Nvfp4),
    Scaled(Format::Mxfp4),
];

/// The activations that checkpoints pair with weights of `format`.
pub(super) fn usual_input(format: Format) -> Input {
    match format {
        Format::Fp8Block { cols, .. } => Scaled(Format::Fp8Block { rows: 1, cols }),
        _ => Scaled(format),
    }
}

/// Checks every output of a small product. Of a large one it checks each token and each row of the
/// weight against a few of the other kind, so that no tile goes unseen.
fn check_product(x: &Operand, weight: &ScaledTensor, with_bias: bool, dtype: DType) -> Result<()> {
    let (device, rows, cols) = (weight.device(), weight.dims()[0], weight.dims()[1]);
    let bias = with_bias
        .then(|| randn(rows, 9)?.to_dtype(dtype)?.to_device(device).map_err(anyhow::Error::from))
        .transpose()?;
    let biases = bias.as_ref().map_or(Ok(vec![0.; rows]), values)?;
    let (inputs, weights) = (reference::dequantize(x)?, Decoded::new(weight)?);
    let tokens = inputs.len() / cols;
    let row_step = if rows * cols > 1 << 21 { 7 } else { 1 };
    let token_step =
        (inputs.len() * rows / row_step / (1 << 22)).clamp(1, tokens.min(rows / row_step)) | 1;
    let (mut sample, mut expected) = (Vec::new(), vec![0.; tokens * rows]);
    for (nth, row) in (0..rows).rev().step_by(row_step).enumerate() {
        let weights = weights.row(row);
        for token in (nth % token_step..tokens).step_by(token_step) {
            sample.push(token * rows + row);
            expected[token * rows + row] =
                reference::dot(&inputs[token * cols..][..cols], &weights) + biases[row];
        }
    }
    for_each_kernel(device, || {
        let out = ops::scaled_matmul(x, weight, bias.as_ref(), dtype)?;
        let dims = [&x.dims()[..x.dims().len() - 1], &[rows]].concat();
        ensure!(out.dims() == dims && out.dtype() == dtype, "the result is {out:?}");
        let (all, mut found) = (values(&out)?, vec![0.; tokens * rows]);
        sample.iter().for_each(|&index| found[index] = all[index]);
        ensure_near(&found, &expected, rows, product_bound(device, x, dtype))
    })
}

/// `[tokens, rows, cols]`. The seed also picks the output's dtype and whether there is a bias.
pub(super) fn check_case(
    cases: &mut Cases,
    input: Input,
    format: Format,
    [tokens, rows, cols]: [usize; 3],
    seed: usize,
    device: &Device,
) {
    let cols = width_for(cols, input, format);
    let (dtype, with_bias) =
        ([DType::F32, DType::BF16, DType::F32, DType::F16][seed % 4], seed % 3 == 1);
    let label = format!(
        "{input:?} [{tokens}, {cols}] x {format} [{rows}, {cols}] to {dtype:?}, bias {with_bias}"
    );
    cases.check(label, || {
        let weight = quantized(&[rows, cols], format, seed as u64, device)?;
        check_product(
            &input.random(&[tokens, cols], !seed as u64, device)?,
            &weight,
            with_bias,
            dtype,
        )
    });
}

fn check_table(
    table: impl Iterator<Item = (Input, Format, [usize; 3])>,
    device: &Device,
) -> Result<()> {
    let mut cases = Cases::default();
    for (index, (input, format, sizes)) in table.enumerate() {
        // Not the index itself, which would tie the output's dtype to one column of the table.
        check_case(&mut cases, input, format, sizes, index + index / 4 + index / 12, device);
    }
    cases.finish()
}

/// Each format with BF16 activations and with its usual quantized ones.
fn usual_pairs(sizes: [usize; 3]) -> impl Iterator<Item = (Input, Format, [usize; 3])> {
    let pairs = move |format| [Plain(DType::BF16), usual_input(format)].map(|x| (x, format, sizes));
    FORMATS.into_iter().flat_map(pairs)
}

fn every_pair_of_layouts(device: &Device) -> Result<()> {
    let pairs = INPUTS.into_iter().flat_map(|input| FORMATS.map(|format| (input, format)));
    let table = pairs
        .flat_map(|(x, format)| [[3, 144, 384], [70, 136, 272]].map(|sizes| (x, format, sizes)));
    check_table(table, device)
}

fn token_counts_from_one_to_a_thousand(device: &Device) -> Result<()> {
    let tokens = [1, 2, 4, 5, 7, 16, 17, 33, 65, 129, 300, 1000];
    check_table(tokens.into_iter().flat_map(|tokens| usual_pairs([tokens, 192, 256])), device)
}

fn ragged_weights(device: &Device) -> Result<()> {
    let sizes = [
        [1, 1, 1],
        [40, 1, 2],
        [3, 7, 5],
        [1, 129, 131],
        [9, 33, 1000],
        [130, 161, 203],
        [20, 300, 24],
        [2, 50, 4100],
    ];
    check_table(sizes.into_iter().flat_map(usual_pairs), device)
}

fn odd_block_sizes(device: &Device) -> Result<()> {
    let blocks = [
        (1, 1),
        (3, 5),
        (1, 16),
        (32, 32),
        (64, 64),
        (1, 128),
        (128, 48),
        (100, 200),
        (256, 256),
        (999, 999),
    ];
    let formats = blocks.map(|(rows, cols)| Format::Fp8Block { rows, cols });
    let table = formats.into_iter().flat_map(|format| {
        let inputs = [
            (Plain(DType::F32), 1),
            (Plain(DType::BF16), 67),
            (usual_input(format), 37),
            (Scaled(format), 5),
        ];
        inputs.map(|(input, tokens)| (input, format, [tokens, 150, 420]))
    });
    check_table(table, device)
}

/// Shapes of DeepSeek-V3 and V2-Lite, which are ragged in N and in K.
fn real_sizes(device: &Device) -> Result<()> {
    let mut cases = Cases::default();
    for (format, rows, cols) in [
        (Format::FP8_BLOCK, 576, 7168),
        (Format::FP8_BLOCK, 2048, 10944),
        (Format::Fp8Channel, 7168, 2048),
        (Format::Mxfp8, 576, 7168),
        (Format::Nvfp4, 1408, 7168),
    ] {
        let weight = quantized(&[rows, cols], format, 1, device)?;
        for (input, tokens, dtype) in [
            (Plain(DType::BF16), 1, DType::F32),
            (Plain(DType::F32), 16, DType::F32),
            (usual_input(format), 140, DType::BF16),
        ] {
            cases.check(format!("{tokens} {input:?} tokens x {format} [{rows}, {cols}]"), || {
                check_product(&input.random(&[tokens, cols], 2, device)?, &weight, false, dtype)
            });
        }
    }
    cases.finish()
}

fn strides_offsets_and_leading_axes(device: &Device) -> Result<()> {
    let mut cases = Cases::default();
    for (format, dtype) in FORMATS.into_iter().zip(DTYPES.into_iter().cycle()) {
        // The second matrix of a stack starts off any alignment, as do its scales.
        let weight = quantized(&[2, 37, 130], format, 1, device)?.get(1)?;
        let mut inputs: Vec<(_, Operand)> = vec![
            ("a vector", Plain(dtype).random(&[130], 2, device)?),
            ("four axes", Plain(dtype).random(&[2, 3, 5, 130], 3, device)?),
            ("a quantized stack", Scaled(format).random(&[3, 7, 130], 4, device)?),
            (
                "part of a quantized stack",
                quantized(&[2, 7, 130], format, 5, device)?.get(1)?.into(),
            ),
        ];
        for tokens in [3, 70] {
            inputs.extend(
                views(&uneven(&[tokens, 130], dtype, 6)?, device)?
                    .map(|(name, x)| (name, x.into())),
            );
        }
        for (name, x) in inputs {
            cases.check(format!("{name} {:?} x {format}, {dtype:?}", x.dims()), || {
                check_product(&x, &weight, true, dtype)
            });
        }
        cases.check(format!("no tokens x {format}"), || {
            let out = ops::scaled_matmul(
                Tensor::zeros((2, 0, 130), dtype, device)?,
                &weight,
                None,
                dtype,
            )?;
            ensure!(out.dims() == [2, 0, 37] && out.dtype() == dtype, "the result is {out:?}");
            Ok(())
        });
    }
    cases.finish()
}

fn bad_values_stay_in_their_token(device: &Device) -> Result<()> {
    let mut cases = Cases::default();
    for (index, format) in FORMATS.into_iter().enumerate() {
        let weight = quantized(&[40, 200], format, 1, device)?;
        for (tokens, bad) in
            [(3, f32::INFINITY), (3, f32::NAN), (70, f32::NEG_INFINITY), (70, f32::NAN)]
        {
            let clean = uneven(&[tokens, 200], DType::F32, 2)?;
            let spoiled =
                clean.slice_assign(&[1..2, 199..200], &Tensor::new(&[[bad]], &Device::Cpu)?)?;
            let product = |x: &Tensor| {
                let x = x.to_dtype(DTYPES[index % 3])?.to_device(device)?;
                values(&ops::scaled_matmul(x, &weight, None, DType::F32)?)
            };
            let check = || {
                let (mut found, mut expected) = (product(&spoiled)?, product(&clean)?);
                ensure!(
                    !found.drain(40..80).any(f64::is_finite),
                    "the bad token has a finite output"
                );
                expected.drain(40..80);
                ensure_same("outputs of other tokens", &found, &expected)
            };
            cases.check(format!("{bad} among {tokens} tokens x {format}"), || {
                for_each_kernel(device, check)
            });
        }
    }
    cases.finish()
}

fn a_second_run_gives_the_same_bits(device: &Device) -> Result<()> {
    let mut cases = Cases::default();
    for (input, format, [tokens, rows, cols]) in
        [[1, 256, 2048], [80, 130, 1024]].into_iter().flat_map(usual_pairs)
    {
        let (x, weight) = (
            input.random(&[tokens, cols], 1, device)?,
            quantized(&[rows, cols], format, 2, device)?,
        );
        let run = || values(&ops::scaled_matmul(&x, &weight, None, DType::F32)?);
        cases.check(format!("{tokens} {input:?} tokens x {format}"), || {
            for_each_kernel(device, || ensure_same("outputs", &run()?, &run()?))
        });
    }
    cases.finish()
}
