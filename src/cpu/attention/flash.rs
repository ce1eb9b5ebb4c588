//! Attention for many rows, which is bound by arithmetic. Each lane of a vector is one row. Keys and
//! values are then only broadcast, as they lie in the cache, and the softmax adds no lanes together.

use super::softmax::{NO_PEAK, weights};
use super::task::{Run, Task};
use crate::cpu::rows::Rows;
use crate::cpu::scratch::Buffers;
use crate::cpu::simd::{LANES, Lanes, Simd};
use crate::format::PAGE_TOKENS;
use std::ops::Range;

/// The keys or channels in a register tile.
const TILE: usize = 4;

/// Fills `out` with the partial result of each of the task's rows.
#[inline(always)]
pub(super) fn attend<S: Simd>(simd: S, task: &Task, out: &mut [f32]) {
    match S::TILE_VECTORS {
        4 => attend_in_strips::<S, 4>(simd, task, out),
        _ => attend_in_strips::<S, 1>(simd, task, out),
    }
}

/// A row tile is the `V` vectors of rows that go through the registers together.
#[inline(always)]
fn attend_in_strips<S: Simd, const V: usize>(simd: S, task: &Task, out: &mut [f32]) {
    let attention = task.attention;
    let (key_width, value_width) = (attention.shape.key_width, attention.shape.value_width);
    let (row_tiles, channels) =
        (task.rows.len().div_ceil(V * LANES), value_width.next_multiple_of(TILE));
    let mut buffers = Buffers::new([
        row_tiles * V * key_width,
        row_tiles * V * (channels + 2),
        V * PAGE_TOKENS,
        PAGE_TOKENS * key_width.div_ceil(LANES),
        PAGE_TOKENS * value_width.div_ceil(LANES),
    ]);
    let [queries, states, scores, key_buffer, value_buffer] = buffers.split();
    let [queries, states, scores] = [queries, states, scores].map(|all| all.as_chunks_mut::<V>().0);
    let place = |index: usize| (index / (V * LANES), index % (V * LANES));

    queries.fill([[0.; LANES]; V]);
    for (index, row) in task.rows.clone().enumerate() {
        let (query, (row_tile, lane)) =
            (&mut key_buffer.as_flattened_mut()[..key_width], place(index));
        task.read_query(simd, row, query);
        for (channel, &value) in queries[row_tile * key_width..].iter_mut().zip(&*query) {
            channel.as_flattened_mut()[lane] = value;
        }
    }
    // A row tile's state is its sum for each channel, its peaks, and its totals.
    states.fill([[0.; LANES]; V]);
    states.chunks_exact_mut(channels + 2).for_each(|state| state[channels] = [[NO_PEAK; LANES]; V]);

    for run in task.runs() {
        let keys = attention.keys.read(simd, run.rows.clone(), key_width, key_buffer);
        let values = attention.values.read(simd, run.rows.clone(), value_width, value_buffer);
        let row_tiles = queries.chunks_exact(key_width).zip(states.chunks_exact_mut(channels + 2));
        for (first, (queries, state)) in task.rows.clone().step_by(V * LANES).zip(row_tiles) {
            let rows = first..task.rows.end.min(first + V * LANES);
            let len = task.visible(rows.end - 1, &run).end;
            score(simd, keys, queries, &mut scores[..len.next_multiple_of(TILE)]);
            let (scores, (sums, state)) = (&mut scores[..len], state.split_at_mut(channels));
            mask(task, rows, &run, scores);
            let rescale = update_softmax(simd, scores, &mut state.as_chunks_mut().0[0]);
            add_values(simd, values, scores, &rescale, sums);
        }
    }

    for (index, out) in out.chunks_exact_mut(attention.partial_len()).enumerate() {
        let (row_tile, lane) = place(index);
        let (sums, state) = states[row_tile * (channels + 2)..].split_at(channels);
        let (out_sums, out_state) = out.split_at_mut(value_width);
        for (out, from) in [(out_sums, sums), (out_state, state)] {
            for (out, from) in out.iter_mut().zip(from) {
                *out = from.as_flattened()[lane];
            }
        }
    }
}

/// Fills `scores`, which has an entry for each key of some whole tiles.
#[inline(always)]
fn score<S: Simd, const V: usize>(
    simd: S,
    keys: Rows,
    queries: &[[Lanes; V]],
    scores: &mut [[Lanes; V]],
) {
    for (index, scores) in scores.as_chunks_mut::<TILE>().0.iter_mut().enumerate() {
        let key = |offset: usize| {
            &keys.row(TILE * index + offset, queries.len().div_ceil(LANES)).as_flattened()
                [..queries.len()]
        };
        let (keys, mut tile) = ([key(0), key(1), key(2), key(3)], [[simd.splat(0); V]; TILE]);
        for (channel, queries) in queries.iter().enumerate() {
            let factors = [keys[0][channel], keys[1][channel], keys[2][channel], keys[3][channel]];
            add_outer_product(simd, &factors, queries, &mut tile);
        }
        for i in 0..TILE {
            for v in 0..V {
                scores[i][v] = simd.to_lanes(tile[i][v]);
            }
        }
    }
}

/// Strikes out the scores of keys that their row does not attend to.
#[inline(always)]
fn mask<const V: usize>(task: &Task, rows: Range<usize>, run: &Run, scores: &mut [[Lanes; V]]) {
    if task.visible(rows.end - 1, run).start == 0
        && task.visible(rows.start, run).end == scores.len()
    {
        return;
    }
    for (lane, row) in rows.enumerate() {
        let visible = task.visible(row, run);
        for hidden in [0..visible.start, visible.end..scores.len()] {
            for key in &mut scores[hidden] {
                key.as_flattened_mut()[lane] = f32::NEG_INFINITY;
            }
        }
    }
}

/// Turns new scores into weights, and returns what the earlier sums are to be multiplied by.
#[inline(always)]
fn update_softmax<S: Simd, const V: usize>(
    simd: S,
    scores: &mut [[Lanes; V]],
    [peaks, totals]: &mut [[Lanes; V]; 2],
) -> [Lanes; V] {
    let [mut new_peaks, mut added] = [[simd.splat(0); V]; 2];
    for v in 0..V {
        new_peaks[v] = simd.load_lanes(&peaks[v]);
    }
    for key in &*scores {
        for v in 0..V {
            new_peaks[v] = simd.max_f32(simd.load_lanes(&key[v]), new_peaks[v]);
        }
    }
    for key in scores {
        for v in 0..V {
            let weights = weights(simd, simd.load_lanes(&key[v]), new_peaks[v]);
            (key[v], added[v]) = (simd.to_lanes(weights), simd.add(added[v], weights));
        }
    }
    let mut rescale = [[0.; LANES]; V];
    for v in 0..V {
        let factors = weights(simd, simd.load_lanes(&peaks[v]), new_peaks[v]);
        totals[v] = simd.to_lanes(simd.mul_add(simd.load_lanes(&totals[v]), factors, added[v]));
        (peaks[v], rescale[v]) = (simd.to_lanes(new_peaks[v]), simd.to_lanes(factors));
    }
    rescale
}

/// Rescales `sums`, which has an entry for each channel of some whole tiles, and adds the values.
#[inline(always)]
fn add_values<S: Simd, const V: usize>(
    simd: S,
    values: Rows,
    weights: &[[Lanes; V]],
    rescale: &[Lanes; V],
    sums: &mut [[Lanes; V]],
) {
    for (index, sums) in sums.as_chunks_mut::<TILE>().0.iter_mut().enumerate() {
        let mut tile = [[simd.splat(0); V]; TILE];
        for (value, weights) in values.iter().zip(weights) {
            add_outer_product(simd, &value.as_flattened().as_chunks().0[index], weights, &mut tile);
        }
        for i in 0..TILE {
            for v in 0..V {
                let (sum, rescale) = (simd.load_lanes(&sums[i][v]), simd.load_lanes(&rescale[v]));
                sums[i][v] = simd.to_lanes(simd.mul_add(sum, rescale, tile[i][v]));
            }
        }
    }
}

#[inline(always)]
fn add_outer_product<S: Simd, const V: usize>(
    simd: S,
    factors: &[f32; TILE],
    vectors: &[Lanes; V],
    tile: &mut [[S::Vector; V]; TILE],
) {
    for i in 0..TILE {
        let factor = simd.splat_f32(factors[i]);
        for v in 0..V {
            tile[i][v] = simd.mul_add(factor, simd.load_lanes(&vectors[v]), tile[i][v]);
        }
    }
}
