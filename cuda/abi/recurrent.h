// Generated from src/cuda/abi by scripts/generate-abi. Do not edit.

#pragma once

#include <cuda.h>
#include <cuda_runtime.h>
#include <cstdint>
#include "abi/common.h"
#include "abi/gate.h"

// Of a chunk of a scan on the tensor cores.
constexpr int kChunkTokens = 64;

// What is worked out for one head of a chunk before its state is known.
constexpr int kChunkBytes = 11024;

// The most channels of keys, and of values in a block, that the fast kernels take.
constexpr int kScanWidth = 128;

// Of a convolution within a scan's kernel.
constexpr int kFusedTaps = 4;

// Consecutive sequences of a pass.
struct Spans {
  // Each one's first row, and then the end of the last.
  Const<int32_t> starts;
  // The state that each starts from.
  Const<int32_t> before;
  // For each row of the pass, the state to save after it, or 0. A sequence of over 8 tokens saves
  // only its last.
  Const<int32_t> saves;
  int32_t count;
  // Of these sequences together.
  int32_t rows;
};

struct Conv {
  Spans spans;
  Strided x;
  // `[taps, channels]`, the oldest tap first.
  Const<float> weight;
  Const<float> bias;
  // A state is the last `taps - 1` inputs, the oldest first.
  Mut<float> pool;
  // `[rows, channels]`
  Mut<void> out;
  int64_t channels;
  Type dtype;
  // 4 or 8.
  int32_t taps;
  // `fp8_short_conv` leaves out the sequences of up to so many tokens.
  int32_t most_skipped;
};

struct Scan {
  // The sequences, and their queries, keys and values. With a weight, `fp8_scan_tokens`
  // convolves them, and no sequence may save to the state that it starts from.
  Conv input;
  // With a weight, `fp8_scan_tokens` normalizes each head, which must fit one of its blocks.
  GatedNorm norm;
  // `[rows, value_heads]`, before softplus.
  Strided steps;
  // The same before the sigmoid. Null for Mamba-2.
  Strided betas;
  // For each value head: the rate of decay, the bias of the step, and the factor of the skip.
  Const<float> constants;
  // A state is `[value_heads, key_width, value_width]`.
  Mut<float> pool;
  // `[rows, value_heads, value_width]`
  Mut<void> out;
  // `[rows / CHUNK_TOKENS + count, value_heads, CHUNK_BYTES]`, by the sizes of `input.spans`.
  Mut<void> chunks;
  int32_t key_heads;
  int32_t value_heads;
  int32_t key_width;
  int32_t value_width;
  // Where the queries, keys and values begin in a row.
  int32_t q_col;
  int32_t k_col;
  int32_t v_col;
  float least_step;
  float most_step;
  float l2_norm_eps;
  // `fp8_scan_tokens` takes the sequences of up to so many tokens, and `fp8_scan_chunks` the rest.
  int32_t most_serial_tokens;
  // Runs of four channels are aligned, and keys have at most `SCAN_WIDTH`.
  int32_t is_vectorized;
};

extern "C" {

extern cudaError_t fp8_short_conv(const Conv *args, const Queue *queue);

extern cudaError_t fp8_scan_tokens(const Scan *args, const Queue *queue);

extern cudaError_t fp8_scan_chunks(const Scan *args, const Queue *queue);

}  // extern "C"
