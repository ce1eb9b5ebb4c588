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

// The most strips of one block: each lane of a warp describes one.
constexpr int kMatvecStrips = 32;

// The shared memory of a block, besides its tokens and its ring.
constexpr int kMatvecFixedBytes = 3584;

// The most experts that a block routes among.
constexpr int kMatvecExperts = 512;

struct Matvec {
  Weights weights;
  // BF16 rows, aligned to 16 bytes.
  Const<uint8_t> x;
  // Of its optional parts, only the bias and the activation count.
  Output out;
  int32_t row_bytes;
  // The strips of one matrix that a block takes, or in `fp8_experts_up` of all matrices.
  int32_t strips;
  // The shared memory of one of two blocks on an SM, or 0 if two kernels never share one.
  int32_t half_sm_bytes;
  // Otherwise the GPU finds an SM for each block unaided.
  int32_t fills_the_chip;
};

struct DenseMatvec {
  Matvec matvec;
  // Unless its `x` is null, the kernel computes this BF16 norm first, whose `out` is the tokens.
  Norm norm;
  // Launches the kind of block that has no prologue, as `matvec/block.cuh` describes.
  int32_t is_plain;
};

// A token's experts that are held here, in the order of its choices, and then the shared ones.
struct Slots {
  uint32_t experts[32];
  float weights[32];
  int32_t count;
};

// One of the two products of a MoE layer. Between them, each token has `top_k + shared_experts`
// rows, of which the first are those of its experts that are held here.
struct ExpertMatvec {
  Matvec matvec;
  // Its `weights` and `ids` are read if it has no logits, and never written.
  Route route;
  // From the first product to the second.
  Mut<Slots> slots;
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
