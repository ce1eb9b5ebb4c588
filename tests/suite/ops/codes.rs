//! Every element code under every scale code.

use super::{ensure_same, rounded};
use crate::reference::{self, is_fp4};
use crate::support::{Cases, DTYPES, for_each_kernel, from_bytes, values};
use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::{Format, ScaledTensor, ops};

on_every_device!(dequantize_is_exact, products_are_exact, nan_codes_spoil_only_their_row);

const COLS: usize = 256;
const FORMATS: [Format; 5] =
    [Format::Fp8Channel, Format::FP8_BLOCK, Format::Mxfp8, Format::Nvfp4, Format::Mxfp4];

/// 256 rows: row `r` has scale code `r`, and `element(r, c)` as the byte of column `c`.
fn table(format: Format, element: impl Fn(usize, usize) -> u8) -> Result<ScaledTensor> {
    let (width, dtype) = if is_fp4(format) { (COLS / 2, DType::U8) } else { (COLS, DType::F8E4M3) };
    let codes: Vec<_> = (0..256 * width).map(|i| element(i / width, i % width)).collect();
    let (height, block) = reference::block(format);
    let grid = [256 / height, COLS.div_ceil(block)];
    let scale_codes: Vec<_> = (0..grid[0] * grid[1]).map(|i| (i / grid[1]) as u8).collect();
    let scales = match format {
        Format::Nvfp4 => from_bytes(&scale_codes, DType::F8E4M3, &grid)?,
        Format::Mxfp8 | Format::Mxfp4 => from_bytes(&scale_codes, DType::U8, &grid)?,
        _ => {
            let scales = scale_codes.iter().map(|&code| 2f32.powi(i32::from(code / 2) - 64));
            Tensor::from_iter(scales, &Device::Cpu)?.reshape(&grid)?
        }
    };
    let global = (format == Format::Nvfp4).then(|| Tensor::new(0.25f32, &Device::Cpu));
    let codes = from_bytes(&codes, dtype, &[256, width])?;
    Ok(ScaledTensor::new(format, codes, scales, global.transpose()?)?)
}

/// Any 128 of these hold every nibble in both halves of a byte, and 256 hold every byte.
fn any_byte(row: usize, col: usize) -> u8 {
    (row + col * 37) as u8
}

fn dequantize_is_exact(device: &Device) -> Result<()> {
    for_each_kernel(device, || {
        let mut cases = Cases::default();
        for format in FORMATS {
            let x = table(format, any_byte)?.to_device(device)?;
            let expected = reference::dequantize(&x)?;
            for dtype in DTYPES {
                cases.check(format!("{format} to {dtype:?}"), || {
                    let found = values(&ops::dequantize(&x, dtype)?)?;
                    ensure_same("values", &found, &rounded(&expected, dtype)?)
                });
            }
        }
        cases.finish()
    })
}

/// The identity matrix, a few rows at a time, reads the weights back one by one.
fn products_are_exact(device: &Device) -> Result<()> {
    let mut cases = Cases::default();
    let normal = f64::from(f32::MIN_POSITIVE)..=f64::from(half::bf16::MAX);
    for format in FORMATS {
        // One NaN or infinite weight would spoil its whole row.
        let all = reference::dequantize(table(format, any_byte)?)?;
        let per_byte = if is_fp4(format) { 2 } else { 1 };
        let weight = table(format, |row, col| {
            let fits = |i: usize| all[row * COLS + col * per_byte + i].abs() <= *normal.end();
            let masks = if is_fp4(format) { &[0x0f, 0xf0][..] } else { &[0xff] };
            let kept = masks.iter().enumerate().filter(|(i, _)| fits(*i));
            any_byte(row, col) & kept.map(|(_, mask)| mask).sum::<u8>()
        })?;
        let (weights, weight) = (reference::dequantize(&weight)?, weight.to_device(device)?);
        let promised = |i: usize, value: f64| {
            let weight = weights[i % 256 * COLS + i / 256];
            if weight == 0. || weight.is_nan() || normal.contains(&weight.abs()) {
                value
            } else {
                0.
            }
        };
        let transposed = (0..256 * COLS).map(|i| promised(i, weights[i % 256 * COLS + i / 256]));
        let expected: Vec<_> = transposed.collect();
        for (dtype, tokens, calls) in [
            (DType::F32, 256, 1),
            (DType::BF16, 256, 1),
            (DType::F16, 16, 16),
            (DType::BF16, 1, 16),
        ] {
            let identity = Tensor::eye(COLS, dtype, &Device::Cpu)?.to_device(device)?;
            let check = || {
                let mut found = Vec::new();
                for call in 0..calls {
                    let x = identity.narrow(0, call * tokens, tokens)?;
                    found.extend(values(&ops::scaled_matmul(x, &weight, None, DType::F32)?)?);
                }
                let found: Vec<_> =
                    found.iter().enumerate().map(|(i, &v)| promised(i, v)).collect();
                ensure_same(
                    "weights (at 256 x column + scale code)",
                    &found,
                    &expected[..found.len()],
                )
            };
            cases.check(format!("{format}, {tokens} {dtype:?} tokens"), || {
                for_each_kernel(device, check)
            });
        }
    }
    cases.finish()
}

fn nan_codes_spoil_only_their_row(device: &Device) -> Result<()> {
    let mut cases = Cases::default();
    for format in FORMATS.into_iter().filter(|&format| !is_fp4(format)) {
        let weight = table(format, |row, col| match (row, col) {
            (100, 3) => 0x7f,
            (131, 255) => 0xff,
            _ => 0x38,
        })?;
        let weight = weight.to_device(device)?;
        for tokens in [1, 40] {
            let x = Tensor::ones((tokens, COLS), DType::BF16, device)?;
            let check = || {
                let out = values(&ops::scaled_matmul(&x, &weight, None, DType::F32)?)?;
                for out in out.chunks(256) {
                    let spoiled: Vec<_> = (0..200).filter(|&row| out[row].is_nan()).collect();
                    ensure!(spoiled == [100, 131], "the NaN outputs are {spoiled:?}");
                }
                Ok(())
            };
            cases.check(format!("{format}, {tokens} tokens"), || for_each_kernel(device, check));
        }
    }
    cases.finish()
}
