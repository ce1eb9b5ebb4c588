// Generated from src/cuda/abi by scripts/generate-abi. Do not edit.

#pragma once

#include <cuda.h>
#include <cuda_runtime.h>
#include <cstdint>
#include "abi/common.h"
#include "abi/gemm.h"

struct Route {
  Const<void> logits;
  Const<float> bias;
  Mut<float> weights;
  Mut<uint32_t> ids;
  Type dtype;
  int32_t tokens;
  int32_t experts;
  int32_t top_k;
  int32_t groups;
  int32_t kept_groups;
  int32_t sigmoid;
  int32_t renormalize;
  float scaling_factor;
};

// Routes, and sorts the slots of the experts held here into rows and tiles.
struct Plan {
  Route route;
  Mut<Tile> tiles;
  Mut<int32_t> tile_count;
  // The token of each sorted row.
  Mut<int32_t> source_row;
  // The expert of each sorted row.
  Mut<int32_t> groups;
  // The sorted row of each slot. Negative for an expert that is held elsewhere.
  Mut<int32_t> slot_row;
  int32_t first_expert;
  int32_t experts;
  int32_t tile_rows;
};

struct PlanMasked {
  Counts counts;
  Mut<Tile> tiles;
  Mut<int32_t> tile_count;
  Mut<uint32_t> finished;
  Mut<uint32_t> completed;
  int32_t experts;
  int32_t tile_rows;
};

struct ZeroIdleRows {
  Counts counts;
  Mut<uint8_t> data;
  int64_t row_bytes;
  int32_t experts;
};

// Adds up each token's weighted rows.
struct Combine {
  Const<void> rows;
  Const<int32_t> slot_row;
  Const<float> weights;
  Mut<void> out;
  Type row_type;
  Type dtype;
  int32_t tokens;
  int32_t top_k;
  int32_t cols;
};

extern "C" {

extern cudaError_t fp8_route(const Route *args, const Queue *queue);

extern cudaError_t fp8_plan(const Plan *args, const Queue *queue);

extern cudaError_t fp8_plan_masked(const PlanMasked *args, const Queue *queue);

extern cudaError_t fp8_zero_idle_rows(const ZeroIdleRows *args, const Queue *queue);

extern cudaError_t fp8_combine(const Combine *args, const Queue *queue);

}  // extern "C"
