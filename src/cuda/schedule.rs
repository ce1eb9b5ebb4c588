//! The width of a GEMM's tiles, its split of K and its grid, as pure functions of the shapes.

use super::abi::{BOX_ROWS, Schedule, WeightPrefetch, Weights};
use super::chip::SPLITS;
use super::heuristics::{GemmKernel, Heuristics, Tiling};
use super::weights::FP8_TILE_BYTES;

/// With more weight tiles than this for each SM, the start and the end of a GEMM count for little.
const LONG_PRODUCT: usize = 64;
/// Blocks that run together cover this many tokens, which then stay in L2.
const SWIZZLE_ROWS: usize = 2048;
/// What memory delivers between two dense FP8 GEMMs.
const PREFETCH_BYTES: usize = 18 << 20;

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

impl Scheduler<'_> {
    pub fn schedule(&self) -> Schedule {
        if self.kernel == GemmKernel::Portable {
            let blocks = self.tiles(1).min(self.limits.blocks.unwrap_or(i32::MAX as usize));
            return Schedule { split: 1, blocks: blocks as i32, ..self.tiled(1) };
        }
        let Heuristics { chip, shape, tuning } = self.heuristics;
        let (panels, split) = self.best_shape();
        let blocks = self.blocks(panels, split);
        // The narrow FP8 tile leaves room for the kernel that rounds the next layer's tokens.
        let spare_bytes = if self.kernel == GemmKernel::A8 && panels == 2 { 8 * 1024 } else { 0 };
        // Staging takes room from the ring, and pays if a next tile can start while stores drain.
        let has_more_tiles = self.tiles(panels) > self.workers();
        Schedule {
            blocks: blocks as i32,
            split: split as i32,
            paired: self.tiling.paired.into(),
            shared_bytes: (chip.shared_bytes[usize::from(self.shares_sms())] - spare_bytes) as i32,
            // TMA is slow to fill in rows that do not exist.
            box_rows: self.tiling.tokens.min(BOX_ROWS).min(shape.group_rows) as i32,
            staged: tuning.staged.unwrap_or(has_more_tiles).into(),
            releasing_lanes: tuning.lanes.unwrap_or(1) as i32,
            pdl_lead: self.pdl_lead(blocks).map_or(i32::MAX, |lead| lead.div_ceil(panels) as i32),
            ..self.tiled(panels)
        }
    }

    /// The weights that a dense FP8 GEMM reads first. They are empty if it reads its weights more
    /// than once, since memory is then not what it waits for.
    pub fn prefetch(&self) -> WeightPrefetch {
        let Weights { codes, panels, k_tiles, .. } = *self.weights;
        if !self.is_one_tile() {
            return WeightPrefetch { codes, ..WeightPrefetch::default() };
        }
        let (parts, tiles) = (self.best_shape().1 as i32, (PREFETCH_BYTES / FP8_TILE_BYTES) as i32);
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

    fn n_tiles(&self, panels: usize) -> usize {
        (self.weights.panels as usize).div_ceil(panels)
    }

    fn tiles(&self, panels: usize) -> usize {
        self.heuristics.shape.tiles(self.tiling.rows()) * self.n_tiles(panels)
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
        self.tiles(1) * self.k_tiles() > LONG_PRODUCT * self.workers()
    }

    fn may_split(&self) -> bool {
        !self.limits.unsplit && !self.tiling.paired
    }

    fn tiled(&self, panels: usize) -> Schedule {
        let n_tiles = self.n_tiles(panels) as u64;
        let swizzle =
            if self.is_one_tile() { 1 } else { (SWIZZLE_ROWS / self.tiling.rows()).min(16) };
        Schedule {
            tile_tokens: self.tiling.tokens as i32,
            tile_panels: panels as i32,
            n_tiles: n_tiles as i32,
            n_tiles_reciprocal: (1u64 << 63).div_ceil(n_tiles),
            swizzle_log2: swizzle.ilog2() as i32,
            ..Schedule::default()
        }
    }

    /// The panels of a tile, and the blocks that share its K axis.
    fn best_shape(&self) -> (usize, usize) {
        // A long GEMM gains more from both halves of each SM than from leaving one to the next.
        let per_sm = 1 + usize::from(self.shares_sms() && self.is_long());
        let shapes = self
            .panel_counts()
            .flat_map(|panels| self.splits(panels, per_sm).map(move |split| (panels, split)));
        let cost = |&(panels, split): &(usize, usize)| {
            let rounds = self.tiles(panels).div_ceil(self.workers() * per_sm);
            // Blocks of a single panel are not persistent, and a second round of them starts cold.
            (panels == 1 && rounds > 1, rounds * self.tile_cycles(panels, split))
        };
        shapes.min_by_key(cost).unwrap_or((2, 1))
    }

    fn panel_counts(&self) -> impl Iterator<Item = usize> {
        let counts: &[usize] = match (self.kernel, self.tiling.tokens) {
            _ if self.limits.wide => &[4],
            (GemmKernel::A8, _) => &[4, 2],
            (_, 128) if self.weights.format.traits().fits_four_panels => &[4, 2],
            // The two warpgroups split the K axis of a single panel.
            (_, ..=32) if self.may_split() => &[2, 1],
            _ => &[2],
        };
        let forced = self.heuristics.tuning.panels.filter(|panels| counts.contains(panels));
        counts.iter().copied().filter(move |&panels| forced.is_none_or(|only| panels == only))
    }

    /// Splitting pays only while all the clusters run at once.
    fn splits(&self, panels: usize, per_sm: usize) -> impl Iterator<Item = usize> {
        let Heuristics { chip, tuning, .. } = self.heuristics;
        let forced = if self.may_split() && panels < 4 { tuning.split } else { Some(1) };
        let wanted = self.tiles(panels).div_ceil(per_sm);
        let all = [(1, usize::MAX)].into_iter().chain(SPLITS.into_iter().zip(chip.clusters));
        all.filter(move |&(split, room)| forced.map_or(wanted <= room, |only| split == only))
            .map(|(split, _)| split)
    }

    /// A rough model of one tile's time on an H100, good enough to rank shapes.
    fn tile_cycles(&self, panels: usize, split: usize) -> usize {
        let area = self.tiling.tokens * panels;
        let products = if self.kernel == GemmKernel::A8 { 2 * area } else { 4 * area };
        let k_tile = products.max(200 * panels) + 65 * panels.min(2);
        let epilogue = 4 * area + if panels == 1 { 600 } else { 300 };
        let exchange = if split > 1 { 500 + 8 * area } else { 0 };
        let main_loop = self.k_tiles().div_ceil(split) * k_tile;
        // The blocks of a larger cluster often get both halves of one SM.
        let crowding = if self.shares_sms() && split > 2 { main_loop / 2 } else { 0 };
        main_loop + crowding + epilogue + exchange
    }

    fn blocks(&self, panels: usize, split: usize) -> usize {
        let tiles = self.tiles(panels);
        if split > 1 || panels == 1 {
            return tiles * split;
        }
        // Tiles that outnumber the SMs take both halves of each. With some halves left free, blocks
        // would pile up unevenly.
        let doubles = self.shares_sms() && self.limits.blocks.is_none();
        let workers = self.workers() << usize::from(doubles);
        // Where the host knows the tiles, the fewest blocks that need no more rounds end together.
        let is_dense = self.heuristics.shape.groups == 1;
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

    const H100: Chip = Chip {
        sms: 132,
        has_wgmma: true,
        shared_bytes: [227 * 1024, 113 * 1024],
        clusters: [66, 39, 30, 15],
    };

    fn schedule(shape: ProblemShape, format: TileFormat, panels: i32, limits: Limits) -> Schedule {
        let weights =
            Weights { format, rows: 64 * panels, panels, k_tiles: 56, ..Default::default() };
        let heuristics = Heuristics { chip: H100, tuning: Default::default(), shape };
        let ([kernel], tiling) = heuristics.products([(&weights, Fp8Tokens::IfFaster)]);
        let weights = &weights;
        Scheduler { heuristics: &heuristics, kernel, tiling, weights, terms: 1, limits }.schedule()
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
            let is_split = found.split > 1 || found.tile_panels == 1;
            assert!(!is_split || found.blocks == tiles * found.split, "{found:?}");
            assert!(found.blocks as usize <= 2 * H100.sms, "{found:?}");
        }
    }

    #[test]
    fn a_limit_on_sms_holds() {
        for (tokens, format, panels) in shapes() {
            let limits = Limits { unsplit: true, blocks: Some(7), ..Limits::default() };
            let found = schedule(ProblemShape::masked(4, tokens), format, panels, limits);
            assert!((1..=7).contains(&found.blocks) && found.pdl_lead == 0, "{found:?}");
        }
    }
}
