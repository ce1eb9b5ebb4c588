//! Chooses for each sequence how latent attention runs: absorbed, on the latents themselves, or
//! expanded, on keys and values that are made from every cached latent.

use super::ledger::Access;
use super::{Batch, KvPages};
use crate::format::{BatchEntry, LatentSizes};
use crate::variant::Tuning;
use candle_core::Result;
use std::ops::Range;

/// The most that the keys and values of one call take. Scratch memory is about twice that.
const MOST_BYTES_OF_ONE_SEQUENCE: usize = 2 << 30;
const MOST_BYTES_OF_SEVERAL: usize = 128 << 20;

/// A graph cannot expand, since that depends on lengths. Near this many tokens after a long
/// context, DeepSeek's two ways cost a GPU the same.
pub(crate) const MOST_ABSORBED_PROMPT_TOKENS: usize = 64;

/// Cuts `batch` into runs of sequences, each with whether to expand it.
pub(crate) fn plan_expansion(
    sizes: LatentSizes,
    pages: &KvPages,
    batch: &Batch,
) -> Result<Vec<(Batch, bool)>> {
    let (table, forced) = (pages.table_in(batch, Access::Write)?, Tuning::current()?.expand);
    if table.is_for_graph {
        return Ok(vec![(batch.clone(), forced == Some(true))]);
    }
    let token_bytes = sizes.heads * expanded_width(sizes) * pages.dtype.size_in_bytes();
    let (mut runs, mut run_bytes) = (Vec::<(Range<usize>, bool)>::new(), 0);
    for (index, entry) in table.entries.iter().enumerate() {
        let bytes = entry.end() * token_bytes;
        let fits = bytes <= MOST_BYTES_OF_ONE_SEQUENCE;
        let pays = fits && expansion_pays(sizes, entry, table.device.is_cuda());
        let expands = !entry.is_decoding && forced.unwrap_or(pays);
        run_bytes += bytes;
        match runs.last_mut() {
            Some((run, true)) if expands && run_bytes <= MOST_BYTES_OF_SEVERAL => run.end += 1,
            Some((run, false)) if !expands => run.end += 1,
            _ => {
                runs.push((index..index + 1, expands));
                run_bytes = bytes;
            }
        }
    }
    if let [(_, expands)] = runs[..] {
        return Ok(vec![(batch.clone(), expands)]);
    }
    let part = |(run, expands)| Ok((Batch::of_table(table.part(run)?), expands));
    runs.into_iter().map(part).collect()
}

/// Of one head's key and value together.
fn expanded_width(sizes: LatentSizes) -> usize {
    sizes.plain_width + sizes.rope_width + sizes.value_width
}

/// Compares the multiplications for one head.
fn expansion_pays(sizes: LatentSizes, entry: &BatchEntry, is_gpu: bool) -> bool {
    // A GPU's kernel for latents reads the keys again for each query, and its `kv_b_proj` is so
    // fast that moving the result takes longer.
    let (absorbing, expanding) = if is_gpu { (4., 2.5) } else { (1., 1.) };
    let up = (sizes.rank * (sizes.plain_width + sizes.value_width)) as f64;
    let (tokens, keys) = (entry.tokens as f64, entry.end() as f64);
    let pairs = tokens * (keys - tokens / 2.);
    let absorbed = tokens * up + pairs * (2 * sizes.rank + sizes.rope_width) as f64;
    expanding * keys * up + pairs * expanded_width(sizes) as f64 <= absorbing * absorbed
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::KvShape;
    use candle_core::{DType, Device};

    #[test]
    fn only_sequences_with_many_new_tokens_are_expanded_and_few_at_a_time() -> Result<()> {
        let sizes = LatentSizes {
            heads: 16,
            rank: 512,
            plain_width: 128,
            rope_width: 64,
            value_width: 128,
        };
        let pages = KvPages::new(KvShape::latent(512, 64), 100, DType::F32, &Device::Cpu)?;
        // Forks of 2048 tokens, and the rows of each run.
        let plan = |new: &[usize]| -> Result<Vec<(usize, bool)>> {
            let entry = |(&tokens, index): (&usize, u32)| {
                let own = (32 + 8 * index..).take(8);
                BatchEntry::new((0..32).chain(own).collect::<Vec<_>>(), 2048, tokens)
            };
            let batch = Batch::new(new.iter().zip(0..).map(entry).collect(), &Device::Cpu)?;
            let runs = plan_expansion(sizes, &pages, &batch)?;
            Ok(runs.iter().map(|(run, expands)| (run.tokens(), *expands)).collect())
        };
        assert_eq!(plan(&[1, 8, 9, 64])?, [(82, false)]);
        assert_eq!(plan(&[9, 500, 500, 500])?, [(9, false), (1000, true), (500, true)]);
        Ok(())
    }
}
