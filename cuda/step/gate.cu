// The gates on a mixer's output. A warp takes one group of channels, or one head, at a time.
#include <algorithm>

#include "common/half_mma.cuh"
#include "common/launch.cuh"
#include "step/gate.cuh"

namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps;
// These fill any chip. Beyond them a warp takes several groups, which then share its setup.
constexpr int kManyBlocks = 2048;

template <class T, int kEach>
__global__ void __launch_bounds__(kThreads) gated_norm(const __grid_constant__ GatedNorm p) {
  pdl_launch_dependents();
  const int64_t row = blockIdx.x;
  const T* x = static_cast<const T*>(p.x) + row * p.groups * p.width;
  const int first = blockIdx.y * kWarps + threadIdx.x / 32;
  pdl_wait();
#pragma unroll 1
  for (int group = first; group < p.groups; group += gridDim.y * kWarps) {
    normalize_and_gate<T, kEach>(p, row, group, x + group * p.width);
  }
}

template <class T, int kEach>
__global__ void __launch_bounds__(kThreads) sigmoid_gate(const __grid_constant__ SigmoidGate p) {
  pdl_launch_dependents();
  const int64_t index = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32, token = index / p.heads;
  const T* gate = row_of<T>(p.gate, token) + (index - token * p.heads) * p.gate_head_stride;
  pdl_wait();
  if (token >= p.tokens) return;
  for (int col = lane_id() * kEach; col < p.width; col += 32 * kEach) {
    float values[kEach], gates[kEach];
    load_vector<kEach>(values, static_cast<const T*>(p.x) + index * p.width + col);
    load_vector<kEach>(gates, gate + col);
#pragma unroll
    for (int i = 0; i < kEach; ++i) values[i] *= sigmoid(gates[i]);
    store_vector<kEach>(static_cast<T*>(p.out) + index * p.width + col, values);
  }
}

}  // namespace

extern "C" cudaError_t fp8_gated_norm(const GatedNorm* p, const Queue* queue) {
  const int blocks_of_row =
      std::min(ceil_div(kManyBlocks, std::max(p->rows, 1)), ceil_div(p->groups, kWarps));
  const LaunchShape shape{dim3(p->rows, blocks_of_row), 32u * std::min(p->groups, kWarps)};
  return with_any_float_type(p->dtype, [&](auto tag) {
    using T = decltype(tag);
    return is_aligned<T>({p->x, p->width}, 4) && is_aligned<T>(p->gate, 4)
               ? launch<gated_norm<T, 4>>(shape, *queue, *p)
               : launch<gated_norm<T, 1>>(shape, *queue, *p);
  });
}

extern "C" cudaError_t fp8_sigmoid_gate(const SigmoidGate* p, const Queue* queue) {
  const int64_t heads = int64_t{p->tokens} * p->heads;
  const LaunchShape shape{unsigned(ceil_div<int64_t>(heads, kWarps)), kThreads};
  return with_any_float_type(p->dtype, [&](auto tag) {
    using T = decltype(tag);
    return is_aligned<T>({p->x, p->width | p->gate_head_stride}, 8) && is_aligned<T>(p->gate, 8)
               ? launch<sigmoid_gate<T, 8>>(shape, *queue, *p)
               : launch<sigmoid_gate<T, 1>>(shape, *queue, *p);
  });
}
