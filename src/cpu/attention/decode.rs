//! Attention for a few rows, which is bound by reading the cache. A vector holds 16 channels of a key
//! or a value, or the scores of 16 keys.

use super::softmax::{NO_PEAK, weights};
use super::task::Task;
use crate::cpu::rows::{FETCH_STEPS, Rows};
use crate::cpu::scratch::Buffers;
use crate::cpu::simd::{LANES, Lanes, Simd, Upcoming};
use crate::format::PAGE_TOKENS;
use std::ops::Range;

/// Blocks of [`LANES`] keys in a page.
const BLOCKS: usize = PAGE_TOKENS / LANES;

/// Fills `out` with the partial result of each of the task's rows.
#[inline(always)]
pub(super) fn attend<S: Simd>(simd: S, task: &Task, out: &mut [f32]) {
    let (attention, rows) = (task.attention, task.rows.len());
    let (key_width, value_width) = (attention.shape.key_width, attention.shape.value_width);
    let (key_vectors, value_vectors) = (key_width.div_ceil(LANES), value_width.div_ceil(LANES));
    let mut buffers = Buffers::new([
        rows * key_vectors,
        rows * value_vectors,
        rows * BLOCKS,
        rows * 2,
        LANES * key_vectors.max(value_vectors),
    ]);
    let [queries, sums, scores, states, buffer] = buffers.split();
    let (scores, states) = (scores.as_chunks_mut::<BLOCKS>().0, states.as_chunks_mut().0);
    for (row, query) in task.rows.clone().zip(queries.chunks_exact_mut(key_vectors)) {
        query[key_vectors - 1] = [0.; LANES];
        task.read_query(simd, row, &mut query.as_flattened_mut()[..key_width]);
    }
    sums.fill([0.; LANES]);
    states.fill([[NO_PEAK; LANES], [0.; LANES]]);

    // Pages lie anywhere, so a page's values are fetched along with its scores, and the next page's
    // keys along with its values.
    let mut runs = task.runs().peekable();
    while let Some(run) = runs.next() {
        let blocks = run.rows.len().div_ceil(LANES);
        for index in 0..blocks {
            let mut upcoming =
                attention.values.upcoming(block(&run.rows, index), rows * FETCH_STEPS);
            let keys = attention.keys.read(simd, block(&run.rows, index), key_width, buffer);
            for (query, scores) in queries.chunks_exact(key_vectors).zip(&mut *scores) {
                scores[index] = simd.to_lanes(keys.dots(simd, query, &mut upcoming));
            }
        }
        for (index, sums) in sums.chunks_exact_mut(value_vectors).enumerate() {
            let visible = task.visible(task.rows.start + index, &run);
            let scores = &mut scores[index][..blocks];
            scores.as_flattened_mut()[..visible.start].fill(f32::NEG_INFINITY);
            scores.as_flattened_mut()[visible.end..].fill(f32::NEG_INFINITY);
            update_softmax(simd, scores, &mut states[index], sums);
        }
        for index in 0..blocks {
            let next = runs.peek().map_or(0..0, |next| block(&next.rows, index));
            let mut upcoming = attention.keys.upcoming(next, rows * FETCH_STEPS);
            let values = attention.values.read(simd, block(&run.rows, index), value_width, buffer);
            for (sums, weights) in sums.chunks_exact_mut(value_vectors).zip(&*scores) {
                add_values(simd, values, &weights[index], sums, &mut upcoming);
            }
        }
    }

    let results = sums.chunks_exact(value_vectors).zip(states);
    for (out, (sums, [peak, totals])) in out.chunks_exact_mut(attention.partial_len()).zip(results)
    {
        out[..value_width].copy_from_slice(&sums.as_flattened()[..value_width]);
        out[value_width..].copy_from_slice(&[peak[0], simd.sum(simd.load_lanes(totals))]);
    }
}

#[inline(always)]
fn block(rows: &Range<usize>, index: usize) -> Range<usize> {
    let start = rows.start + index * LANES;
    start..rows.end.min(start + LANES)
}

/// Turns a row's new scores into weights, and rescales what it has summed to its new peak. All lanes
/// of `peak` are equal, and those of `totals` are parts of one sum.
#[inline(always)]
fn update_softmax<S: Simd>(
    simd: S,
    scores: &mut [Lanes],
    [peak, totals]: &mut [Lanes; 2],
    sums: &mut [Lanes],
) {
    let mut largest = simd.load_lanes(peak);
    for scores in &*scores {
        largest = simd.max_f32(simd.load_lanes(scores), largest);
    }
    let new_peak = simd.splat_f32(simd.largest(largest));
    let rescale = weights(simd, simd.load_lanes(peak), new_peak);
    let mut total = simd.mul(simd.load_lanes(totals), rescale);
    for scores in scores {
        let weights = weights(simd, simd.load_lanes(scores), new_peak);
        (*scores, total) = (simd.to_lanes(weights), simd.add(total, weights));
    }
    for sum in sums {
        *sum = simd.to_lanes(simd.mul(simd.load_lanes(sum), rescale));
    }
    (*peak, *totals) = (simd.to_lanes(new_peak), simd.to_lanes(total));
}

/// Adds [`LANES`] weighted values to `sums`, and takes at least [`FETCH_STEPS`] of `upcoming`.
#[inline(always)]
fn add_values<S: Simd>(
    simd: S,
    values: Rows,
    weights: &Lanes,
    sums: &mut [Lanes],
    upcoming: &mut Upcoming,
) {
    let (quadruples, rest) = sums.as_chunks_mut::<4>();
    for (index, sums) in quadruples.iter_mut().enumerate() {
        add_channels(simd, values, 4 * index, weights, sums, upcoming);
    }
    for (first, sum) in (4 * quadruples.len()..).zip(rest) {
        add_channels(simd, values, first, weights, std::array::from_mut(sum), upcoming);
    }
}

/// The same for `N` vectors of each value, from its `first`.
#[inline(always)]
fn add_channels<S: Simd, const N: usize>(
    simd: S,
    values: Rows,
    first: usize,
    weights: &Lanes,
    sums: &mut [Lanes; N],
    upcoming: &mut Upcoming,
) {
    let (mut parts, mut key) = ([simd.splat(0); N], 0);
    for weights in weights.as_chunks::<{ LANES / FETCH_STEPS }>().0 {
        upcoming.fetch_some();
        for &weight in weights {
            for (part, value) in parts.iter_mut().zip(&values.row(key, first + N)[first..]) {
                *part = simd.mul_add(simd.splat_f32(weight), simd.load_lanes(value), *part);
            }
            key += 1;
        }
    }
    for (sum, part) in sums.iter_mut().zip(parts) {
        *sum = simd.to_lanes(simd.add(simd.load_lanes(sum), part));
    }
}
