//! The choice of kernel, tile and grid, as pure functions of the shapes and the chip.

use super::abi::{Schedule, TileFormat, Weights};
use super::chip::{Chip, SPLITS};
use super::tuning::Tuning;

/// The three products.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Family {
    /// `mma.sync` on BF16 tokens: any chip and any format.
    Portable,
    /// `wgmma` on BF16 tokens.
    A16,
    /// `wgmma` on FP8 tokens and FP8 weights.
    A8,
}

/// Whether a product's tokens can go to the tensor cores as FP8.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fp8Tokens {
    Never,
    IfFaster,
    /// They are rounded to FP8 in any case.
    Anyway,
}

/// How a product's rows fall into groups, as far as the host knows.
#[derive(Clone, Copy, Debug)]
pub(super) struct Load {
    pub groups: usize,
    /// The most rows in all, and in one group.
    pub rows: usize,
    pub group_rows: usize,
    /// What a busy group is expected to have.
    pub busy_rows: usize,
}

impl Load {
    pub fn uniform(groups: usize, group_rows: usize) -> Self {
        Self { groups, rows: groups * group_rows, group_rows, busy_rows: group_rows }
    }

    /// `groups` of the router's `experts` are held here.
    pub fn routed(tokens: usize, top_k: usize, experts: usize, groups: usize) -> Self {
        let mean = (tokens * top_k) as f64 / experts as f64;
        // Two standard deviations of uniform routing: few experts then need a second tile.
        let busy_rows = ((mean + 2. * mean.sqrt()).ceil() as usize).min(tokens);
        Self { groups, rows: tokens * top_k, group_rows: tokens, busy_rows }
    }

    /// The most tiles that the rows can take.
    pub fn tiles(&self, tile_rows: usize) -> usize {
        let groups = self.groups.min(self.rows);
        (groups * self.group_rows.div_ceil(tile_rows))
            .min(groups + (self.rows - groups) / tile_rows)
    }
}

/// The token side of a tile. Products that share a list of tiles share this.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tiling {
    pub tokens: usize,
    pub paired: bool,
}

impl Tiling {
    pub fn rows(&self) -> usize {
        self.tokens << usize::from(self.paired)
    }
}

/// What a caller asks of one product's schedule.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Limits {
    /// The tile is 256 weight rows wide, so that it holds whole groups of the next product's input.
    pub wide: bool,
    /// A block finishes its tiles alone.
    pub unsplit: bool,
    pub blocks: Option<usize>,
}

pub(super) struct Chooser {
    pub chip: Chip,
    pub tuning: Tuning,
    pub load: Load,
}

impl Chooser {
    /// The products that run over one list of tiles: their families, and the tile that suits all.
    pub fn products<const N: usize>(
        &self,
        products: [(TileFormat, Fp8Tokens); N],
        may_pair: bool,
    ) -> ([Family; N], Tiling) {
        use TileFormat::{F16, F32, Fp8, Fp8Block, Fp8Fine};
        let fitting = self.load.busy_rows.next_power_of_two().clamp(8, 128);
        let tokens = self.tuning.tokens.unwrap_or(fitting);
        let has_two_terms =
            products.iter().any(|(format, _)| matches!(format, Fp8Fine | F16 | F32));
        if has_two_terms || !self.chip.has_wgmma || self.tuning.portable {
            let tokens = if tokens <= 16 { 16 } else { 64 };
            return ([Family::Portable; N], Tiling { tokens, paired: false });
        }
        // Up to 64 tokens BF16 keeps up with memory, and saves the launch that would round them.
        let families = products.map(|product| match product {
            (Fp8 | Fp8Block, Fp8Tokens::Anyway) => Family::A8,
            (Fp8 | Fp8Block, Fp8Tokens::IfFaster) if self.tuning.a8.unwrap_or(tokens == 128) => {
                Family::A8
            }
            _ => Family::A16,
        });
        let tokens = if families.contains(&Family::A8) { 128 } else { tokens };
        let paired = may_pair && self.tuning.paired.unwrap_or(self.load.busy_rows >= 1024);
        (families, Tiling { tokens, paired })
    }

    /// `steps` counts each term of the tokens.
    pub fn schedule(
        &self,
        family: Family,
        tiling: Tiling,
        weights: &Weights,
        steps: usize,
        limits: Limits,
    ) -> Schedule {
        let token_tiles = self.load.tiles(tiling.rows());
        let tiles = |strips: usize| token_tiles * (weights.strips as usize).div_ceil(strips);
        let most_blocks = limits.blocks.unwrap_or(i32::MAX as usize);
        let band_log2 = self.tuning.band.unwrap_or(2048 / tiling.rows()).min(16).ilog2();
        let is_one_tile = self.load.busy_rows <= tiling.rows();
        let tiled = |strips: usize| {
            let columns = (weights.strips as u64).div_ceil(strips as u64);
            Schedule {
                tile_tokens: tiling.tokens as i32,
                tile_strips: strips as i32,
                columns: columns as i32,
                by_columns: (1u64 << 63).div_ceil(columns),
                band_log2: if is_one_tile { 0 } else { band_log2 as i32 },
                ..Schedule::default()
            }
        };
        if family == Family::Portable {
            return Schedule { split: 1, blocks: tiles(1).min(most_blocks) as i32, ..tiled(1) };
        }

        let is_small = tiling.tokens <= 32;
        let cluster = 1 + usize::from(tiling.paired);
        let sms = (self.chip.sms.min(most_blocks) / cluster).max(1);
        let may_split = !limits.unsplit && !tiling.paired;
        // A long product gains more from both halves of each SM than from leaving one to the next.
        let is_long = tiles(1) * steps > 64 * sms;
        let per_sm = 1 + usize::from(is_small && is_long);
        let candidates = self
            .strip_counts(family, tiling, weights.format, limits, may_split)
            .flat_map(|strips| {
                let splits = self.splits(may_split && strips < 4, tiles(strips).div_ceil(per_sm));
                splits.map(move |split| (strips, split))
            });
        let cycles = |&(strips, split): &(usize, usize)| {
            let rounds = tiles(strips).div_ceil(sms * per_sm);
            let tile = Cost { family, tokens: tiling.tokens, strips };
            // Blocks of a single strip are not persistent, and a second round of them starts cold.
            (strips == 1 && rounds > 1, rounds * tile.cycles(steps, split))
        };
        let (strips, split) = candidates.min_by_key(cycles).unwrap_or((2, 1));

        // Small tiles that outnumber the SMs take both halves of each. With only some halves free,
        // blocks would pile up unevenly.
        let tiles = tiles(strips);
        let workers = if is_small && limits.blocks.is_none() { 2 * sms } else { sms };
        let blocks = if split > 1 || strips == 1 {
            tiles * split
        } else if self.load.groups > 1 {
            tiles.min(workers) * cluster
        } else {
            // The fewest that need no more rounds: they end together, and share the bandwidth.
            tiles.div_ceil(tiles.div_ceil(workers)) * cluster
        };
        // The narrow FP8 tile leaves room for the kernel that rounds the next layer's tokens.
        let spare = if family == Family::A8 && strips == 2 { 8 * 1024 } else { 0 };
        Schedule {
            blocks: blocks as i32,
            split: split as i32,
            paired: tiling.paired.into(),
            shared_bytes: (self.chip.shared_bytes[usize::from(is_small)] - spare) as i32,
            prefetch_steps: self
                .tuning
                .prefetch
                .unwrap_or(if is_small && is_long && self.load.groups > 1 { 6 } else { 0 })
                as i32,
            admit_lead: if blocks <= sms {
                self.tuning.lead.unwrap_or(if is_small { 16 } else { 8 }).div_ceil(strips) as i32
            } else {
                i32::MAX
            },
            ..tiled(strips)
        }
    }

    fn strip_counts(
        &self,
        family: Family,
        tiling: Tiling,
        format: TileFormat,
        limits: Limits,
        may_split: bool,
    ) -> impl Iterator<Item = usize> {
        // Partial sums would not fit the registers, nor BF16 weights the shared memory.
        let fits = !matches!(format, TileFormat::Fp8Block | TileFormat::Bf16);
        let counts: &[usize] = match (family, tiling.tokens) {
            _ if limits.wide => &[4],
            (Family::A8, _) => &[4, 2],
            (_, 128) if fits => &[4, 2],
            // The warpgroups split the K axis of a single strip.
            (_, ..=16) if may_split => &[2, 1],
            _ => &[2],
        };
        let forced = self.tuning.strips.filter(|strips| counts.contains(strips));
        counts.iter().copied().filter(move |&strips| forced.is_none_or(|only| strips == only))
    }

    /// Splitting pays only while every block has an SM to itself.
    fn splits(&self, may_split: bool, tiles: usize) -> impl Iterator<Item = usize> {
        let forced = if may_split { self.tuning.split } else { Some(1) };
        let all = [(1, usize::MAX)].into_iter().chain(SPLITS.into_iter().zip(self.chip.clusters));
        all.filter(move |&(split, clusters)| forced.map_or(tiles <= clusters, |only| split == only))
            .map(|(split, _)| split)
    }
}

/// A rough model of one tile's time on an H100, good enough to rank tiles and splits.
struct Cost {
    family: Family,
    tokens: usize,
    strips: usize,
}

impl Cost {
    fn cycles(&self, steps: usize, split: usize) -> usize {
        let area = self.tokens * self.strips;
        let products = if self.family == Family::A8 { 2 * area } else { 4 * area };
        let step = products.max(200 * self.strips) + 130 * self.strips.min(2) / 2;
        let epilogue = 300 + 4 * area + if self.strips == 1 { 300 } else { 0 };
        let exchange = if split > 1 { 500 + 8 * area } else { 0 };
        // Larger clusters of half-SM blocks often get both halves of an SM.
        let crowding = if self.tokens <= 32 && split > 2 { 3 } else { 2 };
        steps.div_ceil(split) * step * crowding / 2 + epilogue + exchange
    }
}
