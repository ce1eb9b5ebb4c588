use crate::support::{ensure_refused, values};
use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::ops::{Attention, Qkv, Rope, rope_and_cache};
use candle_fp8::{KvCache, KvShape, SequenceId};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

on_every_device!(sequences_keep_their_own_tokens, a_full_pool_changes_nothing);

fn cache(pages: usize, device: &Device) -> Result<KvCache> {
    Ok(KvCache::new(KvShape::new(1, 2, 1), 2, 64 * pages, DType::F32, device)?)
}

/// Caches `numbers` as values. With zero queries, attention gives the mean of a sequence's values.
fn mean_after(
    cache: &mut KvCache,
    sequence: SequenceId,
    numbers: &[f32],
    rope: &Rope,
) -> candle_core::Result<f32> {
    let batch = cache.extend(&[(sequence, numbers.len())])?;
    let device = cache.layers()[0].keys().device();
    let zeros = Tensor::zeros((numbers.len(), 1, 2), DType::F32, device)?;
    let v = Tensor::from_slice(numbers, (numbers.len(), 1, 1), device)?;
    let pages = &cache.layers()[1];
    let q = rope_and_cache(Qkv::new(&zeros, &zeros, &v), rope, pages, &batch)?;
    Attention::new(1.)
        .forward(&q, pages, &batch)?
        .flatten_all()?
        .get(numbers.len() - 1)?
        .to_scalar()
}

/// Random adds, forks, cuts and frees, beside plain lists of the same tokens.
fn sequences_keep_their_own_tokens(device: &Device) -> Result<()> {
    let (mut cache, mut rng) = (cache(12, device)?, SmallRng::seed_from_u64(3));
    let (rope, mut lists) = (Rope::new(&[1.], device)?, Vec::<(SequenceId, Vec<f32>)>::new());
    let mut refusals = 0;
    for _ in 0..3000 {
        if lists.is_empty() {
            lists.push((cache.add(), Vec::new()));
        }
        let index = rng.random_range(0..lists.len());
        let (sequence, mut list) = lists.swap_remove(index);
        match rng.random_range(0..10) {
            0 | 1 if lists.len() < 8 => lists.push((cache.fork(sequence)?, list.clone())),
            2 => {
                list.truncate(rng.random_range(0..=list.len()));
                cache.truncate(sequence, list.len())?;
            }
            3 => {
                cache.free(sequence)?;
                continue;
            }
            _ => {
                let new: Vec<f32> =
                    (0..rng.random_range(1..70)).map(|_| rng.random_range(0. ..100.)).collect();
                match mean_after(&mut cache, sequence, &new, &rope) {
                    Ok(mean) => {
                        list.extend(new);
                        let expected = list.iter().sum::<f32>() / list.len() as f32;
                        ensure!(
                            (mean - expected).abs() < 1e-3,
                            "the mean is {mean}, not {expected}"
                        );
                    }
                    full => refusals += ensure_refused(full, &["full"]).map(|()| 1)?,
                }
            }
        }
        ensure!(cache.tokens(sequence)? == list.len());
        lists.push((sequence, list));
    }
    lists.into_iter().try_for_each(|(sequence, _)| cache.free(sequence))?;
    ensure!(refusals > 0, "the pool never filled");
    ensure!(cache.free_tokens() == 12 * 64, "pages were lost");
    Ok(())
}

fn a_full_pool_changes_nothing(device: &Device) -> Result<()> {
    let (mut cache, rope) = (cache(3, device)?, Rope::new(&[1.], device)?);
    let first = cache.add();
    mean_after(&mut cache, first, &[1.; 70], &rope)?;
    let (second, third) = (cache.fork(first)?, cache.fork(first)?);
    let before = values(cache.layers()[1].keys())?;
    // Two of the three need a copy of the shared page, and there is one to spare.
    ensure_refused(
        cache.extend(&[(first, 1), (second, 1), (third, 1)]),
        &["full", "2 more pages", "1 of its 3"],
    )?;
    ensure_refused(cache.extend(&[(first, usize::MAX)]), &["full"])?;
    ensure_refused(cache.extend(&[(first, 1), (first, 1)]), &["twice"])?;
    ensure_refused(cache.extend(&[(first, 0)]), &["no tokens"])?;
    ensure_refused(cache.truncate(first, 71), &["71", "70"])?;
    ensure!(
        cache.free_tokens() == 64
            && cache.tokens(second)? == 70
            && values(cache.layers()[1].keys())? == before
    );

    cache.free(third)?;
    ensure_refused(cache.extend(&[(third, 1)]), &["freed"])?;
    cache.extend(&[(first, 1), (second, 1)])?;
    ensure!(cache.free_tokens() == 0);
    Ok(())
}
