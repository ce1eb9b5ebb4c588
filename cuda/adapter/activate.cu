// An MLP's activation alone, for an MLP whose second product may have an adapter.
#include "abi/adapter.h"
#include "common/activation.cuh"
#include "common/half_mma.cuh"
#include "common/launch.cuh"

namespace {

constexpr int kThreads = 128, kEach = 8;

template <class T>
__global__ void __launch_bounds__(kThreads) activate(const __grid_constant__ Activate p) {
  pdl_wait_and_launch_dependents(true);
  const int64_t row = blockIdx.x;
  const int col = (blockIdx.y * kThreads + threadIdx.x) * kEach, valid = p.cols - col;
  if (valid <= 0) return;
  const bool gated = p.activation.gated;
  const T* x = static_cast<const T*>(p.x) + row * p.cols * (gated ? 2 : 1) + col;
  float values[kEach], ups[kEach] = {};
  load_floats(values, x, valid);
  if (gated) load_floats(ups, x + p.cols, valid);
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (gated) clamp_and_offset(p.activation, values[i], ups[i]);
    values[i] = apply_function(p.activation, values[i]) * (gated ? ups[i] : 1);
  }
  store_floats(static_cast<T*>(p.out) + row * p.cols + col, values, valid);
}

}  // namespace

extern "C" cudaError_t fp8_activate(const Activate* p, const Queue* queue) {
  const dim3 blocks(p->rows, ceil_div(p->cols, kThreads * kEach));
  return with_any_float_type(p->dtype, [&](auto tag) {
    return launch<activate<decltype(tag)>>({blocks, kThreads}, *queue, *p);
  });
}
