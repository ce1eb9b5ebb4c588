//! A GEMM as the choice of kernel sees it, and the ways to cut one into tiles.

use super::abi::TOKEN_STEP;
use super::stream_k::Shares;
use crate::format::Dispatch;

/// The GEMM kernels. A16 and A8 name the bits of an activation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum GemmKernel {
    /// `mma.sync` on up to 8 BF16 tokens a group, in many small blocks: any chip.
    Gemv,
    /// `mma.sync` on BF16 tokens: any chip and any format.
    Mma,
    /// `mma.sync` on FP8 tokens and FP8 weights.
    MmaA8,
    /// `wgmma` on BF16 tokens.
    A16,
    /// `wgmma` on FP8 tokens, and on weights that are FP8 or folded into it.
    A8,
    /// The same with weights on the fixed side of the instruction, for tiles of 32 or 64 tokens.
    A8SwapAb,
}

impl GemmKernel {
    pub fn is_mma(self) -> bool {
        matches!(self, Self::Mma | Self::MmaA8)
    }

    pub fn takes_fp8(self) -> bool {
        matches!(self, Self::A8 | Self::A8SwapAb | Self::MmaA8)
    }
}

/// Whether a GEMM's tokens can go to the tensor cores as FP8.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fp8Tokens {
    Never,
    IfFaster,
    /// If that is faster with the cost of folding the weights.
    IfFolded,
    /// They are rounded to FP8 in any case.
    Anyway,
}

/// How a GEMM's tokens fall into groups, as far as the host knows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct ProblemShape {
    pub groups: usize,
    /// The most rows in all, and in one group.
    pub rows: usize,
    pub group_rows: usize,
    /// What a busy group is expected to have.
    pub busy_rows: usize,
    /// The rows past a group's count belong to the caller, and are not to be read.
    pub is_masked: bool,
    /// There is one group, and it has exactly `rows` rows.
    pub is_dense: bool,
}

impl ProblemShape {
    pub fn dense(rows: usize) -> Self {
        Self { is_masked: false, is_dense: true, ..Self::masked(1, rows) }
    }

    pub fn masked(groups: usize, group_rows: usize) -> Self {
        let rows = groups * group_rows;
        Self { groups, rows, group_rows, busy_rows: group_rows, is_masked: true, is_dense: false }
    }

    pub fn routed(tokens: usize, Dispatch { top_k, experts, held, shared, .. }: Dispatch) -> Self {
        let mean = (tokens * top_k) as f64 / experts as f64;
        // Two standard deviations of uniform routing: few experts then need a second tile.
        let busy_rows = ((mean + 2. * mean.sqrt()).ceil() as usize).min(tokens);
        let (groups, rows) = (held + shared, tokens * (top_k + shared));
        Self { groups, rows, group_rows: tokens, busy_rows, is_masked: false, is_dense: false }
    }

    pub fn is_routed(&self) -> bool {
        !(self.is_dense || self.is_masked)
    }

    /// The groups that are expected to have any rows.
    pub fn busy_groups(&self) -> f32 {
        let groups = self.groups as f32;
        let idle = if self.is_routed() && self.group_rows > 1 {
            (1. - self.rows as f32 / (groups * self.group_rows as f32))
                .max(0.)
                .powi(self.group_rows as i32)
        } else {
            0.
        };
        (groups * (1. - idle)).min(self.rows as f32)
    }

    /// The tiles that the rows are expected to take. A long group's last tile is half full.
    pub fn usual_tiles(&self, tile_rows: usize) -> usize {
        let (groups, most) = (self.busy_groups(), self.tiles(tile_rows));
        match self.is_routed() {
            false => most,
            true if self.busy_rows <= tile_rows => groups.round() as usize,
            true => most
                .min((self.rows as f32 / tile_rows as f32 + groups / 2.).max(groups).round()
                    as usize),
        }
    }

    /// The most tiles that the rows can take.
    pub fn tiles(&self, tile_rows: usize) -> usize {
        let groups = self.groups.min(self.rows);
        (groups * self.group_rows.div_ceil(tile_rows))
            .min(groups + (self.rows - groups) / tile_rows)
    }
}

/// The token side of a tile. Products that share a list of tiles share this.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Tiling {
    pub tokens: usize,
    pub paired: bool,
    /// A tile takes less time with fewer tokens, so a group's are best spread evenly over its tiles.
    pub is_elastic: bool,
}

impl Tiling {
    pub fn rows(&self) -> usize {
        self.tokens << usize::from(self.paired)
    }

    /// All of a group's tiles but the last have a multiple of this many rows.
    pub fn row_step(&self) -> usize {
        if self.is_elastic { TOKEN_STEP << usize::from(self.paired) } else { self.rows() }
    }

    /// The rows in each tile but the last of a group of `rows`.
    pub fn spread(&self, rows: usize) -> usize {
        rows.div_ceil(rows.div_ceil(self.rows())).next_multiple_of(self.row_step())
    }
}

/// How a GEMM's tiles become the work of its blocks.
#[derive(Clone, Copy, Debug)]
pub(super) struct Partition {
    /// The weight rows in a tile.
    pub width: usize,
    /// The blocks of a cluster that share a tile's K axis.
    pub split: usize,
    pub stream_k: Option<Shares>,
}

/// What a caller asks of one GEMM's partition.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Limits {
    /// The tile is 256 weight rows wide, so that it holds whole groups of the next GEMM's input.
    pub wide: bool,
    /// A block finishes its tiles alone.
    pub unsplit: bool,
    pub blocks: Option<usize>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tile_list_has_room_for_any_routing() {
        let (tokens, top_k, tile_rows) = (9, 2, 4);
        let dispatch =
            Dispatch { top_k, experts: 3, first: 0, held: 3, shared: 0, weight_on_input: false };
        let room = ProblemShape::routed(tokens, dispatch).tiles(tile_rows);
        let routings = (0..=tokens).flat_map(|a| (0..=tokens).map(move |b| (a, b)));
        let needs = routings.filter(|(a, b)| a + b >= tokens).map(|(a, b)| {
            [a, b, tokens * top_k - a - b].map(|rows| rows.div_ceil(tile_rows)).iter().sum()
        });
        assert_eq!(needs.max(), Some(room));
    }
}
