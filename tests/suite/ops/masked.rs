//! The ops over `[experts, m, k]` with a row count for each expert.

use super::{GROUP_128, ensure_near, ensure_same, product_bound, quantized, uneven};
use crate::reference::{self, Decoded};
use crate::support::{Cases, DTYPES, FORMATS, bytes, for_each_kernel, values};
use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::{Format, Operand, ScaledTensor, ops};

on_every_device!(
    quantize_skips_the_padding,
    silu_mul_quantize_matches_its_parts,
    products_skip_the_padding
);

const EXPERTS: usize = 6;
const ROW_FORMATS: [Format; 6] =
    [Format::Fp8Tensor, Format::Fp8Channel, GROUP_128, Format::Mxfp8, Format::Nvfp4, Format::Mxfp4];

struct Mask {
    rows: usize,
    /// What `counts` comes to once it is clamped.
    valid: [usize; EXPERTS],
    counts: Tensor,
}

impl Mask {
    fn new(rows: usize, dtype: DType, device: &Device) -> Result<Self> {
        let (m, half) = (rows as i32, rows as i32 / 2);
        let counts = match dtype {
            DType::I32 => Tensor::new(&[-3, 1, m, 0, m + 5, half], device)?,
            _ => Tensor::new(&[0, 1, m, 0, -1, half].map(i32::cast_unsigned), device)?,
        };
        Ok(Self { rows, valid: [0, 1, rows, 0, rows, rows / 2], counts })
    }

    fn is_valid(&self, row: usize) -> bool {
        row % self.rows < self.valid[row / self.rows]
    }

    /// `all`, a list over rows or their elements, with `filler` in the padding.
    fn fill<T: Copy>(&self, mut all: Vec<T>, filler: T) -> Vec<T> {
        let cols = all.len() / (EXPERTS * self.rows);
        let padding = all.chunks_mut(cols).enumerate().filter(|(row, _)| !self.is_valid(*row));
        padding.for_each(|(_, row)| row.fill(filler));
        all
    }

    /// The CPU tensor `x` with NaN, or the code of NaN, in its padding.
    fn spoil(&self, x: &Tensor) -> Result<Tensor> {
        let spoiled = match x.dtype() {
            DType::U8 | DType::F8E4M3 => {
                crate::support::from_bytes(&self.fill(bytes(x)?, 0xff), x.dtype(), x.dims())?
            }
            dtype => Tensor::from_vec(self.fill(values(x)?, f64::NAN), x.dims(), &Device::Cpu)?
                .to_dtype(dtype)?,
        };
        Ok(spoiled.to_device(self.counts.device())?)
    }

    /// The valid rows equal those of `whole`, and the padding is zero bytes.
    fn ensure_masked(&self, found: &ScaledTensor, whole: &ScaledTensor) -> Result<()> {
        ensure!(found.dims() == whole.dims(), "the shape is {:?}", found.dims());
        ensure_same("codes", &bytes(found.codes())?, &self.fill(bytes(whole.codes())?, 0))?;
        let (found_scales, scales) = (found.scales(), whole.scales());
        match scales.dtype() {
            _ if whole.format() == Format::Fp8Tensor => {
                ensure_same("scales", &values(found_scales)?, &values(scales)?)
            }
            DType::F32 => {
                ensure_same("scales", &values(found_scales)?, &self.fill(values(scales)?, 0.))
            }
            _ => ensure_same("scales", &bytes(found_scales)?, &self.fill(bytes(scales)?, 0)),
        }
    }
}

/// A scale for each expert, if `format` takes one.
fn expert_scales(format: Format, device: &Device) -> Result<Option<Tensor>> {
    let takes_one = matches!(format, Format::Fp8Tensor | Format::Nvfp4);
    Ok(takes_one
        .then(|| Tensor::new(&[0.1f32, 0.02, 0.05, 0.01, 0.03, 0.2], device))
        .transpose()?)
}

fn quantize_on_cpu(x: &Tensor, format: Format) -> Result<ScaledTensor> {
    Ok(match expert_scales(format, &Device::Cpu)? {
        Some(scales) => ops::quantize_with_scale(x, format, &scales)?,
        None => ops::quantize(x, format)?,
    })
}

/// Calls `check` with a format, a mask and a CPU input `parts` times as wide as a row of codes.
fn check_quantizer(
    device: &Device,
    parts: usize,
    check: impl Fn(Format, &Mask, &Tensor) -> Result<()>,
) -> Result<()> {
    let mut cases = Cases::default();
    for format in ROW_FORMATS {
        for (dtype, (rows, cols, counts)) in DTYPES.into_iter().zip([
            (4, 70, DType::I32),
            (33, 144, DType::U32),
            (9, 512, DType::I32),
        ]) {
            let (mask, x) = (
                Mask::new(rows, counts, device)?,
                uneven(&[EXPERTS, rows, parts * cols], dtype, 1)?,
            );
            cases.check(format!("{x:?} to {format}"), || {
                for_each_kernel(device, || check(format, &mask, &x))
            });
        }
    }
    cases.finish()
}

fn quantize_skips_the_padding(device: &Device) -> Result<()> {
    check_quantizer(device, 1, |format, mask, x| {
        let scales = expert_scales(format, device)?;
        let found = ops::masked_quantize(&mask.spoil(x)?, &mask.counts, format, scales.as_ref())?;
        mask.ensure_masked(&found, &quantize_on_cpu(x, format)?)
    })
}

fn silu_mul_quantize_matches_its_parts(device: &Device) -> Result<()> {
    check_quantizer(device, 2, |format, mask, x| {
        let scales = expert_scales(format, device)?;
        let found =
            ops::masked_silu_mul_quantize(&mask.spoil(x)?, &mask.counts, format, scales.as_ref())?;
        mask.ensure_masked(&found, &found)?;

        let (inputs, cols) = (values(x)?, x.dim(2)? / 2);
        let rows = inputs.chunks(2 * cols);
        let gated = rows.flat_map(|row| {
            (0..cols).map(move |col| (reference::silu(row[col]) * row[cols + col]) as f32)
        });
        let gated = Tensor::from_iter(gated, &Device::Cpu)?.reshape((EXPERTS, mask.rows, cols))?;
        let expected = quantize_on_cpu(&gated.to_dtype(x.dtype())?, format)?;
        let (found, expected) =
            (reference::dequantize(found)?, mask.fill(reference::dequantize(expected)?, 0.));
        // The last bit of an F32 exponential can tip a value that lies on a tie, and nothing else.
        let agrees = |(a, b): &(&f64, &f64)| (*a - *b).abs() <= 1e-5 * b.abs();
        let wrong = found.len() - found.iter().zip(&expected).filter(agrees).count();
        ensure!(wrong <= found.len() / 1000, "{wrong} of {} values differ", found.len());
        ensure_near(&found, &expected, cols, 1e-2)
    })
}

/// A stack in which each matrix has its own tensor scale, and NaN in the padding.
fn masked_input(format: Option<Format>, dtype: DType, mask: &Mask, cols: usize) -> Result<Operand> {
    let x = uneven(&[EXPERTS, mask.rows, cols], dtype, 2)?;
    let Some(format) = format else { return Ok(mask.spoil(&x)?.into()) };
    let clean = quantize_on_cpu(&x, format)?;
    let on_device = clean.to_device(mask.counts.device())?;
    let scales = if format == Format::Fp8Tensor {
        on_device.scales().clone()
    } else {
        mask.spoil(clean.scales())?
    };
    Ok(ScaledTensor::new(
        format,
        mask.spoil(clean.codes())?,
        scales,
        on_device.global_scale().cloned(),
    )?
    .into())
}

fn check_products(
    x: &Operand,
    weight: &ScaledTensor,
    mask: &Mask,
    with_alpha: bool,
    dtype: DType,
) -> Result<()> {
    let (device, rows, cols) = (weight.device(), weight.dims()[1], weight.dims()[2]);
    let alphas = if with_alpha { [3f32, 0.5, -2., 1., 0.25, 1.5] } else { [1.; EXPERTS] };
    let alpha = with_alpha.then(|| Tensor::new(&alphas, device)).transpose()?;
    let (inputs, weights) = (reference::dequantize(x)?, Decoded::new(weight)?);
    let mut expected = Vec::new();
    for (expert, inputs) in inputs.chunks(mask.rows * cols).enumerate() {
        let weights: Vec<_> = (0..rows).flat_map(|row| weights.row(expert * rows + row)).collect();
        let sums = reference::matmul(inputs, &weights, cols);
        expected.extend(sums.into_iter().map(|sum| sum * f64::from(alphas[expert])));
    }
    let expected = mask.fill(expected, 0.);
    for_each_kernel(device, || {
        let out = ops::masked_grouped_matmul(x, weight, &mask.counts, alpha.as_ref(), dtype)?;
        ensure!(out.dims() == [EXPERTS, mask.rows, rows] && out.dtype() == dtype, "it is {out:?}");
        let found = values(&out)?;
        ensure_same("padding values", &found, &mask.fill(found.clone(), 0.))?;
        ensure_near(&found, &expected, rows, product_bound(device, x, dtype))
    })
}

fn products_skip_the_padding(device: &Device) -> Result<()> {
    let mut cases = Cases::default();
    for (f, (format, usual)) in FORMATS.into_iter().zip(ROW_FORMATS).enumerate() {
        for (s, [m, n, k]) in [[2, 130, 256], [20, 37, 70], [150, 48, 144]].into_iter().enumerate()
        {
            let mask = Mask::new(m, [DType::U32, DType::I32][s % 2], device)?;
            let weight = match s {
                0 => quantized(&[EXPERTS, n, k], format, 1, device)?,
                _ => quantize_on_cpu(&uneven(&[EXPERTS, n, k], DType::F32, 1)?, format)?
                    .to_device(device)?,
            };
            for input in [None, Some(usual)] {
                let (dtype, with_alpha) = (DTYPES[(f + s) % 3], (f + s) % 2 == 0);
                let label = format!(
                    "{input:?} x {format}, m n k {m} {n} {k}, {dtype:?}, alpha {with_alpha}"
                );
                cases.check(label, || {
                    check_products(
                        &masked_input(input, dtype, &mask, k)?,
                        &weight,
                        &mask,
                        with_alpha,
                        dtype,
                    )
                });
            }
        }
    }
    cases.finish()
}
