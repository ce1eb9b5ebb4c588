//! Picks the algorithm of a matmul from its token count and the error that the policy allows.

use super::layout::{Encoding, Layout};
use super::norms::ColumnNorms;
use crate::cpu::kernel::Kernel;
use crate::format::{ErrorAllowance, InputRounding};
use std::ops::Range;

/// Tokens in a register tile of a GEMM.
pub(super) const TILE_TOKENS: usize = 6;
/// The same on a tile unit.
pub(super) const AMX_TOKENS: usize = 16;
/// Tokens that a GEMV multiplies by each weight that it decodes.
pub(super) const GEMV_TOKENS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Algorithm {
    /// Weights are decoded in registers, and multiplied in F32.
    GemvF32,
    /// The same with an E4M3 decoder that is faster and slightly inexact.
    GemvApproximate,
    /// The same with E2M1 times I8. An activation is a sum of `terms` or more scaled I8 values.
    GemvI8 { terms: usize },
    /// Register tiles in F32.
    GemmF32,
    /// Register tiles in I16.
    GemmI16,
    /// Register tiles in I8, and each token's outliers in F32.
    GemmI8,
}

impl Algorithm {
    pub(super) fn new(
        kernel: Kernel,
        layout: &Layout,
        rounding: &InputRounding,
        tokens: usize,
    ) -> Self {
        // From here, faster products pay for turning weights into integers.
        const FEWEST_FOR_GEMM_I16: usize = 12;

        let uses_i8 = kernel.has_fast_i8 && is_large(layout);
        // Up to these counts, decoding again for every few tokens costs less than decoding into the cache.
        let [most_for_gemv, most_for_gemv_i8] = match uses_i8 {
            true if kernel.sums_bytes_in_i16() => [8, 20],
            true => [8, 32],
            false => [4, 12],
        };
        let allows_fp8 = allows_fp8(rounding);
        let terms = if allows_fp8 { 1 } else { 2 };
        let may_round = matches!(rounding, InputRounding::Within(_));
        match layout.encoding {
            Encoding::E2M1 if may_round && tokens <= most_for_gemv_i8 / terms => {
                Self::GemvI8 { terms }
            }
            Encoding::E4M3 if allows_fp8 && tokens <= most_for_gemv => Self::GemvApproximate,
            _ if tokens <= most_for_gemv => Self::GemvF32,
            _ if allows_fp8 && uses_i8 => Self::GemmI8,
            _ if allows_fp8 && kernel.has_fast_i16 && tokens >= FEWEST_FOR_GEMM_I16 => {
                Self::GemmI16
            }
            _ => Self::GemmF32,
        }
    }

    /// Gives way to a more exact algorithm for a matrix whose values do not suit this one.
    pub(super) fn for_matrix(self, kernel: Kernel, norms: Option<&ColumnNorms>) -> Self {
        let allows_i16 = || kernel.has_fast_i16 && norms.is_some_and(|n| n.fit.allows_i16());
        let allows_approximate =
            || norms.is_some_and(|n| !n.has_sign_drift && n.small_codes.are_negligible(kernel));
        match self {
            Self::GemvApproximate if !allows_approximate() => Self::GemvF32,
            Self::GemmI8 if norms.is_some_and(|n| n.fit.allows_i8(kernel)) => self,
            Self::GemmI8 | Self::GemmI16 if allows_i16() => Self::GemmI16,
            Self::GemmI8 | Self::GemmI16 => Self::GemmF32,
            _ => self,
        }
    }

    /// The most relative error that a token's output may have, if this algorithm rounds.
    pub(super) fn error_bound(self) -> Option<f32> {
        match self {
            Self::GemvF32 | Self::GemmF32 => None,
            Self::GemvI8 { terms: 2.. } => Some(5e-5),
            Self::GemvApproximate | Self::GemvI8 { .. } | Self::GemmI16 => Some(1e-2),
            Self::GemmI8 => Some(2e-2),
        }
    }

    pub(super) fn is_gemm(self) -> bool {
        matches!(self, Self::GemmF32 | Self::GemmI16 | Self::GemmI8)
    }

    /// The most tokens that are packed together.
    pub(super) fn tile_tokens(self, kernel: Kernel) -> usize {
        match self {
            Self::GemmI8 if kernel.has_amx() => AMX_TOKENS,
            _ if self.is_gemm() => TILE_TOKENS,
            _ => 1,
        }
    }

    pub(super) fn tiles(
        self,
        kernel: Kernel,
        tokens: &Range<usize>,
    ) -> impl Iterator<Item = Range<usize>> + use<> {
        split_evenly(tokens.clone(), self.tile_tokens(kernel))
    }
}

/// Whether I8 is faster than I16, which hardly depends on the number of tokens. Its products are
/// cheaper, but each token must be searched for outliers, and each K tile costs more to set up.
fn is_large(layout: &Layout) -> bool {
    layout.rows.min(layout.cols) >= 128 && layout.rows * layout.cols >= 1 << 17
}

fn allows_fp8(rounding: &InputRounding) -> bool {
    matches!(rounding, InputRounding::Within(ErrorAllowance::Fp8 { .. }))
}

/// Whether an algorithm that rounds can be picked. All of those use the norms of the columns.
pub(super) fn needs_norms(layout: &Layout, rounding: &InputRounding) -> bool {
    allows_fp8(rounding)
        || layout.encoding == Encoding::E2M1 && matches!(rounding, InputRounding::Within(_))
}

/// Splits `range` into as few runs of at most `most` as will do, as even as can be.
pub(super) fn split_evenly(range: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> {
    let runs = range.len().div_ceil(most);
    let (len, longer) = (range.len() / runs.max(1), range.len() % runs.max(1));
    let start = move |run: usize| range.start + run * len + run.min(longer);
    (0..runs).map(move |run| start(run)..start(run + 1))
}
