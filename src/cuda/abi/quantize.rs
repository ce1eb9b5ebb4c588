//! Quantizing, dequantizing and swizzling.

use super::common::{Counts, InputRows, Queue, Recipe, Rounding, Source, Type};
use super::step::Norm;
use super::{Const, Mut, Status};
use std::ffi::c_void;

/// Finds the largest magnitude of each block, or of each group.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Amax {
    pub input: InputRows,
    /// The bits of F32 numbers. It starts at zero.
    pub table: Mut<u32>,
    pub block_rows: i32,
    pub block_cols: i32,
    pub per_group: i32,
}

#[repr(i32)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Layout {
    /// Codes and scales as in `Source`.
    #[default]
    Plain,
    /// The token operand of the FP8 GEMM.
    Fp8Tokens,
    /// The token operand of the BF16 GEMMs.
    Bf16Terms,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Quantize {
    pub input: InputRows,
    pub recipe: Recipe,
    /// Each group's tensor-wide scale, or null.
    pub given: Const<f32>,
    /// What to make that scale from if it is not given.
    pub group_amax: Const<u32>,
    /// For blocks that neighbouring threads cannot reduce.
    pub block_amax: Const<u32>,
    pub values: Mut<c_void>,
    /// `Plain`: block scales. `Fp8Tokens`: `[k_tiles, rows]`, or null.
    pub scales: Mut<c_void>,
    /// Scales that cover whole rows. `Plain`: one a group. Otherwise one a row, or null.
    pub outer_scales: Mut<f32>,
    pub layout: Layout,
    /// Zero passes the values through.
    pub rounds: i32,
    /// BF16 numbers that add up to one value.
    pub terms: i32,
    /// One number in `given` serves every group.
    pub shared_given: i32,
}

/// FP8 weights to bring into L2: in every panel, the first `bytes` of each of `parts` equal runs.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct WeightPrefetch {
    pub codes: Const<u8>,
    pub panels: i32,
    pub k_tiles: i32,
    pub parts: i32,
    pub bytes: i32,
}

/// Turns BF16 rows into the FP8 GEMM's operand. They are aligned, and their width is a multiple of
/// 16.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct QuantizeTokens {
    pub source: Const<c_void>,
    pub values: Mut<c_void>,
    /// `[k_tiles, rows * copies]`, or null.
    pub block_scales: Mut<f32>,
    /// `[rows * copies]`, if there are no block scales.
    pub row_scales: Mut<f32>,
    /// `[rows, copies]`, negative for none. Null: one copy, in the same row.
    pub out_row: Const<i32>,
    /// As in `Rows`, these two tell which rows are in use.
    pub groups: Const<i32>,
    pub counts: Counts,
    /// What the next GEMM reads first. Given only if that GEMM needs no list of tiles.
    pub prefetch: WeightPrefetch,
    pub rounding: Rounding,
    pub amax_bound: f32,
    pub rows: i32,
    pub cols: i32,
    pub copies: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Dequantize {
    pub source: Source,
    pub out: Mut<c_void>,
    pub rows: i64,
    pub dtype: Type,
}

/// A BF16 norm, whose `out` is the `source` of a rounding of all rows, with one copy of each.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct NormAndQuantize {
    pub norm: Norm,
    pub quantize: QuantizeTokens,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Swizzle {
    pub from: Const<u8>,
    pub out: Mut<u8>,
    pub matrices: i64,
    pub rows: i64,
    pub cols: i64,
    pub inverse: i32,
}

unsafe extern "C" {
    pub fn fp8_amax(args: &Amax, queue: &Queue) -> Status;
    pub fn fp8_quantize(args: &Quantize, queue: &Queue) -> Status;
    pub fn fp8_quantize_tokens(args: &QuantizeTokens, queue: &Queue) -> Status;
    pub fn fp8_norm_and_quantize(args: &NormAndQuantize, queue: &Queue) -> Status;
    pub fn fp8_dequantize(args: &Dequantize, queue: &Queue) -> Status;
    pub fn fp8_swizzle(args: &Swizzle, queue: &Queue) -> Status;
}
