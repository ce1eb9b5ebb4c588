//! A grouped product: the choice of method, and its split into tasks for one parallel region.

use super::input::{Input, Source};
use super::kernel::Kernel;
use super::method::{Method, split_evenly};
use super::scratch::Scratch;
use super::simd::{LANES, Line, Simd, prefetch};
use super::weights::{Layout, Panel, Weights};
use super::{stream, threads, tile};
use crate::format::InputRounding;
use bytemuck::{cast, cast_ref};
use std::marker::PhantomData;
use std::ops::Range;

/// Panels that a kernel takes together.
pub(super) const STRIP: usize = 4;

/// F32: one token's sums for the rows of a strip.
pub(super) type Sums = [Line; STRIP];

/// Consecutive tokens that meet the same matrix. A linear layer has one group.
#[derive(Clone)]
pub(super) struct Group {
    pub matrix: usize,
    pub tokens: Range<usize>,
}

/// Up to [`STRIP`] panels. Past `len` the last one repeats, and its sums are dropped.
pub(super) struct Strip<'a> {
    pub kernel: Kernel,
    pub layout: &'a Layout,
    pub panels: [Panel<'a>; STRIP],
    pub len: usize,
    /// Where each panel is in its matrix.
    indices: [usize; STRIP],
}

pub(super) struct Product<'a> {
    pub kernel: Kernel,
    pub weights: &'a Weights,
    /// A line for each panel.
    pub bias: Option<&'a [[f32; LANES]]>,
    pub rounding: &'a InputRounding,
    /// The usual size of a group, which decides the method. Callers work it out from sizes alone,
    /// so that no token's result depends on the values of another.
    pub group_size: usize,
}

impl Product<'_> {
    /// Fills `out` with a row for each token. `groups` cover the tokens in order.
    pub(super) fn run(&self, source: Source, groups: &[Group], out: &mut [f32]) {
        let layout = &self.weights.layout;
        let method = Method::new(self.kernel, layout, self.rounding, source, self.group_size);
        let input = Input::prepare(self.kernel, method, layout, source, self.rounding, groups);
        let cycles = out.len() * layout.cols / 8;
        let out = Output::new(out, layout.rows);
        if method.is_tiled() {
            self.run_tiled(method, &input, groups, &out, cycles);
        } else {
            self.run_streamed(method, &input, groups, &out, cycles);
        }
    }

    fn run_streamed(
        &self,
        method: Method,
        input: &Input,
        groups: &[Group],
        out: &Output,
        cycles: usize,
    ) {
        let panels = self.weights.layout.panels();
        let tasks = shrinking_runs(groups.iter().map(|group| (group, 1)), panels);
        threads::for_each(tasks.into_iter(), cycles, |(group, panels)| {
            // Each place in the strip walks its own quarter: four streams fetch faster than one.
            let stride = panels.len().div_ceil(STRIP);
            for first in panels.start..panels.start + stride {
                let strip = self.strip(group, (first..panels.end).step_by(stride));
                for token in method.tiles(&group.tokens) {
                    let sums = stream::multiply(&strip, input.tile(&token), method);
                    // SAFETY: no other task has these panels of this group.
                    unsafe { self.store(&strip, token.start, &[sums], out) };
                }
            }
        });
    }

    fn run_tiled(
        &self,
        method: Method,
        input: &Input,
        groups: &[Group],
        out: &Output,
        cycles: usize,
    ) {
        /// Enough to make decoding cheap, and few enough that their sums stay in the cache.
        const MOST_TILES: usize = 64;
        let panels = self.weights.layout.panels();
        let tiles: Vec<Vec<_>> =
            groups.iter().map(|group| method.tiles(&group.tokens).collect()).collect();
        // Narrow weights have too few strips to go round, so their tokens are split further.
        let work = tiles.iter().map(Vec::len).sum::<usize>() * panels.div_ceil(STRIP);
        let most = work.div_ceil(2 * threads::count()).clamp(1, MOST_TILES);
        let mut blocks = Vec::new();
        for (group, tiles) in groups.iter().zip(&tiles) {
            blocks.extend(split_evenly(0..tiles.len(), most).map(|block| (group, &tiles[block])));
        }
        blocks.sort_by_key(|(_, tiles)| std::cmp::Reverse(tiles.len()));
        let tasks = shrinking_runs(blocks.iter().map(|block| (block, block.1.len())), panels);
        threads::for_each(tasks.into_iter(), cycles, |(&(group, tiles), panels)| {
            let mut sums =
                Scratch::new(tiles.iter().map(Range::len).sum::<usize>() * STRIP * LANES);
            for first in panels.clone().step_by(STRIP) {
                let strip = self.strip(group, first..panels.end.min(first + STRIP));
                sums.fill(0.);
                let sums = bytemuck::cast_slice_mut(&mut sums);
                tile::multiply(&strip, input, tiles, method, sums);
                // SAFETY: no other task has these panels for these tokens.
                unsafe { self.store(&strip, tiles[0].start, sums, out) };
            }
        });
    }

    fn strip(&self, group: &Group, mut panels: impl ExactSizeIterator<Item = usize>) -> Strip<'_> {
        let (len, mut last) = (panels.len(), 0);
        let indices = [(); STRIP].map(|()| {
            last = panels.next().unwrap_or(last);
            last
        });
        let panels = indices.map(|index| self.weights.panel(group.matrix, index));
        // They lie apart from the codes, and would be a miss at the very end.
        panels.iter().for_each(|panel| prefetch(panel.factors, 0));
        Strip { kernel: self.kernel, layout: &self.weights.layout, panels, len, indices }
    }

    /// Applies the rows' factors and the bias to the sums of tokens `first..`.
    ///
    /// # Safety
    /// No other thread may store these panels for these tokens.
    unsafe fn store(&self, strip: &Strip, first: usize, sums: &[Sums], out: &Output) {
        with_simd!(self.kernel, |simd| for (token, sums) in (first..).zip(sums) {
            for (p, sums) in sums[..strip.len].iter().enumerate() {
                let index = strip.indices[p];
                let bias = simd.load(cast_ref(self.bias.map_or(&[0.; LANES], |bias| &bias[index])));
                let factors = simd.load(strip.panels[p].factors);
                let values = simd.to_line(simd.mul_add(simd.load(sums), factors, bias));
                // SAFETY: the caller has these outputs to itself.
                unsafe { out.write(token, index * LANES, cast(values)) };
            }
        });
    }
}

/// Cuts the panels of each item, which comes with its cost for a panel, into runs of whole strips.
///
/// Runs shrink as the work runs out. Long ones read weights in order and keep an item's tokens in
/// the caches of few cores, and short ones make for an even finish.
fn shrinking_runs<T: Copy>(
    items: impl Iterator<Item = (T, usize)> + Clone,
    panels: usize,
) -> Vec<(T, Range<usize>)> {
    let mut left: usize = items.clone().map(|(_, cost)| cost * panels).sum();
    let mut runs = Vec::new();
    for (item, cost) in items {
        let mut first = 0;
        while first < panels {
            let share = left.div_ceil(2 * threads::count() * cost);
            let len = share.next_multiple_of(STRIP).min(panels - first);
            runs.push((item, first..first + len));
            (first, left) = (first + len, left - len * cost);
        }
    }
    runs
}

/// A matrix that threads write to at once. Their shares are not contiguous, so no slice can say it.
struct Output<'a> {
    start: *mut f32,
    len: usize,
    width: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: the only access is `write`, whose callers keep to their own elements.
unsafe impl Sync for Output<'_> {}

impl<'a> Output<'a> {
    fn new(values: &'a mut [f32], width: usize) -> Self {
        Self { start: values.as_mut_ptr(), len: values.len(), width, borrow: PhantomData }
    }

    /// Writes as many of `values` as the row has room for.
    ///
    /// # Safety
    /// No other thread may write these elements.
    #[inline(always)]
    unsafe fn write(&self, row: usize, col: usize, values: [f32; LANES]) {
        // Inlined, it merges with the usual case into one call of `memcpy`.
        #[inline(never)]
        fn write_part(out: &mut [f32], values: [f32; LANES]) {
            out.copy_from_slice(&values[..out.len()]);
        }
        let (first, len) = (row * self.width + col, LANES.min(self.width - col));
        assert!(first + len <= self.len);
        // SAFETY: the range is within the borrowed slice, and the caller has it to itself.
        let out = unsafe { std::slice::from_raw_parts_mut(self.start.add(first), len) };
        match out.first_chunk_mut() {
            Some(whole) => *whole = values,
            None => write_part(out, values),
        }
    }
}
