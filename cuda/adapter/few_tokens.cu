// Both products of a low-rank update in one launch. Blocks cannot wait for each other, so each
// computes for itself the ranks that its outputs need.
#include "abi/adapter.h"
#include "common/half_mma.cuh"
#include "common/launch.cuh"

namespace {

// A warp takes a rank in the first product, and four threads share an output in the second.
constexpr int kThreads = 32 * kRankChunk, kEach = 8, kSharing = kRankChunk / kEach;
static_assert(kThreads == kUpdateWidth * kSharing && kSharing == 4);

template <class X, class Factor>
DEVICE float warp_dot(const X* x, const Factor* row, int size) {
  using Xs = Vector<X, kEach>;
  using Factors = Vector<Factor, kEach>;
  const int vectors = Xs::fits(x) && Factors::fits(row) ? size / kEach : 0;
  float sum = 0;
#pragma unroll(sizeof(X) + sizeof(Factor) > 4 ? 2 : 4)
  for (int index = lane_id(); index < vectors; index += 32) {
    const Xs a = reinterpret_cast<const Xs*>(x)[index];
    const Factors b = reinterpret_cast<const Factors*>(row)[index];
#pragma unroll
    for (int i = 0; i < kEach; ++i) sum = fmaf(float(a.values[i]), float(b.values[i]), sum);
  }
  for (int col = vectors * kEach + lane_id(); col < size; col += 32) {
    sum = fmaf(float(x[col]), float(row[col]), sum);
  }
  return warp_sum(sum);
}

template <class X, class Factor>
__global__ void __launch_bounds__(kThreads) low_rank(const __grid_constant__ LowRank p) {
  __shared__ float inner[kRankChunk];
  const int warp = threadIdx.x / 32, own_ranks = threadIdx.x % kSharing * kEach;
  const int first = p.spans[2 * blockIdx.x], end = p.spans[2 * blockIdx.x + 1];
  const int output = blockIdx.x * kUpdateWidth + threadIdx.x / kSharing;
  const X* x = static_cast<const X*>(p.x) + int64_t{blockIdx.y} * p.inputs;
  const Factor* up =
      static_cast<const Factor*>(p.up) + int64_t{min(output, p.outputs - 1)} * p.ranks + own_ranks;
  const auto down = [&](int rank) {
    return static_cast<const Factor*>(p.down) + int64_t{rank} * p.inputs;
  };
  // The factors come into L2 while the layer's own product runs.
  const int row_bytes = p.inputs * sizeof(Factor);
  if (lane_id() == 0 && row_bytes % 16 == 0) {
    for (int rank = first + warp; rank < end; rank += kRankChunk) {
      bulk_prefetch_l2(down(rank), row_bytes);
    }
  }
  prefetch_l1(up + first / kRankChunk * kRankChunk);
  pdl_wait_and_launch_dependents(true);

  const int64_t index = int64_t{blockIdx.y} * p.outputs + output;
  const bool writes = own_ranks == 0 && output < p.outputs;
  float sum = writes ? load_float(p.base, p.out_type, index) : 0, change = 0;
  for (int chunk = first / kRankChunk * kRankChunk; chunk < end; chunk += kRankChunk) {
    const int rank = chunk + warp;
    const float dot = rank >= first && rank < end ? warp_dot(x, down(rank), p.inputs) : 0;
    if (lane_id() == 0) inner[warp] = dot;
    __syncthreads();
    float factors[kEach];
    load_floats(factors, up + chunk, kEach);
#pragma unroll
    for (int i = 0; i < kEach; ++i) change = fmaf(factors[i], inner[own_ranks + i], change);
    __syncthreads();
  }
  change += __shfl_xor_sync(kWholeWarp, change, 1);
  sum += change + __shfl_xor_sync(kWholeWarp, change, 2);
  if (!writes) return;
  with_float_type(p.out_type, [&](auto tag) { static_cast<decltype(tag)*>(p.out)[index] = sum; });
}

}  // namespace

extern "C" cudaError_t fp8_low_rank(const LowRank* p, const Queue* queue) {
  const dim3 blocks(ceil_div(p->outputs, kUpdateWidth), p->tokens);
  return with_any_float_type(p->x_type, [&](auto x) {
    using X = decltype(x);
    return with_any_float_type(p->factor_type, [&](auto factor) {
      return launch<low_rank<X, decltype(factor)>>({blocks, kThreads}, *queue, *p);
    });
  });
}
