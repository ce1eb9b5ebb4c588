// Generated from src/cuda/abi by scripts/generate-abi. Do not edit.

#pragma once

#include <cuda.h>
#include <cuda_runtime.h>
#include <cstdint>
#include "abi/common.h"
#include "abi/gemm.h"

enum class Scoring : int32_t {
  Softmax,
  Sigmoid,
  SqrtSoftplus,
};

struct Route {
  // In a `Plan`, null means that `weights` and `ids` are given.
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
  Scoring scoring;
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
  // The routing weight of each sorted row, or null.
  Mut<float> row_weights;
  // `[tokens, top_k + shared_experts]` sorted rows. Negative for an expert that is not held here.
  Mut<int32_t> slot_row;
  int32_t first_expert;
  // The routed experts that are held here.
  int32_t experts;
  // The groups after those, to which every token goes.
  int32_t shared_experts;
  int32_t tile_rows;
  // An expert's rows are spread evenly over its tiles, in multiples of this power of two.
  int32_t row_step;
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

// Weights the shared experts' rows by `sigmoid(token . weight + bias)`.
struct SharedGate {
  // Null: their weight is 1.
  Const<float> weight;
  Const<void> tokens;
  Type dtype;
  float bias;
};

// Adds up each token's weighted rows.
struct Combine {
  Const<void> rows;
  Const<int32_t> slot_row;
  // `[tokens, top_k]`, or null for ones.
  Const<float> weights;
  // The output of a shared expert that ran apart: an aligned row for each token, or null.
  Const<void> shared_output;
  SharedGate shared_gate;
  Mut<void> out;
  Type row_type;
  Type dtype;
  int32_t tokens;
  int32_t top_k;
  int32_t shared_experts;
  int32_t cols;
};

extern "C" {

extern cudaError_t fp8_route(const Route *args, const Queue *queue);

extern cudaError_t fp8_plan(const Plan *args, const Queue *queue);

extern cudaError_t fp8_plan_masked(const PlanMasked *args, const Queue *queue);

extern cudaError_t fp8_zero_idle_rows(const ZeroIdleRows *args, const Queue *queue);

extern cudaError_t fp8_combine(const Combine *args, const Queue *queue);

}  // extern "C"
