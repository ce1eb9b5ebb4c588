// Generated from src/cuda/abi by scripts/generate-abi. Do not edit.

#pragma once

#include <cuda.h>
#include <cuda_runtime.h>
#include <cstdint>
#include "abi/common.h"

// A panel is this many consecutive weight rows: the fixed side of one `wgmma`.
constexpr int kPanelRows = 64;

// The columns of a K tile, which is what one pipeline stage holds of the K axis.
constexpr int kTileK = 128;

enum class TileFormat : int32_t {
  Fp8,
  Fp8Block,
  Mxfp8,
  Nvfp4,
  Mxfp4,
  Bf16,
  Fp8Fine,
  F16,
  F32,
};

struct Weights {
  // `[groups, panels, k_tiles]` tiles.
  Mut<uint8_t> codes;
  // As many tiles of scales; in `Fp8Fine`, F32 `[groups, 64 * panels, blocks]`.
  Mut<uint8_t> scales;
  // `[groups, 64 * panels]`
  Mut<float> row_scales;
  // Not zero if an MX scale is too large or too small for the usual decoding.
  Mut<uint32_t> has_extreme_scales;
  TileFormat format;
  int32_t rows;
  int32_t panels;
  int32_t k_tiles;
  // The width of a scale block of `Fp8Fine`.
  int32_t block_cols;
  // The scale blocks in a row of `Fp8Fine`.
  int32_t blocks;
};

// Row r of matrix m goes to row `first_row + r * row_stride` of group `first_group + m`.
struct Pack {
  Source source;
  Weights weights;
  int32_t matrices;
  int32_t first_group;
  int32_t first_row;
  int32_t row_stride;
};

// Weights with byte scales, and their twin in `TileFormat::Fp8`: see `cuda/format/fold.cuh`.
struct Fold {
  Weights weights;
  // `[groups, 64 * panels]` powers of two that bring each row into E4M3's range.
  Mut<float> factors;
  // The twin's `Weights::row_scales` and `Weights::codes`.
  Mut<float> row_scales;
  Mut<uint8_t> codes;
  // `[groups, 128 * k_tiles, 2]`: the L2 norm of a column, and that of the change to it.
  Mut<float> norms;
  int32_t groups;
};

extern "C" {

extern cudaError_t fp8_pack(const Pack *args, const Queue *queue);

// Writes `factors`, `row_scales` and `norms`.
extern cudaError_t fp8_measure_fold(const Fold *args, const Queue *queue);

// Writes `codes`.
extern cudaError_t fp8_fold(const Fold *args, const Queue *queue);

}  // extern "C"
