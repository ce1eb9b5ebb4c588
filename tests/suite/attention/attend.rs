use super::fp8::{SCALES, decoded, random_pool};
use super::{bound, dot, ensure_within, random};
use crate::support::{Cases, DTYPES, ensure_close, ensure_refused, for_each_kernel, randn, values};
use anyhow::{Context, Result, ensure};
use candle_core::DType::{BF16, F16, F32};
use candle_core::{DType, Device, Tensor};
use candle_fp8::KvShape;
use candle_fp8::ops::{self, Attention, Batch, BatchEntry, KvPages};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;

on_every_device!(
    every_kernel,
    mixed_steps_of_any_shape,
    lengths_around_pages_and_splits,
    the_longest_sequences,
    many_sequences_of_uneven_lengths,
    a_nan_stays_in_its_sequence,
    expanded_and_absorbed_latents_agree,
    the_gate_multiplies_by_its_sigmoid,
    bad_arguments_are_refused,
);

const PAGE: usize = 64;

#[derive(Clone, Copy, Debug)]
struct Heads {
    query: usize,
    kv: usize,
    key_width: usize,
    value_width: usize,
    is_latent: bool,
    is_fp8: bool,
}

impl Heads {
    const fn fp8(self) -> Self {
        Self { is_fp8: true, ..self }
    }
}

const fn grouped(query: usize, kv: usize, key_width: usize, value_width: usize) -> Heads {
    Heads { query, kv, key_width, value_width, is_latent: false, is_fp8: false }
}

const fn latent(query: usize, rank: usize, rope_width: usize) -> Heads {
    Heads { is_latent: true, ..grouped(query, 1, rank + rope_width, rank) }
}

/// Sequences in shuffled pages. Every row that no sequence holds is NaN.
struct Step {
    heads: Heads,
    /// The pages, the cached tokens and the new tokens of each.
    sequences: Vec<(Vec<u32>, usize, usize)>,
    pages: KvPages,
    batch: Batch,
    q: Tensor,
}

impl Step {
    fn new(
        heads: Heads,
        lengths: &[(usize, usize)],
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let count =
            2 + lengths.iter().map(|(past, new)| (past + new).div_ceil(PAGE)).sum::<usize>();
        let mut free: Vec<u32> = (0..count as u32).collect();
        free.shuffle(&mut SmallRng::seed_from_u64(1));
        let mut take = |tokens: usize| free.split_off(free.len() - tokens.div_ceil(PAGE));
        let sequences: Vec<_> =
            lengths.iter().map(|&(past, new)| (take(past + new), past, new)).collect();

        let mut poison = vec![f32::NAN; count * PAGE];
        for (pages, past, new) in &sequences {
            (0..past + new)
                .for_each(|key| poison[pages[key / PAGE] as usize * PAGE + key % PAGE] = 0.);
        }
        let poison = Tensor::from_vec(poison, (count, 1, PAGE, 1), &Device::Cpu)?;
        let shape = if heads.is_latent {
            KvShape::latent(heads.value_width, heads.key_width - heads.value_width)
        } else {
            KvShape::new(heads.kv, heads.key_width, heads.value_width)
        };
        let shape = if heads.is_fp8 { shape.with_fp8(SCALES[0], SCALES[1]) } else { shape };
        let pages = KvPages::new(shape, count, dtype, device)?;
        for (seed, pool) in (2..).zip([pages.keys()].into_iter().chain(pages.values())) {
            let contents = match heads.is_fp8 {
                true => random_pool(pool.dims3()?, &poison, seed)?,
                false => randn(pool.shape(), seed)?.broadcast_add(&poison)?.to_dtype(dtype)?,
            };
            pool.slice_set(&contents.to_device(device)?, 0, 0)?;
        }
        let entries =
            sequences.iter().map(|(pages, past, new)| BatchEntry::new(&pages[..], *past, *new));
        let batch = Batch::new(entries.collect(), device)?;
        // Scores with a deviation of 2 let single keys matter, so that a lost one shows.
        let q = (randn((batch.tokens(), heads.query, heads.key_width), 4)? * 2.)?;
        Ok(Self { heads, sequences, pages, batch, q: q.to_dtype(dtype)?.to_device(device)? })
    }

    fn scale(&self) -> f64 {
        f64::from(1. / (self.heads.key_width as f32).sqrt())
    }

    /// The F64 twin, for each `stride`th token and each sequence's last: its row, and all its heads.
    fn twin(
        &self,
        window: usize,
        sinks: Option<&[f64]>,
        stride: usize,
    ) -> Result<Vec<(usize, Vec<f64>)>> {
        let Heads { query: heads, kv, key_width, value_width, is_latent, is_fp8 } = self.heads;
        let cached =
            |pool, side: usize| if is_fp8 { decoded(pool, SCALES[side]) } else { values(pool) };
        let (q, keys) = (values(&self.q)?, cached(self.pages.keys(), 0)?);
        let own_values = self.pages.values().map(|pool| cached(pool, 1)).transpose()?;
        let (all_values, value_stride) =
            (own_values.as_ref().unwrap_or(&keys), if is_latent { key_width } else { value_width });
        let tokens = self.sequences.iter().flat_map(|(pages, past, new)| {
            (*past..past + new).map(move |position| (pages, position, position + 1 == past + new))
        });
        let mut results = Vec::new();
        for (token, (pages, position, is_last)) in tokens.enumerate() {
            if !is_last && token % stride != 0 {
                continue;
            }
            let mut out = vec![0.; heads * value_width];
            for (head, out) in out.chunks_mut(value_width).enumerate() {
                let q = &q[(token * heads + head) * key_width..][..key_width];
                let mut total = sinks.map_or(0., |sinks| sinks[head].exp());
                for key in (position + 1).saturating_sub(window)..=position {
                    let row =
                        (pages[key / PAGE] as usize * kv + head / (heads / kv)) * PAGE + key % PAGE;
                    let weight = (dot(q, &keys[row * key_width..]) * self.scale()).exp();
                    total += weight;
                    out.iter_mut()
                        .zip(&all_values[row * value_stride..])
                        .for_each(|(out, v)| *out += weight * v);
                }
                out.iter_mut().for_each(|out| *out /= total);
            }
            results.push((token, out));
        }
        Ok(results)
    }

    /// Holds every token to the bound by itself, and runs each kernel twice for the same bits.
    fn check(&self, window: Option<usize>, has_sinks: bool, stride: usize) -> Result<()> {
        let (dtype, device) = (self.q.dtype(), self.q.device());
        let (sinks, sink_values) = random(self.heads.query, 5, F32, device)?;
        let attention = Attention::new(self.scale()).with_window(window);
        let attention = if has_sinks { attention.with_sinks(&sinks)? } else { attention };
        let expected =
            self.twin(window.unwrap_or(usize::MAX), has_sinks.then_some(&sink_values), stride)?;
        let check = || {
            let run = || values(&attention.forward(&self.q, &self.pages, &self.batch)?);
            let found = run()?;
            ensure!(found == run()?, "there is a NaN, or two calls differ");
            expected.iter().try_for_each(|(token, out)| {
                ensure_within(&found[token * out.len()..][..out.len()], out, bound(dtype))
                    .with_context(|| format!("token {token}"))
            })
        };
        if device.is_cpu() {
            return for_each_kernel(device, check);
        }
        // The other variants differ only in their GEMMs.
        check().and(ops::with_kernel("mma", check).context("with mma.sync"))
    }
}

/// Small enough for the sanitizers.
fn every_kernel(device: &Device) -> Result<()> {
    let shapes = [
        grouped(2, 1, 64, 64),
        grouped(2, 1, 128, 128),
        grouped(2, 2, 192, 128),
        grouped(2, 1, 256, 256),
        grouped(2, 1, 512, 512),
        latent(2, 512, 64),
    ];
    let shapes = shapes.into_iter().chain([grouped(2, 1, 10, 7)]);
    for heads in shapes.flat_map(|heads| [heads, heads.fp8()]) {
        let step = Step::new(heads, &[(700, 1), (3, 1), (390, 130)], BF16, device)?;
        step.check(None, true, 43).with_context(|| format!("{heads:?}"))?;
    }
    Ok(())
}

fn mixed_steps_of_any_shape(device: &Device) -> Result<()> {
    let lengths = [(0, 1), (0, 64), (63, 2), (5, 130), (200, 8), (127, 129), (64, 1), (0, 9)];
    let mut cases = Cases::default();
    for heads in [
        grouped(8, 2, 128, 128),
        grouped(20, 1, 64, 64),
        grouped(3, 3, 192, 128),
        grouped(6, 2, 80, 40),
        grouped(4, 2, 256, 256),
        grouped(2, 2, 136, 200),
        grouped(3, 1, 512, 512),
        grouped(2, 1, 264, 392),
        grouped(9, 3, 10, 7),
        grouped(2, 1, 300, 300),
        latent(18, 512, 64),
        latent(4, 96, 32),
        latent(4, 30, 6),
        grouped(8, 2, 128, 128).fp8(),
        grouped(20, 1, 64, 64).fp8(),
        grouped(3, 1, 48, 32).fp8(),
        grouped(2, 2, 144, 208).fp8(),
        grouped(2, 1, 272, 400).fp8(),
        grouped(6, 2, 80, 40).fp8(),
        latent(18, 96, 32).fp8(),
    ] {
        for (dtype, window) in
            DTYPES.into_iter().zip([Some(100), Some(1), None]).chain([(BF16, Some(130))])
        {
            cases.check(format!("{heads:?} {dtype:?} {window:?}"), || {
                Step::new(heads, &lengths, dtype, device)?.check(
                    window,
                    dtype != F32 && window.is_some(),
                    7,
                )
            });
        }
    }
    cases.finish()
}

/// An H100 cuts these heads' keys into 33 to 264 splits, of tiles of 16 to 64 keys.
fn lengths_around_pages_and_splits(device: &Device) -> Result<()> {
    let mut cases = Cases::default();
    for (heads, dtype) in [
        (grouped(8, 8, 64, 64), BF16),
        (grouped(8, 4, 128, 128), F16),
        (grouped(2, 2, 256, 256), BF16),
        (grouped(1, 1, 512, 512), F16),
        (latent(2, 512, 64), F16),
    ] {
        let edges = [32, 64, 96, 128, 192, 33 * 64, 66 * 64];
        for length in edges.into_iter().flat_map(|edge| [edge - 1, edge, edge + 1]) {
            cases.check(format!("{heads:?}, {length} keys"), || {
                Step::new(heads, &[(length - 1, 1)], dtype, device)?.check(None, false, 1)?;
                let prompt = length.min(if heads.is_latent { 9 } else { 129 });
                Step::new(heads, &[(length - prompt, prompt)], dtype, device)?
                    .check(None, false, 64)
            });
        }
    }
    cases.finish()
}

fn the_longest_sequences(device: &Device) -> Result<()> {
    let shapes = [64, 128, 256, 512].map(|width| grouped(2, 1, width, width));
    let others = [latent(2, 512, 64), shapes[1].fp8()];
    let shapes = [shapes[0].fp8()].into_iter().chain(shapes).chain(others);
    for heads in shapes.take(if device.is_cpu() { 2 } else { usize::MAX }) {
        for (past, new) in [(131_070, 1), (131_071, 1), (131_072 - 12, 12)] {
            let step = Step::new(heads, &[(past, new)], BF16, device)?;
            step.check(None, false, 12).with_context(|| format!("{heads:?} after {past}"))?;
            if new > 1 {
                step.check(Some(4097), true, 12)?;
            }
        }
    }
    Ok(())
}

/// On both sides of the most that are split, and one long among many short.
fn many_sequences_of_uneven_lengths(device: &Device) -> Result<()> {
    for count in [3, 40, 512, 513] {
        let lengths: Vec<_> =
            (0..count).map(|i| (if i == 2 { 9000 } else { i * 37 % 150 }, 1)).collect();
        let step = Step::new(grouped(4, 1, 64, 64), &lengths, F16, device)?;
        step.check(None, true, 1).with_context(|| format!("{count} sequences"))?;
    }
    Ok(())
}

fn a_nan_stays_in_its_sequence(device: &Device) -> Result<()> {
    let shapes = [128, 256, 512].map(|width| grouped(4, 2, width, width));
    for heads in shapes.into_iter().chain([grouped(4, 2, 10, 7), latent(4, 512, 64)]) {
        let step =
            Step::new(heads, &[(70, 20), (300, 1), (5, 40), (200, 1), (9, 30)], BF16, device)?;
        let run = |q: &Tensor| Attention::new(step.scale()).forward(q, &step.pages, &step.batch);
        let clean = run(&step.q)?;
        let nan = |like: &Tensor| like.zeros_like()? * f64::NAN;
        for pool in [step.pages.keys()].into_iter().chain(step.pages.values()) {
            for page in [1, 2].map(|sequence| step.sequences[sequence].0[0] as usize) {
                pool.slice_set(&nan(&pool.narrow(0, page, 1)?)?, 0, page)?;
            }
        }
        step.q.slice_set(&nan(&step.q.narrow(0, 21, 40)?)?, 0, 21)?;
        let found = run(&step.q)?;
        ensure!(
            values(&found.narrow(0, 20, 41)?)?.iter().all(|value| value.is_nan()),
            "a NaN was lost"
        );
        for (first, count) in [(0, 20), (61, 31)] {
            let rows = |out: &Tensor| values(&out.narrow(0, first, count)?);
            ensure!(
                rows(&found)? == rows(&clean)?,
                "{heads:?}: the tokens from {first} on changed"
            );
        }
    }
    Ok(())
}

fn expanded_and_absorbed_latents_agree(device: &Device) -> Result<()> {
    let cases = [(F32, 40, 12, 6, 1e-5), (F16, 512, 128, 64, 3e-3)];
    for ((dtype, rank, plain, rope, error), is_fp8) in
        cases.into_iter().flat_map(|case| [(case, false), (case, true)])
    {
        let step = Step::new(
            Heads { is_fp8, ..latent(3, rank, rope) },
            &[(70, 20), (3, 1), (0, 140)],
            dtype,
            device,
        )?;
        let (q, _) = random((161, 3, plain + rope), 6, dtype, device)?;
        let up = (random((3, 2 * plain, rank), 7, dtype, device)?.0 / (rank as f64).sqrt())?;
        let attention = Attention::new(0.1);

        // In F32, since candle's F16 matmul also sums in F16 on AArch64.
        let weight = up.flatten_to(1)?.to_dtype(F32)?.t()?;
        let expand = |x: &Tensor| x.contiguous()?.to_dtype(F32)?.matmul(&weight)?.to_dtype(dtype);
        let expanded = attention.forward_expanded(&q, &step.pages, &step.batch, expand)?;

        let absorbed = ops::head_matmul(&q.narrow(2, 0, plain)?, &up.narrow(1, 0, plain)?.t()?)?;
        let absorbed = Tensor::cat(&[absorbed, q.narrow(2, plain, rope)?], 2)?;
        let mixed = attention.forward(&absorbed, &step.pages, &step.batch)?;
        ensure_close(&expanded, &ops::head_matmul(&mixed, &up.narrow(1, plain, plain)?)?, error)?;
    }
    Ok(())
}

/// The gate lies beside each head's query, as in Qwen3.5.
fn the_gate_multiplies_by_its_sigmoid(device: &Device) -> Result<()> {
    for (dtype, width) in [(BF16, 256), (F16, 64), (F32, 7)] {
        let step = Step::new(grouped(4, 2, width, width), &[(70, 20), (3, 1)], dtype, device)?;
        let gate = random((21, 4, 2 * width), 6, dtype, device)?.0.narrow(2, width, width)?;
        let (attention, Step { q, pages, batch, .. }) = (Attention::new(step.scale()), &step);
        let plain = values(&attention.forward(q, pages, batch)?)?;
        let expected: Vec<_> = plain
            .iter()
            .zip(values(&gate)?)
            .map(|(out, gate)| out / (1. + (-gate).exp()))
            .collect();
        ensure_within(
            &values(&attention.forward_gated(q, &gate, pages, batch)?)?,
            &expected,
            bound(dtype),
        )?;
        ensure_refused(
            attention.forward_gated(q, &gate.narrow(1, 0, 2)?, pages, batch),
            &["the gate has shape"],
        )?;
    }
    Ok(())
}

fn bad_arguments_are_refused(device: &Device) -> Result<()> {
    let Step { pages, batch, q, .. } = Step::new(grouped(4, 2, 64, 64), &[(3, 2)], BF16, device)?;
    let attend = |q: &Tensor, batch| Attention::new(0.1).forward(q, &pages, batch);
    ensure_refused(
        attend(&q.narrow(0, 0, 1)?, &batch),
        &["q has shape [1, 4, 64]", "[2, heads, 64]"],
    )?;
    ensure_refused(attend(&q.narrow(1, 0, 3)?, &batch), &["q has shape", "2 key heads"])?;
    ensure_refused(attend(&q.narrow(2, 0, 32)?, &batch), &["q has shape", "64"])?;
    ensure_refused(attend(&q.to_dtype(F32)?, &batch), &["q has dtype F32", "BF16"])?;
    ensure_refused(Attention::new(f64::NAN).forward(&q, &pages, &batch), &["scale"])?;
    ensure_refused(Attention::new(1.).with_window(0).forward(&q, &pages, &batch), &["window"])?;
    let few_sinks = Attention::new(1.).with_sinks(&Tensor::ones(3, F32, device)?)?;
    ensure_refused(few_sinks.forward(&q, &pages, &batch), &["sinks", "[4]"])?;

    let of = |entries: &[BatchEntry]| Batch::new(entries.into(), device);
    let outside = of(&[BatchEntry::new([3], 0, 2)])?;
    ensure_refused(attend(&q, &outside), &["page 3"])?;
    ensure_refused(of(&[]), &["0 new tokens"])?;
    ensure_refused(of(&[BatchEntry::new([0], 64, 1)]), &["1 pages", "expected 2"])?;
    ensure_refused(of(&[BatchEntry::new([0], usize::MAX, 1)]), &["entry 0"])?;
    ensure_refused(
        of(&[BatchEntry::new([0], 1, 1), BatchEntry::new([0], 5, 1)]),
        &["page 0 twice"],
    )?;
    ensure_refused(KvPages::new(KvShape::new(2, 64, 64), usize::MAX, BF16, device), &["pages"])?;
    ensure_refused(KvPages::new(KvShape::new(0, 64, 64), 1, BF16, device), &["0 heads"])
}
