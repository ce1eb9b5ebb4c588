//! The grouped matmul behind every layer: each group of tokens is multiplied by its own matrix.
//!
//! A call picks an [`Algorithm`], packs the activations for it, and splits the output into tasks for
//! the threads. Few tokens run in [`gemv`], and many in [`gemm`].

/// A loop that is surely unrolled, so that its index is a constant and its arrays stay in registers.
/// The compiler gives up on a long body.
macro_rules! unrolled {
    (for $index:ident in [$($value:literal),*] $body:block) => {$({
        let $index: usize = $value;
        $body
    })*};
}

mod algorithm;
#[cfg(target_arch = "x86_64")]
mod amx_microkernel;
mod cancellation;
mod decode;
mod encode;
mod fit;
mod gemm;
mod gemv;
#[cfg(feature = "cuda")]
mod gpu_tiles;
mod input;
mod layout;
mod microkernel;
mod norms;
mod outliers;
mod output;
mod sign_drift;
mod small_codes;
mod terms;
mod tile;
mod weights;

#[cfg(feature = "cuda")]
pub(crate) use gpu_tiles::GpuTiles;
#[cfg(feature = "cuda")]
pub(super) use gpu_tiles::PANEL_ROWS;
pub(super) use input::{Group, Source};
pub(super) use weights::Weights;

use super::kernel::Kernel;
use super::scratch::Scratch;
use super::simd::{LANES, Simd, prefetch};
use super::threads;
use crate::format::InputRounding;
use algorithm::{Algorithm, GEMV_TOKENS, split_evenly};
use gemm::TokenBlock;
use input::PackedInput;
use output::Output;
use std::ops::Range;
use tile::{Sums, TILE_PANELS, WeightTile};

pub(super) struct Matmul<'a> {
    pub kernel: Kernel,
    pub weights: &'a Weights,
    /// A line for each panel of each matrix.
    pub bias: Option<&'a [[f32; LANES]]>,
    pub rounding: &'a InputRounding,
    /// The usual size of a group, which decides the algorithm. Callers work it out from sizes alone,
    /// so that no token's result depends on the values of another.
    pub group_size: usize,
}

impl Matmul<'_> {
    /// Fills `out` with a row for each token. `groups` cover the tokens in order.
    pub(super) fn run(&self, source: Source, groups: &[Group], out: &mut [f32]) {
        let layout = &self.weights.layout;
        let algorithm = Algorithm::new(self.kernel, layout, self.rounding, self.group_size);
        let input =
            PackedInput::new(self.kernel, algorithm, self.weights, source, self.rounding, groups);
        let cycles = out.len() * layout.cols / 8;
        let output = Output::new(out, layout.rows);
        if algorithm.is_gemm() {
            self.run_gemm(algorithm, &input, groups, &output, cycles);
        } else {
            self.run_gemv(algorithm, &input, groups, &output, cycles);
        }
        if algorithm.error_bound().is_some() {
            self.redo_cancelled(source, groups, &input, out);
        }
    }

    fn run_gemv(
        &self,
        algorithm: Algorithm,
        input: &PackedInput,
        groups: &[Group],
        out: &Output,
        cycles: usize,
    ) {
        let panels = self.weights.layout.panels();
        // Each task begins by waiting for memory, so there are as few as will finish evenly.
        let tasks = guided_schedule(groups.iter().map(|group| (group, 1)), panels, 1);
        threads::for_each(tasks.into_iter(), cycles, |(group, panels)| {
            // A tile takes a panel from each quarter of the task: memory serves four sequential
            // streams faster than one.
            let stride = panels.len().div_ceil(TILE_PANELS);
            let mut sums = [Sums::default(); GEMV_TOKENS];
            for first in panels.start..panels.start + stride {
                let weights = WeightTile::new(
                    self.kernel,
                    self.weights,
                    group.matrix,
                    (first..panels.end).step_by(stride),
                );
                if first == panels.start {
                    gemv::start_streams(&weights);
                }
                self.prefetch_biases(&weights, group);
                let algorithm = algorithm.for_matrix(self.kernel, weights.norms);
                for token in group.tokens.clone().step_by(GEMV_TOKENS) {
                    let sums = &mut sums[..GEMV_TOKENS.min(group.tokens.end - token)];
                    gemv::multiply(&weights, input, token, algorithm, sums);
                    // SAFETY: no other task has these panels of this group.
                    unsafe { self.store(&weights, group, input, token, sums, out) };
                }
            }
        });
    }

    fn run_gemm(
        &self,
        algorithm: Algorithm,
        input: &PackedInput,
        groups: &[Group],
        out: &Output,
        cycles: usize,
    ) {
        /// Of a task: enough to amortize decoding, and their sums still fit in the cache.
        const MOST_TOKENS: usize = 384;
        let panels = self.weights.layout.panels();
        let tiles: Vec<Vec<_>> = groups
            .iter()
            .map(|group| algorithm.tiles(self.kernel, &group.tokens).collect())
            .collect();
        // A weight with few rows has too few tiles for all threads, so its tokens are split further.
        let work = tiles.iter().map(Vec::len).sum::<usize>() * panels.div_ceil(TILE_PANELS);
        let most = work
            .div_ceil(2 * threads::count())
            .clamp(1, MOST_TOKENS / algorithm.tile_tokens(self.kernel));
        let mut blocks = Vec::new();
        for (group, tiles) in groups.iter().zip(&tiles) {
            blocks.extend(split_evenly(0..tiles.len(), most).map(|block| (group, &tiles[block])));
        }
        blocks.sort_by_key(|(_, tiles)| std::cmp::Reverse(tiles.len()));
        let tasks = guided_schedule(blocks.iter().map(|block| (block, block.1.len())), panels, 2);
        threads::for_each(tasks.into_iter(), cycles, |(&(group, tiles), panels)| {
            let mut sums =
                Scratch::new(tiles.iter().map(Range::len).sum::<usize>() * TILE_PANELS * LANES);
            let block = TokenBlock::new(&self.weights.layout, input, tiles, out);
            for first in panels.clone().step_by(TILE_PANELS) {
                let weights = WeightTile::new(
                    self.kernel,
                    self.weights,
                    group.matrix,
                    first..panels.end.min(first + TILE_PANELS),
                );
                sums.fill(0.);
                let sums = bytemuck::cast_slice_mut(&mut sums);
                gemm::multiply(
                    &weights,
                    &block,
                    algorithm.for_matrix(self.kernel, weights.norms),
                    sums,
                );
                // SAFETY: no other task has these panels for these tokens.
                unsafe { self.store(&weights, group, input, tiles[0].start, sums, out) };
            }
        });
    }

    fn biases_of(&self, group: &Group) -> Option<&[[f32; LANES]]> {
        self.bias.map(|bias| &bias[group.matrix * self.weights.layout.panels()..])
    }

    /// A GEMV's tile is so short that waiting for them afterwards would show.
    fn prefetch_biases(&self, weights: &WeightTile, group: &Group) {
        let Some(biases) = self.biases_of(group) else { return };
        for panel in weights.indices {
            prefetch(&biases[panel], 0);
            prefetch(&biases[panel], 1);
        }
    }

    /// Applies the scales of rows and tokens, and the bias, to the sums of tokens `first..`.
    ///
    /// # Safety
    /// No other thread may store these panels for these tokens.
    unsafe fn store(
        &self,
        weights: &WeightTile,
        group: &Group,
        input: &PackedInput,
        first: usize,
        sums: &[Sums],
        out: &Output,
    ) {
        let bias = self.biases_of(group);
        with_simd!(self.kernel, |simd| {
            let [mut scales, mut biases] = [[simd.splat(0); TILE_PANELS]; 2];
            for p in 0..TILE_PANELS {
                scales[p] = simd.load(weights.panels[p].row_scales);
                biases[p] =
                    simd.load_lanes(bias.map_or(&[0.; LANES], |all| &all[weights.indices[p]]));
            }
            for (token, sums) in (first..).zip(sums) {
                let token_scale = simd.splat_f32(input.scale(token));
                for p in 0..TILE_PANELS.min(weights.len) {
                    let scales = simd.mul(scales[p], token_scale);
                    let values = simd.mul_add(simd.load(&sums[p]), scales, biases[p]);
                    // SAFETY: the caller has these outputs to itself.
                    unsafe { out.write(simd, token, weights.indices[p] * LANES, values) };
                }
            }
        });
    }
}

/// Guided scheduling: cuts the panels of each `(item, cost of a panel)` into runs of whole tiles.
///
/// A run is so long that what is left would make `runs_a_thread` of them for each thread. Long ones
/// read weights in order and keep an item's tokens in the caches of few cores, and the short last
/// ones make for an even finish.
fn guided_schedule<T: Copy>(
    items: impl Iterator<Item = (T, usize)> + Clone,
    panels: usize,
    runs_a_thread: usize,
) -> Vec<(T, Range<usize>)> {
    let mut left: usize = items.clone().map(|(_, cost)| cost * panels).sum();
    let mut runs = Vec::new();
    for (item, cost) in items {
        let mut first = 0;
        while first < panels {
            let share = left.div_ceil(runs_a_thread * threads::count() * cost);
            let len = share.next_multiple_of(TILE_PANELS).min(panels - first);
            runs.push((item, first..first + len));
            (first, left) = (first + len, left - len * cost);
        }
    }
    runs
}
