use super::{bound, ensure_within, random, rms_norm};
use crate::support::{Cases, DTYPES, ensure_refused, values};
use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::KvShape;
use candle_fp8::ops::{Batch, BatchEntry, KvPages, Qkv, RmsNorm, Rope, rope_and_cache};

on_every_device!(
    heads_are_normed_rotated_and_cached,
    latents_get_their_rotated_parts,
    values_are_normed_and_queries_grow,
    bad_arguments_are_refused
);

const EPS: f64 = 1e-3;
const AMPLITUDE: f32 = 1.25;
const POOL_PAGES: usize = 5;

/// A prompt that crosses a page, and a token far into a sequence. Gives each position and slot.
fn batch(device: &Device) -> Result<(Batch, Vec<(usize, usize)>)> {
    let mut long = vec![0; 2048];
    long[2047] = 2;
    let entries = vec![BatchEntry::new([4, 1], 58, 10), BatchEntry::new(long, 131_070, 1)];
    let prompt =
        (58..68).map(|position| (position, if position < 64 { 256 + position } else { position }));
    Ok((Batch::new(entries, device)?, prompt.chain([(131_070, 190)]).collect()))
}

struct Twin {
    frequencies: Vec<f32>,
    interleaved: bool,
}

impl Twin {
    fn new(pairs: usize, interleaved: bool, device: &Device) -> Result<(Self, Rope)> {
        let frequencies: Vec<_> =
            (0..pairs).map(|pair| 1e4f32.powf(-(pair as f32) / pairs as f32)).collect();
        let rope = Rope::new(&frequencies, device)?
            .with_interleaved(interleaved)
            .with_amplitude(AMPLITUDE);
        Ok((Self { frequencies, interleaved }, rope))
    }

    fn rotated(&self, head: &[f64], position: usize) -> Vec<f64> {
        let (mut out, pairs) = (head.to_vec(), self.frequencies.len());
        for (pair, frequency) in self.frequencies.iter().enumerate() {
            // The angle is rounded to F32, as in transformers.
            let (sin, cos) = f64::from(position as f32 * frequency).sin_cos();
            let (i, j) =
                if self.interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pair + pairs) };
            out[i] = f64::from(AMPLITUDE) * (head[i] * cos - head[j] * sin);
            out[j] = f64::from(AMPLITUDE) * (head[j] * cos + head[i] * sin);
        }
        out
    }
}

/// `pool` holds `head_of(token, head)` in each token's slot, and zeros elsewhere.
fn ensure_cached(
    pool: &Tensor,
    places: &[(usize, usize)],
    head_of: impl Fn(usize, usize) -> Vec<f64>,
) -> Result<()> {
    let ((_, heads, _, width), found) = (pool.dims4()?, values(pool)?);
    let mut expected = vec![0.; found.len()];
    for (token, (_, slot)) in places.iter().enumerate() {
        for head in 0..heads {
            let row = (slot / 64 * heads + head) * 64 + slot % 64;
            expected[row * width..][..width].copy_from_slice(&head_of(token, head));
        }
    }
    ensure!(
        found.iter().zip(&expected).all(|(found, expected)| *expected != 0. || *found == 0.),
        "a stray write"
    );
    ensure_within(&found, &expected, bound(pool.dtype()))
}

fn ensure_queries(q: &Tensor, head_of: impl Fn(usize, usize) -> Vec<f64>) -> Result<()> {
    let (tokens, heads, _) = q.dims3()?;
    let expected: Vec<_> =
        (0..tokens * heads).flat_map(|row| head_of(row / heads, row % heads)).collect();
    ensure_within(&values(q)?, &expected, bound(q.dtype()))
}

fn heads_are_normed_rotated_and_cached(device: &Device) -> Result<()> {
    let (batch, places) = batch(device)?;
    let check = |dtype, width: usize, pairs, interleaved, normed: bool| {
        let (twin, rope) = Twin::new(pairs, interleaved, device)?;
        let (qkv, all) = random((11, 19, width), 1, dtype, device)?;
        let (weights, weight_values) = random((2, width), 2, dtype, device)?;
        let norms = [RmsNorm::new(&weights.get(0)?, EPS)?, RmsNorm::new(&weights.get(1)?, EPS)?];
        let pages = KvPages::new(KvShape::new(2, width, width), POOL_PAGES, dtype, device)?;
        let (q, k, v) = (qkv.narrow(1, 0, 15)?, qkv.narrow(1, 15, 2)?, qkv.narrow(1, 17, 2)?);
        let input = Qkv::new(&q, &k, &v)
            .with_norms(normed.then_some(&norms[0]), normed.then_some(&norms[1]));
        let q = rope_and_cache(input, &rope, &pages, &batch)?;

        let stored =
            |token: usize, head: usize| all[(token * 19 + head) * width..][..width].to_vec();
        let prepared = |token: usize, head, norm: usize| {
            let head = stored(token, head);
            let head =
                if normed { rms_norm(&head, &weight_values[norm * width..], EPS) } else { head };
            twin.rotated(&head, places[token].0)
        };
        ensure_queries(&q, |token, head| prepared(token, head, 0))?;
        ensure_cached(pages.keys(), &places, |token, head| prepared(token, 15 + head, 1))?;
        ensure_cached(pages.values().context("no values")?, &places, |token, head| {
            stored(token, 17 + head)
        })
    };
    let mut cases = Cases::default();
    for (width, pairs) in [(128, 64), (64, 16), (320, 160), (24, 12), (7, 3)] {
        for (index, dtype) in DTYPES.into_iter().enumerate() {
            for interleaved in [false, true] {
                let normed = (index == 1) == interleaved;
                let label = format!(
                    "{dtype:?}, {pairs} pairs in {width}, interleaved {interleaved}, normed {normed}"
                );
                cases.check(label, || check(dtype, width, pairs, interleaved, normed));
            }
        }
    }
    cases.finish()
}

fn latents_get_their_rotated_parts(device: &Device) -> Result<()> {
    let (batch, places) = batch(device)?;
    for (dtype, rank, plain, pairs) in [(DType::BF16, 512, 128, 32), (DType::F32, 21, 5, 3)] {
        let (twin, rope) = Twin::new(pairs, true, device)?;
        let (q_width, k_width) = (plain + 2 * pairs, rank + 2 * pairs);
        let (q, q_values) = random((11, 3, q_width), 1, dtype, device)?;
        let (k, k_values) = random((11, 1, k_width), 2, dtype, device)?;
        let (weight, weight_values) = random(rank, 3, dtype, device)?;
        let (norm, pages) = (
            RmsNorm::new(&weight, EPS)?,
            KvPages::new(KvShape::latent(rank, 2 * pairs), POOL_PAGES, dtype, device)?,
        );
        let (q_plain, q_rope) = (q.narrow(2, 0, plain)?, q.narrow(2, plain, 2 * pairs)?);
        let (latent, k_rope) = (k.narrow(2, 0, rank)?, k.narrow(2, rank, 2 * pairs)?);
        let input = Qkv::latent(&q_plain, &latent)
            .with_norms(None, Some(&norm))
            .with_rope_parts(&q_rope, &k_rope);

        ensure_queries(&rope_and_cache(input, &rope, &pages, &batch)?, |token, head| {
            let (plain, rope) = q_values[(token * 3 + head) * q_width..][..q_width].split_at(plain);
            [plain, &twin.rotated(rope, places[token].0)].concat()
        })?;
        ensure_cached(pages.keys(), &places, |token, _| {
            let (latent, rope) = k_values[token * k_width..][..k_width].split_at(rank);
            [rms_norm(latent, &weight_values, EPS), twin.rotated(rope, places[token].0)].concat()
        })?;
    }
    Ok(())
}

/// The values come from the keys' projection, and a second layer's queries leave the pages alone.
fn values_are_normed_and_queries_grow(device: &Device) -> Result<()> {
    let (batch, places) = batch(device)?;
    for (dtype, width, pairs) in [(DType::BF16, 512, 64), (DType::F32, 7, 2)] {
        let (twin, rope) = Twin::new(pairs, false, device)?;
        let rope = rope.with_query_growth(0.5, 64);
        let (qk, all) = random((11, 3, width), 1, dtype, device)?;
        let (weight, weight_values) = random(width, 2, dtype, device)?;
        let (norm, q, k) = (RmsNorm::new(&weight, EPS)?, qk.narrow(1, 0, 2)?, qk.narrow(1, 2, 1)?);
        let pages = KvPages::new(KvShape::new(1, width, width), POOL_PAGES, dtype, device)?;
        let stored = |token: usize, head: usize| &all[(token * 3 + head) * width..][..width];
        let rotated = |token: usize, head| twin.rotated(stored(token, head), places[token].0);
        for input in [Qkv::new(&q, &k, &k).with_value_norm(Some(&norm)), Qkv::queries(&q)] {
            ensure_queries(&rope_and_cache(input, &rope, &pages, &batch)?, |token, head| {
                let factor = 1. + 0.5 * ((places[token].0 / 64) as f64).ln_1p();
                rotated(token, head).iter().map(|value| value * factor).collect()
            })?;
            ensure_cached(pages.keys(), &places, |token, _| rotated(token, 2))?;
            ensure_cached(pages.values().context("no values")?, &places, |token, _| {
                rms_norm(stored(token, 2), &weight_values, EPS)
            })?;
        }
        let stray = Qkv::queries(&q).with_value_norm(Some(&norm));
        ensure_refused(rope_and_cache(stray, &rope, &pages, &batch), &["norm", "not given"])?;
    }
    Ok(())
}

fn bad_arguments_are_refused(device: &Device) -> Result<()> {
    let ((batch, _), (_, rope)) = (batch(device)?, Twin::new(8, false, device)?);
    let pages = KvPages::new(KvShape::new(2, 16, 16), POOL_PAGES, DType::F32, device)?;
    let x = Tensor::ones((11, 2, 16), DType::F32, device)?;
    let write = |qkv| rope_and_cache(qkv, &rope, &pages, &batch);
    let (short, narrow, half) = (x.narrow(0, 0, 10)?, x.narrow(2, 0, 8)?, x.to_dtype(DType::F16)?);
    ensure_refused(write(Qkv::new(&x, &short, &x)), &["k has shape [10, 2, 16]", "[11, 2, 16]"])?;
    ensure_refused(write(Qkv::new(&x, &x, &narrow)), &["v has 8 channels", "16"])?;
    ensure_refused(write(Qkv::new(&narrow, &x, &x)), &["q has 8 channels", "at least 16"])?;
    ensure_refused(write(Qkv::new(&half, &x, &x)), &["q has dtype F16", "F32"])?;
    ensure_refused(write(Qkv::latent(&x, &x)), &["Qkv::new"])?;
    let norm = RmsNorm::new(&Tensor::ones(8, DType::F32, device)?, EPS)?;
    ensure_refused(
        write(Qkv::new(&x, &x, &x).with_norms(Some(&norm), None)),
        &["norm of q", "16"],
    )?;
    ensure!(
        values(pages.keys())?.iter().all(|&value| value == 0.),
        "a refused call wrote to the cache"
    );
    ensure_refused(Rope::new(&[f32::NAN], device), &["finite"])
}
