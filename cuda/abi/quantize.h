// Generated from src/cuda/abi by scripts/generate-abi. Do not edit.

#pragma once

#include <cuda.h>
#include <cuda_runtime.h>
#include <cstdint>
#include "abi/common.h"
#include "abi/step.h"

enum class Layout : int32_t {
  // Codes and scales as in `Source`.
  Plain,
  // The token operand of the FP8 GEMM.
  Fp8Tokens,
  // The token operand of the BF16 GEMMs.
  Bf16Terms,
};

// Finds the largest magnitude of each block, or of each group.
struct Amax {
  InputRows input;
  // The bits of F32 numbers. It starts at zero.
  Mut<uint32_t> table;
  int32_t block_rows;
  int32_t block_cols;
  int32_t per_group;
};

struct Quantize {
  InputRows input;
  Recipe recipe;
  // Each group's tensor-wide scale, or null.
  Const<float> given;
  // What to make that scale from if it is not given.
  Const<uint32_t> group_amax;
  // For blocks that neighbouring threads cannot reduce.
  Const<uint32_t> block_amax;
  Mut<void> values;
  // `Plain`: block scales. `Fp8Tokens`: `[k_tiles, rows]`, or null.
  Mut<void> scales;
  // Scales that cover whole rows. `Plain`: one a group. Otherwise one a row, or null.
  Mut<float> outer_scales;
  Layout layout;
  // Zero passes the values through.
  int32_t rounds;
  // BF16 numbers that add up to one value.
  int32_t terms;
  // One number in `given` serves every group.
  int32_t shared_given;
};

// FP8 weights to bring into L2: in every panel, the first `bytes` of each of `parts` equal runs.
struct WeightPrefetch {
  Const<uint8_t> codes;
  int32_t panels;
  int32_t k_tiles;
  int32_t parts;
  int32_t bytes;
};

// Turns BF16 rows into the FP8 GEMM's operand. They are aligned, and their width is a multiple of
// 16.
struct QuantizeTokens {
  Const<void> source;
  Mut<void> values;
  // `[k_tiles, rows * copies]`, or null.
  Mut<float> block_scales;
  // `[rows * copies]`, if there are no block scales.
  Mut<float> row_scales;
  // `[rows, copies]`, negative for none. Null: one copy, in the same row.
  Const<int32_t> out_row;
  // As in `Rows`, these two tell which rows are in use.
  Const<int32_t> groups;
  Counts counts;
  // What the next GEMM reads first. Given only if that GEMM needs no list of tiles.
  WeightPrefetch prefetch;
  Rounding rounding;
  float amax_bound;
  int32_t rows;
  int32_t cols;
  int32_t copies;
};

// A BF16 norm, whose `out` is the `source` of a rounding of all rows, with one copy of each.
struct NormAndQuantize {
  Norm norm;
  QuantizeTokens quantize;
};

struct Dequantize {
  Source source;
  Mut<void> out;
  int64_t rows;
  Type dtype;
};

struct Swizzle {
  Const<uint8_t> from;
  Mut<uint8_t> out;
  int64_t matrices;
  int64_t rows;
  int64_t cols;
  int32_t inverse;
};

extern "C" {

extern cudaError_t fp8_amax(const Amax *args, const Queue *queue);

extern cudaError_t fp8_quantize(const Quantize *args, const Queue *queue);

extern cudaError_t fp8_quantize_tokens(const QuantizeTokens *args, const Queue *queue);

extern cudaError_t fp8_norm_and_quantize(const NormAndQuantize *args, const Queue *queue);

extern cudaError_t fp8_dequantize(const Dequantize *args, const Queue *queue);

extern cudaError_t fp8_swizzle(const Swizzle *args, const Queue *queue);

}  // extern "C"
