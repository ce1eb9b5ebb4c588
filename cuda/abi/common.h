// Generated from src/cuda/abi by scripts/generate-abi. Do not edit.

#pragma once

#include <cuda.h>
#include <cuda_runtime.h>
#include <cstdint>

template <class T>
using Const = const T*;
template <class T>
using Mut = T*;

enum class Type : int32_t {
  F32,
  F16,
  Bf16,
  E4M3,
  E2M1,
  E8M0,
};

enum class Function : int32_t {
  // No activation: the other fields of `Activation` are zero.
  None,
  Swish,
  GeluErf,
  GeluTanh,
  Relu,
  Relu2,
  Relu6,
  Sigmoid,
  HardSigmoid,
  HardSwish,
  Mish,
  Elu,
  LeakyRelu,
};

// `ScaleRounding`.
enum class Rounding : int32_t {
  Standard,
  RoundUp,
  Floor,
  CompressedTensors,
};

// What a chip allows a launch, as far as chips differ.
struct ChipLimits {
  // Of one block.
  uint32_t shared_bytes;
  // The most blocks in a cluster: 1 on a chip without clusters.
  uint32_t cluster_blocks;
  int32_t has_pdl;
};

// Where a kernel is launched.
struct Queue {
  CUstream stream;
  int32_t device;
  // Programmatic dependent launch (PDL): start before the previous kernel has ended.
  int32_t dependent;
  ChipLimits limits;
  // A launch is only checked against `limits`, which needs no device.
  int32_t checks_only;
};

// A stack of row-major matrices as candle holds it, quantized or not.
struct Source {
  Const<void> data;
  // Null for plain values.
  Const<void> scales;
  // Null except in NVFP4.
  Const<float> global;
  // Of one matrix.
  int64_t rows;
  int32_t cols;
  Type dtype;
  Type scale_type;
  int32_t block_rows;
  int32_t block_cols;
  // One number in `scales` serves every matrix.
  int32_t shared_scale;
  // One number in `global` serves every matrix.
  int32_t shared_global;
};

// `FusedActivation`.
struct Activation {
  Function function;
  // The number in `Swish`, `Elu` and `LeakyRelu`.
  float parameter;
  // Each result takes a gate and an up value.
  int32_t gated;
  // Infinity if there is none.
  float limit;
  float up_offset;
};

struct Recipe {
  Type element;
  Type scale_type;
  Rounding rounding;
  // Infinity if there is none.
  float amax_bound;
  int32_t block_rows;
  int32_t block_cols;
};

// The valid rows of each matrix in the masked layout.
struct Counts {
  Const<uint32_t> values;
  int32_t is_signed;
  // The rows of one matrix.
  int32_t limit;
};

// The rows that a row-wise kernel visits, and the group (expert) of each.
struct Rows {
  int64_t count;
  // Without `groups`, runs of this many rows form a group.
  int64_t per_group;
  // Null: row i is row i of the source.
  Const<int32_t> source_row;
  // A negative entry marks a row that is not in use.
  Const<int32_t> groups;
  // If given, only the first rows of each run are in use.
  Counts counts;
};

// The input of a row-wise kernel: rows of a source, gathered and activated.
struct InputRows {
  // With a gated activation, its rows are twice as wide as the result.
  Source source;
  Rows rows;
  // What each row is multiplied by, or null.
  Const<float> row_weights;
  Activation activation;
  // Gate and up alternate; otherwise they are the two halves of a row.
  int32_t interleaved;
};

extern "C" {

// The compute capability that the device's code was compiled for, such as 89.
extern cudaError_t fp8_compiled_for(int32_t *capability, int32_t *has_wgmma);

extern cudaError_t fp8_cluster_capacity(int32_t device,
                                        int32_t size,
                                        int32_t shared_bytes,
                                        int32_t *clusters);

}  // extern "C"
