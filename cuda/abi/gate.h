// Generated from src/cuda/abi by scripts/generate-abi. Do not edit.

#pragma once

#include <cuda.h>
#include <cuda_runtime.h>
#include <cstdint>
#include "abi/common.h"

// Contiguous rows that lie `stride` elements apart.
struct Strided {
  Const<void> data;
  int64_t stride;
};

// An RMS norm of each group of `width` channels, with SiLU of `gate` as a factor.
struct GatedNorm {
  // `[rows, groups, width]`, as `out` is.
  Const<void> x;
  Strided gate;
  Const<float> weight;
  Mut<void> out;
  Type dtype;
  int32_t rows;
  int32_t groups;
  int32_t width;
  // The factor comes before the norm, and each group has weights of its own.
  int32_t gates_first;
  float eps;
};

// `out` is `x` times the sigmoid of `gate`.
struct SigmoidGate {
  // `[tokens, heads, width]`, as `out` is.
  Const<void> x;
  Strided gate;
  int64_t gate_head_stride;
  Mut<void> out;
  Type dtype;
  int32_t tokens;
  int32_t heads;
  int32_t width;
};

extern "C" {

extern cudaError_t fp8_gated_norm(const GatedNorm *args, const Queue *queue);

extern cudaError_t fp8_sigmoid_gate(const SigmoidGate *args, const Queue *queue);

}  // extern "C"
