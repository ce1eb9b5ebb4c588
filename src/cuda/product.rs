//! Weights with the rule for their tokens, and the launch of their product.

use super::abi::{self, Pointer, TileFormat};
use super::call::Call;
use super::choose::{Chooser, Family, Fp8Tokens, Limits, Load, Tiling};
use super::ffi::{self, Launcher};
use super::tokens::TokenRule;
use super::weights::{Part, Weights};
use crate::format::{Format, InputRounding};
use candle_core::{CudaDevice, DType, Result};
use std::sync::Once;

/// Up to this many steps the error of the FP8 tensor cores' own sum stays near that of BF16.
const MOST_UNPROMOTED_STEPS: i32 = 64;

#[derive(Debug)]
pub(super) struct Product {
    pub weights: Weights,
    pub rule: TokenRule,
}

/// The rows of one or more products, cut into tiles.
pub(super) struct Tiles {
    chooser: Chooser,
    tiling: Tiling,
    /// Null for a dense product.
    list: Pointer,
    count: Pointer,
    /// [`Call::launches`] when the list was written.
    written_at: usize,
    /// Rows past a tile's last may be read.
    is_padded: bool,
}

impl Tiles {
    pub fn new<const N: usize>(
        call: &Call,
        load: Load,
        products: [(TileFormat, Fp8Tokens); N],
        may_pair: bool,
    ) -> ([Family; N], Self) {
        let chooser = Chooser { chip: call.chip, tuning: call.tuning, load };
        let (families, tiling) = chooser.products(products, may_pair);
        (families, Self { chooser, tiling, list: 0, count: 0, written_at: 0, is_padded: true })
    }

    /// Makes room for the list, and has `write` launch what fills it from the list's address, that
    /// of its length, and the rows in a tile.
    pub fn list_by(
        &mut self,
        call: &mut Call,
        write: impl FnOnce(&mut Call, Pointer, Pointer, i32) -> Result<()>,
    ) -> Result<()> {
        self.list = call.scratch(abi::TILE_BYTES * self.chooser.load.tiles(self.tiling.rows()));
        self.count = call.scratch(4);
        write(call, self.list, self.count, self.tiling.rows() as i32)?;
        self.written_at = call.launches();
        Ok(())
    }

    /// Lists the rows of the masked layout, and zeroes those of `out` that no product will write.
    pub fn list_masked(
        &mut self,
        call: &mut Call,
        counts: abi::Counts,
        out: &abi::Output,
        row_bytes: usize,
    ) -> Result<()> {
        self.is_padded = false;
        let experts = self.chooser.load.groups as i32;
        let zero =
            abi::ZeroIdleRows { counts, data: out.data, row_bytes: row_bytes as i64, experts };
        // SAFETY: `out` has `counts.limit` rows of `row_bytes` for each expert.
        unsafe { call.launch(ffi::fp8_zero_idle_rows, &zero) }?;
        self.list_by(call, |call, tiles, tile_count, tile_rows| {
            let abi::Output { finished, completed, .. } = *out;
            let plan = abi::PlanMasked {
                counts,
                tiles,
                tile_count,
                finished,
                completed,
                experts,
                tile_rows,
            };
            // SAFETY: counts are clamped to their limit, for which the list has room.
            unsafe { call.launch(ffi::fp8_plan_masked, &plan) }
        })
    }
}

impl Product {
    pub fn new(
        device: &CudaDevice,
        (groups, rows): (usize, usize),
        parts: &[Part],
        rounding: InputRounding,
    ) -> Result<Self> {
        let weights = Weights::pack(device, groups, rows, parts)?;
        Ok(Self { weights, rule: TokenRule::new(rounding, groups, device)? })
    }

    /// What the choice of kernel depends on. `quantized` is the tokens' format, if they have one.
    pub fn kind(&self, quantized: Option<Format>) -> (TileFormat, Fp8Tokens) {
        (self.weights.tiles().format, self.rule.fp8_tokens(quantized))
    }

    /// The weights that a dense FP8 product reads first, as many as L2 keeps until it does.
    pub fn heads(&self, tiles: &Tiles) -> abi::WeightHeads {
        let weights @ abi::Weights { codes, strips, steps, .. } = self.weights.tiles();
        let (chooser, limits) = (&tiles.chooser, Limits::default());
        let schedule = chooser.schedule(Family::A8, tiles.tiling, &weights, steps as usize, limits);
        let budget = if schedule.band_log2 == 0 {
            chooser.tuning.heads.unwrap_or(12) as i32 * 128
        } else {
            0
        };
        let head_steps = (budget / (strips * schedule.split)).min(steps / schedule.split);
        abi::WeightHeads { codes, strips, steps, parts: schedule.split, bytes: head_steps * 8192 }
    }

    /// # Safety
    ///
    /// `tokens` is an operand for `family`, as wide as the weights. It and `out` have every row that
    /// `tiles` names, and `out` is as wide as the weights are high, or half that with a gate.
    pub unsafe fn launch(
        &self,
        call: &mut Call,
        family: Family,
        tiles: &Tiles,
        tokens: abi::Tokens,
        out: abi::Output,
        blocks: Option<usize>,
    ) -> Result<()> {
        let weights = self.weights.tiles();
        let unsplit = blocks.is_some() || out.completed != 0;
        let limits = Limits { wide: out.kind == abi::Type::E4M3, unsplit, blocks };
        let steps = (weights.steps * tokens.terms) as usize;
        let may_truncate = self.rule.is_lenient() && weights.steps <= MOST_UNPROMOTED_STEPS;
        let by_tma = tokens.source_row == 0 && tiles.is_padded && call.tuning.tma.unwrap_or(true);
        let schedule = abi::Schedule {
            tiles: tiles.list,
            tile_count: tiles.count,
            tiles_are_old: (call.launches() > tiles.written_at).into(),
            tokens_by_tma: by_tma.into(),
            promoted: (tokens.step_scales != 0 || call.tuning.promoted.unwrap_or(!may_truncate))
                .into(),
            ..tiles.chooser.schedule(family, tiles.tiling, &weights, steps, limits)
        };
        // SAFETY: the weights live as long as `self`, and the caller vouches for the rest.
        unsafe { call.launch(family.launcher(), &abi::Gemm { weights, tokens, out, schedule }) }
    }
}

impl Family {
    fn launcher(self) -> Launcher<abi::Gemm> {
        static LOGGED: [Once; 3] = [const { Once::new() }; 3];
        let (launcher, path): (Launcher<abi::Gemm>, _) = match self {
            Self::Portable => (ffi::fp8_gemm_mma, "mma.sync on BF16 tokens"),
            Self::A16 => (ffi::fp8_gemm_a16, "wgmma on BF16 tokens"),
            Self::A8 => (ffi::fp8_gemm_a8, "wgmma on FP8 tokens"),
        };
        LOGGED[self as usize].call_once(|| tracing::info!("CUDA kernels: {path}"));
        launcher
    }
}

impl abi::Output {
    pub(super) fn new(data: Pointer, dtype: DType) -> Self {
        Self { data, kind: dtype.into(), ..Self::default() }
    }
}
