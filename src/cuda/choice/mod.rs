//! The choice of kernel, tile and partition: of all that can run, what `cost` finds fastest.
//!
//! It is a pure function of the shapes and the chip. A setting of [`Tuning`] comes before time, wherever
//! a candidate meets it.

use super::abi::{MMA_FP4_SHARED_BYTES, MMA_SMALL_SHARED_BYTES, PANEL_ROWS, TileFormat, Weights};
use super::chip::Chip;
use super::chip::SPLITS;
use super::problem::{Fp8Tokens, GemmKernel, Limits, Partition, ProblemShape, Tiling};
use super::stream_k::Waves;
use super::weights::FP8_TILE_BYTES;
use crate::variant::Tuning;

/// The settings that a candidate goes against, and its cycles.
type Rank = (usize, u64);

/// What the GEMMs over one list of tiles have in common.
#[derive(Clone, Copy, Debug)]
pub(super) struct Chooser {
    pub chip: Chip,
    pub tuning: Tuning,
    pub shape: ProblemShape,
}

/// One GEMM in one kernel.
#[derive(Clone, Copy)]
pub(super) struct Gemm<'a> {
    pub chooser: &'a Chooser,
    pub kernel: GemmKernel,
    pub tiling: Tiling,
    pub weights: &'a Weights,
    /// BF16 numbers that stand for one activation. Each is a K tile of its own.
    pub terms: usize,
    pub limits: Limits,
}

fn against<T: PartialEq>(setting: Option<T>, value: T) -> usize {
    setting.is_some_and(|wanted| wanted != value).into()
}

impl Chooser {
    /// The kernels of the GEMMs, and the tile that suits all.
    pub fn kernels<const N: usize>(
        &self,
        products: [(&Weights, Fp8Tokens); N],
    ) -> ([GemmKernel; N], Tiling) {
        let is_one_term = products.iter().all(|(weights, _)| weights.format.traits().is_one_term);
        let by_wgmma = is_one_term && self.chip.uses_wgmma(&self.tuning);
        let tiled = self.tilings(by_wgmma, is_one_term).flat_map(|tiling| {
            [false, true].into_iter().filter_map(move |is_fp8| {
                let kernels =
                    products.map(|product| self.kernel_for(product, tiling, by_wgmma, is_fp8));
                let is_new = !is_fp8 || kernels.iter().any(|kernel| kernel.takes_fp8());
                let is_elastic = by_wgmma && tiling.tokens == 128 && !is_fp8;
                is_new.then_some((kernels, Tiling { is_elastic, ..tiling }))
            })
        });
        let tokens = if self.shape.busy_rows <= 2 { 2 } else { 8 };
        let gemv = ([GemmKernel::Gemv; N], Tiling { tokens, paired: false, is_elastic: false });
        let all = tiled.chain((is_one_term && self.allows_gemv(by_wgmma)).then_some(gemv));
        let rank = |&(kernels, tiling): &([GemmKernel; N], Tiling)| {
            let of_product = |(kernel, product)| self.rank(kernel, tiling, product, by_wgmma);
            let ranks = kernels.into_iter().zip(products).map(of_product);
            ranks.fold((0, 0), |sum, rank| (sum.0 + rank.0, sum.1 + rank.1))
        };
        all.min_by_key(rank).unwrap_or(gemv)
    }

    fn tilings(&self, by_wgmma: bool, is_one_term: bool) -> impl Iterator<Item = Tiling> {
        let sizes: &[usize] = match (by_wgmma, is_one_term) {
            (true, _) => &[8, 16, 32, 64, 128],
            (false, true) => &[16, 64, 128],
            (false, false) => &[16, 64],
        };
        // Only routing knows a group's rows, so there a tile holds those of a busy one.
        let ProblemShape { busy_rows, is_dense, is_masked, .. } = self.shape;
        let least = if is_dense { busy_rows / 32 } else { busy_rows }.min(sizes[sizes.len() - 1]);
        // No tile is longer than the shortest that holds them all.
        let most = sizes.iter().copied().find(|&tokens| tokens >= busy_rows).unwrap_or(usize::MAX);
        let suited = self.tuning.tokens.map_or(least..=most, |_| 0..=usize::MAX);
        sizes.iter().filter(move |tokens| suited.contains(tokens)).flat_map(move |&tokens| {
            let may_pair = by_wgmma && tokens == 128 && !is_masked;
            [false, true][..1 + usize::from(may_pair)].iter().map(move |&paired| Tiling {
                tokens,
                paired,
                is_elastic: false,
            })
        })
    }

    /// With `is_fp8`, the one on FP8 tokens if there is any.
    fn kernel_for(
        &self,
        (weights, fp8): (&Weights, Fp8Tokens),
        tiling: Tiling,
        by_wgmma: bool,
        is_fp8: bool,
    ) -> GemmKernel {
        let is_plain = weights.format.traits().is_plain_fp8 && fp8 != Fp8Tokens::Never;
        let may_fold = fp8 == Fp8Tokens::IfFolded && !self.shape.is_masked;
        match (by_wgmma, tiling.tokens) {
            (true, 128) if is_fp8 && (is_plain || may_fold) => GemmKernel::A8,
            (true, 32 | 64) if is_fp8 && is_plain => GemmKernel::A8SwapAb,
            (true, _) => GemmKernel::A16,
            (false, 128) if is_fp8 && is_plain && self.chip.has_fp8_mma() => GemmKernel::MmaA8,
            (false, _) => GemmKernel::Mma,
        }
    }

    /// It reads the tokens once for every 16 weight rows. On Hopper, it overlaps worse with a GEMM right
    /// before it than the other kernels do.
    fn allows_gemv(&self, by_wgmma: bool) -> bool {
        let ProblemShape { is_dense, is_masked, busy_rows, .. } = self.shape;
        let suits = busy_rows <= if is_dense { 8 } else { 2 }
            && (!by_wgmma || (is_dense && self.tuning.low_latency));
        !is_masked && self.tuning.gemv.unwrap_or(suits && self.tuning.tokens.is_none())
    }

    fn rank(
        &self,
        kernel: GemmKernel,
        tiling: Tiling,
        (weights, fp8): (&Weights, Fp8Tokens),
        by_wgmma: bool,
    ) -> Rank {
        let (tuning, is_fp8) = (self.tuning, kernel.takes_fp8());
        let folds = is_fp8 && fp8 == Fp8Tokens::IfFolded;
        let wants_fp8 = match fp8 {
            Fp8Tokens::Never => None,
            Fp8Tokens::IfFolded => tuning.fold.or(tuning.tokens.map(|_| false)),
            _ if !by_wgmma => tuning.fp8.or((!self.chip.has_fast_fp8_mma()).then_some(false)),
            // Hopper's kernels take such tokens with no launch that expands them.
            Fp8Tokens::Anyway => Some(true),
            // Rounding costs accuracy, and up to 16 tokens BF16 keeps up with memory.
            Fp8Tokens::IfFaster => tuning
                .fp8
                .or(tuning.tokens.map(|tokens| tokens == 128))
                .or((self.shape.busy_rows <= 16).then_some(false)),
        };
        let read = if folds { &Weights { format: TileFormat::Fp8, ..*weights } } else { weights };
        let gemm = Gemm {
            chooser: self,
            kernel,
            tiling,
            weights: read,
            terms: 1,
            limits: Limits::default(),
        };
        let (_, (missed, cycles)) = gemm.best();
        let before = if is_fp8 { gemm.rounding_cycles() } else { 0. }
            + if folds { gemm.folding_cycles(weights) } else { 0. };
        let of_tile = tuning
            .tokens
            .map_or(0, |tokens| tokens.ilog2().abs_diff(tiling.tokens.ilog2()) as usize);
        // The kernel and its tile come before the partition.
        let of_kernel = against(tuning.gemv, kernel == GemmKernel::Gemv) * 8
            + of_tile * 2
            + against(wants_fp8, is_fp8)
            + against(tuning.paired, tiling.paired);
        (4 * of_kernel + missed, cycles + before as u64)
    }
}

impl Gemm<'_> {
    pub fn best(&self) -> (Partition, Rank) {
        let whole = Partition { width: 128, split: 1, stream_k: None };
        if self.kernel == GemmKernel::Gemv {
            return (whole, (0, self.gemv_cycles() as u64));
        }
        let tuning = self.chooser.tuning;
        let streams = tuning.stream_k.or(tuning.split.map(|_| false));
        let ranked = self.partitions().map(|partition @ Partition { width, split, stream_k }| {
            let missed = against(tuning.width, width)
                + against(tuning.split, split)
                + against(streams, stream_k.is_some());
            (partition, (missed, self.cycles(partition) as u64))
        });
        ranked.min_by_key(|&(_, rank)| rank).unwrap_or((whole, (0, 0)))
    }

    fn partitions(&self) -> impl Iterator<Item = Partition> {
        self.widths().iter().flat_map(move |&width| {
            let splits = if self.may_split() && width <= 128 { &SPLITS[..] } else { &[] };
            let unstreamed = [1].iter().chain(splits).map(move |&split| Partition {
                width,
                split,
                stream_k: None,
            });
            let may_stream = !self.limits.unsplit && (width > PANEL_ROWS || self.kernel.is_mma());
            let divisions = may_stream.then(|| self.waves(width).divisions()).into_iter().flatten();
            unstreamed.chain(divisions.map(move |shares| Partition {
                width,
                split: 1,
                stream_k: Some(shares),
            }))
        })
    }

    fn widths(&self) -> &'static [usize] {
        let format = self.weights.format;
        match (self.kernel, self.tiling.tokens) {
            _ if self.limits.wide => &[256],
            (GemmKernel::A8, _) => &[256, 192, 160, 128],
            (GemmKernel::A8SwapAb, _) => &[128],
            (GemmKernel::MmaA8, _) => &[256, 128],
            (GemmKernel::Mma, _) if !format.traits().is_one_term => &[64],
            (GemmKernel::Mma, 128) if format.tile_bytes() < 2 * FP8_TILE_BYTES => &[256, 128],
            (GemmKernel::Mma, _) => &[128],
            (_, 128) if format.traits().fits_four_panels => &[256, 128],
            // The two warpgroups split the K axis of a single panel.
            (_, ..=32) if self.may_split() => &[128, 64],
            _ => &[128],
        }
    }

    pub fn k_tiles(&self) -> usize {
        self.weights.k_tiles as usize * self.terms
    }

    pub fn n_tiles(&self, width: usize) -> usize {
        (self.weights.rows as usize).div_ceil(width)
    }

    pub fn tiles(&self, width: usize) -> usize {
        self.chooser.shape.tiles(self.tiling.rows()) * self.n_tiles(width)
    }

    pub fn is_one_tile(&self) -> bool {
        self.chooser.shape.busy_rows <= self.tiling.rows()
    }

    /// Whether a block takes half an SM.
    pub fn shares_sms(&self) -> bool {
        self.tiling.tokens <= 32
    }

    /// The SMs, or pairs of them, that the GEMM may use.
    pub fn workers(&self) -> usize {
        let sms = self.chooser.chip.sms.min(self.limits.blocks.unwrap_or(usize::MAX));
        (sms >> usize::from(self.tiling.paired)).max(1)
    }

    fn may_split(&self) -> bool {
        !self.limits.unsplit && !self.tiling.paired && !self.kernel.is_mma()
    }

    /// The blocks that fit an SM at once.
    pub fn blocks_per_sm(&self, width: usize) -> usize {
        let chip = &self.chooser.chip;
        match self.kernel.is_mma() {
            _ if self.limits.blocks.is_some() || width == 256 => 1,
            true if self.tiling.tokens == 16 && self.weights.format.traits().is_decode_bound => {
                chip.blocks_per_sm(MMA_FP4_SHARED_BYTES)
            }
            true => chip.blocks_per_sm(MMA_SMALL_SHARED_BYTES),
            false => 1 + usize::from(self.shares_sms()),
        }
    }

    pub fn waves(&self, width: usize) -> Waves {
        Waves {
            tiles: self.tiles(width),
            k_tiles: self.k_tiles(),
            workers: self.workers() * self.blocks_per_sm(width),
            is_grouped: !self.chooser.shape.is_dense,
        }
    }

    pub fn blocks(&self, Partition { width, split, stream_k }: Partition) -> usize {
        let Waves { tiles, workers, .. } = self.waves(width);
        let clusters = match stream_k {
            Some(shares) => shares.workers,
            // Blocks that divide K, or have a single panel, take one tile each.
            None if split > 1 || (width == PANEL_ROWS && !self.kernel.is_mma()) => tiles,
            // Where the host knows the tiles, the fewest blocks that need no more rounds end together.
            None if self.chooser.shape.is_dense && self.blocks_per_sm(width) == 1 => {
                tiles.div_ceil(tiles.div_ceil(workers))
            }
            None => tiles.min(workers),
        };
        (clusters * split) << usize::from(self.tiling.paired)
    }
}

#[cfg(test)]
mod tests;
