// Generated from src/cuda/abi by scripts/generate-abi. Do not edit.

#pragma once

#include <cuda.h>
#include <cuda_runtime.h>
#include <cstdint>
#include "abi/common.h"

// The widest norm that another kernel holds in its registers.
constexpr int kFusedNormCols = 8192;

// The warps that share a row of logits.
constexpr int kArgmaxCandidates = 512;

// `ids [rows]` gets the first word of each row of `drawn [count, row_words]`. The last row repeats.
struct FeedTokens {
  Const<uint32_t> drawn;
  Mut<uint32_t> ids;
  int32_t count;
  int32_t row_words;
  int32_t rows;
  // A word that is not below it becomes 0.
  uint32_t vocab_size;
};

// `out` is the RMS norm of `x`, or of `sum = residual + x_scale * x`.
struct Norm {
  Const<void> x;
  // May be null.
  Const<void> residual;
  Const<float> weight;
  Mut<void> sum;
  Mut<void> out;
  // Of `x`. The others are contiguous.
  int64_t row_stride;
  Type dtype;
  int32_t rows;
  int32_t cols;
  float x_scale;
  float eps;
};

// Row i of `out` is row `ids[i]` of `table`, times `scale`.
struct GatherRows {
  Const<void> table;
  Const<uint32_t> ids;
  Mut<void> out;
  Type dtype;
  int32_t rows;
  int32_t cols;
  float scale;
};

struct Argmax {
  Const<float> logits;
  // `[rows, ARGMAX_CANDIDATES]`
  Mut<uint64_t> candidates;
  // The largest id marks a row that holds a NaN.
  Mut<uint32_t> ids;
  int32_t rows;
  int32_t cols;
};

// `x [tokens, heads, cols]` times `weight [heads, rows, cols]` gives `out [tokens, heads, rows]`.
struct HeadMatmul {
  Const<void> x;
  Const<void> weight;
  Mut<void> out;
  int64_t token_stride;
  int64_t head_stride;
  Type dtype;
  int32_t tokens;
  int32_t heads;
  int32_t rows;
  int32_t cols;
};

extern "C" {

extern cudaError_t fp8_feed_tokens(const FeedTokens *args, const Queue *queue);

extern cudaError_t fp8_rms_norm(const Norm *args, const Queue *queue);

extern cudaError_t fp8_gather_rows(const GatherRows *args, const Queue *queue);

extern cudaError_t fp8_argmax(const Argmax *args, const Queue *queue);

extern cudaError_t fp8_head_matmul(const HeadMatmul *args, const Queue *queue);

}  // extern "C"
