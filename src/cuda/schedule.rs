//! The width of a GEMM's tiles, its split of K and its grid, as pure functions of the shapes.

use super::abi::{
    BOX_ROWS, MMA_FP4_SHARED_BYTES, MMA_SMALL_SHARED_BYTES, PANEL_ROWS, Schedule, WeightPrefetch,
    Weights,
};
use super::chip::SPLITS;
use super::heuristics::{GemmKernel, Heuristics, Tiling};
use super::stream_k::{Shares, Waves};
use super::weights::FP8_TILE_BYTES;

/// With more weight tiles than this for each SM, the start and the end of a GEMM count for little.
const LONG_PRODUCT: usize = 64;
/// Blocks that run together cover this many tokens, which then stay in L2.
const SWIZZLE_ROWS: usize = 2048;
/// What memory delivers between two dense FP8 GEMMs.
const PREFETCH_BYTES: usize = 18 << 20;
/// What memory delivers to each SM when all of them read.
const BYTES_PER_CYCLE: usize = 13;

/// What a caller asks of one GEMM's schedule.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Limits {
    /// The tile is 256 weight rows wide, so that it holds whole groups of the next GEMM's input.
    pub wide: bool,
    /// A block finishes its tiles alone.
    pub unsplit: bool,
    pub blocks: Option<usize>,
}

pub(super) struct Scheduler<'a> {
    pub heuristics: &'a Heuristics,
    pub kernel: GemmKernel,
    pub tiling: Tiling,
    pub weights: &'a Weights,
    /// BF16 numbers that stand for one activation. Each is a K tile of its own.
    pub terms: usize,
    pub limits: Limits,
}

/// How a GEMM is cut into the work of its blocks.
#[derive(Clone, Copy, Debug)]
struct Partition {
    /// The weight rows in a tile.
    width: usize,
    /// The blocks of a cluster that share a tile's K axis.
    split: usize,
    stream_k: Option<Shares>,
}

impl Scheduler<'_> {
    pub fn schedule(&self) -> (Schedule, Option<Shares>) {
        if self.kernel == GemmKernel::Gemv {
            return (
                super::gemv::schedule(self.heuristics, self.tiling, self.weights, self.terms),
                None,
            );
        }
        let Heuristics { chip, shape, tuning } = self.heuristics;
        let partition @ Partition { width, split, stream_k } = self.partition();
        let blocks = self.blocks(partition);
        let k_tiles = match stream_k {
            Some(Shares { first_tile: 0, share, .. }) => share,
            _ => self.k_tiles() / split,
        };
        // Narrow FP8 tiles leave room for the kernel that rounds the next layer's tokens.
        let spare_bytes = if self.kernel == GemmKernel::A8 && width == 128 { 8 * 1024 } else { 0 };
        // Staging takes room from the ring, and pays if a next tile can start while stores drain.
        let has_more_tiles = self.tiles(width) > self.workers();
        let schedule = Schedule {
            blocks: blocks as i32,
            split: split as i32,
            paired: self.tiling.paired.into(),
            shared_bytes: (chip.shared_bytes[usize::from(self.shares_sms())] - spare_bytes) as i32,
            // TMA is slow to fill in rows that do not exist.
            box_rows: self.tiling.tokens.min(BOX_ROWS).min(shape.group_rows) as i32,
            staged: tuning.staged.unwrap_or(has_more_tiles).into(),
            reads_weights_once: self.is_one_tile().into(),
            releasing_lanes: tuning.lanes.unwrap_or(1) as i32,
            pdl_delay: match self.pdl_lead(blocks).map(|lead| (lead * PANEL_ROWS).div_ceil(width)) {
                Some(0) => i32::MAX,
                Some(lead) if lead < k_tiles => (k_tiles - lead + 1) as i32,
                _ => 0,
            },
            ..self.tiled(width)
        };
        (schedule, stream_k)
    }

    /// The weights that a dense FP8 GEMM reads first. They are empty if it reads its weights more
    /// than once, since memory is then not what it waits for.
    pub fn prefetch(&self) -> WeightPrefetch {
        let Weights { codes, panels, k_tiles, .. } = *self.weights;
        if !self.is_one_tile() {
            return WeightPrefetch { codes, ..WeightPrefetch::default() };
        }
        let Partition { split, stream_k, .. } = self.partition();
        let streamed = stream_k.filter(|shares| shares.first_tile == 0);
        let parts = streamed.map_or(split, |shares| shares.tile_stride / shares.share) as i32;
        let tiles = (PREFETCH_BYTES / FP8_TILE_BYTES) as i32;
        let first_k_tiles = (tiles / (panels * parts)).min(k_tiles / parts);
        WeightPrefetch {
            codes,
            panels,
            k_tiles,
            parts,
            bytes: first_k_tiles * FP8_TILE_BYTES as i32,
        }
    }

    fn k_tiles(&self) -> usize {
        self.weights.k_tiles as usize * self.terms
    }

    fn n_tiles(&self, width: usize) -> usize {
        (self.weights.rows as usize).div_ceil(width)
    }

    fn tiles(&self, width: usize) -> usize {
        self.heuristics.shape.tiles(self.tiling.rows()) * self.n_tiles(width)
    }

    fn is_one_tile(&self) -> bool {
        self.heuristics.shape.busy_rows <= self.tiling.rows()
    }

    /// Whether a block takes half an SM.
    fn shares_sms(&self) -> bool {
        self.tiling.tokens <= 32
    }

    /// The SMs, or pairs of them, that the GEMM may use.
    fn workers(&self) -> usize {
        let sms = self.heuristics.chip.sms.min(self.limits.blocks.unwrap_or(usize::MAX));
        (sms >> usize::from(self.tiling.paired)).max(1)
    }

    fn is_long(&self) -> bool {
        self.tiles(PANEL_ROWS) * self.k_tiles() > LONG_PRODUCT * self.workers()
    }

    /// Whether to end sooner on both halves of each SM, at the cost of the next GEMM's early start.
    fn spreads(&self) -> bool {
        self.heuristics.tuning.low_latency
    }

    fn may_split(&self) -> bool {
        !self.limits.unsplit && !self.tiling.paired && !self.kernel.is_mma()
    }

    fn tiled(&self, width: usize) -> Schedule {
        let n_tiles = self.n_tiles(width) as u64;
        let swizzle =
            if self.is_one_tile() { 1 } else { (SWIZZLE_ROWS / self.tiling.rows()).min(16) };
        Schedule {
            tile_tokens: self.tiling.tokens as i32,
            tile_width: width as i32,
            n_tiles: n_tiles as i32,
            n_tiles_reciprocal: (1u64 << 63).div_ceil(n_tiles),
            swizzle_log2: swizzle.ilog2() as i32,
            ..Schedule::default()
        }
    }

    /// The blocks that are to run on an SM at once.
    fn blocks_per_sm(&self, width: usize) -> usize {
        let chip = &self.heuristics.chip;
        match self.kernel.is_mma() {
            _ if self.limits.blocks.is_some() || width == 256 => 1,
            true if self.tiling.tokens == 16 && self.weights.format.traits().is_decode_bound => {
                chip.blocks_per_sm(MMA_FP4_SHARED_BYTES)
            }
            true => chip.blocks_per_sm(MMA_SMALL_SHARED_BYTES),
            // A long GEMM gains more from both halves of each SM than from leaving one to the next.
            false => 1 + usize::from(self.shares_sms() && (self.is_long() || self.spreads())),
        }
    }

    fn waves(&self, width: usize) -> Waves {
        Waves {
            tiles: self.tiles(width),
            k_tiles: self.k_tiles(),
            workers: self.workers() * self.blocks_per_sm(width),
            is_routed: !self.heuristics.shape.is_dense,
        }
    }

    fn partition(&self) -> Partition {
        let unstreamed = self.widths().flat_map(|width| {
            self.splits(width).map(move |split| Partition { width, split, stream_k: None })
        });
        let cost = |&partition: &Partition| {
            let Waves { tiles, workers, .. } = self.waves(partition.width);
            let (main_loops, tail) = self.cycles(partition);
            // Blocks of a single panel are not persistent, and a second round of them starts cold.
            (partition.width == PANEL_ROWS && tiles > workers, main_loops + tail)
        };
        let fallback = Partition { width: 128, split: 1, stream_k: None };
        let unstreamed = unstreamed.min_by_key(cost).unwrap_or(fallback);

        let tuning = self.heuristics.tuning;
        if self.limits.unsplit || !tuning.stream_k.unwrap_or(tuning.split.is_none()) {
            return unstreamed;
        }
        let can_stream = |&width: &usize| width > PANEL_ROWS || self.kernel.is_mma();
        let streamed = self.widths().filter(can_stream).flat_map(|width| {
            let divisions = self.waves(width).divisions();
            divisions.map(move |shares| Partition { width, split: 1, stream_k: Some(shares) })
        });
        // More blocks at work gain nothing once they wait for memory.
        let cost = |&partition: &Partition| {
            let (main_loops, tail) = self.cycles(partition);
            (main_loops.max(self.memory_cycles(partition)) + tail, main_loops)
        };
        let pays = |streamed: &Partition| 20 * cost(streamed).0 < 19 * cost(&unstreamed).0;
        let best = streamed.min_by_key(cost);
        best.filter(|best| tuning.stream_k.is_some() || pays(best)).unwrap_or(unstreamed)
    }

    fn widths(&self) -> impl Iterator<Item = usize> {
        let format = self.weights.format;
        let widths: &[usize] = match (self.kernel, self.tiling.tokens) {
            _ if self.limits.wide => &[256],
            (GemmKernel::A8, _) => &[256, 192, 160, 128],
            (GemmKernel::MmaA8, _) => &[256, 128],
            (GemmKernel::Mma, _) if !format.traits().is_one_term => &[64],
            (GemmKernel::Mma, 128) if format.tile_bytes() < 2 * FP8_TILE_BYTES => &[256, 128],
            (GemmKernel::Mma, _) => &[128],
            (_, 128) if format.traits().fits_four_panels => &[256, 128],
            // The two warpgroups split the K axis of a single panel.
            (_, ..=32) if self.may_split() => &[128, 64],
            _ => &[128],
        };
        let forced = self.heuristics.tuning.width.filter(|width| widths.contains(width));
        widths.iter().copied().filter(move |&width| forced.is_none_or(|only| width == only))
    }

    /// Splitting pays only while all the clusters run at once.
    fn splits(&self, width: usize) -> impl Iterator<Item = usize> {
        let Heuristics { chip, tuning, .. } = self.heuristics;
        let forced = if self.may_split() && width <= 128 { tuning.split } else { Some(1) };
        let wanted = self.tiles(width).div_ceil(self.blocks_per_sm(width));
        let all = [(1, usize::MAX)].into_iter().chain(SPLITS.into_iter().zip(chip.clusters));
        all.filter(move |&(split, room)| forced.map_or(wanted <= room, |only| split == only))
            .map(|(split, _)| split)
    }

    /// A rough model of the time on an H100, good enough to rank partitions: the cycles until the last
    /// main loop ends, and those after it.
    fn cycles(&self, Partition { width, split, stream_k }: Partition) -> (usize, usize) {
        let Waves { tiles, k_tiles, workers, .. } = self.waves(width);
        let area = self.tiling.tokens * width / PANEL_ROWS;
        let products = match self.kernel {
            GemmKernel::A8 => 2 * area,
            // A warpgroup with one panel has no second one to decode while it multiplies.
            GemmKernel::A16 if (self.tiling.tokens, width) == (128, 128) => 9 * area / 2,
            GemmKernel::A16 | GemmKernel::MmaA8 => 4 * area,
            GemmKernel::Mma | GemmKernel::Gemv => 7 * area,
        };
        let mut k_tile =
            products.max(200 * width / PANEL_ROWS) + if width == PANEL_ROWS { 65 } else { 130 };
        if self.kernel.is_mma() {
            k_tile *= self.blocks_per_sm(width);
        }
        let epilogue = 4 * area + if width == PANEL_ROWS { 600 } else { 300 };
        if let Some(shares) = stream_k {
            let whole = shares.first_tile / workers * (k_tiles * k_tile + epilogue);
            let exchange = 4000 + 10 * area * shares.parts();
            return (whole + shares.share * k_tile, exchange + epilogue);
        }
        let main_loop = k_tiles.div_ceil(split) * k_tile;
        // The blocks of a larger cluster often get both halves of one SM.
        let crowding =
            if self.shares_sms() && split > 2 && !self.spreads() { main_loop / 2 } else { 0 };
        let tail = epilogue + if split > 1 { 500 + 8 * area } else { 0 };
        (tiles.div_ceil(workers) * (main_loop + crowding + tail) - tail, tail)
    }

    /// The time to read the weights.
    fn memory_cycles(&self, partition: Partition) -> usize {
        let Heuristics { chip, shape, .. } = self.heuristics;
        // Tiles that are cut unalike reach the same weights at different times, and L2 has lost them.
        let is_out_of_step = |shares: Shares| {
            shares.first_tile == 0 && !shares.tile_stride.is_multiple_of(shares.share)
        };
        let reads = match partition.stream_k.is_some_and(is_out_of_step) {
            true => shape.tiles(self.tiling.rows()),
            false => shape.groups.min(shape.rows),
        };
        let bytes = reads * self.weights.tiles_per_group() * self.weights.format.tile_bytes();
        bytes / (BYTES_PER_CYCLE * chip.sms)
    }

    fn blocks(&self, Partition { width, split, stream_k }: Partition) -> usize {
        if let Some(shares) = stream_k {
            return shares.workers << usize::from(self.tiling.paired);
        }
        if self.kernel.is_mma() {
            let Waves { tiles, workers, .. } = self.waves(width);
            return tiles.min(workers);
        }
        let tiles = self.tiles(width);
        if split > 1 || width == PANEL_ROWS {
            return tiles * split;
        }
        // Tiles that outnumber the SMs take both halves of each. With some halves left free, blocks
        // would pile up unevenly.
        let doubles = self.shares_sms() && self.limits.blocks.is_none();
        let workers = self.workers() << usize::from(doubles);
        // Where the host knows the tiles, the fewest blocks that need no more rounds end together.
        let is_dense = self.heuristics.shape.is_dense;
        let used =
            if is_dense { tiles.div_ceil(tiles.div_ceil(workers)) } else { tiles.min(workers) };
        used << usize::from(self.tiling.paired)
    }

    /// The weight tiles that a block has left to load, for its first output, when the next kernel may start;
    /// `None` for at once. Its loads should fill the gap between the two, and not hold up this one's.
    fn pdl_lead(&self, blocks: usize) -> Option<usize> {
        match (self.shares_sms(), self.heuristics.shape.groups > 1) {
            // It would wait on the SMs that were to stay free.
            _ if self.limits.blocks.is_some() => Some(0),
            // The next kernel finds no room until blocks end.
            _ if blocks > self.heuristics.chip.sms => None,
            (false, _) => Some(1),
            (true, true) => Some(18),
            // Decoding FP4 takes longer than loading it, so these loads have time to spare.
            (true, false) => (!self.weights.format.traits().is_decode_bound).then_some(7),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::abi::TileFormat;
    use super::super::chip::Chip;
    use super::super::heuristics::{Fp8Tokens, ProblemShape};
    use super::*;

    fn schedule(shape: ProblemShape, format: TileFormat, panels: i32, limits: Limits) -> Schedule {
        let weights =
            Weights { format, rows: 64 * panels, panels, k_tiles: 56, ..Default::default() };
        let tuning = crate::variant::Tuning { gemv: Some(false), ..Default::default() };
        let heuristics = Heuristics { chip: Chip::H100, tuning, shape };
        let ([kernel], tiling) = heuristics.products([(&weights, Fp8Tokens::IfFaster)]);
        let weights = &weights;
        Scheduler { heuristics: &heuristics, kernel, tiling, weights, terms: 1, limits }
            .schedule()
            .0
    }

    fn shapes() -> impl Iterator<Item = (usize, TileFormat, i32)> {
        let with_format = |tokens| [TileFormat::Fp8Block, TileFormat::Nvfp4].map(|f| (tokens, f));
        let pairs = [1, 9, 17, 33, 65, 129, 1000, 8192].into_iter().flat_map(with_format);
        pairs.flat_map(|(tokens, format)| [1, 9, 64, 112, 448].map(|n| (tokens, format, n)))
    }

    #[test]
    fn a_block_that_splits_k_has_one_tile() {
        for (tokens, format, panels) in shapes() {
            let found = schedule(ProblemShape::dense(tokens), format, panels, Limits::default());
            let tiles = tokens.div_ceil(found.tile_tokens as usize) as i32 * found.n_tiles;
            let is_split = found.split > 1 || found.tile_width == 64;
            assert!(!is_split || found.blocks == tiles * found.split, "{found:?}");
            assert!(found.blocks as usize <= 2 * Chip::H100.sms, "{found:?}");
        }
    }

    #[test]
    fn a_limit_on_sms_holds() {
        for (tokens, format, panels) in shapes() {
            let limits = Limits { unsplit: true, blocks: Some(7), ..Limits::default() };
            let found = schedule(ProblemShape::masked(4, tokens), format, panels, limits);
            assert!((1..=7).contains(&found.blocks) && found.pdl_delay == i32::MAX, "{found:?}");
        }
    }
}
