// Generated from src/cuda/abi by scripts/generate-abi. Do not edit.

#pragma once

#include <cuda.h>
#include <cuda_runtime.h>
#include <cstdint>
#include "abi/common.h"

// Ranks are padded with zeros to a multiple of this.
constexpr int kRankChunk = 32;

// The outputs that one thread block updates.
constexpr int kUpdateWidth = 256;

// `out = base + x down^T up^T`. All arrays are contiguous.
struct LowRank {
  // `[tokens, inputs]`
  Const<void> x;
  // `[ranks, inputs]`
  Const<void> down;
  // `[outputs, ranks]`
  Const<void> up;
  // For every `UPDATE_WIDTH` outputs, the first rank and the end of those where `up` is not zero.
  Const<uint32_t> spans;
  // `x down^T`: `[tokens, ranks]`, in the type of the factors.
  Const<void> inner;
  // `[tokens, outputs]`, in the type of `out`.
  Const<void> base;
  Mut<void> out;
  Type x_type;
  Type factor_type;
  Type out_type;
  int32_t tokens;
  int32_t ranks;
  int32_t inputs;
  int32_t outputs;
};

// `out [rows, cols]` is the activation of `x`, whose rows are a gate and then up if it is gated.
struct Activate {
  Const<void> x;
  Mut<void> out;
  Activation activation;
  Type dtype;
  int32_t rows;
  int32_t cols;
};

extern "C" {

// All of it in one launch, for any types, sizes and alignment. It does not use `inner`.
extern cudaError_t fp8_low_rank(const LowRank *args, const Queue *queue);

// Writes `out` from `inner`. It needs one 16-bit type, and rows that are aligned to 16 bytes.
extern cudaError_t fp8_low_rank_expand(const LowRank *args, const Queue *queue);

extern cudaError_t fp8_activate(const Activate *args, const Queue *queue);

}  // extern "C"
