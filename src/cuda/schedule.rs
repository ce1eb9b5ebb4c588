//! The width of a product's tiles, its split of K and its grid, as pure functions of the shapes.

use super::abi::{BOX_ROWS, Schedule, TileFormat, WeightHeads, Weights};
use super::chip::SPLITS;
use super::choose::{Chooser, Family, Tiling};
use super::weights::FP8_TILE_BYTES;

/// With more strip steps than this for each SM, the start and the end of a product count for little.
const LONG_PRODUCT: usize = 64;
/// Blocks that run together cover this many tokens, which then stay in L2.
const BAND_ROWS: usize = 2048;
/// What memory delivers between two dense FP8 products.
const HEAD_BYTES: usize = 18 << 20;

/// What a caller asks of one product's schedule.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Limits {
    /// The tile is 256 weight rows wide, so that it holds whole groups of the next product's input.
    pub wide: bool,
    /// A block finishes its tiles alone.
    pub unsplit: bool,
    pub blocks: Option<usize>,
}

pub(super) struct Scheduler<'a> {
    pub chooser: &'a Chooser,
    pub family: Family,
    pub tiling: Tiling,
    pub weights: &'a Weights,
    /// BF16 numbers that stand for one activation. Each is a step of its own.
    pub terms: usize,
    pub limits: Limits,
}

impl Scheduler<'_> {
    pub fn schedule(&self) -> Schedule {
        if self.family == Family::Portable {
            let blocks = self.tiles(1).min(self.limits.blocks.unwrap_or(i32::MAX as usize));
            return Schedule { split: 1, blocks: blocks as i32, ..self.tiled(1) };
        }
        let Chooser { chip, load, tuning } = self.chooser;
        let (strips, split) = self.best_shape();
        let blocks = self.blocks(strips, split);
        // The narrow FP8 tile leaves room for the kernel that rounds the next layer's tokens.
        let spare_bytes = if self.family == Family::A8 && strips == 2 { 8 * 1024 } else { 0 };
        // Staging takes room from the ring, and pays if a next tile can start while stores drain.
        let has_more_tiles = self.tiles(strips) > self.places();
        Schedule {
            blocks: blocks as i32,
            split: split as i32,
            paired: self.tiling.paired.into(),
            shared_bytes: (chip.shared_bytes[usize::from(self.shares_sms())] - spare_bytes) as i32,
            // The copy engine is slow to fill in rows that do not exist.
            box_rows: self.tiling.tokens.min(BOX_ROWS).min(load.group_rows) as i32,
            staged: tuning.staged.unwrap_or(has_more_tiles).into(),
            releasing_lanes: tuning.lanes.unwrap_or(1) as i32,
            admit_lead: self
                .admit_lead(blocks)
                .map_or(i32::MAX, |lead| lead.div_ceil(strips) as i32),
            ..self.tiled(strips)
        }
    }

    /// The weights that a dense FP8 product reads first. They are empty if it reads its weights more
    /// than once, since memory is then not what it waits for.
    pub fn heads(&self) -> WeightHeads {
        let Weights { codes, strips, steps, .. } = *self.weights;
        if !self.is_one_tile() {
            return WeightHeads { codes, ..WeightHeads::default() };
        }
        let (parts, tiles) = (self.best_shape().1 as i32, (HEAD_BYTES / FP8_TILE_BYTES) as i32);
        let head_steps = (tiles / (strips * parts)).min(steps / parts);
        WeightHeads { codes, strips, steps, parts, bytes: head_steps * FP8_TILE_BYTES as i32 }
    }

    fn steps(&self) -> usize {
        self.weights.steps as usize * self.terms
    }

    fn columns(&self, strips: usize) -> usize {
        (self.weights.strips as usize).div_ceil(strips)
    }

    fn tiles(&self, strips: usize) -> usize {
        self.chooser.load.tiles(self.tiling.rows()) * self.columns(strips)
    }

    fn is_one_tile(&self) -> bool {
        self.chooser.load.busy_rows <= self.tiling.rows()
    }

    /// Whether a block takes half an SM.
    fn shares_sms(&self) -> bool {
        self.tiling.tokens <= 32
    }

    /// The SMs, or pairs of them, that the product may use.
    fn places(&self) -> usize {
        let sms = self.chooser.chip.sms.min(self.limits.blocks.unwrap_or(usize::MAX));
        (sms >> usize::from(self.tiling.paired)).max(1)
    }

    fn is_long(&self) -> bool {
        self.tiles(1) * self.steps() > LONG_PRODUCT * self.places()
    }

    fn may_split(&self) -> bool {
        !self.limits.unsplit && !self.tiling.paired
    }

    fn tiled(&self, strips: usize) -> Schedule {
        let columns = self.columns(strips) as u64;
        let band = if self.is_one_tile() { 1 } else { (BAND_ROWS / self.tiling.rows()).min(16) };
        Schedule {
            tile_tokens: self.tiling.tokens as i32,
            tile_strips: strips as i32,
            columns: columns as i32,
            by_columns: (1u64 << 63).div_ceil(columns),
            band_log2: band.ilog2() as i32,
            ..Schedule::default()
        }
    }

    /// The strips of a tile, and the blocks that share its K axis.
    fn best_shape(&self) -> (usize, usize) {
        // A long product gains more from both halves of each SM than from leaving one to the next.
        let per_sm = 1 + usize::from(self.shares_sms() && self.is_long());
        let shapes = self
            .strip_counts()
            .flat_map(|strips| self.splits(strips, per_sm).map(move |split| (strips, split)));
        let cost = |&(strips, split): &(usize, usize)| {
            let rounds = self.tiles(strips).div_ceil(self.places() * per_sm);
            // Blocks of a single strip are not persistent, and a second round of them starts cold.
            (strips == 1 && rounds > 1, rounds * self.tile_cycles(strips, split))
        };
        shapes.min_by_key(cost).unwrap_or((2, 1))
    }

    fn strip_counts(&self) -> impl Iterator<Item = usize> {
        // Partial sums would not fit the registers, nor BF16 weights the shared memory.
        let fits_wide = !matches!(self.weights.format, TileFormat::Fp8Block | TileFormat::Bf16);
        let counts: &[usize] = match (self.family, self.tiling.tokens) {
            _ if self.limits.wide => &[4],
            (Family::A8, _) => &[4, 2],
            (_, 128) if fits_wide => &[4, 2],
            // The two warpgroups split the K axis of a single strip.
            (_, ..=32) if self.may_split() => &[2, 1],
            _ => &[2],
        };
        let forced = self.chooser.tuning.strips.filter(|strips| counts.contains(strips));
        counts.iter().copied().filter(move |&strips| forced.is_none_or(|only| strips == only))
    }

    /// Splitting pays only while all the clusters run at once.
    fn splits(&self, strips: usize, per_sm: usize) -> impl Iterator<Item = usize> {
        let Chooser { chip, tuning, .. } = self.chooser;
        let forced = if self.may_split() && strips < 4 { tuning.split } else { Some(1) };
        let wanted = self.tiles(strips).div_ceil(per_sm);
        let all = [(1, usize::MAX)].into_iter().chain(SPLITS.into_iter().zip(chip.clusters));
        all.filter(move |&(split, room)| forced.map_or(wanted <= room, |only| split == only))
            .map(|(split, _)| split)
    }

    /// A rough model of one tile's time on an H100, good enough to rank shapes.
    fn tile_cycles(&self, strips: usize, split: usize) -> usize {
        let area = self.tiling.tokens * strips;
        let products = if self.family == Family::A8 { 2 * area } else { 4 * area };
        let step = products.max(200 * strips) + 65 * strips.min(2);
        let epilogue = 4 * area + if strips == 1 { 600 } else { 300 };
        let exchange = if split > 1 { 500 + 8 * area } else { 0 };
        let main_loop = self.steps().div_ceil(split) * step;
        // The blocks of a larger cluster often get both halves of one SM.
        let crowding = if self.shares_sms() && split > 2 { main_loop / 2 } else { 0 };
        main_loop + crowding + epilogue + exchange
    }

    fn blocks(&self, strips: usize, split: usize) -> usize {
        let tiles = self.tiles(strips);
        if split > 1 || strips == 1 {
            return tiles * split;
        }
        // Tiles that outnumber the SMs take both halves of each. With some halves left free, blocks
        // would pile up unevenly.
        let doubles = self.shares_sms() && self.limits.blocks.is_none();
        let workers = self.places() << usize::from(doubles);
        // Where the host knows the tiles, the fewest blocks that need no more rounds end together.
        let is_dense = self.chooser.load.groups == 1;
        let used =
            if is_dense { tiles.div_ceil(tiles.div_ceil(workers)) } else { tiles.min(workers) };
        used << usize::from(self.tiling.paired)
    }

    /// The strip steps of a block's first tile that are left to load when the next kernel may start;
    /// `None` for at once. Its loads should fill the gap between the two, and not hold up this one's.
    fn admit_lead(&self, blocks: usize) -> Option<usize> {
        let is_fp4 = matches!(self.weights.format, TileFormat::Nvfp4 | TileFormat::Mxfp4);
        match (self.shares_sms(), self.chooser.load.groups > 1) {
            // It would wait on the SMs that were to stay free.
            _ if self.limits.blocks.is_some() => Some(0),
            // The next kernel finds no room until blocks end.
            _ if blocks > self.chooser.chip.sms => None,
            (false, _) => Some(1),
            (true, true) => Some(18),
            // Decoding FP4 takes longer than loading it, so these loads have time to spare.
            (true, false) => (!is_fp4).then_some(7),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::chip::Chip;
    use super::super::choose::{Fp8Tokens, Load};
    use super::*;

    const H100: Chip = Chip {
        sms: 132,
        has_wgmma: true,
        shared_bytes: [227 * 1024, 113 * 1024],
        clusters: [66, 39, 30, 15],
    };

    fn schedule(load: Load, format: TileFormat, strips: i32, limits: Limits) -> Schedule {
        let weights =
            Weights { format, rows: 64 * strips, strips, steps: 56, ..Default::default() };
        let chooser = Chooser { chip: H100, tuning: Default::default(), load };
        let ([family], tiling) = chooser.products([(&weights, Fp8Tokens::IfFaster)]);
        let weights = &weights;
        Scheduler { chooser: &chooser, family, tiling, weights, terms: 1, limits }.schedule()
    }

    fn shapes() -> impl Iterator<Item = (usize, TileFormat, i32)> {
        let with_format = |tokens| [TileFormat::Fp8Block, TileFormat::Nvfp4].map(|f| (tokens, f));
        let pairs = [1, 9, 17, 33, 65, 129, 1000, 8192].into_iter().flat_map(with_format);
        pairs.flat_map(|(tokens, format)| [1, 9, 64, 112, 448].map(|n| (tokens, format, n)))
    }

    #[test]
    fn a_block_that_splits_k_has_one_tile() {
        for (tokens, format, strips) in shapes() {
            let found = schedule(Load::dense(tokens), format, strips, Limits::default());
            let tiles = tokens.div_ceil(found.tile_tokens as usize) as i32 * found.columns;
            let is_split = found.split > 1 || found.tile_strips == 1;
            assert!(!is_split || found.blocks == tiles * found.split, "{found:?}");
            assert!(found.blocks as usize <= 2 * H100.sms, "{found:?}");
        }
    }

    #[test]
    fn a_limit_on_sms_holds() {
        for (tokens, format, strips) in shapes() {
            let limits = Limits { unsplit: true, blocks: Some(7), ..Limits::default() };
            let found = schedule(Load::masked(4, tokens), format, strips, limits);
            assert!((1..=7).contains(&found.blocks) && found.admit_lead == 0, "{found:?}");
        }
    }
}
