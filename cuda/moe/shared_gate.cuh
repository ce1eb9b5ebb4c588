// The weight of a layer's shared experts. Each block of a token works it out for itself, which
// costs less than a launch.
#pragma once

#include "abi/moe.h"
#include "common/numbers.cuh"

// The block calls it, and every thread gets the weight. `of_warp` is shared memory.
DEVICE float shared_expert_weight(const SharedGate& gate, int64_t token, int cols, float* of_warp) {
  if (!gate.weight) return 1;
  float sum = 0;
  with_float_type(gate.dtype, [&](auto tag) {
    constexpr int kEach = sizeof(uint4) / sizeof tag;
    using Run = Vector<decltype(tag), kEach>;
    const auto* x = static_cast<const decltype(tag)*>(gate.tokens) + token * cols;
    const int runs = Run::fits(x) ? cols / kEach : 0;
#pragma unroll 2
    for (int run = threadIdx.x; run < runs; run += blockDim.x) {
      const Run values = bit_cast<Run>(__ldcg(reinterpret_cast<const uint4*>(x) + run));
      float weights[kEach];
      load_vector<kEach>(weights, gate.weight + run * kEach);
#pragma unroll
      for (int i = 0; i < kEach; ++i) sum = fmaf(float(values.values[i]), weights[i], sum);
    }
#pragma unroll 1
    for (int col = runs * kEach + threadIdx.x; col < cols; col += blockDim.x) {
      sum = fmaf(float(__ldcg(x + col)), __ldg(gate.weight + col), sum);
    }
  });
  sum = warp_sum(sum);
  if (lane_id() == 0) of_warp[threadIdx.x / 32] = sum;
  __syncthreads();
  float logit = gate.bias;
  for (int warp = 0; warp < blockDim.x / 32; ++warp) logit += of_warp[warp];
  return 1 / (1 + expf(-logit));
}
