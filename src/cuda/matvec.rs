//! The products of one or two tokens: when they apply, and how their rows are dealt to blocks.

use super::abi::{
    self, MATVEC_FIXED_BYTES, MATVEC_NORM_COLS, MATVEC_STRIPS, MATVEC_TOKENS, MATVEC_WARPS,
    PANEL_ROWS, STRIP_ROWS, TILE_K, Type,
};
use super::call::Call;
use super::chip::Chip;
use super::graph::Prologue;
use crate::variant::Tuning;
use candle_core::Result;

pub(super) fn knob(name: &str, default: usize) -> usize {
    std::env::var(name).ok().and_then(|value| value.parse().ok()).unwrap_or(default)
}

/// A product's share of the chip.
#[derive(Clone, Copy, Debug)]
pub(super) struct Matvec(abi::Matvec);

/// What is dealt to the blocks.
#[derive(Clone, Copy, Debug)]
pub(super) enum Work {
    /// The strips of one matrix, for all tokens.
    Dense,
    /// For each token, the strips of so many experts.
    Up { slots: usize },
    /// For each token, the strips of a matrix. A block has the same ones of so many experts.
    Down { slots: usize },
}

impl Matvec {
    /// `None` if its kernel does not take these weights or has no room for the tokens.
    pub fn new(
        (chip, tuning): (&Chip, &Tuning),
        weights: &abi::Weights,
        tokens: usize,
        work: Work,
    ) -> Option<Self> {
        let is_wanted = tuning.matvec.unwrap_or(tuning.tokens.is_none() && tuning.gemv.is_none());
        let of_matrix = (weights.rows as usize).div_ceil(STRIP_ROWS);
        // The strips to deal, the SMs for them, the experts of each, and a block's rows of input.
        let (all, sms, experts, rows) = match work {
            Work::Dense => (of_matrix, chip.sms, 1, tokens),
            Work::Up { slots } => (slots * of_matrix, chip.sms.div_ceil(tokens), 1, 1),
            Work::Down { slots } => (of_matrix, chip.sms.div_ceil(tokens), slots, slots),
        };
        let sms = sms * knob("MV_BLOCKS", 1);
        let fits_a_block = experts <= MATVEC_STRIPS && rows <= MATVEC_TOKENS * experts;
        if !(is_wanted && fits_a_block && weights.format.traits().is_one_term) {
            return None;
        }
        let rounds = all.div_ceil(sms * (MATVEC_STRIPS / experts));
        // A warp's part of a stage, and its row of input, are padded by 16 bytes at most.
        let stage_bytes =
            MATVEC_WARPS * (weights.format.tile_bytes() * STRIP_ROWS / PANEL_ROWS + 16);
        let row_bytes = 2 * TILE_K * weights.k_tiles as usize + 16;
        let least_bytes = MATVEC_FIXED_BYTES + rows * row_bytes + 2 * stage_bytes;
        // Only under dependent launch can the next kernel use the other half of an SM.
        let choices = chip.shared_bytes[..1 + usize::from(chip.has_pdl())].iter().rev();
        let shared_bytes = choices.copied().find(|&bytes| bytes >= least_bytes)?;
        let shared_bytes = shared_bytes.min(knob("MV_KB", 999) * 1024).max(least_bytes);
        Some(Self(abi::Matvec {
            weights: *weights,
            tokens: tokens as i32,
            strips: all.div_ceil(sms * rounds) as i32,
            shared_bytes: shared_bytes as i32,
            pdl_lead: knob("MV_LEAD", 4) as i32,
            ..Default::default()
        }))
    }

    /// `x` has rows of one BF16 term, with no scales.
    pub fn args(self, x: &abi::Tokens, out: abi::Output) -> abi::Matvec {
        abi::Matvec { x: x.data, row_bytes: x.row_bytes, out, ..self.0 }
    }

    /// A dense product. In a graph it also does the work of a norm that has just made `x`.
    ///
    /// # Safety
    ///
    /// `x` is as for [`Self::args`]. It and `out` have a row for each token, as wide as the weights
    /// ask.
    pub unsafe fn launch(self, call: &mut Call, x: &abi::Tokens, out: abi::Output) -> Result<()> {
        let matvec = self.args(x, out);
        // SAFETY: the caller vouches for the product, and the norm's op for its own arguments.
        unsafe {
            match call.offered() {
                Some(Prologue::Norm(norm)) if can_run(&norm, &matvec) => {
                    call.launch_fused(abi::fp8_matvec, &abi::DenseMatvec { matvec, norm })
                }
                _ => {
                    call.launch(abi::fp8_matvec, &abi::DenseMatvec { matvec, ..Default::default() })
                }
            }
        }
    }
}

/// Whether the kernel can compute `norm`, and that is the product's whole input.
fn can_run(norm: &abi::Norm, matvec: &abi::Matvec) -> bool {
    (norm.out, norm.rows, 2 * norm.cols) == (matvec.x, matvec.tokens, matvec.row_bytes)
        && norm.dtype == Type::Bf16
        && norm.cols as usize <= MATVEC_NORM_COLS
        && (norm.x | norm.residual | norm.weight | norm.sum).is_multiple_of(16)
        && norm.row_stride % 8 == 0
}
