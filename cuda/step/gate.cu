// The gates on a mixer's output. A warp takes one group of channels, or one head, of one token.
#include "common/half_mma.cuh"
#include "common/launch.cuh"
#include "step/gate.cuh"

namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps;

DEVICE int64_t own_group() { return int64_t{blockIdx.x} * kWarps + threadIdx.x / 32; }

LaunchShape shape_of(int64_t groups) {
  return {unsigned(ceil_div<int64_t>(groups, kWarps)), kThreads};
}

template <class T, int kEach>
__global__ void __launch_bounds__(kThreads) gated_norm(const __grid_constant__ GatedNorm p) {
  pdl_launch_dependents();
  const int64_t index = own_group(), row = index / p.groups;
  pdl_wait();
  if (row >= p.rows) return;
  const T* x = static_cast<const T*>(p.x) + index * p.width;
  normalize_and_gate<T, kEach>(p, row, index - row * p.groups, x);
}

template <class T, int kEach>
__global__ void __launch_bounds__(kThreads) sigmoid_gate(const __grid_constant__ SigmoidGate p) {
  pdl_launch_dependents();
  const int64_t index = own_group(), token = index / p.heads;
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
  const LaunchShape shape = shape_of(int64_t{p->rows} * p->groups);
  return with_any_float_type(p->dtype, [&](auto tag) {
    using T = decltype(tag);
    return is_aligned<T>({p->x, p->width}, 4) && is_aligned<T>(p->gate, 4)
               ? launch<gated_norm<T, 4>>(shape, *queue, *p)
               : launch<gated_norm<T, 1>>(shape, *queue, *p);
  });
}

extern "C" cudaError_t fp8_sigmoid_gate(const SigmoidGate* p, const Queue* queue) {
  const LaunchShape shape = shape_of(int64_t{p->tokens} * p->heads);
  return with_any_float_type(p->dtype, [&](auto tag) {
    using T = decltype(tag);
    return is_aligned<T>({p->x, p->width | p->gate_head_stride}, 8) && is_aligned<T>(p->gate, 8)
               ? launch<sigmoid_gate<T, 8>>(shape, *queue, *p)
               : launch<sigmoid_gate<T, 1>>(shape, *queue, *p);
  });
}
