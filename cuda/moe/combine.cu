// The end of a MoE layer: adds up each token's rows, in the order of its choices.
#include "common/launch.cuh"
#include "moe/shared_gate.cuh"

namespace {

constexpr int kThreads = 128, kCols = 8, kRowsInFlight = 8;

template <class Row>
__global__ void __launch_bounds__(kThreads) combine(const Combine p) {
  // Routed experts first. Null for one that is held elsewhere.
  __shared__ const Row* rows[kThreads];
  __shared__ float weights[kThreads], of_warp[kThreads / 32];
  pdl_launch_dependents();
  const int64_t token = blockIdx.x;
  const int slots = p.top_k + p.shared_experts, count = slots + (p.shared_output != nullptr);
  // The plan and the layer's input are older than the GEMM before this kernel.
  const float shared_weight = shared_expert_weight(p.shared_gate, token, p.cols, of_warp);
  if (const int choice = threadIdx.x; choice < count) {
    const bool is_slot = choice < slots, is_routed = choice < p.top_k;
    const int64_t row = is_slot ? __ldcg(p.slot_row + token * slots + choice) : token;
    const float weight = is_routed && p.weights ? __ldcg(p.weights + token * p.top_k + choice) : 1;
    const Row* first = static_cast<const Row*>(is_slot ? p.rows : p.shared_output);
    rows[choice] = row < 0 ? nullptr : first + row * p.cols;
    weights[choice] = is_routed ? weight : shared_weight;
  }
  __syncthreads();
  pdl_wait();
  const int col = (blockIdx.y * kThreads + threadIdx.x) * kCols;
  if (col >= p.cols) return;

  using Values = Vector<Row, kCols>;
  const auto is_here = [&](int choice) { return choice < count && rows[choice]; };
  const auto values_of = [&](int choice) {
    const Row* values = rows[choice] + col;
    __builtin_assume(__isGlobal(values));
    return values;
  };
  float sums[kCols] = {};
  if (p.cols % kCols == 0) {
    for (int first = 0; first < count; first += kRowsInFlight) {
      Values loaded[kRowsInFlight];
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) {
        if (is_here(first + i)) loaded[i] = *reinterpret_cast<const Values*>(values_of(first + i));
      }
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) {
        if (!is_here(first + i)) continue;
#pragma unroll
        for (int j = 0; j < kCols; ++j) sums[j] += weights[first + i] * float(loaded[i].values[j]);
      }
    }
  } else {
    for (int choice = 0; choice < count; ++choice) {
      if (!is_here(choice)) continue;
      float values[kCols];
      load_floats(values, values_of(choice), p.cols - col);
#pragma unroll
      for (int j = 0; j < kCols; ++j) sums[j] += weights[choice] * values[j];
    }
  }
  with_float_type(p.dtype, [&](auto tag) {
    store_floats(static_cast<decltype(tag)*>(p.out) + token * p.cols + col, sums, p.cols - col);
  });
}

}  // namespace

extern "C" cudaError_t fp8_combine(const Combine* p, const Queue* queue) {
  if (p->top_k + p->shared_experts >= kThreads) return cudaErrorInvalidValue;
  const LaunchShape shape{dim3(p->tokens, ceil_div(p->cols, kThreads * kCols)), kThreads};
  return p->row_type == Type::Bf16 ? launch<combine<bf16>>(shape, *queue, *p)
                                   : launch<combine<float>>(shape, *queue, *p);
}
