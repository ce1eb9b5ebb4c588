//! What an FP8 cache stores. `attend.rs` has attention over it.

use crate::support::{DTYPES, bytes, ensure_refused, from_bytes, randn, values};
use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::ops::{Batch, BatchEntry, KvPages, Qkv, Rope, rope_and_cache};
use candle_fp8::{KvCache, KvShape};
use float8::F8E4M3;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

on_every_device!(
    rows_are_rounded_and_never_clipped,
    forks_and_growth_keep_the_rows,
    bad_scales_are_refused
);

/// Of keys and of values.
pub const SCALES: [f32; 2] = [1.25, 1.5];

/// The values of a pool, as `[pages, kv_heads, 64, width]`. `scale` is from 1 to under 2.
pub fn decoded(pool: &Tensor, scale: f32) -> Result<Vec<f64>> {
    let (page_bytes, mut all) = (pool.dim(2)?, Vec::new());
    let table: Vec<_> = (0..=255).map(|code| F8E4M3::from_bits(code).to_f64()).collect();
    for page in bytes(pool)?.chunks(page_bytes) {
        let (codes, powers) = page.split_at(page_bytes - 64);
        for (row, &power) in codes.chunks(codes.len() / 64).zip(powers) {
            let factor = if power == 0xff { f64::NAN } else { 2f64.powi(i32::from(power) - 127) };
            all.extend(
                row.iter().map(|&code| table[usize::from(code)] * factor * f64::from(scale)),
            );
        }
    }
    Ok(all)
}

/// Every finite code, in rows of up to 3.5, 1.75 or 0.875. `poison` has a NaN for each unused row.
pub fn random_pool(
    (pages, heads, page_bytes): (usize, usize, usize),
    poison: &Tensor,
    seed: u64,
) -> Result<Tensor> {
    let (mut rng, mut all) = (SmallRng::seed_from_u64(seed), vec![0u8; pages * heads * page_bytes]);
    let poison = values(poison)?;
    rng.fill(&mut all[..]);
    for (index, page) in all.chunks_mut(page_bytes).enumerate() {
        let (codes, powers) = page.split_at_mut(page_bytes - 64);
        codes.iter_mut().for_each(|code| *code -= u8::from(*code & 0x7f == 0x7f));
        for (power, poison) in powers.iter_mut().zip(&poison[index / heads * 64..]) {
            *power = if poison.is_nan() { 0xff } else { 118 + *power % 3 };
        }
    }
    from_bytes(&all, DType::U8, &[pages, heads, page_bytes])
}

/// Each value is as near to what a plain cache holds as E4M3 allows, whatever its row's size.
fn rows_are_rounded_and_never_clipped(device: &Device) -> Result<()> {
    let batch =
        Batch::new(vec![BatchEntry::new([2, 0], 58, 10), BatchEntry::new([1], 3, 1)], device)?;
    let rope = Rope::new(&[1., 0.1], device)?.with_query_growth(0.5, 2);
    for (dtype, (heads, width, is_latent)) in
        DTYPES.into_iter().zip([(5, 7, false), (1, 132, true), (2, 128, false)])
    {
        let largest: f64 = if dtype == DType::F16 { 1e4 } else { 1e30 };
        let sizes =
            [1., 0., 1e-3, 300., largest, largest.recip(), 1., f64::NAN, f64::INFINITY, 5., 1.];
        let sizes = Tensor::new(&sizes, &Device::Cpu)?.to_dtype(DType::F32)?.reshape((11, 1, 1))?;
        let x = randn((11, 2 * heads, width), 1)?
            .broadcast_mul(&sizes)?
            .to_dtype(dtype)?
            .to_device(device)?;
        let (k, v) = (x.narrow(1, 0, heads)?, x.narrow(1, heads, heads)?);
        let rotated = v.narrow(2, 0, 4)?;
        let (shape, qkv) = match is_latent {
            true => {
                (KvShape::latent(width, 4), Qkv::latent(&v, &k).with_rope_parts(&rotated, &rotated))
            }
            false => (KvShape::new(heads, width, width), Qkv::new(&v, &k, &v)),
        };
        let written = |shape| -> Result<(KvPages, Vec<u64>)> {
            let pages = KvPages::new(shape, 3, dtype, device)?;
            let q = values(&rope_and_cache(qkv, &rope, &pages, &batch)?)?;
            Ok((pages, q.into_iter().map(f64::to_bits).collect()))
        };
        // Only their mantissas count.
        let (fp8, q) = written(shape.with_fp8(SCALES[0] / 1024., SCALES[1] * 64.))?;
        let (plain, plain_q) = written(shape)?;
        ensure!(q == plain_q, "the queries differ");
        let pools =
            [(fp8.keys(), plain.keys())].into_iter().chain(fp8.values().zip(plain.values()));
        for ((fp8, plain), scale) in pools.zip(SCALES) {
            let (found, expected, width) = (decoded(fp8, scale)?, values(plain)?, plain.dim(3)?);
            for (found, expected) in found.chunks(width).zip(expected.chunks(width)) {
                let largest = expected.iter().fold(0., |most: f64, value| most.max(value.abs()));
                let is_finite = expected.iter().all(|value| value.is_finite());
                // Half of the last place, and half of the least subnormal when the largest is 224.
                let is_near = |(found, expected): (&f64, &f64)| match is_finite {
                    true => {
                        (found - expected).abs()
                            <= (expected.abs() / 16.).max(largest / 224. / 1024.)
                    }
                    false => found.is_nan(),
                };
                ensure!(
                    found.iter().zip(expected).all(is_near),
                    "{dtype:?}: {found:?} for {expected:?}"
                );
            }
        }
    }
    Ok(())
}

fn forks_and_growth_keep_the_rows(device: &Device) -> Result<()> {
    let (shape, rope) = (KvShape::new(2, 16, 16).with_fp8(1., 1.), Rope::new(&[1.], device)?);
    let x = randn((71, 2, 16), 1)?.to_dtype(DType::BF16)?.to_device(device)?;
    let step = |cache: &mut KvCache, sequence, first, tokens| -> Result<Vec<f64>> {
        let (batch, x) = (cache.extend(&[(sequence, tokens)])?, x.narrow(0, first, tokens)?);
        let pages = &cache.layers()[0];
        let q = rope_and_cache(Qkv::new(&x, &x, &x), &rope, pages, &batch)?;
        values(&candle_fp8::ops::Attention::new(0.05).forward(&q, pages, &batch)?)
    };
    let mut cache = KvCache::new(shape, 1, 128, DType::BF16, device)?;
    let first = cache.add();
    step(&mut cache, first, 0, 70)?;
    let expected = step(&mut cache, first, 70, 1)?;
    cache.truncate(first, 70)?;
    cache.grow(256)?;
    let fork = cache.fork(first)?;
    ensure!(step(&mut cache, fork, 70, 1)? == expected);
    Ok(())
}

fn bad_scales_are_refused(device: &Device) -> Result<()> {
    for scale in [0., -1., f32::NAN, f32::INFINITY] {
        let shape = KvShape::new(1, 8, 8).with_fp8(1., scale);
        ensure_refused(KvPages::new(shape, 1, DType::BF16, device), &["scale of the KV cache"])?;
    }
    Ok(())
}
