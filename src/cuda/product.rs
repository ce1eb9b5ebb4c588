//! One grouped GEMM: its weights, its bias, the quantizer of its tokens, and its launch.

use super::abi::{self, Pointer};
use super::call::Call;
use super::choice::{Chooser, Gemm};
use super::ffi::Launcher;
use super::fold::Fold;
use super::matvec::{Matvec, Work};
use super::memo::Memo;
use super::problem::{Fp8Tokens, GemmKernel, Limits, Partition, ProblemShape, Tiling};
use super::tokens::InputQuantizer;
use super::weights::{Part, WIDEST_TILE, Weights};
use crate::format::{Format, InputRounding};
use crate::tensor::Operand;
use crate::variant::Tuning;
use candle_core::{CudaDevice, DType, Device, Result, Tensor};
use std::sync::Once;

/// Up to this many K tiles the error of the FP8 tensor cores' own sum stays near that of BF16.
const MOST_UNPROMOTED_K_TILES: i32 = 64;

#[derive(Debug)]
pub(super) struct Product {
    pub weights: Weights,
    pub quantizer: InputQuantizer,
    pub fold: Option<Fold>,
    /// F32, with each group padded to whole panels.
    pub bias: Option<Tensor>,
    pub last_partition: LastPartition,
}

/// The rows of one or more GEMMs, cut into tiles.
pub(super) struct Tiles {
    chooser: Chooser,
    tiling: Tiling,
    /// Null for a dense GEMM.
    list: Pointer,
    count: Pointer,
    /// [`Call::launches`] when the list was written.
    written_at: usize,
}

pub(super) type LastChoice<const N: usize> =
    Memo<(ProblemShape, Tuning, [Fp8Tokens; N]), ([GemmKernel; N], Tiling)>;
pub(super) type LastEpilogue = Memo<(ProblemShape, Tuning, Tiling), bool>;
type LastPartition = Memo<(ProblemShape, Tuning, GemmKernel, Tiling, usize, Limits), Partition>;

impl Tiles {
    pub fn new<const N: usize>(
        call: &Call,
        shape: ProblemShape,
        products: [(&abi::Weights, Fp8Tokens); N],
        last: &LastChoice<N>,
    ) -> ([GemmKernel; N], Self) {
        let chooser = Chooser { chip: call.chip, tuning: call.tuning, shape };
        let key = (shape, call.tuning, products.map(|(_, fp8)| fp8));
        let (kernels, tiling) = last.get(key, || chooser.kernels(products));
        (kernels, Self { chooser, tiling, list: 0, count: 0, written_at: 0 })
    }

    fn gemm<'a>(
        &'a self,
        kernel: GemmKernel,
        weights: &'a abi::Weights,
        terms: usize,
        limits: Limits,
    ) -> Gemm<'a> {
        let Self { chooser, tiling, .. } = self;
        Gemm { chooser, kernel, tiling: *tiling, weights, terms, limits }
    }

    /// Whether the FP8 GEMM of `first` should round the tokens of `second`. That saves a launch, but
    /// needs the widest tiles.
    pub fn prefers_rounding_epilogue(
        &self,
        [first, second]: [&abi::Weights; 2],
        last: &LastEpilogue,
    ) -> bool {
        let gemm = |weights, wide| {
            self.gemm(GemmKernel::A8, weights, 1, Limits { wide, ..Limits::default() })
        };
        last.get((self.chooser.shape, self.chooser.tuning, self.tiling), || {
            let [with, without] = [true, false].map(|wide| gemm(first, wide).best().1.1);
            with <= without + gemm(second, false).rounding_cycles() as u64
        })
    }

    /// Makes room for the list, and has `write` launch what fills it from the list's address, that
    /// of its length, and the tiles' size.
    pub fn list_by(
        &mut self,
        call: &mut Call,
        write: impl FnOnce(&mut Call, Pointer, Pointer, Tiling) -> Result<()>,
    ) -> Result<()> {
        self.list =
            call.scratch(size_of::<abi::Tile>() * self.chooser.shape.tiles(self.tiling.rows()));
        self.count = call.scratch(4);
        write(call, self.list, self.count, self.tiling)?;
        self.written_at = call.launches();
        Ok(())
    }

    /// Lists the rows of the masked layout, and zeroes those of `out` that no GEMM will write.
    pub fn list_masked(
        &mut self,
        call: &mut Call,
        counts: abi::Counts,
        out: &abi::Output,
        row_bytes: usize,
    ) -> Result<()> {
        let experts = self.chooser.shape.groups as i32;
        let zero =
            abi::ZeroIdleRows { counts, data: out.data, row_bytes: row_bytes as i64, experts };
        // SAFETY: `out` has `counts.limit` rows of `row_bytes` for each expert.
        unsafe { call.launch(abi::fp8_zero_idle_rows, &zero) }?;
        self.list_by(call, |call, tiles, tile_count, tiling| {
            let abi::Output { finished, completed, .. } = *out;
            let plan = abi::PlanMasked {
                counts,
                tiles,
                tile_count,
                finished,
                completed,
                experts,
                tile_rows: tiling.rows() as i32,
            };
            // SAFETY: counts are clamped to their limit, for which the list has room.
            unsafe { call.launch(abi::fp8_plan_masked, &plan) }
        })
    }
}

impl Product {
    /// `bias` is F32 on any device, and has `rows` numbers for each group.
    pub fn new(
        device: &CudaDevice,
        (groups, rows): (usize, usize),
        parts: &[Part],
        bias: Option<&Tensor>,
        rounding: InputRounding,
    ) -> Result<Self> {
        let weights = Weights::pack(device, groups, rows, parts)?;
        let fold = Fold::new(device, *weights.tiles(), (groups, weights.cols()), &rounding)?;
        let padded = |bias: &Tensor| {
            let padding = rows.next_multiple_of(abi::PANEL_ROWS) - rows;
            let bias =
                bias.reshape((groups, rows))?.pad_with_zeros(1, 0, padding)?.flatten_all()?;
            // The last tile reads biases for all of its width.
            bias.pad_with_zeros(0, 0, WIDEST_TILE)?.to_device(&Device::Cuda(device.clone()))
        };
        let (quantizer, bias) = (InputQuantizer::new(rounding, groups, device)?, bias.map(padded));
        Ok(Self {
            weights,
            quantizer,
            fold,
            bias: bias.transpose()?,
            last_partition: Memo::default(),
        })
    }

    pub fn weight_bytes(&self) -> usize {
        self.weights.bytes() + self.fold.as_ref().map_or(0, Fold::bytes)
    }

    /// What the choice of kernel depends on. `quantized` is the tokens' format, if they have one.
    pub fn kind(&self, quantized: Option<Format>) -> (&abi::Weights, Fp8Tokens) {
        let weights = self.weights.tiles();
        let may_fold = self.fold.is_some() && quantized.is_none();
        (weights, if may_fold { Fp8Tokens::IfFolded } else { self.quantizer.fp8_tokens(quantized) })
    }

    /// The token operand of a dense GEMM, from the rows `input` of `x`.
    pub fn dense_tokens(
        &self,
        call: &mut Call,
        kernel: GemmKernel,
        tiles: &Tiles,
        input: abi::InputRows,
        x: &Operand,
    ) -> Result<abi::Tokens> {
        let Some(quantize) = self.quantizer.fast_quantize(&input, kernel) else {
            return self.quantizer.prepare(call, input, x.format(), kernel, x.elements().dtype());
        };
        if self.fold.is_some() {
            return quantize.launch(call);
        }
        let gemm = tiles.gemm(kernel, self.weights.tiles(), 1, Limits::default());
        quantize.prefetching(gemm.prefetch(self.partition(&gemm))).launch(call)
    }

    fn partition(&self, gemm: &Gemm) -> Partition {
        let Gemm { chooser, kernel, tiling, terms, limits, .. } = *gemm;
        let key = (chooser.shape, chooser.tuning, kernel, tiling, terms, limits);
        self.last_partition.get(key, || gemm.best().0)
    }

    pub fn with_bias(&self, call: &mut Call, out: abi::Output) -> Result<abi::Output> {
        Ok(abi::Output { bias: call.read_optional(self.bias.as_ref())?, ..out })
    }

    /// # Safety
    ///
    /// `tokens` is an operand for `kernel`, as wide as the weights. It and `out` have every row that
    /// `tiles` names, and `out` is as wide as the weights are high, or half that with a gate.
    pub unsafe fn launch(
        &self,
        call: &mut Call,
        kernel: GemmKernel,
        tiles: &Tiles,
        tokens: abi::Tokens,
        out: abi::Output,
        blocks: Option<usize>,
    ) -> Result<()> {
        let weights = match &self.fold {
            Some(fold) if kernel.takes_fp8() => fold.launch(call)?,
            _ => *self.weights.tiles(),
        };
        let out = self.with_bias(call, out)?;
        let Chooser { chip, tuning, shape } = &tiles.chooser;
        if shape.is_dense
            && shape.rows == 1
            && !kernel.takes_fp8()
            && (tokens.terms, tokens.row_scales) == (1, 0)
            && let Some(matvec) = Matvec::new((chip, tuning), &weights, Work::Dense)
        {
            // SAFETY: the caller vouches for it.
            return unsafe { matvec.launch(call, &tokens, out) };
        }
        let unsplit = blocks.is_some() || out.completed != 0;
        let limits = Limits { wide: out.dtype == abi::Type::E4M3, unsplit, blocks };
        let may_truncate =
            self.quantizer.allows_fp8_error() && weights.k_tiles <= MOST_UNPROMOTED_K_TILES;
        let is_consecutive = tokens.source_row == 0 && !tiles.chooser.shape.is_masked;
        let gemm = tiles.gemm(kernel, &weights, tokens.terms as usize, limits);
        let partition = self.partition(&gemm);
        let schedule = gemm.schedule(partition);
        let stream_k =
            partition.stream_k.map(|shares| shares.args(call, &schedule)).unwrap_or_default();
        let schedule = abi::Schedule {
            tiles: tiles.list,
            tile_count: tiles.count,
            dense_tile_rows: tiles.tiling.spread(tiles.chooser.shape.rows) as i32,
            tiles_are_ready: (call.launches() > tiles.written_at).into(),
            tokens_by_tma: (is_consecutive && call.tuning.tma.unwrap_or(true)).into(),
            promoted: (tokens.block_scales != 0 || !may_truncate).into(),
            ..schedule
        };
        let args = abi::Gemm { weights, tokens, schedule, out, stream_k };
        // SAFETY: the weights live as long as `self`, and the caller vouches for the rest.
        unsafe { call.launch(kernel.launcher(), &args) }
    }
}

impl GemmKernel {
    pub(super) fn launcher(self) -> Launcher<abi::Gemm> {
        static LOGGED: [Once; 6] = [const { Once::new() }; 6];
        let (launcher, path): (Launcher<abi::Gemm>, _) = match self {
            Self::Gemv => (abi::fp8_gemv, "mma.sync on a few BF16 tokens"),
            Self::Mma => (abi::fp8_gemm_mma, "mma.sync on BF16 tokens"),
            Self::MmaA8 => (abi::fp8_gemm_mma_a8, "mma.sync on FP8 tokens"),
            Self::A16 => (abi::fp8_gemm_a16, "wgmma on BF16 tokens"),
            Self::A8 => (abi::fp8_gemm_a8, "wgmma on FP8 tokens"),
            Self::A8SwapAb => (abi::fp8_gemm_a8_swap_ab, "wgmma on short tiles of FP8 tokens"),
        };
        LOGGED[self as usize].call_once(|| tracing::info!("CUDA kernels: {path}"));
        launcher
    }
}

impl abi::Output {
    pub(super) fn new(data: Pointer, dtype: DType) -> Self {
        Self { data, dtype: dtype.into(), ..Self::default() }
    }
}
