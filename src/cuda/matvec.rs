//! The products of one token: when they apply, and how their rows are dealt to blocks.

use super::abi::{self, MATVEC_FIXED_BYTES, MATVEC_STRIPS, STRIP_ROWS, TILE_K};
use super::call::Call;
use super::chip::Chip;
use crate::variant::Tuning;
use candle_core::Result;

/// No format's shallow ring is larger.
const SHALLOW_RING_BYTES: usize = 66 * 1024;

/// A product's share of the chip.
#[derive(Clone, Copy, Debug)]
pub(super) struct Matvec(pub abi::Matvec);

/// What is dealt to the blocks.
#[derive(Clone, Copy, Debug)]
pub(super) enum Work {
    /// The strips of one matrix.
    Dense,
    /// The strips of so many experts.
    Up { slots: usize },
    /// The strips of a matrix. A block has the same ones of so many experts.
    Down { slots: usize },
}

impl Matvec {
    /// `None` if its kernel does not take these weights or has no room for the input.
    pub fn new(
        (chip, tuning): (&Chip, &Tuning),
        weights: &abi::Weights,
        work: Work,
    ) -> Option<Self> {
        let traits = weights.format.traits();
        // Back to back, Hopper's GEMM keeps memory busier, unless decoding holds it up.
        let suits = tuning.low_latency
            || traits.is_decode_bound
            || !(matches!(work, Work::Dense) && chip.uses_wgmma(tuning));
        let is_free = tuning.tokens.is_none() && tuning.gemv.is_none();
        let of_matrix = (weights.rows as usize).div_ceil(STRIP_ROWS);
        // The strips to deal, and the experts of each. A block holds a row of input for each expert.
        let (all, experts) = match work {
            Work::Dense => (of_matrix, 1),
            Work::Up { slots } => (slots * of_matrix, 1),
            Work::Down { slots } => (of_matrix, slots),
        };
        if !(tuning.matvec.unwrap_or(suits && is_free) && traits.is_one_term) {
            return None;
        }
        // One block of the first product of experts only routes, for the second.
        let strips = all.div_ceil((chip.sms - usize::from(matches!(work, Work::Up { .. }))).max(1));
        let row_bytes = size_of::<half::bf16>() * TILE_K * weights.k_tiles as usize;
        let [whole_sm, half_sm] = chip.shared_bytes;
        let fits = strips * experts <= MATVEC_STRIPS
            && MATVEC_FIXED_BYTES + experts * row_bytes + SHALLOW_RING_BYTES <= whole_sm;
        let shares_sms = chip.has_pdl() && half_sm > SHALLOW_RING_BYTES;
        fits.then_some(Self(abi::Matvec {
            weights: *weights,
            strips: strips as i32,
            half_sm_bytes: if shares_sms { half_sm as i32 } else { 0 },
            fills_the_chip: (4 * all > chip.sms).into(),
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
    /// `x` is as for [`Self::args`]. It and `out` have one row, as wide as the weights ask.
    pub unsafe fn launch(self, call: &mut Call, x: &abi::Tokens, out: abi::Output) -> Result<()> {
        let alone = abi::DenseMatvec { matvec: self.args(x, out), ..Default::default() };
        if let Some(norm) = call.offered_norm(x.data, (1, x.row_bytes / 2)) {
            // SAFETY: the caller vouches for the product, and the norm's op for its own arguments.
            return unsafe {
                call.launch_fused(abi::fp8_matvec, &abi::DenseMatvec { norm, ..alone })
            };
        }
        // A few blocks, such as a router's, must fit beside either kind.
        let is_plain = self.0.fills_the_chip != 0 && !call.is_matvec_invited();
        // SAFETY: the caller vouches for it.
        unsafe {
            call.launch(abi::fp8_matvec, &abi::DenseMatvec { is_plain: is_plain.into(), ..alone })?
        };
        // If decoding takes longer than loading, memory has time for the next product's first weights.
        if is_plain && self.0.weights.format.traits().is_decode_bound {
            call.invite_matvec();
        }
        Ok(())
    }
}
