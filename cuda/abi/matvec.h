// Generated from src/cuda/abi by scripts/generate-abi. Do not edit.

#pragma once

#include <cuda.h>
#include <cuda_runtime.h>
#include <cstdint>
#include "abi/common.h"
#include "abi/gemm.h"
#include "abi/moe.h"
#include "abi/step.h"
#include "abi/weights.h"

constexpr int kStripRows = 16;

constexpr int kMatvecWarps = 8;

constexpr int kMatvecTokens = 2;

// The most strips of one block: each lane of a warp describes one.
constexpr int kMatvecStrips = 32;

// The shared memory of a block, besides its tokens and its ring.
constexpr int kMatvecFixedBytes = (7 * 1024);

// The widest norm that a block holds in registers.
constexpr int kMatvecNormCols = 8192;

// The most experts that a block routes among.
constexpr int kMatvecExperts = 512;

struct Matvec {
  Weights weights;
  // BF16 rows, aligned to 16 bytes.
  Const<uint8_t> x;
  // Of its optional parts, only the bias and the activation count.
  Output out;
  int32_t tokens;
  int32_t row_bytes;
  // The strips of one matrix that a block takes, or in `fp8_experts_up` of all matrices.
  int32_t strips;
  int32_t shared_bytes;
  // The next kernel may start when a warp has so many K tiles left to load.
  int32_t pdl_lead;
};

struct DenseMatvec {
  Matvec matvec;
  // Unless its `x` is null, the kernel computes this BF16 norm first, whose `out` is the tokens.
  Norm norm;
};

// One of the two products of a MoE layer. Between them, each token has `top_k + shared_experts`
// rows, of which the first are those of its experts that are held here.
struct ExpertMatvec {
  Matvec matvec;
  // Its `weights` and `ids` are read if it has no logits, and never written.
  Route route;
  // These two and the next three are as in `Combine` and `Plan`.
  Const<void> shared_output;
  SharedGate shared_gate;
  int32_t first_expert;
  int32_t experts;
  int32_t shared_experts;
  // Of `shared_output`.
  Type shared_type;
  // The routing weights multiply the first product, and not the second.
  int32_t weight_on_input;
};

extern "C" {

extern cudaError_t fp8_matvec(const DenseMatvec *args, const Queue *queue);

// Routes, and multiplies by gate and up.
extern cudaError_t fp8_experts_up(const ExpertMatvec *args, const Queue *queue);

// Multiplies by down, and adds up each token's experts. It must follow `fp8_experts_up`.
extern cudaError_t fp8_experts_down(const ExpertMatvec *args, const Queue *queue);

}  // extern "C"
