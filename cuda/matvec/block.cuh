// A block of the products of one or two tokens, which are bound by memory and by latency.
//
// There is about one block for each SM, and it holds its tokens whole in shared memory. So it can
// make them itself, and save the launch of a norm. It takes half of that memory at most: the next
// kernel's block fills the other half with weights while this one ends.
#pragma once

#include <algorithm>

#include "abi/matvec.h"
#include "common/activation.cuh"
#include "gemm/strip_stage.cuh"

constexpr int kMatvecThreads = 32 * kMatvecWarps, kMostMatvecStages = 12;
constexpr int kPairsInStrip = kStripRows / 2, kKTileBytes = kTileK * sizeof(bf16);
static_assert(kMatvecStrips * kPairsInStrip <= kMatvecThreads);

// The experts of a token that are held here, in the order of its choices, and then the shared ones.
struct Slots {
  uint32_t experts[kMatvecStrips];
  float weights[kMatvecStrips];
  int count;
};

// The ring's stages follow it, and then the tokens.
struct alignas(1024) MatvecShared {
  // Warp w leaves its part of strip j at w + j: an even row's two tokens, and then an odd row's.
  float4 parts[kMatvecWarps + kMatvecStrips][kPairsInStrip];
  float of_warp[32];
  Slots slots;

  static DEVICE MatvecShared& get() {
    extern __shared__ __align__(1024) uint8_t memory[];
    return *reinterpret_cast<MatvecShared*>(memory);
  }
};
static_assert(sizeof(MatvecShared) <= kMatvecFixedBytes);

template <class Format>
using MatvecStage = StripStage<Format, kMatvecWarps>;

__host__ DEVICE int strips_of(const Weights& weights) { return ceil_div(weights.rows, kStripRows); }

// A strip's number among those of all groups.
DEVICE uint32_t strip_index(const Weights& weights, int group, int strip) {
  return group * weights.panels * (kPanelRows / kStripRows) + strip;
}

// From one row to the next in shared memory. The padding puts two tokens in different banks.
__host__ DEVICE int row_pitch(const Matvec& p) { return p.weights.k_tiles * kKTileBytes + 16; }

template <class Format>
DEVICE uint8_t* shared_rows(int stages) {
  return reinterpret_cast<uint8_t*>(&MatvecShared::get() + 1) + stages * sizeof(MatvecStage<Format>);
}

// Copies `rows` rows of `x` from row `first` on, and pads them with zeros. The block's last
// `kThreads` threads call it.
template <int kThreads = kMatvecThreads>
DEVICE void copy_rows(const Matvec& p, int first, int rows, uint8_t* to) {
  constexpr int kInFlight = 4, kIdle = kMatvecThreads - kThreads;
  const unsigned chunks = row_pitch(p) / 16, all = rows * chunks;
#pragma unroll 1
  for (unsigned start = threadIdx.x - kIdle; start < all; start += kInFlight * kThreads) {
    uint4 loaded[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const unsigned at = start + i * kThreads, row = rows > 1 ? at / chunks : 0;
      const unsigned byte = 16 * (at - row * chunks);
      const uint8_t* from = p.x + (first + row) * p.row_bytes + byte;
      if (at < all && byte < p.row_bytes) loaded[i] = __ldcg(reinterpret_cast<const uint4*>(from));
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const unsigned at = start + i * kThreads;
      if (at < all) reinterpret_cast<uint4*>(to)[at] = loaded[i];
    }
  }
}

// Two neighbouring weight rows, which one thread finishes. Thread t has those of strip t / 8.
class RowPair {
 public:
  static DEVICE int own_strip() { return threadIdx.x / kPairsInStrip; }
  static DEVICE int row_in_strip() { return threadIdx.x % kPairsInStrip * 2; }

  // Made before the main loop, which then hides the reads. All of a warp calls it.
  DEVICE RowPair(const Matvec& p, int strips, uint32_t strip_of_lane) {
    const uint32_t strip = __shfl_sync(kWholeWarp, strip_of_lane, own_strip());
    const int64_t row = int64_t{strip} * kStripRows + row_in_strip();
    if (own_strip() >= strips) return;
    scales_ = __ldg(reinterpret_cast<const float2*>(p.weights.row_scales + row));
    if (p.out.bias) biases_ = __ldg(reinterpret_cast<const float2*>(p.out.bias + row));
  }

  // `factor` comes before the bias.
  template <class Format>
  DEVICE float2 scaled(float even, float odd, float factor = 1) const {
    return {fmaf(even * (scales_.x * Format::kSumScale), factor, biases_.x),
            fmaf(odd * (scales_.y * Format::kSumScale), factor, biases_.y)};
  }

  // Activates the results for the strip `strip` of a matrix, and stores them in row `out_row`.
  static DEVICE void store(const Matvec& p, int out_row, int strip, float2 results) {
    const Activation& activation = p.out.activation;
    if (activation.function != Function::None) {
      activate_pairs(activation, [&](auto body) { body(results.x, results.y); });
    }
    const int cols = p.weights.rows >> activation.gated;
    const int col = (strip * kStripRows + row_in_strip()) >> activation.gated;
    with_float_type(p.out.dtype, [&](auto tag) {
      auto* out = static_cast<decltype(tag)*>(p.out.data) + int64_t{out_row} * cols + col;
      if (col < cols) out[0] = results.x;
      if (!activation.gated && col + 1 < cols) out[1] = results.y;
    });
  }

 private:
  float2 scales_{}, biases_{};
};

// Launches `kKernel(args, stages)` with the deepest ring that fits beside `rows` rows, and that a
// block of `strips` strips can fill.
template <auto kKernel, class Format, class Args>
cudaError_t launch_matvec(const Args& args, dim3 blocks, int strips, int rows, const Queue& queue) {
  const Matvec& p = args.matvec;
  constexpr int kStageBytes = sizeof(MatvecStage<Format>);
  const int other_bytes = sizeof(MatvecShared) + rows * row_pitch(p);
  const int stages = std::min({(p.shared_bytes - other_bytes) / kStageBytes, kMostMatvecStages,
                               ceil_div(strips * p.weights.k_tiles, kMatvecWarps)});
  if (stages < 1 || strips > kMatvecStrips) return cudaErrorInvalidConfiguration;
  const LaunchShape shape{blocks, kMatvecThreads, size_t(other_bytes + stages * kStageBytes)};
  return launch<kKernel>(shape, queue, args, stages);
}
