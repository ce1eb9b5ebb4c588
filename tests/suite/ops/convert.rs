//! Scale layouts, FNUZ and requantizing.

use super::{ensure_near, ensure_same, ensure_same_parts, quantized, uneven};
use crate::reference::{self, e4m3};
use crate::support::{Cases, bytes, ensure_refused, from_bytes, values};
use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::{Format, ScaleLayout, ScaledTensor, ops};

on_every_device!(
    each_matrix_is_swizzled_on_its_own,
    fnuz_keeps_every_value,
    requantizing_takes_the_largest_scale
);

fn each_matrix_is_swizzled_on_its_own(device: &Device) -> Result<()> {
    let mut cases = Cases::default();
    for dims @ [matrices, rows, cols] in
        [[1, 1, 1], [1, 128, 4], [3, 130, 5], [2, 1, 29], [2, 300, 64]]
    {
        for dtype in [DType::U8, DType::F8E4M3] {
            cases.check(format!("{dims:?} of {dtype:?}"), || {
                let plain: Vec<_> =
                    (0..matrices * rows * cols).map(|i| (1 + i % 251) as u8).collect();
                let swizzled =
                    ops::swizzle_scales(&from_bytes(&plain, dtype, &dims)?.to_device(device)?)?;
                let shape = Format::Mxfp8
                    .scale_shape(&[matrices, rows, cols * 32], ScaleLayout::Swizzled128x4)?;
                ensure!(
                    swizzled.dims() == shape && swizzled.dtype() == dtype,
                    "it is {swizzled:?}"
                );

                // The layout as a transposition of the padded rows.
                let padded = from_bytes(&plain, DType::U8, &dims)?
                    .pad_with_zeros(1, 0, shape[1] - rows)?
                    .pad_with_zeros(2, 0, shape[2] - cols)?;
                let tiles = padded.reshape(((), 4, 32, shape[2] / 4, 4))?.transpose(1, 3)?;
                ensure_same("swizzled scales", &bytes(&swizzled)?, &bytes(&tiles)?)?;
                ensure_same(
                    "plain scales",
                    &bytes(&ops::unswizzle_scales(&swizzled, &dims)?)?,
                    &plain,
                )
            });
        }
    }
    cases.finish()
}

fn fnuz_keeps_every_value(device: &Device) -> Result<()> {
    let codes: Vec<_> = (0..=255).collect();
    let on_device = |bytes: &[u8], dtype| {
        anyhow::Ok(from_bytes(bytes, dtype, &[2, bytes.len() / 2])?.to_device(device)?)
    };
    let scales = Tensor::new(&[[0.75f32], [3.]], device)?;
    let x = ScaledTensor::new(Format::Fp8Channel, on_device(&codes, DType::F8E4M3)?, scales, None)?;
    let (fnuz, scales) = ops::to_fnuz(&x)?;
    let doubled = values(&scales)?;
    let decode = |(index, byte): (usize, u8)| {
        if byte == 0x80 { f64::NAN } else { e4m3(byte) / 2. * doubled[index / 128] }
    };
    let (found, expected): (Vec<_>, _) =
        (bytes(&fnuz)?.into_iter().enumerate().map(decode).collect(), reference::dequantize(&x)?);
    ensure_same("FNUZ values", &found, &expected)?;
    let back = ops::from_fnuz(Format::Fp8Channel, &fnuz, &scales)?;
    ensure_same("restored values", &reference::dequantize(back)?, &expected)?;
    ensure_refused(
        ops::from_fnuz(Format::Fp8Channel, &on_device(&[0, 0xff], DType::U8)?, &scales),
        &["240"],
    )
}

fn requantizing_takes_the_largest_scale(device: &Device) -> Result<()> {
    let small = ops::quantize(&(uneven(&[5, 40], DType::F32, 1)? * 0.1)?, Format::Fp8Tensor)?;
    let parts = [small.to_device(device)?, quantized(&[3, 40], Format::Fp8Tensor, 2, device)?];
    let joined = ops::requantize_to_max_scale(&parts)?;
    ensure!(joined.dims() == [8, 40] && values(joined.scales())? == values(parts[1].scales())?);
    ensure_near(
        &reference::dequantize(&joined)?[..200],
        &reference::dequantize(&small)?,
        40,
        0.04,
    )?;
    ensure_same(
        "codes of the largest part",
        &bytes(joined.codes())?[200..],
        &bytes(parts[1].codes())?,
    )?;
    ensure_same_parts(&ops::requantize_to_max_scale(&parts[..1])?, &small)
}
