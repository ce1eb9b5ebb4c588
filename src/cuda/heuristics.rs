//! The choice of kernel and of the tokens in a tile, as pure functions of the shapes and the chip.

use super::abi::{TOKEN_STEP, Weights};
use super::chip::Chip;
use crate::format::Dispatch;
use crate::variant::Tuning;

/// On larger weights, the speed of the stream counts for more than that of its start and end.
const LONGEST_GEMV_BYTES: usize = 32 << 20;

/// Folding reads and writes all weights once more, which fewer tokens do not pay for.
const FEWEST_FOLDED_ROWS: usize = 1024;
/// Rows, of all groups, times a group's weight tiles. A product of fewer takes an H100 under 12 µs in
/// BF16, which is less than the host needs to launch both the rounding and the FP8 product.
const FEWEST_ROUNDED_PRODUCTS: usize = 1 << 17;
/// 16 MiB in FP8. On smaller weights, pairs gain nothing under 1024 tokens.
const FEWEST_PAIRED_WEIGHT_TILES: usize = 1 << 11;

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
}

impl GemmKernel {
    pub fn is_mma(self) -> bool {
        matches!(self, Self::Mma | Self::MmaA8)
    }

    pub fn takes_fp8(self) -> bool {
        matches!(self, Self::A8 | Self::MmaA8)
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
#[derive(Clone, Copy, Debug)]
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

pub(super) struct Heuristics {
    pub chip: Chip,
    pub tuning: Tuning,
    pub shape: ProblemShape,
}

impl Heuristics {
    /// The GEMMs that run over one list of tiles: their families, and the tile that suits all.
    pub fn products<const N: usize>(
        &self,
        products: [(&Weights, Fp8Tokens); N],
    ) -> ([GemmKernel; N], Tiling) {
        let fitting = self.shape.busy_rows.next_power_of_two().clamp(8, 128);
        let tokens = self.tuning.tokens.unwrap_or(fitting);
        let has_two_terms =
            products.iter().any(|(weights, _)| !weights.format.traits().is_one_term);
        let is_hopper = self.chip.has_wgmma && !self.tuning.portable;
        // Hopper's FP8 GEMM rounds the next one's tokens, which saves a launch.
        let has_fp8_tokens = is_hopper && products.iter().any(|&(_, fp8)| fp8 == Fp8Tokens::Anyway);
        if !has_two_terms && !has_fp8_tokens && self.wants_gemv(is_hopper, products[0].0) {
            let tokens = if self.shape.busy_rows <= 2 { 2 } else { 8 };
            return ([GemmKernel::Gemv; N], Tiling { tokens, paired: false, is_elastic: false });
        }
        if has_two_terms || !is_hopper {
            let tokens = match tokens {
                ..=16 => 16,
                128 if !has_two_terms => 128,
                _ => 64,
            };
            let wants_fp8 = self.tuning.fp8.unwrap_or(self.chip.has_fast_fp8_mma());
            let may_use_fp8 = tokens == 128 && wants_fp8 && self.chip.has_fp8_mma();
            let kernels = products.map(|(weights, fp8)| {
                let is_fp8 = weights.format.traits().is_plain_fp8 && fp8 != Fp8Tokens::Never;
                if is_fp8 && may_use_fp8 { GemmKernel::MmaA8 } else { GemmKernel::Mma }
            });
            return (kernels, Tiling { tokens, paired: false, is_elastic: false });
        }
        let ProblemShape { busy_rows, is_masked, .. } = self.shape;
        let folds = self.tuning.fold.unwrap_or(busy_rows >= FEWEST_FOLDED_ROWS && !is_masked);
        let rounds = self
            .tuning
            .fp8
            .unwrap_or_else(|| self.tuning.tokens.is_some() || self.rounding_pays(products[0].0));
        // Up to 64 tokens BF16 keeps up with memory, and saves the launch that would round them.
        let kernels =
            products.map(|(weights, fp8)| match (weights.format.traits().is_plain_fp8, fp8) {
                (true, Fp8Tokens::Anyway) => GemmKernel::A8,
                (true, Fp8Tokens::IfFaster) if tokens == 128 && rounds => GemmKernel::A8,
                (_, Fp8Tokens::IfFolded) if tokens == 128 && folds => GemmKernel::A8,
                _ => GemmKernel::A16,
            });
        let is_fp8 = kernels.iter().any(|kernel| kernel.takes_fp8());
        let tokens = if is_fp8 { 128 } else { tokens };
        let panels = products.iter().map(|(weights, _)| weights.panels as usize).min().unwrap_or(0);
        let pairs =
            self.tuning.paired.unwrap_or_else(|| self.pairing_pays(is_fp8, panels, products[0].0));
        let paired = pairs && tokens == 128 && !is_masked;
        (kernels, Tiling { tokens, paired, is_elastic: tokens == 128 && !is_fp8 })
    }

    /// The GEMV reads the tokens once for every 16 weight rows, so it suits only a few. It ends sooner
    /// after its tokens arrive than Hopper's kernels do, but they read long streams faster, and overlap
    /// better with a GEMM right before them.
    fn wants_gemv(&self, is_hopper: bool, weights: &Weights) -> bool {
        let ProblemShape { is_dense, is_masked, busy_rows, .. } = self.shape;
        let bytes = weights.tiles_per_group() * weights.format.tile_bytes();
        let is_short = is_dense && bytes <= LONGEST_GEMV_BYTES;
        let beats_wgmma = is_short && self.tuning.low_latency;
        let most_rows = if is_dense { 8 } else { 2 };
        let pays =
            self.tuning.tokens.is_none() && busy_rows <= most_rows && (!is_hopper || beats_wgmma);
        !is_masked && self.tuning.gemv.unwrap_or(pays)
    }

    /// Whether FP8 tokens save enough time to be worth their launch.
    fn rounding_pays(&self, weights: &Weights) -> bool {
        self.shape.rows * weights.tiles_per_group() >= FEWEST_ROUNDED_PRODUCTS
    }

    /// A pair reads its weights once for 256 rows, but cannot split K, and wastes more of a last tile.
    fn pairing_pays(&self, is_fp8: bool, panels: usize, weights: &Weights) -> bool {
        let ProblemShape { groups, busy_rows, is_dense, .. } = self.shape;
        let tiles = self.shape.tiles(128);
        let fills_the_chip = tiles * panels.div_ceil(2) > self.chip.sms / 2;
        // An expert's second tile would read its weights from memory again, which FP8 cannot hide.
        let has_two_tiles = groups > 1 && (145..=256).contains(&busy_rows);
        let has_whole_pairs = is_dense && tiles >= 4 && tiles.is_multiple_of(2);
        let is_large = weights.tiles_per_group() >= FEWEST_PAIRED_WEIGHT_TILES;
        let suits_fp8 = has_two_tiles || (has_whole_pairs && is_large);
        fills_the_chip && (busy_rows >= 1024 || (is_fp8 && suits_fp8))
    }
}

#[cfg(test)]
mod tests {
    use super::super::abi::TileFormat;
    use super::*;

    #[test]
    fn only_large_products_are_rounded_to_fp8() {
        let format = TileFormat::Fp8Block;
        let weights = Weights { format, rows: 1024, panels: 16, k_tiles: 8, ..Default::default() };
        let dispatch = Dispatch {
            top_k: 8,
            experts: 32,
            first: 0,
            held: 32,
            shared: 0,
            weight_on_input: false,
        };
        let kernel = |shape, fp8| {
            let tuning = Tuning { fp8, ..Default::default() };
            let heuristics = Heuristics { chip: Chip::H100, tuning, shape };
            heuristics.products([(&weights, Fp8Tokens::IfFaster)]).0[0]
        };
        let routed =
            |tokens| ProblemShape::routed(tokens, Dispatch { experts: 8, held: 8, ..dispatch });
        for (small, large) in
            [(ProblemShape::dense(1023), ProblemShape::dense(1024)), (routed(127), routed(128))]
        {
            assert_eq!(kernel(small, None), GemmKernel::A16);
            assert_eq!(kernel(small, Some(true)), GemmKernel::A8);
            assert_eq!(kernel(large, None), GemmKernel::A8);
        }
        // Granite's layer, as soon as its experts fill tiles of 128 tokens.
        assert_eq!(kernel(ProblemShape::routed(200, dispatch), None), GemmKernel::A8);
    }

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
