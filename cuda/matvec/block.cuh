// A block of the products of one token, which are bound by memory and by latency.
//
// There is about one block for each SM, and it holds its input whole in shared memory. So it can
// make that itself, and save the launch of a norm. It takes about half of the SM: the next kernel's
// block fills the other half with weights while this one ends.
//
// The GPU would as soon put two blocks of one kernel on an SM, and that SM would take twice as long.
// So there are two kinds, which take turns in a model. One that has a prologue, a norm or routing,
// takes over half of the shared memory. The other kind takes over half of the registers. In a graph,
// a product that follows a plain one in FP4 is of the first kind even without a prologue.
#pragma once

#include "abi/matvec.h"
#include "common/activation.cuh"
#include "common/hopper.cuh"
#include "gemm/strip_stage.cuh"

constexpr int kMatvecWarps = 16, kMatvecThreads = 32 * kMatvecWarps;
constexpr int kPairsInStrip = kStripRows / 2, kKTileBytes = kTileK * sizeof(bf16);
static_assert(kMatvecStrips * kPairsInStrip <= kMatvecThreads);
static_assert(sizeof Slots::experts == kMatvecStrips * sizeof(uint32_t));

enum class Kind { WithPrologue, Plain };

template <Kind kKind>
constexpr int kMatvecRegisters = kKind == Kind::Plain ? 72 : 56;

// Without it the compiler would be free to take fewer.
template <Kind kKind>
DEVICE void claim_registers() {
#ifdef HOPPER_PASS
  if constexpr (kKind == Kind::Plain) grow_registers<kMatvecRegisters<kKind>>();
#endif
}

// The ring's stages follow it, and then the rows of input.
struct alignas(128) MatvecShared {
  // Warp w leaves its part of strip j at w + j.
  float2 parts[kMatvecWarps + kMatvecStrips][kPairsInStrip];
  float of_warp[32];
  Slots slots;

  static DEVICE MatvecShared& get() {
    extern __shared__ __align__(128) uint8_t memory[];
    return *reinterpret_cast<MatvecShared*>(memory);
  }
};
static_assert(sizeof(MatvecShared) <= kMatvecFixedBytes);

template <class Format>
struct MatvecRing {
  using Stage = StripStage<Format, kMatvecWarps>;
  // The stages that fit half of a Hopper's SM, and those that are left beside long rows.
  static constexpr int kDeep = 100 * 1024 / sizeof(Stage), kShallow = (kDeep + 1) / 2;

  static DEVICE Stage* begin() { return reinterpret_cast<Stage*>(&MatvecShared::get() + 1); }
  static DEVICE uint8_t* rows(int stages) { return reinterpret_cast<uint8_t*>(begin() + stages); }
};

__host__ DEVICE int strips_of(const Weights& weights) { return ceil_div(weights.rows, kStripRows); }

// From one row to the next in shared memory.
__host__ DEVICE int row_pitch(const Matvec& p) { return p.weights.k_tiles * kKTileBytes; }

// Copies the first `rows` rows of `x`, and pads them with zeros. The block's last `kThreads` threads
// call it.
template <int kThreads = kMatvecThreads>
DEVICE void copy_rows(const Matvec& p, int rows, uint8_t* to) {
  constexpr int kInFlight = 2, kIdle = kMatvecThreads - kThreads;
  const unsigned chunks = row_pitch(p) / 16, all = rows * chunks;
#pragma unroll 1
  for (unsigned start = threadIdx.x - kIdle; start < all; start += kInFlight * kThreads) {
    uint4 loaded[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const unsigned at = start + i * kThreads, row = rows > 1 ? at / chunks : 0;
      const unsigned byte = 16 * (at - row * chunks);
      const uint8_t* from = p.x + row * p.row_bytes + byte;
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
  DEVICE float2 scaled(float2 sums, float factor = 1) const {
    return {fmaf(sums.x * (scales_.x * Format::kSumScale), factor, biases_.x),
            fmaf(sums.y * (scales_.y * Format::kSumScale), factor, biases_.y)};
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

// Launches `kKernel(args, stages)` with the deepest ring that fits beside `rows` rows.
template <auto kKernel, Kind kKind, class Format, class Args>
cudaError_t launch_matvec(const Args& args, unsigned blocks, int strips, int rows,
                          const Queue& queue) {
  using Ring = MatvecRing<Format>;
  const Matvec& p = args.matvec;
  const auto bytes_with = [&](int stages) {
    return sizeof(MatvecShared) + rows * row_pitch(p) + stages * sizeof(typename Ring::Stage);
  };
  // A ring that holds all of a block's weights may have any depth.
  const int needed = ceil_div(strips * p.weights.k_tiles, kMatvecWarps);
  const int deep = std::min(needed, Ring::kDeep);
  // Shared memory is given out in steps of 128 bytes.
  const size_t half = p.half_sm_bytes, room = kKind == Kind::Plain ? half - 128 : half + 128;
  const bool fits = bytes_with(deep) <= (half ? room : queue.limits.shared_bytes);
  const int stages = fits ? deep : std::min(needed, Ring::kShallow);
  const bool is_padded = kKind == Kind::WithPrologue && half && p.fills_the_chip;
  const size_t bytes = std::max(bytes_with(stages), is_padded ? room : 0);
  if (strips > kMatvecStrips) return cudaErrorInvalidConfiguration;
  return launch<kKernel>({blocks, kMatvecThreads, bytes}, queue, args, stages);
}
